//! The API writes that the state asks for, and their results.
//!
//! The state and the [writers](crate::api) share only these types.

use std::{fmt, sync::Arc};

use serde_json::Value;
use ullage_k8s::{
    Condition, Pod, PodId,
    devices::ResourceClaim,
    group::{PodGroup, Progress},
    queue::QueueObject,
    storage::Claim,
};
use ullage_mesh::Span;
use ullage_model::{Name, Resources, Zones, devices::AllocatedClaim};

use crate::key::{CommitId, GroupKey, UnitKey};

/// One request to the API server, or a few that belong together.
#[derive(Debug)]
pub(crate) enum Write {
    Bind(Bind),
    Volume(Box<VolumeWrite>),
    Claim(Box<ClaimWrite>),
    Eviction(EvictionRequest),
    Condition(ConditionWrite),
    ScheduledEvent { pod: PodRef, node: Name },
    Group(Box<GroupWrite>),
    Queue(Box<QueueWrite>),
    Usage(UsageRequest),
}

/// What came of a [`Write`].
#[derive(Debug)]
pub(crate) enum WriteResult {
    /// The API server has accepted or denied the bind, or the pod can no longer be bound.
    Bind {
        uid: Name,
        /// The pod's commit has other pods too.
        has_siblings: bool,
        /// The API server's message, if it denied the bind.
        denial: Option<String>,
    },
    /// A bind's outcome is still unknown after several attempts, and it is being retried.
    BindStalled {
        uid: Name,
        error: String,
    },
    /// A write of a pre-bind step failed. The watch shows those that succeed.
    PreBindFailed {
        unit: UnitKey,
        commit: CommitId,
        error: String,
    },
    Claim(ClaimResult),
    Eviction {
        attempt: AttemptId,
        outcome: EvictionOutcome,
    },
    Condition {
        write: ConditionWrite,
        outcome: PatchOutcome,
    },
    ScheduledEvent,
    Group {
        key: GroupKey,
        /// The resource version of the object that was to be patched.
        version: Name,
        /// `None` if only events were written.
        status: Option<PatchOutcome>,
    },
    /// As for a group.
    Queue {
        uid: Name,
        version: Name,
        status: Option<PatchOutcome>,
    },
    Usage(UsageResult),
}

/// Names a pod to the API server.
#[derive(Clone, Debug)]
pub(crate) struct PodRef {
    pub(crate) namespace: Name,
    pub(crate) name: Name,
    pub(crate) uid: Name,
}

impl PodRef {
    pub(crate) fn id(&self) -> PodId<'_> {
        PodId { namespace: &self.namespace, name: &self.name, uid: &self.uid }
    }
}

impl From<&Pod> for PodRef {
    fn from(pod: &Pod) -> Self {
        Self { namespace: pod.namespace.clone(), name: pod.name.clone(), uid: pod.uid.clone() }
    }
}

impl fmt::Display for PodRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// Creates a pod's Binding.
#[derive(Debug)]
pub(crate) struct Bind {
    pub(crate) pod: PodRef,
    pub(crate) node: Name,
    pub(crate) commit: CommitId,
    /// The UID of the next pod in the commit, if there is another.
    pub(crate) next: Option<Name>,
    /// The minimum that the pod's gang has reached.
    pub(crate) minimum: Option<u32>,
    /// The key of the queue that the pod is charged to.
    pub(crate) queue: Option<Name>,
    pub(crate) zones: Zones,
    /// The key of the starving unit whose reservation the pod is let into.
    pub(crate) backfilled_for: Option<Name>,
    /// What the Node must list before its kubelet will admit the pod.
    pub(crate) unlisted: Option<Resources>,
    pub(crate) commit_span: Span,
}

impl Bind {
    pub(crate) fn result(self, denial: Option<String>) -> WriteResult {
        WriteResult::Bind { uid: self.pod.uid, has_siblings: self.next.is_some(), denial }
    }
}

/// Binds a PersistentVolumeClaim to a volume, or selects the node for which one is to be provisioned.
#[derive(Debug)]
pub(crate) struct VolumeWrite {
    pub(crate) unit: UnitKey,
    pub(crate) commit: CommitId,
    pub(crate) claim: Claim,
    /// The name and resource version of the volume. Without one, a volume is to be provisioned for `node`.
    pub(crate) volume: Option<(Name, Name)>,
    pub(crate) node: Name,
}

/// Brings one ResourceClaim to a state, with as many requests as that takes.
#[derive(Debug)]
pub(crate) struct ClaimWrite {
    /// `NAMESPACE/NAME`.
    pub(crate) key: Name,
    /// The claim as the cache knows it.
    pub(crate) known: Option<ResourceClaim>,
    pub(crate) operation: Arc<ClaimOperation>,
}

