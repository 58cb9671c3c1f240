//! An echo server, with a thread for each client, and a client that sends it lines.
//!
//! ```sh
//! softib run -- cargo run -p softib-access --example echo -- serve 127.0.0.1:7000 &
//! softib run -- cargo run -p softib-access --example echo -- send 127.0.0.1:7000 < README.md
//! ```

#![forbid(unsafe_code)]

use std::io::{self, BufRead, Write};
use std::thread;

use softib_access::{Fabric, Listener, Peer, RequestError, Source};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const LONGEST_LINE: usize = 64 << 10;

/// Each buffer goes round: it receives a message, is sent back as it is, and receives again.
fn echo(mut peer: Peer) -> Result<()> {
    for buffer in peer.domain.allocate_many(4, LONGEST_LINE)? {
        peer.queue_pair.receive(0, buffer)?;
    }
    loop {
        let completion = peer.wait()?;
        match (completion.outcome, completion.is_receive()) {
            (Err(RequestError::Flushed), _) => return Ok(()),
            (_, true) => peer.queue_pair.send(0, completion.into_buffer()?)?,
            (_, false) => peer.queue_pair.receive(0, completion.into_buffer()?)?,
        }
    }
}

fn serve(listener: &Listener) -> Result<()> {
    loop {
        let peer = listener.accept()?;
        thread::spawn(|| echo(peer).unwrap_or_else(|error| eprintln!("a client failed: {error}")));
    }
}

fn send(mut peer: Peer, input: impl BufRead, mut output: impl Write) -> Result<()> {
    let mut buffer = peer.domain.allocate(LONGEST_LINE)?;
    for line in input.split(b'\n') {
        buffer.set(&line?)?;
        peer.queue_pair.send(0, buffer)?;
        // An echo that comes before this receive waits for it.
        let sent = peer.wait()?.into_buffer()?;
        peer.queue_pair.receive(0, sent)?;
        buffer = peer.wait()?.into_buffer()?;
        output.write_all(&buffer)?;
        writeln!(output)?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let (fabric, arguments) = (Fabric::current(), Vec::from_iter(std::env::args()));
    match &arguments[1..] {
        [role, address] if role == "serve" => serve(&fabric.listen(address)?),
        [role, address] if role == "send" => {
            send(fabric.connect(address)?, io::stdin().lock(), io::stdout())
        }
        _ => Err("usage: echo serve|send ADDRESS:PORT".into()),
    }
}

#[test]
fn clients_that_are_connected_at_once_each_get_their_lines_back() -> Result<()> {
    let fabric = softib_testing::PrivateFabric::start()?;
    let listener = fabric.listen("127.0.0.1:7000")?;
    thread::spawn(move || serve(&listener));
    let peers = [fabric.connect("127.0.0.1:7000")?, fabric.connect("127.0.0.1:7000")?];
    for (peer, text) in peers.into_iter().zip([include_str!("echo.rs"), "one\n\nthree\n"]) {
        let mut echoed = Vec::new();
        send(peer, text.as_bytes(), &mut echoed)?;
        assert_eq!(echoed, text.as_bytes());
    }
    Ok(())
}
