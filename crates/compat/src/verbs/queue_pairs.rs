//! Creating, changing, querying and destroying QPs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softib_provider::abi::verbs::attributes;
pub use softib_provider::abi::verbs::{c_attributes, state};
use softib_provider::{Capacity, Error, QpSetup, QueueSize, Result};
use softib_transport::{Access, AttributeMask, Attributes, State};
use softib_wire::{Gid, Lid, Service};

use super::abi::{ibv_qp, ibv_qp_attr, ibv_qp_ex, ibv_qp_init_attr, ibv_qp_init_attr_ex};
use super::devices::Context;
use super::domains::{Pd, Users};
use super::handles::Handled;
use super::work_builder::{self, WorkBuilder};
use super::xrc;
use crate::entry::{Code, Object, Out, given};
use crate::waiting::Acknowledgements;

#[repr(C)]
pub struct Qp {
    pub c: ibv_qp_ex,
    /// Later releases have more functions in `struct ibv_qp_ex`.
    newer_functions: [usize; 8],
    pub inner: Arc<dyn softib_provider::Qp>,
    pub service: Service,
    signal_all: bool,
    /// Present if the program asked for the `ibv_wr_*` interface.
    pub builder: Option<WorkBuilder>,
    pub acknowledged: Acknowledgements,
    _domain: Option<Users>,
}

impl Handled for Qp {
    fn is_intact(&self) -> bool {
        self.c.qp_base.handle == self.inner.handle()
    }
}

pub const XRC_SEND: u32 = 9;
pub const XRC_RECEIVE: u32 = 10;

impl Qp {
    pub fn new(
        context: Object<Context>,
        pd: Object<Pd>,
        setup: &ibv_qp_init_attr,
        service: Service,
        inner: Arc<dyn softib_provider::Qp>,
    ) -> Self {
        let c = work_builder::extend(ibv_qp {
            context,
            qp_context: setup.qp_context.into(),
            pd,
            send_cq: setup.send_cq,
            recv_cq: setup.recv_cq,
            srq: setup.srq,
            handle: inner.handle(),
            qp_num: inner.number().get(),
            state: (State::Reset as u32).into(),
            qp_type: setup.qp_type,
            mutex: Default::default(),
            cond: Default::default(),
            events_completed: 0,
        });
        Self {
            c,
            newer_functions: Default::default(),
            inner,
            service,
            signal_all: setup.sq_sig_all != 0,
            builder: None,
            acknowledged: Default::default(),
            _domain: pd.optional().map(|domain| domain.users.clone()),
        }
    }
}

pub fn service(qp_type: u32) -> Result<Service> {
    match qp_type {
        2 => Ok(Service::Rc),
        3 => Ok(Service::Uc),
        4 => Ok(Service::Ud),
        XRC_SEND => Ok(Service::Xrc),
        XRC_RECEIVE => {
            Err(Error::invalid("the receiving end of an XRC connection needs an XRC domain"))
        }
        8 | 0xff => Err(Error::unsupported("raw or vendor-specific queue pairs")),
        _ => Err(Error::invalid(format!("there is no queue pair type {qp_type}"))),
    }
}

/// What only `ibv_create_qp_ex` can ask for.
#[derive(Clone, Copy, Default)]
struct Extras {
    /// The `send_ops_flags`, if the program wants the `ibv_wr_*` interface.
    operations: Option<u64>,
    create_flags: u32,
}

/// Checks the `create_flags`, and returns whether they block multicast loopback.
fn blocks_own_multicast(service: Service, flags: u32) -> Result<bool> {
    const BLOCK_SELF_MCAST_LB: u32 = 1 << 1;
    const SOURCE_QPN_OR_END_PADDING: u32 = 3 << 10;
    // Only UD takes any flag, and the rest are for raw Ethernet (`check_creation_flags`).
    let known =
        if service == Service::Ud { BLOCK_SELF_MCAST_LB | SOURCE_QPN_OR_END_PADDING } else { 0 };
    if flags & !known != 0 {
        return Err(Error::invalid(format!(
            "this type of queue pair has no create_flags {flags:#x}"
        )));
    }
    if flags & SOURCE_QPN_OR_END_PADDING != 0 {
        return Err(Error::unsupported("a source QPN or end padding"));
    }
    Ok(flags & BLOCK_SELF_MCAST_LB != 0)
}

/// Creates a QP, and stores the capacity that was granted in `setup`.
fn create(pd: Object<Pd>, setup: &mut ibv_qp_init_attr, extras: Extras) -> Result<Object<Qp>> {
    let service = service(setup.qp_type)?;
    let profile = pd.get()?.c.context.get()?.profile();
    let builder =
        extras.operations.map(|flags| WorkBuilder::new(profile, service, flags)).transpose()?;
    // A provider refuses operations before the kernel has seen any handle.
    let domain = pd.looked_up()?;
    if service == Service::Xrc {
        (setup.srq, setup.cap.max_recv_wr, setup.cap.max_recv_sge) = (Object::NULL, 0, 0);
    }
    let cap = setup.cap;
    let (send, receive, inline) = profile.grant_qp(
        service,
        extras.operations,
        QueueSize { depth: cap.max_send_wr, sges: cap.max_send_sge },
        QueueSize { depth: cap.max_recv_wr, sges: cap.max_recv_sge },
        cap.max_inline_data,
    );
    let receive_queue = if service == Service::Xrc { setup.send_cq } else { setup.recv_cq };
    Object::create(|token| {
        let inner = domain.inner.create_qp(QpSetup {
            service,
            send_cq: setup.send_cq.looked_up()?.inner.clone(),
            recv_cq: receive_queue.looked_up()?.inner.clone(),
            srq: setup.srq.looked_up_unless_null()?.map(|queue| queue.inner.clone()),
            capacity: Capacity { send, receive, inline },
            signal_all: setup.sq_sig_all != 0,
            blocks_own_multicast: blocks_own_multicast(service, extras.create_flags)?,
            token,
        })?;
        setup.cap = inner.capacity().into();
        Ok(Qp { builder, ..Qp::new(domain.c.context, pd, setup, service, inner) })
    })
}

