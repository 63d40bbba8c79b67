//! A gang's required and preferred topology, and its node selector.

use crate::{Name, NodeSelector};

/// A gang's constraints on its nodes together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Affinity {
    /// Label keys. Every node used must have all of them, with the same values.
    pub required_topology: Vec<Name>,
    /// Label keys, coarse first. The gang should share the values of as many as it can.
    pub preferred_topology: Vec<Name>,
    /// Every node used must match this selector.
    pub node_selector: Option<NodeSelector>,
    /// The order in which to try sibling domains. The first rule that tells two apart decides.
    pub sort_rules: Vec<SortRule>,
}

impl Affinity {
    /// Adds keys from a further source. Required keys add up, and the first source of preferred keys wins.
    pub fn add_topology(&mut self, required: &[Name], preferred: &[Name]) {
        for key in required {
            if !self.required_topology.contains(key) {
                self.required_topology.push(key.clone());
            }
        }
        if self.preferred_topology.is_empty() {
            self.preferred_topology = preferred.into();
        }
    }

    /// Whether the gang has any topology key.
    pub fn has_topology(&self) -> bool {
        !self.required_topology.is_empty() || !self.preferred_topology.is_empty()
    }
}

/// Orders domains by a sum over their nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SortRule {
    /// The resource that is summed.
    pub resource: SortResource,
    /// Which amount of the resource.
    pub dimension: Dimension,
    /// The largest sum comes first.
    pub descending: bool,
}

/// What domains can be sorted by. For a reclaimed gang, CPU and memory are the reclaimed ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum SortResource {
    Cpu,
    Memory,
    Gpu,
}

/// An amount of a resource on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dimension {
    /// The node's allocatable.
    Capacity,
    /// The node's free capacity.
    Available,
}
