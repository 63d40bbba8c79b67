//! Puts back every victim that a whole plan can do without.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use ullage_model::{Change, Cluster, Name, NodeId, Occupant, Resources};

use super::victims::{Cost, Victims};
use crate::{Domain, cycle::Cycle, effort, gang::Assignment, remainder};

/// Past so many members times victims, rules about other pods are not checked again, and the victims stay so.
const MAX_RECHECKS: usize = 1 << 20;

/// Victims that stay or go together.
type VictimGroup = Vec<(Occupant, Cost)>;

/// `assignments` are held, and are still so afterwards.
pub(super) fn reprieve_victims(
    cycle: &mut Cycle,
    assignments: &[Assignment],
    victims: &mut Victims,
    domain: &Domain,
    cluster: &mut Cluster,
) {
    let mut asked = BTreeMap::<NodeId, BTreeSet<&Name>>::new();
    for assignment in assignments {
        asked
            .entry(assignment.node)
            .or_default()
            .extend(cycle.member(assignment).spec().requests.iter().map(|it| it.0));
    }
    let rest = remainder::beyond(cycle.unit, &cycle.classes, assignments);
    let for_rest = BTreeSet::from_iter(if rest.is_empty() {
        Vec::new()
    } else {
        remainder::nodes_for(cycle, domain, cluster)
    });
    let free_on = |nodes: &mut dyn Iterator<Item = &NodeId>, cluster: &Cluster| -> Resources {
        nodes
            .flat_map(|&id| rest.iter().map(move |(name, _)| (name.clone(), cluster.column(name).free(id))))
            .collect()
    };
    let mut free = free_on(&mut for_rest.iter(), cluster);

    let groups = victim_groups(std::mem::take(&mut victims.taken), cluster);
    let can_recheck = groups.len() * assignments.len() <= MAX_RECHECKS;
    let has_filters = assignments
        .iter()
        .any(|assignment| !cycle.pre_filter(cycle.member(assignment), cluster).is_empty(cluster));
    for group in groups {
        cycle.effort.spend(group.len() * effort::TO_MOVE);
        let nodes: BTreeSet<_> = group.iter().filter_map(|(pod, _)| cluster.id(&pod.node)).collect();
        let free_elsewhere = free.minus(&free_on(&mut nodes.intersection(&for_rest), cluster));
        group.iter().for_each(|(pod, _)| _ = cluster.apply(Change::Occupant(pod.clone())));
        let free_then = free_elsewhere.plus(&free_on(&mut nodes.intersection(&for_rest), cluster));
        let has_room =
            |id: &NodeId| asked.get(id).into_iter().flatten().all(|name| cluster.slack(*id, name) >= 0);
        let mut is_reprieved = nodes.iter().all(has_room) && rest.minus(&free_then).is_empty();
        let has_rules =
            has_filters || group.iter().filter_map(|it| it.0.pod_info()).any(|pod| pod.restricts_others());
        let is_rechecked = is_reprieved && has_rules && can_recheck && cycle.effort.may_go_on();
        if is_rechecked {
            cycle.forget(assignments, cluster);
        }
        is_reprieved &= !has_rules || is_rechecked && cycle.assume_all(assignments, cluster);
        if is_reprieved {
            free = free_then;
            continue;
        }
        group.iter().for_each(|(pod, _)| _ = cluster.take(&pod.uid));
        if is_rechecked {
            cycle.assume_all(assignments, cluster);
        }
        victims.taken.extend(group);
    }
}

/// The most worth sparing first. A gang that has no member left comes back whole or not at all.
fn victim_groups(taken: Vec<(Occupant, Cost)>, cluster: &Cluster) -> Vec<VictimGroup> {
    let (mut groups, mut gangs) = (Vec::new(), BTreeMap::<Name, VictimGroup>::new());
    for victim in taken {
        let gang = victim
            .0
            .pod_info()
            .filter(|pod| !pod.is_terminating() && !pod.gang.is_empty())
            .map(|pod| pod.gang.clone());
        match gang.filter(|gang| cluster.gang_members(gang).next().is_none()) {
            Some(gang) => gangs.entry(gang).or_default().push(victim),
            None => groups.push(vec![victim]),
        }
    }
    groups.extend(gangs.into_values());
    groups.sort_by_cached_key(|group| {
        let is_head = group[0].0.pod_info().is_some_and(|pod| pod.is_head);
        Reverse((group.iter().map(|it| it.1).fold(Cost::default(), Cost::and), is_head))
    });
    groups
}
