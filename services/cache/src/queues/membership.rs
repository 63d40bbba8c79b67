//! Puts a unit in its queue.

use std::sync::Arc;

use ullage_k8s::{Condition, Pod, group::PodGroup, queue::QueueFormat};
use ullage_model::{Cluster, Labels, Name, Unit, derived_labels};

use crate::{
    reason::Reason,
    store::{PodStore, add_labels},
    unit_pods::UnitPods,
};

/// Gives the unit's members the labels of their queue, or says why they can be in none.
pub(crate) fn assign(
    unit: &mut Unit,
    pods: &UnitPods,
    store: &PodStore,
    cluster: &Cluster,
) -> Result<(), Condition> {
    let Some(key) = queue_of(pods, store, cluster)? else { return Ok(()) };
    store.queues().tree().check_open(&key, pods.on_nodes().next().is_some())?;
    let mut last = None;
    for member in &mut unit.members {
        let is_non_preemptible = store.pod(&member.uid).is_some_and(|pod| store.is_non_preemptible(pod));
        // Members often share their labels, and go on sharing them.
        if let Some((before, was_non_preemptible, after)) = &last
            && Arc::ptr_eq(before, &member.labels)
            && *was_non_preemptible == is_non_preemptible
        {
            member.labels = Arc::clone(after);
            continue;
        }
        let after = labels_in(&key, &member.labels, is_non_preemptible);
        last = Some((std::mem::replace(&mut member.labels, after.clone()), is_non_preemptible, after));
    }
    Ok(())
}

/// Adds to the message that says why a unit waits, if its queue is promised what it cannot be given.
pub(crate) fn explain(unit: &Unit, store: &PodStore, message: &mut String) {
    let mut path = unit.queue().into_iter().flat_map(|key| store.queues().tree().path(key));
    if let Some((key, _)) = path.find(|(_, node)| node.is_overpromised) {
        *message += &format!("; the queue {key} is promised more than the cluster has");
    }
}

/// Checks that a PodGroup which has not started ever could in its queue, as that is now. A full cluster is no reason:
/// without the group's pods nothing would be preempted for it, and no node added.
pub(crate) fn check_group(
    group: &PodGroup,
    pods: Option<&UnitPods>,
    store: &PodStore,
    cluster: &Cluster,
) -> Result<(), Condition> {
    let (tree, names) = (store.queues().tree(), &group.terms.queue_names);
    let by_group = || tree.queue_for(names.iter(), &group.namespace, group.kind.scheduler_name());
    let key = match pods.filter(|pods| !pods.pending.is_empty()) {
        Some(pods) => queue_of(pods, store, cluster)?,
        None if names.iter().any(|name| tree.has_format(name.format)) => Some(by_group()?),
        // Its pods may yet name a queue of their own, unless its project has them all in the group's.
        None => {
            by_group().ok().filter(|key| tree.get(key).is_some_and(|it| it.format == QueueFormat::Volcano))
        }
    };
    let Some(key) = key else { return Ok(()) };
    tree.check_open(&key, false)?;
    for (above, node) in tree.path(&key) {
        let needed = &group.terms.min_resources;
        let too_much =
            needed.filter(|name, amount| node.queue.limit.get(name).is_some_and(|limit| limit < amount));
        if !too_much.is_empty() {
            let limit = node.queue.limit.filter(|name, _| too_much.get(name).is_some());
            return Err(Reason::QueueLimit.with(format!(
                "the group's minResources has {too_much}, and the limit of the queue {above} is {limit}"
            )));
        }
    }
    Ok(())
}

/// A pod's labels once it is in `queue`.
pub(crate) fn labels_in(queue: &Name, labels: &Labels, is_non_preemptible: bool) -> Arc<Labels> {
    let opt_out = is_non_preemptible.then(|| (derived_labels::NON_PREEMPTIBLE, "true".into()));
    add_labels(labels, opt_out.into_iter().chain([(derived_labels::QUEUE, queue.clone())]))
}

/// The key of the queue that the unit's pods are in, if they are in one. A gang stays where it started.
pub(crate) fn queue_of(
    pods: &UnitPods,
    store: &PodStore,
    cluster: &Cluster,
) -> Result<Option<Name>, Condition> {
    let tree = store.queues().tree();
    if tree.is_empty() {
        return Ok(None);
    }
    let charged = |pod: &Pod| derived_labels::queue_of(&cluster.occupant(&pod.uid)?.pod_info()?.labels);
    if let Some(key) =
        pods.on_nodes().find_map(charged).filter(|key| tree.get(key).is_some_and(|it| it.is_leaf()))
    {
        return Ok(Some(key.clone()));
    }
    let of_group = pods.group.map_or(&[][..], |group| &group.terms.queue_names);
    let members = if pods.pending.is_empty() { &pods.failed } else { &pods.pending };
    let mut queued = Vec::from_iter(members.iter().filter(|pod| store.is_queued(pod)));
    // A member that names no queue goes with those that do.
    if queued.iter().any(|pod| !pod.queue_names.is_empty()) {
        queued.retain(|pod| !pod.queue_names.is_empty());
    }
    queued.dedup_by_key(|pod| &pod.queue_names);
    let mut found: Option<Name> = None;
    for pod in queued {
        let key =
            tree.queue_for(of_group.iter().chain(&pod.queue_names), &pod.namespace, &pod.scheduler_name)?;
        if let Some(other) = found.replace(key.clone()).filter(|other| *other != key) {
            return Err(Reason::InvalidQueue
                .with(format!("the group's pods name different queues: {other} and {key}")));
        }
    }
    Ok(found)
}
