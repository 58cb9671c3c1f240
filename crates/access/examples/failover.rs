//! A connection outlives its link, by migrating to an alternate path, and comes back the same way.
//!
//! It disables ports, so it brings its own fabric:
//!
//! ```sh
//! cargo run -p softib-access --example failover
//! ```

#![forbid(unsafe_code)]

use std::thread;

use softib_access::management::{Mad, PathRecord, Query};
use softib_access::{
    Address, ConnectOptions, ConnectionEventKind, Fabric, ListenOptions, Peer, Port, Region,
    RemoteAccess, RemoteMemory, Request, RouteOptions, Source,
};
use softib_testing::PrivateFabric;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const TWO_RAILS: &str = r#"
    switch = [{ name = "left" }, { name = "right" }]
    link = [{ from = "left", to = "right" }]
    adapter = [
        { host = "client", links = ["left", "right"] },
        { host = "server", links = ["left", "right"] },
    ]
"#;

const ADDITIONS_IN_A_STAGE: u64 = 1000;

/// What `ibportstate` does: reads the PortInfo attribute, and sets its physical state.
fn set_enabled(port: &Port, is_enabled: bool) -> Result<()> {
    const STATES: usize = 64 + 32;
    let request = |method| Mad::request(0x01, 1, method, 0x15, port.number().into());
    let (found, mut set) = (port.local_mad(&request(0x01))?, request(0x02));
    set[64..].copy_from_slice(&found[64..]);
    (set[STATES], set[STATES + 1]) = (0, if is_enabled { 0x20 } else { 0x30 });
    match port.local_mad(&set)?.status() {
        0 => Ok(()),
        status => Err(format!("{port:?} refused, with status {status:#x}").into()),
    }
}

fn path_between(from: &Port, to: &Port) -> Result<PathRecord> {
    let query = Query::paths_by_gid(from.info()?.gids[0], to.info()?.gids[0]);
    let mut path = from.ask(&query)?.pop().ok_or("there is no path")?;
    // The timeouts follow from this: each try now gets half a second, and not two.
    path.packet_life = 11;
    Ok(path)
}

/// Returns the counter that the client has added to, once that has gone.
fn serve(mut peer: Peer) -> Result<Region> {
    let counter = peer.domain.expose(8, RemoteAccess::ATOMIC)?;
    peer.queue_pair.send(0, &counter.remote().to_bytes())?;
    // Waiting is also what accepts the paths that the client proposes.
    while peer.wait().is_ok() {}
    Ok(counter)
}

/// Adds to the counter, and returns the port that the last request left by.
fn add(peer: &mut Peer, counter: RemoteMemory) -> Result<u8> {
    let mut old = peer.domain.allocate(8)?;
    for _ in 0..ADDITIONS_IN_A_STAGE {
        peer.queue_pair.post(Request::fetch_add(old, counter, 1))?;
        old = peer.completions.wait()?.into_buffer()?;
    }
    Ok(peer.queue_pair.attributes()?.path.port)
}

/// Returns the port in use in each stage, and the server's count.
fn run(client: &Fabric, server: &Fabric) -> Result<([u8; 4], u64)> {
    let (near, far) = (client.ports()?, server.ports()?);
    let paths = vec![path_between(&near[0], &far[0])?, path_between(&near[1], &far[1])?];
    let address = Address::Service { gid: paths[0].destination_gid, id: 1, pkey: 0 };
    let listener = server.listen_with(address, &ListenOptions::default())?;
    let serving = thread::spawn(move || serve(listener.accept()?));

    let connection = client.resolve(address, &RouteOptions::default().paths(paths.clone()))?;
    let options = ConnectOptions::default().retry_count(2);
    let mut peer = connection.establish(&Default::default(), &options)?.wait()?;
    peer.queue_pair.receive(0, peer.domain.allocate(64)?)?;
    let counter = RemoteMemory::from_bytes(&peer.wait()?.into_buffer()?)?;
    let at_first = add(&mut peer, counter)?;

    set_enabled(&near[0], false)?;
    let after_failure = add(&mut peer, counter)?;

    // The repaired link becomes the alternate path. Traffic arms it.
    set_enabled(&near[0], true)?;
    peer.connection.propose_alternate(&paths[0], &[])?;
    let answer = peer.connection.wait()?;
    if (answer.kind, answer.status) != (ConnectionEventKind::AlternateAnswered, 0) {
        return Err(format!("the path was not accepted: {answer:?}").into());
    }
    let after_repair = add(&mut peer, counter)?;
    peer.queue_pair.migrate()?;
    let at_last = add(&mut peer, counter)?;

    drop(peer);
    let count = serving.join().map_err(|_| "the server panicked")??.load(0)?;
    Ok(([at_first, after_failure, after_repair, at_last], count))
}

fn on_two_rails() -> Result<([u8; 4], u64)> {
    let fabric = PrivateFabric::builder().topology_text(TWO_RAILS).start()?;
    run(&fabric.host("client")?, &fabric.host("server")?)
}

fn main() -> Result<()> {
    let (ports, count) = on_two_rails()?;
    let stages = ["at first", "with port 1 disabled", "with it enabled again", "after moving back"];
    for (stage, port) in stages.into_iter().zip(ports) {
        println!("{stage}: {ADDITIONS_IN_A_STAGE} additions, by port {port}");
    }
    Ok(println!("the server has counted {count}"))
}

#[test]
fn no_addition_is_lost_or_repeated() -> Result<()> {
    assert_eq!(on_two_rails()?, ([1, 2, 2, 1], 4 * ADDITIONS_IN_A_STAGE));
    Ok(())
}
