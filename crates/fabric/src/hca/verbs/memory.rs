//! Registering MRs, and allocating MWs and device memory.

use std::rc::Rc;
use std::task::Poll;

use softib_device::memory::Extent;
use softib_device::protocol::{
    AllocMw, Backing, Describe, Description, DmHandle, Handle, MemoryOpened, Message, MrFlags,
    MrHandle, MwHandle, OpenMemory, PdHandle, ProcessHandle, Register, Registered,
};
use softib_device::shared::{Mr, Scope};
use softib_device::{Error, Result};
use softib_transport::{Access, next_key};

use super::process;
use crate::hca::objects::keys::{LiveMr, Pin};
use crate::hca::objects::process::duplicate;
use crate::hca::objects::registry::{Home, Kind};
use crate::hca::objects::{Objects, mr};
use crate::net::faults::Faults;

/// An MR over the caller's own memory. A fault may limit how much of that it can lock.
fn over_own_memory(
    objects: &Objects,
    faults: &mut Faults,
    home: Home,
    request: &Register,
    extents: Vec<Extent>,
) -> Result<LiveMr> {
    let Register { address, length, iova, pd, access, flags, backing, .. } = *request;
    let owner = objects.processes.require(home.process)?;
    let page = rustix::param::page_size() as u64;
    let locked = (address % page + length).next_multiple_of(page);
    let is_pinned = !flags.intersects(MrFlags::ON_DEMAND | MrFlags::NULL);
    let mut charge = None;
    if is_pinned {
        let old = objects.mrs.keys.get(request.replace.into());
        let profile = objects.registry.profile(home.adapter);
        charge =
            owner.memlock.charge_region(&profile, locked, old.map_or(&None, |old| &old.charge))?;
        let replaced = old.and_then(|old| old.pin.as_ref());
        let others = owner.locked.get().saturating_sub(replaced.map_or(0, |pin| pin.bytes));
        faults.check_locked(home.adapter, others, locked)?;
    }
    let mr = Mr {
        scope: Scope::Pd(pd),
        process: home.process,
        access,
        is_mw: false,
        iova,
        address,
        length,
        mapped: Extent::largest(&extents),
        export: None,
    };
    Ok(LiveMr {
        mr,
        flags,
        backing,
        extents: extents.into(),
        memory: owner.memory.clone(),
        pages: None,
        pin: is_pinned.then(|| Pin::new(locked, &owner.locked)),
        charge,
        is_unmapped: false,
    })
}

/// A piece of device memory, as an MR over all of it would be.
fn over_device_memory(objects: &Objects, hold: DmHandle) -> Option<LiveMr> {
    let pages = objects.dm.holds.get(hold)?;
    let (process, _) = *objects.dm.owner.as_ref()?;
    let length = pages.length;
    let mapped = Extent { address: 0, length, offset: pages.allocation.offset() };
    Some(LiveMr {
        mr: Mr { process, access: Access::all(), length, mapped, ..Mr::default() },
        flags: MrFlags::PHYSICAL,
        backing: Backing::Allocated,
        extents: Rc::new([mapped]),
        memory: objects.processes.get(process)?.memory.clone(),
        pages: Some(pages.clone()),
        pin: None,
        charge: None,
        is_unmapped: false,
    })
}

/// An MR over the pages of another, or of device memory.
fn over_source(objects: &Objects, home: Home, request: &Register) -> Result<LiveMr> {
    let Register { address, length, iova, pd, access, flags, source, .. } = *request;
    let (kind, whole) = match over_device_memory(objects, DmHandle(source.0)) {
        Some(whole) => (Kind::Dm, Some(whole)),
        None => (Kind::Mr, objects.mrs.keys.get(source).cloned()),
    };
    let is_near = objects.registry.home_of_kind(home.process, source, kind)?.adapter
        == home.adapter
        && source != request.replace.into();
    let shared =
        whole.filter(|_| is_near).and_then(|whole| whole.share(address, length, iova, access));
    let mut shared = shared
        .ok_or(Error::invalid("the memory to share does not have those bytes, or those rights"))?;
    shared.mr.scope = Scope::Pd(pd);
    shared.flags.set(MrFlags::BINDABLE, flags.contains(MrFlags::BINDABLE));
    Ok(shared)
}

