//! What ibsim's net files add to the format of `ibnetdiscover`.

use std::fs;

use softib_topology::Topology;

use crate::{TYPED, assert_refused, cables, node, parse};

#[test]
fn identifiers_serve_as_descriptions_and_masks_as_rates() {
    let typed = parse(TYPED);
    let expected = ["top:1 softib0:1 4xEDR", "top:2 softib0:2 1xDDR", "top:4 softib1:1 4xEDR"];
    assert_eq!(cables(&typed), expected);
    assert_eq!(typed.find_host("beta").unwrap(), [2]);
}

#[test]
fn guids_count_on_from_a_stated_one() {
    let typed = parse(format!("hcaguids=0x500\n{TYPED}"));
    assert_eq!([typed.nodes[1].guid, typed.nodes[2].guid], [0x500, 0x503]);
}

#[test]
fn commands_change_the_fabric() {
    let commands = r#"
        Hca 1 "gamma"
        do Link "top"[3] "gamma"[1]
        do Baselid "gamma"[1] 40 1
        do Baselid "top"[0] 7
        do Guid "beta" 0x77
        do Guid "alpha"[2] 0x99
        do Start network
    "#;
    let typed = parse(format!("{TYPED}{commands}"));
    assert_eq!(cables(&typed)[2], "top:3 softib2:1 4xEDR");
    let port = node(&typed, "softib2").ports[1];
    assert_eq!((port.lid, port.lmc, node(&typed, "top").ports[0].lid), (Some(40), 1, Some(7)));
    assert_eq!([typed.nodes[2].guid, typed.nodes[1].ports[2].guid], [0x77, 0x99]);
}

#[test]
fn what_a_topology_cannot_hold_is_refused() {
    for (line, expected) in [
        (r#"do Error "top"[1] 50"#, "acts on a running fabric"),
        (r#"do Link "top"[3]"#, "line 13: expected Link"),
        (r#"do Link "top"[3] "beta"[1]"#, "already has a link, from line 5"),
        ("do Frobnicate", "line 13: expected a node"),
        (r#"module="rack""#, "not supported"),
        ("include rack.net", "line 13: expected include \"FILE\""),
        (r#"include "rack.net""#, "only in a topology that is read from a file"),
    ] {
        assert_refused(format!("{TYPED}{line}\n"), expected);
    }
}

/// Loads the first of `files`. An error is given without their folder.
fn load(files: &[(&str, &str)]) -> Result<Topology, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    Topology::load(folder.path().join(files[0].0).as_os_str())
        .map_err(|error| error.to_string().replace(&format!("{}/", folder.path().display()), ""))
}

#[test]
fn included_files_are_read_in_place() {
    let (switch, hosts) = TYPED.split_at(TYPED.find("Hca").unwrap());
    let (switch, hosts) = (switch.replace('\n', "\r\n"), hosts.trim_end());
    let main = "include \"switch\"\ninclude \"nested\" # the hosts\n";
    let nested = "include \"hosts\"";
    let files = [("main", main), ("switch", &switch), ("nested", nested), ("hosts", hosts)];
    assert_eq!(load(&files).unwrap(), parse(TYPED));
}

#[test]
fn an_error_names_the_file_that_it_is_in() {
    let main = "include \"part\"\n\nHca 1 \"beta\"\n";
    for (part, expected) in [
        ("\nHca 0 \"alpha\"", "part, line 2: a node has 1 to 254 ports, not 0"),
        (TYPED, "main, line 3: \"beta\" is already defined on line 11 of part"),
        ("Hca 1 \"a\"\nHca 1 \"a\"", "part, line 2: \"a\" is already defined on line 1"),
        ("include \"main\"", "part, line 1: cannot include \"main\": it is already part"),
        ("include \"absent\"", "part, line 1: cannot include \"absent\": no such file"),
        ("include \".\"", "part, line 1: cannot include \".\": no such file"),
        ("Dear diary", "main, line 1: cannot include \"part\": it is not a net file"),
    ] {
        let message = load(&[("main", main), ("part", part)]).unwrap_err();
        assert!(message.starts_with(expected), "{message}");
    }
}

#[test]
fn a_name_that_fits_two_files_is_refused() {
    // Tests run in the crate's folder.
    let message = load(&[("main", "include \"Cargo.toml\""), ("Cargo.toml", TYPED)]).unwrap_err();
    assert!(message.contains("another in the current folder"), "{message}");
}
