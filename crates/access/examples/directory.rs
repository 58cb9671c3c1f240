//! A service that is published at the subnet administrator, and found there by its name alone. It
//! sorts the words that it is sent.
//!
//! ```sh
//! softib run --node host1 -- cargo run -p softib-access --example directory -- publish sorter &
//! softib run -- saquery -S
//! softib run --node host0 -- cargo run -p softib-access --example directory -- call sorter c a b
//! ```

#![forbid(unsafe_code)]

use softib_access::management::{Query, ServiceRecord, ServiceRegistration};
use softib_access::{
    Address, Fabric, ListenOptions, Listener, Peer, Port, PortState, RouteOptions, Source,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const LONGEST_MESSAGE: usize = 4096;

/// Service ids that start so are for anyone to choose.
const LOCALLY_ADMINISTERED: u64 = 2 << 56;

fn active_port(fabric: &Fabric) -> Result<Port> {
    let is_active = |port: &Port| port.info().is_ok_and(|info| info.state == PortState::Active);
    Ok(fabric.ports()?.into_iter().find(is_active).ok_or("no port is active")?)
}

/// It listens first, so that whoever finds the record can connect.
fn publish(fabric: &Fabric, name: &str) -> Result<(Listener, ServiceRegistration)> {
    let (port, mut record) = (active_port(fabric)?, ServiceRecord::default());
    record.id = LOCALLY_ADMINISTERED | u64::from(crc32fast::hash(name.as_bytes()));
    (record.name, record.gid) = (name.into(), port.info()?.gids[0]);
    let address = Address::Service { gid: record.gid, id: record.id, pkey: 0 };
    Ok((fabric.listen_with(address, &ListenOptions::default())?, port.register_service(&record)?))
}

fn answer(mut peer: Peer) -> Result<()> {
    peer.queue_pair.receive(0, peer.domain.allocate(LONGEST_MESSAGE)?)?;
    let mut message = peer.wait()?.into_buffer()?;
    let mut words = Vec::from_iter(str::from_utf8(&message)?.split_whitespace());
    words.sort_unstable();
    let sorted = words.join(" ");
    message.set(sorted.as_bytes())?;
    peer.queue_pair.send(0, message)?;
    Ok(peer.wait()?.outcome?)
}

fn call(fabric: &Fabric, name: &str, words: &str) -> Result<String> {
    let port = active_port(fabric)?;
    let found = port.ask(&Query::services_named(name))?.pop();
    let ServiceRecord { gid, id, .. } = found.ok_or(format!("nobody offers {name:?}"))?;
    let mut paths = port.ask(&Query::paths_by_gid(port.info()?.gids[0], gid))?;
    paths.truncate(1);

    let route = RouteOptions::default().paths(paths);
    let connection = fabric.resolve(Address::Service { gid, id, pkey: 0 }, &route)?;
    let mut peer = connection.establish(&Default::default(), &Default::default())?.wait()?;
    let mut message = peer.domain.allocate(LONGEST_MESSAGE)?;
    message.set(words.as_bytes())?;
    peer.queue_pair.send(0, message)?;
    let sent = peer.wait()?.into_buffer()?;
    peer.queue_pair.receive(0, sent)?;
    Ok(str::from_utf8(&peer.wait()?.into_buffer()?)?.into())
}

fn main() -> Result<()> {
    let (fabric, arguments) = (Fabric::current(), Vec::from_iter(std::env::args()));
    match &arguments[1..] {
        [role, name] if role == "publish" => {
            let (listener, _registration) = publish(&fabric, name)?;
            loop {
                answer(listener.accept()?)
                    .unwrap_or_else(|error| eprintln!("a call failed: {error}"));
            }
        }
        [role, name, words @ ..] if role == "call" => {
            println!("{}", call(&fabric, name, &words.join(" "))?);
            Ok(())
        }
        _ => Err("usage: directory publish NAME | call NAME WORD...".into()),
    }
}

#[test]
fn a_service_is_reached_from_across_the_fabric_until_it_is_withdrawn() -> Result<()> {
    let fabric = softib_testing::PrivateFabric::builder().topology("fat-tree:40").start()?;
    let (client, server) = (fabric.host("host0")?, fabric.host("host39")?);
    let (listener, registration) = publish(&server, "sorter")?;
    let serving = std::thread::spawn(move || answer(listener.accept()?));
    assert_eq!(call(&client, "sorter", "pear fig apple")?, "apple fig pear");
    serving.join().unwrap()?;

    drop(registration);
    assert_eq!(call(&client, "sorter", "").unwrap_err().to_string(), "nobody offers \"sorter\"");
    Ok(())
}
