//! The codec against traffic recorded between two Linux Soft-RoCE hosts.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use pcap_file::pcap::PcapReader;
use softib_wire::{ICRC_LEN, Nak, Operation, Packet, Position, Psn, RnrDelay, Service, Syndrome};

/// Ethernet, IPv4 without options, and UDP.
const ENVELOPE: usize = 14 + 20 + 8;

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/captures")
}

fn recorded(name: impl AsRef<Path>) -> Vec<Vec<u8>> {
    let mut reader = PcapReader::new(File::open(folder().join(name)).unwrap()).unwrap();
    let mut packets = Vec::new();
    while let Some(frame) = reader.next_packet() {
        let frame = frame.unwrap().data;
        packets.push(frame[ENVELOPE..frame.len() - ICRC_LEN].to_vec());
    }
    packets
}

fn all_recorded() -> Vec<Vec<u8>> {
    let mut names: Vec<_> = fs::read_dir(folder()).unwrap().map(|e| e.unwrap().path()).collect();
    names.sort();
    names.into_iter().flat_map(recorded).collect()
}

fn encoded(packet: &Packet<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.encode(&mut bytes);
    assert_eq!(bytes.len(), packet.encoded_len());
    bytes
}

#[test]
fn every_recorded_packet_encodes_back_byte_for_byte() {
    let packets = all_recorded();
    assert!(packets.len() > 90);
    for bytes in packets {
        assert_eq!(encoded(&Packet::parse(&bytes).unwrap()), bytes);
    }
}

#[test]
fn a_segmented_read_is_understood() {
    let packets = recorded("rc-send-write-read.pcap");
    let parsed: Vec<_> = packets.iter().map(|bytes| Packet::parse(bytes).unwrap()).collect();
    let [request, first, middle, last] = parsed[24..28] else { panic!("four packets") };
    assert_eq!(request.headers.opcode.operation(), Operation::Read);
    assert_eq!(request.headers.psn, Psn::new(271));
    let responses = [first, middle, last];
    assert_eq!(
        responses.map(|packet| packet.headers.opcode.position()),
        [Position::First, Position::Middle, Position::Last]
    );
    let received: usize = responses.iter().map(|packet| packet.payload.len()).sum();
    assert_eq!(received, request.headers.length as usize);
}

#[test]
fn refusals_are_understood() {
    let syndrome = |name| Packet::parse(&recorded(name)[1]).unwrap().headers.syndrome;
    assert_eq!(syndrome("rc-access-nak.pcap"), Syndrome::Nak(Nak::RemoteAccess));
    assert_eq!(syndrome("rc-rnr-nak.pcap"), Syndrome::ReceiverNotReady(RnrDelay::new(0)));
}

#[test]
fn management_datagrams_carry_the_well_known_qkey() {
    let packets = recorded("cm-reject.pcap");
    let Packet { headers, payload } = Packet::parse(&packets[0]).unwrap();
    assert_eq!(headers.opcode.service(), Service::Ud);
    assert_eq!((headers.qkey, headers.source.get(), payload.len()), (0x8001_0000, 1, 256));
}

#[test]
fn a_damaged_packet_is_refused_or_survives_a_round_trip() {
    let mut random = fastrand::Rng::with_seed(1);
    let packets = all_recorded();
    for _ in 0..100_000 {
        let mut bytes = random.choice(&packets).unwrap().clone();
        let at = random.usize(..bytes.len().min(40));
        bytes[at] = random.u8(..);
        if random.bool() {
            bytes.truncate(random.usize(..bytes.len()));
        }
        if let Ok(packet) = Packet::parse(&bytes) {
            assert_eq!(Packet::parse(&encoded(&packet)), Ok(packet));
        }
    }
}