/// Registers an MR, or registers one anew. Only the latter can be pending.
pub fn register(
    objects: &mut Objects,
    faults: &mut Faults,
    caller: ProcessHandle,
    request: Register,
    extents: Vec<Extent>,
) -> Result<Poll<Registered>> {
    let outcome = try_register(objects, faults, caller, request, extents);
    if !matches!(outcome, Ok(Poll::Pending)) {
        objects.mrs.exports.discard(caller, request.batch);
    }
    outcome
}

fn try_register(
    objects: &mut Objects,
    faults: &mut Faults,
    caller: ProcessHandle,
    request: Register,
    extents: Vec<Extent>,
) -> Result<Poll<Registered>> {
    let home = objects.registry.home_under(caller, request.pd)?;
    mr::check(&request, &extents, &objects.registry.profile(home.adapter))?;
    let mut live = match request.source.some() {
        None => over_own_memory(objects, faults, home, &request, extents)?,
        Some(_) => over_source(objects, home, &request)?,
    };
    let Objects { registry, mrs, processes, .. } = objects;
    let (handle, key) = match request.replace.some() {
        Some(handle) => {
            registry.check_sibling(home, handle)?;
            registry.check_working(home)?;
            mrs.check_unshared(handle.into())?;
            if mrs.revoke(handle.into(), processes).is_pending() {
                return Ok(Poll::Pending);
            }
            registry.set_pd(handle, request.pd);
            let key = mrs.keys.key_of(handle.into());
            (handle, if request.flags.contains(MrFlags::NEXT_KEY) { next_key(key) } else { key })
        }
        None => {
            let handle: MrHandle = registry.insert(home, &[request.pd.into()])?;
            (handle, mrs.keys.reserve(handle.into()).inspect_err(|_| registry.remove(handle))?)
        }
    };
    mrs.place(handle, &mut live, &request);
    let published = mrs.keys.publish(handle.into(), key, Some(live));
    if published.is_err() && handle != request.replace {
        mrs.forget(handle.into());
        registry.remove(handle);
    }
    published?;
    mrs.set_source(handle.into(), request.source.some());
    Ok(Poll::Ready(Registered { handle: handle.into(), key }))
}

pub fn alloc_mw(
    objects: &mut Objects,
    caller: ProcessHandle,
    AllocMw { pd, kind }: AllocMw,
) -> Result<Registered> {
    let Objects { registry, mrs, .. } = objects;
    let handle: MwHandle = registry.insert(registry.home_under(caller, pd)?, &[pd.into()])?;
    let key = mrs.keys.reserve(handle.into()).inspect_err(|_| registry.remove(handle))?;
    mrs.mws.insert(handle, key, kind, pd);
    Ok(Registered { handle: handle.into(), key })
}

/// Allocates or imports device memory, or opens memory by its name.
pub fn open_dm(
    objects: &mut Objects,
    caller: ProcessHandle,
    OpenMemory { name, length, context, existing }: OpenMemory,
) -> Result<Message> {
    let home = objects.registry.home_in(caller, context)?;
    if let Some(existing) = existing.some() {
        objects.registry.check_importable(caller, context, existing)?;
    }
    let (owner, allocator) = process::adapters_own(objects)?;
    let pages = match objects.dm.holds.get(existing) {
        Some(pages) => pages.clone(),
        None if name != [0; 64] => objects.dm.open_named(&allocator, name, length)?,
        None => {
            let room = objects.registry.profile(home.adapter).limits.max_dm_size;
            objects.dm.allocate(&allocator, home.adapter, length, room)?
        }
    };
    let arena = duplicate(objects.processes.require(owner)?.arena.data.file())?;
    let handle = objects.registry.insert(home, &[])?;
    let reply = MemoryOpened {
        offset: pages.allocation.offset(),
        length: pages.length,
        handle,
        padding: 0,
    };
    objects.dm.holds.insert(handle, pages);
    Ok(Message::reply(&reply).with_descriptors([arena]))
}

/// What a process needs to import a PD or an MR that another holder of the context has made.
pub fn describe(
    objects: &Objects,
    caller: ProcessHandle,
    Describe { context, object, is_pd, .. }: Describe,
) -> Result<Description> {
    let Handle(number) = object;
    match is_pd {
        true => objects.registry.check_importable(caller, context, PdHandle(number))?,
        false => objects.registry.check_importable(caller, context, MrHandle(number))?,
    }
    let keys = &objects.mrs.keys;
    let (length, pd) = match keys.get(object).map(|live| live.mr) {
        Some(Mr { length, scope: Scope::Pd(pd), .. }) => (length, pd),
        _ => (0, PdHandle::NONE),
    };
    Ok(Description { length, key: keys.key_of(object), pd })
}
