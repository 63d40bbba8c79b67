//! What other pods, and preemption, need to know about a pod on a node.

use std::sync::Arc;

use crate::{Alignment, HostPort, Labels, Name, PodTerm, shared::pooled};

/// A bound, assumed or nominated pod, as other pods' constraints and preemption see it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodInfo {
    /// `metadata.namespace`.
    pub namespace: Name,
    /// `metadata.name`.
    pub name: Name,
    /// `metadata.labels`.
    pub labels: Arc<Labels>,
    /// `spec.priority`.
    pub priority: i32,
    /// When the pod was created, in Unix seconds. For a bound pod in a queue, when it was bound.
    pub created: i64,
    /// The pod is terminating. See [`is_terminating`](Self::is_terminating).
    pub is_leaving: bool,
    /// The unit key of the pod's gang. Empty if it has none.
    pub gang: Name,
    /// The pod's role in its gang.
    pub role: Name,
    /// The pod is a driver or a head, without which the rest of its job is of no use.
    pub is_head: bool,
    /// The pod is only expected on the node, once its victims have gone. So it counts for anti-affinity, but satisfies
    /// no affinity.
    pub is_nominated: bool,
    /// The pod's host ports, affinity terms and NUMA alignment.
    pub presence: Arc<PodConstraints>,
}

impl PodInfo {
    /// Whether the pod is being deleted, or is about to be evicted.
    pub fn is_terminating(&self) -> bool {
        self.is_leaving
    }

    /// The pod's host ports.
    pub fn host_ports(&self) -> &[HostPort] {
        &self.presence.ports
    }

    /// The pod's inter-pod affinity and anti-affinity terms.
    pub fn affinity_terms(&self) -> &[PodTerm] {
        &self.presence.terms
    }

    /// What the pod needs of NUMA zones, if it could need anything.
    pub fn numa_alignment(&self) -> Option<&Alignment> {
        self.presence.alignment.as_ref()
    }
}

/// The part of a scheduling spec that still matters once the pod is placed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodConstraints {
    /// The pod's host ports.
    pub ports: Vec<HostPort>,
    /// The pod's inter-pod affinity and anti-affinity.
    pub terms: Vec<PodTerm>,
    /// What the pod needs of NUMA zones, if it could need anything.
    pub alignment: Option<Alignment>,
}

pooled!(PodConstraints);
