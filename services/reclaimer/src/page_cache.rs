//! Chooses how much page cache to take from which reclaimed pods. The kernel would take services' cache as readily.

use std::cmp::Reverse;

use ullage_proto::informer::PodMeta;

use crate::usage::{Usage, held_bytes, total};

/// The kernel takes a few tenths of a second for this, which the next sample has to wait for.
const MAX_BYTES_PER_SAMPLE: i64 = 1 << 30;
/// A pod keeps this much, so that it can still allocate in the moment that its limit is lowered.
const KEPT_BYTES: i64 = 32 << 20;

/// Page cache to take from one pod.
#[derive(Debug, PartialEq)]
pub(crate) struct Squeeze<'a> {
    pub(crate) pod: &'a PodMeta,
    pub(crate) bytes: i64,
    /// The memory that the pod is left with.
    pub(crate) down_to: i64,
}

/// What lowers reclaimed pods' working sets by `excess`, or goes some way towards it. The lowest priority gives first.
pub(crate) fn squeezes(memory: Usage, mut excess: i64) -> Vec<Squeeze> {
    let mut pods = Vec::from_iter(memory.reclaimed_usages());
    pods.sort_by_key(|(pod, usage)| (pod.head, pod.priority, Reverse(held_bytes(usage))));
    let (mut squeezes, mut allowed) = (Vec::new(), MAX_BYTES_PER_SAMPLE);
    for (pod, usage) in pods {
        let active = usage.active_cache_bytes.min(excess);
        // The kernel takes the inactive pages first.
        let cache = total([usage.inactive_cache_bytes, usage.active_cache_bytes]);
        let bytes = total([usage.inactive_cache_bytes, active]).min(cache - KEPT_BYTES).min(allowed);
        if excess > 0 && bytes > 0 {
            squeezes.push(Squeeze { pod, bytes, down_to: held_bytes(usage) - bytes });
            (excess, allowed) = (excess - active, allowed - bytes);
        }
    }
    squeezes
}

#[cfg(test)]
mod tests {
    use ullage_proto::informer::{Amounts, PodUsage};

    use super::*;
    use crate::fixtures::*;

    #[test]
    fn only_cache_is_taken_and_no_more_than_is_needed() {
        let pod = |uid, priority, active: i64, inactive: i64| PodUsage {
            used: Some(Amounts { millicpu: 0, memory_bytes: (100 + active) << 20 }),
            active_cache_bytes: active << 20,
            inactive_cache_bytes: inactive << 20,
            ..edited(batch(uid, (1, 1), None), |pod| {
                (pod.priority, pod.reclaimed) = (priority, uid != "service")
            })
        };
        let pods = vec![
            pod("service", -9, 900, 0),
            pod("high", 1, 2000, 0),
            pod("low", 0, 200, 50),
            pod("bare", -1, 0, 20),
        ];
        let sample = sample((1, 8), (1, 6), pods);
        let left = |excess: i64| {
            let squeezes = squeezes(Usage::memory(&sample), excess << 20);
            Vec::from_iter(squeezes.iter().map(|it| format!("{} {}", it.pod.uid, it.down_to >> 20)))
                .join(", ")
        };
        assert_eq!(
            [0, 100, 300, 9000].map(left),
            ["", "low 200", "low 132, high 2000", "low 132, high 1294"]
        );
    }
}
