//! The UDP sockets that carry RoCEv2 packets to other hosts, and from them.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};
use softib_device::protocol::QpHandle;
use softib_device::{Errno, Error, Result, Spinner};
use softib_wire::roce::{self, Envelope};
use softib_wire::{Gid, GlobalRoute, Qpn};

use super::endpoint::Endpoint;
use super::namespace::Namespace;
use super::system::{self, BATCH, BUFFER_LEN, Buffers, Run};
use crate::net::subnet::{HostAddress, PortId, Subnet};
use crate::poller::{Poller, Source};

/// A socket's packets are sent once there are this many bytes of them, if not before.
const SEND_AT: usize = 128 << 10;

/// Past this, QPs wait. Management datagrams, which cannot, are dropped past twice as much.
const MAX_GATHERED: usize = 512 << 10;

/// So many rounds read more than a socket can hold.
const ROUNDS_TO_EMPTY: u32 = 64;

pub struct Sockets {
    poller: Rc<Poller>,
    endpoints: FxHashMap<u64, Endpoint>,
    last_endpoint: u64,
    /// Those of unicast addresses, which send.
    by_address: FxHashMap<Gid, u64>,
    /// The endpoints that have packets to send, and those whose sockets were found full.
    unsent: FxHashSet<u64>,
    full: FxHashSet<u64>,
    held_up: FxHashSet<QpHandle>,
    refused: Vec<(PortId, u64)>,
    buffers: Option<Box<Buffers>>,
    pub spinner: Spinner,
    /// Every packet that came before this has been read.
    read_until: Instant,
    has_backlog: bool,
    /// Since when each round has left packets unread, and how many rounds that is.
    behind: Option<(Instant, u32)>,
}

/// What one call has read from a socket.
pub struct Batch {
    pub port: PortId,
    destination: Gid,
    runs: [Option<Run>; BATCH],
    buffers: Box<Buffers>,
}

impl Batch {
    pub fn is_full(&self) -> bool {
        self.runs[BATCH - 1].is_some()
    }

    /// Each datagram, with its headers as far as a socket shows them.
    pub fn datagrams(&self) -> impl Iterator<Item = (Envelope, &[u8])> {
        let runs = self
            .runs
            .iter()
            .zip(&*self.buffers)
            .filter_map(|(run, buffer)| Some(((*run)?, buffer)));
        runs.flat_map(|(Run { peer, traffic_class, hop_limit, segment_len, len }, buffer)| {
            let route = GlobalRoute {
                source: peer.ip().into(),
                destination: self.destination,
                traffic_class,
                hop_limit,
                ..GlobalRoute::default()
            };
            let envelope = Envelope::new(route, peer.port());
            buffer[..len].chunks(segment_len.max(1)).zip(0..).map(
                move |(datagram, identification)| {
                    (Envelope { identification, ..envelope }, datagram)
                },
            )
        })
    }
}

impl Sockets {
    pub fn new(poller: Rc<Poller>) -> Self {
        Self {
            poller,
            endpoints: FxHashMap::default(),
            last_endpoint: 0,
            by_address: FxHashMap::default(),
            unsent: FxHashSet::default(),
            full: FxHashSet::default(),
            held_up: FxHashSet::default(),
            refused: Vec::new(),
            buffers: None,
            spinner: Spinner::default(),
            read_until: Instant::now(),
            has_backlog: false,
            behind: None,
        }
    }

    /// Opens the socket of an address or a group, and returns its number.
    pub(super) fn open(
        &mut self,
        namespace: &mut Namespace,
        port: PortId,
        place: HostAddress,
    ) -> Result<u64> {
        let address = place.gid.ip();
        let endpoint = Endpoint::open(namespace, port, place).map_err(|errno| {
            let what = format!("UDP port {} of {address}", roce::PORT);
            match errno {
                Errno::ADDRINUSE => Error::new(
                    errno,
                    format!("{what} is taken, perhaps by another fabric or by Soft-RoCE"),
                ),
                _ => Error::during(format_args!("open {what}"))(errno),
            }
        })?;
        self.last_endpoint += 1;
        self.poller.watch(&endpoint.socket, Source::Network, self.last_endpoint)?;
        self.endpoints.insert(self.last_endpoint, endpoint);
        self.by_address
            .extend((!place.gid.is_multicast()).then_some((place.gid, self.last_endpoint)));
        Ok(self.last_endpoint)
    }

    pub(super) fn is_open(&self, number: u64) -> bool {
        self.endpoints.contains_key(&number)
    }

    /// The socket that sends from an address.
    pub(super) fn of(&self, address: Gid) -> Option<&OwnedFd> {
        Some(&self.endpoints.get(self.by_address.get(&address)?)?.socket)
    }

