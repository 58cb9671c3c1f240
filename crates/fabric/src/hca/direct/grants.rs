//! The table of grants, and what a poster is told of one.

use std::os::fd::OwnedFd;

use rustc_hash::FxHashSet;
use softib_device::Result;
use softib_device::protocol::{GrantHandle, GrantOpened, Message, QpHandle};
use softib_device::shared::{self, Allocation};
use softib_transport::{Access, RETRY_FOREVER};
use softib_wire::Service;

use crate::hca::objects::Objects;
use crate::hca::objects::process::duplicate;
use crate::hca::objects::qp::Destination;
use crate::net::faults::Faults;
use crate::net::subnet::{Path, Trace};
use crate::table::Table;

/// Where a grant's requests would go as packets, and how the responses would come back.
pub struct Routes {
    pub target: QpHandle,
    pub out: Leg,
    pub back: Option<Leg>,
}

pub struct Leg {
    pub trace: Trace,
    pub path: Path,
}

impl Routes {
    /// Whether they pass a fault that needs to see their packets.
    pub fn is_watched_by(&self, faults: &Faults) -> bool {
        [&self.out].into_iter().chain(&self.back).any(|leg| faults.watch(&leg.trace))
    }
}

pub struct Grant {
    pub sender: QpHandle,
    pub destination: Destination,
    pub routes: Routes,
    /// The poster's lane in the target's receive CQ.
    pub lane: u32,
    /// It is to be closed as soon as the poster is out of it.
    pub is_withdrawn: bool,
    pub shared: shared::Grant,
    pub space: Allocation,
}

#[derive(Default)]
pub struct Grants {
    pub table: Table<GrantHandle, Grant>,
    /// The QPs that a deferred command is waiting for. They get no direct path meanwhile.
    pub wanted: FxHashSet<QpHandle>,
    /// The messages that posters have carried, as far as their counts have been collected.
    pub messages: u64,
    last: u32,
}

impl Grants {
    pub fn add(&mut self, grant: Grant) -> GrantHandle {
        loop {
            // Zero is no handle, and the highest value names the engine as a claimant.
            self.last = self.last % (u32::MAX - 1) + 1;
            if !self.table.contains(GrantHandle(self.last)) {
                self.table.insert(GrantHandle(self.last), grant);
                return GrantHandle(self.last);
            }
        }
    }

    pub fn sender_of(&self, grant: GrantHandle) -> Option<QpHandle> {
        self.table.get(grant).map(|grant| grant.sender)
    }

    /// The reply that gives a poster all it needs to use the grant.
    pub fn describe(&self, objects: &Objects, handle: GrantHandle) -> Result<Message> {
        let grant = self.table.require(handle)?;
        let sender = objects.qps.require(grant.sender)?;
        let target = objects.qps.require(grant.routes.target)?;
        let owner = objects.processes.require(target.home.process)?;
        let rq = objects.rqs.require(target.rq)?;
        let cq = objects.cqs.queues.require(target.recv_cq)?;
        let channel = objects.cqs.channel_of(cq);
        let ours = sender.transport.attributes();
        let theirs = target.transport.attributes();
        let route = grant.routes.out.path.route;
        let mut access = theirs.offered();
        let is_explained =
            owner.is_explained || objects.processes.require(sender.home.process)?.is_explained;
        if is_explained && ours.initiator_depth > theirs.responder_depth {
            // The engine warns of the mismatch when it sees a read.
            access -= Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        }
        let opened = GrantOpened {
            grant_block: grant.space.offset(),
            rq_block: rq.space.offset(),
            cq_block: cq.space.offset(),
            channel_block: channel.map_or(0, |channel| channel.space.offset()),
            process_block: owner.space.offset(),
            probe: owner.probe,
            pid: owner.pid,
            process: target.home.process,
            grant: handle,
            pd: target.pd,
            recv_pd: rq.pd,
            receive_size: rq.size,
            cq: target.recv_cq,
            channel: cq.channel.unwrap_or_default(),
            lane: grant.lane,
            target: target.transport.number(),
            target_handle: grant.routes.target,
            source: if sender.is_ud() { sender.transport.number() } else { theirs.destination },
            access,
            abilities: sender.transport.abilities().shared_with(target.transport.abilities()),
            target_qkey: theirs.qkey,
            own_qkey: ours.qkey,
            source_gid: route.global.unwrap_or_default().source,
            source_lid: route.source,
            pkey_index: theirs.pkey_index,
            address: grant.destination.0,
            mtu: ours.mtu,
            patient: sender.transport.service() == Service::Rc && ours.rnr_retry == RETRY_FOREVER,
            path_bits: route.path_bits,
            is_over_udp: route.global.is_some_and(|global| global.over_udp),
            is_watched: owner.is_explained,
            is_sole_claimant: !target.is_ud() && target.rq.srq().is_none(),
            padding: Default::default(),
        };
        let counter = channel.map(|channel| duplicate(&channel.shared.counter.socket));
        let files = [owner.arena.queues.file(), owner.memory.file()].map(duplicate);
        let descriptors = files.into_iter().chain(counter).collect::<Result<Vec<OwnedFd>>>()?;
        Ok(Message::reply(&opened).with_descriptors(descriptors))
    }
}
