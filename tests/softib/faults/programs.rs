//! Unmodified programs under faults.

use std::io::{BufRead, BufReader};

use super::softib;
use crate::support::{Running, Sandbox, eventually, start_pair, start_pair_on, text};

/// 8 tries of 67 ms.
const STREAM: &str = "ib_write_bw -F -u 14 -n 20000 -s 4096";

#[track_caller]
fn assert_succeeds(pair: [Running; 2]) {
    for output in pair.map(Running::finish) {
        assert!(output.status.success(), "{}", text(&output.stderr));
    }
}

#[test]
fn a_flap_within_the_retry_budget_loses_nothing_and_shows_both_events() {
    let sandbox = Sandbox::with_fabric();
    let mut watcher = Running::start(
        &mut sandbox.run(&[], &["stdbuf", "-oL", "ibv_asyncwatch", "-d", "softib0"]),
    );
    let mut events =
        BufReader::new(watcher.child().stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(events.next().unwrap().contains("async event FD"));
    softib(&sandbox, "link down softib0:1 after_requests=1000 for=100ms");
    assert_succeeds(start_pair(STREAM, |words| sandbox.run(&[], words)));
    assert_eq!(sandbox.status().adapters[0].ports[0].counters.link_downed, 1);
    assert!(events.next().unwrap().contains("IBV_EVENT_PORT_ERR"));
    assert!(events.any(|line| line.contains("IBV_EVENT_PORT_ACTIVE")));
}

#[test]
fn a_longer_one_ends_in_retry_exceeded() {
    let sandbox = Sandbox::with_fabric();
    softib(&sandbox, "link down softib0:1 after_requests=1000 for=1min");
    let [_server, client] = start_pair(STREAM, |words| sandbox.run(&[], words));
    assert!(text(&client.finish().stderr).contains("Failed status 12"));
}

#[test]
fn traffic_goes_round_a_spine_that_is_removed() {
    let sandbox = Sandbox::new();
    let topology = "switch = [{ name = 'spine0' }, { name = 'spine1' },
        { name = 'left', links = ['spine0', 'spine1'] }, { name = 'right', links = ['spine0', \
                    'spine1'] }]
        adapter = [{ host = 'a', links = ['left'] }, { host = 'b', links = ['right'] }]";
    std::fs::write(sandbox.path().join("spines.toml"), topology).unwrap();
    softib(&sandbox, "up --topology spines.toml");
    let mut pair = start_pair_on(["softib0", "softib1"], "ib_write_bw -F -u 14 -D 600", |words| {
        sandbox.run(&[], words)
    });
    let received = || sandbox.status().adapters[0].ports[0].counters.received_bytes;
    for spine in ["spine0", "spine1", "spine0"] {
        eventually("data flows", || received() > 0);
        softib(&sandbox, "fault clear");
        softib(&sandbox, &format!("fault add node-remove {spine}"));
        let before = received();
        eventually("data flows without it", || received() > before + 50_000_000);
    }
    assert!(pair.iter_mut().all(|end| end.child().try_wait().unwrap().is_none()));
    softib(&sandbox, "fault add node-remove spine1");
    let [_server, client] = pair;
    assert!(text(&client.finish().stderr).contains("Failed status 12"));
}
