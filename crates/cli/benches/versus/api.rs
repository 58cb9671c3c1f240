//! The safe Rust API, beside the same loops in C on our libibverbs.
//!
//! Messages have 8 bytes and every request is signaled, so each buffer moves in and comes back.
//! Each end has an adapter, a thread and a core of its own.

use std::cell::OnceCell;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use softib_access::{
    Buffer, Completion, CompletionQueue, Device, Fabric, QueuePair, QueuePairOptions, Region,
    RemoteAccess, RemoteMemory, Request,
};
use tempfile::TempDir;

use crate::{ROUNDS, SOFTIB, compare};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/versus/api.c");

/// With this first argument, the benchmark's own executable is the Rust side.
const PLAY: &str = "--play-api";

const SIZE: usize = 8;
const SENDS: usize = 64;
const RECEIVES: usize = 128;
const BATCH: usize = 16;

/// The operation, the measure, and how many are timed.
const ROWS: [(&str, &str, u64); 5] = [
    ("send", "latency", 200_000),
    ("write", "latency", 200_000),
    ("read", "latency", 1_000_000),
    ("send", "rate", 1_000_000),
    ("write", "rate", 2_000_000),
];

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Send,
    Write,
    Read,
}

#[repr(align(128))]
struct Side {
    operation: Operation,
    is_latency: bool,
    queue_pair: QueuePair,
    completions: CompletionQueue,
    exposed: Region,
    remote: RemoteMemory,
    idle: Vec<Buffer>,
    ended: Vec<Completion>,
    posted: u64,
    arrived: u64,
}

impl Side {
    fn open(device: &Device, operation: Operation, is_latency: bool) -> Result<Self> {
        let adapter = device.open()?;
        let (domain, completions) =
            (adapter.create_domain()?, adapter.create_completion_queue(256)?);
        let mut queue_pair =
            domain.create_queue_pair(&completions, &QueuePairOptions::default())?;
        for buffer in domain.allocate_many(RECEIVES, SIZE)? {
            queue_pair.receive(0, buffer)?;
        }
        Ok(Self {
            operation,
            is_latency,
            queue_pair,
            completions,
            exposed: domain.expose(SIZE, RemoteAccess::READ | RemoteAccess::WRITE)?,
            remote: RemoteMemory::default(),
            idle: domain.allocate_many(SENDS, SIZE)?,
            ended: Vec::with_capacity(BATCH),
            posted: 0,
            arrived: 0,
        })
    }

    fn connect(&mut self, peer: &Self) -> Result<()> {
        self.remote = peer.exposed.remote();
        Ok(self.queue_pair.connect(&peer.queue_pair.endpoint()?)?)
    }

    fn progress(&mut self) -> Result<()> {
        self.completions.poll_into(BATCH, &mut self.ended)?;
        for ended in self.ended.drain(..) {
            if ended.is_receive() {
                self.arrived += 1;
                self.queue_pair.receive(0, ended.into_buffer()?)?;
            } else {
                self.idle.push(ended.into_buffer()?);
            }
        }
        Ok(())
    }

    fn post(&mut self) -> Result<()> {
        let mut buffer = loop {
            match self.idle.pop() {
                Some(buffer) => break buffer,
                None => self.progress()?,
            }
        };
        self.posted += 1;
        buffer.copy_from_slice(&self.posted.to_ne_bytes());
        Ok(self.queue_pair.post(match self.operation {
            Operation::Send => Request::send(buffer),
            Operation::Write => Request::write(buffer, self.remote),
            Operation::Read => Request::read(buffer, self.remote),
        })?)
    }

    fn settle(&mut self) -> Result<()> {
        while self.idle.len() < SENDS {
            self.progress()?;
        }
        Ok(())
    }

    fn await_message(&mut self, number: u64) -> Result<()> {
        while self.operation == Operation::Send && self.arrived < number {
            self.progress()?;
        }
        while self.operation == Operation::Write && self.exposed.load(0)? < number {}
        Ok(())
    }

