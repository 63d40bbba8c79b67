//! What the handlers of watch events tell the leader.

use ullage_model::Name;

use crate::{key::UnitKey, lost_member::LostMember, writes::PodRef};

/// A change to the objects that bears on some units. Changes to capacity are
/// [cluster events](crate::cluster_state::events) instead.
pub(crate) enum UnitChange {
    Pod {
        uid: Name,
        state: PodState,
        /// The unit that the pod has left, and the one that it is in. They may be the same.
        units: [Option<UnitKey>; 2],
    },
    /// The change follows the pod's own update.
    Bound(ObservedBind),
    /// The change comes before the pod's own update.
    MemberLost(UnitKey, Box<LostMember>),
    ForeignBind(ForeignBind),
    /// A ResourceQuota of this namespace has changed.
    ResourceQuota(Name),
    /// A PodGroup, a PriorityClass or something else that these units depend on has changed.
    Units(Vec<UnitKey>),
    /// There is a new tree of queues, on which every unit may depend.
    Queues,
    /// A claim, a volume or a StorageClass has changed. The units are those whose pending pods use it.
    Volumes(Vec<UnitKey>),
    /// The same for a ResourceClaim.
    Claim(Vec<UnitKey>),
    /// Claims have come to hold more of a device than there is.
    Overallocation,
}

/// What the watch has just shown of a pod.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PodState {
    Pending,
    Bound,
    /// The pod's kubelet has just rejected it, before it ever ran.
    Rejected,
    /// The pod is deleted, or can never be bound.
    Gone,
}

/// Another scheduler has bound a pod to a node on which something is reserved.
pub(crate) struct ForeignBind {
    pub(crate) node: Name,
    pub(crate) scheduler: Name,
    pub(crate) priority: i32,
}

/// A pod that was pending, and that a cache has bound.
pub(crate) struct ObservedBind {
    pub(crate) pod: PodRef,
    pub(crate) node: Name,
    /// The term in which the bind was sent.
    pub(crate) term: u64,
    /// The pod was assumed on that node.
    pub(crate) was_assumed: bool,
    /// The keys of the pod's ResourceClaims.
    pub(crate) claims: Vec<Name>,
}
