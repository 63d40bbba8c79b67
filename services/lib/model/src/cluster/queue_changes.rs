//! Keeps the cluster's queues in step with its nodes and occupants.

use std::time::{SystemTime, UNIX_EPOCH};

use super::{Cluster, NodeId};
use crate::{QueueChange, Queues};

/// Queues.
impl Cluster {
    /// The queues, with their shares and their use.
    pub fn queues(&self) -> &Queues {
        &self.queues
    }

    /// Sets the date from which pods' ends count, and up to which victims' run times do. Otherwise that is the date of the latest bind.
    pub fn set_date(&mut self, date: SystemTime) {
        self.queues.date = date.duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs() as i64);
    }

    /// That date, in Unix seconds.
    pub fn date(&self) -> i64 {
        self.queues.date
    }

    /// Applies changes to the queues. A change to the tree counts every occupant again, once for each call.
    pub fn apply_to_queues(&mut self, changes: impl IntoIterator<Item = QueueChange>) {
        let mut has_new_tree = false;
        for change in changes {
            match change {
                QueueChange::Queue(key, queue) => {
                    self.queues.set_queue(key, queue);
                    has_new_tree = true;
                }
                QueueChange::Share(key, share) => self.queues.set_share(key, share),
                QueueChange::Reservation(unit, queue) => {
                    self.charge_reservation(&unit, -1);
                    self.queues.set_reservation(unit.clone(), queue);
                    self.charge_reservation(&unit, 1);
                }
            }
        }
        if has_new_tree {
            self.queues.reset();
            for id in 0..self.slots.len() {
                self.charge_node(id, 1);
            }
        }
    }

    /// Adds (`sign` 1) or removes (`sign` -1) a node with its occupants, whose charges depend on its labels.
    pub(super) fn charge_node(&mut self, id: NodeId, sign: i8) {
        if self.queues.is_empty() {
            return;
        }
        let slot = &self.slots[id];
        self.queues.count_node(slot.node.as_deref(), &slot.allocatable, sign);
        for occupant in slot.occupants.uids().iter().filter_map(|uid| self.occupants.get(uid)) {
            self.queues.count_occupant(occupant, slot.node.as_deref(), sign);
        }
    }

    fn charge_reservation(&mut self, unit: &str, sign: i8) {
        for occupant in self.index.reserved_for(unit).filter_map(|uid| self.occupants.get(uid)) {
            let node = self.ids.get(&occupant.node).and_then(|&id| self.slots[id].node.as_deref());
            self.queues.count_occupant(occupant, node, sign);
        }
    }
}
