//! Creating, changing and destroying QPs.

use std::collections::VecDeque;
use std::task::{Poll, ready};
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};
use softib_device::profile::{Features, Profile};
use softib_device::protocol::{
    CreateQp, GidKind, ModifyQp, ProcessHandle, QpCreated, QpHandle, QueryUse, QueueSize, SrqHandle,
};
use softib_device::shared::SendQueue;
use softib_device::{Error, Result, limits};
use softib_transport::{AttributeMask, Attributes, Role, State};
use softib_wire::Service;

use super::address;
use crate::hca::direct::Checker;
use crate::hca::engine::{Core, Engine};
use crate::hca::notices::{Notice, Observation};
use crate::hca::objects::Objects;
use crate::hca::objects::hand_over::HandOver;
use crate::hca::objects::qp::Qp;
use crate::hca::objects::registry::{Home, XrcHold};
use crate::hca::objects::rq::{Rq, RqId, check_size};
use crate::hca::objects::strict::Strict;
use crate::net::Net;
use crate::net::subnet::{PortId, Subnet};
use crate::status::Activity;

pub fn create(core: &mut Core<'_>, caller: ProcessHandle, request: CreateQp) -> Result<QpCreated> {
    let registry = &core.objects.registry;
    let home = registry.home_under(caller, request.pd)?;
    registry.check_sibling(home, request.send_cq)?;
    registry.check_sibling(home, request.recv_cq)?;
    let is_xrc = request.service == Service::Xrc;
    if is_xrc && request.srq.some().is_some() {
        return Err(Error::invalid("the sending end of an XRC connection has no receives"));
    }
    build(core, home, request, if is_xrc { Role::Requester } else { Role::Both })
}

/// The request's PD and CQs have been checked.
pub(super) fn build(
    core: &mut Core<'_>,
    home: Home,
    request: CreateQp,
    role: Role,
) -> Result<QpCreated> {
    let Objects { registry, processes, qps, rqs, cqs, .. } = &mut *core.objects;
    let subnet = &core.net.subnet;
    let CreateQp { pd, send_cq, recv_cq, srq, .. } = request;
    let profile = subnet.profile(home.adapter);
    let receive = if srq.some().is_some() { QueueSize::default() } else { request.receive };
    check_size(request.send, &profile.limits)?;
    check_size(receive, &profile.limits)?;
    limits::at_most("inline bytes", request.inline, profile.limits.max_inline_data)?;
    let owner = processes.require_mut(home.process)?;
    let charge = owner.memlock.charge_rings(profile, request.send, request.inline, receive)?;
    let own_rq = match srq.some() {
        Some(srq) => registry.check_sibling(home, srq).map(|()| None)?,
        None => Some(Rq::new(owner, pd, request.receive)?),
    };
    let doorbell_bit = owner.doorbell.next_bit()?;
    let space = owner.allocator.allocate(SendQueue::len_for(request.send, request.inline))?;
    let sq = SendQueue::open(space.part(), space.offset(), request.send, request.inline)?;

    let handle = registry.insert(home, &[pd.into(), send_cq.into(), recv_cq.into(), srq.into()])?;
    let number = qps.fresh_number(home.adapter);
    let mtu = subnet.datagram_mtu(home.adapter);
    let reply = QpCreated {
        sq_block: space.offset(),
        rq_block: own_rq.as_ref().map_or(0, |rq| rq.space.offset()),
        handle,
        number,
        doorbell_bit,
        padding: 0,
    };
    // QP numbers depend on what other processes do, and these two do not.
    let dice = owner.strictness.dice().map(|dice| dice.of(home.adapter.0).of(doorbell_bit));
    let strict =
        dice.map(|dice| Strict::new(dice, owner.strictness.reorders_memory, &owner.held_bytes));
    let qp = Qp {
        transport: softib_transport::Qp::new(number, request.service, mtu)
            .with_role(role)
            .with_abilities(profile.abilities()),
        home,
        pd,
        send_cq,
        recv_cq,
        rq: srq.some().map_or(RqId::Own(handle), RqId::Shared),
        sq,
        published: State::Reset,
        hand_over: HandOver::default(),
        grants: FxHashMap::default(),
        inbound: FxHashSet::default(),
        refusal: None,
        awaited: None,
        parked: None,
        waiting: VecDeque::new(),
        groups: 0,
        blocks_own_multicast: request.blocks_own_multicast,
        is_roce_v1: false,
        last_wqe_reported: false,
        is_mw_busy: false,
        next_notification: Instant::now(),
        paused_until: None,
        strict,
        strict_peer: None,
        activity: Activity::default(),
        doorbell_bit,
        _space: space,
        _charge: charge,
    };
    owner.doorbell.assign_bit(handle);
    match own_rq {
        Some(rq) => rqs.insert(qp.rq, rq),
        None => _ = rqs.update(qp.rq, |srq| srq.users.insert(handle)),
    }
    for cq in [send_cq, recv_cq] {
        cqs.queues.update(cq, |cq| cq.qps.insert(handle));
    }
    qps.insert(handle, qp);
    core.state.schedule.admit(handle, home.process);
    Ok(reply)
}

