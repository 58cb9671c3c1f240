//! An id's QP and SRQ, and endpoints, which are ids that come with them.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use softib_provider::{Error, Result, lock};
use softib_transport::{AttributeMask, Attributes, State};

use super::abi::rdma_addrinfo;
use super::address_info::PASSIVE;
use super::devices::{default_domain, default_xrc_domain};
use super::ids::{self, Id};
use super::socket_addresses::RawAddress;
use crate::entry::{List, Object, Out, Value, given};
use crate::verbs::abi::{
    ibv_qp_attr, ibv_qp_init_attr, ibv_qp_init_attr_ex, ibv_srq_attr, ibv_srq_init_attr,
    ibv_srq_init_attr_ex,
};
use crate::verbs::completions::{
    Channel, Cq, ibv_create_comp_channel, ibv_create_cq, ibv_destroy_comp_channel, ibv_destroy_cq,
};
use crate::verbs::domains::Pd;
use crate::verbs::queue_pairs::{
    Qp, XRC_RECEIVE, c_attributes, create_qp_ex, ibv_create_qp, ibv_destroy_qp, state,
};
use crate::verbs::shared_receives::{create_srq_ex, ibv_destroy_srq};
use crate::verbs::xrc;

/// A CQ that the id has made for itself, and its channel.
type OwnQueue<'a> = (&'a Cell<Object<Cq>>, &'a Cell<Object<Channel>>);

impl Id {
    pub fn has_queue_pair(&self) -> bool {
        self.c.qp.get().optional().is_some()
    }

    /// Shows in `ibv_qp.state` a transition that the daemon has made.
    pub fn show_state(&self, state: State) {
        // The lock keeps another thread's `rdma_destroy_qp` from freeing the QP meanwhile.
        let _state = lock(&self.state);
        if let Some(queue_pair) = self.c.qp.get().optional() {
            queue_pair.c.qp_base.state.store(state as u32, Relaxed);
        }
    }

    fn manage(&self, queue_pair: Object<Qp>) -> Result<()> {
        self.inner.manage(&*queue_pair.get()?.inner)?;
        lock(&self.state).managed = queue_pair.token();
        self.c.qp.set(queue_pair);
        self.show_state(if self.is_datagram() { State::ReadyToSend } else { State::Init });
        Ok(())
    }

    /// A QP that the program created itself and stored in the id, as some programs do.
    fn foreign_queue_pair(&self) -> Option<Object<Qp>> {
        let queue_pair = self.c.qp.get();
        (self.has_queue_pair() && lock(&self.state).managed != queue_pair.token())
            .then_some(queue_pair)
    }

    pub fn adopt_queue_pair(&self) -> Result<()> {
        self.foreign_queue_pair()
            .filter(|_| !self.is_datagram())
            .map_or(Ok(()), |it| self.manage(it))
    }

    /// The daemon flushes only a QP that it manages.
    pub fn flush_foreign_queue_pair(&self) -> Result<()> {
        let Some(queue_pair) = self.foreign_queue_pair() else { return Ok(()) };
        let failed = Attributes { state: State::Error, ..Attributes::default() };
        queue_pair.get()?.inner.modify(&failed, AttributeMask::STATE)
    }

    /// After a step of connecting has failed. The call reports that failure, and none of this.
    pub fn fail_queue_pair(&self) {
        if let Some(queue_pair) = self.c.qp.get().optional() {
            let failed = Attributes { state: State::Error, ..Attributes::default() };
            _ = queue_pair.inner.modify(&failed, AttributeMask::STATE);
            self.show_state(State::Error);
        }
    }

    fn is_xrc_target(&self) -> bool {
        self.c.qp_type as u32 == XRC_RECEIVE
    }

    fn domain(&self, given: Object<Pd>) -> Result<Object<Pd>> {
        let context = self.c.verbs.get();
        context.get().map_err(|_| Error::invalid("the id is not bound to a device"))?;
        match [given, self.c.pd.get()].into_iter().find(|domain| domain.optional().is_some()) {
            Some(domain) if domain.get()?.c.context.token() == context.token() => Ok(domain),
            Some(_) => Err(Error::invalid("the protection domain is not of the id's context")),
            None => default_domain(context),
        }
    }

    fn own_queues(&self) -> [OwnQueue<'_>; 2] {
        [(&self.c.send_cq, &self.c.send_cq_channel), (&self.c.recv_cq, &self.c.recv_cq_channel)]
    }

    fn destroy_own_queues(&self) {
        // The CQ is then the SRQ's, and goes with that.
        if self.is_xrc_target() && self.c.srq.get().optional().is_some() {
            return;
        }
        for (queue, channel) in self.own_queues() {
            queue.take().unless_null(ibv_destroy_cq);
            channel.take().unless_null(ibv_destroy_comp_channel);
        }
    }
}

