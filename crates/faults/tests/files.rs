//! Fault files as people write them, and the three ways of saying one fault.

use std::time::Duration;

use softib_faults::{Damage, Effect, Fault, Plan, Trigger, file};

const VERSION_1: &str = include_str!("version-1.toml");

fn plans(bytes: &[u8]) -> Vec<Plan> {
    file::parse(bytes).unwrap().into_iter().map(|(_, fault)| fault.plan().unwrap()).collect()
}

/// The file is one that users of version 1 may have, so it never changes.
#[test]
fn a_file_of_every_kind_is_what_the_builders_make() {
    let (port, ms) = ("softib0:1", Duration::from_millis);
    let built = [
        Fault::link_down(port).at(ms(1500)).lasting(ms(200)),
        Fault::link_up(port).after_packets(1000),
        Fault::flap(port, ms(50), ms(60_000)).times(3),
        Fault::node_remove("spine0").after_requests(10).matching("write"),
        Fault::node_add("spine0"),
        Fault::loss(port, 0.05),
        Fault::delay(port, Duration::from_micros(250)),
        Fault::reorder(port, 0.1, ms(1)),
        Fault::duplicate(port, 1.0),
        Fault::corrupt(port, 0.001).set("silent", true),
        Fault::rate_limit(port, 100_000_000),
        Fault::queue_pair_error("softib1").number(0x11),
        Fault::completion_queue_error("softib1"),
        Fault::shared_receive_queue_error("softib1"),
        Fault::event(port, "pkey_change"),
        Fault::manager_restart(),
        Fault::fail_call("ibv_reg_mr", 3, "12"),
        Fault::locked_memory(64 << 10),
    ];
    let later = [
        Fault::cm_event("softib0", "ROUTE_ERROR").set("instead_of", "ROUTE_RESOLVED"),
        Fault::new("host-crash").set("target", "host2"),
    ];
    let text = "[[fault]]\nkind = 'cm-event'\ntarget = 'softib0'\nevent = 'route_error'\n\
                instead_of = 'RDMA_CM_EVENT_ROUTE_RESOLVED'\n\
                [[fault]]\nkind = 'host-crash'\ntarget = 'host2'";
    assert_eq!(built.len() + later.len(), softib_faults::KINDS.len());
    assert_eq!(plans(text.as_bytes()), later.map(|fault| fault.plan().unwrap()));
    assert_eq!(plans(VERSION_1.as_bytes()), built.map(|fault| fault.seed(7).plan().unwrap()));
}

#[test]
fn values_mean_what_they_say() {
    let plan = &plans(b"seed = 1\nfault = [{ kind = 'rate_limit', target = 'a', rate = '1.5 MB/s', after-packets = 1_000, for = '2min', seed = 2 }]")[0];
    assert_eq!(plan.effect, Effect::Damage(Damage::Rate { bits_per_second: 12e6 }, 1.0));
    assert_eq!(
        (plan.trigger, plan.lasts, plan.seed),
        (Trigger::AfterPackets(1000), Some(Duration::from_secs(120)), 2)
    );
}

#[test]
fn how_a_file_is_saved_makes_no_difference() {
    let utf16 = |text: String| text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved: [Vec<u8>; 3] = [
        VERSION_1.replace('\n', "\r\n").into(),
        format!("\u{feff}{VERSION_1}").into(),
        utf16(format!("\u{feff}{VERSION_1}")),
    ];
    saved.iter().for_each(|bytes| assert_eq!(plans(bytes), plans(VERSION_1.as_bytes())));
}

#[test]
fn a_mistake_gets_its_line_and_its_cause() {
    let cases = [
        (
            "probability = 5",
            "line 4: `probability`: expected a share from 0 to 1 or a percentage, such as 0.05 or \
             5%, not \"5\"",
        ),
        ("probability = '0,5'", "line 4: `probability`: expected a share"),
        ("probability = nan", "line 4: `probability`: expected a share"),
        (
            "probabilty = 0.5",
            "line 4: loss has no setting \"probabilty\"; it takes target, probability, at,",
        ),
        ("", "line 1: loss needs `probability`"),
        (
            "probability = 1\nfor = 100",
            "line 5: `for`: expected a number and its unit, such as 250ms, not \"100\"",
        ),
        ("probability = 1\nat = '1m'", "line 5: `at`: expected a number and its unit"),
        (
            "probability = 1\nat = '99999999999h'",
            "line 5: `at`: \"99999999999h\" is more than a year",
        ),
        ("probability = 1\nat = '1s'\nafter_packets = 3", "line 1: give only one of"),
        (
            "probability = 1\nafter_packets = 3\nafter-packets = 4",
            "line 5: `after_packets`: it is given twice",
        ),
        ("probability = 1\ntimes = -1", "line 5: `times`: expected a whole number"),
        ("probability = [1]", "line 4: expected a string or a number, found: array"),
        (
            "probability = 1\n[[faults]]",
            "line 5: \"faults\" is not one of version, seed and [[fault]]",
        ),
        ("probability = 1\n\"\\u001b[2J\" = 1", "line 5: loss has no setting \"\\u{1b}[2J\""),
    ];
    for (lines, expected) in cases {
        let error = file::parse(
            format!("[[fault]]\nkind = 'loss'\ntarget = 'softib0'\n{lines}").as_bytes(),
        )
        .unwrap_err()
        .to_string();
        assert!(error.starts_with(expected), "{lines}: {error}");
    }
    let error = |text: &str| file::parse(text.as_bytes()).unwrap_err().to_string();
    assert_eq!(
        error("version = 2\nchaos = true"),
        "line 1: this release of softib reads only version 1"
    );
    assert_eq!(
        error("[fault]\nkind = 'loss'"),
        "line 1: each fault starts with [[fault]], in double brackets"
    );
    assert_eq!(error("\n"), "the file is empty");
    assert_eq!(error(&" ".repeat(2 << 20)), "a fault file may have at most 1 MiB");
}
