//! `--capture` and `softib capture`.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use pcap_file::PcapError;
use pcap_file::pcap::{PcapReader, PcapWriter};
use softib_device::protocol::{Message, StartCapture};
use softib_provider::soft::Connection;

use crate::fabrics::{Lifetime, Place};

fn create(path: &Path) -> Result<File> {
    File::create(path).with_context(|| format!("cannot create {path:?}"))
}

fn start(connection: &Connection, sink: OwnedFd, lifetime: Lifetime) -> Result<()> {
    let request =
        Message::request(&StartCapture { until_shutdown: lifetime == Lifetime::UntilDown });
    Ok(connection.send(request.with_descriptors([sink])).map(drop)?)
}

/// Has the daemon write the file itself, for as long as the fabric is held.
pub fn start_in(connection: &Connection, path: Option<&Path>, lifetime: Lifetime) -> Result<()> {
    path.map_or(Ok(()), |path| start(connection, create(path)?.into(), lifetime))
}

pub fn follow(place: &Place, path: Option<&Path>, count: Option<usize>) -> Result<()> {
    let ((_, connection), path) = (place.connect()?, path.filter(|path| *path != Path::new("-")));
    ensure!(
        path.is_some() || !io::stdout().is_terminal(),
        "name a file, or pipe the capture to `wireshark -k -i -` or `tshark -r -`"
    );
    let mut out =
        path.map_or_else(|| Ok(io::stdout().as_fd().try_clone_to_owned()?.into()), create)?;
    let (pipe, sink) = io::pipe()?;
    start(&connection, sink.into(), Lifetime::ThisProcess)?;
    let mut reader = PcapReader::new(pipe)?;
    let header = reader.header();
    out.write_all(&PcapWriter::with_header(Vec::new(), header)?.into_writer())?;
    for _ in 0..count.unwrap_or(usize::MAX) {
        let packet = match reader.next_packet() {
            // The fabric has ended, perhaps in the middle of a record.
            None | Some(Err(PcapError::IoError(_))) => break,
            Some(packet) => packet?,
        };
        // One write for each, so that the file is sound wherever an interrupt comes.
        let mut record = Vec::new();
        packet.write_to::<_, byteorder::NativeEndian>(
            &mut record,
            header.ts_resolution,
            header.snaplen,
        )?;
        out.write_all(&record)?;
    }
    Ok(())
}
