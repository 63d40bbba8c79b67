//! Every eviction, whoever wants it.
//!
//! An attempt evicts some groups of pods, with one request in flight at a time. A group is one pod, or a gang that
//! goes whole.
//!
//! ```text
//! dry run of every pod ──▶ for each group: mark each pod of a gang ──▶ evict each pod
//! ```
//!
//! A preemption's victims may be wanted by several units. A group that none wants any more is dropped and its marks are
//! cleared, unless its first eviction has been sent: a gang is not left running without some of its members.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::Condition;
use ullage_model::Name;

use super::PodRef;

const MAX_IN_FLIGHT: usize = 8;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

pub(crate) type AttemptId = u64;

/// One request to the API server.
#[derive(Debug)]
pub(crate) struct Eviction {
    pub(crate) attempt: AttemptId,
    pub(crate) step: Step,
    pub(crate) pod: PodRef,
    pub(crate) why: Condition,
    pub(crate) term: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Nobody is preempted for a plan of which a part would be refused.
    DryRun,
    /// Sets `DisruptionTarget`. If this term ends half way through a gang, that tells the next to go on.
    Mark,
    Evict,
    Unmark,
}

pub(crate) struct EvictionResult {
    pub(crate) attempt: AttemptId,
    pub(crate) term: u64,
    pub(crate) outcome: EvictionOutcome,
}

pub(crate) enum EvictionOutcome {
    /// It was done, or the pod is gone.
    Done,
    /// With the API server's words.
    Refused(String),
    Unanswered,
}

/// What a request's failure means for the rest of the leader.
pub(super) enum Failed {
    /// These victims stay. The first is the one that the API server refused, if it gave its words.
    Preemption { victims: Vec<Name>, refusal: Option<(Name, String)> },
    /// The eviction that was requested under this key.
    Requested(Name),
}

struct Request {
    step: Step,
    pod: PodRef,
    /// An index into its attempt's groups.
    group: usize,
}

struct Attempt {
    /// The key that it was requested under. `None` for a preemption.
    key: Option<Name>,
    why: Condition,
    /// By group: the UIDs. One that has been dropped is empty.
    groups: Vec<Vec<Name>>,
    pending: VecDeque<Request>,
    in_flight: Option<Request>,
    /// The pods of the group in hand that have been marked, until its first eviction has succeeded or may have.
    marked: Vec<Request>,
    /// The groups before this one have had an eviction sent.
    begun: usize,
}

/// What is remembered of the last attempt under a key.
struct Requested {
    /// The UIDs of the pods that have been asked for, in order.
    pods: Vec<Name>,
    /// `None` while the attempt is under way.
    not_before: Option<Instant>,
}

pub(super) struct Disruption {
    term: u64,
    last_attempt: AttemptId,
    attempts: HashMap<AttemptId, Attempt>,
    /// Those that have no request in flight.
    ready: VecDeque<AttemptId>,
    in_flight: usize,
    /// By UID: how many units count on the pod's going.
    wanted: HashMap<Name, usize>,
    /// By UID: the preemption that is to evict the pod.
    attempt_of: HashMap<Name, AttemptId>,
    requested: HashMap<Name, Requested>,
}

impl Disruption {
    pub(super) fn new(term: u64) -> Self {
        let (attempts, ready, wanted, attempt_of, requested) = Default::default();
        Self { term, last_attempt: 0, attempts, ready, in_flight: 0, wanted, attempt_of, requested }
    }

    /// A unit counts on `victims`. Of those, `groups` are not yet being evicted.
    pub(super) fn preempt(&mut self, victims: &[Name], groups: Vec<Vec<PodRef>>, why: Condition) {
        for uid in victims {
            *self.wanted.entry(uid.clone()).or_default() += 1;
        }
        if !groups.is_empty() {
            let uids = Vec::from_iter(groups.iter().flatten().map(|pod| pod.uid.clone()));
            let id = self.begin(None, groups, why);
            self.attempt_of.extend(uids.into_iter().map(|uid| (uid, id)));
        }
    }

    /// A unit no longer counts on `victims`. Returns the UIDs of the pods that therefore stay.
    pub(super) fn release(&mut self, victims: &[Name]) -> Vec<Name> {
        let mut attempts = BTreeSet::new();
        for uid in victims {
            match self.wanted.get_mut(uid) {
                Some(1) => {
                    self.wanted.remove(uid);
                    attempts.extend(self.attempt_of.get(uid));
                }
                Some(count) => *count -= 1,
                None => {}
            }
        }
        let mut staying = Vec::new();
        for id in attempts {
            let Some(attempt) = self.attempts.get_mut(&id) else { continue };
            let begun = attempt.begun;
            let is_unwanted = |group: usize, uids: &[Name]| {
                group >= begun && !uids.iter().any(|uid| self.wanted.contains_key(uid))
            };
            staying.extend(attempt.drop_groups(is_unwanted));
        }
        self.forget_victims(&staying);
        staying
    }

    /// Evicts `pods` as one group, unless an attempt under this key is under way or has just failed. Pods that the
    /// last attempt got rid of are not asked for again.
    pub(super) fn request(&mut self, key: &Name, mut pods: Vec<PodRef>, why: &Condition, now: Instant) {
        let mut uids = Vec::new();
        if let Some(last) = self.requested.get(key) {
            if last.not_before.is_none_or(|due| now < due) {
                return;
            }
            pods.retain(|pod| last.pods.binary_search(&pod.uid).is_err());
            uids.clone_from(&last.pods);
        }
        if !pods.is_empty() {
            uids.extend(pods.iter().map(|pod| pod.uid.clone()));
            uids.sort_unstable();
            self.requested.insert(key.clone(), Requested { pods: uids, not_before: None });
            self.begin(Some(key.clone()), vec![pods], why.clone());
        }
    }

