//! Chooses the resources to reserve for a unit that has waited too long.
//!
//! The unit is placed on the cluster as it would be once drained, on the nodes that are known to be free soonest, or
//! else where the least has yet to be freed. That is repeated whenever one more member would fit, so a gang keeps what it
//! has and adds more elsewhere.

use std::{cmp::Reverse, collections::BinaryHeap};

use ullage_model::{
    Cluster, LifetimeClass, Name, NodeId, NodeResources, Occupant, Purpose, Remedy, Resources, Start,
    Transaction, Unit,
};

use crate::{
    Domain,
    capacity_matrix::CapacityMatrix,
    cycle::Cycle,
    gang::{self, Assignment},
    remainder::{self, ToReserve},
    reservations::remove_reservation,
    search::{self, SearchLimit},
};

/// The resources to reserve. Empty if no domain could ever fit the gang.
pub(crate) fn reserve(
    cycle: &mut Cycle,
    domains: &[Domain],
    cluster: &mut Transaction,
) -> Vec<NodeResources> {
    let mut limit = SearchLimit::new(&cycle.effort);
    reserve_by(cycle, domains, cluster, |cycle, domain, services_stay, cluster| {
        assign(cycle, domain, services_stay, &mut limit, cluster)
    })
}

/// Like [`reserve`], with another way to [`assign`] the members.
pub(crate) fn reserve_by<'a>(
    cycle: &mut Cycle<'a>,
    domains: &[Domain],
    cluster: &mut Transaction,
    mut assign: impl FnMut(&mut Cycle<'a>, &Domain, bool, &mut Transaction) -> Option<Vec<Assignment>>,
) -> Vec<NodeResources> {
    let mut best_plan = |services_stay, cluster: &mut Transaction| {
        let plans = domains.iter().filter_map(|domain| {
            if !cycle.effort.may_continue() {
                return None;
            }
            let assignments = assign(cycle, domain, services_stay, cluster)?;
            let plan = with_late_members(&assignments, cycle, domain, services_stay, cluster)?;
            Some((cost(&plan, &cycle.unit.key, cluster), plan))
        });
        plans.min_by_key(|&(cost, _)| cost).map(|(_, plan)| plan)
    };
    // A plan on other starving units' nodes tells the cache that this unit must wait for them, and is not hopeless.
    let others = cluster.reservations().filter(|it| it.purpose == Purpose::Starving);
    let others = Vec::from_iter(others.map(|it| it.unit.clone()));
    // A service may never leave, so its resources are counted on only if nothing else will do.
    let best = [true, false].into_iter().find_map(|services_stay| {
        best_plan(services_stay, cluster).or_else(|| {
            others.first()?;
            let mut alone = cluster.nested();
            others.iter().for_each(|owner| remove_reservation(owner, &mut alone));
            best_plan(services_stay, &mut alone)
        })
    });
    let mut reserve = Vec::new();
    for (id, resources) in best.unwrap_or_default() {
        if let Some(node) = cluster.node(id)
            && !resources.is_empty()
        {
            reserve.push(NodeResources { node: node.name.clone(), resources });
        }
    }
    match cycle.unit.check_affinity(reserve.iter().map(|it| &it.node), cluster) {
        Ok(()) => reserve,
        Err(_) => Vec::new(),
    }
}

/// Nodes for a quorum in `domain`, once it is drained.
pub(crate) fn assign(
    cycle: &mut Cycle,
    domain: &Domain,
    services_stay: bool,
    limit: &mut SearchLimit,
    cluster: &Cluster,
) -> Option<Vec<Assignment>> {
    let drained = drained(cycle.unit, services_stay, cluster);
    // By name, so that every scheduler makes the same plan.
    let nodes = domain.ids_by_name(cluster);
    let matrix = cycle.capacity_matrix(&nodes, cluster, Remedy::pod_turnover_can_help, drained)?;
    let Cycle { unit, classes, .. } = &*cycle;
    let assignments = search::assign(&matrix, classes, &unit.needed, limit)?;
    Some(
        soonest_free(matrix, &gang::counts(classes, &assignments), &unit.key, cluster).unwrap_or(assignments),
    )
}

pub(crate) fn requested_by(assignments: &[Assignment], cycle: &Cycle) -> ToReserve {
    let mut to_reserve = ToReserve::new();
    for assignment in assignments {
        let sum = to_reserve.entry(assignment.node).or_default();
        *sum = sum.plus(&cycle.classes[assignment.class].spec.requests).filter(|_, amount| amount > 0);
    }
    to_reserve
}