/// Checks what differs between models.
fn check_model(profile: &Profile, new: &Attributes, mask: AttributeMask) -> Result<()> {
    let model = &profile.limits;
    if mask.contains(AttributeMask::MAX_QP_RD_ATOMIC) {
        limits::at_most(
            "reads in progress",
            new.initiator_depth.into(),
            model.max_qp_init_rd_atom.into(),
        )?;
    }
    if mask.contains(AttributeMask::MAX_DEST_RD_ATOMIC) {
        limits::at_most(
            "reads in progress",
            new.responder_depth.into(),
            model.max_qp_rd_atom.into(),
        )?;
    }
    if mask.contains(AttributeMask::PATH_MTU) {
        limits::at_most("bytes of MTU", new.mtu.bytes(), model.max_mtu.bytes())?;
    }
    let is_draining = mask.contains(AttributeMask::STATE) && new.state == State::SendQueueDrain;
    let needs = [
        (is_draining, Features::SQD, "SQD state"),
        (mask.contains(AttributeMask::ALT_PATH), Features::PATH_MIGRATION, "alternate paths"),
    ];
    match needs
        .into_iter()
        .find(|&(is_used, feature, _)| is_used && !profile.features.contains(feature))
    {
        Some((.., what)) => Err(Error::invalid(format!("the adapter has no {what}"))),
        None => Ok(()),
    }
}

/// Checks the attributes that name something on the adapter, and resolves the peer's address.
fn place(
    net: &Net,
    qp: &Qp,
    new: Attributes,
    mask: AttributeMask,
    since: Option<Instant>,
) -> Result<Poll<Attributes>> {
    let subnet = &net.subnet;
    let mut port = qp.port();
    check_model(subnet.profile(port.node), &new, mask - qp.transport.role().ignored())?;
    if mask.contains(AttributeMask::PORT) {
        port.number = new.port;
        subnet.require_port(port)?;
    }
    if mask.contains(AttributeMask::PKEY_INDEX) {
        check_pkey_index(subnet, port, new.pkey_index)?;
    }
    if mask.contains(AttributeMask::ALT_PATH) {
        if !subnet.link_layer().has_path_migration() {
            return Err(Error::invalid("RoCE has no alternate paths; leave out IBV_QP_ALT_PATH"));
        }
        let port = port.node.port(new.alternate.port);
        subnet.require_port(port)?;
        check_pkey_index(subnet, port, new.alternate_pkey_index)?;
        _ = address::resolve(net, port, new.alternate, None)?;
    }
    if !mask.contains(AttributeMask::AV) {
        return Ok(Poll::Ready(new));
    }
    Ok(address::resolve(net, port, new.address, since)?
        .map(|address| Attributes { address, ..new }))
}

fn check_pkey_index(subnet: &Subnet, port: PortId, index: u16) -> Result<()> {
    subnet.pkey(port, index).map(drop).ok_or_else(|| {
        Error::invalid(format!(
            "there is no P_Key at index {index}; use a pkey_index below {}",
            subnet[port].pkeys().len()
        ))
    })
}

/// The QP that a handle of the caller's names or is an XRC hold on, and the handle's home.
pub fn resolve(
    objects: &Objects,
    caller: ProcessHandle,
    handle: QpHandle,
) -> Result<(QpHandle, Home)> {
    let hold = XrcHold(handle.0);
    match objects.xrc.target_of(hold) {
        Some(target) => Ok((target, objects.registry.home_of(caller, hold)?)),
        None => Ok((handle, objects.registry.home_of(caller, handle)?)),
    }
}

