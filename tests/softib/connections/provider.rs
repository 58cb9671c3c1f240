//! The connection manager as it is, through the provider interface: detailed ids with InfiniBand addresses.

use std::sync::Arc;

use softib_provider::cm::{CmEventKind as Kind, *};
use softib_provider::soft::Soft;
use softib_provider::*;
use softib_transport::{
    AttributeMask, Attributes, Migration, SendFlags, SendOpcode, SendWork, Status,
};
use softib_wire::mad::cm::{alternate_status, reason};
use softib_wire::mad::sa::path_record;
use softib_wire::{Gid, Lid, Mtu, Pkey, Service};

use super::{run, two_rails};
use crate::support::{Running, Sandbox, eventually, stdout};

const SERVICE: u64 = 0x1000_0000_0000_0042;

type Id = Arc<dyn CmId>;

/// One adapter, with a channel for all its ids and one queue pair.
struct Host {
    context: Arc<dyn Context>,
    channel: Arc<dyn CmChannel>,
    completions: Arc<dyn Cq>,
    queue_pair: Arc<dyn Qp>,
}

fn hosts(sandbox: &Sandbox) -> [Host; 2] {
    [0, 1].map(|index| {
        let provider = Soft::new(sandbox.fabric(), false);
        let context = provider.open(&provider.devices().unwrap()[index]).unwrap();
        let completions = context.clone().create_cq(8, None, 1).unwrap();
        let size = QueueSize { depth: 4, sges: 1 };
        let setup = QpSetup {
            service: Service::Rc,
            send_cq: completions.clone(),
            recv_cq: completions.clone(),
            srq: None,
            capacity: Capacity { send: size, receive: size, inline: 0 },
            signal_all: false,
            blocks_own_multicast: false,
            token: 2,
        };
        let queue_pair = context.clone().alloc_pd().unwrap().create_qp(setup).unwrap();
        Host { channel: provider.create_cm_channel().unwrap(), context, completions, queue_pair }
    })
}

impl Host {
    fn port(&self, number: u8) -> (Lid, Gid) {
        let port = self.context.port(number).unwrap();
        (port.info().unwrap().lid, port.gids().unwrap()[0])
    }

    fn address(&self, service: u64) -> SocketAddress {
        SocketAddress::ib(self.port(1).1, service, Pkey::DEFAULT)
    }

    /// Between the two ports of that number.
    fn path_to(&self, other: &Self, port: u8) -> PathRecord {
        use path_record::*;
        let (mut record, (source, destination)) = ([0; LEN], (self.port(port), other.port(port)));
        SOURCE_LID.set(&mut record, source.0.0);
        SOURCE_GID.fill(&mut record, &source.1.0);
        DESTINATION_LID.set(&mut record, destination.0.0);
        DESTINATION_GID.fill(&mut record, &destination.1.0);
        PKEY.set(&mut record, Pkey::DEFAULT.0);
        MTU.set(&mut record, Mtu::B1024 as u8);
        record
    }

    fn id(&self, service: Service) -> Id {
        self.channel.create_id(PortSpace::Ib, service, true).unwrap()
    }

    fn listen(&self, service: u64, pattern: Pattern) -> Result<Id> {
        let id = self.id(Service::Rc);
        id.set_option(CmOption::ReuseAddress, 1)?;
        id.bind(self.address(service))?;
        id.listen(0, pattern, Lid(0)).map(|_| id)
    }

    #[track_caller]
    fn expect(&self, kind: Kind) -> Received {
        let mut received = None;
        eventually(&format!("{kind:?} arrives"), || {
            received = self.channel.next_event().unwrap();
            received.is_some()
        });
        let received = received.unwrap();
        assert_eq!(received.event.kind, kind, "with status {}", received.event.status);
        received
    }

    /// With no paths, the subnet administrator is asked for one.
    #[track_caller]
    fn route(&self, service: Service, to: SocketAddress, paths: &[PathRecord]) -> Id {
        let id = self.id(service);
        id.resolve_address(self.address(0), to).unwrap();
        self.expect(Kind::AddressResolved);
        if paths.is_empty() { id.resolve_route(30_000) } else { id.set_paths(paths) }.unwrap();
        self.expect(Kind::RouteResolved);
        id
    }

    /// An empty write, which needs no memory.
    #[track_caller]
    fn write(&self) {
        let work = SendWork {
            opcode: SendOpcode::Write,
            flags: SendFlags::SIGNALED,
            ..SendWork::default()
        };
        // SAFETY: it has no segments.
        unsafe { self.queue_pair.post_sends(&[Posting { work: &work, sges: &[] }]) }.unwrap();
        let mut check =
            |done: &softib_transport::Completion| assert_eq!(done.status, Status::Success);
        eventually("the write completes", || self.completions.poll(1, &mut check).unwrap() == 1);
    }

