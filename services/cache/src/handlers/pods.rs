//! The handler of pods.

use tokio::time::Instant;
use ullage_k8s::Pod;
use ullage_model::{Allocation, Change, Name, Occupant};

use super::Handler;
use crate::{
    objects::Objects,
    store::occupant,
    unit_change::{ObservedBind, PodState, UnitChange},
};

pub(crate) struct Pods;

impl Handler for Pods {
    type Object = Pod;
    const NAME: &'static str = "pods";
    const IS_LISTED_EACH_TERM: bool = true;

    fn add(objects: &mut Objects, pod: Pod, _: Instant) {
        set(objects, pod, false);
    }

    fn update(objects: &mut Objects, pod: Pod, now: Instant) {
        let before = objects.cluster.occupant(&pod.uid);
        let was_pending = objects.store.pod(&pod.uid).is_some_and(|known| known.node.is_none());
        let bind = match (&pod.node, pod.term) {
            (Some(node), Some(term)) if was_pending => {
                let was_assumed = before.is_some_and(|it| it.is_assumed() && it.node == *node);
                Some(ObservedBind { pod: (&pod).into(), node: node.clone(), term, was_assumed })
            }
            _ => None,
        };
        let is_newly_rejected = pod.rejected
            && (was_pending || before.is_some())
            && objects.store.is_own_scheduler_name(&pod.scheduler_name);
        if is_newly_rejected && let Some(node) = &pod.node {
            objects.rejections.add(node, &mut objects.cluster, now);
        }
        set(objects, pod, is_newly_rejected);
        objects.unit_changes.extend(bind.map(UnitChange::Bound));
    }

    fn delete(objects: &mut Objects, uid: Name, _: Instant) {
        objects.cluster.apply(Change::OccupantRemoved(uid.clone()));
        let units = [objects.store.remove(&uid), None];
        objects.unit_changes.push(UnitChange::Pod { uid, state: PodState::Gone, units });
    }
}

fn set(objects: &mut Objects, pod: Pod, is_newly_rejected: bool) {
    let uid = pod.uid.clone();
    let state = match pod.node {
        Some(_) if is_newly_rejected => PodState::Rejected,
        Some(_) => PodState::Bound,
        // A pod that is deleted before it has a node can never be bound, however long its finalizers keep it.
        None if pod.terminating || pod.phase.is_terminal() => PodState::Gone,
        None => PodState::Pending,
    };
    if pod.terminating {
        objects.cluster.stop_assuming_evicted(&uid);
    }
    let is_assumed = objects.cluster.occupant(&uid).is_some_and(Occupant::is_assumed);
    match &pod.node {
        Some(node) if !pod.phase.is_terminal() => {
            let mounts = pod.claims.iter().map(|claim| objects.store.volumes().mount(&claim.key)).collect();
            let allocation = Allocation { mounts, zones: pod.zones.clone() };
            objects.cluster.apply(Change::Occupant(occupant(&pod, node.clone(), allocation)));
        }
        None if state == PodState::Pending && is_assumed => {}
        _ => objects.cluster.apply(Change::OccupantRemoved(uid.clone())),
    }
    let units = objects.store.set(pod);
    objects.unit_changes.push(UnitChange::Pod { uid, state, units });
}
