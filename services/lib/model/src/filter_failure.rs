//! Why a node cannot take a pod, and what could change that.

mod shortfall;

pub(crate) use self::shortfall::{Cause, Shortfall};
use crate::Name;

/// Why a node cannot take a pod.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum FilterFailure {
    /// There is no such Node.
    #[error("no such node")]
    Absent,
    /// The node is cordoned.
    #[error("cordoned")]
    Cordoned,
    /// The node has a taint that the pod does not tolerate.
    #[error("untolerated taint")]
    Tainted,
    /// The node fails the pod's node selector or affinity.
    #[error("node selector or affinity not matched")]
    NotSelected,
    /// The node's kubelet has rejected a pod recently.
    #[error("backed off after its kubelet rejected a pod")]
    BackedOff,
    /// The node has too little of this resource free, or lacks what this text says.
    #[error("insufficient {0}")]
    Insufficient(Name),
    /// The node fails one of the scheduler's filters on reported properties.
    #[error("ruled out by a property filter")]
    Property,
    /// A pod on the node uses one of the pod's host ports.
    #[error("host port in use")]
    PortTaken,
    /// The node fails the pod's required affinity to other pods.
    #[error("pod affinity not matched")]
    PodAffinity,
    /// The node fails the pod's required anti-affinity.
    #[error("pod anti-affinity not matched")]
    PodAntiAffinity,
    /// The node fails an existing pod's required anti-affinity.
    #[error("other pods' anti-affinity not matched")]
    Shunned,
    /// The node fails a `DoNotSchedule` topology spread constraint.
    #[error("topology spread not matched")]
    Skewed,
    /// One of the pod's volumes cannot be reached from the node.
    #[error("volume node affinity not matched")]
    VolumeElsewhere,
    /// One of the pod's unbound claims can get no volume on the node.
    #[error("no volume to bind or provision")]
    NoVolume,
    /// The node cannot attach that many volumes.
    #[error("volume attach limit reached")]
    AttachLimit,
    /// Another pod uses the pod's ReadWriteOncePod claim.
    #[error("ReadWriteOncePod claim in use")]
    ClaimInUse,
    /// The node's NUMA zones cannot hold the pod as the kubelet's policy, or the pod's own binding, demands.
    #[error("no NUMA zone fits")]
    Numa,
}

/// What has to happen for a [`FilterFailure`] to go away. Callers use the methods, so that variants can be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remedy {
    /// The Node, its report or its devices change.
    NodeChanges,
    /// A volume, its claim or a ResourceClaim changes.
    VolumeChanges,
    /// A volume is detached from the node, which follows some time after its last pod has left.
    VolumeDetaches,
    /// Pods leave that node.
    PodsLeaveNode,
    /// Pods leave, perhaps from other nodes.
    PodsLeave,
    /// Pods arrive, perhaps on other nodes.
    PodsArrive,
    /// Pods arrive or leave, perhaps on other nodes.
    PodsArriveOrLeave,
}

impl FilterFailure {
    /// What could cure this failure.
    pub fn remedy(&self) -> Remedy {
        match self {
            Self::Absent
            | Self::Cordoned
            | Self::Tainted
            | Self::NotSelected
            | Self::BackedOff
            | Self::Property => Remedy::NodeChanges,
            Self::VolumeElsewhere | Self::NoVolume => Remedy::VolumeChanges,
            Self::AttachLimit => Remedy::VolumeDetaches,
            Self::PortTaken | Self::Numa => Remedy::PodsLeaveNode,
            Self::Insufficient(lacking) => match Cause::of(lacking) {
                None | Some(Cause::InUse) => Remedy::PodsLeaveNode,
                Some(Cause::NoMatch) => Remedy::NodeChanges,
                Some(Cause::AllocatedElsewhere) => Remedy::VolumeChanges,
                Some(Cause::InUseAnywhere | Cause::OverLimit) => Remedy::PodsLeave,
            },
            Self::PodAntiAffinity | Self::Shunned | Self::ClaimInUse => Remedy::PodsLeave,
            Self::PodAffinity => Remedy::PodsArrive,
            Self::Skewed => Remedy::PodsArriveOrLeave,
        }
    }
}

impl Remedy {
    /// Whether evicting pods could help. If not, kube-scheduler would say `UnschedulableAndUnresolvable`.
    pub fn eviction_can_help(self) -> bool {
        match self {
            Self::VolumeDetaches | Self::PodsLeaveNode | Self::PodsLeave | Self::PodsArriveOrLeave => true,
            Self::NodeChanges | Self::VolumeChanges | Self::PodsArrive => false,
        }
    }

    /// Whether placing another pod, such as a member of the same gang, could help.
    pub fn arrival_can_help(self) -> bool {
        match self {
            Self::PodsArrive | Self::PodsArriveOrLeave => true,
            Self::NodeChanges
            | Self::VolumeChanges
            | Self::VolumeDetaches
            | Self::PodsLeaveNode
            | Self::PodsLeave => false,
        }
    }

    /// Whether the failure could pass as pods come and go.
    pub fn pod_turnover_can_help(self) -> bool {
        self.eviction_can_help() || self.arrival_can_help()
    }

    /// Whether a change to volumes or to pods on other nodes could help, so that a waiting unit needs
    /// [`wake_on_peers`](crate::Wait::wake_on_peers).
    pub fn needs_peer_events(self) -> bool {
        match self {
            Self::VolumeChanges
            | Self::VolumeDetaches
            | Self::PodsLeave
            | Self::PodsArrive
            | Self::PodsArriveOrLeave => true,
            Self::NodeChanges | Self::PodsLeaveNode => false,
        }
    }
}