    #[track_caller]
    fn check_migrated_to(&self, port: u8) {
        eventually("the migration is reported", || {
            self.context.next_event().unwrap().is_some_and(|it| it.kind == EventKind::PathMigrated)
        });
        assert_eq!(self.queue_pair.query().unwrap().port, port);
    }
}

/// With the host's queue pair, unless the id manages that anyway.
fn terms(host: &Host) -> Terms {
    Terms { qp: host.queue_pair.number(), retry_count: 1, ..Terms::default() }
}

fn connect(host: &Host, id: &Id, data: &[u8]) -> Result<()> {
    id.connect(terms(host), Patience::default(), false, data)
}

/// Takes a connection from the passive end's request to its end, with managed queue pairs.
#[track_caller]
fn complete([active, passive]: [&Host; 2], [ours, theirs]: [&Id; 2]) {
    theirs.manage(&*passive.queue_pair).unwrap();
    theirs.accept(terms(passive), &[]).unwrap();
    active.expect(Kind::Reply);
    ours.manage(&*active.queue_pair).unwrap();
    ours.establish(&[]).unwrap();
    passive.expect(Kind::Established);
    active.write();
    passive.write();
}

#[track_caller]
fn connected([a, b]: &[Host; 2], paths: &[PathRecord]) -> [Id; 2] {
    b.listen(SERVICE, Pattern::ANY).unwrap();
    let ours = a.route(Service::Rc, b.address(SERVICE), paths);
    connect(a, &ours, &[]).unwrap();
    let theirs = b.expect(Kind::Request).new_id.unwrap();
    complete([a, b], [&ours, &theirs]);
    [ours, theirs]
}

/// Checks that `call` refuses one byte more than `room`, and that `to` then gets all of `room`.
#[track_caller]
fn fill(room: u8, call: impl Fn(&[u8]) -> Result<()>, to: &Host, kind: Kind) -> Received {
    let data: Vec<_> = (0..=room).collect();
    assert_eq!(call(&data).unwrap_err().errno, Errno::INVAL);
    call(&data[1..]).unwrap();
    let received = to.expect(kind);
    assert_eq!(received.data, data[1..]);
    received
}

fn take_down_port_1(sandbox: &Sandbox) {
    stdout(&mut run(sandbox, &[], "ibportstate -C softib0 -P 2 -D 0,2,3 1 disable"));
}

#[test]
fn every_message_of_a_connection_carries_its_full_private_data() {
    let sandbox = two_rails();
    let [a, b] = &hosts(&sandbox);
    b.listen(SERVICE, Pattern::ANY).unwrap();
    let ours = a.route(Service::Rc, b.address(SERVICE), &[]);
    ours.manage(&*a.queue_pair).unwrap();
    let theirs = fill(92, |data| connect(a, &ours, data), b, Kind::Request).new_id.unwrap();
    theirs.manage(&*b.queue_pair).unwrap();
    fill(222, |data| theirs.delay(20, data), a, Kind::Delayed);
    fill(196, |data| theirs.accept(terms(b), data), a, Kind::Reply);
    fill(222, |data| ours.delay(20, data), b, Kind::Delayed);
    fill(224, |data| ours.establish(data), b, Kind::Established);

    let path = a.path_to(b, 2);
    fill(168, |data| ours.propose_alternate(&path, data), b, Kind::AlternateProposed);
    fill(222, |data| theirs.delay(20, data), a, Kind::Delayed);
    let refuse = |data: &[u8]| theirs.answer_alternate(alternate_status::REJECTED, &[7; 72], data);
    let answer = fill(148, refuse, a, Kind::AlternateAnswered);
    assert_eq!((answer.event.status, answer.details), (3, vec![7; 72]));
    assert_eq!(a.queue_pair.query().unwrap().migration, Migration::Migrated);

    // A call that is refused leaves the queue pair as it was.
    assert_eq!(ours.disconnect(&[0; 221]).unwrap_err().errno, Errno::INVAL);
    a.write();
    fill(220, |data| ours.disconnect(data), b, Kind::DisconnectRequest);
    fill(224, |data| theirs.disconnect(data), a, Kind::Disconnected);
    [a, b].iter().for_each(|host| _ = host.expect(Kind::TimeWaitOver));
}

