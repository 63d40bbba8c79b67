//! Which pods are to be told why they wait or where they went, and when.
//!
//! A pod is told when the kind of its reason changes, not when a count does. These writes give way to binds.

use std::{collections::VecDeque, time::Duration};

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;
use ullage_k8s::{Condition, Pod};
use ullage_model::{Name, Unit};

use super::PodRef;
use crate::{metrics::Metrics, state::PodStore};

/// Long enough for the rest of a gang to be created, so that its first pods are not told that it is short.
const DELAY: Duration = Duration::from_millis(500);
/// How long a notice gives way to binds. After that it goes beside them.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_IN_FLIGHT: usize = 8;
const MAX_IN_FLIGHT_BESIDE_BINDS: usize = 1;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// Past this many Scheduled events waiting, new ones are dropped.
const MAX_ANNOUNCEMENTS: usize = 10_000;

/// A Scheduled event.
#[derive(Debug)]
pub(crate) struct ScheduledEvent {
    pub(crate) pod: PodRef,
    pub(crate) node: Name,
    pub(crate) term: u64,
}

#[derive(Debug)]
pub(crate) struct ConditionWrite {
    pub(crate) pod: PodRef,
    pub(crate) resource_version: Name,
    pub(crate) condition: Condition,
    pub(crate) nominated: Option<Name>,
    /// The pod's condition is not yet false.
    pub(crate) is_first: bool,
    pub(super) term: u64,
}

pub(crate) enum PatchOutcome {
    Written,
    /// The pod has changed since it was read.
    Outdated,
    /// Asking again would not help this pod, and says nothing about others.
    Denied,
    Failed,
}

pub(crate) struct NoticeResult {
    pub(crate) notice: ConditionWrite,
    pub(crate) outcome: PatchOutcome,
}

#[derive(Default)]
pub(super) struct PodStatus {
    /// By UID: what each pod should be told.
    wanted: HashMap<Name, Condition>,
    /// By UID: the node on which room is being made for each pod.
    nominated: HashMap<Name, Name>,
    line: VecDeque<(Instant, Name)>,
    /// The pods in line or in flight.
    in_hand: HashSet<Name>,
    announcements: VecDeque<(Instant, PodRef, Name)>,
    /// Of both kinds.
    in_flight: usize,
    paused_until: Option<Instant>,
}

impl PodStatus {
    pub(super) fn post(&mut self, pod: &Pod, condition: Condition, now: Instant) {
        if self.is_told(pod, &condition) {
            self.withdraw(&pod.uid);
        } else {
            self.wanted.insert(pod.uid.clone(), condition);
            self.enqueue(&pod.uid, now);
        }
    }

    pub(super) fn post_all(&mut self, unit: &Unit, store: &PodStore, condition: &Condition, now: Instant) {
        for pod in unit.members.iter().filter_map(|member| store.pod(&member.uid)) {
            self.post(pod, condition.clone(), now);
        }
    }

    /// What the pod is about to be told, or else was last.
    pub(super) fn latest<'a>(&'a self, pod: &'a Pod) -> Option<&'a Condition> {
        self.wanted.get(&pod.uid).or(pod.unscheduled.as_ref())
    }

    /// It goes with the pod's next notice.
    pub(super) fn nominate(&mut self, uid: &Name, node: Option<Name>) {
        self.nominated.remove(uid);
        self.nominated.extend(node.map(|node| (uid.clone(), node)));
    }

    pub(super) fn withdraw(&mut self, uid: &Name) {
        self.wanted.remove(uid);
    }

    /// The notices to send now.
    pub(super) fn due(
        &mut self,
        term: u64,
        store: &PodStore,
        is_binding: bool,
        now: Instant,
    ) -> Vec<ConditionWrite> {
        let (wait, limit) = budget(is_binding);
        let mut notices = Vec::new();
        while self.in_flight < limit
            && self.paused_until.is_none_or(|until| until <= now)
            && let Some((_, uid)) = self.line.pop_front_if(|(since, _)| *since + wait <= now)
        {
            let Some((pod, condition)) =
                store.pod(&uid).zip(self.wanted.get(&uid)).filter(|(p, c)| !self.is_told(p, c))
            else {
                self.in_hand.remove(&uid);
                self.withdraw(&uid);
                continue;
            };
            self.in_flight += 1;
            let (resource_version, is_first) = (pod.resource_version.clone(), pod.unscheduled.is_none());
            notices.push(ConditionWrite {
                pod: pod.into(),
                resource_version,
                condition: condition.clone(),
                nominated: self.nominated.get(&uid).cloned(),
                is_first,
                term,
            });
        }
        notices
    }

    pub(super) fn finish(&mut self, NoticeResult { notice, outcome }: NoticeResult, now: Instant) {
        let uid = &notice.pod.uid;
        self.in_flight -= 1;
        self.in_hand.remove(uid);
        match outcome {
            PatchOutcome::Written | PatchOutcome::Denied
                if self.wanted.get(uid) == Some(&notice.condition)
                    && self.nominated.get(uid) == notice.nominated.as_ref() =>
            {
                self.withdraw(uid)
            }
            PatchOutcome::Written | PatchOutcome::Denied | PatchOutcome::Outdated => {}
            PatchOutcome::Failed => self.paused_until = Some(now + PAUSE_AFTER_FAILURE),
        }
        if self.wanted.contains_key(uid) {
            self.enqueue(uid, now);
        }
    }

    pub(super) fn announce(&mut self, pod: PodRef, node: Name, now: Instant, metrics: &Metrics) {
        if self.announcements.len() < MAX_ANNOUNCEMENTS {
            self.announcements.push_back((now, pod, node));
        } else {
            metrics.events.count("dropped");
        }
    }

    /// The events to send now, with what the notices have left of the budget.
    pub(super) fn due_announcements(
        &mut self,
        term: u64,
        is_binding: bool,
        now: Instant,
    ) -> Vec<ScheduledEvent> {
        let (wait, limit) = budget(is_binding);
        let mut due = Vec::new();
        while self.in_flight < limit
            && let Some((_, pod, node)) = self.announcements.pop_front_if(|(since, ..)| *since + wait <= now)
        {
            self.in_flight += 1;
            due.push(ScheduledEvent { pod, node, term });
        }
        due
    }

    pub(super) fn finish_announcement(&mut self) {
        self.in_flight -= 1;
    }

    pub(super) fn is_at_full_speed(&self) -> bool {
        self.in_flight >= MAX_IN_FLIGHT
    }

    pub(super) fn unannounced(&self) -> usize {
        self.announcements.len()
    }

    #[cfg(test)]
    pub(super) fn entries(&self) -> usize {
        self.wanted.len()
            + self.nominated.len()
            + self.line.len()
            + self.in_hand.len()
            + self.announcements.len()
    }

    /// Whether the pod already shows this condition, give or take its numbers. The pod itself is the memory, so
    /// a new leader repeats nothing.
    fn is_told(&self, pod: &Pod, condition: &Condition) -> bool {
        pod.unscheduled.as_ref().is_some_and(|shown| shown.is_like(condition))
            && pod.nominated.as_ref() == self.nominated.get(&pod.uid)
    }

    fn enqueue(&mut self, uid: &Name, now: Instant) {
        if self.in_hand.insert(uid.clone()) {
            self.line.push_back((now, uid.clone()));
        }
    }
}

/// How long a write waits, and how many may be in flight.
fn budget(is_binding: bool) -> (Duration, usize) {
    if is_binding { (PATIENCE, MAX_IN_FLIGHT_BESIDE_BINDS) } else { (DELAY, MAX_IN_FLIGHT) }
}
