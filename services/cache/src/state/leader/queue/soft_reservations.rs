//! The capacity that units have been woken for, until they are decided.

use foldhash::HashMap;
use ullage_model::{Name, NodeId, Resources};

use super::classes::ClassId;
use crate::state::store::Rank;

/// What is promised to one unit on each node.
pub(super) type SoftReservation = Vec<(NodeId, Resources)>;

#[derive(Default)]
pub(super) struct SoftReservations {
    /// By unit key: the class that it was woken from, and its nodes.
    by_unit: HashMap<Name, (ClassId, Vec<NodeId>)>,
    by_node: HashMap<NodeId, Vec<(Rank, Name, Resources)>>,
}

impl SoftReservations {
    pub(super) fn is_empty(&self) -> bool {
        self.by_unit.is_empty()
    }

    pub(super) fn has(&self, key: &Name) -> bool {
        self.by_unit.contains_key(key)
    }

    pub(super) fn nodes_of(&self, key: &Name) -> &[NodeId] {
        self.by_unit.get(key).map_or(&[], |(_, nodes)| nodes)
    }

    /// What is promised on the node to units that are at least as urgent. A promise never binds a more urgent unit.
    pub(super) fn ahead_of(&self, rank: &Rank, id: NodeId) -> Option<Resources> {
        let ahead = self.by_node.get(&id)?.iter().filter(|(other, ..)| other <= rank);
        Some(Resources::total(ahead.map(|(.., amounts)| amounts)))
    }

    pub(super) fn add(&mut self, (rank, key): &(Rank, Name), class: ClassId, promise: SoftReservation) {
        self.by_unit.insert(key.clone(), (class, promise.iter().map(|&(id, _)| id).collect()));
        for (id, amounts) in promise {
            self.by_node.entry(id).or_default().push((rank.clone(), key.clone(), amounts));
        }
    }

    /// Returns the class that the unit was woken from, and the nodes that it was promised.
    pub(super) fn remove(&mut self, key: &Name) -> Option<(ClassId, Vec<NodeId>)> {
        let (class, nodes) = self.by_unit.remove(key)?;
        for id in &nodes {
            let Some(soft_reservations) = self.by_node.get_mut(id) else { continue };
            soft_reservations.retain(|(_, other, _)| other != key);
            if soft_reservations.is_empty() {
                self.by_node.remove(id);
            }
        }
        Some((class, nodes))
    }

    #[cfg(test)]
    pub(super) fn entries(&self) -> usize {
        self.by_unit.len() + self.by_node.len()
    }
}
