//! The vendor's call: making the events happen that have no cause in software.

use softib_device::protocol::{Command, Handle, Message, VendorCall, VendorRequest};
use softib_device::shared::{EventKind, QueuedEvent};
use softib_device::{Error, Result};
use softib_wire::Qpn;

use super::Adapters;
use super::completions::ACCESS_VIOLATION;
use super::registry::Kind;
use crate::subnet::NodeId;

impl Adapters {
    pub(super) fn vendor_call(&mut self, caller: Handle, request: &Message) -> Result<()> {
        let adapter =
            self.home_in(caller, request.core::<VendorCall>(VendorCall::NAME)?.context)?.adapter;
        let (found, wanted) = (request.trailer.len(), size_of::<VendorRequest>());
        if found != wanted {
            let fault = if found == 0 {
                "missing"
            } else if found < wanted {
                "short"
            } else {
                "long"
            };
            return Err(Error::invalid(format!(
                "the trailer of {} is {fault}: it has {found} bytes, not {wanted}",
                VendorCall::NAME
            )));
        }
        let unknown =
            |_| Error::invalid(format!("the trailer of {} names no event", VendorCall::NAME));
        let asked = request.trailer::<VendorRequest>(VendorCall::NAME).map_err(unknown)?;
        asked.into_iter().try_for_each(|VendorRequest { subject, inject, .. }| {
            self.inject(adapter, inject, subject)
        })
    }

    /// It may be any process's, since a fabric is one user's.
    fn object_on(&self, adapter: NodeId, kind: Kind, subject: u32) -> Result<Handle> {
        let handle = match kind {
            Kind::QueuePair => self
                .numbers
                .get(&(adapter, Qpn::new(subject)))
                .copied()
                .filter(|_| Qpn::new(subject).get() == subject),
            _ => Some(Handle(subject)),
        };
        let is_there = |&handle: &Handle| {
            self.registry
                .get(handle)
                .is_some_and(|record| (record.kind, record.home.adapter) == (kind, adapter))
        };
        handle.filter(is_there).ok_or_else(|| {
            Error::invalid(format!("the adapter has no {} {subject:#x}", kind.name()))
        })
    }

    fn inject(&mut self, adapter: NodeId, kind: EventKind, subject: u32) -> Result<()> {
        use EventKind::*;
        match kind {
            WorkQueueCatastrophe | ContextCatastrophe => {
                let queue_pair = self.object_on(adapter, Kind::QueuePair, subject)?;
                self.fail_queue_pair(queue_pair);
                self.raise(queue_pair, kind);
            }
            CompletionQueueError => self.fail_completion_queue(
                self.object_on(adapter, Kind::CompletionQueue, subject)?,
                ACCESS_VIOLATION,
            ),
            ReceiveQueueCatastrophe => {
                let handle = self.object_on(adapter, Kind::SharedReceiveQueue, subject)?;
                let queue = self.receive_queue_mut(handle);
                queue.has_failed = true;
                let mut users: Vec<_> = queue.users.iter().copied().collect();
                users.sort_unstable();
                self.raise(handle, kind);
                users.into_iter().for_each(|user| self.break_queue_pair(user));
            }
            InternalError => {
                self.registry.failed.extend(
                    self.contexts
                        .iter()
                        .filter(|(_, context)| context.adapter == adapter)
                        .map(|(token, _)| *token),
                );
                let queue_pairs: Vec<_> = self
                    .numbers
                    .iter()
                    .filter(|((node, _), _)| *node == adapter)
                    .map(|(_, handle)| *handle)
                    .collect();
                queue_pairs.into_iter().for_each(|queue_pair| _ = self.fail_queue_pair(queue_pair));
                self.raise_on_adapters(vec![(adapter, QueuedEvent::new(kind, 0, 0))]);
            }
            ExchangeError | Pin => {
                self.raise_on_adapters(vec![(adapter, QueuedEvent::new(kind, 0, subject))])
            }
            _ => {
                return Err(Error::invalid(format!(
                    "{} cannot be injected, since it has a real cause",
                    kind.name()
                )));
            }
        }
        Ok(())
    }
}
