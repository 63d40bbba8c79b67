//! A table of some nodes' room and a gang's needs, on which arrangements are tried without touching the cluster.

use std::collections::BTreeSet;

use ullage_model::{Cluster, Name, NodeId, Unit};

use crate::gang::Run;

/// No table is made with more nodes times runs, or nodes times resources, than this.
const MAX_CELLS: usize = 1 << 20;

/// Nodes are known by their row, and only those that fit some run have one.
#[derive(Clone)]
pub(crate) struct Floor {
    pub(crate) nodes: Vec<NodeId>,
    pub(crate) resources: Vec<Name>,
    /// By run, then resource.
    needs: Vec<Vec<i64>>,
    /// By row, then resource.
    room: Vec<i64>,
    /// By row, then run.
    admits: Vec<bool>,
}

impl Floor {
    /// The rows keep the order of `nodes`. `admits` is asked about each run and node.
    pub(crate) fn new(
        unit: &Unit,
        runs: &[Run],
        nodes: &[NodeId],
        cluster: &Cluster,
        admits: impl Fn(usize, NodeId) -> bool,
        room: impl Fn(NodeId, &str) -> i64,
    ) -> Option<Self> {
        let names = runs.iter().flat_map(|run| run.template.requests.iter().map(|(name, _)| name));
        let mut resources: Vec<Name> = BTreeSet::from_iter(names).into_iter().cloned().collect();
        // Members that cannot share a node each take all of a last resource, which has no name.
        resources.push(Name::default());
        if !Self::is_affordable(runs, nodes) || runs.len().max(nodes.len()) * resources.len() > MAX_CELLS {
            return None;
        }
        let first_solitary = runs.iter().find(|run| run.is_solitary(&unit.namespace, cluster));
        let need = |run: &Run| {
            let is_solitary = first_solitary
                .is_some_and(|first| first.template.presence == run.template.presence)
                && run.is_solitary(&unit.namespace, cluster);
            let amount = |name: &Name| {
                run.template.requests.get(name).unwrap_or((name.is_empty() && is_solitary).into())
            };
            resources.iter().map(amount).collect()
        };
        let needs = runs.iter().map(need).collect();
        let mut floor = Self { nodes: Vec::new(), resources, needs, room: Vec::new(), admits: Vec::new() };
        for &id in nodes {
            let row = floor.nodes.len();
            floor
                .room
                .extend(floor.resources.iter().map(|name| if name.is_empty() { 1 } else { room(id, name) }));
            floor.admits.extend((0..runs.len()).map(|run| admits(run, id)));
            if (0..runs.len()).any(|run| floor.fits(run, row)) {
                floor.nodes.push(id);
            } else {
                floor.room.truncate(row * floor.resources.len());
                floor.admits.truncate(row * runs.len());
            }
        }
        Some(floor)
    }

    pub(crate) fn is_affordable(runs: &[Run], nodes: &[NodeId]) -> bool {
        nodes.len() * runs.len() <= MAX_CELLS
    }

    pub(crate) fn need(&self, run: usize) -> &[i64] {
        &self.needs[run]
    }

    pub(crate) fn room(&self, row: usize) -> &[i64] {
        &self.room[row * self.resources.len()..][..self.resources.len()]
    }

    fn admits(&self, row: usize) -> &[bool] {
        &self.admits[row * self.needs.len()..][..self.needs.len()]
    }

    pub(crate) fn fits(&self, run: usize, row: usize) -> bool {
        self.admits(row)[run] && self.needs[run].iter().zip(self.room(row)).all(|(need, room)| need <= room)
    }

    /// How many members of the run the row could take, were they alone.
    pub(crate) fn slots(&self, run: usize, row: usize) -> usize {
        if !self.fits(run, row) {
            return 0;
        }
        let needs = self.needs[run].iter().zip(self.room(row)).filter(|(need, _)| **need > 0);
        needs.map(|(need, room)| (room / need) as usize).min().unwrap_or(usize::MAX)
    }

    /// Whether swapping the two rows would change nothing.
    pub(crate) fn are_alike(&self, a: usize, b: usize) -> bool {
        self.room(a) == self.room(b) && self.admits(a) == self.admits(b)
    }

    /// Puts so many members of the run on the row. A negative count takes them off.
    pub(crate) fn seat(&mut self, run: usize, row: usize, count: i64) {
        let room = &mut self.room[row * self.resources.len()..];
        room.iter_mut().zip(&self.needs[run]).for_each(|(room, need)| *room -= count * need);
    }
}
