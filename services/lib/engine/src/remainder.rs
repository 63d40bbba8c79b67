//! Finds capacity for the part of a gang's minimum resources that its pods do not yet request.
//!
//! Nothing says what size the late members will have, so the capacity counts as enough if its sums are.

use std::collections::BTreeMap;

use ullage_model::{Cluster, NodeId, Resources, Unit, resources::is_device};

use crate::{
    Domain, Policy,
    gang::{Assignment, PodClass},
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
    policy: &Policy,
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

/// Adds `wanted` to `to_reserve`, out of what that leaves of each node's `free` amounts. Returns what is lacking.
pub(crate) fn distribute(
    wanted: &Resources,
    nodes: &[NodeId],
    to_reserve: &mut ToReserve,
    free: impl Fn(NodeId, &str) -> i64,
) -> Resources {
    let unreserved = |to_reserve: &ToReserve, id, name: &str| {
        (free(id, name) - to_reserve.get(&id).and_then(|it| it.get(name)).unwrap_or(0)).max(0)
    };
    let share = |id| {
        wanted
            .iter()
            .map(|(name, amount)| unreserved(to_reserve, id, name) as f64 / amount as f64)
            .fold(1.0, f64::min)
    };
    let mut shares: Vec<_> = nodes.iter().map(|&id| (id, share(id))).collect();
    shares.sort_by(|a, b| b.1.total_cmp(&a.1));

    // A pod needs all its resources on one node, so they are first taken in proportion and in the largest pieces.
    let leftovers = shares.iter().map(|&(id, _)| (id, f64::INFINITY));
    let mut lacking = wanted.clone();
    for (id, share) in shares.iter().copied().filter(|&(_, share)| share > 0.0).chain(leftovers) {
        if lacking.is_empty() {
            break;
        }
        let piece = lacking.iter().map(|(name, amount)| {
            let portion = (wanted.get(name).unwrap_or(0) as f64 * share).ceil() as i64;
            (name.clone(), amount.min(portion).min(unreserved(to_reserve, id, name)))
        });
        let piece: Resources = piece.filter(|&(_, amount)| amount > 0).collect();
        if !piece.is_empty() {
            lacking = lacking.minus(&piece);
            to_reserve.entry(id).and_modify(|sum| *sum = sum.plus(&piece)).or_insert(piece);
        }
    }
    lacking
}
