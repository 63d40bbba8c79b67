//! Every eviction that the leader makes: for preemption, for a partially bound gang and for a late bind.
//!
//! An attempt evicts some batches of pods, with one request in flight at a time. A batch is one pod, or a gang that
//! goes whole.
//!
//! ```text
//! dry run of every pod ──▶ for each batch: mark each pod of a gang ──▶ evict each pod
//! ```
//!
//! A preemption's victims may be wanted by several units. A batch that none wants any more is dropped and its marks are
//! cleared, unless its first eviction has been sent: a gang is not left running without some of its members.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;
use ullage_k8s::Condition;
use ullage_mesh::clip;
use ullage_model::Name;
use ullage_proto::cache::RecentEviction;

use crate::{
    key::UnitKey,
    writes::{AttemptId, EvictionOutcome, EvictionRequest, EvictionStep, PodRef, Write},
};

/// Twice as many as binds, because the API server takes several steps for each, one after another.
const MAX_IN_FLIGHT: usize = 64;
const MAX_RECENT: usize = 50;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

/// What an eviction is for, other than a preemption.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Requester {
    PartialGang(UnitKey),
    /// With the pod's UID.
    LateBind(Name),
}

/// An attempt that has failed.
pub(crate) enum Failed {
    /// These victims stay. If the API server refused one, its UID and the message.
    Preemption {
        victims: Vec<Name>,
        refusal: Option<(Name, String)>,
    },
    Requested(Requester),
}

#[derive(Debug)]
struct Request {
    step: EvictionStep,
    pod: PodRef,
    /// An index into its attempt's batches.
    batch: usize,
}

#[derive(Debug)]
struct Attempt {
    /// `None` for a preemption.
    requester: Option<Requester>,
    why: Condition,
    /// By batch: the UIDs. One that has been dropped is empty.
    batches: Vec<Vec<Name>>,
    /// The UIDs of the pods that are deleted, because the Eviction API would refuse them.
    past_budgets: HashSet<Name>,
    pending: VecDeque<Request>,
    in_flight: Option<Request>,
    /// The pods of the current batch that have been marked, until its first eviction has succeeded or may have.
    marked: Vec<Request>,
    /// The batches before this one have had an eviction sent.
    begun: usize,
}

/// What is remembered of a requester's last attempt.
#[derive(Debug)]
struct Requested {
    /// The UIDs of the pods that have been asked for, in order.
    pods: Vec<Name>,
    /// `None` while the attempt is under way.
    not_before: Option<Instant>,
}

/// The eviction attempts that are under way.
#[derive(Debug, Default)]
pub(crate) struct Evictions {
    last_attempt: AttemptId,
    attempts: HashMap<AttemptId, Attempt>,
    /// The attempts that have no request in flight.
    ready: VecDeque<AttemptId>,
    in_flight: usize,
    /// By UID: how many units count on the pod's going.
    wanted: HashMap<Name, usize>,
    /// By UID: the preemption that is to evict the pod.
    attempt_of: HashMap<Name, AttemptId>,
    requested: HashMap<Requester, Requested>,
    /// The last pods that were evicted, with why and when.
    recent: VecDeque<(PodRef, Condition, Instant)>,
}

impl Evictions {
    /// A unit counts on `victims`. Of those, `batches` are not yet being evicted, and `past_budgets` are to be deleted.
    pub(crate) fn preempt(
        &mut self,
        victims: &[Name],
        batches: Vec<Vec<PodRef>>,
        past_budgets: HashSet<Name>,
        why: Condition,
    ) {
        for uid in victims {
            *self.wanted.entry(uid.clone()).or_default() += 1;
        }
        if !batches.is_empty() {
            let uids = Vec::from_iter(batches.iter().flatten().map(|pod| pod.uid.clone()));
            let id = self.begin(None, batches, past_budgets, why);
            self.attempt_of.extend(uids.into_iter().map(|uid| (uid, id)));
        }
    }

