//! Creating, changing, querying and destroying queue pairs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softib_provider::{Capacity, Error, QueuePairSetup, QueueSize, Result};
use softib_transport::{Access, AttributeMask, Attributes, Migration, State};
use softib_wire::{Gid, Lid, Mtu, Psn, Qpn, Service};

use super::abi::{
    ibv_qp, ibv_qp_attr, ibv_qp_cap, ibv_qp_ex, ibv_qp_init_attr, ibv_qp_init_attr_ex,
};
use super::devices::Context;
use super::domains::{Domain, Users};
use super::work_builder::{self, WorkBuilder};
use super::xrc;
use crate::entry::{Code, Object, Out, given};
use crate::waiting::Acknowledgements;

#[repr(C)]
pub struct QueuePair {
    pub c: ibv_qp_ex,
    /// Later releases have more functions in `struct ibv_qp_ex`.
    newer_functions: [usize; 8],
    pub inner: Arc<dyn softib_provider::QueuePair>,
    pub service: Service,
    signal_all: bool,
    /// Present if the program asked for the `ibv_wr_*` interface.
    pub builder: Option<WorkBuilder>,
    pub acknowledged: Acknowledgements,
    _domain: Option<Users>,
}

pub const XRC_SEND: u32 = 9;
pub const XRC_RECEIVE: u32 = 10;

