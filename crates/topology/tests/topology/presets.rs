//! The default fabric and `fat-tree:HOSTS`.

use std::collections::{BTreeMap, HashSet};

use softib_topology::{NodeKind, Topology};

use crate::{cables, fat_tree, invariants};

#[test]
fn the_default_is_two_hosts_on_a_switch() {
    let topology = Topology::default();
    invariants::check(&topology);
    assert_eq!(cables(&topology), ["softib0:1 switch0:1 4xEDR", "softib1:1 switch0:2 4xEDR"]);
}

#[test]
fn trees_are_valid_on_both_sides_of_each_change_of_shape() {
    for hosts in [1, 8, 9, 36, 37, 64, 200, 648, 649, 2048, 2049] {
        let topology = fat_tree(hosts).unwrap();
        invariants::check(&topology);
        let adapters = topology.nodes.iter().filter(|node| node.kind == NodeKind::Adapter);
        assert_eq!(adapters.count(), hosts);
    }
}

/// OpenSM's ftree engine refuses a tree whose leaves differ in their uplinks.
#[test]
fn every_leaf_has_the_same_uplinks_and_no_fewer_than_its_hosts() {
    for hosts in (9..700).step_by(11).chain([64, 2048, 10_000]) {
        let topology = fat_tree(hosts).unwrap();
        let mut leaves: BTreeMap<usize, (usize, BTreeMap<usize, usize>)> = BTreeMap::new();
        for [lower, upper] in topology.links.iter().map(|link| link.ends.map(|end| end.node)) {
            if lower < hosts {
                leaves.entry(upper).or_default().0 += 1;
            } else if let Some((_, uplinks)) = leaves.get_mut(&lower) {
                *uplinks.entry(upper).or_default() += 1;
            }
        }
        let mut shapes = HashSet::new();
        for (attached, uplinks) in leaves.values() {
            assert!(uplinks.values().sum::<usize>() >= *attached, "{hosts} hosts");
            shapes.extend(uplinks.values().map(|&cables| (uplinks.len(), cables)));
        }
        assert_eq!(shapes.len(), 1, "{hosts} hosts");
    }
}

#[test]
fn a_bad_preset_is_explained() {
    for (spec, expected) in [
        ("fat-tree:0", "needs a number of hosts"),
        ("fat-tree:many", "not \"many\""),
        ("fat-tree:49000", "49151 unicast LIDs"),
        ("fat-tree:4000000000", "49151 unicast LIDs"),
        ("fattree:64", "the one preset is fat-tree:HOSTS"),
    ] {
        let message = Topology::load(spec.as_ref()).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_topology_survives_serialization() {
    let topology = crate::parse(crate::LAB);
    let json = serde_json::to_string(&topology).unwrap();
    assert_eq!(serde_json::from_str::<Topology>(&json).unwrap(), topology);
}
