//! The CPU that is left for reclaimed pods, and each one's part of it. All figures are millicores.

use ullage_proto::{
    informer::HostApplication,
    reclaimer::{Budget, Settings},
};

use crate::{
    settings::share,
    usage::{Usage, total},
};

/// Koordinator's least, for all pods together.
const MIN_TOTAL: i64 = 20;
/// The kernel's least, for one cgroup.
pub(crate) const MIN_QUOTA: i64 = 10;
const MAX_RISE_PERCENT: u32 = 10;
const IGNORED_PERCENT: u32 = 1;
/// A pod is first offered half as much again as it used, and this.
const HEADROOM: i64 = 50;

/// `before` is what the pods had, if they were limited.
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

#[derive(Clone, Copy)]
pub(crate) struct CpuDemand {
    /// The most that the pod may have.
    pub(crate) max: i64,
    pub(crate) weight: i64,
    pub(crate) used: Option<i64>,
}

/// In proportion to the weights, except that what a pod has no use for goes to the others first.
pub(crate) fn divide(budget: i64, demands: &[CpuDemand]) -> Vec<i64> {
    let mut parts = vec![MIN_QUOTA; demands.len()];
    let likely =
        |it: &CpuDemand| it.used.map_or(it.max, |used| total([used, used / 2, HEADROOM]).min(it.max));
    top_up(&mut parts, budget, demands, likely);
    top_up(&mut parts, budget, demands, |demand| demand.max);
    parts
}

fn top_up(parts: &mut [i64], budget: i64, demands: &[CpuDemand], limit: impl Fn(&CpuDemand) -> i64) {
    let mut left = i128::from((budget - total(parts.iter().copied())).max(0));
    let wants =
        |(part, demand): (&'_ i64, &CpuDemand)| ((limit(demand) - *part).max(0), demand.weight.max(1));
    let mut order: Vec<_> = parts
        .iter()
        .zip(demands)
        .map(wants)
        .map(|(a, b)| (i128::from(a), i128::from(b)))
        .enumerate()
        .collect();
    order.sort_by(|(_, a), (_, b)| (a.0 * b.1).cmp(&(b.0 * a.1)));
    let mut weights: i128 = order.iter().map(|(_, (_, weight))| weight).sum();
    for (index, (wanted, weight)) in order {
        let given = wanted.min(left * weight / weights);
        parts[index] += given as i64;
        (left, weights) = (left - given, weights - weight);
    }
}

#[cfg(test)]
mod tests {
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
            assert_eq!(available(Usage::cpu(&sample), &settings(""), before).granted, want, "{before:?}");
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

    #[test]
    fn the_parts_add_up_to_the_budget_or_to_all_that_was_asked() {
        let rng = &mut fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let max =
                |rng: &mut fastrand::Rng| if rng.u8(..20) == 0 { i64::MAX } else { rng.i64(MIN_QUOTA..4000) };
            let demands: Vec<_> =
                (0..rng.usize(..9)).map(|_| demand(max(rng), rng.bool().then(|| rng.i64(0..4000)))).collect();
            let budget = rng.i64(100..20_000);
            let parts = divide(budget, &demands);
            assert!(parts.iter().zip(&demands).all(|(part, demand)| (MIN_QUOTA..=demand.max).contains(part)));
            let due = budget.min(total(demands.iter().map(|demand| demand.max)));
            assert!((0..=demands.len() as i64).contains(&(due - total(parts))));
        }
    }
}
