//! The bound pods that may be moved. The store drops most bound pods, so what a replacement needs is kept here.

use std::sync::Arc;

use foldhash::HashMap;
use ullage_k8s::{ClaimRef, Pod};
use ullage_model::{LifetimeClass, Name, SchedulingSpec};

use super::PodStore;

/// By UID: the pods that have opted in, and those whose queue could.
#[derive(Default)]
pub(crate) struct MovablePods {
    pods: HashMap<Name, MovablePod>,
    opted_in: usize,
}

pub(crate) struct MovablePod {
    /// The UID of its controller.
    pub(crate) owner: Name,
    /// When it was bound, in Unix seconds.
    pub(crate) scheduled: i64,
    pub(crate) spec: Arc<SchedulingSpec>,
    pub(crate) claims: Box<[ClaimRef]>,
    /// `None` if it has opted in itself.
    queue: Option<Name>,
}

impl MovablePods {
    /// For a pod of ours.
    pub(super) fn add(&mut self, pod: &Pod) {
        let queue = match pod.times.as_ref().and_then(|times| times.is_movable) {
            Some(true) => None,
            None if pod.charged_queue.is_some() => pod.charged_queue.clone(),
            _ => return,
        };
        // Nothing shows what a replacement's new claims would be given.
        let has_claims =
            pod.devices.as_ref().is_some_and(|it| !it.claims.is_empty() || it.extended_claim.is_some());
        // A pod that no cache has bound may have its node in its template, and so would its replacement.
        let runs = pod.node.is_some()
            && pod.term.is_some()
            && !pod.phase.is_terminal()
            && pod.tenure != LifetimeClass::Resident;
        if let Some(owner) = pod.owner.as_ref().filter(|_| pod.has_controller && runs && !has_claims) {
            self.opted_in += usize::from(queue.is_none());
            let movable = MovablePod {
                owner: owner.uid.clone(),
                scheduled: pod.scheduled_at.unwrap_or(pod.created),
                spec: pod.spec().clone(),
                claims: pod.claims.as_slice().into(),
                queue,
            };
            self.pods.insert(pod.uid.clone(), movable);
        }
    }

    pub(super) fn remove(&mut self, uid: &str) {
        self.opted_in -= usize::from(self.pods.remove(uid).is_some_and(|it| it.queue.is_none()));
    }
}

impl PodStore {
    /// False only if no pod has opted in.
    pub(crate) fn may_have_movable_pods(&self) -> bool {
        self.movable().opted_in > 0
            || self.queues().tree().iter().any(|(_, node)| node.spec.movable == Some(true))
    }

    /// The pods that have opted in, with their UIDs, in no order.
    pub(crate) fn movable_pods(&self) -> impl Iterator<Item = (&Name, &MovablePod)> {
        self.movable().pods.iter().filter(|(_, pod)| self.has_opted_in(pod))
    }

    pub(crate) fn movable_pod(&self, uid: &str) -> Option<&MovablePod> {
        self.movable().pods.get(uid).filter(|pod| self.has_opted_in(pod))
    }

    fn has_opted_in(&self, pod: &MovablePod) -> bool {
        pod.queue
            .as_ref()
            .is_none_or(|key| self.queues().tree().get(key).is_some_and(|it| it.spec.movable == Some(true)))
    }
}
