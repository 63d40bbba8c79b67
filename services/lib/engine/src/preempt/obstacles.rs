//! Names what keeps a unit from preempting the pods that its priority alone would let it.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use ullage_model::{
    Cluster, LifetimeClass, Name, NodeId, Occupant, OccupantKind, PodInfo, Preemptor,
    SYSTEM_CLUSTER_CRITICAL, Standing, TakeBack, Unit, derived_labels,
};

use super::{could_fit, node};
use crate::{Domain, cycle::Cycle, effort, gang};

/// Nodes are examined until this many pods have been, so that a long backlog does not pay for a large cluster.
const MAX_PODS: usize = 1000;
/// A unit that may take capacity back is tried again and again, so it examines fewer.
const MAX_LENDING_PODS: usize = 256;
const MAX_NAMED: usize = 3;

/// A clause for the message of a unit that has no plan. `None` if priorities alone would not give it one either.
pub(crate) fn describe_obstacles(cycle: &Cycle, domains: &[Domain], cluster: &Cluster) -> Option<String> {
    if cycle.effort.work().is_cut_off {
        return None;
    }
    let pods = pods_in_the_way(cycle, domains, cluster);
    cycle.effort.spend(pods.len() * effort::TO_CONSIDER);
    let all = obstacles(cycle.unit, &pods, cluster);
    let named = Vec::from_iter(all.iter().take(MAX_NAMED).map(String::as_str)).join(", ");
    let more = if all.len() > MAX_NAMED { " and more" } else { "" };
    (!all.is_empty()).then(|| format!("; preemption is prevented by {named}{more}"))
}

/// A clause for the message of a unit that may take capacity back, and has no plan. `None` if no other
/// queue borrows on its nodes.
pub(crate) fn describe_lenders(cycle: &Cycle, take_back: &TakeBack, cluster: &Cluster) -> Option<String> {
    let preemptor = Preemptor::new(cycle.unit, Some(take_back));
    let is_usable = |&id: &NodeId| {
        cycle.classes.iter().any(|class| cycle.policy.check_static_filters(class.spec, id, cluster).is_ok())
    };
    let (mut reasons, mut has_borrowers) = (BTreeSet::new(), false);
    let mut borrowing = HashMap::default();
    let nodes = cluster.nodes().map(|(id, _)| id).filter(is_usable);
    for occupant in nodes.flat_map(|id| cluster.occupants_on(id)).take(MAX_LENDING_PODS) {
        let OccupantKind::BoundPod(pod) = occupant.kind() else { continue };
        let Some(queue) = derived_labels::queue_of(&pod.labels).filter(|&it| Some(it) != cycle.unit.queue())
        else {
            continue;
        };
        let charge = cluster.queues().charge(&occupant.requests, cluster.node_named(&occupant.node));
        let is_borrowing = *borrowing.entry((queue, charge)).or_insert_with_key(|(_, charge)| {
            cluster.queues().standing_of_running(queue, charge).is_none_or(|it| it > Standing::Guaranteed)
        });
        if is_borrowing {
            has_borrowers = true;
            reasons.extend(preemptor.victim_priority(occupant, cluster).err());
            reasons.extend(
                cluster.is_protected_by_budget(pod).then_some("its disruption budget does not allow it"),
            );
        }
    }
    let mut clause = String::from(
        "; its queue may take capacity back, but what other queues can lose would not make it fit",
    );
    if !reasons.is_empty() {
        clause +=
            &format!("; a borrowing pod stays because {}", Vec::from_iter(reasons).join(", or because "));
    }
    has_borrowers.then_some(clause)
}

/// The pods of a lower priority on nodes that would fit a member without them, and the rest of their gangs.
fn pods_in_the_way<'c>(cycle: &Cycle, domains: &[Domain], cluster: &'c Cluster) -> Vec<&'c PodInfo> {
    let unit = cycle.unit;
    let threshold = unit.victims_below();
    let least_requests = gang::least_requests(unit);
    let members = cycle.classes.iter().map(|class| class.members[0]);
    let members = Vec::from_iter(members.filter(|pod| !cluster.exceeds_every_node(pod.spec())));
    if members.is_empty() {
        return Vec::new();
    }
    let would_fit = |id: NodeId| {
        members.iter().any(|pod| {
            let lacking = node::lacking(pod, id, cluster);
            lacking.iter().all(|&(name, amount)| amount <= cluster.requested_below(id, name, threshold))
                && cycle.policy.check_static_filters(pod.spec(), id, cluster).is_ok()
        })
    };
    let (mut pods, mut nodes, mut gangs) = (Vec::new(), HashSet::default(), HashSet::default());
    for domain in domains {
        if unit.members.len() > 1 && !could_fit(cycle, &least_requests, domain, cluster) {
            continue;
        }
        for &id in domain.ids(cluster).iter().filter(|&&id| would_fit(id) && nodes.insert(id)) {
            for occupant in cluster.occupants_on(id) {
                let Some(pod) = outranked(occupant, unit, cluster) else { continue };
                if pod.gang.is_empty() || pod.is_terminating() {
                    pods.push(pod);
                } else if gangs.insert(&pod.gang) {
                    pods.extend(cluster.gang_members(&pod.gang).map(|(_, member)| member));
                }
            }
            if pods.len() >= MAX_PODS {
                return pods;
            }
        }
    }
    pods
}

/// The pod, if priorities alone would let `unit` evict it.
fn outranked<'c>(occupant: &'c Occupant, unit: &Unit, cluster: &Cluster) -> Option<&'c PodInfo> {
    let OccupantKind::BoundPod(pod) = occupant.kind() else { return None };
    let priority = cluster.gang(&pod.gang).map_or(pod.priority, |gang| gang.priority.max(pod.priority));
    let is_of_another_queue =
        unit.queue().zip(derived_labels::queue_of(&pod.labels)).is_some_and(|(a, b)| a != b);
    let is_outranked = if pod.gang == unit.key {
        unit.displaces_surplus()
    } else {
        unit.may_preempt(priority) && !is_of_another_queue
    };
    (is_outranked && *occupant.lifetime_class() != LifetimeClass::Resident).then_some(pod)
}

fn obstacles(unit: &Unit, pods: &[&PodInfo], cluster: &Cluster) -> BTreeSet<String> {
    let mut keys = BTreeSet::new();
    let mut evictions = BTreeMap::<&Name, u32>::new();
    let mut obstacles = BTreeSet::new();
    for pod in pods {
        if pod.is_stuck() {
            obstacles.insert("a pod that is stuck terminating".to_owned());
        }
        if pod.labels.contains_key(derived_labels::MIN_RUNTIME_WITHIN_ENDS) {
            obstacles.insert("the queue's minimum run time".to_owned());
        }
        if !pod.is_terminating() && pod.gang != unit.key {
            keys.extend(pod.protection().filter(|&(below, _)| unit.priority < below).map(|(_, key)| key));
            keys.extend(pod.minimum_protected_by().filter(|_| unit.priority < SYSTEM_CLUSTER_CRITICAL));
        }
        for (index, (key, _)) in cluster.budgets_used_by(pod).enumerate() {
            *evictions.entry(key).or_default() += 1;
            if index > 0 && !unit.may_break_budgets() {
                obstacles.insert("a pod that has several disruption budgets".to_owned());
            }
        }
    }
    for (key, count) in evictions {
        if !unit.may_break_budgets() && cluster.budget(key).is_some_and(|budget| budget.allowed < count) {
            obstacles.insert(format!("the disruption budget {key}"));
        }
    }
    obstacles.extend(keys.into_iter().map(Name::to_string));
    obstacles
}
