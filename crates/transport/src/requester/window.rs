//! How much a requester may have on its way through a network that drops what it cannot hold.

use softib_wire::Psn;

/// In packets.
const FIRST: u32 = 16;
const LARGEST: u32 = 256;

/// It is also how often an acknowledgement is asked for, so a full window always brings one.
pub const SMALLEST: u32 = 4;

/// It doubles with each round trip until the first sign of congestion, and after that grows by one.
#[derive(Debug)]
pub struct Window {
    packets: u32,
    threshold: u32,
    /// Packets acknowledged since it last grew.
    credit: u32,
    /// Signs about packets before this one are of the congestion that it has shrunk for already.
    calm_from: Option<Psn>,
}

impl Default for Window {
    fn default() -> Self {
        Self { packets: FIRST, threshold: LARGEST, credit: 0, calm_from: None }
    }
}

impl Window {
    pub fn packets(&self) -> u32 {
        self.packets
    }

    /// All before `reached` are acknowledged now, `count` of them newly.
    pub fn grow(&mut self, count: u32, reached: Psn) {
        self.calm_from.take_if(|calm| !reached.is_before(*calm));
        if self.packets < self.threshold {
            self.packets = self.threshold.min(self.packets + count);
        } else {
            self.credit += count;
            (self.packets, self.credit) = (
                LARGEST.min(self.packets + self.credit / self.packets),
                self.credit % self.packets,
            );
        }
    }

    /// For a loss or a notification. `frontier` is past all that has been sent.
    pub fn halve(&mut self, frontier: Psn) {
        if self.calm_from.is_none() {
            self.threshold = SMALLEST.max(self.packets / 2);
            (self.packets, self.credit, self.calm_from) = (self.threshold, 0, Some(frontier));
        }
    }

    /// For a timeout, after which nothing is known of the network.
    pub fn collapse(&mut self, frontier: Psn) {
        self.halve(frontier);
        self.packets = SMALLEST;
    }
}
