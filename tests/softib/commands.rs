//! The command line, and the life of a fabric.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use softib_fabric::status::Status;

use crate::support::*;

/// Asserts that the command fails with `code` and one line, which holds `cause`.
#[track_caller]
pub fn assert_refused(command: &mut Command, code: i32, cause: &str) {
    let output = command.output().unwrap();
    let complaint = text(&output.stderr);
    assert_eq!(
        (output.status.code(), complaint.lines().count(), output.stdout.len()),
        (Some(code), 1, 0),
        "{complaint}"
    );
    assert!(complaint.starts_with("softib: ") && complaint.contains(cause), "{complaint}");
}

fn daemon_seen_by(command: &mut Command) -> u32 {
    serde_json::from_str::<Status>(&stdout(command)).unwrap().pid
}

#[test]
fn run_passes_on_streams_status_and_signals_and_adds_nothing() {
    let sandbox = Sandbox::new();
    let mut running =
        Running::start(&mut sandbox.run(&[], &["sh", "-c", "cat; echo oops >&2; exit 7"]));
    running.child().stdin.as_mut().unwrap().write_all(b"hello").unwrap();
    let output = running.finish();
    assert_eq!(
        (output.status.code(), &output.stdout[..], &output.stderr[..]),
        (Some(7), &b"hello"[..], &b"oops\n"[..])
    );

    let killed = sandbox.run(&[], &["sh", "-c", "kill -TERM $$"]).status().unwrap();
    assert_eq!(killed.signal(), Some(libc::SIGTERM));
}

#[test]
fn a_fabric_from_run_lasts_as_long_as_its_program_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    let running = Running::start(&mut sandbox.run(&[], &["cat"]));
    eventually("the fabric is up", || {
        sandbox.softib(&["status"]).output().unwrap().status.success()
    });
    let daemon = sandbox.status().pid;
    std::thread::sleep(Duration::from_millis(1500));
    assert_eq!(sandbox.status().pid, daemon);
    running.finish();
    eventually("the daemon ends", || !is_alive(daemon));
    assert!(!sandbox.fabric().exists());
}

#[test]
fn a_fabric_from_up_sleeps_until_down() {
    let sandbox = Sandbox::with_fabric();
    let [server, client] = start_pair("ibv_rc_pingpong", |words| sandbox.run(&[], words));
    assert!(client.finish().status.success() && server.finish().status.success());
    let daemon = sandbox.status().pid;
    std::thread::sleep(Duration::from_millis(200));
    let wakeups = || {
        ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"]
            .map(|name| process_figure(daemon, name))
    };
    let before = wakeups();
    std::thread::sleep(Duration::from_millis(1300));
    assert_eq!(wakeups(), before);
    assert!(process_figure(daemon, "VmRSS") < 20_000);

    stdout(&mut sandbox.softib(&["down"]));
    assert!(!sandbox.fabric().exists());
    eventually("the daemon ends", || !is_alive(daemon));
    assert_refused(&mut sandbox.softib(&["status"]), 1, "no fabric is running");
    stdout(&mut sandbox.softib(&["down"]));
}

