//! Puts back every victim that a whole plan can do without.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use ullage_model::{Cluster, Name, NodeId, Resources, Transaction};

use super::victims::{Cost, Victim, Victims};
use crate::{Domain, cycle::Cycle, effort, gang::Assignment, remainder};

/// Past this many members times victim groups, constraints are not checked again, and victims that might break one
/// are not reprieved.
const MAX_RECHECKS: usize = 1 << 20;

/// Victims that are reprieved or evicted together.
type VictimGroup = Vec<Victim>;

/// On entry and on return, the transaction has `assignments` assumed and the remaining `victims` removed.
pub(super) fn reprieve_victims(
    cycle: &mut Cycle,
    assignments: &[Assignment],
    victims: &mut Victims,
    domain: &Domain,
    cluster: &mut Transaction,
) {
    let mut requested = BTreeMap::<NodeId, BTreeSet<&Name>>::new();
    for assignment in assignments {
        let names = cycle.member(assignment).spec().requests.iter().map(|(name, _)| name);
        requested.entry(assignment.node).or_default().extend(names);
    }
    // What the late members need must stay free too, on the nodes that they could use.
    let rest = remainder::beyond(cycle.unit, &cycle.classes, assignments);
    let mut late_nodes = BTreeSet::new();
    if !rest.is_empty() {
        late_nodes = BTreeSet::from_iter(cycle.nodes_for_late_members(domain, cluster));
    }
    let mut free = free_on(late_nodes.iter(), &rest, cluster);

    let groups = victim_groups(std::mem::take(&mut victims.evicted), cluster);
    let can_recheck = groups.len() * assignments.len() <= MAX_RECHECKS;
    let has_constraints =
        assignments.iter().any(|it| !cycle.pre_filter(cycle.member(it), cluster).is_empty(cluster));
    for group in groups {
        cycle.effort.spend(group.len() * effort::TO_MOVE);
        let nodes: BTreeSet<_> = group.iter().filter_map(|victim| cluster.id(&victim.node)).collect();
        let free_elsewhere = free.minus(&free_on(nodes.intersection(&late_nodes), &rest, cluster));
        for victim in &group {
            cluster.put_back(&victim.uid);
        }
        let free_with_group = free_elsewhere.plus(&free_on(nodes.intersection(&late_nodes), &rest, cluster));
        let members_fit = |id: &NodeId| {
            requested.get(id).into_iter().flatten().all(|name| cluster.signed_free(*id, name) >= 0)
        };
        let mut is_reprieved = nodes.iter().all(members_fit) && rest.minus(&free_with_group).is_empty();
        let mut is_rechecked = false;
        if is_reprieved && (has_constraints || group.iter().any(|victim| victim.pod.restricts_others())) {
            is_rechecked = can_recheck && cycle.effort.may_continue();
            is_reprieved = is_rechecked && assume_again(cycle, assignments, cluster);
        }
        if is_reprieved {
            free = free_with_group;
            continue;
        }
        for victim in &group {
            cluster.remove(&victim.uid);
        }
        if is_rechecked {
            assume_again(cycle, assignments, cluster);
        }
        victims.evicted.extend(group);
    }
}

/// Applies the members' constraints to the cluster as it is now. If one fails, no member is left assumed.
fn assume_again(cycle: &mut Cycle, assignments: &[Assignment], cluster: &mut Transaction) -> bool {
    cluster.forget_assumed();
    cycle.assume_all(assignments, cluster)
}

/// What is free on `nodes` together, of the resources that `names` lists.
fn free_on<'a>(nodes: impl Iterator<Item = &'a NodeId>, names: &Resources, cluster: &Cluster) -> Resources {
    nodes
        .flat_map(|&id| names.iter().map(move |(name, _)| (name.clone(), cluster.column(name).free(id))))
        .collect()
}

/// The costliest first. A gang or a subgroup that has no member left is reprieved whole or not at all.
fn victim_groups(victims: Vec<Victim>, cluster: &Cluster) -> Vec<VictimGroup> {
    let mut groups = Vec::new();
    let mut gangs = BTreeMap::<Name, VictimGroup>::new();
    let subgroups = cluster.subgroups_lost_with(victims.iter().map(|victim| &*victim.pod), |_| true);
    for (victim, subgroup) in victims.into_iter().zip(subgroups) {
        let gang = &victim.pod.gang;
        if !gang.is_empty() && !victim.pod.is_terminating() && cluster.gang_members(gang).next().is_none() {
            gangs.entry(gang.clone()).or_default().push(victim);
        } else if let Some(subgroup) = subgroup.filter(|_| !victim.pod.is_terminating()) {
            gangs.entry(subgroup).or_default().push(victim);
        } else {
            groups.push(vec![victim]);
        }
    }
    groups.extend(gangs.into_values());
    groups.sort_by_cached_key(|group| {
        Reverse((Cost::total(group.iter().map(|it| it.cost)), group[0].pod.is_head))
    });
    groups
}
