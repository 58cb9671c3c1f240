//! Between ids and the connection manager: requests going out, and what comes of them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use softib_device::protocol::{
    AgentSetup, CmEvent, CmEventKind, CmIdHandle, Connect, Correspondent, CreateCmId, Family,
    PortSpace, QpHandle, SocketAddress, Transition,
};
use softib_device::{Errno, Error, Result};
use softib_transport::cm::{self, Happening, Path, Terms, Way};
use softib_transport::{AttributeMask, Attributes, State};
use softib_wire::mad::cm::{alternate_status, ip_header, lookup_status, reason};
use softib_wire::mad::{self, Field, class, method};
use softib_wire::{Gid, Qpn, Service};

use super::{Connections, Network, Options, Phase, addresses};
use crate::mad::agents::{Agents, Delivery, Owner, Parcel};
use crate::net::subnet::{NamespaceId, PortId, Subnet};

/// A peer that repeats itself while the program is deciding is asked to wait about a minute.
const DECISION_TIME: u8 = 24;

pub fn refusal(error: cm::Error) -> Error {
    let errno = match error {
        cm::Error::State(_) | cm::Error::TooLong { .. } => Errno::INVAL,
        cm::Error::Taken => Errno::ADDRINUSE,
        cm::Error::NoListener => Errno::CONNREFUSED,
        cm::Error::Full => Errno::NOMEM,
    };
    Error::new(errno, error.to_string())
}

pub fn encode_ip_header(
    source: &SocketAddress,
    destination: &SocketAddress,
) -> [u8; ip_header::LEN] {
    let mut header = [0; ip_header::LEN];
    let is_ipv4 = destination.ip().is_ipv4();
    ip_header::IP_VERSION.set(&mut header, if is_ipv4 { 4u8 } else { 6 });
    ip_header::SOURCE_PORT.set(&mut header, source.service);
    for (field, address) in [(ip_header::SOURCE, source), (ip_header::DESTINATION, destination)] {
        field.fill(&mut header, &address.host.0);
        header[field.range()][..if is_ipv4 { 12 } else { 0 }].fill(0);
    }
    header
}

/// The source and the destination.
fn decode_ip_header(data: &[u8], port: u16) -> [SocketAddress; 2] {
    [(ip_header::SOURCE, ip_header::SOURCE_PORT.get(data) as u16), (ip_header::DESTINATION, port)]
        .map(|(field, port)| {
            let bytes = Gid::from_slice(field.bytes(data)).0;
            let is_ipv4 = ip_header::IP_VERSION.get(data) == 4;
            let host: IpAddr = if is_ipv4 {
                Ipv4Addr::from_bits(u128::from_be_bytes(bytes) as u32).into()
            } else {
                bytes.into()
            };
            SocketAddr::new(host, port).into()
        })
}

/// Whether a message from another host names the addresses that it really came from and to. Else a
/// stranger could reach a listener on 127.0.0.1, or have a QP send to a third party.
fn is_truthful(mad: &mad::Mad, arrival: &Path) -> bool {
    use mad::cm::{lookup, path, request};
    let ends = [arrival.address.gid, arrival.source_gid];
    let has_true_header = |service: Field, data: Field| {
        let is_by_ip = [PortSpace::IpOverIb, PortSpace::Tcp, PortSpace::Udp, PortSpace::Ib]
            .iter()
            .any(|space| space.service_id(0) == service.get(mad) & !0xffff);
        let has_header = ip_header::VERSION.get(data.bytes(mad)) == 0
            && matches!(ip_header::IP_VERSION.get(data.bytes(mad)), 4 | 6);
        !(is_by_ip && has_header)
            || decode_ip_header(data.bytes(mad), 0).map(|address| address.host) == ends
    };
    match mad::attribute_of(mad) {
        request::ID => {
            let gids = [path::LOCAL_GID, path::REMOTE_GID]
                .map(|field| Gid::from_slice(field.bytes(request::PRIMARY.bytes(mad))));
            gids == ends && has_true_header(request::SERVICE, request::DATA)
        }
        lookup::ID => has_true_header(lookup::SERVICE, lookup::DATA),
        _ => true,
    }
}

impl super::Id {
    /// Whether Linux would pass this on to the id, as `cma_ib_handler` decides.
    fn shows(&mut self, what: Happening) -> bool {
        let is_end = matches!(what, Happening::DisconnectRequest | Happening::Disconnected { .. });
        let is_shown = !self.is_muted && self.has_disconnected == (what == Happening::TimeWaitOver);
        self.has_disconnected |= is_end;
        self.is_muted |= matches!(what, Happening::Request { .. });
        is_shown
    }
}

impl Connections {
    /// The connection manager, and the id's connection in it.
    pub fn connection(&mut self, id: CmIdHandle) -> Result<(&mut cm::Manager, cm::Id)> {
        let connection = self.id(id)?.connection()?;
        Ok((&mut self.manager, connection))
    }

