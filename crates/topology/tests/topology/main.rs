//! Tests of the crate through its public interface.

mod drawings;
mod ibsim_files;
mod invariants;
mod limits;
mod net_files;
mod presets;
mod random;
mod toml_files;

use softib_topology::{Error, Node, Topology};

const LAB: &str = include_str!("files/lab.toml");
const CLUSTER: &str = include_str!("files/cluster.net");
const TYPED: &str = include_str!("files/typed.net");

#[track_caller]
fn parse(text: impl AsRef<[u8]>) -> Topology {
    let topology = Topology::parse(text.as_ref()).unwrap();
    invariants::check(&topology);
    topology
}

fn fat_tree(hosts: usize) -> Result<Topology, Error> {
    Topology::load(format!("fat-tree:{hosts}").as_ref())
}

#[track_caller]
fn assert_refused(text: impl AsRef<[u8]>, expected: &str) {
    let Err(error) = Topology::parse(text.as_ref()) else { panic!("accepted, not: {expected}") };
    assert!(error.to_string().contains(expected), "{error}\nlacks: {expected}");
}

/// `text` with the first `old` replaced.
#[track_caller]
fn edited(text: &str, old: &str, new: &str) -> String {
    assert!(text.contains(old), "no {old:?} to replace");
    text.replacen(old, new, 1)
}

#[track_caller]
fn node<'a>(topology: &'a Topology, name: &str) -> &'a Node {
    topology.nodes.iter().find(|node| node.name == name).unwrap()
}

/// Each link as `NAME:PORT NAME:PORT RATE`.
fn cables(topology: &Topology) -> Vec<String> {
    let describe = |link: &softib_topology::Link| {
        let [a, b] = link.ends.map(|end| format!("{}:{}", topology.nodes[end.node].name, end.port));
        format!("{a} {b} {}{}", link.width, link.speed)
    };
    topology.links.iter().map(describe).collect()
}
