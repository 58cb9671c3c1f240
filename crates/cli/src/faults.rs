//! `softib fault`, `softib link` and `--faults`.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail};
use softib_device::protocol::Report;
use softib_fabric::status::Status;
use softib_faults::{Fault, KINDS, Listed, Order};
use softib_provider::soft::Connection;
use softib_topology::text::quoted;

use crate::arguments::{FaultAction, LinkChange};
use crate::fabrics::{Lifetime, Place};
use crate::{hosts, status};

pub fn help() -> String {
    let kinds: String =
        KINDS.iter().map(|(name, arguments)| format!("  {name:14} {arguments}\n")).collect();
    format!(
        "Kinds:\n{kinds}\nAny kind takes:\n  at=TIME, after_packets=N or after_requests=N   when \
         it starts\n  matching=send|write|read|atomic|response|management\n  for=TIME, times=N   \
         when it ends, if it is one that lasts\n  seed=N"
    )
}

/// Faults, each with where it comes from.
pub struct Batch(Vec<(String, Fault)>);

impl Batch {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        Ok(Self(path.map(softib_faults::file::load).transpose()?.unwrap_or_default()))
    }

    fn of_words(mut fault: Fault, words: &[String]) -> Result<Self> {
        let mut keys = Vec::new();
        for (index, word) in words.iter().enumerate() {
            let (key, value) = match word.split_once('=') {
                Some(setting) => setting,
                None if index == 0 => ("target", &word[..]),
                None => bail!("expected KEY=VALUE, not {}", quoted(word)),
            };
            if keys.contains(&key) {
                bail!("{} is given twice", quoted(key));
            }
            keys.push(key);
            fault = fault.set(key, value);
        }
        fault.plan()?;
        Ok(Self(vec![(String::new(), fault)]))
    }

    /// Returns their ids.
    pub fn inject(
        self,
        fabric: &Path,
        connection: &Connection,
        lifetime: Lifetime,
    ) -> Result<Vec<u32>> {
        if self.0.is_empty() {
            return Ok(Vec::new());
        }
        let order = Order::Add { faults: self.0, are_owned: lifetime == Lifetime::ThisProcess };
        let ids = connection.send(order.to_message()?)?.trailer("the list of faults")?;
        hosts::sync(fabric).map(|()| ids)
    }
}

pub fn change_link(
    place: &Place,
    change: LinkChange,
    port: &str,
    settings: &[String],
) -> Result<()> {
    let fault = match change {
        LinkChange::Down => Fault::link_down(port),
        LinkChange::Up => Fault::link_up(port),
        LinkChange::Flap => Fault::new("flap"),
    };
    let batch = Batch::of_words(fault, &[&[format!("target={port}")], settings].concat())?;
    let (folder, connection) = place.connect()?;
    batch.inject(&folder, &connection, Lifetime::UntilDown).map(drop)
}

pub fn table(faults: &[Listed], out: &mut impl Write) -> Result<()> {
    let row = |listed: &Listed| {
        [
            listed.id.to_string(),
            if listed.is_active { "active" } else { "waiting" }.into(),
            listed.hits.to_string(),
            listed.fault.clone(),
        ]
    };
    status::table(["FAULT", "STATE", "HITS", "WHAT"], faults.iter().map(row).collect(), out)
}

pub fn act(place: &Place, action: FaultAction, out: &mut impl Write) -> Result<()> {
    let batch = match action {
        FaultAction::Add { kind, words } => Batch::of_words(Fault::new(&kind), &words)?,
        FaultAction::Load { file } => Batch::load(Some(&file))?,
        FaultAction::Check { file } => {
            return Batch::load(Some(&file))?
                .0
                .iter()
                .try_for_each(|(_, fault)| Ok(writeln!(out, "{fault}")?));
        }
        FaultAction::List => {
            return table(&status::fetch::<Status>(&place.connect()?.1, &Report {})?.faults, out);
        }
        FaultAction::Clear { id } => {
            let (folder, connection) = place.connect()?;
            connection.send(Order::Clear(id).to_message()?)?;
            return hosts::sync(&folder);
        }
    };
    let (folder, connection) = place.connect()?;
    let ids = batch.inject(&folder, &connection, Lifetime::UntilDown)?;
    ids.iter().try_for_each(|id| Ok(writeln!(out, "{id}")?))
}
