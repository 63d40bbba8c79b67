//! A table of some nodes' room and a gang's needs, on which arrangements are tried without touching the cluster.

use std::collections::BTreeSet;

use ullage_model::{Cluster, Name, NodeId, Unit};

use crate::gang::PodClass;

/// No table is made with more nodes times runs, or nodes times resources, than this.
const MAX_CELLS: usize = 1 << 20;

/// Nodes are known by their row, and only those that fit some run have one.
#[derive(Clone)]
pub(crate) struct CapacityMatrix {
    pub(crate) nodes: Vec<NodeId>,
    pub(crate) resources: Vec<Name>,
    /// By run, then resource.
    needs: Vec<Vec<i64>>,
    /// By row, then resource.
    room: Vec<i64>,
    /// By row, then run.
    admits: Vec<bool>,
}

impl CapacityMatrix {
    /// The rows keep the order of `nodes`. `admits` is asked about each run and node.
    pub(crate) fn new(
        unit: &Unit,
        classes: &[PodClass],
        nodes: &[NodeId],
        cluster: &Cluster,
        admits: impl Fn(usize, NodeId) -> bool,
        room: impl Fn(NodeId, &str) -> i64,
    ) -> Option<Self> {
        let names = classes.iter().flat_map(|class| class.spec.requests.iter().map(|(name, _)| name));
        let mut resources: Vec<Name> = BTreeSet::from_iter(names).into_iter().cloned().collect();
        // Members that cannot share a node each take all of a last resource, which has no name.
        resources.push(Name::default());
        if !Self::is_affordable(classes, nodes)
            || classes.len().max(nodes.len()) * resources.len() > MAX_CELLS
        {
            return None;
        }
        let first_one_per_node = classes.iter().find(|class| class.is_one_per_node(&unit.namespace, cluster));
        let need = |class: &PodClass| {
            let is_one_per_node = first_one_per_node
                .is_some_and(|first| first.spec.presence == class.spec.presence)
                && class.is_one_per_node(&unit.namespace, cluster);
            let amount = |name: &Name| {
                class.spec.requests.get(name).unwrap_or((name.is_empty() && is_one_per_node).into())
            };
            resources.iter().map(amount).collect()
        };
        let needs = classes.iter().map(need).collect();
        let mut matrix = Self { nodes: Vec::new(), resources, needs, room: Vec::new(), admits: Vec::new() };
        for &id in nodes {
            let row = matrix.nodes.len();
            matrix
                .room
                .extend(matrix.resources.iter().map(|name| if name.is_empty() { 1 } else { room(id, name) }));
            matrix.admits.extend((0..classes.len()).map(|class| admits(class, id)));
            if (0..classes.len()).any(|class| matrix.fits(class, row)) {
                matrix.nodes.push(id);
            } else {
                matrix.room.truncate(row * matrix.resources.len());
                matrix.admits.truncate(row * classes.len());
            }
        }
        Some(matrix)
    }

    pub(crate) fn is_affordable(classes: &[PodClass], nodes: &[NodeId]) -> bool {
        nodes.len() * classes.len() <= MAX_CELLS
    }

    pub(crate) fn need(&self, class: usize) -> &[i64] {
        &self.needs[class]
    }

    pub(crate) fn room(&self, row: usize) -> &[i64] {
        &self.room[row * self.resources.len()..][..self.resources.len()]
    }

    fn admits(&self, row: usize) -> &[bool] {
        &self.admits[row * self.needs.len()..][..self.needs.len()]
    }

    pub(crate) fn fits(&self, class: usize, row: usize) -> bool {
        self.admits(row)[class]
            && self.needs[class].iter().zip(self.room(row)).all(|(need, room)| need <= room)
    }

    /// How many members of the run the row could take, were they alone.
    pub(crate) fn slots(&self, class: usize, row: usize) -> usize {
        if !self.fits(class, row) {
            return 0;
        }
        let needs = self.needs[class].iter().zip(self.room(row)).filter(|(need, _)| **need > 0);
        needs.map(|(need, room)| (room / need) as usize).min().unwrap_or(usize::MAX)
    }

    /// Whether swapping the two rows would change nothing.
    pub(crate) fn are_alike(&self, a: usize, b: usize) -> bool {
        self.room(a) == self.room(b) && self.admits(a) == self.admits(b)
    }

    /// Puts so many members of the run on the row. A negative count takes them off.
    pub(crate) fn add(&mut self, class: usize, row: usize, count: i64) {
        let room = &mut self.room[row * self.resources.len()..];
        room.iter_mut().zip(&self.needs[class]).for_each(|(room, need)| *room -= count * need);
    }
}
