//! Opening and closing holds on XRC target QPs.

use std::task::{Poll, ready};

use softib_device::protocol::{
    ContextHandle, CqHandle, CreateQp, OpenXrcTarget, PdHandle, ProcessHandle, QpHandle, QueueSize,
    SrqHandle, XrcTargetOpened,
};
use softib_device::{Error, Result};
use softib_transport::Role;
use softib_wire::{Qpn, Service};

use super::{process, qp};
use crate::hca::engine::{Core, Engine};
use crate::hca::notices::Notice;
use crate::hca::objects::Objects;
use crate::hca::objects::registry::{Home, XrcHold};
use crate::net::subnet::NodeId;

/// A target has no queues of its own, and belongs to no context.
fn create_target(core: &mut Core<'_>, adapter: NodeId) -> Result<QpHandle> {
    let request = CreateQp {
        pd: PdHandle::NONE,
        send_cq: CqHandle::NONE,
        recv_cq: CqHandle::NONE,
        srq: SrqHandle::NONE,
        send: QueueSize::default(),
        receive: QueueSize::default(),
        inline: 0,
        service: Service::Xrc,
        blocks_own_multicast: false,
        padding: Default::default(),
    };
    let (process, _) = process::adapters_own(core.objects)?;
    let home = Home { adapter, context: ContextHandle::NONE, process };
    Ok(qp::build(core, home, request, Role::Responder)?.handle)
}

pub fn open_target(
    core: &mut Core<'_>,
    caller: ProcessHandle,
    OpenXrcTarget { xrcd, number }: OpenXrcTarget,
) -> Result<XrcTargetOpened> {
    let home = core.objects.registry.home_under(caller, xrcd)?;
    core.objects.registry.check_sibling(home, xrcd)?;
    let hold: XrcHold = core.objects.registry.insert(home, &[xrcd.into()])?;
    let target = match number == Qpn::default() {
        true => create_target(core, home.adapter),
        false => (core.objects.qps.numbered(home.adapter, number))
            .filter(|&target| core.objects.xrc.is_in(target, xrcd))
            .ok_or(Error::invalid("the domain has no such queue pair")),
    };
    let target = target
        .and_then(|target| core.objects.xrc.add_hold(hold, target, xrcd).map(|()| target))
        .inspect_err(|_| core.objects.registry.remove(hold))?;
    let number = core.objects.qps.require(target)?.transport.number();
    Ok(XrcTargetOpened { handle: QpHandle(hold.0), number })
}

/// The target goes with its last hold.
pub(super) fn close_target(engine: &mut Engine<'_>, hold: XrcHold) -> Poll<()> {
    let Objects { xrc, qps, .. } = &mut *engine.core.objects;
    if let Some(target) = xrc.target_of(hold).filter(|&it| xrc.holds_of(it) == Some(&[hold])) {
        // A receive that it has begun to fill is another process's, which must hear of its end.
        qps.update(target, |qp| qp.transport.fail());
        engine.core.flush_receives(target);
        ready!(qp::destroy(engine, target));
    }
    engine.core.state.notices.push(Notice::QpDestroyed(QpHandle(hold.0)));
    engine.core.objects.xrc.remove_hold(hold);
    Poll::Ready(())
}
