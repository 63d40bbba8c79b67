//! Finds capacity for the part of a gang's minimum resources that its pods do not yet request.
//!
//! Nothing says what size the late members will have, so the capacity counts as enough if its sums are.

use std::collections::BTreeMap;

pub(crate) use ullage_model::distribute_resources as distribute;
use ullage_model::{Cluster, NodeId, Resources, Unit, resources::is_device};

use crate::{
    Domain,
    gang::{Assignment, PodClass},
    scoring::Scoring,
};

/// The resources to reserve on each node.
pub(crate) type ToReserve = BTreeMap<NodeId, Resources>;

/// What the assigned members leave of the unit's minimum resources.
pub(crate) fn beyond(unit: &Unit, classes: &[PodClass], assignments: &[Assignment]) -> Resources {
    if unit.min_resources.is_empty() {
        return Resources::default();
    }
    unit.min_resources.minus(&Resources::total(assignments.iter().map(|it| &classes[it.class].spec.requests)))
}

/// The nodes that late members can be expected to use, in the order of their names.
///
/// These are the nodes that pass some member's static filters. If those could never fit the minimum, the late members
/// must be meant for other nodes, as Spark's executors often are: any whose taints a member tolerates, or that have a
/// device which the minimum names.
pub(crate) fn nodes_for(
    unit: &Unit,
    classes: &[PodClass],
    policy: &Scoring,
    domain: &Domain,
    cluster: &Cluster,
) -> Vec<NodeId> {
    let mut ids = domain.ids_by_name(cluster);
    let is_feasible =
        |&id: &NodeId| classes.iter().any(|it| policy.check_static_filters(it.spec, id, cluster).is_ok());
    let feasible = Vec::from_iter(ids.iter().copied().filter(is_feasible));
    let could_fit = unit.min_resources.iter().all(|(name, amount)| {
        let column = cluster.column(name);
        feasible.iter().map(|&id| column.capacity(id)).fold(0, i64::saturating_add) >= amount
    });
    if could_fit {
        return feasible;
    }
    let has_device = |id| {
        unit.min_resources.iter().any(|(name, _)| is_device(name) && cluster.column(name).capacity(id) > 0)
    };
    ids.retain(|&id| {
        cluster.node(id).is_some_and(|node| {
            classes.iter().any(|class| class.spec.tolerated_on(node).is_ok())
                || !node.unschedulable && has_device(id)
        })
    });
    ids
}

/// How many of `nodes` it would take to fit `wanted` if they were empty, and all like the largest.
pub(crate) fn fewest_nodes(wanted: &Resources, nodes: &[NodeId], cluster: &Cluster) -> usize {
    let largest = |name: &str| nodes.iter().map(|&id| cluster.column(name).capacity(id)).fold(1, i64::max);
    wanted
        .iter()
        .map(|(name, amount)| (amount as u64).div_ceil(largest(name) as u64) as usize)
        .max()
        .unwrap_or(0)
}
