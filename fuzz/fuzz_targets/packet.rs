//! Any datagram is refused, or gives a packet that is the same once it is written and read again.

#![no_main]

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use softib_wire::roce::{self, Envelope, notification};
use softib_wire::{GlobalRoute, ICRC_LEN, Packet};

/// A write with immediate data, at the largest MTU.
const LONGEST_PACKET: usize = 32 + 4096;

fn check_envelope(address: IpAddr, datagram: &[u8]) {
    let (source, destination) = (address.into(), address.into());
    let route = GlobalRoute { source, destination, ..GlobalRoute::default() };
    let mut envelope = Envelope::new(route, roce::PORT);
    if let Some(packet) = envelope.open(datagram) {
        assert_eq!(envelope.crc(packet), datagram[datagram.len() - ICRC_LEN..]);
    }
    // Chance would seldom find a right CRC, so the bytes are given one, and an identification.
    if Packet::parse(datagram).is_ok() && datagram.len() <= LONGEST_PACKET {
        let word = u16::from_be_bytes([datagram[2], datagram[3]]);
        let identification = if envelope.is_ipv4() { word } else { 0 };
        let sender = Envelope { identification, ..envelope };
        let sealed = [datagram, &sender.crc(datagram)].concat();
        assert_eq!((envelope.open(&sealed), envelope), (Some(datagram), sender));
    }
    // A capture has damaged datagrams too.
    envelope.encode(datagram, &mut Vec::new());
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check_envelope(Ipv4Addr::LOCALHOST.into(), bytes);
    check_envelope(Ipv6Addr::LOCALHOST.into(), bytes);
    let is_notification = notification::parse(bytes).is_some();
    if let Ok(packet) = Packet::parse(bytes) {
        let mut again = Vec::new();
        packet.encode(&mut again);
        assert_eq!((again.len(), packet.encoded_len()), (bytes.len(), bytes.len()));
        assert_eq!(Packet::parse(&again), Ok(packet));
        assert!(!is_notification);
    }
});
