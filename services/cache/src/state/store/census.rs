//! How far a gang has got.
//!
//! Its quorum counts the members that have room or have succeeded. So a restarted job is a gang again, and the
//! retry of one failed member is not left waiting for siblings that are done.

use ullage_k8s::{Phase, Pod, group::PodGroup};
use ullage_model::{Cluster, Name, Quorum};

use super::{LATE_BIND, PART_BOUND, PREEMPTED, PodStore};

/// A unit's pods that are not leaving, in order of name.
#[derive(Default)]
pub(in crate::state) struct UnitPods<'a> {
    pub(in crate::state) quorum: Quorum,
    /// The PodGroup that they name, if it exists.
    pub(in crate::state) group: Option<&'a PodGroup>,
    /// They have a node and have not finished.
    pub(in crate::state) bound: Vec<&'a Pod>,
    pub(in crate::state) held: Vec<&'a Pod>,
    pub(in crate::state) waiting: Vec<&'a Pod>,
    pub(in crate::state) succeeded: Vec<&'a Pod>,
    pub(in crate::state) failed: Vec<&'a Pod>,
    pub(in crate::state) gated: usize,
}

pub(in crate::state) fn role_of(pod: &Pod) -> &Name {
    static NONE: Name = Name::new_static("");
    pod.gang_terms.as_ref().map_or(&NONE, |terms| &terms.role)
}

impl<'a> UnitPods<'a> {
    /// Those that have room.
    pub(in crate::state) fn live(&self) -> impl Iterator<Item = &'a Pod> {
        self.bound.iter().chain(&self.held).copied()
    }

    /// What the quorum lacks beside `members` and those that have succeeded.
    pub(in crate::state) fn missing_beside(&self, members: impl Iterator<Item = &'a Pod>) -> Quorum {
        self.quorum.less(members.chain(self.succeeded.iter().copied()).map(role_of))
    }

    /// Which further members need room.
    pub(in crate::state) fn shortfall(&self) -> Quorum {
        self.missing_beside(self.live())
    }

    /// The binds that the API server has confirmed are enough.
    pub(in crate::state) fn is_confirmed(&self) -> bool {
        self.missing_beside(self.bound.iter().copied()).is_met()
    }

    /// Some of the gang is bound, and too little of it has room.
    pub(in crate::state) fn is_short(&self) -> bool {
        !self.bound.is_empty() && !self.shortfall().is_met()
    }
}

impl PodStore {
    /// `cluster` says which of the pods have room.
    pub(in crate::state) fn census(&self, key: &Name, cluster: &Cluster) -> UnitPods<'_> {
        let mut census = UnitPods::default();
        for pod in self.members(key).filter(|pod| !pod.terminating) {
            match (cluster.occupant(&pod.uid), pod.phase) {
                (Some(occupant), _) if occupant.held => census.held.push(pod),
                (Some(_), _) => census.bound.push(pod),
                (None, Phase::Succeeded) => census.succeeded.push(pod),
                (None, Phase::Failed) => census.failed.push(pod),
                (None, _) if pod.gated => census.gated += 1,
                (None, _) => census.waiting.push(pod),
            }
        }
        // Groups of two kinds may have one name, and the members of one make up no quorum for the other.
        let kind = |pod: &Pod| pod.gang_terms.as_ref().map(|terms| terms.dialect);
        if let Some(own) = census.waiting.iter().chain(&census.held).find_map(|pod| kind(pod)) {
            for pods in [&mut census.bound, &mut census.succeeded, &mut census.failed] {
                pods.retain(|pod| kind(pod).is_none_or(|theirs| theirs == own));
            }
        }
        (census.group, census.quorum) = self.group_and_quorum(key, &census);
        census
    }

    /// The gang is short because a pod that was placed with its bound members never got its bind, or because
    /// its eviction was left half done. One that lost a member later, or is finishing, is not.
    pub(in crate::state) fn is_part_bound(&self, census: &UnitPods, cluster: &Cluster) -> bool {
        let is_marked = |pod: &Pod| {
            pod.disruption
                .as_ref()
                .is_some_and(|mark| [PART_BOUND, LATE_BIND, PREEMPTED].contains(&&*mark.reason))
        };
        let mut placed = census.bound.iter().chain(&census.succeeded).chain(&census.failed);
        census.is_short() && placed.any(|pod| is_marked(pod) || self.next_waits(pod, cluster))
    }

    fn next_waits(&self, pod: &Pod, cluster: &Cluster) -> bool {
        let next = pod.next_in_commit.as_ref().and_then(|uid| self.pod(uid));
        next.is_some_and(|next| {
            next.node.is_none() && !next.terminating && cluster.occupant(&next.uid).is_none()
        })
    }
}
