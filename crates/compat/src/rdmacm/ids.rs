//! Ids: making, moving and destroying them, and giving them addresses.

use std::cell::Cell;
use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::{Arc, Mutex};

use softib_provider::cm::{
    CmId, CmOption, Ends, Family, Path, PathRecord, Pattern, PortSpace, Terms,
};
use softib_provider::{Errno, Error, Reported, Result, lock};
use softib_wire::{Lid, Service};

use super::abi::{RC, UD, ibv_sa_path_rec, rdma_cm_id};
use super::address_info::Resolved;
use super::devices;
use super::events::{
    self, Channel, rdma_ack_cm_event, rdma_create_event_channel, rdma_destroy_event_channel,
};
use super::multicast::Membership;
use super::socket_addresses::RawAddress;
use crate::entry::{List, Object, Out, Value, given};
use crate::verbs::abi::{RawGid, ibv_qp_init_attr};
use crate::verbs::queue_pairs::{XRC_RECEIVE, service};
use crate::waiting::Acknowledgements;

#[repr(C)]
pub struct Id {
    pub c: rdma_cm_id,
    pub inner: Arc<dyn CmId>,
    pub space: PortSpace,
    /// How many events the library has claimed this id for. The id is freed only once as many are
    /// acknowledged.
    claims: AtomicU32,
    /// The program until it destroys the id, and each [`Held`]. The last of them frees it.
    holders: AtomicU32,
    pub acknowledged: Acknowledgements,
    path: Cell<ibv_sa_path_rec>,
    pub state: Mutex<IdState>,
}

#[derive(Default)]
pub struct IdState {
    /// Whether the id's calls wait for their events, on a channel of its own.
    pub is_synchronous: bool,
    pub is_removed: bool,
    /// The token of the QP whose state transitions this id manages.
    pub managed: u64,
    /// What the peer's request asked for.
    pub requested: Terms,
    /// For a listener, the attributes that each new id's QP is created with.
    pub template: Option<ibv_qp_init_attr>,
    pub groups: Vec<Membership>,
    pub resolved: Option<Resolved>,
}

/// An id, for a call that leads to an event. Another thread may take that event, and destroy the id,
/// before the call has returned.
pub struct Held(Object<Id>);

impl Held {
    pub fn new(id: Object<Id>) -> Result<Self> {
        id.get()?.holders.fetch_add(1, Relaxed);
        Ok(Self(id))
    }
}

impl std::ops::Deref for Held {
    type Target = Id;

    fn deref(&self) -> &Id {
        self.0.optional().expect("a null id is never held")
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.holders.fetch_sub(1, AcqRel) == 1 {
            _ = self.0.destroy(|_| Ok(()));
        }
    }
}

/// The tokens of all ids, by handle.
static IDS: Mutex<BTreeMap<u32, u64>> = Mutex::new(BTreeMap::new());

/// Counts a claim on `id`. The caller must hold the lock of [`IDS`].
fn claimed(id: Object<Id>) -> Object<Id> {
    id.optional().map(|id| id.claims.fetch_add(1, Relaxed));
    id
}

/// Claims an id for an event. Returns null if this process has no id with that handle.
pub fn claim(handle: u32) -> Object<Id> {
    let ids = lock(&IDS);
    claimed(Object::from_token(ids.get(&handle).copied().unwrap_or(0)))
}

/// Claims the first id for which `pick` is true.
pub fn claim_first(mut pick: impl FnMut(&Id) -> bool) -> Option<Object<Id>> {
    let ids = lock(&IDS);
    let mut all = ids.values().map(|&token| Object::from_token(token));
    all.find(|id| id.optional().is_some_and(&mut pick)).map(claimed)
}

pub fn port_space(value: c_int) -> Result<PortSpace> {
    let known = [PortSpace::IpOverIb, PortSpace::Tcp, PortSpace::Udp, PortSpace::Ib];
    known
        .into_iter()
        .find(|&space| space as c_int == value)
        .ok_or_else(|| Error::invalid(format!("there is no port space {value:#x}")))
}

/// Wraps a provider's id in a C object.
pub fn wrap(
    inner: Arc<dyn CmId>,
    channel: Object<Channel>,
    context: *mut c_void,
    space: PortSpace,
    qp_type: c_int,
) -> Result<Object<Id>> {
    let c = rdma_cm_id {
        channel: channel.into(),
        context: context.into(),
        ps: space as c_int,
        qp_type,
        ..Default::default()
    };
    let handle = inner.handle();
    let id = Object::create(|_| {
        Ok(Id {
            c,
            inner,
            space,
            claims: AtomicU32::new(0),
            holders: AtomicU32::new(1),
            acknowledged: Default::default(),
            path: Cell::default(),
            state: Mutex::default(),
        })
    })?;
    lock(&IDS).insert(handle, id.token());
    Ok(id)
}

