//! Koordinator's batch resources, which are taken from the same pool as the reclaimed ones.
//!
//! A pod that asks for one is charged under both names: the reclaimed name for the pool, and its own for queues, quotas
//! and the amount that its Node lists, which the kubelet checks.

use crate::{
    Resources,
    resources::{BATCH_CPU, BATCH_MEMORY, BATCH_RESOURCES, CPU, MEMORY, RECLAIMED_MILLICPU},
};

/// A pod's requests, with each batch resource added to the reclaimed one too.
pub fn with_reclaimed(requests: Resources) -> Resources {
    if !has_batch(&requests) {
        return requests;
    }
    requests.plus(&renamed(&requests, BATCH_RESOURCES))
}

/// What to add to the allocatable that a Node has `listed`, so that its kubelet admits a pod with these requests.
///
/// The amounts are the node's whole size, so that they never need to change. The pool is the real limit.
pub fn unlisted(requests: &Resources, listed: &Resources, offered: &Resources) -> Option<Resources> {
    if !has_batch(requests) {
        return None;
    }
    let whole = renamed(listed, [(CPU, BATCH_CPU), (MEMORY, BATCH_MEMORY)]).max(offered);
    let missing =
        whole.filter(|name, _| [BATCH_CPU, BATCH_MEMORY].contains(&name) && listed.get(name).is_none());
    Some(missing).filter(|missing| !missing.is_empty())
}

/// A node's allocatable, with its pool under both names.
pub(crate) fn with_both_names(allocatable: &Resources) -> Resources {
    // Where no reclaimer reports, the pool is what Koordinator's manager lists. That is less than `unlisted` gives.
    if allocatable.get(RECLAIMED_MILLICPU).is_none()
        && allocatable.get(BATCH_CPU).is_some_and(|batch| Some(batch) < allocatable.get(CPU))
    {
        return allocatable.or(&renamed(allocatable, BATCH_RESOURCES));
    }
    let names = BATCH_RESOURCES.map(|(batch, reclaimed)| (reclaimed, batch));
    if names.iter().all(|(reclaimed, _)| allocatable.get(reclaimed).is_none()) {
        return allocatable.clone();
    }
    allocatable.or(&renamed(allocatable, names))
}

fn has_batch(resources: &Resources) -> bool {
    BATCH_RESOURCES.iter().any(|(batch, _)| resources.get(batch).is_some())
}

/// The amounts of each pair's first name, under its second.
fn renamed(resources: &Resources, names: [(&str, &str); 2]) -> Resources {
    names.into_iter().filter_map(|(from, to)| Some((to, resources.get(from)?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Change, Cluster, Node, Occupant, Report};

    /// A node of 8 CPUs, on which a pod with Katalyst's name has 1000 millicores.
    fn cluster(listed: Option<i64>, offered: Option<i64>) -> Cluster {
        let mut cluster = Cluster::default();
        let allocatable =
            [(CPU, 8000), (MEMORY, 64)].into_iter().chain(listed.map(|it| (BATCH_CPU, it))).collect();
        cluster.apply(Change::Node(Node { name: "n".into(), allocatable, ..Node::default() }.into()));
        if let Some(offered) = offered {
            let allocatable = [(RECLAIMED_MILLICPU, offered)].into();
            cluster.apply(Change::Report(Report { node: "n".into(), allocatable, ..Report::default() }));
        }
        let requests = [(RECLAIMED_MILLICPU, 1000)].into();
        cluster.apply(Change::Occupant(Occupant { node: "n".into(), requests, ..Occupant::default() }));
        cluster
    }

    #[test]
    fn a_batch_pod_needs_room_in_the_pool_and_in_what_its_node_lists() {
        for (listed, offered, want) in [
            (None, Some(3000), 2000),
            (Some(8000), Some(3000), 2000),
            (Some(500), Some(3000), 500),
            (Some(5000), Some(0), 0),
            (Some(5000), None, 4000),
            (Some(8000), None, 0),
            (None, None, 0),
        ] {
            let cluster = cluster(listed, offered);
            let fits = |amount| {
                cluster.check_free(0, &with_reclaimed([(BATCH_CPU, amount)].into()), |_| false).is_ok()
            };
            assert!(fits(want) && !fits(want + 1), "{listed:?} {offered:?}");
        }
    }

    #[test]
    fn only_what_a_node_lacks_is_listed_and_only_for_a_batch_pod() {
        let missing = |listed, name| {
            let cluster = cluster(listed, Some(3000));
            unlisted(&[(name, 1)].into(), &cluster.node(0).unwrap().allocatable, &cluster.allocatable(0))
        };
        assert_eq!(missing(None, BATCH_CPU), Some([(BATCH_CPU, 8000), (BATCH_MEMORY, 64)].into()));
        assert_eq!(missing(Some(5), BATCH_CPU), Some([(BATCH_MEMORY, 64)].into()));
        assert_eq!(missing(None, RECLAIMED_MILLICPU), None);
    }
}
