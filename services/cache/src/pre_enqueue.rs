//! Makes the unit that a scheduler gets from some pods, or says why they cannot enter the queue.

use std::{collections::BTreeSet, fmt::Write, sync::Arc};

use ullage_k8s::{Condition, Pod, SpecError};
use ullage_model::{
    Affinity, Cluster, Labels, Member, Name, Preemption, Quorum, ReservationAccess, Resources, Unit,
};

use crate::{
    key::{QueueOrder, UnitKey},
    preemptor,
    queues::membership,
    reason::{Reason, invalid_spec},
    store::{PodStore, model_labels, role_of},
    unit_pods::{UnitPods, gang_spec},
};

/// More pending members than this would not fit in a message.
const MAX_MEMBERS: usize = 10_000;

/// Whether a unit's pods enter the queue, as kube-scheduler's PreEnqueue decides for a pod.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum PreEnqueue {
    NothingToPlace,
    /// No scheduler could place the pending pods, whatever is free.
    Blocked(Condition),
    Schedulable(Box<Unit>, QueueOrder),
}

pub(crate) fn check(key: &UnitKey, pods: &UnitPods, store: &PodStore, cluster: &Cluster) -> PreEnqueue {
    let Some(oldest) = pods.pending.iter().min_by_key(|pod| pod.created) else {
        return PreEnqueue::NothingToPlace;
    };
    match unit(key, oldest, pods, store, cluster) {
        Err(why) => PreEnqueue::Blocked(why),
        Ok(mut unit) => {
            preemptor::prepare(&mut unit, pods, store);
            let mut order = QueueOrder::new(unit.priority, oldest);
            if pods.is_below_minimum() {
                order.set_first_of_priority();
            }
            PreEnqueue::Schedulable(unit.into(), order)
        }
    }
}

/// The pending pods that are not in the unit and have a reason of their own, each with that.
pub(crate) fn left_out<'a>(
    pods: &UnitPods<'a>,
    placeable: usize,
    store: &PodStore,
    cluster: &Cluster,
) -> Vec<(&'a Name, Condition)> {
    let mut left_out = Vec::new();
    if placeable < pods.pending.len() {
        for &pod in &pods.pending {
            left_out.extend(member(pod, pods, store, cluster).err().map(|why| (&pod.uid, why)));
        }
    }
    left_out
}

/// The UIDs of the pods that could be placed, and wait for a head that does not fit, with their condition.
pub(crate) fn behind_head<'a>(
    unit: &Unit,
    pods: &UnitPods<'a>,
    store: &PodStore,
    cluster: &Cluster,
) -> (Vec<&'a Name>, Condition) {
    let is_behind = |pod: &Pod| {
        unit.members.iter().all(|head| head.uid != pod.uid) && member(pod, pods, store, cluster).is_ok()
    };
    let uids = pods.pending.iter().filter(|pod| is_behind(pod)).map(|&pod| &pod.uid).collect();
    (uids, Reason::Unschedulable.with("the group's head is placed first, and does not fit"))
}

/// The condition for the pending pods of the gang's other runs.
pub(crate) fn earlier_run() -> Condition {
    Reason::EarlierRun.with("the pods of another owner have the same group name, and are placed first")
}

/// Makes the unit of a partially bound gang go first, and accept a node for any one missing member.
pub(crate) fn complete_first(unit: &mut Unit, order: &mut QueueOrder) {
    place_one_at_a_time(unit);
    unit.precedence = ReservationAccess::PartBound;
    order.set_partially_bound();
}

/// Makes the unit accept a node for any one missing member. Capacity that is freed one pod at a time would otherwise go
/// to other units.
fn place_one_at_a_time(unit: &mut Unit) {
    let missing = std::mem::replace(&mut unit.needed, 1.into());
    if !missing.roles.is_empty() {
        unit.members.retain(|member| missing.clone().consume(&member.role));
    }
}