/// What is done to a ResourceClaim. `decided` has the devices that the pods were placed with.
#[derive(Debug)]
pub(crate) enum ClaimOperation {
    /// Adds the pods to `reservedFor`. If the claim was not allocated, this has the `allocation` to write with them.
    Reserve { users: Vec<ClaimUser>, decided: AllocatedClaim, allocation: Option<Value> },
    /// Takes the pods out of `reservedFor`, and clears the allocation if that leaves no user.
    Release { users: Vec<ClaimUser> },
    /// Makes and allocates a claim for the pod's extended resources, and sets its `extendedResourceClaimStatus`.
    Create { user: ClaimUser, decided: AllocatedClaim, claim: Value, allocation: Value, pod_status: Value },
    /// Takes that back.
    Delete { user: ClaimUser },
}

/// A pod that a [`ClaimOperation`] is for.
#[derive(Clone, Debug)]
pub(crate) struct ClaimUser {
    pub(crate) pod: PodRef,
    pub(crate) unit: UnitKey,
    /// The commit that waits for the operation.
    pub(crate) commit: Option<CommitId>,
}

/// No request of the write can take effect any more.
#[derive(Debug)]
pub(crate) struct ClaimResult {
    pub(crate) key: Name,
    /// As the API server last showed it.
    pub(crate) claim: Option<Box<ResourceClaim>>,
    /// The text follows the claim's name.
    pub(crate) error: Option<String>,
}

impl ClaimOperation {
    pub(crate) fn users(&self) -> &[ClaimUser] {
        match self {
            Self::Reserve { users, .. } | Self::Release { users } => users,
            Self::Create { user, .. } | Self::Delete { user } => std::slice::from_ref(user),
        }
    }

    /// `None` for an operation that frees devices.
    pub(crate) fn decided(&self) -> Option<&AllocatedClaim> {
        match self {
            Self::Reserve { decided, .. } | Self::Create { decided, .. } => Some(decided),
            Self::Release { .. } | Self::Delete { .. } => None,
        }
    }
}

/// Identifies the requests that evict some pods for one purpose.
pub(crate) type AttemptId = u64;

/// One request on the way to evicting a pod.
#[derive(Debug)]
pub(crate) struct EvictionRequest {
    pub(crate) attempt: AttemptId,
    pub(crate) step: EvictionStep,
    /// The pod is deleted, and not evicted, because its disruption budget does not let it go.
    pub(crate) breaks_budget: bool,
    pub(crate) pod: PodRef,
    pub(crate) why: Condition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EvictionStep {
    /// Comes first, so that no pod is evicted for a preemption of which a part would be refused.
    DryRun,
    /// Sets `DisruptionTarget`. If this term ends half way through a gang, that tells the next leader that
    /// the gang is partially bound. A single pod gets the condition from the Eviction API.
    SetDisruptionTarget,
    Evict,
    /// Clears `DisruptionTarget`.
    ClearDisruptionTarget,
}

#[derive(Debug)]
pub(crate) enum EvictionOutcome {
    /// The request succeeded, or the pod is gone.
    Done,
    /// With the API server's message.
    Refused(String),
    Unanswered,
}

/// Sets a pod's `PodScheduled` condition to false, with its `nominatedNodeName` and a FailedScheduling event.
#[derive(Clone, Debug)]
pub(crate) struct ConditionWrite {
    pub(crate) pod: PodRef,
    pub(crate) resource_version: Name,
    pub(crate) condition: Condition,
    pub(crate) nominated: Option<Name>,
    /// The condition is not false yet, so its `lastTransitionTime` is set too.
    pub(crate) is_first: bool,
}

/// What came of patching an object's status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PatchOutcome {
    Written,
    /// The object has changed since it was read, or is gone.
    Outdated,
    /// Retrying would not help this object, and says nothing about others.
    Denied,
    Failed,
}

/// Patches a PodGroup's status, and records events on it.
#[derive(Debug)]
pub(crate) struct GroupWrite {
    pub(crate) key: GroupKey,
    pub(crate) group: Arc<PodGroup>,
    /// `None` if the stored status is right.
    pub(crate) progress: Option<Progress>,
    pub(crate) events: Vec<(EventType, Condition)>,
}

/// Patches a queue's status, and records warnings on it.
#[derive(Debug)]
pub(crate) struct QueueWrite {
    pub(crate) queue: Arc<QueueObject>,
    /// `None` if the stored status is right, or is not ours to write.
    pub(crate) patch: Option<Value>,
    pub(crate) warnings: Vec<Condition>,
}

/// A request about the ConfigMap that has the queues' usage history.
#[derive(Debug)]
pub(crate) enum UsageRequest {
    Read,
    /// Replaces the ConfigMap that has this resource version, or with none creates it.
    Save {
        text: String,
        version: Option<Name>,
    },
    /// Records an event on it, and has no result.
    Warn {
        uid: Name,
        message: String,
    },
}

#[derive(Debug)]
pub(crate) enum UsageResult {
    Absent,
    Found {
        uid: Name,
        version: Name,
        text: String,
    },
    /// With the new resource version.
    Saved(Name),
    /// The ConfigMap has been created, changed or deleted since it was read.
    Outdated,
    Failed,
}

/// The `type` of a Kubernetes event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
pub(crate) enum EventType {
    Normal,
    Warning,
}
