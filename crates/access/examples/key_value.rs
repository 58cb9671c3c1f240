//! A key-value store whose server only lends memory. Clients look keys up by RDMA reads, and lock
//! slots by atomics.
//!
//! ```sh
//! softib run -- cargo run -p softib-access --example key_value -- 127.0.0.1:7002 serve &
//! softib run -- cargo run -p softib-access --example key_value -- 127.0.0.1:7002 put colour blue
//! softib run -- cargo run -p softib-access --example key_value -- 127.0.0.1:7002 get colour
//! ```
//!
//! The table is open-addressed. A slot is a version, which is odd while a writer has it, then a key
//! and a value, each after its length. A client that dies with a slot leaves it locked.

#![forbid(unsafe_code)]

use std::thread;

use softib_access::{
    Fabric, Listener, Peer, Region, RemoteAccess, RemoteMemory, Request, Source, Span,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const VERSION: usize = 8;
const FIELD: usize = 60;
const SLOT: usize = VERSION + 2 * FIELD;

fn serve(listener: &Listener, slots: usize) -> Result<()> {
    let mut peer = listener.accept()?;
    let table = peer.domain.adapter().allocate_memory(slots * SLOT)?;
    loop {
        // Each client has a domain of its own, and so a key of its own to the same bytes.
        let region = peer.domain.register(&table, RemoteAccess::ALL, None)?;
        peer.queue_pair.send(0, &region.remote().to_bytes())?;
        thread::spawn(move || {
            while peer.wait().is_ok() {}
            drop(region);
        });
        peer = listener.accept()?;
    }
}

fn field(text: &str) -> Result<[u8; FIELD]> {
    let mut field = [0; FIELD];
    let room = field.get_mut(1..=text.len()).ok_or(format!("{text:?} is too long"))?;
    room.copy_from_slice(text.as_bytes());
    field[0] = text.len() as u8;
    Ok(field)
}

/// A slot, as it was at one moment.
struct Entry {
    place: RemoteMemory,
    version: u64,
    value: Option<String>,
}

struct Client {
    peer: Peer,
    table: RemoteMemory,
    /// A slot's worth, and a word for each of two looks at its version.
    scratch: Region,
}

impl Client {
    fn new(mut peer: Peer) -> Result<Self> {
        peer.queue_pair.receive(0, peer.domain.allocate(64)?)?;
        let table = RemoteMemory::from_bytes(&peer.wait()?.into_buffer()?)?;
        Ok(Self { scratch: peer.domain.expose(SLOT + VERSION, RemoteAccess::NONE)?, peer, table })
    }

    /// `make` is given the scratch space for a version, for a slot's fields, and for another version.
    fn run<const N: usize>(
        &mut self,
        make: impl FnOnce([Span<'_>; 3]) -> [Request<'_>; N],
    ) -> Result<()> {
        let span = |start, end| self.scratch.span(start..end);
        let spans = [span(0, VERSION)?, span(VERSION, SLOT)?, span(SLOT, SLOT + VERSION)?];
        self.peer.queue_pair.post_all(make(spans).map(Request::fenced))?;
        (0..N).try_for_each(|_| Ok(self.peer.wait()?.outcome?))
    }

    /// The version and the fields of a slot. They belong together if no writer came in between.
    fn read(&mut self, slot: RemoteMemory) -> Result<(u64, [u8; 2 * FIELD])> {
        loop {
            self.run(|[before, fields, after]| {
                let fields = Request::read(fields, slot.skip(VERSION as u64));
                [Request::read(before, slot), fields, Request::read(after, slot)]
            })?;
            let (version, mut fields) = (self.scratch.load(0)?, [0; 2 * FIELD]);
            if version % 2 == 0 && version == self.scratch.load(SLOT)? {
                self.scratch.copy_out(VERSION, &mut fields)?;
                return Ok((version, fields));
            }
            thread::yield_now();
        }
    }

    /// The key's slot, or the empty one where it belongs, unless the table is full.
    fn find(&mut self, key: &str) -> Result<Option<Entry>> {
        let (slots, wanted) = (self.table.length / SLOT as u64, field(key)?);
        for step in 0..slots {
            let index = (u64::from(crc32fast::hash(&wanted)) + step) % slots;
            let place = self.table.skip(index * SLOT as u64);
            let (version, fields) = self.read(place)?;
            if version == 0 {
                return Ok(Some(Entry { place, version, value: None }));
            } else if fields[..FIELD] == wanted {
                let value = fields[FIELD + 1..].get(..fields[FIELD].into()).ok_or("bad slot")?;
                return Ok(Some(Entry {
                    place,
                    version,
                    value: Some(str::from_utf8(value)?.into()),
                }));
            }
        }
        Ok(None)
    }

    fn get(&mut self, key: &str) -> Result<Option<String>> {
        Ok(self.find(key)?.and_then(|entry| entry.value))
    }

    /// Stores what `change` makes of the value, and tries again if another client was quicker.
    fn update(&mut self, key: &str, change: impl Fn(Option<String>) -> String) -> Result<()> {
        loop {
            let Entry { place, version, value } = self.find(key)?.ok_or("the table is full")?;
            self.scratch.copy_in(VERSION, [field(key)?, field(&change(value))?].as_flattened())?;
            self.run(|[old, ..]| [Request::compare_swap(old, place, version, version + 1)])?;
            if self.scratch.load(0)? == version {
                return self.run(|[old, fields, _]| {
                    let store = Request::write(fields, place.skip(VERSION as u64));
                    [store, Request::fetch_add(old, place, 1)]
                });
            }
        }
    }
}

fn main() -> Result<()> {
    let (fabric, arguments) = (Fabric::current(), Vec::from_iter(std::env::args()));
    let client = |address: &str| Client::new(fabric.connect(address)?);
    match Vec::from_iter(arguments[1..].iter().map(String::as_str))[..] {
        [address, "serve"] => serve(&fabric.listen(address)?, 1 << 16),
        [address, "put", key, value] => client(address)?.update(key, |_| value.into()),
        [address, "get", key] => {
            println!("{}", client(address)?.get(key)?.ok_or("no such key")?);
            Ok(())
        }
        _ => Err("usage: key_value ADDRESS:PORT serve | put KEY VALUE | get KEY".into()),
    }
}

#[test]
fn clients_that_race_lose_no_update_and_a_full_table_says_so() -> Result<()> {
    let fabric = softib_testing::PrivateFabric::start()?;
    let listener = fabric.listen("127.1.0.2:7002")?;
    thread::spawn(move || serve(&listener, 4));
    let client = || Client::new(fabric.connect("127.1.0.2:7002")?);
    let add_one =
        |old: Option<String>| old.map_or(1, |old| old.parse::<u32>().unwrap() + 1).to_string();
    let count = |own: &str| {
        let mut client = client()?;
        (0..2000).try_for_each(|_| client.update("all", add_one).and(client.update(own, add_one)))
    };
    thread::scope(|scope| {
        let racers = ["a", "b", "c"].map(|own| scope.spawn(|| count(own)));
        racers.into_iter().try_for_each(|racer| racer.join().unwrap())
    })?;

    let mut client = client()?;
    let found = ["all", "b", "d"].map(|key| client.get(key).unwrap());
    assert_eq!(found, [Some("6000".into()), Some("2000".into()), None]);
    assert_eq!(client.update("d", add_one).unwrap_err().to_string(), "the table is full");
    Ok(())
}
