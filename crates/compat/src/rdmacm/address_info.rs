//! `rdma_getaddrinfo`: names become addresses, by the system's own resolver.

use std::ffi::{CStr, c_int};
use std::ptr;

use softib_provider::cm::{CmEventKind, PortSpace, SocketAddress};
use softib_provider::{Error, Result, lock};
use softib_wire::Pkey;

use super::abi::{RC, UD, rdma_addrinfo};
use super::ids::{Held, Id, port_space};
use super::socket_addresses::{AF_IB, RawAddress, Storage};
use crate::entry::{Object, Out, Text, Value, free, given, malloc_copy};

pub const PASSIVE: c_int = 1;
const NUMERIC: c_int = 1 << 1;
const FAMILY: c_int = 1 << 3;
const BY_ADMINISTRATOR: c_int = 1 << 4;

const WRONG_QUEUE_PAIR_TYPE: c_int = libc::EAI_SOCKTYPE;

#[derive(Clone, Copy)]
pub struct Resolved {
    flags: c_int,
    qp_type: c_int,
    space: PortSpace,
    source: Storage,
    destination: Storage,
}

/// The first address that the resolver gives, or its error code.
fn look_up(
    node: Option<&CStr>,
    service: Option<&CStr>,
    hints: &rdma_addrinfo,
    qp_type: c_int,
) -> Result<Storage, c_int> {
    let has = |flag| hints.ai_flags & flag != 0;
    let pointer = |text: Option<&CStr>| text.map_or(ptr::null(), CStr::as_ptr);
    // SAFETY: zeros are valid hints, the strings are terminated, and the list is freed once copied.
    unsafe {
        let mut wanted = std::mem::zeroed::<libc::addrinfo>();
        let mut found = ptr::null_mut();
        wanted.ai_flags = if has(PASSIVE) { libc::AI_PASSIVE } else { 0 }
            | if has(NUMERIC) { libc::AI_NUMERICHOST } else { 0 };
        wanted.ai_family = match hints.ai_family {
            AF_IB if has(FAMILY) => libc::AF_INET6,
            family @ (libc::AF_INET | libc::AF_INET6) => family,
            _ => libc::AF_UNSPEC,
        };
        wanted.ai_socktype = if qp_type == UD { libc::SOCK_DGRAM } else { libc::SOCK_STREAM };
        match libc::getaddrinfo(pointer(node), pointer(service), &wanted, &mut found) {
            0 => {
                let first = RawAddress((*found).ai_addr.cast()).copied();
                libc::freeaddrinfo(found);
                first.map_err(|_| libc::EAI_FAMILY)
            }
            code => Err(code),
        }
    }
}

fn resolve(
    node: Text,
    service: Text,
    hints: Option<&rdma_addrinfo>,
) -> Result<Result<Resolved, c_int>> {
    let (node, service) = (node.get(), service.get());
    given(node.or(service).map(drop).or(hints.map(drop)))?;
    let hints = hints.copied().unwrap_or_default();
    let space = match hints.ai_port_space {
        0 if hints.ai_qp_type == UD => PortSpace::Udp,
        0 => PortSpace::Tcp,
        value => port_space(value)?,
    };
    let qp_type = Some(hints.ai_qp_type)
        .filter(|&given| given != 0)
        .unwrap_or(if space.has_datagrams_only() { UD } else { RC });
    if space != PortSpace::Ib && space.has_datagrams_only() != (qp_type == UD) {
        return Ok(Err(WRONG_QUEUE_PAIR_TYPE));
    }
    let hinted = |address: *mut Storage, len| {
        RawAddress(if len == 0 { ptr::null() } else { address.cast() }).copied()
    };
    let (source, destination) = (
        hinted(hints.ai_src_addr, hints.ai_src_len)?,
        hinted(hints.ai_dst_addr, hints.ai_dst_len)?,
    );
    let mut resolved = Resolved { flags: hints.ai_flags, qp_type, space, source, destination };
    if node.or(service).is_none() {
        return Ok(Ok(resolved));
    }
    Ok(look_up(node, service, &hints, qp_type).map(|mut found| {
        if hints.ai_flags & FAMILY != 0 && hints.ai_family == AF_IB {
            // A GID is written as an IPv6 address.
            let SocketAddress { host, service, .. } = found.address(space);
            found = SocketAddress::ib(host, space.service_id(service as u16), Pkey::DEFAULT).into();
        }
        *if hints.ai_flags & PASSIVE != 0 {
            &mut resolved.source
        } else {
            &mut resolved.destination
        } = found;
        resolved
    }))
}