/// Returns the id's own CQ, which is made now unless `depth` is 0.
fn own_queue(id: Object<Id>, (queue, channel): OwnQueue<'_>, depth: u32) -> Result<Object<Cq>> {
    if queue.get().optional().is_none() && depth > 0 {
        let context = id.get()?.c.verbs.get();
        channel.set(ibv_create_comp_channel(context).made()?);
        // The inline functions of `<rdma/rdma_verbs.h>` expect the id as the CQ's context.
        queue.set(ibv_create_cq(context, depth, id.token() as _, channel.get(), 0).made()?);
    }
    Ok(queue.get())
}

/// Creates the id's QP by calling `make` with the PD and the attributes. The id supplies the queues
/// that `setup` lacks, and they are written back. So a `setup` that is used again for another id
/// shares this one's CQs, as with librdmacm.
fn create_with(
    object: Object<Id>,
    domain: Object<Pd>,
    setup: &mut ibv_qp_init_attr,
    make: impl FnOnce(Object<Pd>, &mut ibv_qp_init_attr) -> Result<Object<Qp>>,
) -> Result<()> {
    let id = object.get()?;
    if id.has_queue_pair() {
        return Err(Error::invalid("the id has a queue pair already"));
    }
    let domain = id.domain(domain)?;
    let differs = |(given, (own, _)): (Object<Cq>, OwnQueue<'_>)| {
        given.optional().and(own.get().optional()).is_some() && given.token() != own.get().token()
    };
    if [setup.send_cq, setup.recv_cq].into_iter().zip(id.own_queues()).any(differs) {
        return Err(Error::invalid("the id has another completion queue already"));
    }
    let mut completed = *setup;
    let build = || {
        let wanted = [
            (&mut completed.send_cq, setup.cap.max_send_wr),
            (&mut completed.recv_cq, setup.cap.max_recv_wr),
        ];
        for ((slot, depth), own) in wanted.into_iter().zip(id.own_queues()) {
            if slot.optional().is_none() {
                *slot = own_queue(object, own, depth)?;
            }
        }
        if completed.srq.optional().is_none() {
            completed.srq = id.c.srq.get();
        }
        let queue_pair = make(domain, &mut completed)?;
        id.manage(queue_pair).inspect_err(|_| _ = ibv_destroy_qp(queue_pair))
    };
    build().inspect_err(|_| id.destroy_own_queues())?;
    id.c.pd.set(domain);
    *setup = completed;
    Ok(())
}

pub fn create(id: Object<Id>, domain: Object<Pd>, setup: &mut ibv_qp_init_attr) -> Result<()> {
    create_with(id, domain, setup, |domain, setup| match id.get()? {
        id if id.is_xrc_target() && setup.qp_type == XRC_RECEIVE => {
            xrc::open_target(default_xrc_domain(id.c.verbs.get())?, None, setup.qp_context)
        }
        _ => ibv_create_qp(domain, Some(setup)).made(),
    })
}

/// Bits of the `comp_mask` of `ibv_srq_init_attr_ex`.
mod srq_has {
    pub const TYPE: u32 = 1;
    pub const PD: u32 = 2;
    pub const XRCD: u32 = 4;
    pub const CQ: u32 = 8;
}

const XRC_SRQ: u32 = 1;

/// The id supplies what `setup` lacks, and that is written back.
fn create_srq(object: Object<Id>, setup: &mut ibv_srq_init_attr_ex) -> Result<Value> {
    let id = object.get()?;
    let context = id.c.verbs.get();
    let has = |field| setup.comp_mask & field != 0;
    if !has(srq_has::TYPE) {
        return Err(Error::invalid("the queue's type must be given; set IBV_SRQ_INIT_ATTR_TYPE"));
    }
    let lacks_xrcd = !has(srq_has::XRCD) || setup.xrcd.optional().is_none();
    let lacks_cq = !has(srq_has::CQ) || setup.cq.optional().is_none();
    setup.pd = id.domain(if has(srq_has::PD) { setup.pd } else { Object::NULL })?;
    setup.comp_mask |= srq_has::PD;
    let mut build = || {
        if setup.srq_type == XRC_SRQ {
            setup.comp_mask |= srq_has::XRCD | srq_has::CQ;
            if lacks_xrcd {
                setup.xrcd = default_xrc_domain(context)?;
            }
            if lacks_cq {
                let [_, receiving] = id.own_queues();
                setup.cq = own_queue(object, receiving, setup.attr.max_wr)?;
            }
        }
        create_srq_ex(context, Some(setup)).made()
    };
    id.c.srq.set(build().inspect_err(|_| id.destroy_own_queues())?);
    Ok(Value(0))
}