    /// Nothing more will be requested under this key.
    pub(super) fn forget(&mut self, key: &Name) {
        self.requested.remove(key);
    }

    /// The requests to send now.
    pub(super) fn due(&mut self, now: Instant) -> Vec<Eviction> {
        let mut due = Vec::new();
        while self.in_flight < MAX_IN_FLIGHT
            && let Some(id) = self.ready.pop_front()
        {
            let Some(attempt) = self.attempts.get_mut(&id) else { continue };
            let Some(request) = attempt.pending.pop_front() else {
                self.end(id, now);
                continue;
            };
            let (step, pod, group) = (request.step, request.pod.clone(), request.group);
            match step {
                Step::Mark => attempt.marked.push(Request { step: Step::Unmark, pod: pod.clone(), group }),
                Step::Evict => attempt.begun = group + 1,
                Step::DryRun | Step::Unmark => {}
            }
            attempt.in_flight = Some(request);
            self.in_flight += 1;
            due.push(Eviction { attempt: id, step, pod, why: attempt.why.clone(), term: self.term });
        }
        due
    }

    pub(super) fn finish(&mut self, result: EvictionResult, now: Instant) -> Option<Failed> {
        let attempt = self.attempts.get_mut(&result.attempt)?;
        let Request { step, pod, group } = attempt.in_flight.take()?;
        self.in_flight -= 1;
        self.ready.push_back(result.attempt);
        if step == Step::Evict && !matches!(result.outcome, EvictionOutcome::Refused(_)) {
            attempt.marked.clear();
        }
        let refusal = match result.outcome {
            EvictionOutcome::Done => {
                if step == Step::Evict {
                    self.attempt_of.remove(&pod.uid);
                }
                if attempt.pending.is_empty() {
                    self.end(result.attempt, now);
                }
                return None;
            }
            // Kubernetes clears a mark that is left for two minutes.
            _ if step == Step::Unmark => return None,
            EvictionOutcome::Refused(words) => Some((pod.uid, words)),
            EvictionOutcome::Unanswered => None,
        };
        if let Some(key) = attempt.key.take() {
            // The marks stay, as the gang is still to be evicted.
            attempt.pending.clear();
            if let Some(last) = self.requested.get_mut(&key) {
                *last = Requested { pods: Vec::new(), not_before: Some(now + PAUSE_AFTER_FAILURE) };
            }
            return Some(Failed::Requested(key));
        }
        let mut victims = attempt.drop_groups(|other, _| other == group);
        victims.retain(|uid| self.attempt_of.contains_key(uid));
        self.forget_victims(&victims);
        Some(Failed::Preemption { victims, refusal })
    }

    #[cfg(test)]
    pub(super) fn entries(&self) -> usize {
        let Self { attempts, ready, in_flight, wanted, attempt_of, requested, term: _, last_attempt: _ } =
            self;
        attempts.len() + ready.len() + in_flight + wanted.len() + attempt_of.len() + requested.len()
    }

    fn begin(&mut self, key: Option<Name>, groups: Vec<Vec<PodRef>>, why: Condition) -> AttemptId {
        let requests = |step, group: usize| {
            groups[group].iter().map(move |pod| Request { step, pod: pod.clone(), group })
        };
        let mut pending = VecDeque::new();
        if key.is_none() && groups.iter().flatten().count() > 1 {
            pending.extend((0..groups.len()).flat_map(|group| requests(Step::DryRun, group)));
        }
        for (group, pods) in groups.iter().enumerate() {
            if pods.len() > 1 {
                pending.extend(requests(Step::Mark, group));
            }
            pending.extend(requests(Step::Evict, group));
        }
        let groups = groups.iter().map(|pods| pods.iter().map(|pod| pod.uid.clone()).collect()).collect();
        self.last_attempt += 1;
        let attempt = Attempt { key, why, groups, pending, in_flight: None, marked: Vec::new(), begun: 0 };
        self.attempts.insert(self.last_attempt, attempt);
        self.ready.push_back(self.last_attempt);
        self.last_attempt
    }

    fn end(&mut self, id: AttemptId, now: Instant) {
        let key = self.attempts.remove(&id).and_then(|attempt| attempt.key);
        if let Some(last) = key.and_then(|key| self.requested.get_mut(&key)) {
            last.not_before = Some(now);
        }
    }

    fn forget_victims(&mut self, uids: &[Name]) {
        for uid in uids {
            self.attempt_of.remove(uid);
        }
    }
}

impl Attempt {
    /// Sends nothing more for the groups that `is_dropped` accepts, but to clear their marks. Returns their UIDs.
    fn drop_groups(&mut self, is_dropped: impl Fn(usize, &[Name]) -> bool) -> Vec<Name> {
        let mut dropped = Vec::new();
        for (group, uids) in self.groups.iter_mut().enumerate() {
            if is_dropped(group, uids) {
                dropped.append(uids);
            }
        }
        let is_live = |request: &Request| !self.groups[request.group].is_empty();
        self.pending.retain(|request| request.step == Step::Unmark || is_live(request));
        if self.marked.first().is_some_and(|mark| !is_live(mark)) {
            for unmark in self.marked.drain(..) {
                self.pending.push_front(unmark);
            }
        }
        dropped
    }
}
