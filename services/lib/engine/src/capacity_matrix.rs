//! Some nodes' free capacity and a gang's requests, on which arrangements are tried without changing the cluster.

use std::collections::BTreeSet;

use ullage_model::{Cluster, Name, NodeId, Unit};

use crate::gang::PodClass;

/// No matrix is built with more nodes times pod classes, or nodes times resources, than this.
const MAX_CELLS: usize = 1 << 20;

/// Has a row for each node that fits some pod class, and a column for each resource that the gang requests.
#[derive(Clone)]
pub(crate) struct CapacityMatrix {
    nodes: Vec<NodeId>,
    resources: Vec<Name>,
    /// By pod class, then resource.
    requests: Vec<Vec<i64>>,
    /// By row, then resource.
    free: Vec<i64>,
    /// By row, then pod class: whether the node passes the filters.
    feasible: Vec<bool>,
}

impl CapacityMatrix {
    /// The rows keep the order of `nodes`. `feasible` is asked about each pod class and node.
    pub(crate) fn new(
        unit: &Unit,
        classes: &[PodClass],
        nodes: &[NodeId],
        cluster: &Cluster,
        feasible: impl Fn(usize, NodeId) -> bool,
        free: impl Fn(NodeId, &str) -> i64,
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
        let first_one_per_node =
            classes.iter().find(|class| class.members[0].is_one_per_node(&unit.namespace, cluster));
        let request = |class: &PodClass| {
            let is_one_per_node = first_one_per_node
                .is_some_and(|first| first.spec.constraints() == class.spec.constraints())
                && class.members[0].is_one_per_node(&unit.namespace, cluster);
            let amount = |name: &Name| {
                class.spec.requests.get(name).unwrap_or((name.is_empty() && is_one_per_node).into())
            };
            resources.iter().map(amount).collect()
        };
        let requests = classes.iter().map(request).collect();
        let mut matrix =
            Self { nodes: Vec::new(), resources, requests, free: Vec::new(), feasible: Vec::new() };
        for &id in nodes {
            let row = matrix.nodes.len();
            matrix
                .free
                .extend(matrix.resources.iter().map(|name| if name.is_empty() { 1 } else { free(id, name) }));
            matrix.feasible.extend((0..classes.len()).map(|class| feasible(class, id)));
            if (0..classes.len()).any(|class| matrix.fits(class, row)) {
                matrix.nodes.push(id);
            } else {
                matrix.free.truncate(row * matrix.resources.len());
                matrix.feasible.truncate(row * classes.len());
            }
        }
        Some(matrix)
    }

    /// The node of each row.
    pub(crate) fn nodes(&self) -> &[NodeId] {
        &self.nodes
    }

    /// The resource of each column.
    pub(crate) fn resources(&self) -> &[Name] {
        &self.resources
    }

    pub(crate) fn is_affordable(classes: &[PodClass], nodes: &[NodeId]) -> bool {
        nodes.len() * classes.len() <= MAX_CELLS
    }

    pub(crate) fn requests(&self, class: usize) -> &[i64] {
        &self.requests[class]
    }

    pub(crate) fn free(&self, row: usize) -> &[i64] {
        &self.free[row * self.resources.len()..][..self.resources.len()]
    }

    fn feasible(&self, row: usize) -> &[bool] {
        &self.feasible[row * self.requests.len()..][..self.requests.len()]
    }

    pub(crate) fn fits(&self, class: usize, row: usize) -> bool {
        self.feasible(row)[class]
            && self.requests[class].iter().zip(self.free(row)).all(|(request, free)| request <= free)
    }

    /// How many members of the class the row could take, if there were no others.
    pub(crate) fn slots(&self, class: usize, row: usize) -> usize {
        if !self.fits(class, row) {
            return 0;
        }
        let requests = self.requests[class].iter().zip(self.free(row)).filter(|(request, _)| **request > 0);
        requests.map(|(request, free)| (free / request) as usize).min().unwrap_or(usize::MAX)
    }

    /// Whether swapping the two rows would change nothing.
    pub(crate) fn are_alike(&self, a: usize, b: usize) -> bool {
        self.free(a) == self.free(b) && self.feasible(a) == self.feasible(b)
    }

    /// Adds `count` members of the class to the row. A negative count removes them.
    pub(crate) fn add(&mut self, class: usize, row: usize, count: i64) {
        let free = &mut self.free[row * self.resources.len()..];
        for (free, request) in free.iter_mut().zip(&self.requests[class]) {
            *free -= count * request;
        }
    }
}
