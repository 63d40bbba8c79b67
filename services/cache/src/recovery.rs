//! What the last leader had reserved, as far as the pods and the free capacity show it.
//!
//! Nothing of ours is placed between two terms, so capacity that was reserved is still free.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use ullage_k8s::Pod;
use ullage_model::{
    Cluster, Name, NodeId, NodeResources, Place, Placement, Purpose, Reservation, Resources, Unit,
    distribute_resources,
};

use crate::{
    context::Context,
    key::UnitKey,
    lost_member::LostMember,
    reason::HAS_MOVES,
    reason::Reason,
    unit::{UnitEvent, late_members},
    unit_pods::UnitPods,
};

/// In the message of a starving unit that has a turn. A new leader finds those units by it.
pub(crate) const HAS_TURN: &str = "are reserved for this ";

/// Gives the events that make one kind of reservation again for a gang that has started, or whose members have failed.
type Step = fn(&UnitKey, &UnitPods, &Context) -> Vec<UnitEvent<'static>>;

/// Each step is run for all gangs before the next. The first knows its nodes, and the others take whatever is free.
pub(crate) const STEPS: [Step; 3] = [stopped_members, deleted_members, late_members];

/// Whether the pod was nominated, or its gang had the turn to reserve. Only a scheduler can make those reservations.
pub(crate) fn had_reservation(pod: &Pod) -> bool {
    pod.node.is_none() && (pod.nominated.is_some() || had_turn(pod))
}

/// For how long the gang has been unschedulable, if it has, and whether it had the turn to reserve.
pub(crate) fn starvation(pods: &UnitPods, cx: &Context) -> Option<(Duration, bool)> {
    let is_unschedulable = |pod: &&&Pod| {
        matches!(
            pod.unscheduled.as_ref().and_then(Reason::of),
            Some(Reason::Unschedulable | Reason::QueueLimit)
        )
    };
    let newest = pods.pending.iter().filter(is_unschedulable).max_by_key(|pod| pod.scheduled_at)?;
    (!pods.shortfall().is_met()).then(|| (cx.time_since(newest.scheduled_at), had_turn(newest)))
}

/// The plan of a unit that pods were being moved for. No priority would let a scheduler count on those again.
pub(crate) fn moves_for(unit: &Unit, cx: &Context) -> Option<Place> {
    let mut placements = Vec::new();
    for pod in unit.members.iter().filter_map(|member| cx.store.pod(&member.uid)) {
        if pod.unscheduled.as_ref().is_some_and(|condition| condition.message.contains(HAS_MOVES)) {
            placements.extend(pod.nominated.clone().map(|node| Placement { uid: pod.uid.clone(), node }));
        }
    }
    let nodes = BTreeSet::from_iter(placements.iter().filter_map(|it| cx.cluster.id(&it.node)));
    let there = nodes.into_iter().flat_map(|id| cx.cluster.occupants_on(id));
    let victims = there.filter(|it| it.pod_info().is_some_and(|pod| pod.is_terminating() && !pod.is_stuck()));
    let victims = victims.map(|it| it.uid.clone()).collect();
    (!placements.is_empty()).then(|| Place { placements, victims, reserve: Vec::new() })
}

fn had_turn(pod: &Pod) -> bool {
    pod.unscheduled.as_ref().is_some_and(|condition| condition.message.contains(HAS_TURN))
}

fn terminating<'a>(key: &UnitKey, cx: &'a Context) -> impl Iterator<Item = &'a Pod> + use<'a> {
    let (store, cluster): (_, &Cluster) = (cx.store, cx.cluster);
    store.members(key).filter(move |pod| pod.terminating && cluster.occupant(&pod.uid).is_some())
}

/// For the lost members whose pods still exist, and that have not been replaced.
fn stopped_members(key: &UnitKey, pods: &UnitPods, cx: &Context) -> Vec<UnitEvent<'static>> {
    let time_left = |pod: &Pod| cx.timeouts.replacement.saturating_sub(cx.time_since(pod.failed_at));
    let mut stopped = Vec::from_iter(terminating(key, cx));
    stopped.extend(pods.failed.iter().filter(|pod| !pod.rejected && !time_left(pod).is_zero()));
    stopped.sort_by_key(|pod| Reverse((pod.terminating, pod.failed_at, pod.created)));

    // A member past the minimum leaves no shortfall. It counts as replaced if a pod has been created since it failed.
    let failures = Vec::from_iter(stopped.iter().filter_map(|pod| pod.failed_at));
    let since = failures.iter().min();
    let newer = pods.on_nodes().filter(|pod| since.is_some_and(|&since| pod.created >= since)).count();
    stopped.truncate(pods.shortfall().members.max(failures.len().saturating_sub(newer)));

    let is_free = |member: &LostMember| {
        let id = cx.cluster.id(&member.node);
        id.is_some_and(|id| cx.cluster.check_free(id, &member.spec.requests, |_| false).is_ok())
    };
    let priority = pods.priority(pods.on_nodes(), cx.store);
    let mut events = Vec::new();
    for pod in stopped {
        if let Some(member) = LostMember::of(pod, priority)
            && (pod.terminating || is_free(&member))
        {
            events.push(UnitEvent::MemberLost(member, time_left(pod)));
        }
    }
    events
}

