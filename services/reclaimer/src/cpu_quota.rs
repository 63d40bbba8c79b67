//! The total CPU quota of reclaimed pods, and each pod's part of it. All figures are millicores.

use ullage_proto::{
    informer::HostApplication,
    reclaimer::{Budget, Settings},
};

use crate::{
    settings::share,
    usage::{Usage, total},
};

/// Koordinator's minimum, for all pods together.
const MIN_TOTAL: i64 = 20;
/// The kernel's minimum, for one cgroup.
pub(crate) const MIN_QUOTA: i64 = 10;
/// The total rises by at most this share of the node with each sample.
const MAX_RISE_PERCENT: u32 = 10;
/// A change of less than this share of the node is ignored.
const IGNORED_PERCENT: u32 = 1;
/// A pod first gets up to one and a half times its usage, plus this.
const HEADROOM: i64 = 50;

/// The total quota. `before` is the previous total, if the pods were limited.
pub(crate) fn available(usage: Usage, settings: &Settings, before: Option<i64>) -> Budget {
    let is_best_effort = |it: &HostApplication| it.qos == "BE" && it.cgroup_dir.contains("besteffort");
    let capacity = usage.capacity();
    let ceiling = share(capacity, settings.cpu_suppress_threshold_percent);
    let system = usage.by_system(|_| true).max(usage.reserved());
    let others =
        total([usage.by_pods(|pod| !pod.reclaimed), usage.by_applications(|it| !is_best_effort(it))]);
    let floor = share(capacity, settings.cpu_suppress_min_percent).max(MIN_TOTAL);
    let left = (ceiling - total([system, others])).max(floor);
    let granted = match before {
        Some(before) if left > floor && (left - before).abs() < share(capacity, IGNORED_PERCENT) => before,
        Some(before) => left.min(before.saturating_add(share(capacity, MAX_RISE_PERCENT))).max(floor),
        None => left,
    };
    Budget { ceiling, system, others, floor, left, granted }
}

/// What one pod's part of the total depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CpuDemand {
    /// The most that the pod may have.
    pub(crate) max: i64,
    pub(crate) weight: i64,
    pub(crate) used: Option<i64>,
}

/// Divides `budget` in proportion to the weights, except that what a pod is unlikely to use goes to the others first.
pub(crate) fn divide(budget: i64, demands: &[CpuDemand]) -> Vec<i64> {
    let mut parts = vec![MIN_QUOTA; demands.len()];
    let likely =
        |it: &CpuDemand| it.used.map_or(it.max, |used| total([used, used / 2, HEADROOM]).min(it.max));
    top_up(&mut parts, budget, demands, likely);
    top_up(&mut parts, budget, demands, |demand| demand.max);
    parts
}

/// Adds what is left of `budget` to `parts` by weighted max-min fairness, up to each pod's `limit`.
fn top_up(parts: &mut [i64], budget: i64, demands: &[CpuDemand], limit: impl Fn(&CpuDemand) -> i64) {
    let mut left = i128::from((budget - total(parts.iter().copied())).max(0));
    let mut shortfalls = Vec::new();
    for (part, demand) in parts.iter_mut().zip(demands) {
        let shortfall = i128::from((limit(demand) - *part).max(0));
        shortfalls.push((part, shortfall, i128::from(demand.weight.max(1))));
    }
    // The pods that need least for their weight come first, so that what they leave goes to the rest.
    shortfalls.sort_by(|(_, a, a_weight), (_, b, b_weight)| (a * b_weight).cmp(&(b * a_weight)));
    let mut weights: i128 = shortfalls.iter().map(|(_, _, weight)| weight).sum();
    for (part, shortfall, weight) in shortfalls {
        let given = shortfall.min(left * weight / weights);
        *part += given as i64;
        left -= given;
        weights -= weight;
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
    use ullage_proto::informer::WatchUsageResponse;

    use super::*;
    use crate::fixtures::*;

    #[test]
    fn what_is_left_is_as_in_koordinator() {
        let node = |used, batch_used| {
            sample(
                (20, 0),
                (used, 0),
                vec![service((0, 0), Some((8, 0))), batch("b", (0, 0), Some((batch_used, 0)))],
            )
        };
        let with = |qos, dir| WatchUsageResponse {
            host_applications: vec![application("", qos, dir, (1, 0))],
            ..node(12, 2)
        };
        for (sample, least, want) in [
            (node(12, 2), 0, 4000),
            (node(11, 4), 0, 6000),
            (with("LS", "host"), 0, 4000),
            (with("BE", "kubepods/besteffort/host"), 0, 5000),
            (node(12, 2), 60, 12_000),
            (node(20, 2), 0, 20),
        ] {
            let settings =
                settings(&format!("--cpu-suppress-threshold-percent 70 --cpu-suppress-min-percent {least}"));
            assert_eq!(available(Usage::cpu(&sample), &settings, None).granted, want);
        }
    }

    #[test]
    fn the_total_falls_at_once_rises_in_steps_and_ignores_jitter() {
        for (used, before, want) in [
            (32, Some(10_000), 18_000),
            (32, Some(19_000), 20_000),
            (32, Some(24_000), 20_000),
            (32, Some(19_800), 19_800),
            (32, None, 20_000),
            (52, Some(800), 20),
        ] {
            let sample = sample((80, 0), (used, 0), vec![]);
            assert_eq!(
                available(Usage::cpu(&sample), &settings("--cpu-policy quota"), before).granted,
                want,
                "{before:?}"
            );
        }
    }

    fn demand(max: i64, used: Option<i64>) -> CpuDemand {
        CpuDemand { max, weight: max, used }
    }

    #[test]
    fn pods_share_by_their_requests_and_busy_pods_get_what_idle_ones_leave() {
        assert_eq!(divide(9000, &[demand(1000, Some(0)), demand(3000, Some(3000))]), [1000, 3000]);
        assert_eq!(divide(2020, &[demand(1000, None), demand(3000, None)]), [510, 1510]);
        assert_eq!(divide(2000, &[demand(3000, Some(0)), demand(3000, Some(1500))]), [50, 1950]);
        assert_eq!(divide(20, &[demand(1, None); 3]), [MIN_QUOTA; 3]);
    }

    fn any_demand() -> impl Strategy<Value = CpuDemand> {
        let max = prop_oneof![19 => MIN_QUOTA..4000, 1 => Just(i64::MAX)];
        (max, prop::option::of(0..4000i64)).prop_map(|(max, used)| demand(max, used))
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_parts_add_up_to_the_total_or_to_all_that_was_requested(
            demands in vec(any_demand(), 0..9),
            budget in 100..20_000i64,
        ) {
            let parts = divide(budget, &demands);
            prop_assert_eq!(parts.len(), demands.len());
            for (part, demand) in parts.iter().zip(&demands) {
                prop_assert!((MIN_QUOTA..=demand.max).contains(part));
            }
            // Each part is rounded down.
            let due = budget.min(total(demands.iter().map(|demand| demand.max)));
            prop_assert!((0..=demands.len() as i64).contains(&(due - total(parts))));
        }
    }
}
