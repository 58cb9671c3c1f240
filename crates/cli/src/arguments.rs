//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use softib_device::explain::Kind;
use softib_provider::EventKind;
use softib_topology::hosts::MAX_HOSTS;

use crate::fabrics::Place;

/// An InfiniBand network in user space: no hardware, no root, no kernel module.
#[derive(Parser)]
#[command(name = "softib", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub action: Action,
}

#[derive(Subcommand)]
pub enum Action {
    /// Run a program on the fabric, starting the fabric if need be
    Run {
        /// Use a fresh fabric, for this program and its children alone
        #[arg(long, conflicts_with = "fabric")]
        private: bool,
        #[command(flatten)]
        fabric: FabricChoice,
        #[command(flatten)]
        shape: Shape,
        /// Record every packet on the fabric in this pcap file
        #[arg(long, value_name = "FILE")]
        capture: Option<PathBuf>,
        /// Inject the faults in this TOML file, for as long as the program runs
        #[arg(long, value_name = "FILE")]
        faults: Option<PathBuf>,
        #[command(flatten)]
        options: ProgramOptions,
        #[command(flatten)]
        verdict: Verdict,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
        command: Vec<OsString>,
    },
    /// Start the fabric, and keep it up until `softib down`
    Up {
        #[command(flatten)]
        fabric: FabricChoice,
        #[command(flatten)]
        shape: Shape,
        /// Record every packet on the fabric in this pcap file
        #[arg(long, value_name = "FILE")]
        capture: Option<PathBuf>,
        /// Inject the faults in this TOML file
        #[arg(long, value_name = "FILE")]
        faults: Option<PathBuf>,
        /// How data moves, for every program on this fabric
        #[arg(long)]
        path: Option<DataPath>,
    },
    /// Stop the fabric. Programs that still use it see their adapter fail
    Down {
        #[command(flatten)]
        fabric: FabricChoice,
    },
    /// Show the fabric's adapters, switches, ports and programs
    Status {
        #[command(flatten)]
        fabric: FabricChoice,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print what puts a shell on a running fabric: eval "$(softib env)"
    Env {
        #[command(flatten)]
        fabric: FabricChoice,
        #[command(flatten)]
        options: ProgramOptions,
    },
    /// Record the packets of a running fabric for Wireshark, until interrupted
    Capture {
        #[command(flatten)]
        fabric: FabricChoice,
        /// Stop after this many packets
        #[arg(long, short, value_name = "PACKETS")]
        count: Option<usize>,
        /// The pcap file to write [default: standard output]
        file: Option<PathBuf>,
    },
    /// Follow the events of every adapter and switch, until interrupted
    Events {
        #[command(flatten)]
        fabric: FabricChoice,
        /// Only these events [default: all but completion and command_done]
        #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = crate::events::parser())]
        mask: Vec<EventKind>,
        /// Print a line of JSON for each
        #[arg(long)]
        json: bool,
    },
    /// Pull a cable, plug it in again, or do both over and over
    Link {
        #[command(flatten)]
        fabric: FabricChoice,
        change: LinkChange,
        /// Either end of the link, as NAME:PORT
        port: String,
        /// The settings of `softib fault add`
        #[arg(value_name = "KEY=VALUE")]
        settings: Vec<String>,
    },
    /// Break a running fabric on purpose
    Fault {
        #[command(flatten)]
        fabric: FabricChoice,
        #[command(subcommand)]
        action: FaultAction,
    },
    /// Watch ports, programs and queue pairs
    Top {
        #[command(flatten)]
        fabric: FabricChoice,
        /// Print the view of one second as text. That is the default unless the output is a terminal
        #[arg(long)]
        once: bool,
    },
    /// List the adapter models, or print one as a file to start from
    Adapters {
        /// A shipped model, or a file to check
        model: Option<OsString>,
    },
    /// Keep the adapters' sysfs files current in a folder, until interrupted
    Sysfs {
        #[command(flatten)]
        fabric: FabricChoice,
        /// Only the adapters of this host, or the one with this name or GUID
        #[arg(long, value_name = "NAME")]
        node: Option<String>,
        /// Write them once, and end
        #[arg(long)]
        once: bool,
        /// An empty or new folder, which then stands for /sys
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Find out which ways of reaching memory work on this machine
    Doctor,
    /// Draw the fabric, or a topology
    Graph {
        #[command(flatten)]
        fabric: FabricChoice,
        /// Draw this topology, and not a running fabric
        #[arg(long, value_name = "FILE", conflicts_with = "fabric")]
        topology: Option<OsString>,
        #[arg(long, default_value = "svg")]
        format: Drawing,
        /// Mark the route between two hosts, adapters or ports
        #[arg(long, num_args = 2, value_names = ["FROM", "TO"])]
        route: Vec<String>,
        #[command(flatten)]
        traffic: Traffic,
        /// Draw every node, however wide the picture gets
        #[arg(long)]
        unfold: bool,
    },
    /// Show a route, or the load that a traffic pattern would put on each link
    Routes {
        #[command(flatten)]
        fabric: FabricChoice,
        /// Let the built-in subnet manager route this topology, and ask no running fabric
        #[arg(long, value_name = "FILE", conflicts_with_all = ["fabric", "live"])]
        topology: Option<OsString>,
        /// Two hosts, adapters, switches or ports
        #[arg(num_args = 2, value_names = ["FROM", "TO"], conflicts_with_all = ["pattern", "live"])]
        #[arg(required_unless_present_any = ["pattern", "live"], action = clap::ArgAction::Set)]
        ends: Vec<String>,
        #[command(flatten)]
        traffic: Traffic,
        /// List every link and flow, and not only the worst ten
        #[arg(long)]
        all: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Measure latency and bandwidth between two processes
    Bench {
        /// How data moves
        #[arg(long)]
        path: Option<DataPath>,
    },
    /// List the example programs of the guides, or print one
    Example {
        #[arg(value_name = "FILE", value_parser = crate::examples::names())]
        name: Option<String>,
    },
    /// Print a script that teaches a shell to complete softib's commands
    Completions { shell: clap_complete::Shell },
    /// Print a manual page, in the format that man reads
    Man {
        /// The command whose page to print [default: softib's own]
        #[arg(conflicts_with = "folder")]
        command: Vec<String>,
        /// Write every page into this folder instead
        #[arg(long, value_name = "DIR")]
        folder: Option<PathBuf>,
    },
    #[command(hide = true)]
    BenchPeer,
    #[command(hide = true)]
    DoctorPeer { pid: i32, address: usize },
    #[command(hide = true)]
    Daemon { folder: PathBuf },
    #[command(hide = true)]
    Keeper { folder: PathBuf, starter: i32 },
    #[command(hide = true)]
    DoctorHosts,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LinkChange {
    Down,
    Up,
    Flap,
}

#[derive(Subcommand)]
pub enum FaultAction {
    /// Inject a fault, and print its id
    #[command(after_help = crate::faults::help())]
    Add {
        kind: String,
        /// Its target, and then its settings
        #[arg(value_name = "TARGET | KEY=VALUE")]
        words: Vec<String>,
    },
    /// Inject the faults in a TOML file, and print their ids
    Load { file: PathBuf },
    /// Check a TOML file without a fabric, and print its faults as `add` takes them
    Check { file: PathBuf },
    /// Show the faults that wait or last
    List,
    /// End one fault, or all, and undo what can be undone
    Clear { id: Option<u32> },
}

#[derive(Args)]
pub struct FabricChoice {
    /// Use the fabric of this name [default: that of an enclosing `softib run`, or "default"]
    #[arg(long, global = true, value_name = "NAME", value_parser = fabric_name)]
    fabric: Option<String>,
}

impl FabricChoice {
    pub fn place(&self) -> Place {
        self.fabric.as_deref().map_or_else(Place::current, Place::named)
    }
}

/// Names become folders, beside softib's own, which start with a dot.
fn fabric_name(name: &str) -> Result<String, &'static str> {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    match is_plain && (1..=64).contains(&name.len()) && !name.starts_with('.') {
        true => Ok(name.into()),
        false => {
            Err("a name has up to 64 ASCII letters, digits, '-', '_' and '.', and no '.' first")
        }
    }
}

/// What a new fabric is like. A running one must be so already.
#[derive(Args, Default)]
pub struct Shape {
    /// TOML, ibnetdiscover output, an ibsim net file, fat-tree:HOSTS[,oversubscription=N] or
    /// rail-optimised:HOSTS[,rails=N] [default: one switch, two hosts]
    #[arg(long, value_name = "FILE")]
    pub topology: Option<OsString>,
    /// Separate hosts, each with its name, addresses and adapters: the topology's first N, or a fat tree of N
    #[arg(long, value_name = "N|all", value_parser = host_count)]
    pub hosts: Option<HostCount>,
    /// The adapters' model, as `softib adapters` lists them, or a TOML file [default: softib]
    #[arg(long, value_name = "MODEL|FILE")]
    pub adapter: Option<OsString>,
    /// What the simulated links are [default: infiniband]
    #[arg(long)]
    pub link_layer: Option<LinkLayer>,
    /// The subnet manager [default: builtin]
    #[arg(long)]
    pub sm: Option<SubnetManager>,
    /// In place of simulated links, a RoCEv2 adapter with this network interface's addresses. May be repeated
    #[arg(long, value_name = "INTERFACE", conflicts_with_all = ["topology", "hosts", "sm"])]
    pub roce: Vec<String>,
}

/// `None` stands for all that the topology has.
#[derive(Clone, Copy)]
pub struct HostCount(pub Option<usize>);

fn host_count(text: &str) -> Result<HostCount, String> {
    match text.parse() {
        Ok(count @ 1..=MAX_HOSTS) => Ok(HostCount(Some(count))),
        _ if text == "all" => Ok(HostCount(None)),
        _ => Err(format!(
            "expected `all`, or a number from 1 to {MAX_HOSTS}; --node chooses a host by name"
        )),
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LinkLayer {
    Infiniband,
    /// RoCEv2, with no socket and no network interface
    Ethernet,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum SubnetManager {
    /// Ports are active from the start
    Builtin,
    /// Ports stay in Init until a program such as opensm brings them up
    None,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Drawing {
    Svg,
    /// For Graphviz
    Dot,
}

/// Who sends to whom.
#[derive(Args)]
pub struct Traffic {
    /// all-to-all, ring, shift, shift:N, or a file with a sender and a receiver on each line
    #[arg(long, value_name = "PATTERN|FILE")]
    pub pattern: Option<OsString>,
    /// The pattern's hosts in order, such as node[01-16],login [default: all]
    #[arg(long, value_name = "LIST", requires = "pattern")]
    pub hosts: Option<String>,
    /// Take the connected QPs of the running fabric for the pattern
    #[arg(long, conflicts_with_all = ["pattern", "topology"])]
    pub live: bool,
}

impl Traffic {
    pub fn is_given(&self) -> bool {
        self.live || self.pattern.is_some()
    }
}

#[derive(Args)]
pub struct ProgramOptions {
    /// See only the adapters of this host, or the one with this name or GUID. With --hosts, run there
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// How data moves
    #[arg(long)]
    pub path: Option<DataPath>,
    /// How peers reach registered memory
    #[arg(long)]
    pub memory: Option<Memory>,
    /// Say on standard error why calls and requests fail, and warn of hidden bugs
    #[arg(long)]
    pub explain: bool,
    /// Be as unkind as an adapter may, to bring races out. It implies --explain [default: a random seed]
    #[arg(long, value_name = "SEED", require_equals = true)]
    pub strict: Option<Option<u64>>,
    /// As --strict, and let the bytes of all RDMA writes become visible out of order
    #[arg(long)]
    pub strict_memory_order: bool,
}

impl ProgramOptions {
    pub fn is_strict(&self) -> bool {
        self.strict.is_some() || self.strict_memory_order
    }
}

/// What `run` makes of the explanations that its program's processes get.
#[derive(Args)]
pub struct Verdict {
    /// Let warnings of this kind, or of all, not fail a job that runs with --strict. May be repeated
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = warning_kinds())]
    pub allow: Vec<String>,
    /// Write every explanation to this file, as a line of JSON. It implies --explain
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
}

fn warning_kinds() -> PossibleValuesParser {
    PossibleValuesParser::new(Kind::WARNINGS.map(Kind::name).into_iter().chain(["all".into()]))
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum DataPath {
    /// A request that is sure to succeed is carried out by the thread that posts it
    Auto,
    /// Every request becomes packets in the daemon
    Packet,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Memory {
    /// Peers map memory that is shared already, and the kernel copies the rest
    Auto,
    /// Private pages move into shared memory too, which is faster and which a program can notice
    Share,
    /// The kernel copies everything
    Copy,
}
