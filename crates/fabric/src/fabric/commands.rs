//! Decodes a process's commands, gives each to the part that it is for, and encodes the replies.

use std::task::Poll;
use std::time::Instant;

use softib_device::protocol::*;
use softib_device::shared::EventKind;
use softib_device::{Errno, Error, Result};

use super::Fabric;
use crate::cm;
use crate::hca::objects::Objects;
use crate::hca::objects::process::duplicate;
use crate::hca::verbs;
use crate::net::subnet::{Port, PortId, Subnet};

const DEVICES_IN_A_REPLY: usize = 512;

/// The commands that raise no event when they are done. Reading events must not be what makes more
/// of them, and the others are the library's own housekeeping.
const UNREPORTED: [u32; 8] = [
    Reveal::CODE,
    QueryUse::CODE,
    ClaimAddresses::CODE,
    SetLockLimit::CODE,
    RefillEvents::CODE,
    OfferFile::CODE,
    OpenExport::CODE,
    TakeEndedExports::CODE,
];

/// The commands that may withdraw a key.
const WITHDRAWING: [u32; 5] =
    [Destroy::CODE, Revoke::CODE, Unmap::CODE, Register::CODE, CloseContext::CODE];

fn decode<C: Command>(request: &Message) -> Result<C> {
    if request.trailer.is_empty() || [Register::CODE, PublishController::CODE].contains(&C::CODE) {
        return request.core(C::NAME);
    }
    Err(Error::invalid(format!("{} takes no trailer", C::NAME)))
}

fn is_first_registration(request: &Message) -> bool {
    request.code == Register::CODE
        && decode::<Register>(request).is_ok_and(|asked| asked.replace == MrHandle::NONE)
}

fn done() -> Message {
    Message::reply(&())
}

fn with_wqe_indexes(wqe_indexes: Vec<u32>) -> Message {
    done().with_trailer(&wqe_indexes)
}

fn queried_port(subnet: &Subnet, query: QueryPort) -> Result<&Port> {
    subnet.require_port(PortId { node: subnet.find_adapter(query.device)?, number: query.port })
}

impl Fabric {
    /// Carries out a command of the attached process `caller`. One that is pending has to wait
    /// for a poster or a neighbour, and is to be tried again from the start. `since` is its first try.
    pub fn execute(
        &mut self,
        caller: ProcessHandle,
        request: &Message,
        since: Instant,
    ) -> Result<Poll<Message>> {
        self.pass_on_notices();
        if WITHDRAWING.contains(&request.code) && !is_first_registration(request) {
            self.engine().core.land_all(caller);
        }
        let outcome = self.dispatch(caller, request, since);
        self.pass_on_notices();
        if !matches!(outcome, Ok(Poll::Pending)) && !UNREPORTED.contains(&request.code) {
            let errno = outcome.as_ref().err().map_or(0, |error| error.errno.raw_os_error() as u8);
            let Objects { events, registry, processes, .. } = &mut self.hca.objects;
            events.raise_command_done(registry, processes, caller, request, errno);
        }
        outcome
    }

    /// The name of the verb that a command carries out, for the log.
    pub fn verb_of(&self, request: &Message) -> String {
        let doomed = decode::<Destroy>(request).ok().filter(|_| request.code == Destroy::CODE);
        match doomed.and_then(|Destroy { object }| self.hca.objects.registry.get(object)) {
            Some(record) => record.kind.destructor().into(),
            None => verb_name(request.code).unwrap_or_else(|| format!("command {}", request.code)),
        }
    }

