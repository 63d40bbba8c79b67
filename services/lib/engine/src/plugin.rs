//! What a unit plugin is.

use std::sync::Arc;

use ullage_model::{Cluster, Name, NodeId, Unit};

/// A set of nodes within which a unit is tried whole.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Domain {
    /// For people, such as `rack=r7`. Empty for the whole cluster.
    pub name: Name,
    /// The nodes, ascending and without repeats. `None` is every node, at no cost.
    pub nodes: Option<Arc<[NodeId]>>,
}

impl Domain {
    /// Whether the node is in this domain.
    pub fn contains(&self, id: NodeId) -> bool {
        self.nodes.as_ref().is_none_or(|nodes| nodes.binary_search(&id).is_ok())
    }

    /// The part of this domain that is also among `nodes`, which must be ascending.
    pub fn narrowed_to(&self, nodes: &Arc<[NodeId]>) -> Self {
        let nodes = match self.nodes {
            None => nodes.clone(),
            Some(_) => nodes.iter().copied().filter(|&id| self.contains(id)).collect(),
        };
        Self { name: self.name.clone(), nodes: Some(nodes) }
    }
}

/// Why a plugin can offer a unit no nodes, for people.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The cluster lacks suitable nodes. More might help.
    NoFit(String),
    /// The unit cannot be placed as it is.
    Refused(String),
}

/// Steers where units go. Every plugin locates, in order, and then every plugin groups.
///
/// A plugin that does not apply to a unit hands back what it was given, as the default methods do.
pub trait UnitPlugin: Send {
    /// Narrows the nodes that the unit may use.
    fn locate(&mut self, _unit: &Unit, _cluster: &Cluster, located: Domain) -> Result<Domain, Refusal> {
        Ok(located)
    }

    /// Splits a domain into domains, in the order to try them.
    fn group(&mut self, _unit: &Unit, _cluster: &Cluster, domain: Domain) -> Result<Vec<Domain>, Refusal> {
        Ok(vec![domain])
    }
}
