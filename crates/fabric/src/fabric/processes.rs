//! A process's life in the fabric: what each part does when it attaches, rings, dies or leaves.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::{Poll, ready};
use std::time::Instant;

use softib_device::explain::Reader;
use softib_device::protocol::{Attach, Attached, Message, NoteUnmapped, ProcessHandle};
use softib_device::shared::Mailbox;
use softib_device::{Error, EventSocket, Result};
use tracing::{debug, info};

use super::Fabric;
use crate::cm::Sight;
use crate::hca::verbs;

impl Fabric {
    /// `host` is the only one whose adapters the process sees, unless it is empty.
    pub fn attach(
        &mut self,
        pid: u32,
        request: Attach,
        host: &str,
        memory: OwnedFd,
    ) -> Result<(ProcessHandle, Message)> {
        let namespace = self.net.ethernet.namespace_of(request.namespace);
        let host = self.host_to_see(request.namespace, host);
        let sight = Sight::new(&self.net.subnet, host, namespace)?;
        let request = Attach {
            packets_only: request.packets_only || self.packets_only,
            strictness: if request.strictness.seed().is_some() {
                request.strictness
            } else {
                self.strictness
            },
            ..request
        };
        let (attached, descriptors) =
            verbs::process::attach(&mut self.hca.objects, pid, request, memory)?;
        let own = self.net.ethernet.options().namespace;
        let wants_addresses = ![0, request.namespace].contains(&own)
            && !self.net.subnet.is_on_interfaces()
            && sight.named().is_some_and(|it| self.net.subnet.directory.host_of(it[0]).is_none());
        self.sights.insert(attached.process, sight);
        self.net.ethernet.enter(namespace);
        let wanted = self.net.ethernet.wanted_sockets(namespace);
        let reply = Attached { wanted, wants_addresses, ..attached };
        Ok((attached.process, Message::reply(&reply).with_descriptors(descriptors)))
    }

    pub fn doorbell(&self, process: ProcessHandle) -> Result<BorrowedFd<'_>> {
        Ok(self.hca.objects.processes.require(process)?.doorbell.as_fd())
    }

    pub fn mailbox(&self, process: ProcessHandle) -> Option<Mailbox> {
        Some(self.hca.objects.processes.get(process)?.block.mailbox())
    }

    pub fn answer_doorbell(&mut self, process: ProcessHandle) {
        let Some(process) = self.hca.objects.processes.get(process) else { return };
        process.rung().for_each(|qp| self.hca.engine.schedule.enqueue(qp));
        self.net.ethernet.sockets.spinner.note_work(Instant::now());
    }

    /// `descriptor` is the process's standard error.
    pub fn start_explaining(
        &mut self,
        process: ProcessHandle,
        descriptor: OwnedFd,
        journal: Option<OwnedFd>,
    ) -> Result<()> {
        let found = (self.hca.objects.processes.get_mut(process))
            .filter(|found| found.alive && found.contexts.is_empty())
            .ok_or(Error::invalid("explanations are asked for right after attaching"))?;
        let reader = Reader { pid: found.pid, seed: found.strictness.seed() };
        self.explainer.start(process, reader, descriptor, journal)?;
        found.is_explained = true;
        self.hca.objects.mrs.keys.keep_records(true);
        Ok(())
    }

    pub(super) fn stop_explaining(&mut self, process: ProcessHandle) {
        self.narrator().stop(process);
        self.hca.objects.mrs.keys.keep_records(self.explainer.is_on());
    }

    pub(super) fn note_unmapped(&mut self, process: ProcessHandle, range: NoteUnmapped) {
        let addresses = range.address..range.address.saturating_add(range.length);
        let hit = self.hca.objects.mrs.keys.mark_unmapped(process, addresses);
        self.narrator().note_unmapped(process, range, hit);
    }

    /// Destroys the objects of a process that has died. Its contexts stay for any forked child,
    /// which shows by keeping the socket open.
    pub fn reap(&mut self, process: ProcessHandle) -> Poll<()> {
        self.stop_explaining(process);
        let Some(found) = self.hca.objects.processes.get_mut(process) else {
            return Poll::Ready(());
        };
        if std::mem::take(&mut found.alive) {
            debug!("process {} has gone", found.pid);
            for qp in found.doorbell.qps() {
                self.engine().core.abandon(qp);
            }
            self.with_cm(|cm, network| cm.end_process(network, process, false));
        }
        verbs::context::clear_all(&mut self.engine(), process)
    }

    /// Faults stop counting the calls of a process that has died. One that has only detached may
    /// come back, and count on.
    pub fn forget_calls(&mut self, process: ProcessHandle) {
        if let Some(found) = self.hca.objects.processes.get(process) {
            self.net.faults.forget_caller(found.caller);
        }
    }

    /// Destroys the objects of a process that is alive, and so may be posting, and tells it so.
    pub fn evict(&mut self, process: ProcessHandle) -> Poll<()> {
        let sockets = self.event_sockets(|owner| owner == process);
        let Some(found) = self.hca.objects.processes.get_mut(process) else {
            return Poll::Ready(());
        };
        // It will read its queues to see what there is to flush.
        found.allocator.abandon();
        if found.evicted_sockets.is_empty() {
            found.evicted_sockets = sockets;
        }
        ready!(self.close_contexts(process));
        if let Some(found) = self.hca.objects.processes.get(process) {
            info!("process {} is evicted: it sent nonsense, or could not be answered", found.pid);
            found.block.evict();
            found.evicted_sockets.iter().for_each(EventSocket::hang_up);
        }
        Poll::Ready(())
    }

    /// Every descriptor that the chosen processes may be waiting on.
    fn event_sockets(&self, is_meant: impl Fn(ProcessHandle) -> bool) -> Vec<EventSocket> {
        let objects = &self.hca.objects;
        let counters = objects.counters(true, |home| is_meant(home.process));
        let of_verbs = counters.into_iter().map(|counter| &counter.socket);
        let processes = objects.processes.iter().filter(|(process, _)| is_meant(*process));
        let evicted = processes.flat_map(|(_, process)| &process.evicted_sockets);
        of_verbs.chain(self.cm.sockets(&is_meant)).chain(evicted).cloned().collect()
    }

    /// Wakes every waiting program. Call it once they can see that the daemon has ended.
    pub fn hang_up(&self) {
        self.event_sockets(|_| true).iter().for_each(EventSocket::hang_up);
    }

    fn close_contexts(&mut self, process: ProcessHandle) -> Poll<()> {
        self.with_cm(|cm, network| cm.end_process(network, process, true));
        verbs::context::close_all(&mut self.engine(), process)
    }

    /// Forgets a process whose socket has closed.
    pub fn detach(&mut self, process: ProcessHandle) -> Poll<()> {
        ready!(self.reap(process));
        ready!(self.close_contexts(process));
        verbs::process::forget(&mut self.hca.objects, process);
        if self
            .sights
            .remove(process)
            .is_some_and(|sight| self.net.ethernet.depart(sight.namespace))
        {
            self.follow_interfaces();
        }
        if self.sights.is_empty() {
            crate::reclaim::trim_heap();
        }
        Poll::Ready(())
    }
}
