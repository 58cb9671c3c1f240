//! RoCEv2: the transport in UDP, with an invariant CRC that covers the IP and UDP headers too.

use std::sync::OnceLock;

use crate::{GlobalRoute, ICRC_LEN, Pkey, Qpn};

pub const PORT: u16 = 4791;

/// The most bytes of headers and CRC around a payload. Linux derives a port's MTU from this too.
pub const OVERHEAD: u32 = 96;

pub(crate) const UDP: u8 = 17;
pub(crate) const UDP_LEN: usize = 8;
pub(crate) const IPV4_LEN: usize = 20;
const BTH_LEN: usize = 12;
const DONT_FRAGMENT: [u8; 2] = [0x40, 0];

/// Explicit congestion notification (ECN), which is the low two bits of a traffic class.
pub mod ecn {
    pub const CAPABLE: u8 = 0b10;
    pub const CONGESTED: u8 = 0b11;
}

/// The Internet checksum. Of its two forms of zero, this gives all ones, which UDP needs.
fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(pair.get(1).copied().unwrap_or(0));
    let sum: u64 = parts.iter().flat_map(|part| part.chunks(2)).map(word).sum();
    ((0xffff - sum % 0xffff) as u16).to_be_bytes()
}

/// The IPv4 header for a UDP datagram of `length` bytes, including the UDP header.
pub(crate) fn ipv4_header(
    route: &GlobalRoute,
    length: usize,
    identification: u16,
) -> [u8; IPV4_LEN] {
    let mut header = [0; IPV4_LEN];
    header[..2].copy_from_slice(&[0x45, route.traffic_class]);
    header[2..4].copy_from_slice(&((IPV4_LEN + length) as u16).to_be_bytes());
    header[4..6].copy_from_slice(&identification.to_be_bytes());
    header[6..10].copy_from_slice(&[DONT_FRAGMENT[0], DONT_FRAGMENT[1], route.hop_limit, UDP]);
    header[12..16].copy_from_slice(&route.source.0[12..]);
    header[16..].copy_from_slice(&route.destination.0[12..]);
    let sum = checksum(&[&header]);
    header[10..12].copy_from_slice(if sum == [0xff; 2] { &[0; 2] } else { &sum });
    header
}

/// The invariant CRC of `masked_route` and `packet`. The caller masks the route's variant fields,
/// and this masks the BTH's congestion bits.
pub(crate) fn invariant_crc(masked_route: &[u8], packet: &[u8]) -> u32 {
    let mut start = [0; 80];
    let mut crc = crc32fast::Hasher::new();
    let (base, rest) = packet.split_at(BTH_LEN.min(packet.len()));
    let len = masked_route.len() + base.len();
    start[..masked_route.len()].copy_from_slice(masked_route);
    start[masked_route.len()..len].copy_from_slice(base);
    start[masked_route.len() + 4] = 0xff;
    crc.update(&start[..len]);
    crc.update(rest);
    crc.finalize()
}

/// Appends a packet as RoCE v1 has it after the Ethernet header: a GRH, the packet and its CRC.
pub fn encode_v1(route: &GlobalRoute, packet: &[u8], out: &mut Vec<u8>) {
    let invariant =
        GlobalRoute { traffic_class: 0xff, flow_label: 0xf_ffff, hop_limit: 0xff, ..*route };
    let masked = [&[0xff; 8][..], &invariant.encode(packet.len())].concat();
    out.extend(route.encode(packet.len()));
    out.extend(packet);
    out.extend(invariant_crc(&masked, packet).to_le_bytes());
}

/// Arithmetic modulo the CRC's polynomial. A word's highest bit is the lowest power.
mod polynomial {
    const DIVISOR: u32 = 0xedb8_8320;
    pub const ONE: u32 = 1 << 31;

    pub fn divided_by_x(value: u32) -> u32 {
        if value & ONE == 0 { value << 1 } else { (value ^ DIVISOR) << 1 | 1 }
    }

    pub fn product(a: u32, mut b: u32) -> u32 {
        (0..32).fold(0, |sum, power| {
            let term = b & (a >> (31 - power) & 1).wrapping_neg();
            b = b >> 1 ^ DIVISOR & (b & 1).wrapping_neg();
            sum ^ term
        })
    }
}

/// Finds the change to one word that alters the CRC by `difference`. That word is the first of the
/// last `words` words that the CRC covers.
fn cause_of(difference: u32, words: usize) -> Option<[u8; 4]> {
    static INVERSES: OnceLock<Vec<u32>> = OnceLock::new();
    let inverses = INVERSES.get_or_init(|| {
        let next =
            |&power: &u32| Some((0..32).fold(power, |power, _| polynomial::divided_by_x(power)));
        std::iter::successors(Some(polynomial::ONE), next)
            .take((4096 + OVERHEAD as usize) / 4 + 1)
            .collect()
    });
    Some(polynomial::product(difference, *inverses.get(words)?).to_le_bytes())
}

