//! Attaching processes, and forgetting them.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use softib_device::protocol::{Attach, Attached, ProcessHandle};
use softib_device::shared::Allocator;
use softib_device::{Error, Result};

use crate::hca::objects::Objects;
use crate::hca::objects::process::{Process, duplicate};
use crate::reclaim;

/// `memory` is the process's `/proc/self/mem`. Returns the reply, and its descriptors.
pub fn attach(
    objects: &mut Objects,
    pid: u32,
    request: Attach,
    memory: OwnedFd,
) -> Result<(Attached, [OwnedFd; 4])> {
    let Objects { registry, processes, mrs, .. } = objects;
    let process = Process::new(pid, request, memory, mrs.keys.next_hazard_page()?)?;
    let descriptors = [
        mrs.keys.table().share()?,
        mrs.keys.table().share_writable()?,
        reclaim::lend_arena(&process.arena)?,
        duplicate(&process.doorbell)?,
    ];
    let handle =
        ProcessHandle(registry.fresh_number(|_, it| processes.contains(ProcessHandle(it))));
    let reply = Attached {
        block: process.space.offset(),
        process: handle,
        hazard_page: process.hazard_page,
        wanted: Default::default(),
        strictness: request.strictness,
        wants_addresses: false,
        padding: Default::default(),
    };
    mrs.keys.take_hazard_page();
    processes.insert(handle, process);
    Ok((reply, descriptors))
}

/// The process record for what belongs to the adapters themselves, and the allocator of its memory.
/// It never dies, and has no direct path.
pub fn adapters_own(objects: &mut Objects) -> Result<(ProcessHandle, Arc<Allocator>)> {
    if let Some(owner) = &objects.dm.owner {
        return Ok(owner.clone());
    }
    let nothing = rustix::fs::open("/dev/null", OFlags::CLOEXEC, Mode::empty())
        .map_err(Error::during("open /dev/null"))?;
    let (Attached { process, .. }, _) =
        attach(objects, 0, Attach { packets_only: true, ..Attach::default() }, nothing)?;
    let allocator = Allocator::new(objects.processes.require(process)?.arena.data.clone());
    Ok(objects.dm.owner.insert((process, allocator)).clone())
}

/// For a process that holds no context any more.
pub fn forget(objects: &mut Objects, process: ProcessHandle) {
    objects.mrs.exports.forget_process(process);
    if let Some(gone) = objects.processes.remove(process) {
        objects.mrs.keys.free_hazard_page(gone.hazard_page);
        // It may be alive, having closed the socket itself. Its hooks must then stop writing to
        // that descriptor's number, and so the mark has to outlast the block.
        gone.block.evict();
        gone.allocator.abandon();
        let arena = gone.arena.clone();
        drop(gone);
        reclaim::empty_arena(arena);
    }
}
