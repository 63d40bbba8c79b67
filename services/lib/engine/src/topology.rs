//! The nodes as a tree of domains, with each domain's sums.
//!
//! There is a root for each set of values of the required keys. Each preferred key then splits every domain of
//! the level above, and a node that lacks it stays in that one alone.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use ullage_model::{Cluster, Dimension, Name, NodeId, Touch, Version};

use crate::domain::{common, name_of, name_within};

/// The required and the preferred keys.
pub(crate) type Keys = (Vec<Name>, Vec<Name>);

/// The tree for one list of keys. It catches up from the cluster's journal.
#[derive(Default)]
pub(crate) struct Topology {
    version: Option<Version>,
    /// Level by level, and siblings in the order of their label values.
    parts: Vec<Part>,
    roots: usize,
    /// By node: the deepest part that it is in.
    deepest: Vec<Option<usize>>,
}

/// One domain of the tree.
pub(crate) struct Part {
    /// The part's whole path, as racks in two zones may have one name.
    pub(crate) name: Name,
    pub(crate) nodes: Arc<[NodeId]>,
    pub(crate) children: Range<usize>,
    parent: Option<usize>,
    /// Sums are computed when first asked for, and dropped when one of the nodes changes.
    sums: Vec<(Name, Dimension, i64)>,
}

impl Topology {
    /// The tree of `nodes` alone. It does not catch up.
    pub(crate) fn of(nodes: &[NodeId], (required, preferred): &Keys, cluster: &Cluster) -> Self {
        let mut tree = Self { deepest: vec![None; cluster.id_limit()], ..Self::default() };
        let mut level = tree.split(None, nodes, required, cluster);
        tree.roots = level.end;
        for key in preferred.chunks(1) {
            for parent in level.clone() {
                let nodes = tree.parts[parent].nodes.clone();
                tree.parts[parent].children = tree.split(Some(parent), &nodes, key, cluster);
            }
            level = level.end..tree.parts.len();
        }
        tree
    }

    pub(crate) fn roots(&self) -> Range<usize> {
        0..self.roots
    }

    pub(crate) fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// The parts that the node is in, deepest first.
    pub(crate) fn path(&self, id: NodeId) -> impl Iterator<Item = usize> {
        std::iter::successors(self.deepest.get(id).copied().flatten(), |&index| self.parts[index].parent)
    }

    /// The same tree with only `nodes` in it. Some parts may be empty.
    pub(crate) fn narrowed_to(&self, nodes: &[NodeId]) -> Self {
        let part = |part: &Part| Part {
            name: part.name.clone(),
            nodes: common(&part.nodes, nodes),
            children: part.children.clone(),
            parent: part.parent,
            sums: Vec::new(),
        };
        let parts = self.parts.iter().map(part).collect();
        Self { version: None, parts, roots: self.roots, deepest: self.deepest.clone() }
    }

    pub(crate) fn sum(
        &mut self,
        index: usize,
        resource: &str,
        dimension: Dimension,
        cluster: &Cluster,
    ) -> i64 {
        let part = &mut self.parts[index];
        if let Some(&(.., sum)) = part.sums.iter().find(|known| known.0 == resource && known.1 == dimension) {
            return sum;
        }
        let column = cluster.column(resource);
        let amount =
            |&id| if dimension == Dimension::Capacity { column.capacity(id) } else { column.free(id) };
        let sum = part.nodes.iter().map(amount).fold(0, i64::saturating_add);
        part.sums.push((resource.into(), dimension, sum));
        sum
    }

    pub(crate) fn forget_sums(&mut self) {
        for part in &mut self.parts {
            part.sums.clear();
        }
    }

    pub(crate) fn catch_up(&mut self, keys: &Keys, cluster: &Cluster) {
        if !self.replay(cluster) {
            *self = Self::of(&Vec::from_iter(cluster.nodes().map(|(id, _)| id)), keys, cluster);
        }
        self.version = Some(cluster.version());
    }

    /// Drops the sums over the nodes that have changed. Returns false if the tree must be rebuilt instead.
    fn replay(&mut self, cluster: &Cluster) -> bool {
        let Some(touched) = self.version.and_then(|version| cluster.touched_since(version)) else {
            return false;
        };
        for (id, touch) in touched {
            if touch == Touch::Node {
                return false;
            }
            let mut next = self.path(id).next();
            while let Some(index) = next {
                self.parts[index].sums.clear();
                next = self.parts[index].parent;
            }
        }
        true
    }

    /// Adds a part for each set of values that `nodes` have for `keys`.
    fn split(
        &mut self,
        parent: Option<usize>,
        nodes: &[NodeId],
        keys: &[Name],
        cluster: &Cluster,
    ) -> Range<usize> {
        let mut by_values: BTreeMap<Vec<&Name>, Vec<NodeId>> = BTreeMap::new();
        for &id in nodes {
            if let Some(values) = cluster.node(id).and_then(|node| node.domain(keys)) {
                by_values.entry(values).or_default().push(id);
            }
        }
        let first = self.parts.len();
        for (values, nodes) in by_values {
            for &id in &nodes {
                self.deepest[id] = Some(self.parts.len());
            }
            let pairs = Vec::from_iter(keys.iter().zip(values).map(|(key, value)| name_of(key, value)));
            let name = name_within(parent.map_or("", |index| &self.parts[index].name), &pairs.join(","));
            self.parts.push(Part { name, nodes: nodes.into(), children: 0..0, parent, sums: Vec::new() });
        }
        first..self.parts.len()
    }
}