impl Resolved {
    fn to_c(self) -> Result<*mut rdma_addrinfo> {
        let Self { source, destination, .. } = self;
        let info = malloc_copy(&[rdma_addrinfo {
            ai_flags: self.flags,
            ai_family: if destination.len() > 0 { destination } else { source }.family(),
            ai_qp_type: self.qp_type,
            ai_port_space: self.space as c_int,
            ai_src_len: source.len() as u32,
            ai_dst_len: destination.len() as u32,
            ..Default::default()
        }])?;
        let copy = |address: Storage| {
            if address.len() > 0 { malloc_copy(&[address]) } else { Ok(ptr::null_mut()) }
        };
        // SAFETY: `info` has just been allocated, and nothing else refers to it.
        let fill = || unsafe {
            (*info).ai_src_addr = copy(source)?;
            (*info).ai_dst_addr = copy(destination)?;
            Ok(info)
        };
        fill().inspect_err(|_| rdma_freeaddrinfo(info))
    }
}

entry! {
    control fn rdma_getaddrinfo(node: Text, service: Text, hints: Option<&rdma_addrinfo>, into: Out<*mut rdma_addrinfo>) -> Value {
        match resolve(node, service, hints)? {
            Ok(resolved) => given(into)?.write(resolved.to_c()?),
            Err(code) => return Ok(Value(code)),
        };
        Ok(Value(0))
    }

    data fn rdma_freeaddrinfo(first: *mut rdma_addrinfo) -> () {
        let mut next = first;
        while !next.is_null() {
            // SAFETY: each entry and all that it points at came from `malloc`, or is null.
            unsafe {
                let mut info = next.read();
                free(&mut next);
                [&mut info.ai_src_addr, &mut info.ai_dst_addr].into_iter().for_each(|address| free(address));
                [&mut info.ai_src_canonname, &mut info.ai_dst_canonname].into_iter().for_each(|name| free(name));
                [&mut info.ai_route, &mut info.ai_connect].into_iter().for_each(|data| free(data));
                next = info.ai_next;
            }
        }
        Ok(())
    }

    /// The lookup is synchronous, so its event is queued by the time that this call returns.
    control fn rdma_resolve_addrinfo(id: Object<Id>, node: Text, service: Text, hints: Option<&rdma_addrinfo>) -> Value {
        if hints.is_some_and(|hints| hints.ai_flags & BY_ADMINISTRATOR != 0) {
            return Err(Error::unsupported("resolving a service through the subnet administrator"));
        }
        let id = Held::new(id)?;
        let resolved = resolve(node, service, hints)?;
        lock(&id.state).resolved = resolved.ok();
        match resolved {
            Ok(_) => id.inner.post_event(CmEventKind::AddressInfoResolved, 0, 0)?,
            Err(_) => id.inner.post_event(CmEventKind::AddressInfoError, -libc::ENODATA, 0)?,
        }
        id.finish()
    }

    control fn rdma_query_addrinfo(id: Object<Id>, into: Out<*mut rdma_addrinfo>) -> Value {
        let resolved = lock(&id.get()?.state).resolved.ok_or(Error::invalid("no address has been resolved"))?;
        given(into)?.write(resolved.to_c()?);
        Ok(Value(0))
    }
}