    pub fn qp(&mut self, id: CmIdHandle) -> Result<Option<QpHandle>> {
        Ok(self.id(id)?.qp)
    }

    pub fn port(&mut self, id: CmIdHandle) -> Result<PortId> {
        self.id(id)?.require_port()
    }

    pub fn manage(&mut self, id: CmIdHandle, qp: QpHandle) -> Result<()> {
        if self.by_qp.contains(qp) || self.id(id)?.qp.is_some() {
            return Err(Error::invalid("an id has one queue pair, and a queue pair one id"));
        }
        self.id(id)?.qp = Some(qp);
        self.by_qp.insert(qp, id);
        Ok(())
    }

    pub fn forget_qp(&mut self, qp: QpHandle) {
        let id = self.by_qp.remove(qp).unwrap_or_default();
        self.ids.update(id, |id| id.qp = None);
    }

    pub fn migrated(&mut self, qp: QpHandle) {
        let id = self.by_qp.get(qp).copied().unwrap_or_default();
        if let Ok((manager, connection)) = self.connection(id) {
            manager.migrated(connection);
        }
    }

    /// The change that takes the id's QP to `state`. `accepted` are terms that are about to be given.
    pub fn transition(
        &mut self,
        handle: CmIdHandle,
        state: State,
        accepted: Option<Terms>,
    ) -> Result<Transition> {
        use AttributeMask as Mask;
        use State::{Init, ReadyToReceive, ReadyToSend};
        let id = self.id(handle)?;
        let port = id.require_port()?.number;
        let path = id.ends.path;
        let timeout = id.options.ack_timeout;
        let is_detailed = id.is_detailed;
        let plain = Attributes {
            state,
            port,
            pkey_index: path.pkey_index,
            qkey: id.qkey(),
            ..Attributes::default()
        };
        let placed = Mask::STATE | Mask::PORT | Mask::PKEY_INDEX;
        let (attributes, mask) = match (id.service, id.phase, state) {
            (Service::Ud, _, Init) => (plain, placed | Mask::QKEY),
            (Service::Ud, _, ReadyToReceive) => (plain, Mask::STATE),
            (Service::Ud, _, ReadyToSend) => (plain, Mask::STATE | Mask::SQ_PSN),
            (_, Phase::Connected(connection), Init | ReadyToReceive | ReadyToSend) => {
                let connection = self.manager.connection(connection);
                // As in `cm_init_qp_init_attr` and its kin.
                let is_possible = match connection.state {
                    cm::State::RequestSent => state == Init,
                    cm::State::TimeWait | cm::State::Closed => is_detailed && state == Init,
                    cm::State::DisconnectSent | cm::State::DisconnectReceived => is_detailed,
                    _ => true,
                };
                if !is_possible {
                    return Err(refusal(cm::Error::State(connection.state)));
                }
                connection.attributes(
                    &accepted.map_or(connection.ours, |terms| connection.settle(terms)),
                    state,
                )
            }
            (_, Phase::Listening | Phase::HandedOff, _) if !is_detailed => {
                return Err(Error::invalid("the id listens, or its client has gone"));
            }
            (.., Init) => (plain, placed | Mask::ACCESS_FLAGS),
            _ => {
                return Err(Error::invalid(format!(
                    "the id does not know how to reach the state {state:?}"
                )));
            }
        };
        Ok(Transition {
            attributes: Attributes { timeout: timeout.unwrap_or(attributes.timeout), ..attributes },
            mask,
        })
    }

    pub fn connect(
        &mut self,
        network: &mut Network<'_>,
        request: Connect,
        data: &[u8],
    ) -> Result<()> {
        let Connect { id: handle, terms, patience, peer_to_peer, .. } = request;
        let id = self.id(handle)?;
        id.require(&[Phase::RouteResolved])?;
        let header = (id.ends.peer.family != Family::Ib)
            .then(|| encode_ip_header(&id.ends.local, &id.ends.peer));
        let header = header.as_ref().map_or(&[][..], |header| header);
        let request = cm::Request {
            adapter: id.ends.device,
            service_id: id.service_id(&id.ends.peer),
            path: id.ends.path,
            alternate: id.alternate,
            terms: Terms { service: id.service, ..terms },
            patience,
            peer_to_peer,
            data: &[header, data].concat(),
        };
        let connection = self.manager.connect(request, network.now).map_err(|error| match error {
            cm::Error::TooLong { room, .. } => {
                cm::Error::TooLong { given: data.len(), room: room - header.len() }
            }
            other => other,
        });
        self.attach(handle, connection.map_err(refusal)?)
    }