/// The pod as a member with no role, or why it cannot be placed whatever is free.
fn member(pod: &Pod, pods: &UnitPods, store: &PodStore, cluster: &Cluster) -> Result<Member, Condition> {
    store.unsynced_kinds().check(&[pod], pods.group)?;
    if let Some(error) = &pod.obstacle {
        return Err(invalid_spec(&format!("pod {}", pod.name), error));
    }
    let mut member = Member {
        uid: pod.uid.clone(),
        template: store.rejected_owners().spec_for(pod)?,
        labels: store.with_end(model_labels(pod), pod),
        claims: store.volumes().resolve(pod)?,
        role: Name::default(),
        is_daemon: pod.is_daemon,
    };
    store.add_device_needs(&mut member, pod, cluster)?;
    Ok(member)
}

/// The pending pods that can be placed, as members too. One that cannot holds up the others only if they need it.
fn placeable<'a>(
    pods: &UnitPods<'a>,
    shortfall: &Quorum,
    is_replacing: bool,
    store: &PodStore,
    cluster: &Cluster,
) -> Result<(Vec<&'a Pod>, Vec<Member>), Condition> {
    let (mut placeable, mut members, mut first_error) = (Vec::new(), Vec::new(), None);
    for &pod in &pods.pending {
        match member(pod, pods, store, cluster) {
            Ok(mut member) => {
                if shortfall.roles.contains_key(role_of(pod)) {
                    member.role = role_of(pod).clone();
                }
                placeable.push(pod);
                members.push(member);
            }
            // The pod's gang settings could not be read, and may have been meant for all members.
            Err(why) if matches!(pod.obstacle, Some(SpecError::InvalidGroup(_))) && pods.bound.is_empty() => {
                return Err(why);
            }
            Err(why) => _ = first_error.get_or_insert(why),
        }
    }
    let absent = shortfall.remaining_after(placeable.iter().map(|pod| role_of(pod)));
    let are_enough = !placeable.is_empty() && (absent.is_met() || is_replacing && absent != *shortfall);
    match first_error {
        _ if are_enough => gang_spec::validate(&placeable, pods.group).map(|()| (placeable, members)),
        Some(why)
            if !matches!(Reason::of(&why), Some(Reason::VolumeNotReady | Reason::ResourceClaimNotReady)) =>
        {
            Err(why)
        }
        // Claims are often created along with their pods, so a gang that lacks pods says that first.
        first_error => {
            gang_spec::validate(&pods.pending, pods.group)?;
            pods.affinity(store)?;
            let absent = shortfall.remaining_after(pods.pending.iter().map(|pod| role_of(pod)));
            let are_enough = absent.is_met() || is_replacing && absent != *shortfall;
            Err(first_error.filter(|_| are_enough).unwrap_or_else(|| missing_members(pods, &absent)))
        }
    }
}

fn unit(
    key: &UnitKey,
    oldest: &Pod,
    pods: &UnitPods,
    store: &PodStore,
    cluster: &Cluster,
) -> Result<Unit, Condition> {
    if pods.pending.len() > MAX_MEMBERS {
        return Err(Reason::InvalidGroup.with(format!("a group may have at most {MAX_MEMBERS} pods waiting")));
    }
    let (shortfall, is_replacing) = (pods.shortfall(), pods.to_replace(store) > 0);
    let (pending, members) = placeable(pods, &shortfall, is_replacing, store, cluster)?;
    let pending = &pending;
    let mut affinity = pods.affinity(store)?;
    if pending.len() > 1 {
        prefer_own_affinity(&mut affinity, oldest, cluster);
    }
    let has_started = pods.on_nodes().next().is_some() || !pods.succeeded.is_empty();
    let may_preempt =
        pending.iter().all(|pod| pod.may_preempt && !store.rejected_owners().forbid_preemption(pod))
            && store.unsynced_kinds().for_preemption().is_none();
    let mut unit = Unit {
        key: key.to_name(),
        namespace: oldest.namespace.clone(),
        name: oldest.group.clone().unwrap_or_else(|| oldest.name.clone()),
        labels: shared_labels(oldest, pending),
        priority: pods.priority(pending.iter().copied(), store),
        precedence: precedence(pods, &shortfall),
        preemption: if may_preempt { Preemption::Allowed } else { Preemption::Never },
        spared: Vec::new(),
        members,
        needed: if shortfall.is_met() { 1.into() } else { shortfall },
        min_resources: match pods.group {
            Some(group) if !has_started => group.terms.min_resources.clone(),
            _ => Resources::default(),
        },
        anchors: if affinity.has_topology() { anchors(pods, cluster) } else { Vec::new() },
        affinity,
        is_starving: false,
    };
    if is_replacing {
        place_one_at_a_time(&mut unit);
    }
    pods.apply_subgroups(&mut unit, store, cluster)?;
    membership::assign(&mut unit, pods, store, cluster)?;
    Ok(unit)
}

