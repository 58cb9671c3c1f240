//! Drawings of a fabric.
//!
//! Both functions take `down`, the indexes in [`Topology::links`] of the links to draw dashed and
//! red. An index past the end is ignored.

mod dot;
mod layout;
mod levels;
mod svg;
mod text;

use crate::{NodeKind, Topology};

/// With more adapters and routers than this, one row of them is too wide to read.
const MAX_END_NODES_IN_ROW: usize = 20;
const CABLE_COLOR: &str = "#7b8794";
const DOWN_COLOR: &str = "#d7191c";

/// A complete SVG picture, with hosts at the bottom and the levels of switches above them.
pub fn svg(topology: &Topology, down: &[usize]) -> String {
    svg::Svg(&Fabric::new(topology, down)).to_string()
}

/// A Graphviz graph with a node for each node and an edge for each link.
pub fn dot(topology: &Topology, down: &[usize]) -> String {
    dot::Dot(&Fabric::new(topology, down)).to_string()
}

/// A topology, with what both drawings need to know of it.
struct Fabric<'a> {
    topology: &'a Topology,
    /// By link.
    down: Vec<bool>,
    /// By node: the node at the far end of each cable.
    neighbors: Vec<Vec<usize>>,
    /// By node: zero for adapters and routers, one for leaf switches, and so on upwards.
    levels: Vec<usize>,
    is_large: bool,
}

impl<'a> Fabric<'a> {
    fn new(topology: &'a Topology, down_links: &[usize]) -> Self {
        let Topology { nodes, links, .. } = topology;
        let mut down = vec![false; links.len()];
        down_links.iter().filter(|&&link| link < links.len()).for_each(|&link| down[link] = true);
        let mut neighbors = vec![Vec::new(); nodes.len()];
        for [a, b] in links.iter().map(|link| link.ends) {
            neighbors[a.node].push(b.node);
            neighbors[b.node].push(a.node);
        }
        let levels = levels::assign(nodes, &neighbors);
        let is_large = levels.iter().filter(|&&level| level == 0).count() > MAX_END_NODES_IN_ROW;
        Self { topology, down, neighbors, levels, is_large }
    }
}

/// The fill and the outline of a node's box.
fn colors(kind: NodeKind) -> (&'static str, &'static str) {
    match kind {
        NodeKind::Adapter => ("#e6f4ea", "#3d8b57"),
        NodeKind::Switch => ("#dce9fb", "#2f64ad"),
        NodeKind::Router => ("#fdf0d5", "#b07a12"),
    }
}
