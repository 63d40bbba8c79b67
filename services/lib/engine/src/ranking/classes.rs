//! A ranking divided by topology, so that the best node of each zone is found without a scan.

use std::{collections::BinaryHeap, ops::Range, sync::Arc};

use foldhash::HashMap;
use ullage_model::{Domains, NodeId};

use super::NodeScore;

/// The nodes divided into classes. Two nodes share a class if they do in each of some topology tables.
pub(super) struct Partition {
    domains: Vec<Arc<Domains>>,
    /// By node: its class, and its position among that class's nodes.
    positions: Vec<(u32, u32)>,
    /// By class: where its tree is.
    trees: Vec<Range<usize>>,
}

impl Partition {
    pub(super) fn new(domains: &[Arc<Domains>], nodes: usize) -> Self {
        let mut positions = vec![(0, 0); nodes];
        let mut class_count = 1;
        // Each table divides the classes of those before it.
        for table in domains {
            let mut divided = HashMap::default();
            for (id, (class, _)) in positions.iter_mut().enumerate() {
                let next = divided.len() as u32;
                *class = *divided.entry((*class, table.class_of(id).unwrap_or(u32::MAX))).or_insert(next);
            }
            class_count = divided.len();
        }
        let mut sizes = vec![0; class_count];
        for (class, position) in &mut positions {
            *position = sizes[*class as usize];
            sizes[*class as usize] += 1;
        }
        let mut end = 0;
        let tree = |size: u32| {
            let start = end;
            end += 2 * size as usize;
            start..end
        };
        Self { domains: domains.into(), positions, trees: sizes.into_iter().map(tree).collect() }
    }

    pub(super) fn class_of(&self, id: NodeId) -> u32 {
        self.positions[id].0
    }

    pub(super) fn is_for(&self, domains: &[Arc<Domains>], nodes: usize) -> bool {
        self.positions.len() == nodes
            && self.domains.len() == domains.len()
            && self.domains.iter().zip(domains).all(|(own, other)| Arc::ptr_eq(own, other))
    }
}

/// A tournament tree for each class, laid out like a ranking's.
pub(super) struct ClassTrees {
    pub(super) partition: Arc<Partition>,
    entries: Vec<NodeScore>,
}

impl ClassTrees {
    /// `node_scores` are by node.
    pub(super) fn new(partition: Arc<Partition>, node_scores: &[NodeScore]) -> Self {
        let mut entries = vec![NodeScore::default(); 2 * partition.positions.len()];
        for (&(class, position), &node_score) in partition.positions.iter().zip(node_scores) {
            let tree = &partition.trees[class as usize];
            entries[tree.start + tree.len() / 2 + position as usize] = node_score;
        }
        for tree in &partition.trees {
            super::rebuild_tree(&mut entries[tree.clone()]);
        }
        Self { partition, entries }
    }

    /// A node that the partition does not know is left out, since a new node leads to a new partition.
    pub(super) fn update(&mut self, id: NodeId, node_score: NodeScore) {
        if let Some(&(class, position)) = self.partition.positions.get(id) {
            let tree = &mut self.entries[self.partition.trees[class as usize].clone()];
            super::set_leaf(tree, position as usize, node_score);
        }
    }

    pub(super) fn classes(&self) -> impl Iterator<Item = BestFirst<'_>> {
        self.partition.trees.iter().map(|tree| BestFirst::new(&self.entries[tree.clone()]))
    }
}

/// The nodes of one tree that fit, best first.
pub(crate) struct BestFirst<'a> {
    tree: &'a [NodeScore],
    /// The subtrees that have not been visited, by their winners.
    rest: BinaryHeap<(NodeScore, usize)>,
    /// The subtree whose winner was returned last. Most searches want only one node, so it is divided on demand.
    last: Option<usize>,
}

impl<'a> BestFirst<'a> {
    pub(super) fn new(tree: &'a [NodeScore]) -> Self {
        Self { tree, rest: BinaryHeap::new(), last: None }
    }
}

impl Iterator for BestFirst<'_> {
    type Item = (NodeId, NodeScore);

    fn next(&mut self) -> Option<Self::Item> {
        let (winner, entry) = match self.last {
            None => (*self.tree.get(1)?, 1),
            Some(mut entry) => {
                while entry < self.tree.len() / 2 {
                    entry = 2 * entry + usize::from(self.tree[2 * entry] != self.tree[entry]);
                    self.rest.push((self.tree[entry ^ 1], entry ^ 1));
                }
                self.last = Some(entry);
                self.rest.pop()?
            }
        };
        self.last = Some(entry);
        Some((winner.node()?, winner))
    }
}
