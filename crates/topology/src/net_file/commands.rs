//! ibsim's `do COMMAND`, which runs a command of its console.

use std::collections::HashMap;

use super::cursor::{Cursor, number};
use super::line::Line;
use super::records::find;
use crate::builder::Builder;
use crate::text::quoted;
use crate::{Error, Link, MAX_LIDS, NodeKind};

/// Commands that only print, pause or start the simulator.
const WITHOUT_EFFECT: [&str; 7] = ["attached", "dump", "help", "route", "start", "verbose", "wait"];
/// Commands that act on a running fabric, which a topology cannot express.
const AT_RUN_TIME: [&str; 7] =
    ["clear", "error", "performanceset", "quit", "relink", "unlink", "x"];

/// A node's identifier, and perhaps a port.
type Target<'a> = (&'a str, Option<u64>);

/// A change to the fabric, made after all records are read.
pub(super) enum Command<'a> {
    Link([Target<'a>; 2]),
    Guid(Target<'a>, u64),
    BaseLid { target: Target<'a>, lid: u16, lmc: Option<u8> },
}

/// Reads what follows `do`.
pub(super) fn parse(mut cursor: Cursor<'_>) -> Result<Line<'_>, String> {
    let found = quoted(cursor.0.trim());
    let name = cursor.word().to_ascii_lowercase();
    let (command, form) = match name.as_str() {
        "link" => (link(&mut cursor), r#"Link "NODE"[PORT] "NODE"[PORT]"#),
        "guid" => (guid(&mut cursor), r#"Guid "NODE"[PORT] GUID"#),
        "baselid" => (base_lid(&mut cursor), r#"Baselid "NODE"[PORT] LID LMC"#),
        name if WITHOUT_EFFECT.contains(&name) => return Ok(Line::Ignored),
        name if AT_RUN_TIME.contains(&name) => {
            return Err(format!("{found} acts on a running fabric; remove it from the topology"));
        }
        _ => return Ok(Line::Foreign),
    };
    let command = command.filter(|_| cursor.comment().is_some());
    command.map(Line::Command).ok_or_else(|| format!("expected {form}, found {found}"))
}

fn target<'a>(cursor: &mut Cursor<'a>) -> Option<Target<'a>> {
    Some((cursor.string()?, cursor.bracketed_number()))
}

fn link<'a>(cursor: &mut Cursor<'a>) -> Option<Command<'a>> {
    Some(Command::Link([target(cursor)?, target(cursor)?]))
}

fn guid<'a>(cursor: &mut Cursor<'a>) -> Option<Command<'a>> {
    Some(Command::Guid(target(cursor)?, number(cursor.token()).filter(|&guid| guid != 0)?))
}

fn base_lid<'a>(cursor: &mut Cursor<'a>) -> Option<Command<'a>> {
    let target = target(cursor)?;
    let lid = number(cursor.token()).filter(|lid| (1..=MAX_LIDS as u64).contains(lid))? as u16;
    let lmc = match cursor.token() {
        "" => None,
        word => Some(number(word).filter(|&lmc| lmc <= 7)? as u8),
    };
    Some(Command::BaseLid { target, lid, lmc })
}

impl Command<'_> {
    pub fn apply(
        self,
        builder: &mut Builder,
        by_id: &HashMap<&str, usize>,
        line: usize,
    ) -> Result<(), Error> {
        let port = |builder: &Builder, (id, number): Target| {
            builder.port(find(by_id, id, line)?, number.unwrap_or(1), line)
        };
        // The node, and the number of the port that holds the target's addresses.
        let addressed = |builder: &Builder, target: Target| {
            let node = find(by_id, target.0, line)?;
            if builder.nodes[node].kind == NodeKind::Switch {
                return Ok((node, 0));
            }
            let port = port(builder, target)?;
            match builder.link_at(port) {
                Some(_) => Ok((node, usize::from(port.port))),
                None => Err(Error::at(line, format!("{} has no link", builder.describe(port)))),
            }
        };
        match self {
            Self::Link([a, b]) => {
                builder.add_link(Link::new([port(builder, a)?, port(builder, b)?]), line)?;
            }
            Self::Guid((id, None), guid) => builder.nodes[find(by_id, id, line)?].guid = guid,
            Self::Guid(target, guid) => {
                let (node, number) = addressed(builder, target)?;
                builder.nodes[node].ports[number].guid = guid;
            }
            Self::BaseLid { target, lid, lmc } => {
                let (node, number) = addressed(builder, target)?;
                let port = &mut builder.nodes[node].ports[number];
                (port.lid, port.lmc) = (Some(lid), lmc.unwrap_or(port.lmc));
            }
        }
        Ok(())
    }
}
