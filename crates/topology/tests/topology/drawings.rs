//! SVG and DOT.

use softib_topology::{Topology, graph};

use crate::{LAB, fat_tree, parse};

/// The left, top, width and height of each node's box.
fn boxes(svg: &str) -> Vec<[f64; 4]> {
    let rectangles = svg.split("<rect x=").skip(1);
    rectangles
        .map(|rest| [1, 3, 5, 7].map(|field| rest.split('"').nth(field).unwrap().parse().unwrap()))
        .collect()
}

fn size(svg: &str) -> [f64; 2] {
    [3, 5].map(|field| svg.split('"').nth(field).unwrap().parse().unwrap())
}

#[test]
fn boxes_lie_apart_and_the_picture_fits_a_screen() {
    for hosts in [2, 16, 20, 21, 64, 200] {
        let topology = fat_tree(hosts).unwrap();
        let svg = graph::svg(&topology, &[]);
        let ([width, height], boxes) = (size(&svg), boxes(&svg));
        assert!(width <= 1600.0 && height <= 900.0, "{hosts} hosts: {width} by {height}");
        assert_eq!(boxes.len(), topology.nodes.len());
        for (index, &[x, y, w, h]) in boxes.iter().enumerate() {
            assert!(x >= 0.0 && y >= 0.0 && x + w <= width && y + h <= height);
            for &[x2, y2, w2, h2] in &boxes[..index] {
                assert!(x + w < x2 || x2 + w2 < x || y + h < y2 || y2 + h2 < y, "{hosts} hosts");
            }
        }
    }
}

#[test]
fn every_link_is_drawn_and_only_those_down_are_dashed() {
    for topology in [parse(LAB), fat_tree(200).unwrap()] {
        let links = topology.links.len();
        let down = [0, 0, links - 1, links];
        let (svg, dot) = (graph::svg(&topology, &down), graph::dot(&topology, &down));
        assert_eq!(svg.matches("</title></path>").count(), links);
        assert_eq!(dot.matches(" -- ").count(), links);
        assert_eq!(svg.matches("dasharray").count(), 2);
        assert_eq!(dot.matches("dashed").count(), 2);
        let first_dashed = svg.lines().find(|line| line.contains("dasharray")).unwrap();
        assert!(first_dashed.contains("softib0:1 to") && first_dashed.contains(", down<"));
    }
}

#[test]
fn a_spine_with_a_host_stays_above_the_leaves() {
    let topology = parse(format!("{LAB}[[adapter]]\nhost = \"manager\"\nlinks = [\"spine\"]\n"));
    let svg = graph::svg(&topology, &[]);
    let top = |name: &str| boxes(&svg[svg.find(&format!("<g><title>{name}:")).unwrap()..])[0][1];
    assert!(top("spine") < top("right"));
}

#[test]
fn names_stay_text() {
    let mut topology = Topology::default();
    let name = "<b>&amp;\"];\\N\u{1b}\n\u{202e}\u{ffff}\\";
    for node in &mut topology.nodes {
        (node.name, node.description) = (name.into(), name.into());
    }
    let (svg, dot) = (graph::svg(&topology, &[]), graph::dot(&topology, &[]));
    assert!(svg.contains(r#">&lt;b&gt;&amp;amp;"];\N\</text>"#), "{svg}");
    assert!(dot.contains(r#"[label="&lt;b&gt;&amp;amp;\"];\\N\\", "#), "{dot}");
    for drawing in [svg, dot] {
        assert!(!drawing.contains("<b>") && !drawing.contains(['\u{1b}', '\u{202e}', '\u{ffff}']));
    }
}
