//! The format that `ibnetdiscover` writes and ibsim reads.

mod cabling;
mod comment;
mod line;
mod names;
mod rates;
mod records;
mod write;

use crate::{Error, Topology};

/// Whether any line could only be from a net file.
pub(crate) fn recognize(text: &str) -> bool {
    text.split(['\n', '\r']).any(line::is_distinctive)
}

pub(crate) fn parse(text: &str) -> Result<Topology, Error> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let records = records::read(&text)?;
    let mut topology = cabling::connect(records)?.finish()?;
    names::assign(&mut topology.nodes);
    Ok(topology)
}
