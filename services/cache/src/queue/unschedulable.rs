//! Chooses the unschedulable units that the cluster's events could help.
//!
//! Freed capacity is matched with them in order. Each unit that is woken has a soft reservation until it is decided, so
//! no more are woken than could fit, and what it leaves is then matched again. Any other event wakes one unit of each
//! class that it may help, and more only as those are placed.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;
use ullage_model::{Cluster, FilterFailure, NodeId, Unit};

use super::{
    classes::{ClassId, Classes, Failure},
    demand::{DynamicFilters, could_use},
    demands::{DemandId, Domain},
    hints::asks_for_reclaimed,
    soft_reservations::{SoftReservation, SoftReservations},
};
use crate::{
    cluster_state::{ClusterState, events::ClusterEvent},
    key::{QueueOrder, UnitKey},
};

/// Pods come and go all the time, so the units that wait for other pods are woken no more often than this.
const HINT_PERIOD: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub(super) struct Unschedulable {
    classes: Classes,
    /// The position up to which the cluster's events have been read.
    read: u64,
    /// By node: the positions of the last events there.
    freed: Vec<LastFreed>,
    /// Each with whether only its preemptible pods have changed.
    freed_nodes_to_match: BTreeMap<NodeId, bool>,
    /// Nodes that a gang could not use beside the soft reservations elsewhere. They are matched again when one ends.
    contended: BTreeSet<NodeId>,
    /// The classes to try at the next period, and those to try at once.
    hinted: BTreeSet<ClassId>,
    to_try: Vec<ClassId>,
    next_period: Option<Instant>,
    /// The units whose class now waits for another reason. They are woken only to be given it.
    outdated: Vec<UnitKey>,
    soft_reservations: SoftReservations,
}

#[derive(Clone, Copy, Debug, Default)]
struct LastFreed {
    capacity: u64,
    victims: u64,
}

/// The nodes that are being matched with one demand.
#[derive(Debug, Default)]
struct FreedNodes {
    /// Each with the position of its last event. Those that are used up are dropped.
    nodes: Vec<(NodeId, u64)>,
    /// The nodes that have gone to a class whose pods cannot share one.
    taken: BTreeSet<(ClassId, NodeId)>,
    /// The domains that have too little left for a gang.
    exhausted: BTreeSet<Domain>,
}

impl Unschedulable {
    /// Says whether the unit was added. It is not if events that it has missed can no longer be read.
    pub(super) fn add(
        &mut self,
        unit: &Arc<Unit>,
        order: &QueueOrder,
        failure: Failure,
        cluster: &ClusterState,
    ) -> bool {
        if cluster.events().since(failure.position).is_none() {
            return false;
        }
        self.read = self.read.min(failure.position);
        self.outdated.extend(self.classes.outdated_by(unit, &failure, cluster));
        self.classes.add(unit, order, failure, cluster);
        true
    }

    /// Adds the unit if an equivalent one is unschedulable, and returns why that is.
    pub(super) fn add_if_equivalent(
        &mut self,
        unit: &Arc<Unit>,
        order: &QueueOrder,
        cluster: &Cluster,
    ) -> Option<Failure> {
        if self.soft_reservations.has(&UnitKey::of(unit)) {
            return None;
        }
        let failure = self.classes.failure_of_equivalent(unit, cluster)?.clone();
        self.classes.add(unit, order, failure.clone(), cluster);
        Some(failure)
    }

    pub(super) fn remove(&mut self, key: &UnitKey) {
        self.classes.remove(key);
    }

    /// In no order.
    pub(super) fn keys(&self) -> impl Iterator<Item = &UnitKey> {
        self.classes.keys()
    }

    /// The nodes that the unit was woken for.
    pub(super) fn woken_for(&self, key: &UnitKey) -> &[NodeId] {
        self.soft_reservations.nodes_of(key)
    }

    /// The unit has been decided or is gone. If it was woken, the nodes that it was woken for are matched again.
    pub(super) fn end_soft_reservation(&mut self, key: &UnitKey) {
        let Some((class, nodes)) = self.soft_reservations.remove(key) else { return };
        self.freed_nodes_to_match
            .extend(nodes.into_iter().chain(std::mem::take(&mut self.contended)).map(|id| (id, false)));
        // Each decision wakes two more units of the class, so all of a class that now fits wake in a few rounds.
        self.to_try.extend([class; 2]);
    }

