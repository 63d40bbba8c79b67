//! Resources in columns, so that scoring every node reads memory in order.

use foldhash::HashMap;

use super::NodeId;
use crate::Name;

/// One resource across all nodes. Each list is by node.
#[derive(Debug, Default)]
pub struct Column {
    capacity: Vec<i64>,
    free: Vec<i64>,
    /// What is taken and what there is, ready to divide: few processors convert several integers at a time.
    taken: Vec<f64>,
    whole: Vec<f64>,
    /// How many nodes offer any. The column is dropped at zero, so names that come and go leave nothing.
    offering: usize,
}

impl Column {
    /// What the node offers.
    #[inline]
    pub fn capacity(&self, id: NodeId) -> i64 {
        self.capacity.get(id).copied().unwrap_or(0)
    }

    /// What its occupants leave of that. Zero when the offer has fallen below their requests.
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
        known.iter_mut().zip(free).for_each(|(marks, &free)| *marks |= mark(free));
        rest.iter_mut().for_each(|marks| *marks |= mark(0));
    }

    /// For the nodes from `first` on: the share that would be taken with `amount` more, up to 1. A node that offers
    /// none has it all taken.
    #[inline]
    pub fn shares(&self, first: NodeId, amount: i64, shares: &mut [f64]) {
        let [taken, whole] = [&self.taken, &self.whole].map(|list| list.get(first..).unwrap_or_default());
        let (known, rest) = shares.split_at_mut(taken.len().min(shares.len()));
        for ((share, taken), whole) in known.iter_mut().zip(taken).zip(whole) {
            let exact = (taken + amount as f64) / whole;
            // 0 / 0 is no number, and so not below 1.
            *share = if exact < 1.0 { exact } else { 1.0 };
        }
        rest.fill(1.0);
    }

    fn set(&mut self, id: NodeId, capacity: i64, requested: i128) {
        if id >= self.capacity.len() {
            [&mut self.capacity, &mut self.free].into_iter().for_each(|list| list.resize(id + 1, 0));
            [&mut self.taken, &mut self.whole].into_iter().for_each(|list| list.resize(id + 1, 0.0));
        }
        let free = (i128::from(capacity) - requested).clamp(0, capacity.into()) as i64;
        (self.capacity[id], self.free[id]) = (capacity, free);
        (self.taken[id], self.whole[id]) = ((capacity - free) as f64, capacity as f64);
    }
}

#[derive(Debug, Default)]
pub(super) struct Columns(HashMap<Name, Column>);

impl Columns {
    pub(super) fn get(&self, resource: &str) -> &Column {
        static EMPTY: Column =
            Column { capacity: vec![], free: vec![], taken: vec![], whole: vec![], offering: 0 };
        self.0.get(resource).unwrap_or(&EMPTY)
    }

    /// Fills a cell that is empty.
    pub(super) fn insert(&mut self, resource: &Name, id: NodeId, capacity: i64, requested: i128) {
        if capacity > 0 {
            let column = self.0.entry(resource.clone()).or_default();
            column.set(id, capacity, requested);
            column.offering += 1;
        }
    }

    /// Empties a cell.
    pub(super) fn remove(&mut self, resource: &str, id: NodeId) {
        if let Some(column) = self.0.get_mut(resource)
            && column.capacity(id) > 0
        {
            column.set(id, 0, 0);
            column.offering -= 1;
            if column.offering == 0 {
                self.0.remove(resource);
            }
        }
    }

    pub(super) fn set_requested(&mut self, resource: &str, id: NodeId, requested: i128) {
        if let Some(column) = self.0.get_mut(resource).filter(|column| column.capacity(id) > 0) {
            column.set(id, column.capacity(id), requested);
        }
    }
}