    fn attach(&mut self, handle: CmIdHandle, connection: cm::Id) -> Result<()> {
        self.by_connection.insert(connection, handle);
        self.id(handle).map(|id| id.phase = Phase::Connected(connection))
    }

    pub fn accept(
        &mut self,
        network: &mut Network<'_>,
        handle: CmIdHandle,
        terms: Terms,
        data: &[u8],
    ) -> Result<()> {
        let qkey = Some(terms.qkey).filter(|&qkey| qkey != 0).unwrap_or(self.id(handle)?.qkey());
        let (manager, connection) = self.connection(handle)?;
        manager.accept(connection, Terms { qkey, ..terms }, data, network.now).map_err(refusal)?;
        self.id(handle).map(|id| id.is_muted = false)
    }

    pub fn is_detailed(&mut self, id: CmIdHandle) -> Result<bool> {
        Ok(self.id(id)?.is_detailed)
    }

    pub fn is_listening(&mut self, id: CmIdHandle) -> Result<bool> {
        Ok(self.id(id)?.phase == Phase::Listening)
    }

    pub fn hand_off(&mut self, handle: CmIdHandle, service_id: u64) -> Result<()> {
        let (manager, connection) = self.connection(handle)?;
        manager.hand_off(connection, service_id).map_err(refusal)?;
        self.by_connection.remove(&connection);
        self.id(handle).map(|id| id.phase = Phase::HandedOff)
    }

    pub fn propose_alternate(
        &mut self,
        network: &mut Network<'_>,
        handle: CmIdHandle,
        record: &[u8],
        data: &[u8],
    ) -> Result<()> {
        let path = self.id(handle)?.path_of(network.subnet, record)?;
        let (manager, connection) = self.connection(handle)?;
        manager.propose_alternate(connection, path, data, network.now).map_err(refusal)
    }

    /// Call before a datagram of this class is given to the port. Most ports never get one.
    pub fn serve(&mut self, agents: &mut Agents, port: PortId) {
        let setup = AgentSetup::new(class::CONNECTION, mad::cm::CLASS_VERSION, 1 << method::SEND);
        // A program that has taken the class keeps it.
        if !self.served.contains(&port) && agents.register(Owner::Connections, port, setup).is_ok()
        {
            self.served.insert(port);
        }
    }

    pub fn receive(&mut self, network: &mut Network<'_>, delivery: Delivery) {
        let subnet = network.subnet;
        let port = delivery.port;
        let peer = delivery.envelope.peer;
        match delivery.message[..].try_into() {
            Ok(mad) if mad::class_of(&delivery.message) == class::CONNECTION => {
                let pkey = subnet.pkey(port, peer.pkey_index).unwrap_or_default();
                let entry = subnet[port].gid_entry(peer.address.source_gid_index);
                let namespace = entry.map_or(NamespaceId::OWN, |entry| entry.interface.namespace);
                let own = addresses::path_from(subnet, port, namespace, pkey);
                let source_gid = entry.map_or(own.source_gid, |entry| entry.gid);
                let arrival = Path { address: peer.address, source_gid, ..own };
                if subnet.is_elsewhere(peer.address.gid) && !is_truthful(mad, &arrival) {
                    return;
                }
                let place = |path| addresses::place(subnet, port.node, path);
                self.manager.receive(
                    softib_wire::Guid(subnet.plan(port.node).guid),
                    arrival,
                    mad,
                    &place,
                    network.now,
                );
            }
            _ => self.receive_answer(network, delivery),
        }
        self.pass_on(network);
    }

    /// Acts on the timers that have run out, and passes on what the connection manager has to say.
    pub fn work(&mut self, network: &mut Network<'_>) {
        while self.manager.expire(network.now) {}
        self.look_for_neighbours(network);
        while let Some(id) = self.late.timers.pop_due(network.now) {
            self.post_late_event(id);
        }
        self.pass_on(network);
    }

    pub fn pass_on(&mut self, network: &mut Network<'_>) {
        while let Some(event) = self.manager.events.pop_front() {
            self.report(network, event);
        }
        for (Way { adapter, address, pkey_index }, mad) in self.manager.packets.drain(..) {
            let to = Correspondent::new(address, Qpn::GENERAL, pkey_index);
            network.agents.parcels.extend(
                network.subnet.find_adapter(adapter).map(|node| Parcel {
                    from: node.port(address.port),
                    to,
                    mad,
                }),
            );
        }
    }

