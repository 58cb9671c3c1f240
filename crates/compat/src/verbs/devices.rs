//! Listing, opening and closing devices.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::mem::offset_of;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use rustix::fs::MemfdFlags;
use softib_provider::profile::Profile;
use softib_provider::{DeviceInfo, Errno, Error, ForkLocal, Provider, Result, lock};
use softib_wire::Guid;

use super::abi::{Function, ibv_context, ibv_context_ops, ibv_device, verbs_context};
use super::{
    completions, device_memory, domains, memory, posting, queries, queue_pairs, shared_receives,
    windows, xrc,
};
use crate::entry::{Growing, Object, Out, Text, Value, given, malloc_copy};
use crate::layout::c_text;
use crate::provider;

const SYSFS: &CStr = c"/sys";

/// Never freed: a context may outlive the list that its device came from.
#[repr(C)]
pub struct Device {
    c: ibv_device,
    /// Vendors' libraries read past the public structure to see whether a device is theirs.
    padding: [usize; 16],
    info: DeviceInfo,
}

pub fn device_for(info: &DeviceInfo) -> Result<Object<Device>> {
    static DEVICES: ForkLocal<Mutex<HashMap<Guid, u64>>> = ForkLocal::new();
    let mut devices = lock(DEVICES.get());
    if let Some(&token) = devices.get(&info.guid) {
        return Ok(Object::from_token(token));
    }
    let sysfs = SYSFS.to_string_lossy();
    let name = info.name.to_string();
    let node = format!("uverbs{}", info.index);
    let c = ibv_device {
        _ops: Default::default(),
        // A channel adapter, on InfiniBand.
        node_type: 1,
        transport_type: 0,
        name: c_text(&name),
        dev_name: c_text(&node),
        dev_path: c_text(&format!("{sysfs}/class/infiniband_verbs/{node}")),
        ibdev_path: c_text(&format!("{sysfs}/class/infiniband/{name}")),
    };
    let device = Object::create(|_| Ok(Device { c, padding: Default::default(), info: *info }))?;
    devices.insert(info.guid, device.token());
    Ok(device)
}

/// What a `struct ibv_context *` points at. It lies at the end of an [`Extended`].
#[repr(C)]
pub struct Context {
    pub c: ibv_context,
    pub inner: Arc<dyn softib_provider::Context>,
}

impl Context {
    pub fn profile(&self) -> &Profile {
        self.inner.profile()
    }
}

#[repr(C)]
struct Extended {
    c: verbs_context,
    inner: Arc<dyn softib_provider::Context>,
    /// The file behind `cmd_fd`. Its name is the [`Identity`] by which the context is imported.
    _identity: OwnedFd,
}

struct Identity {
    device: Guid,
    handle: u32,
}

/// An identity is stored as the name of an empty file, since `ulimit -f` may forbid any contents.
impl Identity {
    const PREFIX: &str = "softib-context-";

    fn to_file(&self) -> Result<OwnedFd> {
        let name = format!("{}{:x}-{:x}", Self::PREFIX, self.device.0, self.handle);
        rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC).map_err(Error::during("create a file"))
    }

    fn of_file(descriptor: c_int) -> Option<Self> {
        let link = std::fs::read_link(format!("/proc/thread-self/fd/{descriptor}")).ok()?;
        let name = link.to_str()?.strip_prefix("/memfd:")?.split(' ').next()?;
        let (device, handle) = name.strip_prefix(Self::PREFIX)?.split_once('-')?;
        Some(Self {
            device: Guid(u64::from_str_radix(device, 16).ok()?),
            handle: u32::from_str_radix(handle, 16).ok()?,
        })
    }
}

const CONTEXT_AT: u64 = offset_of!(verbs_context, context) as u64;
const _: () =
    assert!(offset_of!(Extended, inner) == CONTEXT_AT as usize + offset_of!(Context, inner));

