//! Which of the units ahead of one compete with it, and which pods are leaving for it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use ullage_model::{
    Cluster, Name, NodeId, Purpose, Resources, SchedulingSpec, Unit,
    resources::{PODS, is_reclaimed},
};

/// Those of `ahead` that are in the unit's queue, have no lower priority, request some of what it is `lacking`, and would fit one of its nodes
/// if that were empty. A queue's limit is shared wherever pods go, so nodes do not count for a unit that `is_over_limit`.
pub(super) fn competing<'a>(
    unit: &Unit,
    ahead: &'a [Unit],
    (lacking, is_over_limit): (&Resources, bool),
    cluster: &Cluster,
) -> Vec<&'a Unit> {
    let own = Vec::from_iter(unit.specs());
    let takes = |spec: &SchedulingSpec, id: NodeId| cluster.check_static_filters(spec, id).is_ok();
    let nodes =
        Vec::from_iter(cluster.nodes().map(|it| it.0).filter(|&id| own.iter().any(|it| takes(it, id))));
    let requested = Resources::total(own.iter().map(|spec| &spec.requests)).filter(|name, _| name != PODS);
    let scarce = if lacking.is_empty() { &requested } else { lacking };
    let mut by_spec = HashMap::new();
    let mut competes = |spec: &'a Arc<SchedulingSpec>| {
        *by_spec.entry(spec).or_insert_with(|| {
            (scarce.is_empty() || scarce.iter().any(|(name, _)| spec.requests.get(name) > Some(0)))
                && (is_over_limit
                    || nodes.iter().any(|&id| takes(spec, id) && !is_too_small(id, spec, cluster)))
        })
    };
    let in_queue =
        ahead.iter().filter(|other| other.queue() == unit.queue() && other.priority >= unit.priority);
    in_queue.filter(|other| other.specs().any(&mut competes)).collect()
}

/// Reclaimed capacity comes and goes, and so rules nothing out.
fn is_too_small(id: NodeId, spec: &SchedulingSpec, cluster: &Cluster) -> bool {
    spec.requests
        .iter()
        .any(|(name, amount)| !is_reclaimed(name) && cluster.column(name).capacity(id) < amount)
}

/// Whether one of the unit's pods requests more than each node has that it could use, and there is such a node.
pub(super) fn has_pod_larger_than_its_nodes(unit: &Unit, cluster: &Cluster) -> bool {
    HashSet::<_>::from_iter(unit.specs()).into_iter().any(|spec| {
        let mut nodes =
            cluster.nodes().filter(|it| cluster.check_static_filters(spec, it.0).is_ok()).peekable();
        nodes.peek().is_some() && nodes.all(|it| is_too_small(it.0, spec, cluster))
    })
}

/// The UIDs of the pods that are terminating on the nodes that the unit is nominated for.
pub(super) fn leaving_for(unit: &Unit, cluster: &Cluster) -> Vec<Name> {
    let nominated = cluster
        .reserved_for(&unit.key)
        .filter(|it| it.reservation().is_some_and(|it| it.purpose == Purpose::Preempting));
    let there = nominated.filter_map(|it| cluster.id(&it.node)).flat_map(|id| cluster.occupants_on(id));
    let leaving = there.filter(|it| it.pod_info().is_some_and(|pod| pod.is_terminating()));
    let mut uids = Vec::from_iter(leaving.map(|it| it.uid.clone()));
    uids.sort_unstable();
    uids.dedup();
    uids
}

#[cfg(test)]
mod tests {
    use ullage_model::{Change, Member, Node, resources::RECLAIMED_MILLICPU};

    use super::*;

    const GPU: &str = "nvidia.com/gpu";

    fn cluster() -> Cluster {
        let mut cluster = Cluster::default();
        for (name, allocatable) in [("gpus", [("cpu", 8), (GPU, 8)].into()), ("plain", [("cpu", 64)].into())]
        {
            cluster.apply(Change::Node(Node { name: name.into(), allocatable, ..Node::default() }.into()));
        }
        cluster
    }

    fn unit(priority: i32, requests: Resources) -> Unit {
        let template = SchedulingSpec { requests, ..SchedulingSpec::default() }.into();
        Unit { priority, members: vec![Member { template, ..Member::default() }], ..Unit::default() }
    }

    #[test]
    fn a_node_without_a_resource_is_too_small_unless_that_is_reclaimed() {
        for (requests, want) in [
            ([(GPU, 8)].into(), false),
            ([(GPU, 9)].into(), true),
            ([("cpu", 9), (GPU, 1)].into(), true),
            ([("nvidia.com/gpus", 1)].into(), true),
            ([(RECLAIMED_MILLICPU, 1)].into(), false),
        ] {
            let unit = unit(0, requests);
            assert_eq!(has_pod_larger_than_its_nodes(&unit, &cluster()), want, "{unit:?}");
        }
    }

    #[test]
    fn neither_a_lower_priority_nor_a_unit_that_fits_no_node_competes() {
        let ahead =
            [(4, 1), (5, 1), (6, 1), (7, 9)].map(|(priority, gpus)| unit(priority, [(GPU, gpus)].into()));
        let lacking = &[(GPU, 1)].into();
        let rivals = competing(&unit(5, [(GPU, 1)].into()), &ahead, (lacking, false), &cluster());
        assert_eq!(Vec::from_iter(rivals.iter().map(|it| it.priority)), [5, 6]);
    }
}