/// The IP and UDP headers of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub route: GlobalRoute,
    pub source_port: u16,
    /// The identification field of the IPv4 header.
    pub identification: u16,
}

impl Envelope {
    pub fn new(route: GlobalRoute, source_port: u16) -> Self {
        Self { route: GlobalRoute { over_udp: true, ..route }, source_port, identification: 0 }
    }

    pub fn is_ipv4(&self) -> bool {
        self.route.destination.ip().is_ipv4()
    }

    fn udp_header(&self, datagram_len: usize, checksum: [u8; 2]) -> [[u8; 2]; 4] {
        [
            self.source_port.to_be_bytes(),
            PORT.to_be_bytes(),
            ((UDP_LEN + datagram_len) as u16).to_be_bytes(),
            checksum,
        ]
    }

    /// The CRC that is to follow `packet`.
    pub fn crc(&self, packet: &[u8]) -> [u8; ICRC_LEN] {
        // Ones stand for the local route header that RoCE lacks, and for all that a router may change.
        let mut masked = [0xff; 8 + GlobalRoute::LEN + UDP_LEN];
        let route = GlobalRoute {
            traffic_class: 0xff,
            flow_label: 0xf_ffff,
            hop_limit: 0xff,
            ..self.route
        };
        let end = if self.is_ipv4() {
            masked[8..28].copy_from_slice(&ipv4_header(
                &route,
                UDP_LEN + packet.len() + ICRC_LEN,
                self.identification,
            ));
            masked[18..20].fill(0xff);
            8 + IPV4_LEN
        } else {
            masked[8..48].copy_from_slice(&route.encode(packet.len()));
            8 + GlobalRoute::LEN
        };
        masked[end..][..UDP_LEN]
            .copy_from_slice(self.udp_header(packet.len() + ICRC_LEN, [0xff; 2]).as_flattened());
        invariant_crc(&masked[..end + UDP_LEN], packet).to_le_bytes()
    }

    /// Returns the packet in a UDP datagram, if its invariant CRC is right.
    ///
    /// A socket does not report the IPv4 identification field, which the CRC covers. But the CRC is
    /// linear, so a mismatch reveals what the identification and the flags must have been. Flags
    /// other than "do not fragment" mean that the packet is damaged. Otherwise
    /// `self.identification` is filled in.
    pub fn open<'a>(&mut self, datagram: &'a [u8]) -> Option<&'a [u8]> {
        let (packet, &found) =
            datagram.split_last_chunk().filter(|(packet, _)| packet.len() >= BTH_LEN)?;
        let difference = u32::from_le_bytes(found) ^ u32::from_le_bytes(self.crc(packet));
        if difference != 0 {
            let words = (IPV4_LEN - 4 + UDP_LEN + packet.len()) / 4;
            let [high, low, 0, 0] = cause_of(difference, words)
                .filter(|_| self.is_ipv4() && packet.len().is_multiple_of(4))?
            else {
                return None;
            };
            self.identification ^= u16::from_be_bytes([high, low]);
        }
        Some(packet)
    }

    /// Appends both headers and `datagram`, as they are on the wire.
    pub fn encode(&self, datagram: &[u8], out: &mut Vec<u8>) {
        let route = &self.route;
        let udp = self.udp_header(datagram.len(), [0; 2]);
        // IPv4 may do without the UDP checksum, and RoCE does.
        let sum = if self.is_ipv4() {
            out.extend(ipv4_header(route, UDP_LEN + datagram.len(), self.identification));
            [0; 2]
        } else {
            // A datagram from the network may be too short to hold even a CRC.
            let mut header = route.encode(0);
            header[4..6].copy_from_slice(&udp[2]);
            out.extend(header);
            checksum(&[
                &route.source.0,
                &route.destination.0,
                &udp[2],
                &[0, UDP],
                udp.as_flattened(),
                datagram,
            ])
        };
        out.extend(self.udp_header(datagram.len(), sum).as_flattened());
        out.extend(datagram);
    }
}

/// A congestion notification packet, by which a receiver says that a switch has marked its traffic.
pub mod notification {
    use super::*;

    const OPCODE: u8 = 0x81;
    const LEN: usize = BTH_LEN + 16;

    pub fn encode(pkey: Pkey, destination: Qpn) -> [u8; LEN] {
        const BACKWARD_CONGESTION: u32 = 1 << 30;
        let mut packet = [0; LEN];
        packet[0] = OPCODE;
        packet[2..4].copy_from_slice(&pkey.0.to_be_bytes());
        packet[4..8].copy_from_slice(&(BACKWARD_CONGESTION | destination.get()).to_be_bytes());
        packet
    }

    /// The QP that is to slow down, if `packet` is a congestion notification.
    pub fn parse(packet: &[u8]) -> Option<Qpn> {
        let &[OPCODE, _, _, _, _, high, middle, low, ..] = packet else { return None };
        (packet.len() == LEN).then(|| Qpn::new(u32::from_be_bytes([0, high, middle, low])))
    }
}
