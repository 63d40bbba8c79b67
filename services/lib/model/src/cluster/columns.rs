//! Resources in columns, so that scoring every node reads memory in order.

use foldhash::HashMap;

use super::NodeId;
use crate::Name;

/// One resource across all nodes.
#[derive(Debug, Default)]
pub struct Column {
    cells: Vec<Cell>,
    /// How many nodes offer any. The column is dropped at zero, so names that come and go leave nothing.
    offering: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct Cell {
    capacity: i64,
    free: i64,
}

impl Column {
    /// What the node offers.
    #[inline]
    pub fn capacity(&self, id: NodeId) -> i64 {
        self.cells.get(id).map_or(0, |cell| cell.capacity)
    }

    /// What its occupants leave of that. Zero when the offer has fallen below their requests.
    #[inline]
    pub fn free(&self, id: NodeId) -> i64 {
        self.cells.get(id).map_or(0, |cell| cell.free)
    }
}

impl Cell {
    fn new(capacity: i64, requested: i128) -> Self {
        let free = (i128::from(capacity) - requested).clamp(0, capacity.into()) as i64;
        Self { capacity, free }
    }
}

#[derive(Debug, Default)]
pub(super) struct Columns(HashMap<Name, Column>);

impl Columns {
    pub(super) fn get(&self, resource: &str) -> &Column {
        static EMPTY: Column = Column { cells: Vec::new(), offering: 0 };
        self.0.get(resource).unwrap_or(&EMPTY)
    }

    /// Fills a cell that is empty.
    pub(super) fn offer(&mut self, resource: &Name, id: NodeId, capacity: i64, requested: i128) {
        if capacity > 0 {
            let column = self.0.entry(resource.clone()).or_default();
            column.cells.resize(column.cells.len().max(id + 1), Cell::default());
            column.cells[id] = Cell::new(capacity, requested);
            column.offering += 1;
        }
    }

    /// Empties a cell.
    pub(super) fn withdraw(&mut self, resource: &str, id: NodeId) {
        if let Some(column) = self.0.get_mut(resource)
            && column.capacity(id) > 0
        {
            column.cells[id] = Cell::default();
            column.offering -= 1;
            if column.offering == 0 {
                self.0.remove(resource);
            }
        }
    }

    pub(super) fn set_requested(&mut self, resource: &str, id: NodeId, requested: i128) {
        if let Some(cell) = self.0.get_mut(resource).and_then(|column| column.cells.get_mut(id)) {
            *cell = Cell::new(cell.capacity, requested);
        }
    }
}
