//! Memory windows: keys for parts of regions, which work requests bind and invalidate.

use std::task::{Poll, ready};

use rustc_hash::FxHashMap;
use softib_device::Result;
use softib_device::protocol::{CreateWindow, Handle, RegionFlags, Registered, WindowKind};
use softib_transport::{Access, Binding, Fault, SendOpcode, SendWork};

use super::keys::LiveRegion;
use super::processes::Process;
use super::regions::Regions;
use super::registry::{Home, Kind};
use super::{Adapters, Table};

#[derive(Clone, Copy)]
struct Window {
    kind: WindowKind,
    domain: Handle,
    /// The queue pair that has bound it, until it is invalidated.
    bound_by: Option<Handle>,
}

#[derive(Default)]
pub struct Windows {
    windows: Table<Window>,
    by_slot: FxHashMap<u32, Handle>,
}

impl Windows {
    pub fn remove(&mut self, object: Handle, key: u32) {
        self.windows.remove(&object).map(|_| self.by_slot.remove(&(key >> 8)));
    }
}

/// The queue pair that asks, and its domain.
#[derive(Clone, Copy)]
pub struct Asker {
    pub queue_pair: Handle,
    pub domain: Handle,
}

impl Regions {
    /// The window of type 2 whose latest key this is.
    fn invalidatable(&self, asker: Asker, key: u32) -> Option<(Handle, Window)> {
        let handle = *self.windows.by_slot.get(&(key >> 8))?;
        let window = self.windows.windows[&handle];
        (window.kind == WindowKind::OfQueuePair
            && window.domain == asker.domain
            && self.keys.key_of(handle) == key)
            .then_some((handle, window))
    }

    fn set_bound(&mut self, handle: Handle, bound_by: Option<Handle>, region: Handle) {
        self.windows.windows.entry(handle).and_modify(|window| window.bound_by = bound_by);
        self.set_source(handle, region);
    }

    /// For a message that has arrived. There is nobody to wait for: only its sender reaches the
    /// window, and the engine has that one's path.
    pub fn invalidate(&mut self, asker: Asker, key: u32) -> Result<(), Fault> {
        let found = self
            .invalidatable(asker, key)
            .filter(|(_, window)| window.bound_by.is_none_or(|by| by == asker.queue_pair));
        let (handle, _) = found.ok_or(Fault::Denied)?;
        self.keys.close(handle);
        self.set_bound(handle, None, Handle::NONE);
        Ok(())
    }

    /// What the window is to lead to, which is nothing if it is being unbound.
    fn check_binding(&self, asker: Asker, binding: &Binding) -> Option<Option<LiveRegion>> {
        let (handle, Binding { address, length, .. }) = (Handle(binding.window), *binding);
        let window =
            self.windows.windows.get(&handle).filter(|window| window.domain == asker.domain)?;
        let scope = match window.kind {
            _ if binding.key >> 8 != self.keys.key_of(handle) >> 8 => return None,
            WindowKind::OfDomain if length == 0 => return Some(None),
            WindowKind::OfDomain if !binding.is_zero_based => asker.domain,
            WindowKind::OfQueuePair if window.bound_by.is_none() && length > 0 => asker.queue_pair,
            _ => return None,
        };
        let whole = self.keys.get(Handle(binding.region)).filter(|whole| {
            whole.region.domain == asker.domain && whole.flags.contains(RegionFlags::BINDABLE)
        })?;
        let iova = if binding.is_zero_based { 0 } else { address };
        let mut part = whole.share(
            address.checked_sub(whole.region.iova)?,
            length,
            iova,
            binding.access - Access::LOCAL_WRITE,
        )?;
        (part.region.domain, part.region.is_window) = (scope, true);
        Some(Some(part))
    }

    pub fn change_window(
        &mut self,
        asker: Asker,
        work: &SendWork,
        processes: &Table<Process>,
    ) -> Poll<Result<(), Fault>> {
        let binding = work.binding();
        let change = match work.opcode {
            SendOpcode::BindWindow => self
                .check_binding(asker, &binding)
                .map(|part| (Handle(binding.window), binding.key, part)),
            _ => self
                .invalidatable(asker, work.immediate)
                .map(|(handle, _)| (handle, work.immediate, None)),
        };
        let (handle, key, part) = change.ok_or(Fault::Denied)?;
        ready!(self.keys.withdraw(handle, processes));
        let (bound_by, region) = if part.is_some() {
            (Some(asker.queue_pair), Handle(binding.region))
        } else {
            (None, Handle::NONE)
        };
        self.keys.publish(handle, key, part).map_err(|_| Fault::Denied)?;
        self.set_bound(handle, bound_by, region);
        Poll::Ready(Ok(()))
    }
}

impl Adapters {
    pub(super) fn create_window(
        &mut self,
        caller: Handle,
        CreateWindow { domain, kind }: CreateWindow,
    ) -> Result<Registered> {
        let home = Home { process: caller, ..self.home_of(caller, domain, Kind::Domain)? };
        let handle = self.registry.insert(Kind::Window, home, &[domain])?;
        let key =
            self.regions.keys.reserve(handle).inspect_err(|_| self.registry.remove(handle))?;
        self.regions.windows.windows.insert(handle, Window { kind, domain, bound_by: None });
        self.regions.windows.by_slot.insert(key >> 8, handle);
        Ok(Registered { handle, key })
    }
}