impl QueuePair {
    pub fn new(
        context: Object<Context>,
        pd: Object<Domain>,
        setup: &ibv_qp_init_attr,
        service: Service,
        inner: Arc<dyn softib_provider::QueuePair>,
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
            newer_functions: [0; _],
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

impl From<Capacity> for ibv_qp_cap {
    fn from(Capacity { send, receive, inline }: Capacity) -> Self {
        Self {
            max_send_wr: send.depth,
            max_recv_wr: receive.depth,
            max_send_sge: send.segments,
            max_recv_sge: receive.segments,
            max_inline_data: inline,
        }
    }
}

/// Puts the capacity that was granted into `setup`.
fn create(
    pd: Object<Domain>,
    setup: &mut ibv_qp_init_attr,
    builder: Option<WorkBuilder>,
) -> Result<Object<QueuePair>> {
    let (domain, service) = (pd.get()?, service(setup.qp_type)?);
    if service == Service::Xrc {
        (setup.srq, setup.cap.max_recv_wr, setup.cap.max_recv_sge) = (Object::NULL, 0, 0);
    }
    let (cap, receive_queue) =
        (setup.cap, if service == Service::Xrc { setup.send_cq } else { setup.recv_cq });
    Object::create(|token| {
        let inner = domain.inner.create_queue_pair(QueuePairSetup {
            service,
            send_completions: setup.send_cq.get()?.inner.clone(),
            receive_completions: receive_queue.get()?.inner.clone(),
            shared_receives: setup.srq.optional().map(|queue| queue.inner.clone()),
            capacity: Capacity {
                send: QueueSize { depth: cap.max_send_wr, segments: cap.max_send_sge },
                receive: QueueSize { depth: cap.max_recv_wr, segments: cap.max_recv_sge },
                inline: cap.max_inline_data,
            },
            signal_all: setup.sq_sig_all != 0,
            token,
        })?;
        setup.cap = inner.capacity().into();
        Ok(QueuePair { builder, ..QueuePair::new(domain.c.context, pd, setup, service, inner) })
    })
}

pub fn state(value: u32) -> Result<State> {
    use State::*;
    let states = [Reset, Init, ReadyToReceive, ReadyToSend, SendQueueDrain, SendQueueError, Error];
    let found = states.into_iter().find(|state| *state as u32 == value);
    found.ok_or_else(|| {
        softib_provider::Error::invalid(format!("there is no queue pair state {value}"))
    })
}

/// Fields that `mask` leaves out may hold anything, and are not read.
fn attributes(c: &ibv_qp_attr, mask: AttributeMask) -> Result<Attributes> {
    let mut new = Attributes::default();
    for field in mask {
        match field {
            AttributeMask::STATE => new.state = state(c.qp_state)?,
            AttributeMask::CUR_STATE => new.assumed_state = state(c.cur_qp_state)?,
            AttributeMask::EN_SQD_ASYNC_NOTIFY => {
                new.notify_when_drained = c.en_sqd_async_notify != 0
            }
            AttributeMask::ACCESS_FLAGS => {
                new.access = Access::from_bits_truncate(c.qp_access_flags)
            }
            AttributeMask::PKEY_INDEX => new.pkey_index = c.pkey_index,
            AttributeMask::PORT => new.port = c.port_num,
            AttributeMask::QKEY => new.qkey = c.qkey,
            AttributeMask::AV => new.address = (&c.ah_attr).into(),
            AttributeMask::PATH_MTU => {
                let unknown =
                    || Error::invalid(format!("{} is not the code of an MTU", c.path_mtu));
                new.mtu = Mtu::from_code(c.path_mtu).ok_or_else(unknown)?;
            }
            AttributeMask::TIMEOUT => new.timeout = c.timeout,
            AttributeMask::RETRY_CNT => new.retry_count = c.retry_cnt,
            AttributeMask::RNR_RETRY => new.rnr_retry = c.rnr_retry,
            AttributeMask::RQ_PSN => new.receive_psn = Psn::new(c.rq_psn),
            AttributeMask::SQ_PSN => new.send_psn = Psn::new(c.sq_psn),
            AttributeMask::MIN_RNR_TIMER => new.min_rnr_timer = c.min_rnr_timer,
            AttributeMask::MAX_QP_RD_ATOMIC => new.initiator_depth = c.max_rd_atomic,
            AttributeMask::MAX_DEST_RD_ATOMIC => new.responder_depth = c.max_dest_rd_atomic,
            AttributeMask::DEST_QPN => new.destination = Qpn::new(c.dest_qp_num),
            AttributeMask::ALT_PATH if c.alt_port_num != c.alt_ah_attr.port_num => {
                return Err(Error::invalid("the alternate path names two ports"));
            }
            AttributeMask::ALT_PATH => {
                (new.alternate, new.alternate_pkey_index) =
                    ((&c.alt_ah_attr).into(), c.alt_pkey_index);
                new.alternate_timeout = c.alt_timeout;
            }
            AttributeMask::PATH_MIG_STATE => {
                let known = [Migration::Migrated, Migration::Rearm, Migration::Armed]
                    .get(c.path_mig_state as usize);
                new.migration = *known.ok_or_else(|| {
                    Error::invalid(format!("there is no migration state {}", c.path_mig_state))
                })?;
            }
            _ if !AttributeMask::all().contains(field) => {
                return Err(Error::unsupported(&format!("the attributes {:#x}", field.bits())));
            }
            _ => {}
        }
    }
    Ok(new)
}

pub fn c_attributes(found: &Attributes, cap: ibv_qp_cap) -> ibv_qp_attr {
    ibv_qp_attr {
        qp_state: found.state as u32,
        cur_qp_state: found.state as u32,
        path_mtu: found.mtu as u32,
        qkey: found.qkey,
        rq_psn: found.receive_psn.get(),
        sq_psn: found.send_psn.get(),
        dest_qp_num: found.destination.get(),
        qp_access_flags: found.access.bits(),
        cap,
        ah_attr: (&found.address).into(),
        pkey_index: found.pkey_index,
        path_mig_state: found.migration as u32,
        alt_ah_attr: (&found.alternate).into(),
        alt_pkey_index: found.alternate_pkey_index,
        alt_port_num: found.alternate.port,
        alt_timeout: found.alternate_timeout,
        sq_draining: found.draining.into(),
        max_rd_atomic: found.initiator_depth,
        max_dest_rd_atomic: found.responder_depth,
        min_rnr_timer: found.min_rnr_timer,
        port_num: found.port,
        timeout: found.timeout,
        retry_cnt: found.retry_count,
        rnr_retry: found.rnr_retry,
        ..ibv_qp_attr::default()
    }
}

entry! {
    control fn ibv_create_qp(pd: Object<Domain>, setup: Option<&mut ibv_qp_init_attr>) -> Object<QueuePair> {
        create(pd, given(setup)?, None)
    }

    control fn create_qp_ex(_context: Object<Context>, extended: Option<&mut ibv_qp_init_attr_ex>) -> Object<QueuePair> {
        const HAS_DOMAIN: u32 = 1;
        const HAS_XRC_DOMAIN: u32 = 1 << 1;
        const HAS_FLAGS: u32 = 1 << 2;
        const HAS_OPERATIONS: u32 = 1 << 6;
        let extended = given(extended)?;
        let has = |field| extended.comp_mask & field != 0;
        if has(!(HAS_DOMAIN | HAS_XRC_DOMAIN | HAS_FLAGS | HAS_OPERATIONS)) || (has(HAS_FLAGS) && extended.create_flags != 0) {
            return Err(Error::unsupported("these queue pair options"));
        }
        if extended.qp_type == XRC_RECEIVE && has(HAS_XRC_DOMAIN) {
            return xrc::open_target(extended.xrcd, None, extended.qp_context);
        }
        let service = service(extended.qp_type)?;
        let builder = has(HAS_OPERATIONS).then(|| WorkBuilder::new(service, extended.send_ops_flags)).transpose()?;
        let ibv_qp_init_attr_ex { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all, .. } = *extended;
        let mut setup = ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all };
        let created = create(if has(HAS_DOMAIN) { extended.pd } else { Object::NULL }, &mut setup, builder)?;
        extended.cap = setup.cap;
        Ok(created)
    }

    data fn ibv_qp_to_qp_ex(queue_pair: Object<QueuePair>) -> Object<QueuePair> {
        Ok(if queue_pair.get()?.builder.is_some() { queue_pair } else { Object::NULL })
    }

    control fn ibv_modify_qp(queue_pair: Object<QueuePair>, change: Option<&ibv_qp_attr>, mask: u32) -> Code {
        let (queue_pair, mask) = (queue_pair.get()?, AttributeMask::from_bits_retain(mask));
        let new = attributes(given(change)?, mask)?;
        queue_pair.inner.modify(&new, mask)?;
        if mask.contains(AttributeMask::STATE) {
            queue_pair.c.qp_base.state.store(new.state as u32, Relaxed);
        }
        Ok(Code(0))
    }

    control fn ibv_query_qp(queue_pair: Object<QueuePair>, into: Out<ibv_qp_attr>, mask: u32, setup: Out<ibv_qp_init_attr>) -> Code {
        let queue_pair = queue_pair.get()?;
        let (c, found, cap) = (&queue_pair.c.qp_base, queue_pair.inner.query()?, queue_pair.inner.capacity().into());
        given(into)?.write(c_attributes(&found, cap));
        if mask & AttributeMask::STATE.bits() != 0 {
            c.state.store(found.state as u32, Relaxed);
        }
        let ibv_qp { send_cq, recv_cq, srq, qp_type, .. } = *c;
        let (qp_context, sq_sig_all) = (c.qp_context.get(), queue_pair.signal_all.into());
        setup.map(|setup| setup.write(ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all }));
        Ok(Code(0))
    }

    control fn ibv_attach_mcast(queue_pair: Object<QueuePair>, group: Option<&[u8; 16]>, lid: u16) -> Code {
        queue_pair.get()?.inner.set_attached(Gid(*given(group)?), Lid(lid), true).map(|()| Code(0))
    }

    control fn ibv_detach_mcast(queue_pair: Object<QueuePair>, group: Option<&[u8; 16]>, lid: u16) -> Code {
        queue_pair.get()?.inner.set_attached(Gid(*given(group)?), Lid(lid), false).map(|()| Code(0))
    }

    control fn ibv_destroy_qp(queue_pair: Object<QueuePair>) -> Code {
        queue_pair.destroy(|found| found.inner.destroy().map(|reported| found.acknowledged.wait_for(reported)))
    }
}