    /// A unit no longer counts on `victims`. Returns the UIDs of the pods that therefore stay.
    pub(crate) fn release(&mut self, victims: &[Name]) -> Vec<Name> {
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
        let mut not_evicted = Vec::new();
        for id in attempts {
            let Some(attempt) = self.attempts.get_mut(&id) else { continue };
            let begun = attempt.begun;
            let is_unwanted = |batch: usize, uids: &[Name]| {
                batch >= begun && !uids.iter().any(|uid| self.wanted.contains_key(uid))
            };
            not_evicted.extend(attempt.drop_batches(is_unwanted));
        }
        self.forget_victims(&not_evicted);
        not_evicted
    }

    /// Evicts `pods` as one batch, unless an attempt of this requester is under way or has just failed. Pods that the
    /// last attempt evicted are not asked for again.
    pub(crate) fn request(
        &mut self,
        requester: Requester,
        mut pods: Vec<PodRef>,
        why: &Condition,
        now: Instant,
    ) {
        let mut uids = Vec::new();
        if let Some(last) = self.requested.get(&requester) {
            if last.not_before.is_none_or(|due| now < due) {
                return;
            }
            pods.retain(|pod| last.pods.binary_search(&pod.uid).is_err());
            uids.clone_from(&last.pods);
        }
        if !pods.is_empty() {
            uids.extend(pods.iter().map(|pod| pod.uid.clone()));
            uids.sort_unstable();
            self.requested.insert(requester.clone(), Requested { pods: uids, not_before: None });
            self.begin(Some(requester), vec![pods], HashSet::default(), why.clone());
        }
    }

    /// The requester wants nothing more evicted.
    pub(crate) fn forget(&mut self, requester: &Requester) {
        self.requested.remove(requester);
    }

    /// Adds the requests to send now.
    pub(crate) fn add_due(&mut self, writes: &mut Vec<Write>, now: Instant) {
        while self.in_flight < MAX_IN_FLIGHT
            && let Some(id) = self.ready.pop_front()
        {
            let Some(attempt) = self.attempts.get_mut(&id) else { continue };
            let Some(request) = attempt.pending.pop_front() else {
                self.end(id, now);
                continue;
            };
            let (step, pod, batch) = (request.step, request.pod.clone(), request.batch);
            match step {
                EvictionStep::SetDisruptionTarget => attempt.marked.push(Request {
                    step: EvictionStep::ClearDisruptionTarget,
                    pod: pod.clone(),
                    batch,
                }),
                EvictionStep::Evict => attempt.begun = batch + 1,
                EvictionStep::DryRun | EvictionStep::ClearDisruptionTarget => {}
            }
            attempt.in_flight = Some(request);
            self.in_flight += 1;
            writes.push(Write::Eviction(EvictionRequest {
                attempt: id,
                step,
                breaks_budget: attempt.past_budgets.contains(&pod.uid),
                pod,
                why: attempt.why.clone(),
            }));
        }
    }

    /// How many attempts are under way.
    pub(crate) fn len(&self) -> usize {
        self.attempts.len()
    }

    /// Whether there are more attempts than may have a request in flight.
    pub(crate) fn is_backlogged(&self) -> bool {
        self.len() > MAX_IN_FLIGHT
    }