    /// A unit of this rank is about to take `nodes`. The more urgent classes that could use one are tried at the next
    /// [`wake`](Self::wake), and do not wait for their period.
    pub(super) fn try_at_once(&mut self, order: &QueueOrder, nodes: &[NodeId], cluster: &mut ClusterState) {
        if self.classes.is_empty() {
            return;
        }
        self.read_events(cluster);
        let (cluster, counter) = cluster.with_counter();
        let competes = |&id: &ClassId| {
            self.classes.get(id).is_some_and(|class| {
                class.first().is_some_and(|(first, _)| first < order)
                    && could_use(&class.example, nodes, cluster, counter)
            })
        };
        self.to_try.extend(self.hinted.extract_if(.., competes));
    }

    /// Takes out the units that may fit now, and returns their keys.
    pub(super) fn wake(&mut self, cluster: &mut ClusterState, now: Instant) -> Vec<UnitKey> {
        let mut keys = std::mem::take(&mut self.outdated);
        keys.retain(|key| self.classes.has(key));
        if self.classes.is_empty() {
            self.read = cluster.events().position();
            (self.freed_nodes_to_match, self.hinted, self.to_try) = Default::default();
            return keys;
        }
        self.read_events(cluster);
        self.match_freed_nodes(&mut keys, cluster);
        if !self.hinted.is_empty() && self.next_period.is_none_or(|due| due <= now) {
            self.next_period = Some(now + HINT_PERIOD);
            self.to_try.extend(std::mem::take(&mut self.hinted));
        }
        for class in std::mem::take(&mut self.to_try) {
            self.try_class(class, &mut keys, cluster);
        }
        keys
    }

    fn read_events(&mut self, cluster: &ClusterState) {
        let events = cluster.events();
        self.freed.resize(cluster.id_limit(), LastFreed::default());
        for (position, event) in events.since(self.read).into_iter().flatten() {
            match event {
                ClusterEvent::Freed(name) => {
                    if let Some(id) = cluster.id(name) {
                        self.freed[id].capacity = position;
                        self.freed_nodes_to_match.insert(id, false);
                    }
                }
                ClusterEvent::Preemptible(names) => {
                    for id in names.iter().filter_map(|name| cluster.id(name)) {
                        self.freed[id].victims = position;
                        self.freed_nodes_to_match.entry(id).or_insert(true);
                    }
                }
                _ => self.hint(event, position, cluster),
            }
        }
        self.read = events.position();
    }

    fn hint(&mut self, event: &ClusterEvent, position: u64, cluster: &Cluster) {
        for id in self.classes.hints().in_event(event, cluster) {
            let Some(class) = self.classes.get(id).filter(|it| it.failure.position < position) else {
                continue;
            };
            class.hinted = class.hinted.max(position);
            // The API tells other schedulers that a change of topology wakes their units at once.
            if !class.failure.is_cacheable && matches!(event, ClusterEvent::Label(_) | ClusterEvent::Taints) {
                self.to_try.push(id);
            } else {
                self.hinted.insert(id);
            }
        }
    }

    fn try_class(&mut self, id: ClassId, keys: &mut Vec<UnitKey>, cluster: &Cluster) {
        let Some(class) = self.classes.get(id).filter(|class| class.is_hinted()) else { return };
        let (unit, demands) = (class.example.clone(), class.demands.clone());
        let is_counted = class.failure.is_cacheable && !demands.is_empty() && !asks_for_reclaimed(&unit);
        let mut could_fit = |&demand: &DemandId| {
            self.classes.demands().get(demand).is_some_and(|it| it.could_fit(&unit, cluster))
        };
        if !is_counted || demands.iter().any(&mut could_fit) {
            self.wake_first(id, Vec::new(), keys);
        } else if let Some(class) = self.classes.get(id) {
            // Capacity must be freed first, and that wakes it.
            class.hinted = 0;
        }
    }