fn extend(
    device: Object<Device>,
    inner: Arc<dyn softib_provider::Context>,
    identity: OwnedFd,
) -> Result<Object<Context>> {
    let ops = ibv_context_ops {
        query_device: queries::ibv_query_device as Function,
        query_port: queries::ibv_query_port as Function,
        alloc_mw: windows::alloc_mw as Function,
        bind_mw: windows::bind_mw as Function,
        dealloc_mw: windows::dealloc_mw as Function,
        poll_cq: completions::poll_cq as Function,
        req_notify_cq: completions::req_notify_cq as Function,
        post_srq_recv: shared_receives::post_srq_recv as Function,
        post_send: posting::post_send as Function,
        post_recv: posting::post_recv as Function,
        ..ibv_context_ops::default()
    };
    let context = ibv_context {
        device,
        ops,
        cmd_fd: identity.as_raw_fd(),
        async_fd: inner.event_descriptor().as_raw_fd(),
        num_comp_vectors: inner.profile().limits.num_comp_vectors as c_int,
        mutex: Default::default(),
        // All ones say that this context is embedded in a `verbs_context`.
        abi_compat: usize::MAX,
    };
    let c = verbs_context {
        query_port: queries::query_port as Function,
        advise_mr: memory::advise_mr as Function,
        alloc_null_mr: memory::alloc_null_mr as Function,
        _counters: Default::default(),
        reg_dm_mr: device_memory::reg_dm_mr as Function,
        alloc_dm: device_memory::alloc_dm as Function,
        free_dm: device_memory::free_dm as Function,
        _ethernet: Default::default(),
        alloc_parent_domain: domains::alloc_parent_domain as Function,
        dealloc_td: domains::dealloc_td as Function,
        alloc_td: domains::alloc_td as Function,
        modify_cq: completions::modify_cq as Function,
        _tags_and_work_queues: Default::default(),
        query_rt_values: queries::query_rt_values as Function,
        create_cq_ex: completions::create_cq_ex as Function,
        _private: 0,
        query_device_ex: queries::query_device_ex as Function,
        _flows: Default::default(),
        open_qp: xrc::open_qp as Function,
        create_qp_ex: queue_pairs::create_qp_ex as Function,
        get_srq_num: shared_receives::get_srq_num as Function,
        create_srq_ex: shared_receives::create_srq_ex as Function,
        open_xrcd: xrc::open_xrcd as Function,
        close_xrcd: xrc::close_xrcd as Function,
        _placeholder: 0,
        sz: size_of::<verbs_context>(),
        context,
    };
    let extended = Object::create(|_| Ok(Extended { c, inner, _identity: identity }))?;
    Ok(Object::from_token(extended.token() + CONTEXT_AT))
}

entry! {
    control fn ibv_get_device_list(count: Out<c_int>) -> *mut Object<Device> {
        let infos = crate::devices()?;
        let devices = infos.iter().map(device_for);
        let devices = devices.chain([Ok(Object::NULL)]).collect::<Result<Vec<_>>>()?;
        // `free` needs no length, and a program may well have shortened the list.
        let list = malloc_copy(&devices)?;
        count.map(|count| count.write(infos.len() as c_int));
        Ok(list)
    }

    data fn ibv_free_device_list(list: Object<Object<Device>>) -> () {
        // SAFETY: the list is null, or came from `malloc` in `ibv_get_device_list`.
        unsafe { libc::free(list.token() as *mut _) };
        Ok(())
    }

    data fn ibv_get_device_name(device: Object<Device>) -> *const u8 {
        Ok(device.get()?.c.name.as_ptr())
    }

    data fn ibv_get_device_guid(device: Object<Device>) -> u64 {
        Ok(device.get()?.info.guid.0.to_be())
    }

    /// As RDMA netlink has it.
    data fn ibv_get_device_index(device: Object<Device>) -> Value {
        Ok(Value(device.get()?.info.index as c_int))
    }

    control fn ibv_open_device(device: Object<Device>) -> Object<Context> {
        let inner = provider().open(&device.get()?.info)?;
        let identity = Identity { device: inner.info().guid, handle: inner.handle() };
        let file = identity.to_file().inspect_err(|_| _ = inner.close())?;
        extend(device, inner, file)
    }

    /// On success the descriptor belongs to the context.
    control fn ibv_import_device(descriptor: c_int) -> Object<Context> {
        let unknown = || Error::invalid("the descriptor is not the cmd_fd of a context");
        let Identity { device, handle } = Identity::of_file(descriptor).ok_or_else(unknown)?;
        let _attached = provider().stay_attached();
        let info = crate::devices()?.into_iter().find(|info| info.guid == device).ok_or_else(unknown)?;
        let device = device_for(&info)?;
        let inner = provider().import(&info, handle)?;
        // SAFETY: the descriptor's name was just read, so it is open, and the program hands it
        // over.
        extend(device, inner, unsafe { OwnedFd::from_raw_fd(descriptor) })
    }

    control fn ibv_close_device(context: Object<Context>) -> Value {
        let inner = &context.get()?.inner;
        inner.close()?;
        // Regions live on while the process has the context open in any way, and need their pages.
        if !inner.is_still_open() {
            crate::memory::release_all(&**inner);
        }
        Object::<Extended>::from_token(context.token() - CONTEXT_AT).destroy(|_| Ok(()))?;
        Ok(Value(0))
    }

    data fn ibv_get_sysfs_path() -> *const c_char {
        Ok(SYSFS.as_ptr())
    }

    control fn ibv_read_sysfs_file(folder: Text, file: Text, into: Growing<[u8; 4096]>, size: usize) -> Value {
        let path = |text: Text| given(text.get()).map(|text| Path::new(OsStr::from_bytes(text.to_bytes())));
        let contents = std::fs::read_to_string(path(folder)?.join(path(file)?))
            .map_err(|error| Error::new(Errno::from_io_error(&error).unwrap_or(Errno::IO), "cannot read the file"))?;
        let line = contents.strip_suffix('\n').unwrap_or(&contents);
        if line.len() >= size.min(4096) {
            return Err(Error::new(Errno::OVERFLOW, "the file does not fit"));
        }
        into.store(0, size, &c_text(line))?;
        Ok(Value(line.len() as c_int))
    }

    /// Registered memory needs no protection from `fork` here, which is `IBV_FORK_UNNEEDED`.
    data fn ibv_is_fork_initialized() -> Value {
        Ok(Value(2))
    }
}
