//! Queue pairs and shared receive queues.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use softib_transport::{AttributeMask, Attributes, Segment, SendOpcode, SendWork, State};
use softib_wire::{Gid, Lid, Operation, Qpn, Service};

use super::abi::*;
use super::completion_queue::SystemCompletionQueue;
use super::context::{foreign, own};
use super::domain::SystemDomain;
use super::library::{Object, Verbs, check};
use crate::abi::verbs::{self, RawGid, ibv_qp_attr, ibv_srq_attr};
use crate::{
    Capacity, Error, Posting, QueuePair, QueuePairSetup, QueueSize, RegionFlags, Reported, Result,
    SharedReceiveQueue, WindowKind, lock,
};

fn receive_request(id: u64, segments: &[Segment]) -> ibv_recv_wr {
    ibv_recv_wr {
        wr_id: id,
        next: null_mut(),
        sg_list: segments.as_ptr(),
        num_sge: segments.len() as _,
    }
}

/// For a call that posts one request. It has been queued unless it is named as the bad one, even if
/// ringing the doorbell then failed, and the adapter may yet use its buffers.
#[inline]
fn check_posted<T>(action: &str, post: impl FnOnce(&mut *mut T) -> c_int) -> Result<()> {
    let mut bad = null_mut();
    let code = post(&mut bad);
    if bad.is_null() { Ok(()) } else { check(action, code) }
}

/// The state that the library last set or saw. Few of them check it when a request is posted.
///
/// # Safety
///
/// The queue pair must be alive.
#[inline]
unsafe fn known_state(queue_pair: *mut ibv_qp) -> u32 {
    // SAFETY: passed on to the caller. The member is aligned, and the library stores it whole.
    unsafe { AtomicU32::from_ptr(&raw mut (*queue_pair).state) }.load(Relaxed)
}

pub(super) struct SystemSharedReceiveQueue {
    domain: Arc<SystemDomain>,
    object: Object<ibv_srq>,
}

impl SystemSharedReceiveQueue {
    pub fn create(domain: Arc<SystemDomain>, size: QueueSize, token: u64) -> Result<Self> {
        let mut setup = ibv_srq_init_attr {
            srq_context: token,
            attr: ibv_srq_attr { max_wr: size.depth, max_sge: size.segments, srq_limit: 0 },
        };
        let create = domain.context.device.verbs.ibv_create_srq;
        let object = domain.object.with(|domain| {
            // SAFETY: the usual rules.
            Object::new("shared receive queue", unsafe { create(domain, &mut setup) })
        })?;
        Ok(Self { domain, object })
    }

    fn attributes(&self) -> ibv_srq_attr {
        let mut found = ibv_srq_attr { max_wr: 0, max_sge: 0, srq_limit: 0 };
        _ = self.object.with(|queue| {
            // SAFETY: the usual rules.
            Ok(unsafe { (self.domain.context.device.verbs.ibv_query_srq)(queue, &mut found) })
        });
        found
    }

    fn modify(&self, mask: u32, max_wr: u32, srq_limit: u32) -> Result<()> {
        let (modify, mut new) = (
            self.domain.context.device.verbs.ibv_modify_srq,
            ibv_srq_attr { max_wr, max_sge: 0, srq_limit },
        );
        self.object.with(|queue| {
            // SAFETY: the usual rules.
            check("change a shared receive queue", unsafe { modify(queue, &mut new, mask) })
        })
    }
}

impl SharedReceiveQueue for SystemSharedReceiveQueue {
    fn handle(&self) -> u32 {
        // SAFETY: the usual rules.
        self.object.with(|queue| Ok(unsafe { (*queue).handle })).unwrap_or(0)
    }

    fn size(&self) -> QueueSize {
        let found = self.attributes();
        QueueSize { depth: found.max_wr, segments: found.max_sge }
    }

    fn post(&self, id: u64, segments: &[Segment]) -> Result<()> {
        let post = self.domain.context.device.operations().post_srq_recv;
        self.object.with(|queue| {
            // SAFETY: the usual rules.
            check_posted("post a receive", |bad| unsafe {
                post(queue, &mut receive_request(id, segments), bad)
            })
        })
    }

    fn limit(&self) -> u32 {
        self.attributes().srq_limit
    }

    fn set_limit(&self, limit: u32) -> Result<()> {
        self.modify(2, 0, limit)
    }

    fn resize(&self, depth: u32) -> Result<()> {
        self.modify(1, depth, 0)
    }

    fn destroy(&self) -> Result<Reported> {
        // SAFETY: the usual rules.
        self.object
            .destroy(|queue| unsafe { (self.domain.context.device.verbs.ibv_destroy_srq)(queue) })
            .map(|()| Reported::default())
    }
}

pub(super) struct SystemQueuePair {
    domain: Arc<SystemDomain>,
    object: Object<ibv_qp>,
    completion_queues: [Arc<SystemCompletionQueue>; 2],
    number: Qpn,
    service: Service,
    capacity: Capacity,
    pub shares_receives: bool,
    pub itself: Weak<Self>,
}

