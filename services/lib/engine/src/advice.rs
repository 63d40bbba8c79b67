//! What a plugin outside the engine says about one unit.
//!
//! Such a plugin is asked before the unit is placed, and does not see other plugins' results. Its sets of nodes are
//! intersected with theirs, which has the same effect and keeps I/O out of the engine.

use std::sync::Arc;

use ullage_model::{Cluster, Name, NodeId, NodeSelector, Unit};

use crate::{Domain, Refusal, UnitPlugin, domain::named};

/// A plugin's two steps for one unit. The default changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Advice {
    /// Why the unit is not to be placed.
    pub refusal: Option<Refusal>,
    /// The only nodes that the unit may use.
    pub located: Option<NodeSet>,
    /// Named domains, in the order to try them. A domain without a set is every node.
    pub domains: Vec<(Name, Option<NodeSet>)>,
}

/// The nodes that are named or match the selector.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeSet {
    /// Node names. Unknown ones are skipped.
    pub names: Vec<Name>,
    /// `None` matches no node.
    pub selector: Option<NodeSelector>,
}

impl NodeSet {
    fn ids(&self, cluster: &Cluster) -> Arc<[NodeId]> {
        let named = named(self.names.iter(), cluster);
        let Some(selector) = &self.selector else { return named.into() };
        let nodes =
            cluster.nodes().filter(|(id, node)| selector.matches(node) || named.binary_search(id).is_ok());
        nodes.map(|(id, _)| id).collect()
    }
}

/// Advice with its domains looked up, once, since they may be applied to many domains.
pub(crate) struct Advised {
    advice: Advice,
    parts: Vec<Domain>,
}

impl Advised {
    pub(crate) fn new(advice: Advice, cluster: &Cluster) -> Self {
        let part = |(name, set): &(Name, Option<NodeSet>)| Domain {
            name: name.clone(),
            nodes: set.as_ref().map(|set| set.ids(cluster)),
            ..Domain::default()
        };
        Self { parts: advice.domains.iter().map(part).collect(), advice }
    }
}

impl UnitPlugin for Advised {
    fn locate(&mut self, _: &Unit, cluster: &Cluster, located: Domain) -> Result<Domain, Refusal> {
        match (&self.advice.refusal, &self.advice.located) {
            (Some(refusal), _) => Err(refusal.clone()),
            (None, Some(set)) => Ok(located.narrowed_to(&set.ids(cluster))),
            (None, None) => Ok(located),
        }
    }

    fn group(&mut self, _: &Unit, _: &Cluster, within: Domain) -> Result<Vec<Domain>, Refusal> {
        if self.parts.is_empty() {
            return Ok(vec![within]);
        }
        let part = |part: &Domain| {
            let narrowed =
                part.nodes.as_ref().map_or_else(|| within.clone(), |nodes| within.narrowed_to(nodes));
            Domain { name: within.name_of_part(&part.name), ..narrowed }
        };
        Ok(self.parts.iter().map(part).collect())
    }
}
