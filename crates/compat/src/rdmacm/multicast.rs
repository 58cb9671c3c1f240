//! Joining and leaving multicast groups.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use softib_provider::cm::{CmEvent, SocketAddress};
use softib_provider::{Errno, Error, Result, lock};
use softib_transport::Address;

use super::abi::rdma_cm_join_mc_attr_ex;
use super::ids::{Held, Id};
use super::socket_addresses::RawAddress;
use crate::entry::{Object, Value, given};

pub struct Membership {
    argument: u64,
    group: SocketAddress,
    context: *mut c_void,
    is_send_only: bool,
    /// The group's address, once the id's QP is attached to it.
    attached: Option<Address>,
}

impl Id {
    fn set_attached(&self, group: Address, attached: bool) -> Result<()> {
        self.c.qp.get().optional().map_or(Ok(()), |queue_pair| {
            queue_pair.inner.set_attached(group.gid, group.lid, attached)
        })
    }

    /// Attaches the id's QP to the group, after a join has succeeded.
    pub fn attach(&self, event: &CmEvent) -> Result<()> {
        let groups = &mut lock(&self.state).groups;
        let address = event.ends.path.address;
        match groups
            .iter_mut()
            .find(|group| group.argument == event.argument && !group.is_send_only)
        {
            Some(group) if self.has_queue_pair() => {
                self.set_attached(address, true).map(|()| group.attached = Some(address))
            }
            _ => Ok(()),
        }
    }

    pub fn detach_all(&self) {
        let groups = &mut lock(&self.state).groups;
        groups
            .iter_mut()
            .filter_map(|group| group.attached.take())
            .for_each(|address| _ = self.set_attached(address, false));
    }

    pub fn group_context(&self, argument: u64) -> *const u8 {
        let groups = &lock(&self.state).groups;
        groups
            .iter()
            .find(|group| group.argument == argument)
            .map_or(std::ptr::null(), |group| group.context.cast())
    }

    fn join(&self, group: RawAddress, is_send_only: bool, context: *mut c_void) -> Result<Value> {
        static LAST_ARGUMENT: AtomicU64 = AtomicU64::new(0);
        let group = group.read(self.space)?;
        let argument = LAST_ARGUMENT.fetch_add(1, Relaxed);
        lock(&self.state).groups.push(Membership {
            argument,
            group,
            context,
            is_send_only,
            attached: None,
        });
        let joined = self.inner.join(group, is_send_only, argument);
        joined
            .inspect_err(|_| lock(&self.state).groups.retain(|group| group.argument != argument))?;
        self.finish()
    }
}

entry! {
    control fn rdma_join_multicast(id: Object<Id>, group: RawAddress, context: *mut c_void) -> Value {
        Held::new(id)?.join(group, false, context)
    }

    control fn rdma_join_multicast_ex(id: Object<Id>, request: Option<&rdma_cm_join_mc_attr_ex>, context: *mut c_void) -> Value {
        const ADDRESS_AND_FLAGS: u32 = 3;
        match *given(request)? {
            rdma_cm_join_mc_attr_ex { comp_mask: ADDRESS_AND_FLAGS, join_flags: flags @ (0 | 1), addr } => {
                Held::new(id)?.join(addr, flags == 1, context)
            }
            rdma_cm_join_mc_attr_ex { comp_mask: ..=ADDRESS_AND_FLAGS, .. } => Err(Error::invalid("a join needs an address and known flags")),
            _ => Err(Error::unsupported("these options of a join")),
        }
    }

    control fn rdma_leave_multicast(id: Object<Id>, group: RawAddress) -> Value {
        let id = id.get()?;
        let group = group.read(id.space)?;
        let groups = &mut lock(&id.state).groups;
        let index = groups.iter().position(|joined| joined.group.host == group.host);
        let left = groups.remove(index.ok_or(Error::new(Errno::ADDRNOTAVAIL, "the id is not in that group"))?);
        left.attached.map(|address| id.set_attached(address, false));
        id.inner.leave(left.argument).map(|()| Value(0))
    }
}