/// Two 32-bit members that follow one another, as one word of the union `wr`.
fn pair(first: u32, second: u32) -> u64 {
    zerocopy::transmute!([first, second])
}

impl SystemQueuePair {
    pub fn create(domain: Arc<SystemDomain>, setup: QueuePairSetup) -> Result<Arc<Self>> {
        let completion_queues: [Arc<SystemCompletionQueue>; 2] =
            [own(setup.send_completions)?, own(setup.receive_completions)?];
        let shared: Option<Arc<SystemSharedReceiveQueue>> =
            setup.shared_receives.map(|queue| own(queue)).transpose()?;
        let mut contexts = completion_queues
            .iter()
            .map(|queue| &queue.context)
            .chain(shared.iter().map(|queue| &queue.domain.context));
        if !contexts.all(|context| Arc::ptr_eq(context, &domain.context)) {
            return Err(foreign());
        }
        let qp_type = match setup.service {
            Service::Rc => 2,
            Service::Uc => 3,
            Service::Ud => 4,
            Service::Xrc => return Err(Error::unsupported("XRC")),
        };
        // The caller keeps the queues from being destroyed during the call.
        let mut init = ibv_qp_init_attr {
            qp_context: setup.token,
            send_cq: completion_queues[0].object.with(Ok)?,
            recv_cq: completion_queues[1].object.with(Ok)?,
            srq: shared.as_ref().map_or(Ok(null_mut()), |queue| queue.object.with(Ok))?,
            cap: setup.capacity.into(),
            qp_type,
            sq_sig_all: setup.signal_all.into(),
        };
        let create = domain.context.device.verbs.ibv_create_qp;
        // SAFETY: the usual rules.
        let (object, number) = domain.object.with(|domain| unsafe {
            let queue_pair = create(domain, &mut init);
            Ok((Object::new("queue pair", queue_pair)?, Qpn::new((*queue_pair).qp_num)))
        })?;
        let capacity = Capacity {
            send: QueueSize { depth: init.cap.max_send_wr, segments: init.cap.max_send_sge },
            receive: QueueSize { depth: init.cap.max_recv_wr, segments: init.cap.max_recv_sge },
            inline: init.cap.max_inline_data,
        };
        let (service, shares_receives) = (setup.service, shared.is_some());
        Ok(Arc::new_cyclic(|itself| Self {
            domain,
            object,
            completion_queues,
            number,
            service,
            capacity,
            shares_receives,
            itself: itself.clone(),
        }))
    }

    fn verbs(&self) -> &Verbs {
        self.domain.context.device.verbs
    }

    /// The attributes go as they are, since some have no place in [`Attributes`].
    pub fn modify_in_c(&self, attributes: &mut ibv_qp_attr, mask: u32) -> Result<()> {
        let action = format!("set {} of a queue pair", AttributeMask::from_bits_retain(mask));
        self.object.with(|queue_pair| {
            // SAFETY: the usual rules.
            check(&action, unsafe { (self.verbs().ibv_modify_qp)(queue_pair, attributes, mask) })
        })
    }

    fn purge(&self) {
        self.completion_queues.iter().for_each(|queue| queue.purge(self.number));
    }

    #[inline]
    fn post(&self, request: &mut ibv_send_wr) -> Result<()> {
        let post = self.domain.context.device.operations().post_send;
        self.object.with(|queue_pair| {
            // SAFETY: the usual rules. The caller of `post_sends` vouches for inline data.
            check_posted("post a request", |bad| unsafe { post(queue_pair, request, bad) })
        })
    }

    #[cold]
    fn bind(&self, work: &SendWork, mut request: ibv_send_wr) -> Result<()> {
        let binding = work.binding();
        // Ours keeps a part of the binding there, and libraries refuse a bind that has any.
        request.imm_data = 0;
        let (window, region) = (
            lock(&self.domain.windows).get(&binding.window).cloned(),
            lock(&self.domain.regions).get(&binding.region).cloned(),
        );
        let zero_based = if binding.is_zero_based { RegionFlags::ZERO_BASED.bits() } else { 0 };
        let mut bind = |window: *mut ibv_mw, mr| {
            let bind_info = ibv_mw_bind_info {
                mr,
                addr: binding.address,
                length: binding.length,
                mw_access_flags: binding.access.bits() | zero_based,
            };
            // SAFETY: the usual rules.
            if unsafe { (*window).kind } == WindowKind::OfQueuePair as u32 {
                (request.mw, request.rkey, request.bind_info) = (window, binding.key, bind_info);
                return self.post(&mut request);
            }
            // The library picks the key: the next one, as the caller has.
            let bind = self
                .domain
                .context
                .device
                .operations()
                .bind_mw
                .ok_or_else(|| Error::unsupported("memory windows"))?;
            let mut request =
                ibv_mw_bind { wr_id: request.wr_id, send_flags: request.send_flags, bind_info };
            self.object.with(|queue_pair| {
                // SAFETY: the usual rules.
                check("bind a window", unsafe { bind(queue_pair, window, &mut request) })
            })
        };
        window.ok_or_else(foreign)?.with(|window| match region {
            Some(region) => region.with(|region| bind(window, region)),
            None if binding.length == 0 => bind(window, null_mut()),
            None => Err(foreign()),
        })
    }
}