#[test]
fn rejections_and_lookups_carry_their_full_private_data() {
    let sandbox = Sandbox::with_fabric();
    let [a, b] = &hosts(&sandbox);
    b.listen(SERVICE, Pattern::ANY).unwrap();
    connect(a, &a.route(Service::Rc, b.address(SERVICE), &[]), &[]).unwrap();
    let theirs = b.expect(Kind::Request).new_id.unwrap();
    let refusal = fill(148, |data| theirs.reject(reason::MTU, &[7; 72], data), a, Kind::Rejected);
    assert_eq!((refusal.event.status, refusal.details), (i32::from(reason::MTU), vec![7; 72]));

    let listener = b.id(Service::Ud);
    listener.bind(b.address(SERVICE + 1)).unwrap();
    listener.listen(0, Pattern::ANY, Lid(0)).unwrap();
    let ours = a.route(Service::Ud, b.address(SERVICE + 1), &[]);
    let theirs = fill(216, |data| connect(a, &ours, data), b, Kind::Request).new_id.unwrap();
    let answer = Terms { qkey: 77, ..terms(b) };
    let found = fill(136, |data| theirs.accept(answer, data), a, Kind::Established).event.terms;
    assert_eq!((found.qp, found.qkey), (answer.qp, 77));
}

#[test]
fn listeners_share_a_service_by_comparing_private_data() {
    let sandbox = Sandbox::with_fabric();
    let [a, b] = &hosts(&sandbox);
    let listen = |word: &[u8]| b.listen(SERVICE, Pattern::of(1, word).unwrap());
    let listeners = [b"red", b"tan"].map(|word| listen(word).unwrap());
    assert_eq!(listen(b"re").err().unwrap().errno, Errno::ADDRINUSE);
    for (data, listener) in [(b".tan", &listeners[1]), (b".red", &listeners[0])] {
        connect(a, &a.route(Service::Rc, b.address(SERVICE), &[]), data).unwrap();
        let request = b.expect(Kind::Request);
        assert_eq!(request.event.listener.0, listener.handle());
        request.new_id.unwrap().destroy().unwrap();
        assert_eq!(a.expect(Kind::Rejected).event.status, i32::from(reason::CONSUMER));
    }
    connect(a, &a.route(Service::Rc, b.address(SERVICE), &[]), b"red").unwrap();
    assert_eq!(a.expect(Kind::Rejected).event.status, i32::from(reason::NO_LISTENER));
}

#[test]
fn a_request_that_is_left_unanswered_times_out_at_both_ends() {
    let sandbox = Sandbox::with_fabric();
    let [a, b] = &hosts(&sandbox);
    b.listen(SERVICE, Pattern::ANY).unwrap();
    let ours = a.route(Service::Rc, b.address(SERVICE), &[a.path_to(b, 1)]);
    ours.connect(terms(a), Patience { timeout: 12, resends: 2 }, false, &[]).unwrap();
    b.expect(Kind::Request);
    for host in [a, b] {
        assert_eq!(host.expect(Kind::Rejected).event.status, i32::from(reason::TIMEOUT));
    }
}

#[test]
fn a_request_is_handed_off_to_another_service() {
    let sandbox = Sandbox::with_fabric();
    let [a, b] = &hosts(&sandbox);
    let [_, second] =
        [SERVICE, SERVICE + 1].map(|service| b.listen(service, Pattern::ANY).unwrap());
    let ours = a.route(Service::Rc, b.address(SERVICE), &[]);
    connect(a, &ours, b"hello").unwrap();
    let first = b.expect(Kind::Request).new_id.unwrap();
    assert_eq!(first.hand_off(SERVICE + 2).unwrap_err().errno, Errno::CONNREFUSED);
    first.hand_off(SERVICE + 1).unwrap();
    assert_eq!(first.accept(terms(b), &[]).unwrap_err().errno, Errno::INVAL);
    first.destroy().unwrap();
    let again = b.expect(Kind::Request);
    assert!(again.event.listener.0 == second.handle() && again.data.starts_with(b"hello"));
    complete([a, b], [&ours, &again.new_id.unwrap()]);
}

#[test]
fn peers_connect_without_a_listener() {
    for first in 0..2 {
        let sandbox = Sandbox::with_fabric();
        let hosts @ [a, b] = &hosts(&sandbox);
        let ids =
            [(a, b), (b, a)].map(|(from, to)| from.route(Service::Rc, to.address(SERVICE), &[]));
        for side in [first, 1 - first] {
            ids[side].connect(terms(&hosts[side]), Patience::default(), true, &[]).unwrap();
        }
        // The adapter with the lower GUID is the passive one.
        let request = a.expect(Kind::Request);
        assert!(request.new_id.is_none() && request.event.id.0 == ids[0].handle());
        complete([b, a], [&ids[1], &ids[0]]);
    }
}

