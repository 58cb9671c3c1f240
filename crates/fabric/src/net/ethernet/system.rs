//! The system calls for UDP that `rustix` lacks: batches, with what IP says of each datagram.

#![allow(
    unsafe_code,
    reason = "no library offers segmentation together with a traffic class and a hop limit"
)]

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketAddrAny, SocketFlags, SocketType};

use super::interfaces::errno;

/// The most messages in one call.
pub const BATCH: usize = 8;

/// The largest datagram, or run of them that the kernel takes or gives as one.
pub const MAX_RUN_LEN: usize = 65_507;

/// Room for three control messages of one integer each.
type Control = [u64; 9];

fn checked(outcome: c_int) -> Result<usize> {
    usize::try_from(outcome).map_err(|_| errno(std::io::Error::last_os_error()))
}

pub fn udp_socket(is_ipv4: bool) -> Result<OwnedFd> {
    let family = if is_ipv4 { AddressFamily::INET } else { AddressFamily::INET6 };
    rustix::net::socket_with(
        family,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )
}

pub fn set_option(socket: impl AsFd, level: c_int, name: c_int, value: c_int) -> Result<()> {
    // SAFETY: the kernel reads one integer.
    checked(unsafe {
        libc::setsockopt(
            socket.as_fd().as_raw_fd(),
            level,
            name,
            (&raw const value).cast(),
            size_of::<c_int>() as _,
        )
    })
    .map(drop)
}

/// Datagrams of `segment_len` bytes each, but for the last, that have the same headers.
#[derive(Clone, Copy)]
pub struct Run {
    pub peer: SocketAddr,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub segment_len: usize,
    pub len: usize,
}

/// The level of IP, and its options for the traffic class and the hop limit.
fn ip_options(peer: &SocketAddr) -> [c_int; 3] {
    if peer.is_ipv4() {
        [libc::IPPROTO_IP, libc::IP_TOS, libc::IP_TTL]
    } else {
        [libc::IPPROTO_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT]
    }
}

fn empty_message() -> libc::mmsghdr {
    // SAFETY: it is integers and pointers, for which zeros are valid.
    unsafe { std::mem::zeroed() }
}

/// Sends some of the runs, whose bytes follow one another in `bytes`, and returns how many.
pub fn send(socket: &OwnedFd, runs: &[Run], mut bytes: &[u8]) -> Result<usize> {
    let mut messages = [empty_message(); BATCH];
    let mut controls = [Control::default(); BATCH];
    let mut parts = [libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; BATCH];
    let peers: smallvec::SmallVec<[SocketAddrAny; BATCH]> =
        runs.iter().take(BATCH).map(|run| run.peer.into()).collect();
    for ((((run, peer), part), control), message) in
        runs.iter().zip(&peers).zip(&mut parts).zip(&mut controls).zip(&mut messages)
    {
        let own = bytes.split_off(..run.len).ok_or(Errno::INVAL)?;
        (part.iov_base, part.iov_len) = (own.as_ptr().cast_mut().cast(), own.len());
        let (header, [level, traffic_class, hop_limit]) =
            (&mut message.msg_hdr, ip_options(&run.peer));
        (header.msg_name, header.msg_namelen) = (peer.as_ptr().cast_mut().cast(), peer.addr_len());
        (header.msg_iov, header.msg_iovlen) = (part, 1);
        let options: [(_, _, &[u8]); 3] = [
            (level, traffic_class, &c_int::from(run.traffic_class).to_ne_bytes()),
            (level, hop_limit, &c_int::from(run.hop_limit.max(1)).to_ne_bytes()),
            (libc::SOL_UDP, libc::UDP_SEGMENT, &(run.segment_len as u16).to_ne_bytes()),
        ];
        header.msg_control = control.as_mut_ptr().cast();
        for (level, name, value) in &options[..if run.len > run.segment_len { 3 } else { 2 }] {
            // SAFETY: `Control` is aligned for these headers and has room for all three.
            unsafe {
                let option =
                    header.msg_control.byte_add(header.msg_controllen).cast::<libc::cmsghdr>();
                ((*option).cmsg_level, (*option).cmsg_type, (*option).cmsg_len) =
                    (*level, *name, libc::CMSG_LEN(value.len() as u32) as _);
                libc::CMSG_DATA(option).copy_from_nonoverlapping(value.as_ptr(), value.len());
                header.msg_controllen += libc::CMSG_SPACE(value.len() as u32) as usize;
            }
        }
    }
    // SAFETY: each message points at an address, bytes and options that outlive the call.
    checked(unsafe {
        libc::sendmmsg(socket.as_raw_fd(), messages.as_mut_ptr(), peers.len() as u32, 0)
    })
}

pub type Buffers = [[u8; BUFFER_LEN]; BATCH];
pub const BUFFER_LEN: usize = 1 << 16;

/// Fills some of the buffers with a run each.
pub fn receive(socket: &OwnedFd, buffers: &mut Buffers) -> Result<[Option<Run>; BATCH]> {
    let mut messages = [empty_message(); BATCH];
    let mut controls = [Control::default(); BATCH];
    let mut peers = [[0u64; 16]; BATCH];
    let mut parts = buffers
        .each_mut()
        .map(|buffer| libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() });
    for (((message, part), control), peer) in
        messages.iter_mut().zip(&mut parts).zip(&mut controls).zip(&mut peers)
    {
        let header = &mut message.msg_hdr;
        (header.msg_name, header.msg_namelen) = (peer.as_mut_ptr().cast(), size_of_val(peer) as _);
        (header.msg_iov, header.msg_iovlen) = (part, 1);
        (header.msg_control, header.msg_controllen) =
            (control.as_mut_ptr().cast(), size_of::<Control>() as _);
    }
    // SAFETY: each message points at buffers of the sizes that it states, which outlive the call.
    let count = checked(unsafe {
        libc::recvmmsg(
            socket.as_raw_fd(),
            messages.as_mut_ptr(),
            BATCH as u32,
            0,
            std::ptr::null_mut(),
        )
    })?;
    Ok(std::array::from_fn(|index| {
        let libc::mmsghdr { msg_hdr: header, msg_len } = messages[..count].get(index)?;
        // SAFETY: the kernel has written an address and control messages of the lengths that it
        // states. Each of those that were asked for holds a byte or an integer.
        unsafe {
            let peer =
                SocketAddrAny::read(header.msg_name.cast(), header.msg_namelen).try_into().ok()?;
            let (len, [level, traffic_class, hop_limit]) = (*msg_len as usize, ip_options(&peer));
            let mut run = Run { peer, traffic_class: 0, hop_limit: 0, segment_len: len, len };
            let mut next = libc::CMSG_FIRSTHDR(header);
            while let Some(option) = next.as_ref() {
                let data = libc::CMSG_DATA(next);
                let is_byte = option.cmsg_len == libc::CMSG_LEN(1) as usize;
                let value = if is_byte {
                    data.read().into()
                } else {
                    data.cast::<c_int>().read_unaligned()
                };
                match (option.cmsg_level, option.cmsg_type) {
                    (libc::SOL_UDP, libc::UDP_GRO) => run.segment_len = value as usize,
                    found if found == (level, traffic_class) => run.traffic_class = value as u8,
                    found if found == (level, hop_limit) => run.hop_limit = value as u8,
                    _ => {}
                }
                next = libc::CMSG_NXTHDR(header, next);
            }
            Some(run)
        }
    }))
}