/// After a reset, returns the indexes of the receive WQEs that will never complete. `since` is as
/// for [`address::resolve`].
pub fn modify(
    engine: &mut Engine<'_>,
    caller: ProcessHandle,
    ModifyQp { qp, mask, attributes }: ModifyQp,
    since: Option<Instant>,
) -> Result<Poll<Vec<u32>>> {
    let objects = &*engine.core.objects;
    let (handle, home) = resolve(objects, caller, qp)?;
    objects.registry.check_working(home)?;
    let qp = objects.qps.require(handle)?;
    let number = qp.transport.number().get();
    let refused = |error: softib_transport::TransitionError| {
        Error::invalid(format!("QP {number:#x}: {error}"))
    };
    let next = qp.transport.check(&attributes, mask).map_err(refused)?;
    let placed = place(engine.core.net, qp, attributes, mask, since)
        .map_err(|error| Error::new(error.errno, format!("QP {number:#x}: {error}")))?;
    let Poll::Ready(attributes) = placed else { return Ok(Poll::Pending) };
    if engine.direct().quiesce(handle).is_pending() {
        return Ok(Poll::Pending);
    }

    if matches!(next, State::Reset | State::Error) {
        engine.send_last_requests(handle);
    }
    let core = &mut engine.core;
    let lost = if next == State::Reset { discard_work(core, handle)? } else { Vec::new() };
    let qp = core.objects.qps.require_mut(handle)?;
    qp.transport.modify(&attributes, mask).map_err(refused)?;
    if mask.contains(AttributeMask::AV) {
        let subnet = &core.net.subnet;
        let (port, peer) = (qp.port(), attributes.address.gid);
        let share = || core.state.windows.entry((port, peer)).or_default().share(handle.0);
        qp.transport.set_share(subnet.is_elsewhere(peer).then(share));
        if qp.strict.is_some() {
            qp.transport.make_eager();
        }
        let source = subnet[qp.port()].gid_entry(attributes.address.source_gid_index);
        qp.is_roce_v1 = source.is_some_and(|entry| entry.kind == GidKind::RoceV1);
    }
    match next {
        State::Error => core.observe(|_| {
            let why = "its program moved it there, by ibv_modify_qp or rdma_disconnect";
            Observation::Failure(handle, why)
        }),
        State::Reset | State::ReadyToSend => core.observe(|_| Observation::FreshStart(handle)),
        _ => {}
    }
    core.publish_state(handle);
    // The caller may poll for the flushes, or post, as soon as it has the reply.
    engine.run(handle, Instant::now());
    Ok(Poll::Ready(lost))
}

/// Drops all posted work with no completions, and returns the indexes of the receives in progress.
fn discard_work(core: &mut Core<'_>, handle: QpHandle) -> Result<Vec<u32>> {
    if core.objects.xrc.holds_of(handle).is_some() {
        // The receive that an XRC target may be filling is not the caller's to take back.
        core.objects.qps.require_mut(handle)?.transport.fail();
        core.flush_receives(handle);
    }
    core.release_everything(handle);
    core.objects.rqs.get(RqId::Own(handle)).inspect(|rq| rq.discard());
    let qp = core.objects.qps.require_mut(handle)?;
    qp.sq.set_taken(qp.sq.taken().wrapping_add(qp.sq.backlog()));
    qp.waiting.clear();
    qp.parked = None;
    qp.last_wqe_reported = false;
    Ok(qp.transport.held_wqes().collect())
}

pub fn query(core: &mut Core<'_>, caller: ProcessHandle, handle: QpHandle) -> Result<Attributes> {
    let (handle, _) = resolve(core.objects, caller, handle)?;
    core.direct().collect_of(handle);
    Ok(core.objects.qps.require(handle)?.transport.attributes())
}

/// Whether the adapter may yet use the buffers that are posted to a QP or an SRQ. A receive is
/// not going to be used once the QP's peer has failed or gone.
pub fn may_use_buffers(checker: Checker<'_>, QueryUse { queue, is_receive, .. }: QueryUse) -> bool {
    let Objects { qps, rqs, .. } = checker.objects;
    let is_working = |qp: &Qp| !matches!(qp.transport.state(), State::Reset | State::Error);
    let may_use = |handle: QpHandle| {
        let Some(qp) = qps.get(handle).filter(|qp| is_working(qp)) else { return false };
        let has_peer_here =
            qp.transport.state().receives() && !qp.is_ud() && !qp.transport.is_lossy();
        !(is_receive && has_peer_here) || checker.peer_of(qp).is_some_and(is_working)
    };
    match rqs.get(RqId::Shared(SrqHandle(queue.0))) {
        Some(srq) => srq.users.iter().copied().any(may_use),
        None => may_use(QpHandle(queue.0)),
    }
}

/// Returns the indexes of the receive WQEs that will never complete.
pub(super) fn destroy(engine: &mut Engine<'_>, handle: QpHandle) -> Poll<Vec<u32>> {
    ready!(engine.direct().quiesce(handle));
    engine.send_last_requests(handle);
    let core = &mut engine.core;
    core.release_everything(handle);
    core.observe(|_| Observation::Departure(handle));
    core.state.notices.push(Notice::QpDestroyed(handle));
    core.state.schedule.forget(handle);
    core.objects.unregister(handle.into());

    let Objects { qps, rqs, cqs, processes, attachments, .. } = &mut *core.objects;
    let Some(mut qp) = qps.remove(handle) else { return Poll::Ready(Vec::new()) };
    attachments.detach_where(handle, &mut qp, &mut core.net.ethernet, |_| true);
    processes.update(qp.home.process, |owner| owner.doorbell.free_bit(qp.doorbell_bit));
    for cq in [qp.send_cq, qp.recv_cq] {
        cqs.queues.update(cq, |cq| cq.qps.remove(&handle));
    }
    rqs.remove(RqId::Own(handle));
    rqs.update(qp.rq, |srq| srq.users.remove(&handle));
    Poll::Ready(qp.transport.held_wqes().collect())
}
