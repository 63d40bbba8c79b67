//! What other pods, and preemption, need to know about a pod that has room.

use std::sync::Arc;

use crate::{Alignment, HostPort, Labels, Name, PodTerm};

/// A pod on a node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodInfo {
    /// Its namespace.
    pub namespace: Name,
    /// Its name.
    pub name: Name,
    /// Its labels.
    pub labels: Arc<Labels>,
    /// Its priority.
    pub priority: i32,
    /// When it was created, in Unix seconds.
    pub created: i64,
    /// It is being deleted.
    pub is_leaving: bool,
    /// The unit key of its gang. Empty if it has none.
    pub gang: Name,
    /// Its role there.
    pub role: Name,
    /// It is a driver or a head, without which the rest of its job is of no use.
    pub is_head: bool,
    /// It is only expected here, once its victims have gone. So it can rule others out, but never in.
    pub is_nominated: bool,
    /// What it takes beside room, and asks of its neighbours.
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

/// The part of a template that goes on mattering once the pod is placed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodConstraints {
    /// Its host ports.
    pub ports: Vec<HostPort>,
    /// Its inter-pod affinity and anti-affinity.
    pub terms: Vec<PodTerm>,
    /// What it needs of NUMA zones, if it could need anything.
    pub alignment: Option<Alignment>,
}
