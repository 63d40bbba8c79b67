//! Finds room for the part of a gang's minimum resources that its pods do not yet ask for.
//!
//! Nothing says what shape the late members will have, so the room fits if its sums do.

use std::collections::BTreeMap;

use ullage_model::{Cluster, Node, NodeId, Resources, Unit, resources::is_device};

use crate::{
    Domain,
    cycle::Cycle,
    gang::{Assignment, PodClass},
};

/// Room by node.
pub(crate) type ToReserve = BTreeMap<NodeId, Resources>;

/// What the seated members leave of the unit's minimum resources.
pub(crate) fn beyond(unit: &Unit, classes: &[PodClass], assignments: &[Assignment]) -> Resources {
    if unit.min_resources.is_empty() {
        return Resources::default();
    }
    unit.min_resources.minus(&Resources::total(
        assignments.iter().map(|assignment| &classes[assignment.class].spec.requests),
    ))
}

/// The nodes that late members can be expected to use, by name.
///
/// They are those that admit a member. If those could never hold the minimum, the late members must be meant for
/// others, as Spark's executors often are: any whose taints a member tolerates, or that have a device it names.
pub(crate) fn nodes_for(
    Cycle { unit, classes, state, .. }: &Cycle,
    domain: &Domain,
    cluster: &Cluster,
) -> Vec<NodeId> {
    let ids = domain.ids_by_name(cluster);
    let those = |is_such: &dyn Fn(NodeId, &Node) -> bool| -> Vec<NodeId> {
        ids.iter().copied().filter(|&id| cluster.node(id).is_some_and(|node| is_such(id, node))).collect()
    };
    let admitting = those(&|id, _| {
        classes.iter().any(|class| state.policy.check_static_filters(class.spec, id, cluster).is_ok())
    });
    let could_hold = unit.min_resources.iter().all(|(name, amount)| {
        let column = cluster.column(name);
        admitting.iter().map(|&id| column.capacity(id)).fold(0, i64::saturating_add) >= amount
    });
    if could_hold {
        return admitting;
    }
    let has_device = |id| {
        unit.min_resources.iter().any(|(name, _)| is_device(name) && cluster.column(name).capacity(id) > 0)
    };
    those(&|id, node| {
        classes.iter().any(|class| class.spec.tolerated_on(node).is_ok())
            || !node.unschedulable && has_device(id)
    })
}

/// How many of `nodes` it would take to hold `wanted` if they were empty, and all like the largest.
pub(crate) fn fewest_nodes(wanted: &Resources, nodes: &[NodeId], cluster: &Cluster) -> usize {
    let largest = |name: &str| nodes.iter().map(|&id| cluster.column(name).capacity(id)).fold(1, i64::max);
    wanted
        .iter()
        .map(|(name, amount)| (amount as u64).div_ceil(largest(name) as u64) as usize)
        .max()
        .unwrap_or(0)
}

/// Adds `wanted` to `kept`, out of what that leaves of each node's `room`. Returns what is lacking.
pub(crate) fn distribute(
    wanted: &Resources,
    nodes: &[NodeId],
    kept: &mut ToReserve,
    room: impl Fn(NodeId, &str) -> i64,
) -> Resources {
    let spare = |kept: &ToReserve, id, name: &str| {
        (room(id, name) - kept.get(&id).and_then(|kept| kept.get(name)).unwrap_or(0)).max(0)
    };
    let share = |id| {
        wanted.iter().map(|(name, amount)| spare(kept, id, name) as f64 / amount as f64).fold(1.0, f64::min)
    };
    let mut shares: Vec<_> = nodes.iter().map(|&id| (id, share(id))).collect();
    shares.sort_by(|a, b| b.1.total_cmp(&a.1));

    // A pod needs its resources on one node, so first they go in proportion and in the largest pieces.
    let leftovers = shares.iter().map(|&(id, _)| (id, f64::INFINITY));
    let mut lacking = wanted.clone();
    for (id, share) in shares.iter().copied().filter(|&(_, share)| share > 0.0).chain(leftovers) {
        if lacking.is_empty() {
            break;
        }
        let piece = lacking.iter().map(|(name, amount)| {
            let portion = (wanted.get(name).unwrap_or(0) as f64 * share).ceil() as i64;
            (name.clone(), amount.min(portion).min(spare(kept, id, name)))
        });
        let piece: Resources = piece.filter(|&(_, amount)| amount > 0).collect();
        if !piece.is_empty() {
            lacking = lacking.minus(&piece);
            kept.entry(id).and_modify(|kept| *kept = kept.plus(&piece)).or_insert(piece);
        }
    }
    lacking
}
