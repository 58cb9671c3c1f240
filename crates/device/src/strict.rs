//! What `--strict` may do, and the seeded choices by which the daemon and the library do it.

use std::time::Duration;

use fastrand::Rng;
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

/// Set to a seed, it turns `--strict` on for a program.
pub const SEED_VARIABLE: &str = "SOFTIB_STRICT";
/// Set to `1` as well, it adds `--strict-memory-order`.
pub const MEMORY_ORDER_VARIABLE: &str = "SOFTIB_STRICT_MEMORY_ORDER";

/// How unkind a process's adapters are to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Strictness {
    seed: u64,
    is_on: bool,
    /// Every region is treated as one with relaxed ordering.
    pub reorders_memory: bool,
    padding: [u8; 6],
}

impl Strictness {
    pub fn new(seed: Option<u64>, reorders_memory: bool) -> Self {
        let is_on = seed.is_some();
        let reorders_memory = is_on && reorders_memory;
        Self { seed: seed.unwrap_or(0), is_on, reorders_memory, padding: Default::default() }
    }

    /// `None` without `--strict`.
    pub fn seed(self) -> Option<u64> {
        self.is_on.then_some(self.seed)
    }

    pub fn dice(self) -> Option<Dice> {
        self.seed().map(Dice)
    }
}

/// A liberty that the specification leaves to an adapter, and that `--strict` takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    LateStart,
    LateCompletion,
    ShortPoll,
    EarlyMessage,
    LateEstablished,
    HiddenData,
    UnfencedRead,
    WriteOrder,
    ReadDepth,
    ExactCapacity,
    SilentArming,
    SpuriousEvent,
    UndefinedFields,
}

impl Rule {
    pub const ALL: [Self; 13] = [
        Self::LateStart,
        Self::LateCompletion,
        Self::ShortPoll,
        Self::EarlyMessage,
        Self::LateEstablished,
        Self::HiddenData,
        Self::UnfencedRead,
        Self::WriteOrder,
        Self::ReadDepth,
        Self::ExactCapacity,
        Self::SilentArming,
        Self::SpuriousEvent,
        Self::UndefinedFields,
    ];

    /// Reports carry this name, so it never changes.
    pub fn name(self) -> String {
        heck::AsKebabCase(format!("{self:?}")).to_string()
    }

    /// What the rule does to a program, as a clause.
    pub fn effect(self) -> &'static str {
        match self {
            Self::LateStart => "a request was started, and its buffer read, well after its post",
            Self::LateCompletion => "a completion was held back, and other queues' could pass it",
            Self::ShortPoll => "a poll returned fewer completions than were there",
            Self::EarlyMessage => "the post of a receive was slow, so a message could come first",
            Self::LateEstablished => "ESTABLISHED came late, so a message could come first",
            Self::HiddenData => "a receive's or read's buffer held garbage until it was polled",
            Self::UnfencedRead => "a request without IBV_SEND_FENCE overtook an earlier read",
            Self::WriteOrder => "the bytes of RDMA writes became visible out of order",
            Self::ReadDepth => "a read or atomic was sent before the one before it was answered",
            Self::ExactCapacity => "a post failed for lack of room that was not asked for",
            Self::SilentArming => "arming raised no event for a completion that was there already",
            Self::SpuriousEvent => "an event was raised for a completion that had been polled",
            Self::UndefinedFields => {
                "an error completion had garbage but for wr_id, status, qp_num and vendor_err"
            }
        }
    }
}

/// A queue's first requests get the worst treatment, since many programs post only a few. Later
/// ones get little enough that bulk transfers keep their speed.
const YOUTH: u32 = 32;

/// Choices that depend only on the seed, on whose they are, and on the request. So they are the
/// same in each run, however threads and processes are scheduled.
#[derive(Clone, Copy, Debug)]
pub struct Dice(u64);

impl Dice {
    /// Independent dice for one of many, such as a process's QPs.
    pub fn of(self, who: u32) -> Self {
        Self(Rng::with_seed(Rng::with_seed(self.0).u64(..) ^ u64::from(who)).u64(..))
    }

    /// The source of the choices that `rule` makes for a queue's request number `ordinal`.
    pub fn roll(self, rule: Rule, ordinal: u32) -> Rng {
        Rng::with_seed(self.of(rule as u32).of(ordinal).0)
    }

    /// Whether `rule` applies: to three early requests in four, and later to one in `rarity`.
    pub fn strikes(self, rule: Rule, ordinal: u32, rarity: u32) -> bool {
        let mut random = self.roll(rule, ordinal);
        if ordinal < YOUTH { random.u32(..4) > 0 } else { random.u32(..rarity) == 0 }
    }

    /// How long `rule` holds a request up. It is [`Dice::LONGEST_DELAY`] at most.
    pub fn delay(self, rule: Rule, ordinal: u32) -> Duration {
        let mut random = self.roll(rule, ordinal);
        let microseconds = match (ordinal < YOUTH, random.u32(..512)) {
            (true, 0..128) => 2000..Self::LONGEST_DELAY.as_micros() as u64,
            (true, _) => 200..1000,
            (false, 0) => 500..2000,
            (false, 1..128) => 1..100,
            (false, _) => 0..1,
        };
        Duration::from_micros(random.u64(microseconds))
    }

    pub const LONGEST_DELAY: Duration = Duration::from_millis(10);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_choice_depends_on_the_seed_the_queue_and_the_request_alone() {
        let delays = |seed, queue| -> Vec<_> {
            (0..100).map(|index| Dice(seed).of(queue).delay(Rule::LateStart, index)).collect()
        };
        assert_eq!(delays(1, 0), delays(1, 0));
        assert!(delays(1, 0) != delays(2, 0) && delays(1, 0) != delays(1, 1));
        assert!(delays(1, 0)[..YOUTH as usize].iter().all(|delay| !delay.is_zero()));
    }

    #[test]
    fn rules_are_listed_in_order_and_keep_their_names() {
        assert!(Rule::ALL.iter().enumerate().all(|(index, &rule)| rule as usize == index));
        assert_eq!(
            Rule::ALL.map(Rule::name).join(" "),
            "late-start late-completion short-poll early-message late-established hidden-data \
             unfenced-read write-order read-depth exact-capacity silent-arming spurious-event \
             undefined-fields"
        );
    }
}