impl QueuePair for SystemQueuePair {
    fn handle(&self) -> u32 {
        // SAFETY: the usual rules.
        self.object.with(|queue_pair| Ok(unsafe { (*queue_pair).handle })).unwrap_or(0)
    }

    fn number(&self) -> Qpn {
        self.number
    }

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn modify(&self, attributes: &Attributes, mask: AttributeMask) -> Result<()> {
        let mut new = verbs::c_attributes(attributes, self.capacity.into());
        (new.cur_qp_state, new.en_sqd_async_notify) =
            (attributes.assumed_state as u32, attributes.notify_when_drained.into());
        self.modify_in_c(&mut new, mask.bits())?;
        if mask.contains(AttributeMask::STATE) && attributes.state == State::Reset {
            self.purge();
        }
        Ok(())
    }

    fn query(&self) -> Result<Attributes> {
        let (mut found, mut mask) = (ibv_qp_attr::default(), AttributeMask::all());
        self.object.with(|queue_pair| {
            // SAFETY: the usual rules. Zeros are a valid setup.
            check("query a queue pair", unsafe {
                (self.verbs().ibv_query_qp)(
                    queue_pair,
                    &mut found,
                    mask.bits(),
                    &mut std::mem::zeroed(),
                )
            })
        })?;
        found.alt_ah_attr.port_num = found.alt_port_num;
        mask.set(AttributeMask::PATH_MTU, found.path_mtu != 0);
        Ok(Attributes {
            draining: found.sq_draining != 0,
            ..verbs::attributes(&found, mask - AttributeMask::CUR_STATE)?
        })
    }

    fn set_attached(&self, group: Gid, lid: Lid, attached: bool) -> Result<()> {
        let call =
            if attached { self.verbs().ibv_attach_mcast } else { self.verbs().ibv_detach_mcast };
        self.object.with(|queue_pair| {
            // SAFETY: the usual rules.
            check("attach to a group, or detach", unsafe {
                call(queue_pair, &RawGid(group.0), lid.0)
            })
        })
    }

    unsafe fn post_sends(&self, requests: &[Posting<'_>]) -> Result<()> {
        let &[Posting { work, segments }] = requests else {
            return Err(Error::unsupported("posting several requests as one"));
        };
        // SAFETY: the usual rules.
        let state = self.object.with(|queue_pair| Ok(unsafe { known_state(queue_pair) }))?;
        if state < State::ReadyToSend as u32 {
            return Err(Error::invalid("the queue pair is not ready to send"));
        }
        if !work.opcode.is_offered_by(self.service) {
            return Err(Error::invalid(format!("the queue pair's type has no {:?}", work.opcode)));
        }
        let (address, key) = (work.remote_address, pair(work.remote_key, 0));
        let wr = match work.opcode.operation() {
            Operation::Send if self.service == Service::Ud => [
                self.domain.address_handle(&work.address)? as u64,
                pair(work.destination.get(), work.qkey),
                0,
                0,
            ],
            Operation::CompareSwap => [address, work.compare, work.swap_or_add, key],
            Operation::FetchAdd => [address, work.swap_or_add, 0, key],
            // Adapters that lack it take its opcode for some other.
            Operation::AtomicWrite => return Err(Error::unsupported("atomic writes")),
            _ => [address, key, 0, 0],
        };
        let mut request = ibv_send_wr {
            wr_id: work.id,
            next: null_mut(),
            sg_list: segments.as_ptr(),
            num_sge: segments.len() as _,
            opcode: work.opcode as u32,
            send_flags: work.flags.bits().into(),
            imm_data: if work.opcode.has_immediate() {
                work.immediate.to_be()
            } else {
                work.immediate
            },
            wr,
            remote_srqn: 0,
            mw: null_mut(),
            rkey: 0,
            bind_info: ibv_mw_bind_info { mr: null_mut(), addr: 0, length: 0, mw_access_flags: 0 },
        };
        if work.opcode == SendOpcode::BindWindow {
            self.bind(work, request)
        } else {
            self.post(&mut request)
        }
    }

    fn post_receive(&self, id: u64, segments: &[Segment]) -> Result<()> {
        if self.shares_receives {
            return Err(Error::invalid("the queue pair takes its receives from a shared queue"));
        }
        let post = self.domain.context.device.operations().post_recv;
        self.object.with(|queue_pair| {
            // SAFETY: the usual rules.
            if unsafe { known_state(queue_pair) } == State::Reset as u32 {
                return Err(Error::invalid("the queue pair is in the Reset state"));
            }
            // SAFETY: the usual rules.
            check_posted("post a receive", |bad| unsafe {
                post(queue_pair, &mut receive_request(id, segments), bad)
            })
        })
    }

    fn destroy(&self) -> Result<Reported> {
        // SAFETY: the usual rules.
        self.object.destroy(|queue_pair| unsafe { (self.verbs().ibv_destroy_qp)(queue_pair) })?;
        self.purge();
        Ok(Reported::default())
    }
}