    fn dispatch(
        &mut self,
        caller: ProcessHandle,
        request: &Message,
        since: Instant,
    ) -> Result<Poll<Message>> {
        let objects = &mut self.hca.objects;
        let subnet = &mut self.net.subnet;
        let agents = &mut self.mad.agents;
        let (owner, sight) = (objects.processes.get(caller).filter(|process| process.alive))
            .zip(self.sights.get(caller))
            .ok_or_else(|| Error::new(Errno::NOTCONN, "the process is not attached"))?;
        let reply = match request.code {
            // Devices and ports.
            ListDevices::CODE => {
                let present = sight.adapters(subnet).iter().filter(|&&it| !subnet.is_removed(it));
                let rest = present.skip(decode::<ListDevices>(request)?.first as usize);
                let listed = rest
                    .take(DEVICES_IN_A_REPLY)
                    .map(|&it| subnet.device_info(it, sight.named().is_some(), sight.namespace));
                done().with_trailer(&listed.collect::<Vec<_>>())
            }
            QueryPort::CODE => Message::reply(&queried_port(subnet, decode(request)?)?.summary()),
            QueryGids::CODE => done().with_trailer(
                &queried_port(subnet, decode::<QueryGids>(request)?.port)?.gids_in(sight.namespace),
            ),
            QueryPkeys::CODE => done()
                .with_trailer(queried_port(subnet, decode::<QueryPkeys>(request)?.port)?.pkeys()),
            ResolveNeighbour::CODE => {
                let ResolveNeighbour { device, address, .. } = decode(request)?;
                let port = subnet.find_adapter(device)?.port(address.port);
                subnet.require_port(port)?;
                return Ok(
                    verbs::address::resolve(&self.net, port, address, Some(since))?.map(|_| done())
                );
            }
            ClaimAddresses::CODE => {
                let port = sight.first_port(subnet)?;
                subnet.directory.claim(port, &request.trailer(ClaimAddresses::NAME)?);
                done()
            }
            DescribeDevice::CODE => Message::reply(&self.describe_device(decode(request)?)?),
            QueryCounters::CODE => {
                let QueryCounters { port } = decode(request)?;
                self.direct().collect_all();
                Message::reply(&queried_port(&self.net.subnet, port)?.all_counters())
            }
            ListResources::CODE => self.list_resources(caller, decode(request)?)?,
            WatchChanges::CODE => self.watchers.add()?,
            ModifyPort::CODE => self.modify_port(decode(request)?).map(|()| done())?,
            OpenContext::CODE => {
                let asked: OpenContext = decode(request)?;
                verbs::context::open(objects, caller, subnet.find_adapter(asked.device)?, asked)?
            }
            CloseContext::CODE => {
                let CloseContext { context } = decode(request)?;
                objects.registry.home_in(caller, context)?;
                return Ok(
                    verbs::context::close(&mut self.engine(), caller, context).map(|()| done())
                );
            }
            Destroy::CODE => {
                let Destroy { object } = decode(request)?;
                return Ok(verbs::destroy::destroy(&mut self.engine(), caller, object)?
                    .map(with_wqe_indexes));
            }

            // Faults and explanations.
            CountCall::CODE => self.count_call(caller, decode(request)?).map(|()| done())?,
            VendorCall::CODE => {
                verbs::injection::vendor_call(&mut self.engine().core, caller, request)
                    .map(|()| done())?
            }
            NoteUnmapped::CODE => {
                self.note_unmapped(caller, decode(request)?);
                done()
            }
            Reveal::CODE => {
                for revealed in request.trailer::<Revealed>(Reveal::NAME)? {
                    if self.hca.objects.registry.home_of(caller, revealed.qp).is_ok() {
                        self.engine().core.reveal(revealed);
                    }
                }
                done()
            }
            QueryUse::CODE => Message::reply(&verbs::qp::may_use_buffers(
                self.direct().checker(),
                decode(request)?,
            )),
            Farewell::CODE => {
                self.stop_explaining(caller);
                done()
            }

            // Management datagrams.
            OpenMadPort::CODE => self.mad_ports.open(subnet, decode(request)?)?,
            RegisterAgent::CODE => {
                Message::reply(&self.mad_ports.register_agent(subnet, agents, decode(request)?)?)
            }
            UnregisterAgent::CODE => self
                .mad_ports
                .unregister_agent(subnet, agents, decode(request)?)
                .map(|()| done())?,
            CancelMad::CODE => {
                self.mad_ports.cancel(subnet, agents, decode(request)?).map(|()| done())?
            }
            PublishController::CODE => {
                Message::reply(&self.publish_controller(caller, decode(request)?, request)?)
            }

            // Event queues.
            CreateEventQueue::CODE => {
                let asked: CreateEventQueue = decode(request)?;
                let home = objects.registry.home_in(caller, asked.context)?;
                objects.events.create(&mut objects.registry, home, owner, asked)?
            }
            MapEvents::CODE => {
                let asked: MapEvents = decode(request)?;
                objects.events.map(&objects.registry, caller, asked)?;
                if asked.mask.selects(EventKind::Completion) {
                    // Posters have no way into event queues.
                    self.direct().withdraw_all();
                }
                done()
            }
            RefillEvents::CODE => {
                objects.events.refill(caller, decode::<RefillEvents>(request)?.queue);
                done()
            }

            // PDs and memory.
            AllocPd::CODE => {
                let home = objects.registry.home_in(caller, decode::<AllocPd>(request)?.context)?;
                Message::reply(&objects.registry.insert::<PdHandle>(home, &[])?)
            }
            SetLockLimit::CODE => {
                objects.processes.require_mut(caller)?.memlock.limit =
                    decode::<SetLockLimit>(request)?.bytes;
                done()
            }
            Register::CODE => return self.register(caller, request),
            Revoke::CODE => {
                let Revoke { mr } = decode(request)?;
                objects.registry.home_of(caller, mr)?;
                return Ok(objects.mrs.revoke(mr.into(), &objects.processes).map(|()| done()));
            }
            Unmap::CODE => {
                let asked @ Unmap { address, length, .. } = decode(request)?;
                if owner.is_explained {
                    self.note_unmapped(caller, NoteUnmapped { address, length });
                }
                let Objects { mrs, processes, .. } = &mut self.hca.objects;
                return Ok(mrs.unmap(processes, caller, asked).map(|()| done()));
            }
            AllocMw::CODE => {
                Message::reply(&verbs::memory::alloc_mw(objects, caller, decode(request)?)?)
            }
            Describe::CODE => {
                Message::reply(&verbs::memory::describe(objects, caller, decode(request)?)?)
            }
            OpenMemory::CODE => verbs::memory::open_dm(objects, caller, decode(request)?)?,
            OfferFile::CODE => {
                let file = request.descriptors.first().and_then(|file| duplicate(file).ok());
                objects.mrs.exports.offer(caller, decode(request)?, file);
                done()
            }
            OpenExport::CODE => objects.mrs.exports.open(caller, decode(request)?)?,
            TakeEndedExports::CODE => {
                let (ended, has_more) = objects.mrs.exports.take_ended(caller);
                owner.block.set_has_ended_exports(has_more);
                done().with_trailer(&ended)
            }

            // CQs.
            CreateCompChannel::CODE => {
                let CreateCompChannel { context } = decode(request)?;
                let home = objects.registry.home_in(caller, context)?;
                objects.cqs.create_channel(&mut objects.registry, home, owner)?
            }
            CreateCq::CODE => {
                let asked: CreateCq = decode(request)?;
                let home = objects.registry.home_in(caller, asked.context)?;
                Message::reply(&objects.cqs.create(&mut objects.registry, home, owner, asked)?)
            }
            ResizeCq::CODE => {
                Message::reply(&verbs::cq::resize(&mut self.engine(), caller, decode(request)?)?)
            }
            ModifyCq::CODE => {
                verbs::cq::moderate(&mut self.engine().core, caller, decode(request)?)
                    .map(|()| done())?
            }

            // SRQs and XRC.
            CreateSrq::CODE => {
                Message::reply(&verbs::srq::create(objects, caller, decode(request)?)?)
            }
            PrepareSrqResize::CODE => {
                Message::reply(&verbs::srq::prepare_resize(objects, caller, decode(request)?)?)
            }
            ResizeSrq::CODE => {
                let ResizeSrq { srq } = decode(request)?;
                let moved = verbs::srq::resize(&mut self.engine().core, caller, srq)?;
                return Ok(moved.map(|moved| Message::reply(&moved)));
            }
            OpenXrcd::CODE => {
                let file = request.descriptors.first().map(duplicate).transpose()?;
                let asked: OpenXrcd = decode(request)?;
                let home = objects.registry.home_in(caller, asked.context)?;
                Message::reply(&objects.xrc.open_xrcd(&mut objects.registry, home, asked, file)?)
            }
            OpenXrcTarget::CODE => {
                let core = &mut self.engine().core;
                Message::reply(&verbs::xrc::open_target(core, caller, decode(request)?)?)
            }

            // QPs.
            CreateQp::CODE => Message::reply(&verbs::qp::create(
                &mut self.engine().core,
                caller,
                decode(request)?,
            )?),
            ModifyQp::CODE => {
                let modified =
                    verbs::qp::modify(&mut self.engine(), caller, decode(request)?, Some(since));
                return Ok(modified?.map(with_wqe_indexes));
            }
            QueryQp::CODE => {
                let QueryQp { qp } = decode(request)?;
                Message::reply(&verbs::qp::query(&mut self.engine().core, caller, qp)?)
            }
            AttachMulticast::CODE => {
                let asked: AttachMulticast = decode(request)?;
                objects.registry.home_of(caller, asked.qp)?;
                let qp = objects.qps.require_mut(asked.qp)?;
                objects.attachments.change(qp, subnet, &mut self.net.ethernet, asked)?;
                done()
            }
            OpenGrant::CODE => self.direct().open(caller, decode(request)?)?,

            _ => {
                let engine = self.hca.engine(&mut self.net, self.explainer.as_observer());
                let mut commands =
                    cm::commands::Commands { connections: &mut self.cm, agents, engine };
                return commands.execute(caller, sight, request);
            }
        };
        Ok(Poll::Ready(reply))
    }

    fn register(&mut self, caller: ProcessHandle, request: &Message) -> Result<Poll<Message>> {
        let asked: Register = decode(request)?;
        let extents = request.trailer(Register::NAME)?;
        let Poll::Ready(made) = verbs::memory::register(
            &mut self.hca.objects,
            &mut self.net.faults,
            caller,
            asked,
            extents,
        )?
        else {
            return Ok(Poll::Pending);
        };
        if let Some(live) = self.hca.objects.mrs.keys.get(made.handle)
            && !asked.flags.contains(MrFlags::NULL)
        {
            self.explainer
                .narrator(&self.hca.objects, &self.net)
                .explain_backing(&live.mr, live.backing);
        }
        Ok(Poll::Ready(Message::reply(&made)))
    }
}
