//! What the kernel says of network interfaces and routes.

use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::OwnedFd;

use nix::net::if_::InterfaceFlags;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use softib_device::{Errno, Error, Result};
use softib_wire::{Gid, Mtu, roce};

use super::system;
use crate::subnet::{Attachment, GID_TABLE_LEN};

#[derive(Default)]
pub struct Interface {
    pub index: u32,
    pub hardware_address: [u8; 6],
    pub addresses: Vec<Gid>,
    /// `None` if it is down, or too small for any packet.
    pub mtu: Option<Mtu>,
}

pub fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

impl Interface {
    pub fn read(name: &str) -> Result<Self> {
        let all = nix::ifaddrs::getifaddrs()
            .map_err(|error| Error::during("list the network interfaces")(errno(error.into())))?;
        let (mut found, mut is_up, mut others) = (Self::default(), false, Vec::new());
        for entry in all {
            // An IPv4 address may have a label, which is the interface's name, a colon and more.
            let (is_own, address) =
                (entry.interface_name.split(':').next() == Some(name), entry.address.as_ref());
            match address.and_then(|address| address.as_link_addr()) {
                Some(link) if is_own => found.hardware_address = link.addr().unwrap_or_default(),
                _ if !is_own => others.push(entry.interface_name),
                _ => {}
            }
            if is_own {
                is_up = entry.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING);
                let ipv4 =
                    address.and_then(|address| Some(IpAddr::from(address.as_sockaddr_in()?.ip())));
                found.addresses.extend(
                    ipv4.or(
                        address.and_then(|address| Some(address.as_sockaddr_in6()?.ip().into()))
                    )
                    .map(Gid::from),
                );
            }
        }
        let Ok((index, size)) = system::index_and_mtu(name) else {
            others.sort();
            others.dedup();
            return Err(Error::new(
                Errno::NODEV,
                format!("there is no network interface {name:?}; there are {others:?}"),
            ));
        };
        let fitting = (1..=5)
            .rev()
            .filter_map(Mtu::from_code)
            .find(|mtu| mtu.bytes() + roce::OVERHEAD <= size);
        Ok(Self { index, mtu: fitting.filter(|_| is_up), ..found })
    }

    /// From the Ethernet address as EUI-64 has it, or else from the first IP address.
    pub fn guid(&self) -> u64 {
        let [.., u, v, w, x, y, z] = self.addresses.first().copied().unwrap_or_default().0;
        let [a, b, c, d, e, f] = Some(self.hardware_address)
            .filter(|address| *address != [0; 6])
            .unwrap_or([u & !2, v, w, x, y, z]);
        u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])
    }
}

fn is_link_local(gid: Gid) -> bool {
    matches!(gid.ip(), IpAddr::V6(address) if address.is_unicast_link_local())
}

/// An address keeps its place for as long as it is there, since queue pairs know it by that.
pub fn gid_table(old: [Gid; GID_TABLE_LEN], addresses: &[Gid]) -> [Gid; GID_TABLE_LEN] {
    let (none, mut table) = (
        Gid::default(),
        old.map(|gid| if addresses.contains(&gid) { gid } else { Gid::default() }),
    );
    let main = addresses
        .iter()
        .copied()
        .min_by_key(|&gid| (!gid.ip().is_ipv4(), is_link_local(gid)))
        .unwrap_or(none);
    let first = addresses.iter().copied().find(|&gid| is_link_local(gid)).unwrap_or(main);
    // The main address only stands in there until the link comes up and has one of its own.
    if is_link_local(first) && !is_link_local(table[0]) {
        table[0] = none;
    }
    for (index, gid) in
        [(0, first), (Attachment::MAIN_INDEXES[0], main), (Attachment::MAIN_INDEXES[1], main)]
    {
        table[index] = if table[index] == none { gid } else { table[index] };
    }
    for &gid in addresses {
        if !table.contains(&gid)
            && let Some(free) = table.iter_mut().find(|slot| **slot == none)
        {
            *free = gid;
        }
    }
    table
}

pub fn socket_address(gid: Gid, port: u16, interface: u32) -> SocketAddr {
    match gid.ip() {
        IpAddr::V6(address) => SocketAddrV6::new(address, port, 0, interface).into(),
        address => SocketAddr::new(address, port),
    }
}

/// The address from which the kernel would send to `destination`, if it has a route. Nothing is sent.
pub fn source_towards(source: Option<Gid>, destination: Gid, interface: u32) -> Result<Gid> {
    let anywhere =
        if destination.ip().is_ipv4() { IpAddr::from([0; 4]).into() } else { Gid::default() };
    let source = source.unwrap_or(anywhere);
    if source.ip().is_ipv4() != destination.ip().is_ipv4() || destination.ip().is_unspecified() {
        return Err(Error::invalid(format!(
            "there can be no path from {} to {}",
            source.ip(),
            destination.ip()
        )));
    }
    let route = || {
        let socket = UdpSocket::bind(socket_address(source, 0, interface))?;
        socket.connect(socket_address(destination, roce::PORT, interface))?;
        socket.local_addr()
    };
    route()
        .map(|local| local.ip().into())
        .map_err(errno)
        .map_err(Error::during(format_args!("find a route to {}", destination.ip())))
}

/// A socket that becomes readable when any interface or address changes.
pub fn watch() -> Result<OwnedFd> {
    const GROUPS: u32 =
        (libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR) as u32;
    rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )
    .and_then(|socket| {
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, GROUPS)).map(|()| socket)
    })
    .map_err(Error::during("watch the network interfaces"))
}
