//! A send queue passes between its poster and the engine, and the doorbell wakes the daemon.

use std::cell::Cell;
use std::rc::Rc;

use softib_device::protocol::{Handle, QueueSize};
use softib_models::check;
use softib_models::shared::{Arena, Body, Need, Posted, ProcessBlock, SendQueue, Takeover};
use softib_transport::{SendWork, State};

use crate::{Watched, spawn};

const LINK: Handle = Handle(7);

struct QueuePair {
    sends: SendQueue,
    entries: [Watched<bool>; 2],
    /// Stands for all that the holder of the path may touch.
    carried_out: Watched<u32>,
    /// The poster's own note.
    rang: Cell<bool>,
}

impl QueuePair {
    fn granted() -> Rc<Self> {
        let size = QueueSize { depth: 2, segments: 1 };
        let sends = SendQueue::open(&Arena::create().unwrap().queues, 0, size, 0).unwrap();
        sends.grant(1);
        Rc::new(Self {
            sends,
            entries: Default::default(),
            carried_out: Watched::new(0),
            rang: false.into(),
        })
    }

    fn carry_out(&self, ticket: u32) {
        assert_eq!(self.carried_out.replace(ticket + 1), ticket, "each once, and in order");
    }

    fn push(&self, ticket: u32) {
        self.entries[ticket as usize].set(true);
        self.sends.push(ticket, &SendWork::default(), Body::Segments(&[]));
    }

    /// `None` if the path is closed.
    fn attempt(&self, ticket: u32, advance: fn(&SendQueue, u32)) -> Option<()> {
        let generation = self.sends.open_generation()?;
        let entered = self.sends.enter(generation, LINK);
        if entered && self.sends.taken() == ticket {
            self.carry_out(ticket);
            advance(&self.sends, ticket);
        }
        let rings = !self.sends.leave(generation) && self.sends.ask(Need::Run);
        self.rang.set(self.rang.get() | rings);
        entered.then_some(())
    }

    /// Returns whether the doorbell is to be rung.
    fn post(&self, ticket: u32) -> bool {
        if self.sends.taken() != ticket || self.attempt(ticket, SendQueue::bypass).is_none() {
            self.push(ticket);
            let (oldest, is_asked) = (self.sends.taken(), self.sends.is_asked(Need::Run));
            let advance = |sends: &SendQueue, ticket| sends.set_taken(ticket + 1);
            if oldest != ticket || is_asked || self.attempt(ticket, advance).is_none() {
                self.rang.set(self.rang.get() | self.sends.ask(Need::Run));
            }
        }
        self.rang.take()
    }

    /// One turn of the daemon. Returns whether it got the path, which it then gives back.
    fn run_engine(&self) -> bool {
        self.sends.dismiss(Need::Run);
        if let Takeover::Busy(link) = self.sends.take_over() {
            assert_eq!(link, LINK);
            return false;
        }
        while self.sends.backlog() as i32 > 0 {
            let ticket = self.sends.taken();
            assert!(self.entries[ticket as usize].get());
            assert!(self.sends.read(ticket, &mut Posted::empty()));
            self.carry_out(ticket);
            self.sends.set_taken(ticket + 1);
        }
        self.sends.grant(1);
        true
    }
}

#[test]
fn each_request_is_carried_out_once_and_in_order_whoever_has_the_path() {
    check(Some(4), || {
        let queue_pair = QueuePair::granted();
        let poster = spawn(&queue_pair, |queue_pair| queue_pair.post(0) | queue_pair.post(1));
        let had_path = queue_pair.run_engine();
        let rang = poster.join().unwrap();
        assert!(had_path || rang, "a daemon that waits for the path is woken");
        assert!(!rang || queue_pair.run_engine());
        assert_eq!(queue_pair.carried_out.get(), 2);
    });
}

/// The engine has the path, and a need from an earlier request is still set.
#[test]
fn a_request_is_seen_by_the_turn_under_way_or_rings_for_another() {
    check(None, || {
        let queue_pair = QueuePair::granted();
        assert!(queue_pair.sends.ask(Need::Run) && queue_pair.sends.take_over() == Takeover::Done);
        let poster = spawn(&queue_pair, |queue_pair| queue_pair.post(0));
        queue_pair.run_engine();
        assert!(poster.join().unwrap() || queue_pair.carried_out.get() == 1);
    });
}

#[test]
fn a_request_is_seen_by_a_change_of_state_or_sees_it() {
    check(None, || {
        let queue_pair = QueuePair::granted();
        let poster = spawn(&queue_pair, |queue_pair| {
            queue_pair.push(0);
            queue_pair.sends.state()
        });
        queue_pair.sends.set_state(State::Error);
        let flushed = queue_pair.sends.backlog();
        assert!(poster.join().unwrap() == State::Error || flushed == 1);
    });
}

/// One bell is ringing already, and its neighbour in the same word begins to.
#[test]
fn a_bell_is_heard_at_once_or_wakes_the_daemon_again() {
    check(None, || {
        let block = Rc::new(ProcessBlock::open(&Arena::create().unwrap().queues, 0).unwrap());
        assert!(block.ring(0));
        let poster = spawn(&block, |block| block.ring(1));
        let mut heard = block.answer();
        assert!(poster.join().unwrap());
        heard.extend(block.answer());
        assert_eq!(heard, [0, 1]);
    });
}
