//! What a unit may do as a preemptor, and what users are told about it.

use ullage_k8s::Condition;
use ullage_model::{
    Member, Name, Preemption, Subgroup, Unit,
    derived_labels::{DISPLACES_SURPLUS, LOWER_PRIORITY},
};

use crate::{
    key::UnitKey,
    reason::Reason,
    store::{PodStore, add_labels},
    unit_pods::UnitPods,
};

/// The role that makes a quorum need a head. It has a colon, so it is no task's name.
const HEAD_ROLE: Name = Name::new_static("ullage:head");

/// Adds what preemption needs to a unit that was made from `pods`.
pub(crate) fn prepare(unit: &mut Unit, pods: &UnitPods, store: &PodStore) {
    if store.is_preemption_off() {
        unit.preemption = Preemption::Never;
    }
    if !UnitKey::of(unit).is_group() {
        return;
    }
    if !pods.on_nodes().chain(pods.succeeded.iter().copied()).any(|pod| pod.is_head) {
        put_head_first(unit, pods, store);
    }
    for member in &mut unit.members {
        if pods.priority(store.pod(&member.uid).into_iter(), store) < unit.priority {
            add_label(member, LOWER_PRIORITY);
        }
    }
}

/// Members that start without their head only wait for it, and may fill the resources that it needs.
fn put_head_first(unit: &mut Unit, pods: &UnitPods, store: &PodStore) {
    let is_head = |member: &Member| store.pod(&member.uid).is_some_and(|pod| pod.is_head);
    let Some(role) = unit.members.iter().find(|it| is_head(it)).map(|head| head.role.clone()) else { return };
    let needs_others =
        |head: &Member| Subgroup::path_in(&head.labels).iter().any(|subgroup| subgroup.min > 1);
    let can_start_alone = !unit.members.iter().any(|member| is_head(member) && needs_others(member));
    // Schedulers cannot tell runs apart, and could take another run's member for this one's surplus.
    let has_own_members = pods.on_nodes().next().is_some() && pods.other_runs.is_empty();
    if can_start_alone && has_own_members && unit.needed.remaining_after([&role]).is_met() {
        // Alone, so that no member is evicted for another that is not the head.
        unit.members.retain(|member| is_head(member) && member.role == role);
        for head in &mut unit.members {
            add_label(head, DISPLACES_SURPLUS);
        }
    } else if role.is_empty() && unit.needed.members > unit.needed.roles.values().sum() {
        unit.needed.roles.insert(HEAD_ROLE, 1);
        for head in unit.members.iter_mut().filter(|member| is_head(member) && member.role.is_empty()) {
            head.role = HEAD_ROLE;
        }
    }
}

fn add_label(member: &mut Member, key: &'static str) {
    member.labels = add_labels(&member.labels, [(key, "true".into())]);
}

/// Adds to the message that says why a unit waits, if no unit may preempt.
pub(crate) fn explain(store: &PodStore, message: &mut String) {
    if store.is_preemption_off() {
        *message += "; preemption is turned off";
    } else if let Some(kind) = store.unsynced_kinds().for_preemption() {
        *message += &format!("; no pod is preempted while the cache cannot list {kind}");
    }
}

/// What the victims of `unit` are told.
pub(crate) fn reason_for_victims(unit: &Unit, takes_back: bool) -> Condition {
    let Unit { namespace, name, priority, .. } = unit;
    let kind = if unit.displaces_surplus() {
        "the head of the group"
    } else if UnitKey::of(unit).is_group() {
        "the group"
    } else {
        "the pod"
    };
    Reason::Preempted.with(match unit.queue().filter(|_| takes_back) {
        Some(queue) => {
            format!("preempted by {kind} {namespace}/{name}, whose queue {queue} takes capacity back")
        }
        None => format!("preempted by {kind} {namespace}/{name}, of priority {priority}"),
    })
}
