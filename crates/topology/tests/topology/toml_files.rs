//! The TOML format. `files/lab.toml` is of version 1, and every release must read it unchanged.

use softib_topology::{Partition, PortRef};

use crate::{LAB, assert_refused, cables, edited, node, parse};

#[test]
fn open_ports_are_chosen_around_the_named_ones() {
    let expected = [
        "softib0:1 left:2 4xHDR",
        "mlx5_0:1 left:1 4xHDR",
        "mlx5_0:2 right:1 4xHDR",
        "mlx5_1:2 right:2 1xSDR",
        "spine:1 left:3 4xHDR",
        "spine:2 left:4 4xHDR",
        "spine:3 right:3 4xXDR",
        "spine:4 right:4 4xXDR",
        "right:36 gateway:1 4xHDR",
    ];
    assert_eq!(cables(&parse(LAB)), expected);
}

#[test]
fn stated_values_are_kept_and_the_rest_made_up() {
    let lab = parse(LAB);
    assert_eq!(node(&lab, "spine").guid, 0x0253_4900_00aa_0000);
    assert_eq!(node(&lab, "left").description, "Rack 1, top");
    let adapter = node(&lab, "mlx5_0");
    assert_eq!((adapter.vendor_id, adapter.device_id), (0x2c9, 4123));
    assert_eq!(adapter.description, "storage mlx5_0");
    assert_eq!((adapter.guid, adapter.ports[2].guid), (0x253_4900_0000_0200, 0x253_4900_0000_0202));
}

#[test]
fn full_membership_wins_over_limited() {
    let port = |(node, port)| PortRef { node, port };
    let full = [(1, 1), (1, 2), (2, 1), (2, 2)].map(port).into();
    let expected = Partition { name: "backup".into(), pkey: 16, full, limited: vec![port((0, 1))] };
    assert_eq!(parse(LAB).partitions, [expected]);
}

#[test]
fn adapters_are_found_by_host_name_or_guid() {
    let lab = parse(LAB);
    assert_eq!(lab.find_host("storage").unwrap(), [1, 2]);
    for name in ["mlx5_0", "0x0253490000000200", "0253:4900:0000:0202"] {
        assert_eq!(lab.find_host(name).unwrap(), [1]);
    }
    assert!(lab.find_host("storge").unwrap_err().to_string().contains("nearest: \"storage\""));
}

#[test]
fn other_spellings_give_the_same_fabric() {
    for text in [
        format!("\u{feff}{}", LAB.replace('\n', "\r\n")),
        edited(LAB, "version = 1", ""),
        edited(LAB, "\"HDR\"", "'hdr'"),
        edited(LAB, "\"1x\"", "1"),
        edited(LAB, "\"0x0253490000aa0000\"", "0x0253490000aa0000"),
        edited(LAB, "\"0x0253490000aa0000\"", "\"0253:4900:00aa:0000\""),
    ] {
        assert_eq!(parse(text), parse(LAB));
    }
}

#[test]
fn a_mistake_gets_its_line_and_cause() {
    for (old, new, expected) in [
        ("version = 1", "version = 2\nnovelty = 1", "line 2: this release of softib reads only"),
        ("version = 1", "version =\u{a0}1", r#"in "version =\u{a0}1""#),
        ("\"HDR\"", "\"HRD\"", "line 3: invalid value: string \"HRD\", expected SDR"),
        ("ports = 8", "prots = 8", "line 7: unknown field `prots`"),
        ("ports = 8", "ports = 255", "line 7: a node has 1 to 254 ports"),
        ("ports = 8", "ports = 3", "\"spine\" has no free port"),
        ("[[router]]", "[[routers]]", "line 17: unknown field `routers`"),
        ("name = \"right\"", "name = \"left\"", "is already used by the node on line 10"),
        ("right:36", "right:37", "line 19: \"right\" has no port 37"),
        ("right:36", "right:1", "port 1 of \"right\" already has a link"),
        ("[\"left\"]", "[\"lefty\"]", "line 23: nothing is named \"lefty\"; nearest: \"left\""),
        ("mlx5_1:2", "storage", "\"storage\" has several adapters"),
        ("host = \"login\"", "", "line 21: an adapter needs a `host`"),
        ("Rack 1", "\\u001b[2J", r#"line 12: the description "\u{1b}[2J, top" has a control"#),
        ("0x0010", "0x8010", "`full` and `limited` set the top bit"),
        ("[\"storage\"]", "[\"spine\"]", "\"spine\" is not a host or an adapter"),
    ] {
        assert_refused(edited(LAB, old, new), expected);
    }
    assert_refused(LAB.replace('\n', "\r"), "line 1: carriage return");
}
