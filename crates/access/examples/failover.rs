//! A connection outlives its link, by migrating to an alternate path, and comes back the same way.
//!
//! It pulls a cable, so it brings its own fabric:
//!
//! ```sh
//! cargo run -p softib-access --example failover
//! ```

#![forbid(unsafe_code)]

use std::thread;

use softib_access::management::{PathRecord, Query};
use softib_access::{
    Address, ConnectOptions, ConnectionEventKind, Fabric, ListenOptions, Peer, Port, Region,
    RemoteAccess, RemoteMemory, Request, RouteOptions, Source,
};
use softib_testing::{Fault, Faults, PrivateFabric};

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
fn run(client: &Fabric, server: &Fabric, faults: &Faults) -> Result<([u8; 4], u64)> {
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

    let pulled = faults.inject(Fault::link_down("client:1"))?;
    let after_failure = add(&mut peer, counter)?;

    // The repaired link becomes the alternate path. Traffic arms it.
    faults.clear(pulled)?;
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
    run(&fabric.host("client")?, &fabric.host("server")?, &fabric.faults())
}

fn main() -> Result<()> {
    let (ports, count) = on_two_rails()?;
    let stages = ["at first", "with port 1 down", "with it up again", "after moving back"];
    for (stage, port) in stages.into_iter().zip(ports) {
        println!("{stage}: {ADDITIONS_IN_A_STAGE} additions, by port {port}");
    }
    println!("the server has counted {count}");
    Ok(())
}

#[test]
fn no_addition_is_lost_or_repeated() -> Result<()> {
    assert_eq!(on_two_rails()?, ([1, 2, 2, 1], 4 * ADDITIONS_IN_A_STAGE));
    Ok(())
}
