//! How much of a node is idle, by Koordinator's formula.

use std::collections::BTreeSet;

use ullage_model::resources::CPU;
use ullage_proto::{
    informer::{PodMeta, QosLevel},
    reclaimer::Terms,
};

use crate::{
    settings::{Policy, share},
    usage::{Usage, total},
};

/// Pods that come and go without pause must not hide a real rise in the system's use for longer than this.
const MAX_CARRIED_SAMPLES: u8 = 5;

/// Works out the idle amount of one resource, from one sample to the next.
///
/// What a reclaimed pod uses in its first and last second is in the node's figure and in no pod's. So while such a
/// pod starts or ends, the system's usage is capped at its previous value.
#[derive(Default)]
pub(crate) struct IdleCalculator {
    /// The UIDs of the reclaimed pods that the last sample measured.
    measured: BTreeSet<String>,
    /// The system's usage as it was last counted.
    system: Option<i64>,
    /// For how many samples in a row `system` has been capped.
    carried: u8,
}

impl IdleCalculator {
    /// The terms of the formula. `offered` and `offerable` are left at zero.
    pub(crate) fn terms(&mut self, usage: Usage, threshold_percent: u32, policy: Policy) -> Terms {
        let capacity = usage.capacity();
        let reserved = usage.reserved();
        let margin = share(capacity, 100 - threshold_percent);
        let system = if policy == Policy::Request { 0 } else { self.system(usage) };
        let counted = |(pod, used): (&PodMeta, Option<i64>)| {
            let request = pod.requests.get(usage.resource).map_or(0, |&request| request.max(0));
            let has_own_cpus = usage.resource == CPU && pod.qos_level() == QosLevel::DedicatedCores;
            match (policy, used) {
                (Policy::Request, _) | (_, None) => request,
                (Policy::Usage, Some(used)) if !has_own_cpus => used,
                (Policy::Usage | Policy::MaxUsageRequest, Some(used)) => request.max(used),
            }
        };
        let pods = total(usage.pods().filter(|(pod, _)| !pod.reclaimed).map(counted));
        let idle = (capacity - margin - total([system.max(reserved), pods])).max(0);
        Terms { capacity, margin, system, reserved, pods, idle, ..Terms::default() }
    }

    fn system(&mut self, usage: Usage) -> i64 {
        let seen = usage.by_system(|it| matches!(it.priority.as_str(), "koord-batch" | "koord-free"));
        let measured =
            usage.reclaimed_pods().filter_map(|(pod, used)| used.map(|_| pod.uid.clone())).collect();
        let before = std::mem::replace(&mut self.measured, measured);
        let is_changing = !before.is_subset(&self.measured)
            || usage.reclaimed_pods().any(|(pod, used)| used.is_none() && !pod.cgroup_dir.is_empty());
        if let Some(last) = self.system
            && is_changing
            && last < seen
            && self.carried < MAX_CARRIED_SAMPLES
        {
            self.carried += 1;
            return last;
        }
        self.carried = 0;
        self.system = Some(seen);
        seen
    }
}

#[cfg(test)]
mod tests {
    use ullage_proto::informer::{PodUsage, WatchUsageResponse};

    use super::{Policy::*, *};
    use crate::{fixtures::*, usage};

    /// The node in Koordinator's own tests, whose system uses 7 cores and 12G.
    fn busy_node() -> WatchUsageResponse {
        let pods = [
            service((20, 20), Some((11, 11))),
            batch("b", (0, 0), Some((10, 10))),
            service((20, 40), Some((22, 22))),
        ];
        sample((100, 120), (50, 55), pods.into())
    }

    fn idle_by(sample: &WatchUsageResponse, cpu: (u32, Policy), memory: (u32, Policy)) -> Pair {
        let idle = |usage, (percent, policy)| IdleCalculator::default().terms(usage, percent, policy).idle;
        let both = (idle(usage::Usage::cpu(sample), cpu), idle(usage::Usage::memory(sample), memory));
        assert_eq!((both.0 % 1000, both.1 % G), (0, 0));
        (both.0 / 1000, both.1 / G)
    }

