//! Finds the pods that reclaimed pods delay.
//!
//! A pod also waits for its own threads and for other services. So each has a baseline, which is learnt from the samples
//! in which reclaimed pods cannot be the cause. A throttle brings such samples about.

#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, fmt};

use ullage_model::resources::MEMORY;
use ullage_proto::informer::WatchUsageResponse;

use crate::{
    cpu_quota::MIN_QUOTA,
    settings::share,
    usage::{Usage, held_bytes, total},
};

/// Added to the time that a wait is compared with, because on a full node every daemon waits some tens of milliseconds a
/// second, however little it runs.
const DAMPING_MILLIS: f64 = 500.0;
/// Without pressure stall information, reading this much again each second counts as a wait of 1%.
const REFAULT_BYTES_PER_PERCENT: f64 = 100.0 * 1024.0;
/// Reclaimed pods delay nobody while they use no more than this and their least quotas.
const HARMLESS_MILLICPU: i64 = 100;
/// Nor while they hold less than this share of the memory, or more than [`AMPLE_FREE_PERCENT`] is free.
const HARMLESS_MEMORY_PERCENT: u32 = 1;
const AMPLE_FREE_PERCENT: u32 = 5;
/// A pod that has this share of its memory limit is short of memory whatever others do.
const OWN_LIMIT_PERCENT: u32 = 90;
/// A throttle frees little memory, so a pod's baseline for memory is taken from this many first samples too.
const FIRST_SAMPLES: u32 = 5;
/// How much of the difference one sample moves a baseline. It falls slowly, because a service's bursts come back.
const RISE: f64 = 0.5;
const FALL: f64 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Resource {
    Cpu,
    Memory,
}

/// A pod's wait beyond its baseline. Figures are percentages of the time that it ran or waited.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Delay {
    pub(crate) pod: String,
    pub(crate) resource: Resource,
    pub(crate) percent: f64,
    pub(crate) baseline: f64,
    /// The figures stand for pages that were read again.
    pub(crate) is_by_refaults: bool,
}

impl Delay {
    pub(crate) fn excess(&self) -> f64 {
        self.percent - self.baseline
    }
}

impl fmt::Display for Delay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pod, percent, baseline, .. } = self;
        if self.is_by_refaults {
            let [now, usual] =
                [percent, baseline].map(|it| it * REFAULT_BYTES_PER_PERCENT / f64::from(1 << 20));
            return write!(
                f,
                "{pod} reads {now:.1} MiB/s of lost page cache again, against a baseline of {usual:.1}"
            );
        }
        let resource = if self.resource == Resource::Cpu { "CPU" } else { "memory" };
        write!(
            f,
            "{pod} waits for {resource} {percent:.0}% of the time, against a baseline of {baseline:.0}%"
        )
    }
}

/// The baselines of pods by UID, and of host applications by cgroup.
#[derive(Default)]
pub(crate) struct Baselines(BTreeMap<String, Baseline>);

#[derive(Default)]
struct Baseline {
    /// For CPU and for memory.
    percents: [f64; 2],
    samples: u32,
}

/// One sample of a pod or a host application that reclaimed pods could delay.
struct Waits<'a> {
    id: &'a String,
    name: &'a str,
    /// For CPU and for memory, where they say something about other pods.
    percents: [Option<f64>; 2],
    is_by_refaults: bool,
}

