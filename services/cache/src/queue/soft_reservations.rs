//! The freed capacity that units have been woken for, until they are decided.
//!
//! A soft reservation only keeps the queue from waking more units than could fit. Schedulers do not see it.

use std::collections::BTreeSet;

use foldhash::HashMap;
use ullage_model::{Name, NodeId, Resources};

use super::classes::ClassId;
use crate::key::{QueueOrder, UnitKey};

/// What one unit was woken for on each node.
pub(super) type SoftReservation = Vec<(NodeId, Resources)>;

#[derive(Debug, Default)]
pub(super) struct SoftReservations {
    by_unit: HashMap<UnitKey, Woken>,
    by_node: HashMap<NodeId, Vec<OnNode>>,
    by_queue: HashMap<Name, BTreeSet<(QueueOrder, UnitKey)>>,
}

#[derive(Debug)]
struct Woken {
    /// The class that the unit was woken from.
    class: ClassId,
    nodes: Vec<NodeId>,
    order: QueueOrder,
    queue: Option<Name>,
}

#[derive(Debug)]
struct OnNode {
    order: QueueOrder,
    key: UnitKey,
    queue: Option<Name>,
    amounts: Resources,
}

impl SoftReservations {
    pub(super) fn is_empty(&self) -> bool {
        self.by_unit.is_empty()
    }

    pub(super) fn has(&self, key: &UnitKey) -> bool {
        self.by_unit.contains_key(key)
    }

    pub(super) fn nodes_of(&self, key: &UnitKey) -> &[NodeId] {
        self.by_unit.get(key).map_or(&[], |woken| &woken.nodes)
    }

    /// What is reserved on the node for units that are at least as urgent, or whose queue has had its turn. The others
    /// do not keep this unit asleep.
    pub(super) fn ahead_of(&self, order: &QueueOrder, queue: Option<&Name>, id: NodeId) -> Option<Resources> {
        let ahead =
            self.by_node.get(&id)?.iter().filter(|it| it.order <= *order || it.queue.as_ref() != queue);
        Some(Resources::total(ahead.map(|it| &it.amounts)))
    }

    /// Whether a unit of this queue that is less urgent than `order` has been woken.
    pub(super) fn has_any_behind(&self, order: &QueueOrder, queue: &Name) -> bool {
        self.by_queue.get(queue).and_then(BTreeSet::last).is_some_and(|(last, _)| last > order)
    }

    /// The units that were woken for the node.
    pub(super) fn units_on(&self, id: NodeId) -> impl Iterator<Item = &UnitKey> {
        self.by_node.get(&id).into_iter().flatten().map(|it| &it.key)
    }

    pub(super) fn add(
        &mut self,
        (order, key): &(QueueOrder, UnitKey),
        (class, queue): (ClassId, Option<&Name>),
        reservation: SoftReservation,
    ) {
        let nodes = reservation.iter().map(|&(id, _)| id).collect();
        self.by_unit.insert(key.clone(), Woken { class, nodes, order: order.clone(), queue: queue.cloned() });
        if let Some(queue) = queue {
            self.by_queue.entry(queue.clone()).or_default().insert((order.clone(), key.clone()));
        }
        for (id, amounts) in reservation {
            self.by_node.entry(id).or_default().push(OnNode {
                order: order.clone(),
                key: key.clone(),
                queue: queue.cloned(),
                amounts,
            });
        }
    }

    /// Returns the class that the unit was woken from, and the nodes that it was woken for.
    pub(super) fn remove(&mut self, key: &UnitKey) -> Option<(ClassId, Vec<NodeId>)> {
        let Woken { class, nodes, order, queue } = self.by_unit.remove(key)?;
        if let Some(queue) = queue
            && self
                .by_queue
                .get_mut(&queue)
                .is_some_and(|it| it.remove(&(order, key.clone())) && it.is_empty())
        {
            self.by_queue.remove(&queue);
        }
        for id in &nodes {
            let Some(soft_reservations) = self.by_node.get_mut(id) else { continue };
            soft_reservations.retain(|it| it.key != *key);
            if soft_reservations.is_empty() {
                self.by_node.remove(id);
            }
        }
        Some((class, nodes))
    }
}