    fn match_freed_nodes(&mut self, keys: &mut Vec<UnitKey>, cluster: &mut ClusterState) {
        let mut by_demand = BTreeMap::<DemandId, FreedNodes>::new();
        for (id, by_preemption) in std::mem::take(&mut self.freed_nodes_to_match).into_iter().rev() {
            let LastFreed { capacity, victims } = self.freed.get(id).copied().unwrap_or_default();
            for demand in self.classes.demands().helped_by(id, by_preemption, cluster) {
                let entry = self.classes.demands().get(demand);
                let preempts = entry.is_some_and(|it| it.demand.preempts_below() > i32::MIN);
                let freed_nodes = by_demand.entry(demand).or_default();
                freed_nodes.nodes.push((id, if preempts { capacity.max(victims) } else { capacity }));
            }
        }
        let mut by_order: BinaryHeap<_> =
            by_demand.keys().filter_map(|&demand| self.next_class(demand, None)).collect();
        while let Some(Reverse((place, demand))) = by_order.pop() {
            let (_, class) = place;
            let Some(freed_nodes) = by_demand.get_mut(&demand) else { continue };
            if let Some(reservation) = self.find_capacity(class, demand, freed_nodes, cluster) {
                self.wake_first(class, reservation, keys);
            }
            if !freed_nodes.nodes.is_empty() {
                by_order.extend(self.next_class(demand, Some(&place)));
            }
        }
    }

    /// The demand's most urgent class after `last`.
    fn next_class(
        &mut self,
        demand: DemandId,
        last: Option<&(QueueOrder, ClassId)>,
    ) -> Option<Reverse<((QueueOrder, ClassId), DemandId)>> {
        let classes = &self.classes.demands().get(demand)?.classes;
        let next =
            classes.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)).next()?;
        Some(Reverse((next.clone(), demand)))
    }

    /// What to reserve for the class's first unit, if some of the nodes were freed after the class last failed.
    fn find_capacity(
        &mut self,
        id: ClassId,
        demand: DemandId,
        freed_nodes: &mut FreedNodes,
        cluster: &mut ClusterState,
    ) -> Option<SoftReservation> {
        let class = self.classes.get(id)?;
        let (unit, failed_at) = (class.example.clone(), class.failure.position);
        let order = class.first()?.0.clone();
        let reserved = |node| self.soft_reservations.ahead_of(&order, node);
        let (cluster, counter) = cluster.with_counter();
        let (mut filters, mut has_existing_anti_affinity, mut reservation) = (None, false, None);
        let entry = self.classes.demands().get(demand)?;
        let is_one_pod = entry.demand.count == 1 && entry.demand.commonest_pod == entry.demand.smallest_pod;
        for index in (0..freed_nodes.nodes.len()).rev() {
            let ((node, freed_at), smallest_pod) = (freed_nodes.nodes[index], &entry.demand.smallest_pod);
            if entry.demand.slots(smallest_pod, &unit, node, reserved(node).as_ref(), cluster) == 0 {
                freed_nodes.nodes.remove(index);
            } else if freed_at <= failed_at || freed_nodes.taken.contains(&(id, node)) {
                continue;
            } else if is_one_pod && entry.demand.total.is_empty() {
                match filters
                    .get_or_insert_with(|| DynamicFilters::of(&unit, cluster, counter))
                    .check(node, cluster)
                {
                    Ok(()) => reservation = Some(vec![(node, smallest_pod.requests.clone())]),
                    Err(failure) => has_existing_anti_affinity |= failure == FilterFailure::Shunned,
                }
                if reservation.is_some() && smallest_pod.is_one_per_node {
                    freed_nodes.taken.insert((id, node));
                }
            } else {
                let domain = entry.domain_of(node, cluster);
                if let Some(domain) =
                    domain.as_ref().filter(|domain| !freed_nodes.exhausted.contains(*domain))
                {
                    reservation = entry.reserve_in(domain, &unit, reserved, cluster);
                }
                if reservation.is_some() || !self.soft_reservations.is_empty() {
                    self.contended.insert(node);
                }
                // Minimum resources are not soft-reserved, so the gangs that have them are woken one at a time.
                if reservation.is_none() || !entry.demand.total.is_empty() {
                    freed_nodes.exhausted.extend(domain);
                    freed_nodes.nodes.remove(index);
                }
            }
            if reservation.is_some() {
                break;
            }
        }
        if has_existing_anti_affinity {
            self.classes.update_subscription(id, cluster);
        }
        reservation
    }

    fn wake_first(&mut self, class: ClassId, reservation: SoftReservation, keys: &mut Vec<UnitKey>) {
        let Some(first) = self.classes.get(class).and_then(|class| class.first().cloned()) else { return };
        self.classes.remove(&first.1);
        self.soft_reservations.add(&first, class, reservation);
        keys.push(first.1);
    }
}
