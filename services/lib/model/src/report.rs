//! What a node's CustomNodeResource adds to its [`Node`](crate::Node).

use std::sync::Arc;

use crate::{Name, Resources, Taint};

/// A node's report.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The node's name.
    pub node: Name,
    /// Further resources. Where the Node lists one too, the Node wins.
    pub allocatable: Resources,
    /// All else.
    pub details: Arc<Details>,
}

/// What a report says beyond its resources.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Details {
    /// Named facts. A name may be repeated.
    pub properties: Vec<Property>,
    /// Taints, each with the QoS level of the pods that it is for.
    pub taints: Vec<(Name, Taint)>,
    /// The kubelet's policy, such as `SingleNUMANodePodLevel`. Empty if it has none, or that is not known.
    pub topology_policy: Name,
    /// Whether the kubelet gives pods CPUs of their own, if that is known.
    pub pins_cpus: Option<bool>,
    /// Whether it keeps their memory in their zones, if that is known.
    pub pins_memory: Option<bool>,
    /// The NUMA zones, by id.
    pub zones: Vec<Zone>,
}

/// A named fact about a node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Property {
    /// Its name.
    pub name: Name,
    /// Its value, if that is a list of texts.
    pub values: Vec<Name>,
    /// Its value, if that is a quantity. It is kept as text because it may be negative.
    pub quantity: Option<Name>,
}

/// A NUMA zone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Zone {
    /// The kernel's id.
    pub id: u32,
    /// Its socket, if it has one.
    pub socket: Option<u32>,
    /// What it has. A resource that is not listed has its allocatable.
    pub capacity: Resources,
    /// What it offers.
    pub allocatable: Resources,
    /// What each `NAMESPACE/NAME/UID` has to itself there. An empty name stands for pods that are not named.
    pub allocations: Vec<(Name, Resources)>,
}