    fn idle(sample: &WatchUsageResponse) -> Pair {
        idle_by(sample, (65, Usage), (65, Usage))
    }

    #[test]
    fn each_policy_gives_koordinators_figures() {
        assert_eq!(idle(&busy_node()), (25, 33));
        assert_eq!(idle_by(&busy_node(), (70, Usage), (80, Request)), (30, 36));
        assert_eq!(idle_by(&busy_node(), (70, MaxUsageRequest), (80, Request)), (21, 36));
    }

    #[test]
    fn a_larger_reservation_replaces_system_use() {
        assert_eq!(
            idle(&WatchUsageResponse { reservation: Some(amounts((10, 20))), ..busy_node() }),
            (22, 25)
        );
        assert_eq!(
            idle(&WatchUsageResponse { allocatable: Some(amounts((90, 100))), ..busy_node() }),
            (22, 25)
        );
    }

    #[test]
    fn only_a_batch_host_application_is_left_out_of_the_system() {
        for (priority, want) in [("koord-prod", (25, 33)), ("koord-batch", (27, 36))] {
            let host_applications = vec![application(priority, "", "", (2, 3))];
            assert_eq!(idle(&WatchUsageResponse { host_applications, ..busy_node() }), want);
        }
    }

    #[test]
    fn a_pod_counts_its_request_until_it_is_measured_and_for_cpus_of_its_own() {
        let with = |pod| sample((100, 120), (1, 1), vec![pod]);
        for policy in [Usage, MaxUsageRequest] {
            assert_eq!(idle_by(&with(service((8, 6), None)), (65, policy), (65, policy)), (56, 71));
        }
        let dedicated =
            edited(service((8, 6), Some((1, 1))), |pod| pod.set_qos_level(QosLevel::DedicatedCores));
        assert_eq!(idle(&with(dedicated)), (57, 77));
    }

    #[test]
    fn only_the_shared_pool_is_offered() {
        for used in [0, 28] {
            let pinned = PodUsage { exclusive_millicpu: 28_000, ..service((28, 0), Some((used, 0))) };
            let mut sample = sample((32, 1), (used + 1, 0), vec![pinned]);
            usage::keep_shared_pool(&mut sample);
            let cpu = usage::Usage::cpu(&sample);
            for policy in [Usage, MaxUsageRequest] {
                assert_eq!(IdleCalculator::default().terms(cpu, 60, policy).idle, 1400);
            }
            assert_eq!(crate::cpu_quota::available(cpu, &settings("--cpu-policy quota"), None).granted, 1600);
        }
    }

    #[test]
    fn there_is_no_floor_above_zero() {
        assert_eq!(idle(&sample((100, 120), (90, 100), vec![service((1, 1), Some((90, 100)))])), (0, 0));
        assert_eq!(idle(&WatchUsageResponse { used: None, ..sample((100, 120), (0, 0), vec![]) }), (0, 0));
    }

    #[test]
    fn the_figure_does_not_jump_when_a_batch_pod_starts_or_ends() {
        let mut calculator = IdleCalculator::default();
        let mut idle = |used, pods| {
            calculator.terms(usage::Usage::cpu(&sample((100, 1), (used, 0), pods)), 60, Usage).idle
        };
        assert_eq!(idle(5, vec![]), 55_000);
        assert_eq!(idle(25, vec![batch("b", (30, 0), None)]), 55_000);
        assert_eq!(idle(35, vec![batch("b", (30, 0), Some((30, 0)))]), 55_000);
        assert_eq!(idle(20, vec![]), 55_000);
        assert_eq!(idle(20, vec![]), 40_000);
        let rising: Vec<_> = (0..6).map(|_| idle(50, vec![batch("c", (1, 0), None)])).collect();
        assert_eq!(rising[4..], [40_000, 10_000]);
    }
}
