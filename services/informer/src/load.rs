//! The node's load, for schedulers. Each change is an API write, so it changes only when a scheduler's estimate from the
//! last one would be wrong.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_model::{
    NodeLoad, Resources,
    resources::{CPU, MEMORY, PODS},
};
use ullage_proto::informer::{Amounts, Load, PodMeta, WatchUsageResponse};

/// A pod counts for its requests until it has been measured this often, because few are busy from the start.
const WARM_UP_SAMPLES: u32 = 30;
/// Each sample moves a mean by this part of the difference.
const SMOOTHING: i64 = 15;
/// Use is rounded to the capacity divided by this, and a smaller error is left standing.
const STEPS: i64 = 20;
const RESOURCES: [&str; 2] = [CPU, MEMORY];

pub(crate) struct LoadTracker {
    interval: Duration,
    /// What is used outside the measured pods.
    system: Mean,
    /// By UID.
    pods: HashMap<String, Mean>,
    published: Option<(NodeLoad, Instant)>,
}

#[derive(Clone, Copy, Default)]
struct Mean {
    amounts: [i64; 2],
    samples: u32,
}

impl Mean {
    fn add(&mut self, amounts: [i64; 2]) {
        self.samples = self.samples.saturating_add(1);
        for (mean, amount) in self.amounts.iter_mut().zip(amounts) {
            *mean += (amount - *mean) / i64::from(self.samples).min(SMOOTHING);
        }
    }
}

impl LoadTracker {
    pub(crate) fn new(interval: Duration) -> Self {
        Self { interval, system: Mean::default(), pods: HashMap::default(), published: None }
    }

    /// Takes a sample, and returns the load to publish.
    pub(crate) fn update(&mut self, sample: &WatchUsageResponse, now: Instant) -> Option<Load> {
        if self.interval.is_zero() {
            return None;
        }
        self.smooth(sample);
        let is_due = self.published.as_ref().is_none_or(|(_, at)| now.duration_since(*at) >= self.interval);
        if is_due && self.system.samples >= WARM_UP_SAMPLES {
            self.revise(sample, now);
        }
        let amounts = |all: &Resources| all.iter().map(|(name, amount)| (name.to_string(), amount)).collect();
        self.published
            .as_ref()
            .map(|(load, _)| Load { used: amounts(&load.used), measured: amounts(&load.measured) })
    }

    fn smooth(&mut self, sample: &WatchUsageResponse) {
        let mut previous = std::mem::take(&mut self.pods);
        let mut system = pair(sample.used);
        for (pod, used) in sample.pods.iter().filter_map(|it| Some((it.pod.as_ref()?, pair(Some(it.used?)))))
        {
            let (uid, mut mean) =
                previous.remove_entry(&pod.uid).unwrap_or_else(|| (pod.uid.clone(), Mean::default()));
            // Reclaimed pods give way, so what they use is there for others.
            mean.add(if pod.reclaimed { [0; 2] } else { used });
            self.pods.insert(uid, mean);
            system = [0, 1].map(|index| (system[index] - used[index]).max(0));
        }
        self.system.add(system);
    }

    fn revise(&mut self, sample: &WatchUsageResponse, now: Instant) {
        let all = sample.pods.iter().filter_map(|it| it.pod.as_ref());
        let mean = |pod: &PodMeta| self.pods.get(&pod.uid).filter(|it| it.samples >= WARM_UP_SAMPLES);
        let means = || all.clone().filter_map(mean).chain([&self.system]);
        let used = [0, 1].map(|index| means().map(|it| it.amounts[index]).fold(0, i64::saturating_add));
        let requested = requests(all.clone());
        let current = NodeLoad::new(
            RESOURCES.into_iter().zip(used).collect(),
            requests(all.clone().filter(|pod| mean(pod).is_some())),
        );
        let steps = pair(sample.capacity).map(|capacity| (capacity / STEPS).max(1));

        let is_wrong = |old: &NodeLoad, name, step| {
            let of = |all: &Resources, name| all.get(name).unwrap_or(0);
            let estimate = |load: &NodeLoad| load.estimate(name, of(&requested, name), of(&requested, PODS));
            // The requests of pods that have left would hide those of the next to come.
            let left = of(&old.measured, name) - of(&requested, name);
            (estimate(old) - estimate(&current)).abs().max(left) >= step
        };
        let old = self.published.as_ref().map(|(old, _)| old);
        if old
            .is_none_or(|old| RESOURCES.into_iter().zip(steps).any(|(name, step)| is_wrong(old, name, step)))
        {
            let rounded = [0, 1]
                .map(|index| used[index].saturating_add(steps[index] / 2) / steps[index] * steps[index]);
            self.published =
                Some((NodeLoad::new(RESOURCES.into_iter().zip(rounded).collect(), current.measured), now));
        }
    }
}