    fn lead(&mut self, count: u64) -> Result<()> {
        for _ in 0..count {
            self.post()?;
            if self.is_latency {
                self.settle()?;
                self.await_message(self.posted)?;
            }
        }
        self.settle()
    }

    fn follow(&mut self, count: u64) -> Result<()> {
        for number in 1..=count {
            self.await_message(number)?;
            if self.is_latency {
                self.post()?;
                self.settle()?;
            }
        }
        Ok(())
    }
}

fn pin(allowed: &CpuSet, rank: usize) -> Result<()> {
    let (mut cores, mut one) =
        ((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)), CpuSet::new());
    one.set(cores.nth(rank).context("two cores are needed")?);
    Ok(sched_setaffinity(None, &one)?)
}

/// Prints the seconds for one operation, as the C program does.
fn play(operation: &str, measure: &str, count: &str) -> Result<()> {
    let operation = match operation {
        "send" => Operation::Send,
        "write" => Operation::Write,
        _ => Operation::Read,
    };
    let (is_latency, count, allowed) =
        (measure == "latency", count.parse::<u64>()?, sched_getaffinity(None)?);
    let devices = Fabric::current().devices()?;
    let mut leader = Side::open(&devices[0], operation, is_latency)?;
    let mut follower = Side::open(&devices[1], operation, is_latency)?;
    leader.connect(&follower)?;
    follower.connect(&leader)?;
    std::thread::scope(|scope| {
        if operation == Operation::Send || (operation == Operation::Write && is_latency) {
            // The leader would spin for ever without it.
            scope.spawn(|| {
                if let Err(error) =
                    pin(&allowed, 1).and_then(|()| follower.follow(count / 10 + count))
                {
                    eprintln!("{error}");
                    std::process::exit(1);
                }
            });
        }
        pin(&allowed, 0)?;
        leader.lead(count / 10)?;
        let start = Instant::now();
        leader.lead(count).map(|()| println!("{}", start.elapsed().as_secs_f64() / count as f64))
    })
}

pub fn play_if_asked() -> Option<Result<()>> {
    match &Vec::from_iter(std::env::args())[1..] {
        [flag, operation, measure, count] if flag == PLAY => Some(play(operation, measure, count)),
        _ => None,
    }
}

fn compile(program: &Path) -> bool {
    let mut compiler = Command::new("cc");
    compiler.args(["-O2", "-pthread", SOURCE, "-libverbs", "-o"]).arg(program);
    compiler.status().is_ok_and(|status| status.success())
}

pub fn run() -> Result<()> {
    let (folder, is_compiled) = (TempDir::new()?, OnceCell::new());
    let (in_rust, in_c) = (std::env::current_exe()?, folder.path().join("api"));
    for (operation, measure, count) in ROWS {
        let figure = |program: &Path, flag: Option<&str>| -> Result<f64> {
            let mut command = Command::new(SOFTIB);
            command.args(["run", "--private", "--"]).arg(program).args(flag);
            command.args([operation, measure, &count.to_string()]).stderr(Stdio::inherit());
            let output = command.output()?;
            ensure!(output.status.success(), "{command:?} failed");
            let microseconds = 1e6 * str::from_utf8(&output.stdout)?.trim().parse::<f64>()?;
            Ok(match (measure, operation) {
                ("rate", _) => 1.0 / microseconds,
                (_, "read") => microseconds,
                // Half of a round trip.
                _ => microseconds / 2.0,
            })
        };
        let unit = if measure == "rate" { "M/s" } else { "µs" };
        compare(&format!("Rust API, {operation} {measure}"), unit, "C", ROUNDS, || {
            ensure!(
                *is_compiled.get_or_init(|| compile(&in_c)),
                "libibverbs-dev must be installed"
            );
            Ok((figure(&in_rust, Some(PLAY))?, figure(&in_c, None)?))
        })?;
    }
    Ok(())
}
