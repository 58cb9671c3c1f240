//! Copies a file by RDMA reads, and checks it by its CRC-32. The offering side only waits.
//!
//! ```sh
//! softib run -- cargo run -p softib-access --example file_copy -- offer 127.0.0.1:7001 Cargo.lock &
//! softib run -- cargo run -p softib-access --example file_copy -- fetch 127.0.0.1:7001 copy
//! ```

#![forbid(unsafe_code)]

use std::fs::{self, File};
use std::io::Write;

use softib_access::{Fabric, Peer, Region, RemoteAccess, RemoteMemory, Request, Source};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PIECE: usize = 256 << 10;
const READS_AT_ONCE: usize = 8;

/// Tells the peer where the bytes are, with their checksum as the message's immediate data.
fn announce(peer: &mut Peer, bytes: &[u8]) -> Result<Region> {
    // A region cannot be empty, and a file can.
    let region = peer.domain.expose(bytes.len().max(1), RemoteAccess::READ)?;
    region.copy_in(0, bytes)?;
    let place = region.span(..bytes.len())?.remote().to_bytes();
    peer.queue_pair.post(Request::send(&place).immediate(crc32fast::hash(bytes)).unsignaled())?;
    Ok(region)
}

fn offer(mut peer: Peer, bytes: &[u8]) -> Result<()> {
    peer.queue_pair.receive(0, peer.domain.allocate(0)?)?;
    let _region = announce(&mut peer, bytes)?;
    let receipt = peer.wait()?.outcome;
    Ok(receipt.map_err(|error| format!("the peer did not confirm the copy: {error}"))?)
}

/// Returns the length and the checksum.
fn fetch(mut peer: Peer, mut output: impl Write) -> Result<(u64, u32)> {
    peer.queue_pair.receive(0, peer.domain.allocate(64)?)?;
    let announcement = peer.wait()?;
    let expected = announcement.immediate();
    let whole = RemoteMemory::from_bytes(&announcement.into_buffer()?)?;

    let (mut idle, mut unread) = (peer.domain.allocate_many(READS_AT_ONCE, PIECE)?, whole);
    let mut hasher = crc32fast::Hasher::new();
    while unread.length > 0 || idle.len() < READS_AT_ONCE {
        if let Some(mut buffer) = idle.pop_if(|_| unread.length > 0) {
            buffer.set_len(unread.length.min(PIECE as u64) as usize);
            peer.queue_pair.post(Request::read(buffer, unread))?;
            unread = unread.skip(PIECE as u64);
        } else {
            // Reads end in the order in which they were posted.
            let piece = peer.wait()?.into_buffer()?;
            hasher.update(&piece);
            output.write_all(&piece)?;
            idle.push(piece);
        }
    }
    let checksum = hasher.finalize();
    if Some(checksum) != expected {
        return Err(format!("the copy's checksum, {checksum:08x}, is not the file's").into());
    }
    peer.queue_pair.send(0, &[])?;
    // The peer may disconnect before its acknowledgement of the receipt arrives.
    peer.wait()?;
    Ok((whole.length, checksum))
}

fn main() -> Result<()> {
    let (fabric, arguments) = (Fabric::current(), Vec::from_iter(std::env::args()));
    match &arguments[1..] {
        [role, address, path] if role == "offer" => {
            let (bytes, listener) = (fs::read(path)?, fabric.listen(address)?);
            println!("offering {} bytes at {address}", bytes.len());
            offer(listener.accept()?, &bytes)
        }
        [role, address, path] if role == "fetch" => {
            let (length, checksum) = fetch(fabric.connect(address)?, File::create(path)?)?;
            println!("copied {length} bytes, with the checksum {checksum:08x}");
            Ok(())
        }
        _ => Err("usage: file_copy offer|fetch ADDRESS:PORT FILE".into()),
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use softib_testing::PrivateFabric;

    use super::*;

    fn peers(fabric: &Fabric) -> Result<[Peer; 2]> {
        let listener = fabric.listen("127.1.0.2:7001")?;
        let server = thread::spawn(move || listener.accept());
        Ok([fabric.connect("127.1.0.2:7001")?, server.join().unwrap()?])
    }

    #[test]
    fn a_file_of_any_length_is_copied() -> Result<()> {
        let fabric = PrivateFabric::start()?;
        for len in [0, 1, PIECE, 20 * PIECE + 3] {
            let ([client, server], mut bytes, mut copy) = (peers(&fabric)?, vec![0; len], vec![]);
            fastrand::fill(&mut bytes);
            thread::scope(|scope| {
                let offering = scope.spawn(|| offer(server, &bytes));
                fetch(client, &mut copy).and(offering.join().unwrap())
            })?;
            assert!(copy == bytes);
        }
        Ok(())
    }

    #[test]
    fn a_file_that_changes_meanwhile_fails_its_checksum() -> Result<()> {
        let fabric = PrivateFabric::start()?;
        let [client, mut server] = peers(&fabric)?;
        let region = announce(&mut server, b"before")?;
        region.copy_in(0, b"after")?;
        assert!(fetch(client, Vec::new()).unwrap_err().to_string().contains("checksum"));
        Ok(())
    }
}