fn ready_endpoint(
    object: Object<Id>,
    info: &rdma_addrinfo,
    domain: Object<Pd>,
    mut setup: Option<&mut ibv_qp_init_attr>,
) -> Result<()> {
    const TIMEOUT_MS: c_int = 2000;
    let id = object.get()?;
    let source = RawAddress(info.ai_src_addr.cast());
    if let Some(setup) = &mut setup {
        setup.qp_type = info.ai_qp_type as u32;
    }
    if info.ai_flags & PASSIVE != 0 {
        lock(&id.state).template = setup.copied();
        id.bind(source)?;
        if domain.optional().is_some() {
            id.c.pd.set(domain);
        }
        return Ok(());
    }
    id.resolve_address(source, RawAddress(info.ai_dst_addr.cast()), TIMEOUT_MS)?;
    match List::at(info.ai_route.cast_const()).first(info.ai_route_len)? {
        [] => id.resolve_route(TIMEOUT_MS)?,
        paths => id.set_paths(paths).and_then(|()| id.finish())?,
    };
    setup.map_or(Ok(()), |setup| create(object, domain, setup))
}

entry! {
    control fn rdma_create_qp(id: Object<Id>, domain: Object<Pd>, setup: Option<&mut ibv_qp_init_attr>) -> Value {
        create(id, domain, given(setup)?).map(|()| Value(0))
    }

    control fn rdma_create_qp_ex(id: Object<Id>, setup: Option<&mut ibv_qp_init_attr_ex>) -> Value {
        const HAS_DOMAIN: u32 = 1;
        const HAS_XRC_DOMAIN: u32 = 2;
        let setup = given(setup)?;
        let context = id.get()?.c.verbs.get();
        let ibv_qp_init_attr_ex { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all, .. } = *setup;
        let mut plain = ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all };
        let domain = if setup.comp_mask & HAS_DOMAIN != 0 { setup.pd } else { Object::NULL };
        create_with(id, domain, &mut plain, |domain, completed| {
            (setup.pd, setup.comp_mask) = (domain, setup.comp_mask | HAS_DOMAIN);
            (setup.send_cq, setup.recv_cq, setup.srq) = (completed.send_cq, completed.recv_cq, completed.srq);
            if id.get()?.is_xrc_target() && (setup.comp_mask & HAS_XRC_DOMAIN == 0 || setup.xrcd.optional().is_none()) {
                (setup.xrcd, setup.comp_mask) = (default_xrc_domain(context)?, setup.comp_mask | HAS_XRC_DOMAIN);
            }
            create_qp_ex(context, Some(setup)).made()
        })?;
        Ok(Value(0))
    }

    control fn rdma_destroy_qp(id: Object<Id>) -> () {
        let id = id.get()?;
        id.detach_all();
        let mut state = lock(&id.state);
        let queue_pair = id.c.qp.take();
        state.managed = 0;
        drop(state);
        queue_pair.unless_null(ibv_destroy_qp);
        id.destroy_own_queues();
        Ok(())
    }

    control fn rdma_init_qp_attr(id: Object<Id>, into: Option<&mut ibv_qp_attr>, mask: Out<u32>) -> Value {
        let into = given(into)?;
        let (attributes, needed) = id.get()?.inner.transition(state(into.qp_state)?)?;
        *into = c_attributes(&attributes, Default::default());
        given(mask)?.write(needed.bits());
        Ok(Value(0))
    }

    control fn rdma_create_srq(id: Object<Id>, domain: Object<Pd>, setup: Option<&mut ibv_srq_init_attr>) -> Value {
        let setup = given(setup)?;
        let mut extended = ibv_srq_init_attr_ex {
            srq_context: setup.srq_context,
            attr: ibv_srq_attr { ..setup.attr },
            comp_mask: srq_has::TYPE | srq_has::PD,
            srq_type: if id.get()?.is_xrc_target() { XRC_SRQ } else { 0 },
            pd: domain,
            xrcd: Object::NULL,
            cq: Object::NULL,
            _tag_matching: Default::default(),
        };
        create_srq(id, &mut extended).inspect(|_| setup.attr = extended.attr)
    }

    control fn rdma_create_srq_ex(id: Object<Id>, setup: Option<&mut ibv_srq_init_attr_ex>) -> Value {
        create_srq(id, given(setup)?)
    }

    control fn rdma_destroy_srq(id: Object<Id>) -> () {
        let id = id.get()?;
        id.c.srq.take().unless_null(ibv_destroy_srq);
        if !id.has_queue_pair() || id.is_xrc_target() {
            id.destroy_own_queues();
        }
        Ok(())
    }

    control fn rdma_create_ep(
        into: Out<Object<Id>>,
        info: Option<&rdma_addrinfo>,
        domain: Object<Pd>,
        setup: Option<&mut ibv_qp_init_attr>,
    ) -> Value {
        let into = given(into)?;
        let info = given(info)?;
        let id = ids::create(Object::NULL, std::ptr::null_mut(), ids::port_space(info.ai_port_space)?, info.ai_qp_type)?;
        ready_endpoint(id, info, domain, setup).inspect_err(|_| rdma_destroy_ep(id))?;
        into.write(id);
        Ok(Value(0))
    }

    control fn rdma_destroy_ep(id: Object<Id>) -> () {
        rdma_destroy_qp(id);
        rdma_destroy_srq(id);
        ids::destroy(id).map(drop)
    }
}
