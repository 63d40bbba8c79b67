//! Paces the attempts to evict: one at a time for each gang or pod.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::Condition;
use ullage_model::Name;

use super::PodRef;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// The pods stay for their grace period, and need not be told again.
const PAUSE_AFTER_SUCCESS: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(crate) struct Eviction {
    /// The gang's key, or the pod's UID.
    pub(crate) key: Name,
    pub(crate) pods: Vec<PodRef>,
    pub(crate) why: Condition,
    pub(crate) term: u64,
}

pub(crate) struct EvictionResult {
    pub(crate) key: Name,
    pub(crate) term: u64,
    /// How many pods, from the first on, are gone or going.
    pub(crate) evicted: usize,
}

struct Attempt {
    pods: usize,
    /// `None` while it is in flight.
    not_before: Option<Instant>,
}

pub(super) struct Evictions {
    term: u64,
    attempts: HashMap<Name, Attempt>,
    new: Vec<Eviction>,
}

impl Evictions {
    pub(super) fn new(term: u64) -> Self {
        Self { term, attempts: HashMap::default(), new: Vec::new() }
    }

    pub(super) fn request(
        &mut self,
        key: &Name,
        pods: impl FnOnce() -> Vec<PodRef>,
        why: &Condition,
        now: Instant,
    ) {
        if self.attempts.get(key).is_none_or(|attempt| attempt.not_before.is_some_and(|due| due <= now)) {
            let pods = pods();
            self.attempts.insert(key.clone(), Attempt { pods: pods.len(), not_before: None });
            self.new.push(Eviction { key: key.clone(), pods, why: why.clone(), term: self.term });
        }
    }

    /// A gang is asked for again soon in any case, as more of its binds may land.
    pub(super) fn finish(&mut self, result: &EvictionResult, is_gang: bool, now: Instant) {
        if let Some(attempt) = self.attempts.get_mut(&result.key) {
            let is_done = result.evicted == attempt.pods && !is_gang;
            attempt.not_before = Some(now + if is_done { PAUSE_AFTER_SUCCESS } else { PAUSE_AFTER_FAILURE });
        }
    }

    pub(super) fn forget(&mut self, key: &Name) {
        self.attempts.remove(key);
    }

    pub(super) fn take_new(&mut self) -> Vec<Eviction> {
        std::mem::take(&mut self.new)
    }
}
