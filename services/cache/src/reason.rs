//! The reasons that the cache writes in conditions and events.

use strum::{EnumString, IntoStaticStr};
use ullage_k8s::{Condition, SpecError};
use ullage_model::{Name, WaitReason};

/// In the message of a unit that pods are being moved for. A new leader finds those units by it.
pub(crate) const HAS_MOVES: &str = "moved pod(s) to terminate";

/// Why a pod waits or was evicted, or what an event is about. A variant's name is the text that users see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[cfg_attr(test, derive(strum::EnumIter))]
pub(crate) enum Reason {
    /// Autoscalers add nodes for this reason, so it is used only when nodes would help.
    Unschedulable,
    InsufficientReclaimed,
    Refused,
    InvalidGroup,
    Unsupported,
    MissingGroup,
    MissingMembers,
    EarlierRun,
    /// More nodes would not help, so autoscalers must not act on this.
    QueueLimit,
    InvalidQueue,
    QueueClosed,
    RejectedByKubelets,
    KindUnavailable,
    HyperNodesNotReady,
    VolumeNotReady,
    BindingVolumes,
    VolumeBindingFailed,
    ResourceClaimNotReady,
    BindingDevices,
    DeviceBindingFailed,
    BindStalled,
    BindDenied,
    PartBound,
    BrokenGang,
    LateBind,
    Preempted,
    Moved,
    OutlivedEstimate,
    Reserved,
    QueueNotEnforced,
    MissingPriorityClass,
}

/// What a reason says about the pod that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PodStage {
    /// The pod has no node.
    Pending,
    /// The pod was given a node, and its bind has not succeeded.
    Binding,
    /// The cache evicts the pod. The reason is in its event, and for a gang's member in its `DisruptionTarget` too.
    Evicting,
    /// Nothing: the reason is only for events on a PodGroup.
    GroupEvent,
}

impl Reason {
    /// `None` if another component wrote the condition.
    pub(crate) fn of(condition: &Condition) -> Option<Self> {
        condition.reason.parse().ok()
    }

    /// A condition with this reason. The message is cut and escaped, so it may include outside text.
    pub(crate) fn with(self, message: impl AsRef<str>) -> Condition {
        Condition {
            reason: Name::new_static(self.into()),
            message: ullage_mesh::clip(message.as_ref()).into(),
        }
    }

    pub(crate) fn pod_stage(self) -> PodStage {
        match self {
            Self::Unschedulable
            | Self::InsufficientReclaimed
            | Self::Refused
            | Self::InvalidGroup
            | Self::Unsupported
            | Self::MissingGroup
            | Self::MissingMembers
            | Self::EarlierRun
            | Self::QueueLimit
            | Self::InvalidQueue
            | Self::QueueClosed
            | Self::RejectedByKubelets
            | Self::KindUnavailable
            | Self::HyperNodesNotReady
            | Self::VolumeNotReady
            | Self::VolumeBindingFailed
            | Self::ResourceClaimNotReady
            | Self::DeviceBindingFailed => PodStage::Pending,
            Self::BindingVolumes | Self::BindingDevices | Self::BindStalled | Self::BindDenied => {
                PodStage::Binding
            }
            Self::PartBound
            | Self::BrokenGang
            | Self::LateBind
            | Self::Preempted
            | Self::Moved
            | Self::OutlivedEstimate => PodStage::Evicting,
            Self::Reserved | Self::QueueNotEnforced | Self::MissingPriorityClass => PodStage::GroupEvent,
        }
    }
}

impl From<WaitReason> for Reason {
    fn from(reason: WaitReason) -> Self {
        match reason {
            WaitReason::NoFit => Self::Unschedulable,
            WaitReason::ReclaimedShortage => Self::InsufficientReclaimed,
            WaitReason::Refused => Self::Refused,
        }
    }
}

/// The condition for an object whose spec Ullage cannot honour. `object` names a pod or a PodGroup.
pub(crate) fn invalid_spec(object: &str, error: &SpecError) -> Condition {
    match error {
        SpecError::InvalidGroup(why) => Reason::InvalidGroup.with(format!("{object}: {why}")),
        SpecError::Unsupported(field) => Reason::Unsupported.with(format!(
            "{object} uses {field}, which Ullage does not implement; use another scheduler for it"
        )),
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn the_manual_explains_every_reason() {
        let manual = include_str!("../../../docs/using/troubleshooting.md");
        let missing = Vec::from_iter(Reason::iter().filter(|it| !manual.contains(&format!("`{it:?}`"))));
        assert_eq!(missing, []);
    }
}
