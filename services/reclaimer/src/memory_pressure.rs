//! Chooses the reclaimed pods to evict or kill when memory runs short, or other pods stay delayed.
//!
//! ```text
//!  (running) ──evict──▶ terminating ──refused──▶ backing off ──5 s──▶ (running)
//!      └────────────────────┴──────────kill───────────┴──▶ killed ──10 s──▶ (running)
//! ```

#[cfg(test)]
mod tests;

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use tokio::time::Instant;
use ullage_proto::{
    informer::{PodMeta, PodUsage},
    reclaimer::Settings,
};

use crate::{
    delay::Resource,
    settings::share,
    usage::{Usage, held_bytes, total},
};

const RETRY_EVICTION: Duration = Duration::from_secs(5);
/// How long the kernel has to free a killed pod's memory. What the pod still has after that, as in a tmpfs, is not
/// expected to be freed.
const TIME_TO_FREE_MEMORY: Duration = Duration::from_secs(3);
/// The kubelet may restart a killed pod's containers.
const RETRY_KILL: Duration = Duration::from_secs(10);
/// Killing aims this far below its threshold.
const KILL_GAP_PERCENT: u32 = 2;
/// A pod is measured in its second sample, and may be the very one that should go.
const MAX_SAMPLES_AWAITED: u8 = 2;
/// A pod uses much of a resource if it uses at least the greatest use divided by this.
const MUCH_DIVISOR: i64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Evict,
    Kill,
}

pub(crate) struct Victim<'a> {
    pub(crate) pod: &'a PodMeta,
    pub(crate) action: Action,
    /// The reason, with the figures, for the pod's event.
    pub(crate) why: String,
}

#[derive(Default)]
struct EvictionState {
    /// The pod's eviction has been requested, and not refused.
    is_terminating: bool,
    refused: Option<Instant>,
    killed: Option<Instant>,
    /// The last kill failed.
    kill_failed: bool,
}

/// Remembers earlier evictions and kills, so that the memory that they will free is not freed twice.
#[derive(Default)]
pub(crate) struct MemoryPressure {
    /// By UID.
    evictions: BTreeMap<String, EvictionState>,
    /// The memory that was committed in the last sample, and how much that had grown.
    last: Option<(i64, i64)>,
    /// Samples in a row in which eviction was due.
    samples_over: u8,
}

/// A pod, and the memory that it uses.
type Candidate<'a> = (&'a PodMeta, i64);

