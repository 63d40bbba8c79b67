//! Chooses the room to keep for a gang that has waited too long.
//!
//! The gang is seated on the cluster as it would be once drained, where the least has yet to be freed. That is
//! done afresh whenever one more member would fit, so the gang keeps what it has and gathers more elsewhere.

use std::{cmp::Reverse, collections::BinaryHeap};

use ullage_model::{Cluster, FilterFailure, LifetimeClass, Name, NodeId, NodeResources};

use crate::{
    Domain,
    floor::Floor,
    gang::{self, Seat},
    remainder::{self, Kept},
    search::{self, Budget},
    trial::Trial,
};

/// Empty if no domain could ever hold the gang.
pub(crate) fn reserve(trial: &mut Trial, domains: &[Domain], cluster: &Cluster) -> Vec<NodeResources> {
    let (unit, mut budget) = (trial.unit, Budget::new(&trial.effort));
    // A service may never leave, so its room is counted on only if nothing else will do.
    let kept = [true, false].into_iter().find_map(|services_stay| {
        let plans =
            domains.iter().filter_map(|domain| plan(trial, domain, services_stay, &mut budget, cluster));
        plans.min_by_key(|kept| {
            kept.iter().map(|(&id, room)| to_be_freed(id, room.iter(), cluster)).sum::<u64>()
        })
    });
    let room = |(id, resources)| Some(NodeResources { node: cluster.node(id)?.name.clone(), resources });
    let rooms: Vec<_> =
        kept.into_iter().flatten().filter_map(room).filter(|room| !room.resources.is_empty()).collect();
    let is_lawful = unit.check_affinity(rooms.iter().map(|room| &room.node), cluster).is_ok();
    if is_lawful { rooms } else { Vec::new() }
}

fn plan(
    trial: &mut Trial,
    domain: &Domain,
    services_stay: bool,
    budget: &mut Budget,
    cluster: &Cluster,
) -> Option<Kept> {
    if !trial.effort.may_go_on() {
        return None;
    }
    // Its own members will be there for as long as it waits.
    let mut own = Kept::new();
    for (member, _) in cluster.gang_members(&trial.unit.key) {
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
    let is_lasting = |misfit: &FilterFailure| !misfit.remedy().pod_turnover_can_help();
    // By name, so that every scheduler makes the same plan.
    let floor = trial.floor(&domain.ids_by_name(cluster), cluster, is_lasting, drained)?;
    let (unit, runs) = (trial.unit, &trial.runs);
    let seats = search::seats(&floor, runs, &unit.needed, budget)?;
    let seats = nearest_to_free(floor, &gang::counts(runs, &seats), cluster).unwrap_or(seats);
    let mut kept = Kept::new();
    for seat in &seats {
        let room = kept.entry(seat.node).or_default();
        *room = room.plus(&runs[seat.run].template.requests).filter(|_, amount| amount > 0);
    }
    let mut lacking = remainder::beyond(unit, runs, &seats);
    if !lacking.is_empty() {
        let nodes = remainder::nodes_for(trial, domain, cluster);
        lacking = remainder::share_out(&lacking, &nodes, &mut kept, |id, name| cluster.column(name).free(id));
        lacking = remainder::share_out(&lacking, &nodes, &mut kept, drained);
    }
    lacking.is_empty().then_some(kept)
}

/// Seats so many of each run, each where the least would then have to be freed.
fn nearest_to_free(mut floor: Floor, counts: &[usize], cluster: &Cluster) -> Option<Vec<Seat>> {
    let (empty, mut seats) = (floor.clone(), Vec::new());
    for (run, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
        let entry = |floor: &Floor, row| {
            let taken = empty.room(row).iter().zip(floor.room(row)).map(|(before, now)| before - now);
            let wanted = taken.zip(floor.need(run)).map(|(taken, need)| taken + need);
            let cost = || to_be_freed(floor.nodes[row], floor.resources.iter().zip(wanted), cluster);
            floor.fits(run, row).then(cost).map(|cost| Reverse((cost, row)))
        };
        let mut heap: BinaryHeap<_> = (0..floor.nodes.len()).filter_map(|row| entry(&floor, row)).collect();
        for member in 0..count {
            let Reverse((_, row)) = heap.pop()?;
            floor.seat(run, row, 1);
            seats.push(Seat { run, member, node: floor.nodes[row] });
            heap.extend(entry(&floor, row));
        }
    }
    Some(seats)
}

/// The share of the node, in millionths, that must be freed before it has `wanted`.
fn to_be_freed<'a>(id: NodeId, wanted: impl Iterator<Item = (&'a Name, i64)>, cluster: &Cluster) -> u64 {
    let share = |(name, amount): (&Name, i64)| {
        let column = cluster.column(name);
        ((amount - column.free(id)).max(0) as f64 / column.capacity(id).max(1) as f64 * 1e6).ceil() as u64
    };
    wanted.filter(|(name, _)| !name.is_empty()).map(share).max().unwrap_or(0)
}
