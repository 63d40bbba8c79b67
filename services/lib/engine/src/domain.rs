//! Sets of nodes within which a unit is tried.

use std::{collections::BTreeSet, sync::Arc};

use ullage_model::{Cluster, Name, Node, NodeId, derived_labels::tier_of_key};

/// What the name of a domain that is a HyperNode starts with.
const HYPER_NODE: &str = "HyperNode ";

/// A set of nodes within which a whole unit is tried.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Domain {
    /// The name that users see, such as `rack=r7`. Empty for the whole cluster.
    pub name: Name,
    /// The nodes, ascending and without repeats. `None` is every node, at no cost.
    pub nodes: Option<Arc<[NodeId]>>,
    /// The subdomains: if not empty, the nodes again in parts. Each part is filled before the next is used.
    pub circles: Vec<Arc<[NodeId]>>,
    /// The unit would take at least this share of what is free here. Above 1, the domain is tried only to say
    /// why the unit waits, or to reserve resources.
    pub load: f64,
}

impl Domain {
    /// The parts of the domain, in the order to fill them. Empty if it has none.
    pub fn subdomains(&self) -> &[Arc<[NodeId]>] {
        &self.circles
    }

    /// Whether the node is in this domain.
    pub fn contains(&self, id: NodeId) -> bool {
        self.nodes.as_ref().is_none_or(|nodes| nodes.binary_search(&id).is_ok())
    }

    /// The part of this domain that is also among `nodes`, which must be ascending.
    pub fn narrowed_to(&self, nodes: &Arc<[NodeId]>) -> Self {
        let subdomains = self.subdomains().iter().map(|subdomain| common(subdomain, nodes));
        Self {
            name: self.name.clone(),
            nodes: Some(self.nodes.as_ref().map_or_else(|| nodes.clone(), |own| common(own, nodes))),
            circles: subdomains.filter(|subdomain| !subdomain.is_empty()).collect(),
            load: self.load,
        }
    }

    /// The part of this domain whose nodes `keep` accepts.
    pub fn filtered(&self, cluster: &Cluster, keep: impl Fn(&Node) -> bool) -> Self {
        let kept =
            self.ids(cluster).iter().copied().filter(|&id| cluster.node(id).is_some_and(&keep)).collect();
        self.narrowed_to(&kept)
    }

    /// The name of a part of this domain.
    pub(crate) fn name_of_part(&self, part: &Name) -> Name {
        name_within(&self.name, part)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.nodes.as_ref().is_some_and(|nodes| nodes.is_empty())
    }

    pub(crate) fn node_count(&self, cluster: &Cluster) -> usize {
        self.nodes.as_ref().map_or(cluster.node_count(), |nodes| nodes.len())
    }

    pub(crate) fn ids(&self, cluster: &Cluster) -> Arc<[NodeId]> {
        self.nodes.clone().unwrap_or_else(|| cluster.nodes().map(|(id, _)| id).collect())
    }

    pub(crate) fn ids_by_name(&self, cluster: &Cluster) -> Vec<NodeId> {
        let mut ids = self.ids(cluster).to_vec();
        ids.sort_by_key(|&id| cluster.node(id).map(|node| &node.name));
        ids
    }
}

/// The name of the nodes that have `value` for the topology `key`.
pub(crate) fn name_of(key: &str, value: &str) -> String {
    if tier_of_key(key).is_some() { format!("{HYPER_NODE}{value}") } else { format!("{key}={value}") }
}

/// The name of a `part` of the domain `whole`. A HyperNode's name is unique, so it needs none of those above it.
pub(crate) fn name_within(whole: &str, part: &str) -> Name {
    let is_implied = |name: &str| name.starts_with(HYPER_NODE) && part.contains(HYPER_NODE);
    let names = whole.split(',').filter(|name| !is_implied(name)).chain([part]);
    Vec::from_iter(names.filter(|name| !name.is_empty())).join(",").into()
}

/// What two ascending lists share.
pub(crate) fn common(a: &[NodeId], b: &[NodeId]) -> Arc<[NodeId]> {
    let (shorter, longer) = if a.len() <= b.len() { (a, b) } else { (b, a) };
    shorter.iter().copied().filter(|id| longer.binary_search(id).is_ok()).collect()
}

/// The nodes with these names, ascending.
pub(crate) fn named<'a>(names: impl Iterator<Item = &'a Name>, cluster: &Cluster) -> Vec<NodeId> {
    let ids = names.filter_map(|name| cluster.id(name)).filter(|&id| cluster.node(id).is_some());
    BTreeSet::from_iter(ids).into_iter().collect()
}
