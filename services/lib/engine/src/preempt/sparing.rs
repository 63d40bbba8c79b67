//! Puts back every victim that a whole plan can do without.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use ullage_model::{Change, Cluster, Name, NodeId, Occupant, Resources};

use super::victims::{Cost, Victims};
use crate::{Domain, effort, gang::Seat, remainder, trial::Trial};

/// Past so many members times victims, rules about other pods are not checked again, and the victims stay so.
const MAX_RECHECKS: usize = 1 << 20;

/// Victims that stay or go together.
type Lot = Vec<(Occupant, Cost)>;

/// `seats` are held, and are still so afterwards.
pub(super) fn spare(
    trial: &mut Trial,
    seats: &[Seat],
    victims: &mut Victims,
    domain: &Domain,
    cluster: &mut Cluster,
) {
    let mut asked = BTreeMap::<NodeId, BTreeSet<&Name>>::new();
    for seat in seats {
        asked
            .entry(seat.node)
            .or_default()
            .extend(trial.member(seat).template.requests.iter().map(|it| it.0));
    }
    let rest = remainder::beyond(trial.unit, &trial.runs, seats);
    let for_rest = BTreeSet::from_iter(if rest.is_empty() {
        Vec::new()
    } else {
        remainder::nodes_for(trial, domain, cluster)
    });
    let free_on = |nodes: &mut dyn Iterator<Item = &NodeId>, cluster: &Cluster| -> Resources {
        nodes
            .flat_map(|&id| rest.iter().map(move |(name, _)| (name.clone(), cluster.column(name).free(id))))
            .collect()
    };
    let mut free = free_on(&mut for_rest.iter(), cluster);

    let lots = lots(std::mem::take(&mut victims.taken), cluster);
    let can_recheck = lots.len() * seats.len() <= MAX_RECHECKS;
    let has_needs = seats.iter().any(|seat| !trial.needs(trial.member(seat), cluster).is_empty(cluster));
    for lot in lots {
        trial.effort.spend(lot.len() * effort::TO_MOVE);
        let nodes: BTreeSet<_> = lot.iter().filter_map(|(pod, _)| cluster.id(&pod.node)).collect();
        let free_elsewhere = free.minus(&free_on(&mut nodes.intersection(&for_rest), cluster));
        lot.iter().for_each(|(pod, _)| _ = cluster.apply(Change::Occupant(pod.clone())));
        let free_then = free_elsewhere.plus(&free_on(&mut nodes.intersection(&for_rest), cluster));
        let has_room =
            |id: &NodeId| asked.get(id).into_iter().flatten().all(|name| cluster.slack(*id, name) >= 0);
        let mut is_spared = nodes.iter().all(has_room) && rest.minus(&free_then).is_empty();
        let has_rules = has_needs
            || lot.iter().filter_map(|it| it.0.pod_info()).any(|pod| !pod.presence.terms.is_empty());
        let is_rechecked = is_spared && has_rules && can_recheck && trial.effort.may_go_on();
        if is_rechecked {
            trial.release(seats, cluster);
        }
        is_spared &= !has_rules || is_rechecked && trial.hold(seats, cluster);
        if is_spared {
            free = free_then;
            continue;
        }
        lot.iter().for_each(|(pod, _)| _ = cluster.take(&pod.uid));
        if is_rechecked {
            trial.hold(seats, cluster);
        }
        victims.taken.extend(lot);
    }
}

/// The most worth sparing first. A gang that has no member left comes back whole or not at all.
fn lots(taken: Vec<(Occupant, Cost)>, cluster: &Cluster) -> Vec<Lot> {
    let (mut lots, mut gangs) = (Vec::new(), BTreeMap::<Name, Lot>::new());
    for victim in taken {
        let gang = victim
            .0
            .pod_info()
            .filter(|pod| !pod.is_leaving && !pod.gang.is_empty())
            .map(|pod| pod.gang.clone());
        match gang.filter(|gang| cluster.gang_members(gang).next().is_none()) {
            Some(gang) => gangs.entry(gang).or_default().push(victim),
            None => lots.push(vec![victim]),
        }
    }
    lots.extend(gangs.into_values());
    lots.sort_by_cached_key(|lot| {
        let is_head = lot[0].0.pod_info().is_some_and(|pod| pod.is_head);
        Reverse((lot.iter().map(|it| it.1).fold(Cost::default(), Cost::and), is_head))
    });
    lots
}