/// The attributes as mlx5 reads them back from the adapter (`query_qp_attr`), which keeps only the
/// rights that are in effect, and read depths as logarithms.
fn as_stored(set: Attributes) -> Attributes {
    Attributes {
        access: set.offered() - Access::LOCAL_WRITE,
        initiator_depth: set.initiator_depth.max(1),
        responder_depth: set.responder_depth.max(1),
        ..set
    }
}

entry! {
    control fn ibv_create_qp(pd: Object<Pd>, setup: Option<&mut ibv_qp_init_attr>) -> Object<Qp> {
        create(pd, given(setup)?, Extras::default())
    }

    control fn create_qp_ex(_context: Object<Context>, extended: Option<&mut ibv_qp_init_attr_ex>) -> Object<Qp> {
        const HAS_DOMAIN: u32 = 1;
        const HAS_XRC_DOMAIN: u32 = 1 << 1;
        const HAS_FLAGS: u32 = 1 << 2;
        const HAS_OPERATIONS: u32 = 1 << 6;
        let extended = given(extended)?;
        let has = |field| extended.comp_mask & field != 0;
        if has(!(HAS_DOMAIN | HAS_XRC_DOMAIN | HAS_FLAGS | HAS_OPERATIONS)) {
            return Err(Error::unsupported("these queue pair options"));
        }
        let extras = Extras {
            operations: has(HAS_OPERATIONS).then_some(extended.send_ops_flags),
            create_flags: if has(HAS_FLAGS) { extended.create_flags } else { 0 },
        };
        if extended.qp_type == XRC_RECEIVE && has(HAS_XRC_DOMAIN) {
            blocks_own_multicast(Service::Xrc, extras.create_flags)?;
            return xrc::open_target(extended.xrcd, None, extended.qp_context);
        }
        let ibv_qp_init_attr_ex { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all, .. } = *extended;
        let mut setup = ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all };
        let created = create(if has(HAS_DOMAIN) { extended.pd } else { Object::NULL }, &mut setup, extras)?;
        extended.cap = setup.cap;
        Ok(created)
    }

    data fn ibv_qp_to_qp_ex(queue_pair: Object<Qp>) -> Object<Qp> {
        Ok(if queue_pair.get()?.builder.is_some() { queue_pair } else { Object::NULL })
    }

    control fn ibv_modify_qp(queue_pair: Object<Qp>, change: Option<&ibv_qp_attr>, mask: u32) -> Code {
        let queue_pair = queue_pair.looked_up()?;
        let mask = AttributeMask::from_bits_retain(mask);
        let new = attributes(given(change)?, mask)?;
        queue_pair.inner.modify(&new, mask)?;
        if mask.contains(AttributeMask::STATE) {
            queue_pair.c.qp_base.state.store(new.state as u32, Relaxed);
        }
        Ok(Code(0))
    }

    control fn ibv_query_qp(queue_pair: Object<Qp>, into: Out<ibv_qp_attr>, mask: u32, setup: Out<ibv_qp_init_attr>) -> Code {
        // libibverbs refuses a mask of all ones, too (`ibv_cmd_query_qp`).
        const RATE_LIMIT: u32 = 1 << 25;
        if mask >= RATE_LIMIT {
            return Err(Error::unsupported(&format!("querying the attributes {mask:#x}")));
        }
        let queue_pair = queue_pair.looked_up()?;
        let c = &queue_pair.c.qp_base;
        let found = as_stored(queue_pair.inner.query()?);
        let cap = queue_pair.inner.capacity().into();
        given(into)?.write(c_attributes(&found, cap));
        if mask & AttributeMask::STATE.bits() != 0 {
            c.state.store(found.state as u32, Relaxed);
        }
        let ibv_qp { send_cq, recv_cq, srq, qp_type, .. } = *c;
        let qp_context = c.qp_context.get();
        let sq_sig_all = queue_pair.signal_all.into();
        setup.map(|setup| setup.write(ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all }));
        Ok(Code(0))
    }

    control fn ibv_attach_mcast(queue_pair: Object<Qp>, group: Option<&[u8; 16]>, lid: u16) -> Code {
        queue_pair.looked_up()?.inner.set_attached(Gid(*given(group)?), Lid(lid), true).map(|()| Code(0))
    }

    control fn ibv_detach_mcast(queue_pair: Object<Qp>, group: Option<&[u8; 16]>, lid: u16) -> Code {
        queue_pair.looked_up()?.inner.set_attached(Gid(*given(group)?), Lid(lid), false).map(|()| Code(0))
    }

    control fn ibv_destroy_qp(queue_pair: Object<Qp>) -> Code {
        queue_pair.look_up_and_destroy(|found| found.inner.destroy().map(|reported| found.acknowledged.wait_for(reported, format_args!("ibv_destroy_qp of QP {:#x}", found.c.qp_base.qp_num))))
    }
}
