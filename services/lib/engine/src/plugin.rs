//! What a unit plugin is.

use std::{collections::BTreeSet, sync::Arc};

use ullage_model::{Cluster, Name, Node, NodeId, Unit};

/// A set of nodes within which a unit is tried whole.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Domain {
    /// For people, such as `rack=r7`. Empty for the whole cluster.
    pub name: Name,
    /// The nodes, ascending and without repeats. `None` is every node, at no cost.
    pub nodes: Option<Arc<[NodeId]>>,
    /// If not empty, the nodes again in parts. Each part is filled before the next is used.
    pub circles: Vec<Arc<[NodeId]>>,
    /// The unit would take at least this share of what is free here. Above 1, the domain is tried only to say
    /// why the unit waits, or to reserve room.
    pub load: f64,
}

impl Domain {
    /// Whether the node is in this domain.
    pub fn contains(&self, id: NodeId) -> bool {
        self.nodes.as_ref().is_none_or(|nodes| nodes.binary_search(&id).is_ok())
    }

    /// The part of this domain that is also among `nodes`, which must be ascending.
    pub fn narrowed_to(&self, nodes: &Arc<[NodeId]>) -> Self {
        let circles = self.circles.iter().map(|subdomain| common(subdomain, nodes));
        Self {
            name: self.name.clone(),
            nodes: Some(self.nodes.as_ref().map_or_else(|| nodes.clone(), |own| common(own, nodes))),
            circles: circles.filter(|subdomain| !subdomain.is_empty()).collect(),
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
        match (self.name.is_empty(), part.is_empty()) {
            (true, _) => part.clone(),
            (_, true) => self.name.clone(),
            _ => format!("{},{part}", self.name).into(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.nodes.as_ref().is_some_and(|nodes| nodes.is_empty())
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

/// An argument that is the key of a label, or the name of a resource.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Key(pub Name);

impl TryFrom<String> for Key {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_plain =
            !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_./".contains(&b));
        is_plain.then(|| Self(text.into())).ok_or("expected a name of letters, digits, '-', '_', '.' and '/'")
    }
}

/// Why a plugin can offer a unit no nodes, for people.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The cluster lacks suitable nodes. More might help.
    NoFit(String),
    /// The unit cannot be placed as it is.
    Refused(String),
    /// The plugin could not do its work, and may be able to soon.
    Failed(String),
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