    pub(super) fn close_where(&mut self, is_meant: impl Fn(PortId, HostAddress) -> bool) {
        let place = |it: &Endpoint| HostAddress { gid: it.address, interface: it.interface };
        for (_, endpoint) in self.endpoints.extract_if(|_, it| is_meant(it.port, place(it))) {
            // The program that lent it may still have it open.
            self.poller.forget(&endpoint.socket);
            endpoint.next_socket().inspect(|socket| self.poller.forget(socket));
        }
        self.by_address.retain(|_, number| self.endpoints.contains_key(number));
    }

    pub(super) fn close(&mut self, number: u64) {
        self.endpoints.remove(&number);
    }

    /// Gathers a packet of `len` bytes, which `encode` appends, to be sent soon.
    pub fn send(
        &mut self,
        route: GlobalRoute,
        peer: Qpn,
        len: usize,
        encode: impl FnOnce(&mut Vec<u8>),
    ) {
        let Some(&number) = self.by_address.get(&route.source) else { return };
        let Some(endpoint) = self.endpoints.get_mut(&number) else { return };
        if route.source.ip().is_ipv4() != route.destination.ip().is_ipv4()
            || endpoint.gathered() > 2 * MAX_GATHERED
        {
            return self.refused.push((endpoint.port, 1));
        }
        if endpoint.gathered() == 0 {
            self.unsent.insert(number);
        }
        let flow = if route.flow_label == 0 { peer.get() } else { route.flow_label };
        endpoint.push(route, flow, len, encode);
        if endpoint.gathered() >= SEND_AT && !self.full.contains(&number) {
            self.flush_endpoint(number);
        }
    }

    fn flush_endpoint(&mut self, number: u64) {
        let Some(endpoint) = self.endpoints.get_mut(&number) else {
            self.full.remove(&number);
            return;
        };
        if self.full.remove(&number) {
            endpoint.next_socket().inspect(|socket| self.poller.forget(socket));
        }
        self.refused
            .extend(Some((endpoint.port, endpoint.flush())).filter(|(_, count)| *count > 0));
        if let Some(socket) = endpoint.next_socket() {
            self.full.insert(number);
            _ = self.poller.watch(socket, Source::Room, number);
        }
    }

    /// Sends what has been gathered, and counts what could not be.
    pub fn flush(&mut self, subnet: &mut Subnet) {
        if !self.unsent.is_empty() || !self.full.is_empty() {
            let mut numbers = std::mem::take(&mut self.unsent);
            numbers.extend(&self.full);
            numbers.drain().for_each(|number| self.flush_endpoint(number));
            self.unsent = numbers;
            self.spinner.note_work(Instant::now());
        }
        self.refused.drain(..).for_each(|(port, count)| subnet[port].counters.discards += count);
    }

    fn is_congested(&self) -> bool {
        self.full.iter().any(|number| {
            self.endpoints.get(number).is_some_and(|endpoint| endpoint.gathered() >= MAX_GATHERED)
        })
    }

    /// Whether a QP must wait with its next packet. It is then among those released later.
    #[inline]
    pub fn holds_up(&mut self, qp: QpHandle) -> bool {
        let must_wait = !self.full.is_empty() && self.is_congested();
        self.held_up.extend(must_wait.then_some(qp));
        must_wait
    }

    pub fn is_holding(&self, qp: QpHandle) -> bool {
        self.held_up.contains(&qp)
    }

    pub fn release(&mut self) -> FxHashSet<QpHandle> {
        if self.is_congested() { FxHashSet::default() } else { std::mem::take(&mut self.held_up) }
    }

    /// Give the batch back to [`Sockets::recycle`].
    pub fn receive(&mut self, number: u64, now: Instant) -> Option<Batch> {
        let endpoint = self.endpoints.get(&number)?;
        let buffers = self
            .buffers
            .take()
            .or_else(|| vec![[0; BUFFER_LEN]; BATCH].into_boxed_slice().try_into().ok());
        let mut buffers = buffers?;
        let runs = system::receive(&endpoint.socket, &mut buffers).unwrap_or_default();
        self.spinner.note_work(now);
        Some(Batch { port: endpoint.port, destination: endpoint.address, runs, buffers })
    }

    /// For a socket that has more packets than a round reads.
    pub fn note_backlog(&mut self) {
        self.has_backlog = true;
    }

    /// For when every socket that was readable at `looked_at` has been served. A flood cannot hold
    /// timers up for ever.
    pub fn end_reading(&mut self, looked_at: Instant) {
        let (since, rounds) = self.behind.take().unwrap_or((looked_at, 0));
        match std::mem::take(&mut self.has_backlog) {
            false => self.read_until = looked_at,
            true if rounds == ROUNDS_TO_EMPTY => self.read_until = since,
            true => self.behind = Some((since, rounds + 1)),
        }
    }

    pub fn read_until(&self) -> Instant {
        self.read_until
    }

    pub fn recycle(&mut self, batch: Batch) {
        self.buffers = Some(batch.buffers);
    }
}