/// For the lost members whose pods are gone, and whose replacements do not exist yet. Each is taken to be like a
/// member that runs, and to have been on a node where that fits.
fn deleted_members(key: &UnitKey, pods: &UnitPods, cx: &Context) -> Vec<UnitEvent<'static>> {
    let known = cx.cluster.reserved_for(key).count() + terminating(key, cx).count();
    let count = pods.to_replace(cx.store).saturating_sub(known + pods.pending.len());
    let priority = pods.priority(pods.on_nodes(), cx.store);
    let example = pods.bound.iter().min_by_key(|pod| pod.is_head).filter(|_| count > 0);
    let Some((pod, example)) = example.and_then(|pod| Some((pod, LostMember::of(pod, priority)?))) else {
        return Vec::new();
    };
    let mut events = Vec::new();
    for (id, node) in nodes_in_domain(pods, cx) {
        let mut requests = example.spec.requests.clone();
        while events.len() < count
            && cx.cluster.check_static_filters(&pod.template, id).is_ok()
            && cx.cluster.check_free(id, &requests, |_| false).is_ok()
        {
            let uid = format!("{}-{}", example.uid, events.len()).into();
            let member = LostMember { uid, node: node.clone(), ..example.clone() };
            events.push(UnitEvent::MemberLost(member, cx.timeouts.replacement));
            requests = requests.plus(&example.spec.requests);
        }
    }
    events
}

/// For the rest of the gang's `minResources`, if the time for late members is not up.
fn late_members(key: &UnitKey, pods: &UnitPods, cx: &Context) -> Vec<UnitEvent<'static>> {
    let (Some(group), Some(example)) = (pods.group, pods.bound.first()) else { return Vec::new() };
    let placed = || pods.bound.iter().chain(&pods.succeeded);
    let requests = placed().map(|pod| &pod.template.requests);
    let covered = Resources::total(requests.chain(cx.cluster.reserved_for(key).map(|it| &it.requests)));
    let mut lacking = group.terms.min_resources.minus(&covered);
    let elapsed = cx.time_since(placed().filter_map(|pod| pod.scheduled_at).min());
    let time = late_members::time(pods.group, cx.timeouts.late_members).saturating_sub(elapsed);
    if lacking.is_empty() || time.is_zero() || pods.is_ending() {
        return Vec::new();
    }

    // Late members may be meant for other nodes than the first ones, as Spark's executors often are.
    let nodes = nodes_in_domain(pods, cx);
    let ids = nodes.iter().map(|(id, _)| *id);
    let (likely, others): (Vec<_>, Vec<_>) = ids
        .filter(|&id| cx.cluster.node(id).is_some_and(|node| !node.unschedulable))
        .partition(|&id| cx.cluster.check_static_filters(&example.template, id).is_ok());
    let mut by_node = BTreeMap::new();
    for ids in [likely, others] {
        lacking =
            distribute_resources(&lacking, &ids, &mut by_node, |id, name| cx.cluster.column(name).free(id));
    }
    let on_node = |(id, node): (NodeId, &Name)| {
        Some(NodeResources { node: node.clone(), resources: by_node.remove(&id)? })
    };
    let reserve = Vec::from_iter(nodes.into_iter().filter_map(on_node));
    if reserve.is_empty() {
        return Vec::new();
    }
    let priority = pods.priority(pods.on_nodes(), cx.store);
    let reservation = Reservation { unit: key.to_name(), priority, purpose: Purpose::LateMembers };
    vec![UnitEvent::LateMembersReserved {
        until: cx.now + time,
        occupants: reservation.occupants(&reserve).collect(),
    }]
}

/// The nodes that the gang's topology and node selector allow beside its bound members, by name.
fn nodes_in_domain<'a>(pods: &UnitPods, cx: &'a Context) -> Vec<(NodeId, &'a Name)> {
    let is_allowed = pods.allows_node(cx.store, cx.cluster);
    let all = cx.cluster.nodes().map(|(id, node)| (id, &node.name));
    let mut nodes = Vec::from_iter(all.filter(|(_, name)| is_allowed(name)));
    nodes.sort_unstable_by_key(|(_, name)| *name);
    nodes
}
