//! The `softib` executable.

mod adapters;
mod arguments;
mod bench;
mod blind_spots;
mod capture;
mod crash;
mod daemon;
mod doctor;
mod environment;
mod events;
mod examples;
mod fabrics;
mod faults;
mod graph;
mod hosts;
mod job;
mod layout;
mod libraries;
mod log;
mod manual;
mod routes;
mod run;
mod status;
mod sysfs;
mod top;
mod watchdog;

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::FromArgMatches;
use softib_hosts::Cluster;

use crate::arguments::{Action, Arguments};
use crate::fabrics::{Lifetime, Place};
use crate::faults::Batch;

fn act(action: Action, out: &mut impl Write) -> Result<ExitCode> {
    match action {
        Action::Run { private, fabric, shape, capture, faults, options, verdict, command } => {
            return run::run(
                if private { Place::private() } else { fabric.place() },
                &shape,
                capture.as_deref(),
                Batch::load(faults.as_deref())?,
                options,
                verdict,
                &command,
            );
        }
        Action::Up { fabric, shape, capture, faults, path } => {
            let faults = Batch::load(faults.as_deref())?;
            // The fabric is to stay only once the capture and the faults have started.
            let (folder, connection) =
                layout::join(&fabric.place(), Lifetime::ThisProcess, &shape, path)?;
            capture::start_in(&connection, capture.as_deref(), Lifetime::UntilDown)?;
            faults.inject(&folder, &connection, Lifetime::UntilDown)?;
            connection.call(&softib_device::protocol::Hold { until_shutdown: true })?;
            Cluster::reach(&folder)?.map_or(Ok(()), |cluster| cluster.persist())?;
        }
        Action::Capture { fabric, count, file } => {
            capture::follow(&fabric.place(), file.as_deref(), count)?
        }
        Action::Graph { fabric, topology, format, route, traffic, unfold } => {
            let (topology, marks) = graph::gather(&fabric.place(), topology, &route, &traffic)?;
            graph::draw(&topology, &marks, format, !unfold, out)?
        }
        Action::Routes { fabric, topology, ends, traffic, all, json } => {
            let mut map = routes::Map::of(&fabric.place(), topology)?;
            map.names_hosts = !json;
            match &ends[..] {
                [from, to] => return routes::show_route(&map, from, to, json, out),
                _ => routes::show_load(&map, &traffic, all, json, out)?,
            }
        }
        Action::Events { fabric, mask, json } => events::follow(&fabric.place(), &mask, json, out)?,
        Action::Link { fabric, change, port, settings } => {
            faults::change_link(&fabric.place(), change, &port, &settings)?
        }
        Action::Fault { fabric, action } => faults::act(&fabric.place(), action, out)?,
        Action::Top { fabric, once } => top::show(&fabric.place(), once, out)?,
        Action::Adapters { model } => adapters::show(model.as_deref(), out)?,
        Action::Sysfs { fabric, node, once, folder } => {
            sysfs::keep(&fabric.place(), node.as_deref(), &folder, once)?
        }
        Action::Doctor => {
            return Ok(if doctor::examine(out)? { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        Action::DoctorPeer { pid, address } => doctor::act_as_peer(pid, address, out)?,
        Action::Down { fabric } => fabric.place().stop()?,
        Action::Status { fabric, json } => status::show(&fabric.place(), json, out)?,
        Action::Env { fabric, options } => {
            let place = fabric.place();
            let (folder, _) = place.connect()?;
            layout::check_node(&folder, options.node.as_deref())?;
            environment::print(
                environment::variables(&folder, &libraries::unpack(&place)?, &options),
                out,
            )?;
        }
        Action::Bench { path } => bench::lead(path, out)?,
        Action::Example { name } => examples::show(name.as_deref(), out)?,
        Action::Completions { shell } => manual::print_completions(shell, out)?,
        Action::Man { folder: Some(folder), .. } => manual::write_pages(&folder)?,
        Action::Man { command, folder: None } => manual::print_page(&command, out)?,
        Action::BenchPeer => bench::follow()?,
        Action::Daemon { folder } => daemon::serve(&folder)?,
        Action::Keeper { folder, starter } => hosts::keep(&folder, starter)?,
        Action::DoctorHosts => softib_hosts::probe()?,
    }
    Ok(ExitCode::SUCCESS)
}

fn mention_crashes() {
    let roots = [Place::private(), Place::current()];
    for file in roots.iter().filter_map(Place::own_root).flat_map(crash::take_unreported) {
        eprintln!("softib: a fabric's daemon has crashed; its backtrace is in {file:?}");
    }
}

fn main() -> ExitCode {
    let mut words = std::env::args_os();
    if words.next().is_some_and(|name| Path::new(&name).ends_with("ssh")) {
        return softib_hosts::ssh::main(words);
    }
    let arguments = Arguments::from_arg_matches(&manual::command().get_matches());
    let action = arguments.unwrap_or_else(|error| error.exit()).action;
    // Nobody reads what these print.
    if !matches!(
        action,
        Action::Daemon { .. }
            | Action::Keeper { .. }
            | Action::DoctorPeer { .. }
            | Action::DoctorHosts
            | Action::BenchPeer
    ) {
        mention_crashes();
    }
    let failure =
        if matches!(action, Action::Run { .. }) { run::FAILED.into() } else { ExitCode::FAILURE };
    act(action, &mut io::stdout()).unwrap_or_else(|error| {
        if error
            .downcast_ref::<io::Error>()
            .is_none_or(|error| error.kind() != ErrorKind::BrokenPipe)
        {
            eprintln!("softib: {error:#}");
        }
        failure
    })
}