/// When it will all be free for the unit with this key, and how much has yet to be freed.
fn cost(to_reserve: &ToReserve, unit: &str, cluster: &Cluster) -> (Start, u64) {
    let on_nodes =
        to_reserve.iter().filter_map(|(&id, resources)| Some((&cluster.node(id)?.name, resources)));
    (cluster.start_on(on_nodes, unit), total_to_be_freed(to_reserve, cluster))
}

/// In millionths of a node.
pub(crate) fn total_to_be_freed(to_reserve: &ToReserve, cluster: &Cluster) -> u64 {
    to_reserve.iter().map(|(&id, resources)| to_be_freed(id, resources.iter(), cluster)).sum()
}

/// What the assigned members request, and the rest of the gang's minimum resources. `None` if the domain lacks those.
fn with_late_members(
    assignments: &[Assignment],
    cycle: &Cycle,
    domain: &Domain,
    services_stay: bool,
    cluster: &Cluster,
) -> Option<ToReserve> {
    let Cycle { unit, classes, .. } = cycle;
    let mut to_reserve = requested_by(assignments, cycle);
    let mut lacking = remainder::beyond(unit, classes, assignments);
    if !lacking.is_empty() {
        let drained = drained(unit, services_stay, cluster);
        let nodes = cycle.nodes_for_late_members(domain, cluster);
        let free = |id, name: &str| cluster.column(name).free(id);
        lacking = remainder::distribute(&lacking, &nodes, &mut to_reserve, free);
        lacking = remainder::distribute(&lacking, &nodes, &mut to_reserve, drained);
    }
    lacking.is_empty().then_some(to_reserve)
}

/// How much of a resource a node could give `unit` once it is drained. A node is reserved for one starving unit at most.
fn drained<'c>(
    unit: &Unit,
    services_stay: bool,
    cluster: &'c Cluster,
) -> impl Fn(NodeId, &str) -> i64 + use<'c> {
    // The gang's own members stay for as long as it waits, although `Cluster::drained` counts some of them as gone.
    let mut own = ToReserve::new();
    for (member, _) in cluster.gang_members(&unit.key) {
        let stays_after_drain = match member.lifetime_class() {
            LifetimeClass::Resident => true,
            LifetimeClass::Service => services_stay,
            LifetimeClass::Batch | LifetimeClass::Reserved(_) => false,
        };
        if !stays_after_drain && let Some(id) = cluster.id(&member.node) {
            own.entry(id)
                .and_modify(|sum| *sum = sum.plus(&member.requests))
                .or_insert_with(|| member.requests.clone());
        }
    }
    move |id, name| {
        if cluster.reserved_on(id).filter_map(Occupant::reservation).any(|it| it.purpose == Purpose::Starving)
        {
            return 0;
        }
        (cluster.drained(id, name, services_stay) - own.get(&id).and_then(|own| own.get(name)).unwrap_or(0))
            .max(0)
    }
}

/// Assigns `counts` members of each class, each to the node that would then have the least [`cost`].
fn soonest_free(
    mut matrix: CapacityMatrix,
    counts: &[usize],
    unit: &str,
    cluster: &Cluster,
) -> Option<Vec<Assignment>> {
    let empty = matrix.clone();
    let mut assignments = Vec::new();
    for (class, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
        let entry = |matrix: &CapacityMatrix, row| {
            if !matrix.fits(class, row) {
                return None;
            }
            let taken = empty.free(row).iter().zip(matrix.free(row)).map(|(before, now)| before - now);
            let wanted = taken.zip(matrix.requests(class)).map(|(taken, request)| taken + request);
            let wanted = Resources::from_iter(
                matrix.resources().iter().cloned().zip(wanted).filter(|(name, _)| !name.is_empty()),
            );
            let id = matrix.nodes()[row];
            Some(Reverse((
                (cluster.free_at(id, &wanted, unit).0, to_be_freed(id, wanted.iter(), cluster)),
                row,
            )))
        };
        let mut heap: BinaryHeap<_> =
            (0..matrix.nodes().len()).filter_map(|row| entry(&matrix, row)).collect();
        for member in 0..count {
            let Reverse((_, row)) = heap.pop()?;
            matrix.add(class, row, 1);
            assignments.push(Assignment { class, member, node: matrix.nodes()[row] });
            heap.extend(entry(&matrix, row));
        }
    }
    Some(assignments)
}

/// The share of the node, in millionths, that must be freed before `wanted` is free.
fn to_be_freed<'a>(id: NodeId, wanted: impl Iterator<Item = (&'a Name, i64)>, cluster: &Cluster) -> u64 {
    let share = |(name, amount): (&Name, i64)| {
        let column = cluster.column(name);
        ((amount - column.free(id)).max(0) as f64 / column.capacity(id).max(1) as f64 * 1e6).ceil() as u64
    };
    wanted.filter(|(name, _)| !name.is_empty()).map(share).max().unwrap_or(0)
}