#[test]
fn the_alternate_path_of_a_request_takes_over_and_carries_the_disconnect() {
    let sandbox = two_rails();
    let hosts @ [a, b] = &hosts(&sandbox);
    let [ours, theirs] = connected(hosts, &[a.path_to(b, 1), a.path_to(b, 2)]);
    take_down_port_1(&sandbox);
    a.write();
    hosts.iter().for_each(|host| host.check_migrated_to(2));
    ours.disconnect(&[]).unwrap();
    b.expect(Kind::DisconnectRequest);
    theirs.disconnect(&[]).unwrap();
    assert_eq!(a.expect(Kind::Disconnected).event.status, 0);
}

#[test]
fn either_end_proposes_an_alternate_path_and_migrates_to_it() {
    let sandbox = two_rails();
    let hosts = &hosts(&sandbox);
    let ids = connected(hosts, &[]);
    for (asker, port) in [(0, 2), (1, 1), (1, 2)] {
        let (from, to) = (&hosts[asker], &hosts[1 - asker]);
        ids[asker].propose_alternate(&from.path_to(to, port), &[]).unwrap();
        assert_eq!(to.expect(Kind::AlternateProposed).event.ends.path.address.port, port);
        ids[1 - asker].answer_alternate(alternate_status::LOADED, &[], &[]).unwrap();
        assert_eq!(from.expect(Kind::AlternateAnswered).event.status, 0);
        from.write();
        assert!(
            hosts.iter().all(|it| it.queue_pair.query().unwrap().migration == Migration::Armed)
        );
        from.queue_pair.modify(&Attributes::default(), AttributeMask::PATH_MIG_STATE).unwrap();
        from.write();
        hosts.iter().for_each(|host| host.check_migrated_to(port));
    }
}

#[test]
fn an_id_is_told_of_the_migration_of_a_queue_pair_that_it_does_not_manage() {
    let sandbox = two_rails();
    let [a, b] = &hosts(&sandbox);
    b.listen(SERVICE, Pattern::ANY).unwrap();
    let ours = a.route(Service::Rc, b.address(SERVICE), &[a.path_to(b, 1), a.path_to(b, 2)]);
    connect(a, &ours, &[]).unwrap();
    b.expect(Kind::Request).new_id.unwrap().accept(terms(b), &[]).unwrap();
    a.expect(Kind::Reply);
    ours.establish(&[]).unwrap();
    b.expect(Kind::Established);
    take_down_port_1(&sandbox);
    ours.notice_migration().unwrap();
    ours.disconnect(&[]).unwrap();
    b.expect(Kind::DisconnectRequest);
}

#[test]
fn a_program_s_own_events_crowd_out_none_of_its_connection_s() {
    let sandbox = Sandbox::with_fabric();
    let hosts @ [a, _] = &hosts(&sandbox);
    let [ours, theirs] = connected(hosts, &[]);
    let written = (0..).take_while(|&n| ours.post_event(Kind::User, 0, n).is_ok()).count() as u64;
    theirs.disconnect(&[]).unwrap();
    assert_eq!(written, 4096);
    assert!((0..written).all(|n| a.expect(Kind::User).event.argument == n));
    a.expect(Kind::DisconnectRequest);
}

#[test]
fn a_route_comes_from_opensm() {
    let sandbox = Sandbox::new();
    stdout(&mut sandbox.softib(&["up", "--sm", "none"]));
    let hosts @ [a, b] = &hosts(&sandbox);
    let early = a.id(Service::Rc);
    early.resolve_address(a.address(0), b.address(SERVICE)).unwrap();
    a.expect(Kind::AddressResolved);
    early.resolve_route(1000).unwrap();
    assert_eq!(a.expect(Kind::RouteError).event.status, -Errno::NETDOWN.raw_os_error());

    let mut opensm = run(&sandbox, &[], "opensm -F /dev/null -P /dev/null -d 2 -f opensm.log");
    opensm.env("OSM_TMP_DIR", sandbox.path()).env("OSM_CACHE_DIR", sandbox.path());
    let _opensm = Running::start(&mut opensm);
    eventually("opensm has brought the subnet up", || {
        let log = std::fs::read_to_string(sandbox.path().join("opensm.log"));
        log.is_ok_and(|log| log.contains("SUBNET UP"))
    });
    connected(hosts, &[]);
    assert_eq!(a.queue_pair.query().unwrap().address.lid, b.port(1).0);
}
