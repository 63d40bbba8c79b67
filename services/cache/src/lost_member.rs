//! A member of a running gang that has failed or is being deleted, and what its replacement will need.

use std::sync::Arc;

use ullage_k8s::{Phase, Pod};
use ullage_model::{Cluster, Name, NodeId, SchedulingSpec};

use crate::{
    reason::{PodStage, Reason},
    store::role_of,
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LostMember {
    pub(crate) uid: Name,
    pub(crate) node: Name,
    pub(crate) spec: Arc<SchedulingSpec>,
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
            spec: pod.template.clone(),
            priority,
            role: role_of(pod).clone(),
            is_head: pod.is_head,
            owner: pod.owner.as_ref().map(|owner| owner.uid.clone()),
            was_only_deleted: phase != Phase::Failed && pod.disruption.is_none(),
        })
    }

    /// Whether a pod like this one would fit the node now.
    pub(crate) fn fits(&self, id: NodeId, cluster: &Cluster) -> bool {
        cluster.fit(&self.spec, id, |_| false).is_ok()
    }

    /// Whether a pod like this one cannot use its node any more, as after a drain.
    pub(crate) fn needs_another_node(&self, cluster: &Cluster) -> bool {
        cluster.id(&self.node).is_none_or(|id| cluster.check_static_filters(&self.spec, id).is_err())
    }

    /// Whether `pod` does the same job in the gang.
    pub(crate) fn is_like(&self, pod: &Pod) -> bool {
        self.role == *role_of(pod) && self.is_head == pod.is_head
    }
}
