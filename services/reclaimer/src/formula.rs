//! How much of a node is idle, by Koordinator's `usage` policy.

use ullage_model::resources::{CPU, MEMORY};
use ullage_proto::{
    informer::{Amounts, WatchUsageResponse},
    reclaimer::Terms,
};

#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Thresholds {
    /// Offer CPU until this share of the node would be in use
    #[arg(long, env = "ULLAGE_CPU_RECLAIM_THRESHOLD_PERCENT", value_name = "PERCENT", default_value_t = 60)]
    #[arg(value_parser = clap::value_parser!(u8).range(..=100))]
    cpu_reclaim_threshold_percent: u8,
    /// Offer memory until this share of the node would be in use
    #[arg(
        long,
        env = "ULLAGE_MEMORY_RECLAIM_THRESHOLD_PERCENT",
        value_name = "PERCENT",
        default_value_t = 65
    )]
    #[arg(value_parser = clap::value_parser!(u8).range(..=100))]
    memory_reclaim_threshold_percent: u8,
}

/// The terms for millicores and for bytes, with nothing offered yet.
pub(crate) fn terms(sample: &WatchUsageResponse, thresholds: Thresholds) -> [Terms; 2] {
    [
        terms_of(sample, CPU, |amounts| amounts.millicpu, thresholds.cpu_reclaim_threshold_percent),
        terms_of(sample, MEMORY, |amounts| amounts.memory_bytes, thresholds.memory_reclaim_threshold_percent),
    ]
}

fn terms_of(
    sample: &WatchUsageResponse,
    resource: &str,
    pick: fn(Amounts) -> i64,
    threshold_percent: u8,
) -> Terms {
    let amount = |amounts: Option<Amounts>| amounts.map(|amounts| pick(amounts).max(0));
    let capacity = amount(sample.capacity).unwrap_or(0);
    let margin = (i128::from(capacity) * i128::from(100 - threshold_percent) / 100) as i64;
    let reserved = (capacity - amount(sample.allocatable).unwrap_or(capacity)).max(0);

    let (mut measured, mut pods) = (0i64, 0i64);
    for (pod, used) in sample.pods.iter().filter_map(|usage| Some((usage.pod.as_ref()?, amount(usage.used))))
    {
        measured = measured.saturating_add(used.unwrap_or(0));
        if !pod.reclaimed {
            pods = pods.saturating_add(used.or(pod.requests.get(resource).copied()).unwrap_or(0).max(0));
        }
    }
    let system = (amount(sample.used).unwrap_or(capacity) - measured).max(0);
    let idle = (capacity - margin).saturating_sub(system.max(reserved)).saturating_sub(pods).max(0);
    Terms { capacity, margin, system, reserved, pods, idle, offered: 0 }
}

#[cfg(test)]
mod tests {
    use ullage_proto::informer::{PodMeta, PodUsage};

    use super::*;

    const G: i64 = 1_000_000_000;

    /// Cores, and units of 10^9 bytes.
    type Pair = (i64, i64);

    fn amounts((cores, memory): Pair) -> Amounts {
        Amounts { millicpu: cores * 1000, memory_bytes: memory * G }
    }

    fn pod(reclaimed: bool, request: Pair, used: Option<Pair>) -> PodUsage {
        let requests = [(CPU.into(), request.0 * 1000), (MEMORY.into(), request.1 * G)].into();
        PodUsage {
            pod: Some(PodMeta { reclaimed, requests, ..PodMeta::default() }),
            used: used.map(amounts),
            error: String::new(),
        }
    }

    /// A node of 100 cores and 120G at thresholds of 65%, with 7 cores and 12G used by the system.
    fn idle(allocatable: Pair, pods: Vec<PodUsage>) -> [i64; 2] {
        let used = pods.iter().filter_map(|pod| pod.used).fold(amounts((7, 12)), |sum, pod| Amounts {
            millicpu: sum.millicpu + pod.millicpu,
            memory_bytes: sum.memory_bytes + pod.memory_bytes,
        });
        let (capacity, allocatable) = (Some(amounts((100, 120))), Some(amounts(allocatable)));
        let sample =
            WatchUsageResponse { capacity, allocatable, used: Some(used), pods, ..Default::default() };
        let thresholds =
            Thresholds { cpu_reclaim_threshold_percent: 65, memory_reclaim_threshold_percent: 65 };
        terms(&sample, thresholds).map(|terms| terms.idle)
    }

    fn busy_node() -> Vec<PodUsage> {
        vec![
            pod(false, (20, 20), Some((11, 11))),
            pod(true, (0, 0), Some((10, 10))),
            pod(false, (20, 40), Some((22, 22))),
        ]
    }

    #[test]
    fn idle_is_the_threshold_less_the_system_and_other_pods() {
        assert_eq!(idle((100, 120), busy_node()), [25_000, 33 * G]);
    }

    #[test]
    fn a_larger_reservation_replaces_system_use() {
        assert_eq!(idle((90, 100), busy_node()), [22_000, 25 * G]);
    }

    #[test]
    fn a_pod_not_yet_measured_counts_its_request() {
        assert_eq!(
            idle((100, 120), vec![pod(false, (8, 6), None), pod(true, (9, 9), None)]),
            [50_000, 60 * G]
        );
    }

    #[test]
    fn there_is_no_floor_above_zero() {
        assert_eq!(idle((100, 120), vec![pod(false, (1, 1), Some((90, 100)))]), [0, 0]);
        let thresholds =
            Thresholds { cpu_reclaim_threshold_percent: 100, memory_reclaim_threshold_percent: 100 };
        let unmeasured = WatchUsageResponse { capacity: Some(amounts((1, 1))), ..Default::default() };
        assert_eq!(terms(&unmeasured, thresholds).map(|terms| terms.idle), [0, 0]);
    }
}
