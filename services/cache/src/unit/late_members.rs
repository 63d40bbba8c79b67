//! The reservation for the members of a started gang that do not exist yet, such as a Spark driver's executors.

use std::{collections::BTreeMap, time::Duration};

use ullage_k8s::group::PodGroup;
use ullage_model::{Name, Occupant, Resources};

/// Any user can set a group's timeout, so it cannot reserve the cluster's resources for longer than this.
const MAX_TIME: Duration = Duration::from_secs(3600);

/// How long the reservation lasts.
pub(crate) fn time(group: Option<&PodGroup>, default: Duration) -> Duration {
    group.and_then(|group| group.terms.timeout).map_or(default, |time| time.min(MAX_TIME))
}

/// What the `placed` pods leave of the reservation. Each takes from its own node first, and then from the others.
pub(crate) fn left_by<'a>(
    placed: impl Iterator<Item = &'a Occupant>,
    reserved: impl Iterator<Item = &'a Occupant>,
) -> Vec<Occupant> {
    let mut by_node: BTreeMap<&Name, Occupant> = reserved.map(|it| (&it.node, it.clone())).collect();
    let mut uncovered = Resources::default();
    for pod in placed {
        let rest = match by_node.get_mut(&pod.node) {
            Some(reserved) => deduct(reserved, &pod.requests),
            None => pod.requests.clone(),
        };
        uncovered = uncovered.plus(&rest);
    }
    for reserved in by_node.values_mut().rev() {
        uncovered = deduct(reserved, &uncovered);
    }
    by_node.into_values().filter(|reserved| !reserved.requests.is_empty()).collect()
}

/// Returns the part of `amounts` that `reserved` did not cover.
fn deduct(reserved: &mut Occupant, amounts: &Resources) -> Resources {
    let uncovered = amounts.minus(&reserved.requests);
    reserved.requests = reserved.requests.minus(amounts);
    uncovered
}
