//! Throttles a reclaimed pod that keeps reading what the kernel has just dropped from its page cache.
//!
//! Such a pod loads the disk, for which cgroups have no weight that works everywhere.

use std::collections::BTreeMap;

use ullage_proto::informer::PodMeta;

use crate::{
    cpu_quota::MIN_QUOTA,
    settings::share,
    usage::{Usage, held_bytes},
};

/// No disk notices less than this each second.
const MIN_REFAULT_BYTES: i64 = 16 << 20;
const THROTTLE_AFTER_SAMPLES: u32 = 3;
const RELEASE_AFTER_SAMPLES: u32 = 60;
/// Each throttle leaves the pod its CPU use divided by this.
const CUT_DIVISOR: i64 = 4;

#[derive(Default)]
pub(crate) struct Thrashing {
    /// By UID.
    pods: BTreeMap<String, State>,
}

#[derive(Default)]
struct State {
    /// Samples in a row with thrashing, and without.
    thrashed: u32,
    calm: u32,
    millicpu: Option<i64>,
}

impl Thrashing {
    /// Takes a sample. Returns the pods that have become throttled, each with the figures.
    pub(crate) fn update<'a>(
        &mut self,
        usage: Usage<'a>,
        threshold_percent: u32,
    ) -> Vec<(&'a PodMeta, String)> {
        let mut previous = std::mem::take(&mut self.pods);
        let mut throttled = Vec::new();
        for (pod, usage) in usage.reclaimed_usages().filter(|_| threshold_percent > 0) {
            let held = held_bytes(usage);
            let is_thrashing = usage.refault_bytes >= share(held, threshold_percent).max(MIN_REFAULT_BYTES);
            let Some(mut state) = previous.remove(&pod.uid).or_else(|| is_thrashing.then(State::default))
            else {
                continue;
            };
            (state.thrashed, state.calm) =
                if is_thrashing { (state.thrashed + 1, 0) } else { (0, state.calm + 1) };
            if state.thrashed >= THROTTLE_AFTER_SAMPLES {
                let millicpu = (usage.used.unwrap_or_default().millicpu / CUT_DIVISOR).max(MIN_QUOTA);
                if state.millicpu.replace(millicpu).is_none() {
                    let (refault, held) = (usage.refault_bytes >> 20, held >> 20);
                    let why = format!(
                        "this reclaimed pod has {held} MiB of memory and reads {refault} MiB/s of lost page cache again, so its \
                         CPU is limited to {millicpu}m; it may need more memory"
                    );
                    throttled.push((pod, why));
                }
            }
            if state.calm < RELEASE_AFTER_SAMPLES {
                self.pods.insert(pod.uid.clone(), state);
            }
        }
        throttled
    }

    /// Each throttled pod's UID and quota.
    pub(crate) fn quotas(&self) -> impl Iterator<Item = (String, i64)> {
        self.pods.iter().filter_map(|(uid, state)| Some((uid.clone(), state.millicpu?)))
    }
}

#[cfg(test)]
mod tests {
    use ullage_proto::informer::{Amounts, PodUsage};

    use super::*;
    use crate::fixtures::*;

    /// The quota after each second, of a pod with 1G that reads `bytes` again in each second of CPU time.
    fn quotas(bytes: i64, threshold_percent: u32) -> (Vec<i64>, usize) {
        let (mut thrashing, mut millicpu, mut events) = (Thrashing::default(), 1000, 0);
        let second = |_| {
            let used = Some(Amounts { millicpu, memory_bytes: G });
            let pod = PodUsage { used, refault_bytes: bytes / 1000 * millicpu, ..batch("a", (1, 1), None) };
            events +=
                thrashing.update(Usage::memory(&sample((8, 8), (1, 1), vec![pod])), threshold_percent).len();
            millicpu = thrashing.quotas().next().map_or(1000, |(_, quota)| quota);
            millicpu
        };
        (Vec::from_iter((0..65).map(second)), events)
    }

    #[test]
    fn a_pod_is_cut_until_it_reads_less_than_the_threshold_and_is_tried_again_after_a_minute() {
        let (seconds, events) = quotas(4 * G, 50);
        assert_eq!((&seconds[..6], events), (&[1000, 1000, 250, 62, 62, 62][..], 1));
        assert_eq!(seconds[62..], [62, 1000, 1000]);
        for (bytes, threshold_percent) in [(G / 4, 50), (4 * G, 0)] {
            assert_eq!(quotas(bytes, threshold_percent), (vec![1000; 65], 0));
        }
    }
}
