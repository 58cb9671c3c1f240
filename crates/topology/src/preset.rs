//! Topologies that need no file.

use std::ops::Range;

use crate::addresses::{fill_in_from_node_guid, made_up_guid};
use crate::{Error, Link, MAX_LIDS, Node, NodeKind, PortRef, Topology};

/// The ports of a switch that is alone in its fabric.
const SINGLE_SWITCH_PORTS: usize = 8;
const SMALL_RADIX: usize = 36;
const LARGE_RADIX: usize = 64;

impl Default for Topology {
    /// Two hosts with one single-port adapter each, on one switch.
    fn default() -> Self {
        Tree::with_hosts(2).single_switch()
    }
}

/// A non-blocking tree with as few levels as will do, and the hosts spread evenly over its leaves.
pub(crate) fn fat_tree(hosts: usize) -> Result<Topology, Error> {
    let too_large = || {
        Error::new(format!(
            "{hosts} hosts and their switches need more than the {MAX_LIDS} unicast LIDs of a \
             subnet"
        ))
    };
    if hosts > MAX_LIDS {
        return Err(too_large());
    }
    let tree = Tree::with_hosts(hosts);
    let topology = if hosts <= SINGLE_SWITCH_PORTS {
        tree.single_switch()
    } else if hosts <= SMALL_RADIX * SMALL_RADIX / 2 {
        tree.two_levels(SMALL_RADIX)
    } else if hosts <= LARGE_RADIX * LARGE_RADIX / 2 {
        tree.two_levels(LARGE_RADIX)
    } else {
        tree.three_levels(LARGE_RADIX)
    };
    // Every node here takes exactly one LID.
    if topology.nodes.len() > MAX_LIDS { Err(too_large()) } else { Ok(topology) }
}

/// A tree that grows from its hosts upwards.
struct Tree {
    topology: Topology,
    hosts: usize,
    /// For each node, the last port that was cabled.
    last_port: Vec<u8>,
}

impl Tree {
    fn with_hosts(hosts: usize) -> Self {
        let topology = Topology { nodes: Vec::new(), links: Vec::new(), partitions: Vec::new() };
        let mut tree = Self { topology, hosts, last_port: Vec::new() };
        for index in 0..hosts {
            let (host, name) = (format!("host{index}"), format!("softib{index}"));
            let description = [&*host, &*name].join(" ");
            tree.add(Node { host, name, description, ..Node::blank(NodeKind::Adapter, 1) });
        }
        tree
    }

    fn single_switch(mut self) -> Topology {
        let switch = self.add_switches("switch", 1, SINGLE_SWITCH_PORTS);
        self.attach_hosts(switch);
        self.topology
    }

    fn two_levels(mut self, radix: usize) -> Topology {
        let leaves = self.add_switches("leaf", self.hosts.div_ceil(radix / 2).max(2), radix);
        let uplinks = self.attach_hosts(leaves.clone());
        let (count, cables) = top_level(leaves.len(), uplinks, radix);
        let spines = self.add_switches("spine", count, radix);
        for leaf in leaves {
            spines.clone().for_each(|spine| self.connect(leaf, spine, cables));
        }
        self.topology
    }

    /// Pods of two levels each. The nth spines of all pods meet in the nth group of cores.
    fn three_levels(mut self, radix: usize) -> Topology {
        let half = radix / 2;
        let pods = self.hosts.div_ceil(half * half);
        let pod_leaves = self.hosts.div_ceil(pods * half);
        let leaves = self.add_switches("leaf", pods * pod_leaves, radix);
        let pod_spines = self.attach_hosts(leaves.clone());
        let spines = self.add_switches("spine", pods * pod_spines, radix);
        let (group, cables) = top_level(pods, pod_leaves, radix);
        let cores = self.add_switches("core", pod_spines * group, radix);
        for (position, leaf) in leaves.enumerate() {
            let first = spines.start + position / pod_leaves * pod_spines;
            (first..first + pod_spines).for_each(|spine| self.connect(leaf, spine, 1));
        }
        for (position, spine) in spines.enumerate() {
            let first = cores.start + position % pod_spines * group;
            (first..first + group).for_each(|core| self.connect(spine, core, cables));
        }
        self.topology
    }

    fn add(&mut self, mut node: Node) {
        node.guid = made_up_guid(self.topology.nodes.len());
        fill_in_from_node_guid(&mut node, |guid, _| guid);
        self.topology.nodes.push(node);
        self.last_port.push(0);
    }

    fn add_switches(&mut self, role: &str, count: usize, radix: usize) -> Range<usize> {
        let first = self.topology.nodes.len();
        for number in 0..count {
            let name = format!("{role}{number}");
            let blank = Node::blank(NodeKind::Switch, radix as u8);
            self.add(Node { description: name.clone(), name, ..blank });
        }
        first..first + count
    }

    /// Returns the number of hosts on the fullest leaf.
    fn attach_hosts(&mut self, leaves: Range<usize>) -> usize {
        for host in 0..self.hosts {
            self.connect(host, leaves.start + host * leaves.len() / self.hosts, 1);
        }
        self.hosts.div_ceil(leaves.len())
    }

    fn connect(&mut self, lower: usize, upper: usize, cables: usize) {
        for _ in 0..cables {
            let ends = [lower, upper].map(|node| {
                self.last_port[node] += 1;
                PortRef { node, port: self.last_port[node] }
            });
            self.topology.links.push(Link::new(ends));
        }
    }
}

/// The fewest switches (but at least two) that give each of `below` switches its `uplinks`, and
/// the cables between each pair. OpenSM's ftree engine wants the same number for every pair.
fn top_level(below: usize, uplinks: usize, radix: usize) -> (usize, usize) {
    (2..uplinks)
        .map(|count| (count, uplinks.div_ceil(count)))
        .find(|&(count, cables)| below * cables <= radix && count * cables <= radix / 2)
        .unwrap_or((uplinks, 1))
}
