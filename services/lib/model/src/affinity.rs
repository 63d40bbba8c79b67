//! Where a gang may go as a whole, and where it would rather go.

use crate::{Name, NodeSelector};

/// A gang's constraints on its nodes together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Affinity {
    /// Label keys. Every node used must have all of them, with the same values.
    pub required_topology: Vec<Name>,
    /// Label keys, coarse first. The gang should share the values of as many as it can.
    pub preferred_topology: Vec<Name>,
    /// Every node used must match it.
    pub node_selector: Option<NodeSelector>,
    /// The order in which to try sibling domains. The first rule that tells two apart decides.
    pub sort_rules: Vec<SortRule>,
}

impl Affinity {
    /// Adds keys from a further source. Every required key holds, and the first source of preferred ones wins.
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

    /// Whether it has any topology key.
    pub fn has_topology(&self) -> bool {
        !self.required_topology.is_empty() || !self.preferred_topology.is_empty()
    }
}

/// Orders domains by a sum over their nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SortRule {
    /// What is summed.
    pub resource: SortResource,
    /// Which amount of it.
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
    /// What it offers.
    Capacity,
    /// What is free of that.
    Available,
}
