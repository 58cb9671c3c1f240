//! The format that `ibnetdiscover` writes and ibsim reads.

mod cabling;
mod commands;
mod comment;
mod cursor;
mod include;
mod line;
mod names;
mod rates;
mod records;
mod write;

use std::path::Path;

use crate::{Error, Topology};

/// Whether any line could only be from a net file.
pub(crate) fn recognize(text: &str) -> bool {
    text.split(['\n', '\r']).any(line::is_distinctive)
}

/// `path` is where the text came from, if that was a file.
pub(crate) fn parse(text: &str, path: Option<&Path>) -> Result<Topology, Error> {
    let text = with_unix_line_ends(text);
    match path {
        Some(path) if text.lines().any(|line| line::included_name(line).is_some()) => {
            let joined = include::join(&text, path)?;
            parse_whole(&joined.text).map_err(|error| error.relocate(|line| joined.origin(line)))
        }
        _ => parse_whole(&text),
    }
}

fn with_unix_line_ends(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

fn parse_whole(text: &str) -> Result<Topology, Error> {
    let records = records::read(text)?;
    let mut topology = cabling::connect(records)?.finish()?;
    names::assign(&mut topology.nodes);
    Ok(topology)
}
