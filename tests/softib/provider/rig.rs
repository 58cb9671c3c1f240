//! Two ends of a reliable connection on a fabric of their own.

use std::sync::Arc;

use softib_provider::soft::Soft;
use softib_provider::*;
use softib_transport::{
    Access, Address, AttributeMask as Mask, Attributes, Completion, SendFlags, SendOpcode,
    SendWork, Sge, State, Status,
};
use softib_wire::{Lid, Mtu, Service};

use crate::support::{Sandbox, eventually};

pub const LEN: u32 = 4096;
pub const COMPLETIONS: u32 = 15;

pub struct End {
    pub context: Arc<dyn Context>,
    pub domain: Arc<dyn Pd>,
    pub channel: Arc<dyn Channel>,
    pub completions: Arc<dyn Cq>,
    pub shared_receives: Option<Arc<dyn Srq>>,
    pub queue_pair: Arc<dyn Qp>,
    /// Zero-based, over memory that is never freed.
    pub region: Box<dyn Mr>,
    start: *mut u8,
    pub lid: Lid,
}

impl End {
    /// It has its own attachment to the fabric, as a process would.
    pub fn new(sandbox: &Sandbox, device: usize, shares_receives: bool) -> Self {
        let provider = Soft::new(sandbox.fabric(), false);
        let context = provider.open(&provider.devices().unwrap()[device]).unwrap();
        let domain = context.clone().alloc_pd().unwrap();
        let channel = context.clone().create_channel().unwrap();
        let completions = context.clone().create_cq(COMPLETIONS, Some(channel.clone()), 1).unwrap();
        let size = QueueSize { depth: 32, sges: 1 };
        let shared_receives = shares_receives.then(|| domain.create_srq(size, 2).unwrap());
        let setup = QpSetup {
            service: Service::Rc,
            send_cq: completions.clone(),
            recv_cq: completions.clone(),
            srq: shared_receives.clone(),
            capacity: Capacity { send: size, receive: size, inline: 0 },
            signal_all: false,
            blocks_own_multicast: false,
            token: 3,
        };
        let start = vec![0u8; LEN as usize].leak().as_mut_ptr();
        let registration = Registration {
            address: start as u64,
            length: LEN.into(),
            access: Access::all(),
            flags: MrFlags::ZERO_BASED,
            ..Registration::default()
        };
        Self {
            queue_pair: domain.create_qp(setup).unwrap(),
            // SAFETY: the memory lasts for ever, and is used only while no request is in progress.
            region: unsafe { domain.register(registration) }.unwrap(),
            lid: context.port(1).unwrap().info().unwrap().lid,
            context,
            domain,
            channel,
            completions,
            shared_receives,
            start,
        }
    }

    pub fn address(&self) -> Address {
        Address { lid: self.lid, port: 1, ..Address::default() }
    }

    /// Takes the queue pair from Reset as far as `last`.
    pub fn connect(&self, peer: &Self, last: State) {
        let attributes = Attributes {
            address: peer.address(),
            access: Access::all(),
            destination: peer.queue_pair.number(),
            port: 1,
            mtu: Mtu::B1024,
            initiator_depth: 1,
            responder_depth: 1,
            timeout: 10,
            ..Attributes::default()
        };
        let path = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
        let retries = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY;
        let steps = [
            (State::Init, Mask::ACCESS_FLAGS | Mask::PORT | Mask::PKEY_INDEX),
            (State::ReadyToReceive, path | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER),
            (State::ReadyToSend, retries | Mask::MAX_QP_RD_ATOMIC | Mask::SQ_PSN),
        ];
        for (state, mask) in steps.into_iter().filter(|(state, _)| *state as u8 <= last as u8) {
            self.modify(Attributes { state, ..attributes }, mask | Mask::STATE);
        }
    }

    pub fn modify(&self, attributes: Attributes, mask: Mask) {
        self.queue_pair.modify(&attributes, mask).unwrap();
    }

    pub fn state(&self) -> State {
        self.queue_pair.query().unwrap().state
    }

    pub fn bytes(&self) -> Vec<u8> {
        // SAFETY: that many bytes are there, and no request is in progress.
        unsafe { std::slice::from_raw_parts(self.start, LEN as usize) }.to_vec()
    }

    pub fn fill(&self, byte: u8) {
        // SAFETY: as for reading them.
        unsafe { self.start.write_bytes(byte, LEN as usize) }
    }

    pub fn receive(&self) {
        let segments = [Sge { address: 0, length: LEN, key: self.region.lkey() }];
        match &self.shared_receives {
            Some(queue) => queue.post(9, &segments).unwrap(),
            None => self.queue_pair.post_receive(9, &segments).unwrap(),
        }
    }

    pub fn next_completion(&self) -> Completion {
        let mut found = None;
        eventually("a completion comes", || {
            self.completions.poll(1, &mut |completion| found = Some(*completion)).unwrap() == 1
        });
        found.unwrap()
    }

    /// Carries out one request between the start of this end's memory and `remote`.
    pub fn request(&self, opcode: SendOpcode, remote: Sge) -> Status {
        let work = SendWork {
            opcode,
            flags: SendFlags::SIGNALED,
            remote_address: remote.address,
            rkey: remote.key,
            ..SendWork::default()
        };
        let own = Sge { address: 0, length: remote.length, key: self.region.lkey() };
        // SAFETY: the request is not inline.
        unsafe { self.queue_pair.post_sends(&[Posting { work: &work, sges: &[own] }]) }.unwrap();
        self.next_completion().status
    }

    pub fn send(&self) -> Status {
        self.request(SendOpcode::Send, Sge { length: 8, ..Sge::default() })
    }

    /// The peer's completion is left in its queue.
    pub fn deliver(&self, peer: &Self) {
        peer.receive();
        assert_eq!(self.send(), Status::Success);
    }

    pub fn inject(&self, kind: EventKind, subject: u32) -> Result<()> {
        self.context.vendor_call(&vendor_request(kind, subject)).map(drop)
    }

    pub fn event_queue(
        &self,
        entries: u32,
        kind: EventQueueKind,
        mask: EventMask,
    ) -> Box<dyn EventQueue> {
        let queue = self.context.clone().create_event_queue(entries, kind).unwrap();
        queue.set_mapped(mask, true).unwrap();
        queue
    }
}

pub fn vendor_request(inject: EventKind, subject: u32) -> Vec<u8> {
    softib_device::protocol::Message::reply(&VendorRequest {
        subject,
        inject,
        padding: Default::default(),
    })
    .core
}

pub fn drain(queue: &dyn EventQueue) -> Vec<QueuedEvent> {
    std::iter::from_fn(|| queue.pop().unwrap()).collect()
}

pub struct Rig {
    pub a: End,
    pub b: End,
    pub sandbox: Sandbox,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(false, State::ReadyToSend)
    }

    pub fn with_shared_receives() -> Self {
        Self::with(true, State::ReadyToSend)
    }

    /// The arguments are for `b`.
    pub fn with(shares_receives: bool, state: State) -> Self {
        let sandbox = Sandbox::with_fabric();
        let (a, b) = (End::new(&sandbox, 0, false), End::new(&sandbox, 1, shares_receives));
        a.connect(&b, State::ReadyToSend);
        b.connect(&a, state);
        Self { a, b, sandbox }
    }
}
