//! Writes Graphviz's language.

use std::fmt::{self, Display, Formatter};

use super::text::{self, for_dot};
use super::{CABLE_COLOR, DOWN_COLOR, Fabric, colors, levels};

/// In a large fabric the hosts of a switch are spread over this many ranks, to save width.
const HOST_RANKS: usize = 9;

pub(super) struct Dot<'a>(pub &'a Fabric<'a>);

impl Display for Dot<'_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let fabric = self.0;
        writeln!(out, "graph fabric {{")?;
        writeln!(
            out,
            "  graph [label=\"{}\", fontname=monospace, splines=false, outputorder=edgesfirst, \
             nodesep=0.1];",
            text::caption(fabric)
        )?;
        writeln!(
            out,
            "  node [shape=box, style=\"rounded,filled\", fontname=monospace, fontsize=11];"
        )?;
        writeln!(out, "  edge [color=\"{CABLE_COLOR}\"];")?;
        for (level, row) in levels::rows(fabric).iter().enumerate().rev() {
            writeln!(out, "  {{{}", if level > 0 { " rank=same;" } else { "" })?;
            row.iter().try_for_each(|&node| self.write_node(out, node))?;
            writeln!(out, "  }}")?;
        }
        (0..fabric.down.len()).try_for_each(|link| self.write_link(out, link))?;
        writeln!(out, "}}")
    }
}

impl Dot<'_> {
    fn write_node(&self, out: &mut Formatter, index: usize) -> fmt::Result {
        let node = &self.0.topology.nodes[index];
        let lines: Vec<String> = text::label(node).iter().map(|line| for_dot(line)).collect();
        let (label, (fill, outline)) = (lines.join("\\n"), colors(node.kind));
        writeln!(
            out,
            "    n{index} [label=\"{label}\", fillcolor=\"{fill}\", color=\"{outline}\"];"
        )
    }

    fn write_link(&self, out: &mut Formatter, index: usize) -> fmt::Result {
        let Fabric { topology, levels, down, is_large, .. } = self.0;
        let link = topology.links[index];
        let mut ends = link.ends;
        ends.sort_by_key(|end| levels[end.node]);
        let [lower, upper] = ends;
        let ranks = match (is_large, levels[lower.node]) {
            (true, 0) => 1 + usize::from(upper.port - 1) % HOST_RANKS,
            (true, _) => 6,
            (false, _) => 2,
        };
        write!(out, "  n{} -- n{} [", upper.node, lower.node)?;
        write!(out, "tooltip=\"ports {} and {}, ", upper.port, lower.port)?;
        write!(out, "{} {}\"", link.width, link.speed)?;
        if levels[lower.node] != levels[upper.node] {
            write!(out, ", minlen={ranks}")?;
        }
        if down[index] {
            write!(out, ", color=\"{DOWN_COLOR}\", style=dashed, penwidth=2")?;
        }
        writeln!(out, "];")
    }
}