impl Baselines {
    /// Learns from a sample, and returns its longest delay for CPU and for memory that reclaimed pods may have caused.
    /// `floor` is the least CPU that a throttle leaves them.
    pub(crate) fn longest_delays(&mut self, sample: &WatchUsageResponse, floor: i64) -> [Option<Delay>; 2] {
        let mut previous = std::mem::take(&mut self.0);
        let mut longest: [Option<Delay>; 2] = [None, None];
        let (uses_cpu, takes_memory) = (uses_cpu(sample, floor), takes_scarce_memory(sample));
        for waits in all_waits(sample) {
            let (id, mut known) =
                previous.remove_entry(waits.id).unwrap_or_else(|| (waits.id.clone(), Baseline::default()));
            known.samples = known.samples.saturating_add(1);
            let suspects = [uses_cpu, takes_memory && known.samples > FIRST_SAMPLES];
            for (index, resource) in [Resource::Cpu, Resource::Memory].into_iter().enumerate() {
                let Some(percent) = waits.percents[index] else { continue };
                let baseline = &mut known.percents[index];
                if percent <= *baseline {
                    *baseline += (percent - *baseline) * FALL;
                } else if !suspects[index] {
                    *baseline += (percent - *baseline) * RISE;
                } else if longest[index].as_ref().is_none_or(|it| it.excess() < percent - *baseline) {
                    let is_by_refaults = resource == Resource::Memory && waits.is_by_refaults;
                    longest[index] = Some(Delay {
                        pod: waits.name.into(),
                        resource,
                        percent,
                        baseline: *baseline,
                        is_by_refaults,
                    });
                }
            }
            self.0.insert(id, known);
        }
        longest
    }

    /// Takes the next samples' waits for memory as the pods' own.
    pub(crate) fn learn_again(&mut self) {
        for baseline in self.0.values_mut() {
            baseline.samples = 0;
        }
    }
}

fn all_waits(sample: &WatchUsageResponse) -> impl Iterator<Item = Waits<'_>> {
    let pods = sample.pods.iter().filter_map(|usage| {
        let pod = usage.pod.as_ref().filter(|pod| !pod.reclaimed)?;
        let ran = total([usage.used?.millicpu, usage.exclusive_millicpu]);
        let by_refaults = usage.refault_bytes as f64 / REFAULT_BYTES_PER_PERCENT;
        let memory = usage.memory_wait_millis.map_or(by_refaults, |millis| percent(millis, ran));
        let is_at_own_limit =
            pod.limits.get(MEMORY).is_some_and(|&limit| held_bytes(usage) >= share(limit, OWN_LIMIT_PERCENT));
        let percents =
            [usage.cpu_wait_millis.map(|millis| percent(millis, ran)), (!is_at_own_limit).then_some(memory)];
        Some(Waits {
            id: &pod.uid,
            name: &pod.key,
            percents,
            is_by_refaults: usage.memory_wait_millis.is_none(),
        })
    });
    let applications = sample.host_applications.iter().filter_map(|usage| {
        let (application, ran) = (usage.application.as_ref()?, usage.used?.millicpu);
        let percents = [usage.cpu_wait_millis.map(|millis| percent(millis, ran)), None];
        Some(Waits { id: &application.cgroup_dir, name: &application.name, percents, is_by_refaults: false })
    });
    pods.chain(applications)
}

fn percent(waited_millis: i64, ran_millis: i64) -> f64 {
    let [waited, ran] = [waited_millis, ran_millis].map(|millis| millis.max(0) as f64);
    100.0 * waited / (waited + ran + DAMPING_MILLIS)
}

fn uses_cpu(sample: &WatchUsageResponse, floor: i64) -> bool {
    let cpu = Usage::cpu(sample);
    let least = (MIN_QUOTA * cpu.reclaimed_pods().count() as i64).max(floor + floor / 10);
    cpu.by_pods(|pod| pod.reclaimed) > HARMLESS_MILLICPU + least
}

fn takes_scarce_memory(sample: &WatchUsageResponse) -> bool {
    let memory = Usage::memory(sample);
    let held = total(memory.reclaimed_usages().map(|(_, usage)| held_bytes(usage)));
    // The kernel reclaims from pods once they have the allocatable, however much of the reservation is free.
    let ample = total([memory.reserved(), share(memory.capacity(), AMPLE_FREE_PERCENT)]);
    held > share(memory.capacity(), HARMLESS_MEMORY_PERCENT)
        && sample.free_memory_bytes.is_none_or(|free| free < ample)
}
