//! Pods' `PodScheduled` conditions, nominated nodes and Scheduled events.
//!
//! A condition is written when its reason or its wording changes, and not when only a number in it does.

use std::{collections::VecDeque, time::Duration};

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;
use ullage_k8s::{Condition, Pod};
use ullage_model::Name;

use crate::{
    context::Context,
    metrics::EventOutcome,
    writes::{ConditionWrite, PatchOutcome, PodRef, Write},
};

/// Long enough for the rest of a gang to be created, so that its first pods do not show that members are missing.
const DELAY: Duration = Duration::from_millis(500);
/// How long a write gives way to binds. After that it goes beside them.
const DELAY_BESIDE_BINDS: Duration = Duration::from_secs(10);
const MAX_IN_FLIGHT: usize = 8;
const MAX_IN_FLIGHT_BESIDE_BINDS: usize = 1;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// Past this many Scheduled events waiting, new ones are dropped.
const MAX_UNSENT_EVENTS: usize = 10_000;

#[derive(Debug, Default)]
pub(crate) struct PodStatusUpdater {
    /// By UID: the condition that each pod should have, and does not yet.
    desired: HashMap<Name, Condition>,
    /// By UID.
    nominated_nodes: HashMap<Name, Name>,
    /// By UID: the writes that succeeded before the watch showed them.
    written: HashMap<Name, ConditionWrite>,
    /// UIDs, each with when it was queued.
    conditions: VecDeque<(Instant, Name)>,
    queued_or_in_flight: HashSet<Name>,
    /// Scheduled events, each with when it was queued and its node.
    events: VecDeque<(Instant, PodRef, Name)>,
    /// Conditions and events together.
    in_flight: usize,
    paused_until: Option<Instant>,
}

impl PodStatusUpdater {
    /// Gives the pods with these UIDs a condition.
    pub(crate) fn set<'a>(
        &mut self,
        uids: impl IntoIterator<Item = &'a Name>,
        condition: &Condition,
        cx: &Context,
    ) {
        for pod in uids.into_iter().filter_map(|uid| cx.store.pod(uid)) {
            // A write that is under way may be about to replace what the pod shows.
            if self.is_shown(pod, condition) && !self.queued_or_in_flight.contains(&pod.uid) {
                self.desired.remove(&pod.uid);
            } else {
                self.desired.insert(pod.uid.clone(), condition.clone());
                self.enqueue(&pod.uid, cx.now);
            }
        }
    }

    /// Drops these pods' conditions that have not been written yet.
    pub(crate) fn cancel<'a>(&mut self, uids: impl IntoIterator<Item = &'a Name>) {
        for uid in uids {
            self.desired.remove(uid);
            self.written.remove(uid);
        }
    }

    /// Each is written with its pod's next condition.
    pub(crate) fn set_nominated_nodes(&mut self, nodes: Vec<(Name, Option<Name>)>) {
        for (uid, node) in nodes {
            match node {
                Some(node) => self.nominated_nodes.insert(uid, node),
                None => self.nominated_nodes.remove(&uid),
            };
        }
    }

    pub(crate) fn record_scheduled(&mut self, pod: PodRef, node: Name, cx: &Context) {
        if self.events.len() < MAX_UNSENT_EVENTS {
            self.events.push_back((cx.now, pod, node));
        } else {
            cx.metrics.events.count(EventOutcome::Dropped);
        }
    }

    /// Adds the writes to start now. Conditions go before events.
    pub(crate) fn add_due(&mut self, writes: &mut Vec<Write>, is_binding: bool, cx: &Context) {
        let (delay, limit) = if is_binding {
            (DELAY_BESIDE_BINDS, MAX_IN_FLIGHT_BESIDE_BINDS)
        } else {
            (DELAY, MAX_IN_FLIGHT)
        };
        while self.in_flight < limit
            && self.paused_until.is_none_or(|until| until <= cx.now)
            && let Some((_, uid)) = self.conditions.pop_front_if(|(since, _)| *since + delay <= cx.now)
        {
            match (cx.store.pod(&uid), self.desired.get(&uid)) {
                (Some(pod), Some(condition)) if !self.is_shown(pod, condition) => {
                    self.in_flight += 1;
                    writes.push(Write::Condition(ConditionWrite {
                        pod: pod.into(),
                        resource_version: pod.resource_version.clone(),
                        condition: condition.clone(),
                        nominated: self.nominated_nodes.get(&uid).cloned(),
                        is_first: pod.unscheduled.is_none(),
                    }));
                }
                _ => {
                    self.queued_or_in_flight.remove(&uid);
                    self.desired.remove(&uid);
                }
            }
        }
        while self.in_flight < limit
            && let Some((_, pod, node)) = self.events.pop_front_if(|(since, ..)| *since + delay <= cx.now)
        {
            self.in_flight += 1;
            writes.push(Write::ScheduledEvent { pod, node });
        }
    }

    pub(crate) fn finish_condition(&mut self, write: &ConditionWrite, outcome: PatchOutcome, cx: &Context) {
        let (uid, now) = (&write.pod.uid, cx.now);
        self.in_flight -= 1;
        self.queued_or_in_flight.remove(uid);
        let is_unseen = |pod: &Pod| pod.node.is_none() && pod.resource_version == write.resource_version;
        if matches!(outcome, PatchOutcome::Written) && cx.store.pod(uid).is_some_and(is_unseen) {
            self.written.insert(uid.clone(), write.clone());
        }
        let is_current = self.desired.get(uid) == Some(&write.condition)
            && self.nominated_nodes.get(uid) == write.nominated.as_ref();
        match outcome {
            PatchOutcome::Written | PatchOutcome::Denied if is_current => _ = self.desired.remove(uid),
            PatchOutcome::Written | PatchOutcome::Denied | PatchOutcome::Outdated => {}
            PatchOutcome::Failed => self.paused_until = Some(now + PAUSE_AFTER_FAILURE),
        }
        if self.desired.contains_key(uid) {
            self.enqueue(uid, now);
        }
    }

    pub(crate) fn finish_event(&mut self) {
        self.in_flight -= 1;
    }

    /// The condition that the pod is about to get, or else the one that it has.
    pub(crate) fn latest<'a>(&'a self, pod: &'a Pod) -> Option<&'a Condition> {
        self.desired.get(&pod.uid).or(pod.unscheduled.as_ref())
    }

    /// Whether as many writes are in flight as ever may be.
    pub(crate) fn is_at_limit(&self) -> bool {
        self.in_flight >= MAX_IN_FLIGHT
    }

    pub(crate) fn unsent_events(&self) -> usize {
        self.events.len()
    }

    /// Whether the pod already has its nominated node and this condition, numbers aside.
    fn is_shown(&self, pod: &Pod, condition: &Condition) -> bool {
        let (shown, nominated) = match self.written.get(&pod.uid) {
            Some(write) if write.resource_version == pod.resource_version => {
                (Some(&write.condition), &write.nominated)
            }
            _ => (pod.unscheduled.as_ref(), &pod.nominated),
        };
        shown.is_some_and(|shown| shown.is_like(condition))
            && nominated.as_ref() == self.nominated_nodes.get(&pod.uid)
    }

    fn enqueue(&mut self, uid: &Name, now: Instant) {
        if self.queued_or_in_flight.insert(uid.clone()) {
            self.conditions.push_back((now, uid.clone()));
        }
    }
}
