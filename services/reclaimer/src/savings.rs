//! Counts what reclaiming has gained, and what evictions have lost.

use std::{collections::BTreeMap, sync::atomic::AtomicU64, time::Duration};

use prometheus_client::metrics::{counter::Counter, family::Family};
use ullage_mesh::Mesh;
use ullage_proto::{informer::WatchUsageResponse, reclaimer::Terms};

use crate::usage::Usage;

type Counters = Family<[(&'static str, &'static str); 1], Counter<f64, AtomicU64>>;

/// Core-seconds, and byte-seconds.
type Work = [f64; 2];

pub(crate) struct Savings {
    counters: [Counters; 2],
    /// By UID: what each reclaimed pod has used. `None` once that has been counted as lost.
    pods: BTreeMap<String, Option<Work>>,
}

impl Savings {
    pub(crate) fn new(mesh: &Mesh) -> Self {
        let help = |resource| {
            format!(
                "{resource} that was offerable, that reclaimed pods used, and that evicted pods had used (lost)"
            )
        };
        let counters = [("reclaimer_cpu_core_seconds", "CPU"), ("reclaimer_memory_byte_seconds", "Memory")];
        Self::with(counters.map(|(name, resource)| mesh.metric(name, &help(resource), Counters::default())))
    }

    fn with(counters: [Counters; 2]) -> Self {
        let savings = Self { counters, pods: BTreeMap::new() };
        for kind in ["offerable", "used", "lost"] {
            savings.add(kind, [0.0; 2]);
        }
        savings
    }

    /// Counts a sample that stands for the time `elapsed`. All that the pods with the UIDs `lost` have used is lost, once.
    pub(crate) fn record(
        &mut self,
        sample: &WatchUsageResponse,
        terms: &[Terms; 2],
        elapsed: Duration,
        lost: &[String],
    ) {
        let over_time = |millicpu: i64, bytes: i64| {
            [millicpu.max(0) as f64 / 1000.0, bytes.max(0) as f64].map(|it| it * elapsed.as_secs_f64())
        };
        self.add("offerable", over_time(terms[0].offerable, terms[1].offerable));
        let mut previous = std::mem::take(&mut self.pods);
        for (pod, usage) in Usage::cpu(sample).reclaimed_usages() {
            let used = usage.used.map_or([0.0; 2], |it| over_time(it.millicpu, it.memory_bytes));
            self.add("used", used);
            let (uid, work) =
                previous.remove_entry(&pod.uid).unwrap_or_else(|| (pod.uid.clone(), Some([0.0; 2])));
            // The kernel's count of CPU time includes what came before this process did.
            self.pods.insert(
                uid,
                work.map(|[cpu, memory]| [cpu.max(usage.cpu_time_millis as f64 / 1000.0), memory + used[1]]),
            );
        }
        for uid in lost {
            if let Some(work) = self.pods.get_mut(uid).or(previous.get_mut(uid)).and_then(Option::take) {
                self.add("lost", work);
            }
        }
    }

    fn add(&self, kind: &'static str, work: Work) {
        for (counters, amount) in self.counters.iter().zip(work) {
            counters.get_or_create(&[("kind", kind)]).inc_by(amount);
        }
    }
}

#[cfg(test)]
mod tests {
    use ullage_proto::informer::PodUsage;

    use super::*;
    use crate::fixtures::*;

    #[test]
    fn an_evicted_pods_whole_life_is_lost_once() {
        let mut savings = Savings::with(Default::default());
        let terms = [3000, G].map(|offerable| Terms { offerable, ..Terms::default() });
        for second in [2, 4, 6] {
            let old =
                PodUsage { cpu_time_millis: 100_000 + 2000 * second, ..batch("old", (1, 1), Some((2, 1))) };
            let pods = vec![service((1, 1), Some((1, 1))), old, batch("other", (1, 1), Some((1, 1)))];
            savings.record(
                &sample((8, 8), (4, 3), pods),
                &terms,
                Duration::from_secs(2),
                &Vec::from_iter((second >= 4).then(|| "old".into())),
            );
        }
        let count = |kind| savings.counters.each_ref().map(|it| it.get_or_create(&[("kind", kind)]).get());
        assert_eq!(["offerable", "used", "lost"].map(count), [[18.0, 6e9], [18.0, 12e9], [108.0, 4e9]]);
    }
}