    pub(crate) fn finish(&mut self, id: AttemptId, outcome: EvictionOutcome, now: Instant) -> Option<Failed> {
        let attempt = self.attempts.get_mut(&id)?;
        let Request { step, pod, batch } = attempt.in_flight.take()?;
        self.in_flight -= 1;
        self.ready.push_back(id);
        if step == EvictionStep::Evict && !matches!(outcome, EvictionOutcome::Refused(_)) {
            attempt.marked.clear();
        }
        let refusal = match outcome {
            EvictionOutcome::Done => {
                if step == EvictionStep::Evict {
                    self.attempt_of.remove(&pod.uid);
                    self.recent.drain(..self.recent.len().saturating_sub(MAX_RECENT - 1));
                    self.recent.push_back((pod, attempt.why.clone(), now));
                }
                if attempt.pending.is_empty() {
                    self.end(id, now);
                }
                return None;
            }
            // Kubernetes clears a mark that is left for two minutes.
            _ if step == EvictionStep::ClearDisruptionTarget => return None,
            EvictionOutcome::Refused(message) => Some((pod.uid, message)),
            EvictionOutcome::Unanswered => None,
        };
        if let Some(requester) = attempt.requester.take() {
            // The marks stay, as the gang is still to be evicted.
            attempt.pending.clear();
            if let Some(last) = self.requested.get_mut(&requester) {
                *last = Requested { pods: Vec::new(), not_before: Some(now + PAUSE_AFTER_FAILURE) };
            }
            return Some(Failed::Requested(requester));
        }
        let mut victims = attempt.drop_batches(|other, _| other == batch);
        victims.retain(|uid| self.attempt_of.contains_key(uid));
        self.forget_victims(&victims);
        Some(Failed::Preemption { victims, refusal })
    }

    pub(crate) fn recent(&self, now: Instant) -> Vec<RecentEviction> {
        let describe = |(pod, why, at): &(PodRef, Condition, Instant)| RecentEviction {
            uid: pod.uid.to_string(),
            pod: format!("{}/{}", pod.namespace, pod.name),
            reason: why.reason.to_string(),
            message: clip(&why.message),
            age_seconds: (now - *at).as_secs() as u32,
        };
        self.recent.iter().map(describe).collect()
    }

    fn begin(
        &mut self,
        requester: Option<Requester>,
        batches: Vec<Vec<PodRef>>,
        past_budgets: HashSet<Name>,
        why: Condition,
    ) -> AttemptId {
        let requests = |step, batch: usize| {
            batches[batch].iter().map(move |pod| Request { step, pod: pod.clone(), batch })
        };
        let mut pending = VecDeque::new();
        if requester.is_none() && batches.iter().flatten().count() > 1 {
            pending.extend((0..batches.len()).flat_map(|batch| requests(EvictionStep::DryRun, batch)));
        }
        for (batch, pods) in batches.iter().enumerate() {
            // Unlike an eviction, a deletion does not mark the pod itself.
            if pods.len() > 1 || pods.iter().any(|pod| past_budgets.contains(&pod.uid)) {
                pending.extend(requests(EvictionStep::SetDisruptionTarget, batch));
            }
            pending.extend(requests(EvictionStep::Evict, batch));
        }
        let batches = batches.iter().map(|pods| pods.iter().map(|pod| pod.uid.clone()).collect()).collect();
        self.last_attempt += 1;
        let attempt = Attempt {
            requester,
            why,
            batches,
            past_budgets,
            pending,
            in_flight: None,
            marked: Vec::new(),
            begun: 0,
        };
        self.attempts.insert(self.last_attempt, attempt);
        self.ready.push_back(self.last_attempt);
        self.last_attempt
    }

    fn end(&mut self, id: AttemptId, now: Instant) {
        let requester = self.attempts.remove(&id).and_then(|attempt| attempt.requester);
        if let Some(last) = requester.and_then(|requester| self.requested.get_mut(&requester)) {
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
    /// Sends nothing more for the batches that `is_dropped` accepts, except to clear their marks. Returns their UIDs.
    fn drop_batches(&mut self, is_dropped: impl Fn(usize, &[Name]) -> bool) -> Vec<Name> {
        let mut dropped = Vec::new();
        for (batch, uids) in self.batches.iter_mut().enumerate() {
            if is_dropped(batch, uids) {
                dropped.append(uids);
            }
        }
        let is_live = |request: &Request| !self.batches[request.batch].is_empty();
        self.pending
            .retain(|request| request.step == EvictionStep::ClearDisruptionTarget || is_live(request));
        if self.marked.first().is_some_and(|mark| !is_live(mark)) {
            for unmark in self.marked.drain(..) {
                self.pending.push_front(unmark);
            }
        }
        dropped
    }
}
