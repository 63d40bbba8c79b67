//! Paces the attempts to evict: one at a time for each gang or pod.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::Condition;
use ullage_model::Name;

use super::PodRef;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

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
    /// All of the pods are gone or going.
    pub(crate) is_done: bool,
    /// The UID of the pod for which the API server said no, and its words.
    pub(crate) refusal: Option<(Name, String)>,
}

struct Attempt {
    pods: Vec<Name>,
    /// `None` while it is in flight.
    not_before: Option<Instant>,
    is_done: bool,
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

    /// Pods that the last attempt got rid of are not asked for again.
    pub(super) fn request(&mut self, key: &Name, mut pods: Vec<PodRef>, why: &Condition, now: Instant) {
        match self.attempts.get(key) {
            Some(attempt) if attempt.not_before.is_none_or(|due| now < due) => return,
            Some(attempt) if attempt.is_done => {
                pods.retain(|pod| attempt.pods.binary_search(&pod.uid).is_err())
            }
            _ => {}
        }
        if !pods.is_empty() {
            let mut uids: Vec<_> = pods.iter().map(|pod| pod.uid.clone()).collect();
            uids.extend(
                self.attempts.remove(key).filter(|last| last.is_done).into_iter().flat_map(|last| last.pods),
            );
            uids.sort_unstable();
            self.attempts.insert(key.clone(), Attempt { pods: uids, not_before: None, is_done: false });
            self.new.push(Eviction { key: key.clone(), pods, why: why.clone(), term: self.term });
        }
    }

    pub(super) fn finish(&mut self, result: &EvictionResult, now: Instant) {
        if let Some(attempt) = self.attempts.get_mut(&result.key) {
            attempt.is_done = result.is_done;
            attempt.not_before = Some(if result.is_done { now } else { now + PAUSE_AFTER_FAILURE });
        }
    }

    pub(super) fn forget(&mut self, key: &Name) {
        self.attempts.remove(key);
    }

    pub(super) fn take_new(&mut self) -> Vec<Eviction> {
        std::mem::take(&mut self.new)
    }
}
