//! What a node's CustomNodeResource adds to its [`Node`](crate::Node).

use std::sync::Arc;

use crate::{Name, Resources, Taint};

/// What a node's reporter has published in its CustomNodeResource.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The node's name.
    pub node: Name,
    /// Further resources. Where the Node lists one too, the Node wins.
    pub allocatable: Resources,
    /// Everything else in the report.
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
    /// Whether the kubelet keeps pods' memory in their zones, if that is known.
    pub pins_memory: Option<bool>,
    /// The NUMA zones, by id.
    pub zones: Vec<Zone>,
}

/// A named fact about a node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Property {
    /// The property's name.
    pub name: Name,
    /// The value, if it is a list of strings.
    pub values: Vec<Name>,
    /// The value, if it is a quantity. It is kept as text because it may be negative.
    pub quantity: Option<Name>,
}

/// A NUMA zone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Zone {
    /// The kernel's id.
    pub id: u32,
    /// The zone's socket, if it has one.
    pub socket: Option<u32>,
    /// The zone's capacity. For a resource that is not listed, the capacity is the allocatable.
    pub capacity: Resources,
    /// The zone's allocatable.
    pub allocatable: Resources,
    /// What each `NAMESPACE/NAME/UID` has been allocated in the zone. An empty name stands for pods that are not named.
    pub allocations: Vec<(Name, Resources)>,
}
