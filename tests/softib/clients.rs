//! Debian's own RDMA programs, unmodified.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::{MODES, SOFTIB, Sandbox, start_pair, stdout, text};

/// `-c` has them check what they receive.
const PINGPONGS: [&str; 12] = [
    "ibv_rc_pingpong -c -n 200",
    "ibv_rc_pingpong -c -n 200 -e",
    "ibv_rc_pingpong -c -n 200 -N",
    "ibv_rc_pingpong -c -n 10 -s 1000000",
    "ibv_uc_pingpong -c -n 200",
    "ibv_ud_pingpong -c -n 200 -s 512",
    "ibv_ud_pingpong -c -n 200 -s 512 -g 0",
    "ibv_srq_pingpong -c -n 200 -e",
    "ibv_rc_pingpong -c -n 200 -o",
    "ibv_rc_pingpong -c -n 200 -o -O -P",
    "ibv_rc_pingpong -c -n 200 -j",
    "ibv_rc_pingpong -c -n 200 -t",
];

const PERFTESTS: [&str; 14] = [
    "ib_send_lat",
    "ib_send_lat -c UD",
    "ib_send_bw --use-srq",
    "ib_send_bw -c UC",
    "ib_write_lat",
    "ib_write_bw -b -q 4",
    "ib_write_bw -s 64 -l 8 -I 64",
    "ib_write_bw -c XRC",
    "ib_send_lat -c XRC",
    "ib_read_bw",
    "ib_read_lat -e",
    "ib_atomic_lat",
    "ib_atomic_lat -e",
    "ib_atomic_bw -A CMP_AND_SWAP",
];

fn check_pair(line: &str, result: &str, command: impl Fn(&[&str]) -> Command) {
    let [server, client] = start_pair(line, command);
    let outputs = [client.finish(), server.finish()];
    for output in &outputs {
        let printed = text(&output.stdout) + &text(&output.stderr);
        assert!(
            output.status.success() && !printed.contains("invalid data"),
            "{line}: {}\n{printed}",
            output.status
        );
    }
    assert!(text(&outputs[0].stdout).contains(result), "{line}: {}", text(&outputs[0].stdout));
}

fn check_all(mode: &[&str]) -> u64 {
    let sandbox = Sandbox::with_fabric();
    assert_eq!(
        stdout(&mut sandbox.run(mode, &["ibv_devinfo", "-v"])).matches("PORT_ACTIVE (4)").count(),
        2
    );
    for line in PINGPONGS {
        check_pair(line, "iters in", |words| sandbox.run(mode, words));
    }
    check_pair("ibv_xsrq_pingpong -n 200", "success", |words| sandbox.run(mode, words));
    for line in PERFTESTS {
        check_pair(&format!("{line} -F -n 200"), "#iterations", |words| sandbox.run(mode, words));
    }
    sandbox.status().direct_messages
}

#[test]
fn run_as_they_are() {
    assert!(check_all(MODES[0]) > 3000);
}

#[test]
fn run_on_the_packet_path() {
    assert_eq!(check_all(MODES[1]), 0);
}

#[test]
fn run_with_their_pages_moved() {
    assert!(check_all(MODES[2]) > 3000);
}

#[test]
fn run_without_privileges() {
    const NOBODY: u32 = 65534;
    let sandbox = Sandbox::new();
    // The build's folder may be closed to other users. `cp` does the writing, since a descriptor
    // open for that here could leak into another test's child and make the copy busy.
    let softib = sandbox.path().join("softib");
    stdout(Command::new("cp").arg(SOFTIB).arg(&softib));
    for line in [PINGPONGS[0], PINGPONGS[3]] {
        check_pair(line, "iters in", |words| {
            let mut command = sandbox.command(&softib);
            if rustix::process::geteuid().is_root() {
                command.uid(NOBODY).gid(NOBODY);
            }
            command.args(["run", "--"]).args(words);
            command
        });
    }
}

/// Its first request goes to the engine, since the target is only in RTR.
#[test]
fn a_program_that_keeps_its_queue_full_gets_the_direct_path_back() {
    // Each of the larger messages lasts longer than the daemon waits for a queue to move.
    let cases = [("share", 16_384, 20_000, 10_000), ("auto", 4 << 20, 600, 60)];
    for (memory, size, count, direct) in cases {
        let sandbox = Sandbox::with_fabric();
        let line = format!("ib_write_bw -F -s {size} -n {count} --noPeak");
        check_pair(&line, "#iterations", |words| sandbox.run(&["--memory", memory], words));
        assert!(sandbox.status().direct_messages > direct, "{line}");
    }
}
