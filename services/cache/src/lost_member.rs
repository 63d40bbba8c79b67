//! A member of a running gang that has failed or is being deleted, and what its replacement will need.

use ullage_k8s::{Phase, Pod};
use ullage_model::{Name, Resources};

use crate::{
    reason::{PodStage, Reason},
    store::role_of,
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LostMember {
    pub(crate) uid: Name,
    pub(crate) node: Name,
    pub(crate) requests: Resources,
    /// The priority that the replacement's unit will have.
    pub(crate) priority: i32,
    pub(crate) role: Name,
    pub(crate) is_head: bool,
    /// The UID of the pod's owner.
    pub(crate) owner: Option<Name>,
    /// The pod was deleted and nothing disrupted it, which is also how a job is scaled down or cleaned up.
    pub(crate) was_only_deleted: bool,
}

impl LostMember {
    /// `pod` as it was last seen. `None` if it has no node, has succeeded, or is being evicted by a scheduler.
    pub(crate) fn of(pod: &Pod, priority: i32) -> Option<Self> {
        let is_preempted = pod.disruption.as_ref().is_some_and(|why| {
            why.reason == "PreemptionByScheduler"
                || Reason::of(why).is_some_and(|reason| reason.pod_stage() == PodStage::Evicting)
        });
        // A pod that is deleted ends in a phase too, by the exit status of its containers.
        let phase = if pod.terminating { Phase::Running } else { pod.phase };
        if is_preempted || phase == Phase::Succeeded {
            return None;
        }
        Some(Self {
            uid: pod.uid.clone(),
            node: pod.node.clone()?,
            requests: pod.template.requests.clone(),
            priority,
            role: role_of(pod).clone(),
            is_head: pod.is_head,
            owner: pod.owner.as_ref().map(|owner| owner.uid.clone()),
            was_only_deleted: phase != Phase::Failed && pod.disruption.is_none(),
        })
    }

    /// Whether `pod` does the same job in the gang.
    pub(crate) fn is_like(&self, pod: &Pod) -> bool {
        self.role == *role_of(pod) && self.is_head == pod.is_head
    }
}