#[test]
fn twenty_runs_at_once_share_one_daemon() {
    let sandbox = Sandbox::new();
    let script = r#""$0" status --json | grep -m1 pid; cat"#;
    let mut runs: Vec<_> = (0..20)
        .map(|_| Running::start(&mut sandbox.run(&[], &["sh", "-c", script, SOFTIB])))
        .collect();
    let first_line = |run: &mut Running| {
        BufReader::new(run.child().stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
    };
    let seen: Vec<_> = runs.iter_mut().map(first_line).collect();
    assert_eq!(seen, vec![format!("  \"pid\": {},", sandbox.status().pid); 20]);
}

#[test]
fn named_and_private_fabrics_are_apart_and_subcommands_follow_run() {
    let sandbox = Sandbox::with_fabric();
    let inside =
        |options: &[&str]| daemon_seen_by(&mut sandbox.run(options, &[SOFTIB, "status", "--json"]));
    let mut daemons = [
        inside(&[]),
        inside(&["--private"]),
        inside(&["--private"]),
        inside(&["--fabric", "other"]),
    ];
    assert_eq!(daemons[0], sandbox.status().pid);
    daemons.sort_unstable();
    assert!(daemons.windows(2).all(|pair| pair[0] != pair[1]));
}

#[test]
fn what_a_killed_daemon_left_is_no_obstacle_and_is_cleared_away() {
    let sandbox = Sandbox::with_fabric();
    let private = daemon_seen_by(&mut sandbox.run(&["--private"], &[SOFTIB, "status", "--json"]));
    for daemon in [private, sandbox.status().pid] {
        signal(daemon, Signal::KILL);
        eventually("the daemon ends", || !is_alive(daemon));
    }
    assert!(sandbox.fabric().join("socket").exists());
    assert!(stdout(&mut sandbox.run(&[], &["ibv_devices"])).contains("softib1"));
    let names = fs::read_dir(sandbox.root()).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_string_lossy().contains("private")).count(), 0);
}

#[test]
fn a_program_that_cannot_run_gets_one_line() {
    let sandbox = Sandbox::new();
    assert_refused(
        &mut sandbox.run(&[], &["no\nsuch\x1b[2J"]),
        127,
        r#"cannot run "no\nsuch\u{1b}[2J": No such file"#,
    );
    assert_refused(&mut sandbox.run(&[], &["/dev/null"]), 126, "Permission denied");
}

#[test]
fn a_newcomers_slip_gets_the_right_words() {
    let sandbox = Sandbox::new();
    fs::copy("/bin/true", sandbox.path().join("my-test")).unwrap();
    let refuse = |line: &str, code, cause| {
        let words: Vec<_> = line.split(' ').collect();
        assert_refused(sandbox.softib(&words).env("PATH", "/usr/bin"), code, cause);
    };
    refuse("run -- my-test", 127, r#"did you mean "./my-test"?"#);
    refuse("run -- ibnetdiscover", 127, r#"did you mean "/usr/sbin/ibnetdiscover"?"#);
    refuse("run --strict 7 -- true", 127, "write --strict=7");
    refuse("run --node host2 -- true", 125, "was not started with --hosts");
}

#[test]
fn a_program_on_one_fabric_can_stop_another() {
    let sandbox = Sandbox::new();
    let script = r#""$0" up --fabric inner
        "$0" run --fabric inner -- sh -c 'ibv_devinfo; ls /sys/class/infiniband/*/ /dev/infiniband'
        "$0" down --fabric inner"#;
    stdout(&mut sandbox.run(&["--private"], &["sh", "-ec", script, SOFTIB]));
    assert!(!sandbox.root().join("inner").exists());
}

/// What `find` visits, `rm -r` would remove.
#[test]
fn a_walk_of_a_fabrics_folder_stays_inside_it() {
    let sandbox = Sandbox::with_fabric();
    stdout(&mut sandbox.run(&[], &["sh", "-c", "ls /sys/class/infiniband/*/ /dev/infiniband"]));
    for script in [
        "cd $0/device-files && find . -printf '%p %i\\n'",
        "cd $0/device-files/.softib-root-* && stat -c '%n %i' dev",
    ] {
        let fabric = sandbox.fabric().display().to_string();
        let real = stdout(sandbox.command("sh").args(["-c", script, &fabric]));
        assert!(real.contains("dev "), "{real}");
        assert_eq!(stdout(&mut sandbox.run(&[], &["sh", "-c", script, &fabric])), real);
    }
}

#[test]
fn every_example_is_listed_and_printed() {
    let sandbox = Sandbox::new();
    let listed = stdout(&mut sandbox.softib(&["example"]));
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples")).unwrap().flatten() {
        let name = file.file_name().into_string().unwrap();
        assert!(listed.contains(&name), "{listed}");
        let printed = stdout(&mut sandbox.softib(&["example", &name]));
        assert_eq!(printed, fs::read_to_string(file.path()).unwrap());
    }
}

#[test]
fn an_unusable_runtime_folder_gets_one_line() {
    let sandbox = Sandbox::new();
    let refuse = |name: &str, cause: &str| {
        assert_refused(
            sandbox.run(&[], &["true"]).env("SOFTIB_DIR", sandbox.path().join(name)),
            125,
            cause,
        );
    };
    refuse("missing", "No such file or directory");
    fs::write(sandbox.path().join("file"), "").unwrap();
    refuse("file", "Not a directory");
    fs::create_dir(sandbox.path().join("two words")).unwrap();
    refuse("two words", "a path with a space");

    std::os::unix::fs::symlink(sandbox.path().join("two words"), sandbox.root()).unwrap();
    refuse(".", "cannot open the folder");
    fs::remove_file(sandbox.root()).unwrap();
    fs::create_dir(sandbox.root()).unwrap();
    fs::set_permissions(sandbox.root(), Permissions::from_mode(0o755)).unwrap();
    refuse(".", "is open to other users");
}

#[test]
fn a_long_or_relative_runtime_folder_works() {
    let (sandbox, name) = (Sandbox::new(), "long".repeat(50));
    fs::create_dir(sandbox.path().join(&name)).unwrap();
    let listed =
        stdout(sandbox.run(&[], &["sh", "-c", "cd / && ibv_devices"]).env("SOFTIB_DIR", name));
    assert!(listed.contains("softib0"));
}

#[test]
fn a_fabric_name_cannot_leave_the_runtime_folder() {
    let sandbox = Sandbox::new();
    for name in ["../elsewhere", "..", "", "a/b"] {
        assert_eq!(
            sandbox.softib(&["up", "--fabric", name]).output().unwrap().status.code(),
            Some(2)
        );
    }
}

#[test]
fn down_removes_nothing_that_a_daemon_did_not_make() {
    let sandbox = Sandbox::with_fabric();
    let folder = sandbox.root().join("mine");
    fs::create_dir(&folder).unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o700)).unwrap();
    fs::write(folder.join("notes"), "").unwrap();
    assert_refused(sandbox.softib(&["down"]).env("SOFTIB_FABRIC", &folder), 1, "not empty");
    assert!(folder.join("notes").exists());
}

