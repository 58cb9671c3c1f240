//! The form of the messages of `--explain`, which both the daemon and the library write.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// Set to `1`, it turns explanations on for a program.
pub const EXPLAIN_VARIABLE: &str = "SOFTIB_EXPLAIN";

/// Of messages on one topic, this many different ones are shown.
const INSTANCES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// Correct programs do this too.
    Note,
    /// A packet had no effect, and no program was told.
    Dropped,
    /// A request, a queue or a connection has failed.
    Error,
    /// A bug that has not failed anything, and may on hardware.
    Warning,
}

#[derive(Clone, Debug)]
pub struct Explanation {
    pub level: Level,
    pub what: String,
    pub why: String,
    /// Empty if there is nothing to change.
    pub fix: String,
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "softib: {}: {}", format!("{:?}", self.level).to_lowercase(), self.what)?;
        let lines = [("why", &self.why), ("fix", &self.fix)];
        lines
            .iter()
            .filter(|(_, text)| !text.is_empty())
            .try_for_each(|(label, text)| writeln!(f, "  {label}: {text}"))
    }
}

#[derive(Default)]
struct Topic {
    first: String,
    instances: Vec<u64>,
    folded: u64,
    reported: u64,
}

impl Topic {
    fn summary(&mut self) -> Option<String> {
        (std::mem::replace(&mut self.reported, self.folded) != self.folded)
            .then(|| format!("softib: note: {} more like \"{}\"\n", self.folded, self.first))
    }
}

/// Folds repeats. They are counted at each power of ten from 1,000 on, and at the end.
#[derive(Default)]
pub struct Folder(BTreeMap<u64, Topic>);

impl Folder {
    /// The text to show, if any. Topics must be few: they name a rule, and an instance its object.
    pub fn offer(
        &mut self,
        topic: impl Hash,
        instance: impl Hash,
        make: impl FnOnce() -> Explanation,
    ) -> Option<String> {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let (topic, instance) =
            (self.0.entry(hasher.hash_one(topic)).or_default(), hasher.hash_one(instance));
        if topic.instances.len() == INSTANCES || topic.instances.contains(&instance) {
            topic.folded += 1;
            let is_round = topic.folded >= 1000 && topic.folded == 10u64.pow(topic.folded.ilog10());
            return is_round.then(|| topic.summary()).flatten();
        }
        let explanation = make();
        if topic.instances.is_empty() {
            topic.first.clone_from(&explanation.what);
        }
        topic.instances.push(instance);
        Some(explanation.to_string())
    }

    /// The counts that have not been shown yet.
    pub fn finish(&mut self) -> String {
        self.0.values_mut().filter_map(Topic::summary).collect()
    }
}