impl MemoryPressure {
    /// `over_limit` has the UIDs and limits of pods that must be evicted whatever the node's state. Only pods that
    /// pass `is_managed` can be victims.
    pub(crate) fn select_victims<'a>(
        &mut self,
        usage: Usage<'a>,
        settings: &Settings,
        over_limit: &[(String, i64)],
        is_managed: impl Fn(&PodMeta) -> bool,
        now: Instant,
    ) -> Vec<Victim<'a>> {
        self.evictions.retain(|uid, _| usage.pods().any(|(pod, _)| pod.uid == *uid));
        let managed = usage.reclaimed_pods().filter(|(pod, _)| is_managed(pod));
        let mut pods: Vec<_> = managed.clone().filter_map(|(pod, used)| Some((pod, used?))).collect();
        pods.sort_by_key(|&(pod, used)| (pod.head, pod.priority, Reverse(used)));
        let mut victims = Vec::new();
        let mut add = |this: &mut Self, (pod, used): Candidate<'a>, action, why: &str| {
            let state = this.evictions.entry(pod.uid.clone()).or_default();
            match action {
                Action::Evict => state.is_terminating = true,
                Action::Kill => {
                    state.killed = Some(now);
                    state.kill_failed = false;
                }
            }
            let why =
                format!("{why}; this reclaimed pod uses {} MiB, at priority {}", used >> 20, pod.priority);
            victims.push(Victim { pod, action, why });
        };
        let capacity = usage.capacity();
        let used = usage.used();

        for &(pod, used) in &pods {
            let limit = over_limit.iter().find(|(uid, limit)| *uid == pod.uid && used > *limit);
            if let Some((_, limit)) = limit
                && self.may_evict(pod, now)
            {
                add(self, (pod, used), Action::Evict, &format!("its memory limit is {} MiB", limit >> 20));
            }
        }
        let is_over = is_past_evict_threshold(usage, settings);
        self.samples_over = if is_over { self.samples_over.saturating_add(1) } else { 0 };
        if is_over && (managed.count() == pods.len() || self.samples_over > MAX_SAMPLES_AWAITED) {
            let excess = used - share(capacity, settings.memory_evict_lower_percent);
            for victim in self.to_evict(&pods, excess, now) {
                add(
                    self,
                    victim,
                    Action::Evict,
                    &usage.describe_against(settings.memory_evict_threshold_percent),
                );
            }
        }
        if let Some(expected) = self.expected_use_past_kill_threshold(usage, settings) {
            let threshold = settings.memory_kill_threshold_percent;
            let why = format!(
                "memory is running out: {}; with its reservation and a second's growth, that is {} MiB",
                usage.describe_against(threshold),
                expected >> 20
            );
            let excess = expected - share(capacity, threshold.saturating_sub(KILL_GAP_PERCENT));
            for victim in self.to_kill(pods, excess, now) {
                // The pod is evicted too, or its kubelet would start it again.
                if self.may_evict(victim.0, now) {
                    add(self, victim, Action::Evict, &why);
                }
                add(self, victim, Action::Kill, &why);
            }
        }
        victims
    }

    /// One pod to evict because others are delayed: of those that use much of `resource`, the one of the lowest priority.
    pub(crate) fn select_for_delay<'a>(
        &mut self,
        usage: Usage<'a>,
        resource: Resource,
        why: &str,
        is_managed: impl Fn(&PodMeta) -> bool,
        now: Instant,
    ) -> Option<Victim<'a>> {
        let amount = |usage: &PodUsage| match resource {
            Resource::Cpu => usage.used.unwrap_or_default().millicpu,
            Resource::Memory => held_bytes(usage),
        };
        let pods = Vec::from_iter(
            usage.reclaimed_usages().filter(|(pod, _)| is_managed(pod)).map(|(pod, it)| (pod, amount(it))),
        );
        let much = (pods.iter().map(|it| it.1).max()? / MUCH_DIVISOR).max(1);
        let large = pods.into_iter().filter(|&(_, used)| used >= much);
        // An eviction helps only once its pod has gone.
        if large.clone().any(|(pod, _)| self.is_terminating(pod)) {
            return None;
        }
        let needs_heads = large.clone().all(|(pod, _)| pod.head);
        let open = large.filter(|(pod, _)| self.may_evict(pod, now) && (needs_heads || !pod.head));
        let (pod, used) = open.min_by_key(|&(pod, used)| (pod.priority, Reverse(used)))?;
        self.evictions.entry(pod.uid.clone()).or_default().is_terminating = true;
        let used =
            if resource == Resource::Cpu { format!("{used}m of CPU") } else { format!("{} MiB", used >> 20) };
        let why = format!("{why}; this reclaimed pod uses {used}, at priority {}", pod.priority);
        Some(Victim { pod, action: Action::Evict, why })
    }

    /// The UIDs of the pods whose processes may still be exiting.
    pub(crate) fn recently_killed(&self, now: Instant) -> impl Iterator<Item = String> {
        let is_recent = move |state: &EvictionState| {
            !state.kill_failed && state.killed.is_some_and(|at| now < at + TIME_TO_FREE_MEMORY)
        };
        self.evictions.iter().filter(move |(_, state)| is_recent(state)).map(|(uid, _)| uid.clone())
    }

    pub(crate) fn refused(&mut self, uid: &str, now: Instant) {
        if let Some(state) = self.evictions.get_mut(uid) {
            state.is_terminating = false;
            state.refused = Some(now);
        }
    }

    pub(crate) fn record_failed_kill(&mut self, uid: &str) {
        if let Some(state) = self.evictions.get_mut(uid) {
            state.kill_failed = true;
        }
    }

    fn is_terminating(&self, pod: &PodMeta) -> bool {
        pod.terminating || self.evictions.get(&pod.uid).is_some_and(|state| state.is_terminating)
    }

    fn may_evict(&self, pod: &PodMeta, now: Instant) -> bool {
        let refused = self.evictions.get(&pod.uid).and_then(|state| state.refused);
        !self.is_terminating(pod) && refused.is_none_or(|at| at + RETRY_EVICTION <= now)
    }

    /// Other pods are evicted in place of one whose eviction was refused, but no head is: that would end the job that
    /// the refusal protected.
    fn to_evict<'a>(&self, pods: &[Candidate<'a>], excess: i64, now: Instant) -> Vec<Candidate<'a>> {
        let sum =
            |counts: &dyn Fn(&PodMeta) -> bool| total(pods.iter().filter(|it| counts(it.0)).map(|it| it.1));
        let needs_heads = sum(&|pod| !pod.head || self.is_terminating(pod)) < excess;
        let open = pods.iter().filter(|(pod, _)| self.may_evict(pod, now) && (needs_heads || !pod.head));
        minimal_victims(open.copied(), excess - sum(&|pod| self.is_terminating(pod)))
    }

    /// The memory that is expected to be in use by the next sample, if that reaches the kill threshold.
    fn expected_use_past_kill_threshold(&mut self, usage: Usage, settings: &Settings) -> Option<i64> {
        // The kernel also kills when pods together reach the allocatable, so a reservation counts as used.
        let committed = usage.used().max(total([usage.by_pods(|_| true), usage.reserved()]));
        let (before, last_growth) = self.last.unwrap_or((committed, 0));
        let growth = (committed - before).max(0);
        self.last = Some((committed, growth));
        // Growth counts only if it has lasted for two samples.
        let expected = total([committed, growth.min(last_growth)]);
        let level = |percent| share(usage.capacity(), percent);
        let is_short = committed >= level(settings.memory_evict_threshold_percent);
        if is_short && expected >= level(settings.memory_kill_threshold_percent) {
            Some(expected)
        } else {
            None
        }
    }

    /// Pods that are terminating anyway are killed first.
    fn to_kill<'a>(&self, mut pods: Vec<Candidate<'a>>, excess: i64, now: Instant) -> Vec<Candidate<'a>> {
        let killed_within = |pod: &PodMeta, time| {
            self.evictions.get(&pod.uid).and_then(|state| state.killed).is_some_and(|at| now < at + time)
        };
        let is_dying = |pod: &PodMeta| self.recently_killed(now).any(|uid| uid == pod.uid);
        let dying = total(pods.iter().filter(|(pod, _)| is_dying(pod)).map(|it| it.1));
        pods.sort_by_key(|(pod, _)| !pod.terminating);
        minimal_victims(pods.into_iter().filter(|(pod, _)| !killed_within(pod, RETRY_KILL)), excess - dying)
    }
}

pub(crate) fn is_past_evict_threshold(memory: Usage, settings: &Settings) -> bool {
    memory.used() >= share(memory.capacity(), settings.memory_evict_threshold_percent)
}

/// The first of `pods` that free `excess` together, less those that the later ones make unnecessary.
fn minimal_victims<'a>(pods: impl Iterator<Item = Candidate<'a>>, mut excess: i64) -> Vec<Candidate<'a>> {
    let mut victims = Vec::new();
    for pod in pods.filter(|&(_, used)| used > 0) {
        if excess > 0 {
            excess -= pod.1;
            victims.push(pod);
        }
    }
    // A head goes only after all the others.
    if victims.last().is_some_and(|(pod, _)| !pod.head) {
        for index in (0..victims.len()).rev() {
            if excess + victims[index].1 <= 0 {
                excess += victims.remove(index).1;
            }
        }
    }
    victims
}
