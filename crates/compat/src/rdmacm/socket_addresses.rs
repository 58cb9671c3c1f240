//! `struct sockaddr`, for IPv4, IPv6 and InfiniBand.

use std::net::{SocketAddr, SocketAddrV6};

use softib_provider::cm::{Family, PortSpace, SocketAddress};
use softib_provider::{Errno, Error, Result};
use softib_wire::{Gid, Pkey};

use crate::entry::List;

pub const AF_IB: i32 = 27;

/// A `struct sockaddr *`, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct RawAddress(pub *const u8);

/// `struct sockaddr_storage`.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct Storage([u8; 128]);

impl Default for Storage {
    fn default() -> Self {
        Self([0; size_of::<Self>()])
    }
}

/// Each family, its number in C, and the size of its structure.
const FAMILIES: [(Family, i32, usize); 3] = [
    (Family::Ipv4, libc::AF_INET, 16),
    (Family::Ipv6, libc::AF_INET6, 28),
    (Family::Ib, AF_IB, 48),
];

/// The bits of a service id that say its port space, when it stands for a port.
const SPACE_BITS: u64 = !0xffff;

impl RawAddress {
    /// Copies the address. A null pointer or `AF_UNSPEC` gives an empty one.
    pub fn copied(self) -> Result<Storage> {
        let mut storage = Storage::default();
        let bytes = List::at(self.0);
        storage.0[..2].copy_from_slice(bytes.first(2).unwrap_or(&[0; 2]));
        let len = match (storage.family(), storage.len()) {
            (libc::AF_UNSPEC, _) => return Ok(storage),
            (family, 0) => {
                return Err(Error::new(
                    Errno::AFNOSUPPORT,
                    format!("{family} is not an address family of RDMA"),
                ));
            }
            (_, len) => len,
        };
        storage.0[..len].copy_from_slice(bytes.first(len)?);
        Ok(storage)
    }

    pub fn read(self, space: PortSpace) -> Result<SocketAddress> {
        Ok(self.copied()?.address(space))
    }
}

impl Storage {
    fn at<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[offset + index])
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// As a `struct sockaddr_storage`.
    pub fn whole(&self) -> [u8; 128] {
        self.0
    }

    pub fn family(&self) -> i32 {
        u16::from_ne_bytes(self.at(0)).into()
    }

    pub fn len(&self) -> usize {
        FAMILIES.iter().find(|(_, number, _)| *number == self.family()).map_or(0, |(.., len)| *len)
    }

    /// Parses the address. `space` completes a service id that gives only a port.
    pub fn address(&self, space: PortSpace) -> SocketAddress {
        let port = u16::from_be_bytes(self.at(2));
        match self.family() {
            libc::AF_INET => SocketAddr::from((self.at::<4>(4), port)).into(),
            libc::AF_INET6 => SocketAddr::V6(SocketAddrV6::new(
                self.at::<16>(8).into(),
                port,
                0,
                u32::from_ne_bytes(self.at(24)),
            ))
            .into(),
            AF_IB => {
                let (service, mask) =
                    (u64::from_be_bytes(self.at(24)), u64::from_be_bytes(self.at(32)));
                let service = if service & mask & SPACE_BITS == 0 {
                    space.service_id(service as u16)
                } else {
                    service
                };
                SocketAddress::ib(Gid(self.at(8)), service, Pkey(port))
            }
            _ => SocketAddress::default(),
        }
    }
}

impl From<SocketAddress> for Storage {
    fn from(address: SocketAddress) -> Self {
        let (host, port) = (&address.host.0, &(address.service as u16).to_be_bytes());
        let parts: &[(usize, &[u8])] = match address.family {
            Family::None => &[],
            Family::Ipv4 => &[(2, port), (4, &host[12..])],
            Family::Ipv6 => &[(2, port), (8, host), (24, &address.scope.to_ne_bytes())],
            Family::Ib => &[
                (2, &address.pkey.0.to_be_bytes()),
                (8, host),
                (24, &address.service.to_be_bytes()),
                (32, &[0xff; 8]),
            ],
        };
        let number = FAMILIES
            .iter()
            .find(|(family, ..)| *family == address.family)
            .map_or(0, |(_, number, _)| *number as u16);
        let mut storage = Self::default();
        storage.0[..2].copy_from_slice(&number.to_ne_bytes());
        parts.iter().for_each(|&(at, bytes)| storage.0[at..][..bytes.len()].copy_from_slice(bytes));
        storage
    }
}

#[test]
fn the_offsets_are_those_of_the_installed_headers() {
    let facts = [("sib_pkey", 2), ("sib_addr", 8), ("sib_sid", 24), ("sib_sid_mask", 32)];
    let facts =
        facts.map(|(field, offset)| (format!("offsetof(struct sockaddr_ib, {field})"), offset));
    softib_provider::abi::assert_in_c(
        "infiniband/ib.h",
        facts.into_iter().chain([("sizeof(struct sockaddr_ib)".into(), 48), ("AF_IB".into(), 27)]),
    );
    assert_eq!(std::mem::offset_of!(libc::sockaddr_in6, sin6_scope_id), 24);
}