    /// Makes an id for a request, and takes the IP header off its data.
    fn admit(
        &mut self,
        subnet: &Subnet,
        listener: CmIdHandle,
        connection: cm::Id,
        data: &mut Vec<u8>,
    ) -> Result<CmIdHandle> {
        let &cm::Connection { path, way, ours, service_id, .. } =
            self.manager.connection(connection);
        let parent = self.id(listener)?;
        if parent.untaken.len() >= parent.backlog {
            return Err(Error::new(Errno::NOMEM, "the listener's backlog is full"));
        }
        if parent.ends.local.family != Family::Ib
            && !matches!(ip_header::IP_VERSION.get(data), 4 | 6)
        {
            return Err(Error::invalid("the request has no IP header"));
        }
        // Linux passes no other option on (`cma_ib_new_conn_id`).
        let own_family_only = parent.options.own_family_only;
        let options = if parent.is_detailed {
            parent.options
        } else {
            Options { own_family_only, ..Options::default() }
        };
        let local = parent.ends.local;
        let request = CreateCmId {
            channel: parent.channel,
            space: parent.space,
            service: ours.service,
            detailed: parent.is_detailed,
        };
        let handle = self.create_id(request)?;
        self.id(listener)?.untaken.insert(handle);
        let id = self.id(handle)?;
        (id.options, id.listener, id.is_passive) = (options, Some(listener), true);
        [id.ends.peer, id.ends.local] = match local.family {
            Family::Ib => [(path.address.gid, service_id), (path.source_gid, local.service)]
                .map(|(gid, service)| SocketAddress::ib(gid, service, path.pkey)),
            _ => decode_ip_header(data.drain(..ip_header::LEN).as_slice(), local.service as u16),
        };
        id.place_on(subnet, subnet.find_adapter(way.adapter)?.port(path.address.port));
        self.attach(handle, connection).map(|()| handle)
    }

    fn report(
        &mut self,
        network: &mut Network<'_>,
        cm::Event { id: connection, what, mut data, details }: cm::Event,
    ) {
        use CmEventKind as Kind;
        if let Happening::Request { listener: Some(listener) } = what {
            let listener = CmIdHandle(listener);
            let service = self.manager.connection(connection).ours.service;
            // Linux rejects a request for another type of QP (`cma_ib_check_req_qp_type`).
            if self.ids.get(listener).is_some_and(|id| !id.is_detailed && id.service != service) {
                return self.manager.release(connection, network.now);
            }
            if self.admit(network.subnet, listener, connection, &mut data).is_err() {
                return self.manager.ignore(connection);
            }
        }
        let Some(&handle) = self.by_connection.get(&connection) else { return };
        let &cm::Connection { path, proposed, theirs, .. } = self.manager.connection(connection);
        let Ok(id) = self.id(handle) else { return };
        id.ends.path = path;
        let is_detailed = id.is_detailed;
        let listener = id.listener;
        let is_passive = id.is_passive;
        if !is_detailed && !id.shows(what) {
            return;
        }
        let timed_out = -Errno::TIMEDOUT.raw_os_error();
        if !is_detailed && matches!(what, Happening::Request { .. } | Happening::Reply) {
            _ = self.manager.delay(connection, DECISION_TIME, &[], false);
        }
        let (kind, status) = match what {
            Happening::Request { .. } => (Kind::Request, 0),
            Happening::Reply => (Kind::Reply, 0),
            Happening::Established | Happening::LookupReply { status: lookup_status::FOUND } => {
                (Kind::Established, 0)
            }
            Happening::LookupReply { status } => (Kind::Unreachable, status.into()),
            Happening::Rejected { reason } => (Kind::Rejected, reason.into()),
            Happening::Unanswered if is_detailed => (Kind::Rejected, reason::TIMEOUT.into()),
            Happening::Unanswered => (Kind::Unreachable, timed_out),
            Happening::DisconnectRequest if is_detailed => (Kind::DisconnectRequest, 0),
            Happening::DisconnectRequest | Happening::Disconnected { answered: true } => {
                (Kind::Disconnected, 0)
            }
            Happening::Disconnected { answered: false } => (Kind::Disconnected, timed_out),
            Happening::TimeWaitOver => (Kind::TimeWaitOver, 0),
            Happening::AlternateProposed if !is_detailed => {
                _ = self.manager.answer_alternate(
                    connection,
                    alternate_status::UNSUPPORTED,
                    &[],
                    &[],
                );
                return;
            }
            Happening::Delayed if !is_detailed => return,
            Happening::Delayed => (Kind::Delayed, 0),
            Happening::AlternateProposed => (Kind::AlternateProposed, 0),
            Happening::AlternateAnswered { status } => {
                (Kind::AlternateAnswered, status.map_or(timed_out, i32::from))
            }
        };
        let mut event = CmEvent {
            terms: theirs,
            details_len: details.len() as u8,
            ..self.event(handle, kind, status)
        };
        event.listener = listener.filter(|_| kind == Kind::Request).unwrap_or_default();
        event.ends.path = proposed.filter(|_| kind == Kind::AlternateProposed).unwrap_or(path);
        match what {
            Happening::Established if is_passive => {
                self.post_established(event, [details, data].concat(), network.now)
            }
            _ => self.post(event, [details, data].concat()),
        }
    }
}