pub fn create(
    channel: Object<Channel>,
    context: *mut c_void,
    space: PortSpace,
    qp_type: c_int,
) -> Result<Object<Id>> {
    let service =
        if qp_type as u32 == XRC_RECEIVE { Service::Xrc } else { service(qp_type as u32)? };
    let is_synchronous = channel.optional().is_none();
    let channel = if is_synchronous { rdma_create_event_channel().made()? } else { channel };
    let inner = channel.get()?.inner.create_id(space, service, false);
    let inner =
        inner.inspect_err(|_| _ = is_synchronous.then(|| rdma_destroy_event_channel(channel)))?;
    let id = wrap(inner, channel, context, space, qp_type)?;
    lock(&id.get()?.state).is_synchronous = is_synchronous;
    Ok(id)
}

impl Id {
    pub fn is_datagram(&self) -> bool {
        self.c.qp_type == UD
    }

    pub fn show(&self, Ends { device, local, peer, path }: &Ends) -> Result<()> {
        self.c.source.set((*local).into());
        self.c.destination.set((*peer).into());
        if device.0 != 0 {
            let context = devices::context(*device)?;
            self.c.verbs.set(context);
            if self
                .c
                .pd
                .get()
                .optional()
                .is_none_or(|domain| domain.c.context.token() != context.token())
            {
                self.c.pd.set(devices::default_domain(context)?);
            }
            self.c.port_num.set(path.address.port);
            self.c.sgid.set(RawGid(path.source_gid.0));
            self.c.dgid.set(RawGid(path.address.gid.0));
            self.c.pkey.set(path.pkey.0.to_be());
        }
        Ok(())
    }

    pub fn show_path(&self, Path { address, source_gid, source_lid, pkey, mtu, life, .. }: &Path) {
        const EXACTLY: u8 = 2;
        self.path.set(ibv_sa_path_rec {
            dgid: RawGid(address.gid.0),
            sgid: RawGid(source_gid.0),
            dlid: address.lid.0.to_be(),
            slid: source_lid.0.to_be(),
            flow_label: address.flow_label.to_be(),
            hop_limit: address.hop_limit,
            traffic_class: address.traffic_class,
            reversible: 1,
            numb_path: 1,
            pkey: pkey.0.to_be(),
            sl: address.service_level,
            mtu_selector: EXACTLY,
            mtu: *mtu as u8,
            rate_selector: EXACTLY,
            rate: address.static_rate,
            packet_life_time_selector: EXACTLY,
            packet_life_time: *life,
            ..Default::default()
        });
        self.c.path_rec.set(self.path.as_ptr() as usize);
        self.c.num_paths.set(1);
    }

    /// Frees the event that a synchronous call left for the program to look at.
    pub fn drop_event(&self) {
        self.c.event.take().unless_null(rdma_ack_cm_event);
    }

    /// Finishes a call that leads to an event. A synchronous id waits for that event here.
    pub fn finish(&self) -> Result<Value> {
        if lock(&self.state).is_synchronous {
            self.drop_event();
            let event = events::take_settled(self.c.channel.get());
            self.c.event.set(event.map_err(Error::during("wait for an event"))?);
            self.c.event.get().get()?.outcome()?;
        }
        Ok(Value(0))
    }

    fn await_acknowledgements(&self, count: u32) {
        self.acknowledged.wait_for_at_least(
            Reported { async_events: count, completion_events: 0 },
            format_args!("rdma_destroy_id or rdma_migrate_id of the id at {self:p}"),
        );
    }

    pub fn migrate(&self, channel: Object<Channel>) -> Result<()> {
        let was_synchronous = lock(&self.state).is_synchronous;
        let is_synchronous = channel.optional().is_none();
        if was_synchronous && is_synchronous {
            return Err(Error::invalid("the id is synchronous already"));
        }
        let channel = if is_synchronous { rdma_create_event_channel().made()? } else { channel };
        let taken = self.inner.move_to(&*channel.get()?.inner);
        let taken = taken
            .inspect_err(|_| _ = is_synchronous.then(|| rdma_destroy_event_channel(channel)))?;
        self.drop_event();
        let old = self.c.channel.replace(channel);
        was_synchronous.then(|| rdma_destroy_event_channel(old));
        lock(&self.state).is_synchronous = is_synchronous;
        self.await_acknowledgements(taken);
        Ok(())
    }

    pub fn set_paths(&self, paths: &[u8]) -> Result<()> {
        self.inner.set_paths(&path_records(paths)?)
    }

    pub fn bind(&self, address: RawAddress) -> Result<Value> {
        self.show(&self.inner.bind(address.read(self.space)?)?).map(|()| Value(0))
    }