/// `Running` if the gang has members on nodes, and cannot be expected to finish without its pending ones.
fn precedence(pods: &UnitPods, shortfall: &Quorum) -> ReservationAccess {
    if pods.on_nodes().next().is_none() {
        return ReservationAccess::Ordinary;
    }
    let requested = || Resources::total(pods.on_nodes().map(|pod| &pod.template.requests));
    let needs_more = !shortfall.is_met()
        || pods.on_nodes().any(|pod| pod.is_head)
        || pods.group.is_some_and(|group| !group.terms.min_resources.minus(&requested()).is_empty());
    if needs_more { ReservationAccess::Running } else { ReservationAccess::Ordinary }
}

/// The first of some pods that have affinity to each other may go anywhere, and should go where the rest fit too.
fn prefer_own_affinity(affinity: &mut Affinity, pod: &Pod, cluster: &Cluster) {
    let mut terms = pod.template.affinity_terms().iter().filter(|term| term.is_required_affinity());
    if let Some(term) = terms.find(|term| term.pods.matches(&pod.namespace, &pod.labels, cluster)) {
        affinity.add_topology(&[], std::slice::from_ref(&term.topology_key));
    }
}

/// The nodes that fix the gang's topology domain. A retry whose siblings have all finished goes where the last ran.
fn anchors(pods: &UnitPods, cluster: &Cluster) -> Vec<Name> {
    let nodes: BTreeSet<_> =
        pods.on_nodes().filter_map(|pod| Some(&cluster.occupant(&pod.uid)?.node)).collect();
    if nodes.is_empty() {
        let last = pods.succeeded.iter().max_by_key(|pod| pod.created);
        return Vec::from_iter(last.and_then(|pod| pod.node.clone()));
    }
    nodes.into_iter().cloned().collect()
}

fn shared_labels(one: &Pod, all: &[&Pod]) -> Arc<Labels> {
    if all.len() == 1 {
        return one.labels.clone();
    }
    let is_shared = |(key, value): &(&Name, &Name)| all.iter().all(|pod| pod.labels.get(key) == Some(value));
    Arc::new(one.labels.iter().filter(is_shared).map(|(key, value)| (key.clone(), value.clone())).collect())
}

fn missing_members(pods: &UnitPods, absent: &Quorum) -> Condition {
    let mut message = format!("the group needs {} members and lacks {}", pods.quorum.members, absent.members);
    for (index, (role, count)) in absent.roles.iter().enumerate() {
        let _ = write!(message, "{} {count} of {role}", if index == 0 { ", among them" } else { " and" });
    }
    if let Some(subgroups) = pods.describe_missing_subgroups() {
        let _ = write!(message, "; {subgroups}");
    }
    if pods.gated > 0 {
        let _ = write!(message, "; {} with scheduling gates do not count yet", pods.gated);
    }
    Reason::MissingMembers.with(message)
}
