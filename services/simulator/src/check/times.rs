//! The rules for reservations, backfill and moves.

use std::time::Duration;

use crate::{
    objects::{Objects, Pod},
    scenario::{Kind, Resource, Workload},
};

/// Whether the workload is a gang, or its pods ask for half of the mean node.
pub(super) fn may_starve(workload: &Workload, objects: &Objects) -> bool {
    let is_large = |resource| {
        let amounts =
            objects.nodes.iter().map(|node| node.spec.allocatable.of(resource)).filter(|&amount| amount > 0);
        let mean = amounts.clone().sum::<i64>().checked_div(amounts.count() as i64);
        mean.is_some_and(|mean| 2 * workload.requests.of(resource) >= mean)
    };
    matches!(workload.kind, Kind::Gang { .. }) || Resource::ALL.into_iter().any(is_large)
}

/// Why the pod may not be evicted for this reason.
pub(super) fn violation_in_eviction(
    pod: &Pod,
    reason: &str,
    objects: &Objects,
    now: Duration,
) -> Option<&'static str> {
    let spec = objects.spec(pod.workload);
    let is_overdue = |pod: &Pod| {
        pod.backfilled_for.is_some() && pod.bound.zip(spec.estimate).is_some_and(|(at, time)| at + time < now)
    };
    // A gang goes whole with its overdue member.
    let is_with_overdue = || matches!(spec.kind, Kind::Gang { .. }) && spec.estimate.is_some();
    match reason {
        "Moved" if !spec.is_movable => Some("it has not opted in"),
        "OutlivedEstimate" if !is_overdue(pod) && !is_with_overdue() => {
            Some("it is not a backfilled pod past its estimate")
        }
        _ => None,
    }
}