fn pair(amounts: Option<Amounts>) -> [i64; 2] {
    amounts.map_or([0; 2], |it| [it.millicpu.max(0), it.memory_bytes.max(0)])
}

fn requests<'a>(pods: impl Iterator<Item = &'a PodMeta>) -> Resources {
    pods.filter(|pod| !pod.reclaimed)
        .flat_map(|pod| [CPU, MEMORY, PODS].map(|name| (name, pod.requests.get(name).copied().unwrap_or(0))))
        .collect()
}

#[cfg(test)]
mod tests {
    use ullage_proto::informer::PodUsage;

    use super::*;

    /// Each load that a node of 10 CPUs publishes in ten minutes: the second, its CPU use, and its measured requests.
    /// `pods` gives each second's pods by UID, request and use.
    fn published(pods: impl Fn(u64) -> Vec<(&'static str, i64, i64)>) -> Vec<(u64, i64, i64)> {
        let (mut tracker, start) = (LoadTracker::new(Duration::from_secs(60)), Instant::now());
        let amounts = |millicpu| Some(Amounts { millicpu, memory_bytes: 0 });
        let mut loads = Vec::new();
        for second in 0..600 {
            let usage = |(uid, request, used): (&str, i64, i64)| {
                let requests = [(CPU.into(), request), (PODS.into(), 1)].into();
                let pod =
                    PodMeta { uid: uid.into(), reclaimed: uid == "batch", requests, ..PodMeta::default() };
                PodUsage { pod: Some(pod), used: amounts(used), ..PodUsage::default() }
            };
            let sample = WatchUsageResponse {
                capacity: Some(Amounts { millicpu: 10_000, memory_bytes: 64 << 30 }),
                used: amounts(500 + pods(second).iter().map(|it| it.2).sum::<i64>()),
                pods: pods(second).into_iter().map(usage).collect(),
                ..WatchUsageResponse::default()
            };
            let load = tracker.update(&sample, start + Duration::from_secs(second));
            loads.extend(load.map(|it| (second, it.used[CPU], it.measured[CPU])));
        }
        loads.dedup_by_key(|it| (it.1, it.2));
        loads
    }

    #[test]
    fn noise_and_reclaimed_pods_change_nothing() {
        let pods =
            |second| vec![("web", 4000, 1000 + second as i64 % 2 * 2000), ("batch", 0, second as i64 * 10)];
        assert_eq!(published(pods), [(29, 2500, 4000)]);
    }

    #[test]
    fn a_new_pod_is_reported_only_if_it_does_not_use_what_it_requests() {
        let with = |used| move |second| Vec::from_iter((second >= 100).then_some(("new", 3000, used)));
        let with_web =
            |used| published(move |second| [vec![("web", 1000, 1000)], with(used)(second)].concat());
        assert_eq!(with_web(3000), [(29, 1500, 1000)]);
        assert_eq!(with_web(0), [(29, 1500, 1000), (129, 1500, 4000)]);
    }

    #[test]
    fn a_load_that_keeps_changing_is_published_once_in_an_interval() {
        let seconds =
            Vec::from_iter(published(|second| vec![("web", 0, second as i64 * 15)]).iter().map(|it| it.0));
        assert_eq!(seconds, Vec::from_iter((29..600).step_by(60)));
    }

    #[test]
    fn an_idle_pod_that_leaves_is_reported() {
        let pods = |second| {
            [vec![("web", 0, 0)], Vec::from_iter((second < 200).then_some(("idle", 5000, 0)))].concat()
        };
        assert_eq!(published(pods), [(29, 500, 5000), (200, 500, 0)]);
    }
}
