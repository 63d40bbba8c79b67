//! Chooses the room to keep for a gang that has waited too long.
//!
//! The gang is seated on the cluster as it would be once drained, where the least has yet to be freed. That is
//! done afresh whenever one more member would fit, so the gang keeps what it has and gathers more elsewhere.

use std::{cmp::Reverse, collections::BinaryHeap};

use ullage_model::{Cluster, FilterFailure, LifetimeClass, Name, NodeId, NodeResources};

use crate::{
    Domain,
    capacity_matrix::CapacityMatrix,
    cycle::Cycle,
    gang::{self, Assignment},
    remainder::{self, ToReserve},
    search::{self, SearchLimit},
};

/// Empty if no domain could ever hold the gang.
pub(crate) fn reserve(cycle: &mut Cycle, domains: &[Domain], cluster: &Cluster) -> Vec<NodeResources> {
    let (unit, mut search_limit) = (cycle.unit, SearchLimit::new(&cycle.effort));
    // A service may never leave, so its room is counted on only if nothing else will do.
    let kept = [true, false].into_iter().find_map(|services_stay| {
        let plans = domains
            .iter()
            .filter_map(|domain| plan(cycle, domain, services_stay, &mut search_limit, cluster));
        plans.min_by_key(|kept| {
            kept.iter().map(|(&id, room)| to_be_freed(id, room.iter(), cluster)).sum::<u64>()
        })
    });
    let room = |(id, resources)| Some(NodeResources { node: cluster.node(id)?.name.clone(), resources });
    let rooms: Vec<_> =
        kept.into_iter().flatten().filter_map(room).filter(|room| !room.resources.is_empty()).collect();
    let is_allowed = unit.check_affinity(rooms.iter().map(|room| &room.node), cluster).is_ok();
    if is_allowed { rooms } else { Vec::new() }
}

fn plan(
    cycle: &mut Cycle,
    domain: &Domain,
    services_stay: bool,
    search_limit: &mut SearchLimit,
    cluster: &Cluster,
) -> Option<ToReserve> {
    if !cycle.effort.may_go_on() {
        return None;
    }
    // Its own members will be there for as long as it waits.
    let mut own = ToReserve::new();
    for (member, _) in cluster.gang_members(&cycle.unit.key) {
        let is_counted = member.tenure == LifetimeClass::Resident
            || services_stay && member.tenure == LifetimeClass::Service;
        if let Some(id) = cluster.id(&member.node).filter(|_| !is_counted) {
            own.entry(id)
                .and_modify(|sum| *sum = sum.plus(&member.requests))
                .or_insert_with(|| member.requests.clone());
        }
    }
    let drained = |id, name: &str| {
        (cluster.drained(id, name, services_stay) - own.get(&id).and_then(|own| own.get(name)).unwrap_or(0))
            .max(0)
    };
    let is_lasting = |failure: &FilterFailure| !failure.remedy().pod_turnover_can_help();
    // By name, so that every scheduler makes the same plan.
    let matrix = cycle.matrix(&domain.ids_by_name(cluster), cluster, is_lasting, drained)?;
    let (unit, classes) = (cycle.unit, &cycle.classes);
    let assignments = search::assign(&matrix, classes, &unit.needed, search_limit)?;
    let assignments =
        nearest_to_free(matrix, &gang::counts(classes, &assignments), cluster).unwrap_or(assignments);
    let mut kept = ToReserve::new();
    for assignment in &assignments {
        let room = kept.entry(assignment.node).or_default();
        *room = room.plus(&classes[assignment.class].spec.requests).filter(|_, amount| amount > 0);
    }
    let mut lacking = remainder::beyond(unit, classes, &assignments);
    if !lacking.is_empty() {
        let nodes = remainder::nodes_for(cycle, domain, cluster);
        lacking =
            remainder::distribute(&lacking, &nodes, &mut kept, |id, name| cluster.column(name).free(id));
        lacking = remainder::distribute(&lacking, &nodes, &mut kept, drained);
    }
    lacking.is_empty().then_some(kept)
}

/// Seats so many of each run, each where the least would then have to be freed.
fn nearest_to_free(
    mut matrix: CapacityMatrix,
    counts: &[usize],
    cluster: &Cluster,
) -> Option<Vec<Assignment>> {
    let (empty, mut assignments) = (matrix.clone(), Vec::new());
    for (class, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
        let entry = |matrix: &CapacityMatrix, row| {
            let taken = empty.room(row).iter().zip(matrix.room(row)).map(|(before, now)| before - now);
            let wanted = taken.zip(matrix.need(class)).map(|(taken, need)| taken + need);
            let cost = || to_be_freed(matrix.nodes[row], matrix.resources.iter().zip(wanted), cluster);
            matrix.fits(class, row).then(cost).map(|cost| Reverse((cost, row)))
        };
        let mut heap: BinaryHeap<_> = (0..matrix.nodes.len()).filter_map(|row| entry(&matrix, row)).collect();
        for member in 0..count {
            let Reverse((_, row)) = heap.pop()?;
            matrix.add(class, row, 1);
            assignments.push(Assignment { class, member, node: matrix.nodes[row] });
            heap.extend(entry(&matrix, row));
        }
    }
    Some(assignments)
}

/// The share of the node, in millionths, that must be freed before it has `wanted`.
fn to_be_freed<'a>(id: NodeId, wanted: impl Iterator<Item = (&'a Name, i64)>, cluster: &Cluster) -> u64 {
    let share = |(name, amount): (&Name, i64)| {
        let column = cluster.column(name);
        ((amount - column.free(id)).max(0) as f64 / column.capacity(id).max(1) as f64 * 1e6).ceil() as u64
    };
    wanted.filter(|(name, _)| !name.is_empty()).map(share).max().unwrap_or(0)
}