#[test]
fn env_puts_a_shell_on_the_fabric_and_keeps_its_text_as_text() {
    let sandbox = Sandbox::new();
    assert_refused(&mut sandbox.softib(&["env"]), 1, "`softib up` starts one");
    stdout(&mut sandbox.softib(&["up"]));
    let odd = "/it's $(false) `here`";
    let script = r#"eval "$("$0" env)"; eval "$("$0" env)"; ibv_devices; echo "$LD_LIBRARY_PATH""#;
    let printed =
        stdout(sandbox.command("sh").args(["-c", script, SOFTIB]).env("LD_LIBRARY_PATH", odd));
    assert!(printed.contains("softib1") && printed.ends_with(&format!(":{odd}\n")), "{printed}");
    assert_eq!(printed.matches(".lib-").count(), 1);
}

#[test]
fn up_sets_the_path_for_everyone_and_does_not_pretend_to_change_it() {
    let sandbox = Sandbox::new();
    stdout(&mut sandbox.softib(&["up", "--path", "packet"]));
    assert_refused(&mut sandbox.softib(&["up", "--path", "auto"]), 1, "another --path");
    let [server, client] = start_pair("ibv_rc_pingpong -n 10", |words| sandbox.run(&[], words));
    assert!(client.finish().status.success() && server.finish().status.success());
    let status = sandbox.status();
    assert!(
        status.direct_messages == 0 && status.adapters[0].ports[0].counters.sent_bytes > 10 * 4096
    );
    assert!(stdout(&mut sandbox.softib(&["status"])).contains("softib1:1  host1  active  2"));
}

#[test]
fn bench_measures_each_operation() {
    let printed = stdout(&mut Sandbox::new().softib(&["bench"]));
    assert_eq!(
        [" µs", " M/s", " GB/s"].map(|unit| printed.matches(unit).count()),
        [4, 4, 3],
        "{printed}"
    );
}
