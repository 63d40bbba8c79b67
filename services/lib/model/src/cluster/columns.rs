//! Resources in columns, so that scoring every node reads memory in order.

use foldhash::HashMap;

use super::NodeId;
use crate::Name;

/// One resource across all nodes. Each list is indexed by node.
#[derive(Debug, Default)]
pub struct Column {
    capacity: Vec<i64>,
    free: Vec<i64>,
    /// The used and total amounts as floats, since few processors can convert several integers at a time.
    used: Vec<f64>,
    total: Vec<f64>,
    /// How many nodes have any. The column is dropped at zero, so that resource names which come and go do not leak.
    node_count: usize,
    capacity_sum: i128,
}

impl Column {
    /// The node's allocatable.
    #[inline]
    pub fn capacity(&self, id: NodeId) -> i64 {
        self.capacity.get(id).copied().unwrap_or(0)
    }

    pub(super) fn has_capacity_for(&self, amount: i64) -> bool {
        amount <= 0 || self.capacity.iter().any(|&capacity| capacity >= amount)
    }

    /// The mean allocatable of the nodes that have any.
    pub fn mean_capacity(&self) -> i64 {
        (self.capacity_sum / self.node_count.max(1) as i128) as i64
    }

    /// What the node's occupants leave of its allocatable. Zero if that has fallen below their requests.
    #[inline]
    pub fn free(&self, id: NodeId) -> i64 {
        self.free.get(id).copied().unwrap_or(0)
    }

    /// For the nodes from `first` on: sets the bit `bit` where less than `amount` is free.
    #[inline]
    pub fn mark_lacking(&self, first: NodeId, amount: i64, bit: usize, marks: &mut [u64]) {
        let free = self.free.get(first..).unwrap_or_default();
        let (known, rest) = marks.split_at_mut(free.len().min(marks.len()));
        let mark = |free: i64| (free.wrapping_sub(amount) as u64 >> 63) << bit;
        for (marks, &free) in known.iter_mut().zip(free) {
            *marks |= mark(free);
        }
        for marks in rest {
            *marks |= mark(0);
        }
    }

    /// For the nodes from `first` on: the share that would be used with `amount` more, up to 1. A node that has none
    /// of the resource counts as full.
    #[inline]
    pub fn shares(&self, first: NodeId, amount: i64, shares: &mut [f64]) {
        let [used, total] = [&self.used, &self.total].map(|list| list.get(first..).unwrap_or_default());
        let (known, rest) = shares.split_at_mut(used.len().min(shares.len()));
        for ((share, used), total) in known.iter_mut().zip(used).zip(total) {
            let exact = (used + amount as f64) / total;
            // 0 / 0 is NaN, which is not below 1.
            *share = if exact < 1.0 { exact } else { 1.0 };
        }
        rest.fill(1.0);
    }

    /// For the nodes from `first` on: marks those that have any of the resource.
    #[inline]
    pub fn mark_present(&self, first: NodeId, marks: &mut [bool]) {
        for (mark, &capacity) in marks.iter_mut().zip(self.capacity.get(first..).unwrap_or_default()) {
            *mark |= capacity > 0;
        }
    }

    fn set(&mut self, id: NodeId, capacity: i64, requested: i128) {
        if id >= self.capacity.len() {
            self.capacity.resize(id + 1, 0);
            self.free.resize(id + 1, 0);
            self.used.resize(id + 1, 0.0);
            self.total.resize(id + 1, 0.0);
        }
        let free = (i128::from(capacity) - requested).clamp(0, capacity.into()) as i64;
        self.capacity_sum += i128::from(capacity) - i128::from(self.capacity[id]);
        self.capacity[id] = capacity;
        self.free[id] = free;
        self.used[id] = (capacity - free) as f64;
        self.total[id] = capacity as f64;
    }
}

#[derive(Debug, Default)]
pub(super) struct Columns(HashMap<Name, Column>);

impl Columns {
    pub(super) fn get(&self, resource: &str) -> &Column {
        static EMPTY: Column = Column {
            capacity: vec![],
            free: vec![],
            used: vec![],
            total: vec![],
            node_count: 0,
            capacity_sum: 0,
        };
        self.0.get(resource).unwrap_or(&EMPTY)
    }

    /// Adds a node's amount of a resource, which must not be in the column yet.
    pub(super) fn insert(&mut self, resource: &Name, id: NodeId, capacity: i64, requested: i128) {
        if capacity > 0 {
            let column = self.0.entry(resource.clone()).or_default();
            column.set(id, capacity, requested);
            column.node_count += 1;
        }
    }

    /// Removes a node's amount of a resource.
    pub(super) fn remove(&mut self, resource: &str, id: NodeId) {
        if let Some(column) = self.0.get_mut(resource)
            && column.capacity(id) > 0
        {
            column.set(id, 0, 0);
            column.node_count -= 1;
            if column.node_count == 0 {
                self.0.remove(resource);
            }
        }
    }

    pub(super) fn set_requested(&mut self, resource: &str, id: NodeId, requested: i128) {
        if let Some(column) = self.0.get_mut(resource)
            && column.capacity(id) > 0
        {
            column.set(id, column.capacity(id), requested);
        }
    }
}
