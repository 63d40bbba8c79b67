//! A pod's rules about other pods: inter-pod affinity, topology spread and host ports.

use crate::{LabelSelector, Name};

/// Selects pods by their labels and their namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodSelector {
    /// `None` matches no pod.
    pub labels: Option<LabelSelector>,
    /// The pod must be in one of these, or in one that `namespace_selector` matches.
    pub namespaces: Vec<Name>,
    /// `None` matches no namespace.
    pub namespace_selector: Option<LabelSelector>,
}

/// A term of inter-pod affinity.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodTerm {
    /// The other pods.
    pub pods: PodSelector,
    /// Pods are together if their nodes have the same value for this label.
    pub topology_key: Name,
    /// Whether the term is required or preferred. See [`kind`](Self::kind).
    pub bond: AffinityKind,
}

/// What a [`PodTerm`] asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AffinityKind {
    /// Required affinity.
    Together,
    /// Required anti-affinity.
    Apart,
    /// Preferred affinity with this weight, or preferred anti-affinity if the weight is negative.
    Preferred(i32),
}

/// A topology spread constraint.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spread {
    /// The pods that are counted.
    pub pods: PodSelector,
    /// The node label whose values are the domains.
    pub topology_key: Name,
    /// How many more pods a domain may have than the domain with the fewest.
    pub max_skew: u32,
    /// With fewer domains than this, the minimum counts as zero.
    pub min_domains: u32,
    /// `DoNotSchedule`, and not `ScheduleAnyway`.
    pub is_required: bool,
    /// `nodeAffinityPolicy: Honor`: nodes that fail the pod's selector or affinity are left out.
    pub honours_affinity: bool,
    /// `nodeTaintsPolicy: Honor`: nodes with taints that the pod does not tolerate are left out.
    pub honours_taints: bool,
}

/// A port on the node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    /// The address. Empty means every address.
    pub ip: Name,
    /// `TCP`, `UDP` or `SCTP`.
    pub protocol: Name,
    /// The port number.
    pub port: u32,
}

impl PodTerm {
    /// Whether the term is required or preferred, and whether it is affinity or anti-affinity.
    pub fn kind(&self) -> AffinityKind {
        self.bond
    }

    /// Whether this is a required term of `podAffinity`.
    pub fn is_required_affinity(&self) -> bool {
        self.bond == AffinityKind::Together
    }

    /// Whether this is a required term of `podAntiAffinity`.
    pub fn is_required_anti_affinity(&self) -> bool {
        self.bond == AffinityKind::Apart
    }

    /// Whether the term is required, as affinity or as anti-affinity.
    pub fn is_required(&self) -> bool {
        !matches!(self.bond, AffinityKind::Preferred(_))
    }
}
