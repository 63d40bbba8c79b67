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
    /// What it offers.
    pub allocatable: Resources,
    /// What each `NAMESPACE/NAME/UID` has to itself there.
    pub allocations: Vec<(Name, Resources)>,
}
