//! Runs the storm of `tests/c/storm`, and sees what it leaves in the daemon.

use std::{env, fs};

use super::{assert_nothing_is_left, run_case};
use crate::c_build::compile;
use crate::support::{SOFTIB, Sandbox, eventually, process_figure};

const KILLS: &str = "SOFTIB_STORM_KILLS";
const SEED: &str = "SOFTIB_STORM_SEED";

/// What the daemon's allocator may keep of a peak that the warm-up did not reach.
const SLACK_KIB: u64 = 1024;

/// Its listening socket is its standard input too, and its spare descriptor.
const LISTENERS: usize = 3;

#[derive(Debug)]
struct Holdings {
    descriptors: usize,
    kib: u64,
}

impl Holdings {
    fn of(daemon: u32) -> Self {
        let descriptors = || fs::read_dir(format!("/proc/{daemon}/fd")).unwrap().flatten();
        let targets = || descriptors().filter_map(|entry| fs::read_link(entry.path()).ok());
        eventually("the daemon watches no client, not even the last `softib status`", || {
            // One is the watchdog's, for the daemon itself.
            targets().filter(|target| target.to_string_lossy().contains("pidfd")).count() == 1
                && targets().filter(|target| target.to_string_lossy().contains("socket:")).count()
                    <= LISTENERS
        });
        // Another thread gives the programs' memory back, a little later.
        eventually("the daemon maps nothing but its table of keys", || {
            let maps = fs::read_to_string(format!("/proc/{daemon}/maps")).unwrap();
            maps.matches("/memfd:softib (").count() == 1
        });
        Self {
            descriptors: descriptors().count(),
            kib: process_figure(daemon, "RssAnon") + process_figure(daemon, "RssShmem"),
        }
    }
}

#[test]
fn kills_stops_and_flaps_harm_no_byte_and_leave_nothing() {
    let sandbox = Sandbox::with_fabric();
    let (program, daemon) = (compile("storm", "storm", sandbox.path()), sandbox.status().pid);
    let storm = |kills: &str| {
        let mut command = sandbox.run(&["--memory", "share"], &[&program, "storm"]);
        command.env(KILLS, kills).env(SEED, env::var(SEED).unwrap_or("1".into()));
        command.env("SOFTIB", SOFTIB);
        print!("{}", run_case(&sandbox, &mut command));
        assert_nothing_is_left(&sandbox);
        Holdings::of(daemon)
    };
    // The first XRC connection has the daemon set up memory of its own, which it keeps.
    let warm = storm("3");
    let after = storm(&env::var(KILLS).unwrap_or("40".into()));
    println!("The daemon before: {warm:?}\nand after: {after:?}");
    eventually("no descriptor is left", || Holdings::of(daemon).descriptors <= warm.descriptors);
    assert!(after.kib <= warm.kib + SLACK_KIB);
    let status = sandbox.status();
    assert!(status.direct_messages > 0 && status.engine_packets > 0);
}
