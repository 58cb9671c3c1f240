//! Unreliable datagrams.

use softib_access::*;

use super::rig::*;
use crate::on_fabric;

const ROOM: usize = Buffer::DATAGRAM_HEADER + 16;

#[test]
fn a_datagram_comes_without_its_header_and_can_be_answered() {
    on_fabric(|site| {
        let [mut near, mut far] = ends(&site.fabric, &for_datagrams());
        far.receive(0, ROOM);
        let there = near.vector_to(&far);
        near.run(Request::send(near.buffer(b"ping")).to(&there).immediate(5)).outcome.unwrap();
        let received = far.completions.soon();
        assert_eq!(received.immediate(), Some(5));
        let sender = far.queue_pair.sender_of(&received).unwrap();
        assert_eq!(sender.queue_pair, near.queue_pair.number());

        // The buffer is sent on as it came.
        near.receive(0, ROOM);
        let back = far.domain.create_address_vector(sender).unwrap();
        far.run(Request::send(received.into_buffer().unwrap()).to(&back)).outcome.unwrap();
        assert_eq!(&near.completions.soon().into_buffer().unwrap()[..], b"ping");
    });
}

#[test]
fn a_datagram_with_the_wrong_key_is_dropped_until_its_vector_is_changed() {
    on_fabric(|site| {
        let [mut near, mut far] = ends(&site.fabric, &for_datagrams());
        far.receive(0, ROOM);
        let mut vector = near.vector_to(&far);
        let right = vector.destination();
        for (qkey, message) in [(right.qkey + 1, b"wrong"), (right.qkey, b"right")] {
            vector.set_destination(Destination::new(right.path, right.queue_pair, qkey)).unwrap();
            near.run(Request::send(message).to(&vector)).outcome.unwrap();
        }
        assert_eq!(&far.completions.soon().into_buffer().unwrap()[..], b"right");

        let nowhere = Destination::new(right.path.port(9), 1, 1);
        invalid(vector.set_destination(nowhere), "");
        assert_eq!((vector.destination(), vector.domain()), (right, &near.domain));
    });
}
