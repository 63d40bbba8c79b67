//! The nodes split into domains by some label keys, with each domain's free sums.

use std::{collections::BTreeMap, sync::Arc};

use ullage_model::{Cluster, Name, NodeId, Touch, Version};

pub(crate) struct Topology {
    keys: Vec<Name>,
    version: Option<Version>,
    /// Ordered by their label values.
    parts: Vec<Part>,
    part_of: Vec<Option<usize>>,
}

struct Part {
    name: Name,
    nodes: Arc<[NodeId]>,
    /// Sums are made when first asked for, and dropped when one of the nodes changes.
    free: Vec<(Name, i64)>,
}

impl Topology {
    pub(crate) fn new(keys: Vec<Name>) -> Self {
        Self { keys, version: None, parts: Vec::new(), part_of: Vec::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.parts.len()
    }

    pub(crate) fn domain(&self, index: usize) -> (&Name, &Arc<[NodeId]>) {
        (&self.parts[index].name, &self.parts[index].nodes)
    }

    pub(crate) fn domain_of(&self, id: NodeId) -> Option<usize> {
        self.part_of.get(id).copied().flatten()
    }

    /// How much of `resource` is free in a domain, summed over its nodes.
    pub(crate) fn free(&mut self, index: usize, resource: &Name, cluster: &Cluster) -> i64 {
        let part = &mut self.parts[index];
        if let Some(&(_, sum)) = part.free.iter().find(|(name, _)| name == resource) {
            return sum;
        }
        let column = cluster.column(resource);
        let sum = part.nodes.iter().map(|&id| column.free(id)).fold(0, i64::saturating_add);
        part.free.push((resource.clone(), sum));
        sum
    }

    pub(crate) fn catch_up(&mut self, cluster: &Cluster) {
        let touched = self.version.and_then(|version| cluster.touched_since(version));
        let replayed = touched.is_some_and(|mut touched| {
            touched.all(|(id, touch)| {
                if let Some(index) = self.domain_of(id) {
                    self.parts[index].free.clear();
                }
                touch == Touch::Room
            })
        });
        if !replayed {
            self.split(cluster);
        }
        self.version = Some(cluster.version());
    }

    fn split(&mut self, cluster: &Cluster) {
        let mut by_values: BTreeMap<Vec<&Name>, Vec<NodeId>> = BTreeMap::new();
        for (id, node) in cluster.nodes() {
            if let Some(values) = node.domain(&self.keys) {
                by_values.entry(values).or_default().push(id);
            }
        }
        self.part_of = vec![None; cluster.id_limit()];
        self.parts.clear();
        for (values, nodes) in by_values {
            for &id in &nodes {
                self.part_of[id] = Some(self.parts.len());
            }
            let pairs: Vec<String> =
                self.keys.iter().zip(values).map(|(key, value)| format!("{key}={value}")).collect();
            self.parts.push(Part { name: pairs.join(",").into(), nodes: nodes.into(), free: Vec::new() });
        }
    }
}
