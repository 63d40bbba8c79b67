//! Which reclaimed pods must go when memory runs short.
//!
//! ```text
//!  (running) ──evict──▶ Leaving ──refused──▶ Refused ──5 s──▶ (running)
//!      └──────────────────┴────────kill─────────┴──▶ Killed ──10 s──▶ (running)
//! ```

#[cfg(test)]
mod tests;

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use tokio::time::Instant;
use ullage_proto::{informer::PodMeta, reclaimer::Settings};

use crate::{
    settings::share,
    usage::{Usage, total},
};

const RETRY_EVICTION: Duration = Duration::from_secs(5);
/// How long the kernel has to free a killed pod's memory. What it has after that, as in a tmpfs, is not counted on.
const TIME_TO_FREE_MEMORY: Duration = Duration::from_secs(3);
/// The kubelet may restart a killed pod's containers.
const RETRY_KILL: Duration = Duration::from_secs(10);
/// Killing aims this far below its threshold.
const KILL_GAP_PERCENT: u32 = 2;
/// A pod is measured in its second sample, and may be the very one that should go.
const MAX_SAMPLES_AWAITED: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Evict,
    Kill,
}

pub(crate) struct Victim<'a> {
    pub(crate) pod: &'a PodMeta,
    pub(crate) action: Action,
    /// With the figures.
    pub(crate) why: String,
}

#[derive(Default)]
struct EvictionState {
    /// Its eviction has been asked for, and not refused.
    is_terminating: bool,
    refused: Option<Instant>,
    killed: Option<Instant>,
    /// The last kill failed.
    kill_failed: bool,
}

#[derive(Default)]
pub(crate) struct MemoryPressure {
    /// By UID.
    evictions: BTreeMap<String, EvictionState>,
    /// The memory that was committed in the last sample, and how much that had grown.
    last: Option<(i64, i64)>,
    /// Samples in a row in which eviction was due.
    samples_over: u8,
}

type Candidate<'a> = (&'a PodMeta, i64);

impl MemoryPressure {
    /// `over_limit` are the UIDs and limits of pods that must go whatever the node's state. Only those that pass
    /// `is_managed` are judged.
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
        let mut pass = |this: &mut Self, (pod, used): Candidate<'a>, action, why: &str| {
            let state = this.evictions.entry(pod.uid.clone()).or_default();
            match action {
                Action::Evict => state.is_terminating = true,
                Action::Kill => (state.killed, state.kill_failed) = (Some(now), false),
            }
            let why =
                format!("{why}; this reclaimed pod uses {} MiB, at priority {}", used >> 20, pod.priority);
            victims.push(Victim { pod, action, why });
        };
        let (capacity, used) = (usage.capacity(), usage.used());
        let state = |percent| {
            let used_percent = i128::from(used) * 100 / i128::from(capacity.max(1));
            format!(
                "the node uses {} of {} MiB of memory ({used_percent}%), and its threshold is {percent}%",
                used >> 20,
                capacity >> 20
            )
        };

        for &(pod, used) in &pods {
            let limit = over_limit.iter().find(|(uid, limit)| *uid == pod.uid && used > *limit);
            if let Some((_, limit)) = limit.filter(|_| self.may_evict(pod, now)) {
                pass(self, (pod, used), Action::Evict, &format!("its memory limit is {} MiB", limit >> 20));
            }
        }
        let is_over = is_past_evict_threshold(usage, settings);
        self.samples_over = if is_over { self.samples_over.saturating_add(1) } else { 0 };
        if is_over && (managed.count() == pods.len() || self.samples_over > MAX_SAMPLES_AWAITED) {
            let excess = used - share(capacity, settings.memory_evict_lower_percent);
            for victim in self.to_evict(&pods, excess, now) {
                pass(self, victim, Action::Evict, &state(settings.memory_evict_threshold_percent));
            }
        }
        if let Some(expected) = self.expected_use_past_kill_threshold(usage, settings) {
            let threshold = settings.memory_kill_threshold_percent;
            let why = format!(
                "memory is running out: {}; with its reservation and a second's growth, that is {} MiB",
                state(threshold),
                expected >> 20
            );
            let excess = expected - share(capacity, threshold.saturating_sub(KILL_GAP_PERCENT));
            for victim in self.to_kill(pods, excess, now) {
                // Otherwise its kubelet would only start it again.
                if self.may_evict(victim.0, now) {
                    pass(self, victim, Action::Evict, &why);
                }
                pass(self, victim, Action::Kill, &why);
            }
        }
        victims
    }

    pub(crate) fn refused(&mut self, uid: &str, now: Instant) {
        self.evictions
            .get_mut(uid)
            .into_iter()
            .for_each(|it| (it.is_terminating, it.refused) = (false, Some(now)));
    }

    pub(crate) fn record_failed_kill(&mut self, uid: &str) {
        self.evictions.get_mut(uid).into_iter().for_each(|state| state.kill_failed = true);
    }

    fn is_terminating(&self, pod: &PodMeta) -> bool {
        pod.terminating || self.evictions.get(&pod.uid).is_some_and(|state| state.is_terminating)
    }

    fn may_evict(&self, pod: &PodMeta, now: Instant) -> bool {
        let refused = self.evictions.get(&pod.uid).and_then(|state| state.refused);
        !self.is_terminating(pod) && refused.is_none_or(|at| at + RETRY_EVICTION <= now)
    }

    /// Others make up for a pod that was refused, but no head does: that would end the job that was protected.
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
        // One step is no trend.
        let expected = total([committed, growth.min(last_growth)]);
        let level = |percent| share(usage.capacity(), percent);
        let is_short = committed >= level(settings.memory_evict_threshold_percent);
        (is_short && expected >= level(settings.memory_kill_threshold_percent)).then_some(expected)
    }

    /// Those that are leaving anyway come first.
    fn to_kill<'a>(&self, mut pods: Vec<Candidate<'a>>, excess: i64, now: Instant) -> Vec<Candidate<'a>> {
        let killed_within = |pod: &PodMeta, time| {
            self.evictions.get(&pod.uid).and_then(|state| state.killed).is_some_and(|at| now < at + time)
        };
        let is_dying = |pod: &PodMeta| {
            killed_within(pod, TIME_TO_FREE_MEMORY)
                && self.evictions.get(&pod.uid).is_some_and(|it| !it.kill_failed)
        };
        let dying = total(pods.iter().filter(|(pod, _)| is_dying(pod)).map(|it| it.1));
        pods.sort_by_key(|(pod, _)| !pod.terminating);
        minimal_victims(pods.into_iter().filter(|(pod, _)| !killed_within(pod, RETRY_KILL)), excess - dying)
    }
}

pub(crate) fn is_past_evict_threshold(memory: Usage, settings: &Settings) -> bool {
    memory.used() >= share(memory.capacity(), settings.memory_evict_threshold_percent)
}

/// The first of `pods` that free `excess` together, less those that the later ones make needless.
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