    pub fn resolve_address(
        &self,
        source: RawAddress,
        destination: RawAddress,
        timeout_ms: c_int,
    ) -> Result<Value> {
        let destination =
            Some(destination.read(self.space)?).filter(|address| address.family != Family::None);
        let source = source.read(self.space)?;
        let destination = given(destination)?;
        // Set before the call, since another thread may take the event and store the resolved
        // address.
        let old = self.c.destination.replace(destination.into());
        let started = self.inner.resolve_address_within(source, destination, timeout_ms as u32);
        started.inspect_err(|_| self.c.destination.set(old))?;
        self.finish()
    }

    pub fn resolve_route(&self, timeout_ms: c_int) -> Result<Value> {
        self.inner.resolve_route(timeout_ms as u32)?;
        self.finish()
    }
}

/// The primary path and any alternate one, from an array of `struct ibv_path_data`.
pub fn path_records(paths: &[u8]) -> Result<Vec<PathRecord>> {
    const PRIMARY: u8 = 1 << 1;
    const ALTERNATE: u8 = 1 << 2;
    let (paths, []) = paths.as_chunks::<{ 8 + size_of::<PathRecord>() }>() else {
        return Err(Error::invalid("the length is not that of some paths"));
    };
    let flagged = |flag: u8| {
        paths
            .iter()
            .find(|path| u32::from_ne_bytes([path[0], path[1], path[2], path[3]]) as u8 & flag != 0)
    };
    let primary = flagged(PRIMARY).ok_or(Error::invalid("no path is the primary one"))?;
    let records = [Some(primary), flagged(ALTERNATE)]
        .into_iter()
        .flatten()
        .filter_map(|path| path.last_chunk().copied());
    Ok(records.collect())
}

pub fn destroy(object: Object<Id>) -> Result<Value> {
    let id = object.get()?;
    id.drop_event();
    // The daemon's count includes events that are still on their way to a thread.
    id.await_acknowledgements(id.inner.destroy()?);
    // A later daemon may have given the handle to another id.
    if let Entry::Occupied(entry) = lock(&IDS).entry(id.inner.handle())
        && *entry.get() == object.token()
    {
        entry.remove();
    }
    // A daemon that has ended gives no count.
    id.await_acknowledgements(id.claims.load(Relaxed));
    let is_synchronous = lock(&id.state).is_synchronous;
    is_synchronous.then(|| rdma_destroy_event_channel(id.c.channel.get()));
    // This is the program's own hold.
    drop(Held(object));
    Ok(Value(0))
}

entry! {
    control fn rdma_create_id(channel: Object<Channel>, into: Out<Object<Id>>, context: *mut c_void, space: c_int) -> Value {
        let into = given(into)?;
        let space = port_space(space)?;
        into.write(create(channel, context, space, if space.has_datagrams_only() { UD } else { RC })?);
        Ok(Value(0))
    }

    control fn rdma_destroy_id(id: Object<Id>) -> Value {
        destroy(id)
    }

    control fn rdma_migrate_id(id: Object<Id>, channel: Object<Channel>) -> Value {
        id.get()?.migrate(channel).map(|()| Value(0))
    }

    control fn rdma_set_option(id: Object<Id>, level: c_int, name: c_int, value: List<u8>, len: usize) -> Value {
        const OPTIONS: [(CmOption, usize); 4] =
            [(CmOption::TypeOfService, 1), (CmOption::ReuseAddress, 4), (CmOption::OwnFamilyOnly, 4), (CmOption::AckTimeout, 1)];
        let id = id.get()?;
        let value = value.first(len)?;
        match (level, name, OPTIONS.get(name as usize)) {
            (0, _, Some(&(option, size))) if size == len => id.inner.set_option(option, value.iter().copied().max().unwrap_or(0))?,
            (0, _, Some(_)) => return Err(Error::invalid("the option's value has another size")),
            (1, 1, _) => id.set_paths(value)?,
            _ => return Err(Error::new(Errno::NOSYS, "there is no such option")),
        }
        Ok(Value(0))
    }

    control fn rdma_bind_addr(id: Object<Id>, address: RawAddress) -> Value {
        id.get()?.bind(address)
    }

    control fn rdma_listen(id: Object<Id>, backlog: c_int) -> Value {
        let id = id.get()?;
        id.show(&id.inner.listen(backlog.max(0) as u32, Pattern::ANY, Lid(0))?).map(|()| Value(0))
    }

    control fn rdma_resolve_addr(id: Object<Id>, source: RawAddress, destination: RawAddress, timeout_ms: c_int) -> Value {
        Held::new(id)?.resolve_address(source, destination, timeout_ms)
    }

    control fn rdma_resolve_route(id: Object<Id>, timeout_ms: c_int) -> Value {
        Held::new(id)?.resolve_route(timeout_ms)
    }

    data fn rdma_get_src_port(id: Object<Id>) -> u64 {
        id.get().map(|id| (id.c.source.get().address(id.space).service as u16).to_be().into())
    }

    data fn rdma_get_dst_port(id: Object<Id>) -> u64 {
        id.get().map(|id| (id.c.destination.get().address(id.space).service as u16).to_be().into())
    }
}
