//! Chooses the unschedulable units that the cluster's events could help.
//!
//! Freed capacity is offered to them in order. Each that is woken has its part promised to it until it is decided, so
//! no more are woken than could fit, and what it leaves is then offered to the next. Any other event wakes one unit of
//! each class that it may help, and more only as those are placed.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;
use ullage_model::{Cluster, FilterFailure, Name, NodeId, Unit};

use super::{
    classes::{ClassId, Classes, Failure},
    demand::{DynamicFilters, could_use},
    demands::{DemandId, Domain},
    hints::asks_for_reclaimed,
    soft_reservations::{SoftReservation, SoftReservations},
};
use crate::state::{ClusterState, events::ClusterEvent, store::Rank};

/// Pods come and go all the time, so the units that wait on others are woken no more often than this.
const HINT_PERIOD: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Unschedulable {
    classes: Classes,
    /// The position up to which the cluster's events have been read.
    read: u64,
    /// By node: the positions of the last events there.
    freed: Vec<Freed>,
    /// The nodes to offer, each with whether only its victims have changed.
    to_offer: BTreeMap<NodeId, bool>,
    /// Nodes that a gang could not use beside what is promised elsewhere. They are offered again when a promise ends.
    contended: BTreeSet<NodeId>,
    /// The classes to try at the next period, and those to try at once.
    hinted: BTreeSet<ClassId>,
    to_try: Vec<ClassId>,
    next_period: Option<Instant>,
    /// The units whose class now waits for another reason. They are woken only to be given it.
    outdated: Vec<Name>,
    soft_reservations: SoftReservations,
}

#[derive(Clone, Copy, Default)]
struct Freed {
    capacity: u64,
    victims: u64,
}

/// The nodes that are being offered to one demand.
#[derive(Default)]
struct Offer {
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
        rank: &Rank,
        failure: Failure,
        cluster_state: &ClusterState,
    ) -> bool {
        if cluster_state.events().since(failure.position).is_none() {
            return false;
        }
        self.read = self.read.min(failure.position);
        self.outdated.extend(self.classes.outdated_by(unit, &failure, cluster_state.cluster()));
        self.classes.add(unit, rank, failure, cluster_state.cluster());
        true
    }

    /// Adds the unit if a like one has failed and still waits, and returns why that did.
    pub(super) fn add_if_like(
        &mut self,
        unit: &Arc<Unit>,
        rank: &Rank,
        cluster: &Cluster,
    ) -> Option<Failure> {
        if self.soft_reservations.has(&unit.key) {
            return None;
        }
        let failure = self.classes.failure_of_like(unit, cluster)?.clone();
        self.classes.add(unit, rank, failure.clone(), cluster);
        Some(failure)
    }

    pub(super) fn remove(&mut self, key: &Name) {
        self.classes.remove(key);
    }

    /// In no order.
    pub(super) fn keys(&self) -> impl Iterator<Item = &Name> {
        self.classes.keys()
    }

    /// The nodes that the unit was woken for.
    pub(super) fn woken_for(&self, key: &Name) -> &[NodeId] {
        self.soft_reservations.nodes_of(key)
    }

    /// The unit has been decided or is gone. If it was woken, what it was promised is offered again.
    pub(super) fn end_soft_reservation(&mut self, key: &Name) {
        let Some((class, nodes)) = self.soft_reservations.remove(key) else { return };
        self.to_offer
            .extend(nodes.into_iter().chain(std::mem::take(&mut self.contended)).map(|id| (id, false)));
        // Twice, so that a class which now fits is through in a few rounds.
        self.to_try.extend([class; 2]);
    }

    /// A unit of this rank is about to take `nodes`. The more urgent classes that could use one are tried at the next
    /// [`wake`](Self::wake), and do not wait for their period.
    pub(super) fn try_at_once(&mut self, rank: &Rank, nodes: &[NodeId], cluster_state: &mut ClusterState) {
        if self.classes.is_empty() {
            return;
        }
        self.read_events(cluster_state);
        let (cluster, counter) = cluster_state.with_counter();
        let is_rival = |&id: &ClassId| {
            self.classes.get(id).is_some_and(|class| {
                class.first().is_some_and(|(first, _)| first < rank)
                    && could_use(&class.example, nodes, cluster, counter)
            })
        };
        self.to_try.extend(self.hinted.extract_if(.., is_rival));
    }

    /// Takes out the units that may fit now, and returns their keys.
    pub(super) fn wake(&mut self, cluster_state: &mut ClusterState, now: Instant) -> Vec<Name> {
        let mut keys = std::mem::take(&mut self.outdated);
        keys.retain(|key| self.classes.has(key));
        if self.classes.is_empty() {
            self.read = cluster_state.events().position();
            (self.to_offer, self.hinted, self.to_try) = Default::default();
            return keys;
        }
        self.read_events(cluster_state);
        self.offer_nodes(&mut keys, cluster_state);
        if !self.hinted.is_empty() && self.next_period.is_none_or(|due| due <= now) {
            self.next_period = Some(now + HINT_PERIOD);
            self.to_try.extend(std::mem::take(&mut self.hinted));
        }
        for class in std::mem::take(&mut self.to_try) {
            self.try_class(class, &mut keys, cluster_state.cluster());
        }
        keys
    }

    #[cfg(test)]
    pub(super) fn entries(&self) -> usize {
        let Self { classes, to_offer, contended, hinted, to_try, soft_reservations, .. } = self;
        classes.entries()
            + to_offer.len()
            + contended.len()
            + hinted.len()
            + to_try.len()
            + soft_reservations.entries()
    }

    fn read_events(&mut self, cluster_state: &ClusterState) {
        let (cluster, events) = (cluster_state.cluster(), cluster_state.events());
        self.freed.resize(cluster.id_limit(), Freed::default());
        for (position, event) in events.since(self.read).into_iter().flatten() {
            match event {
                ClusterEvent::Freed(name) => {
                    if let Some(id) = cluster.id(name) {
                        self.freed[id].capacity = position;
                        self.to_offer.insert(id, false);
                    }
                }
                ClusterEvent::Preemptible(names) => {
                    for id in names.iter().filter_map(|name| cluster.id(name)) {
                        self.freed[id].victims = position;
                        self.to_offer.entry(id).or_insert(true);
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
            // Other schedulers are promised that a change of topology wakes their units at once.
            if !class.failure.is_conclusive && matches!(event, ClusterEvent::Label(_) | ClusterEvent::Taints)
            {
                self.to_try.push(id);
            } else {
                self.hinted.insert(id);
            }
        }
    }

    fn try_class(&mut self, id: ClassId, keys: &mut Vec<Name>, cluster: &Cluster) {
        let Some(class) = self.classes.get(id).filter(|class| class.is_hinted()) else { return };
        let (unit, demands) = (class.example.clone(), class.demands.clone());
        let is_counted = class.failure.is_conclusive && !demands.is_empty() && !asks_for_reclaimed(&unit);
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

    fn offer_nodes(&mut self, keys: &mut Vec<Name>, cluster_state: &mut ClusterState) {
        let mut offers = BTreeMap::<DemandId, Offer>::new();
        for (id, by_preemption) in std::mem::take(&mut self.to_offer).into_iter().rev() {
            let Freed { capacity, victims } = self.freed.get(id).copied().unwrap_or_default();
            for demand in self.classes.demands().helped_by(id, by_preemption, cluster_state.cluster()) {
                let entry = self.classes.demands().get(demand);
                let preempts = entry.is_some_and(|it| it.demand.preempts_below() > i32::MIN);
                let offer = offers.entry(demand).or_default();
                offer.nodes.push((id, if preempts { capacity.max(victims) } else { capacity }));
            }
        }
        let mut line: BinaryHeap<_> =
            offers.keys().filter_map(|&demand| self.next_class(demand, None)).collect();
        while let Some(Reverse((place, demand))) = line.pop() {
            let (_, class) = place;
            let Some(offer) = offers.get_mut(&demand) else { continue };
            if let Some(promise) = self.find_capacity(class, demand, offer, cluster_state) {
                self.wake_first(class, promise, keys);
            }
            if !offer.nodes.is_empty() {
                line.extend(self.next_class(demand, Some(&place)));
            }
        }
    }

    /// The demand's most urgent class after `last`.
    fn next_class(
        &mut self,
        demand: DemandId,
        last: Option<&(Rank, ClassId)>,
    ) -> Option<Reverse<((Rank, ClassId), DemandId)>> {
        let classes = &self.classes.demands().get(demand)?.classes;
        let next =
            classes.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)).next()?;
        Some(Reverse((next.clone(), demand)))
    }

    /// What to promise the class's first unit, if the offer has something that the class has not yet failed on.
    fn find_capacity(
        &mut self,
        id: ClassId,
        demand: DemandId,
        offer: &mut Offer,
        cluster_state: &mut ClusterState,
    ) -> Option<SoftReservation> {
        let class = self.classes.get(id)?;
        let (unit, failed_at) = (class.example.clone(), class.failure.position);
        let rank = class.first()?.0.clone();
        let promised = |node| self.soft_reservations.ahead_of(&rank, node);
        let (cluster, counter) = cluster_state.with_counter();
        let (mut filters, mut has_existing_anti_affinity, mut promise) = (None, false, None);
        let entry = self.classes.demands().get(demand)?;
        let is_one_pod = entry.demand.count == 1 && entry.demand.counted == entry.demand.least;
        for index in (0..offer.nodes.len()).rev() {
            let ((node, freed_at), least) = (offer.nodes[index], &entry.demand.least);
            if entry.demand.slots(least, &unit, node, promised(node).as_ref(), cluster) == 0 {
                offer.nodes.remove(index);
            } else if freed_at <= failed_at || offer.taken.contains(&(id, node)) {
                continue;
            } else if is_one_pod && entry.demand.total.is_empty() {
                match filters
                    .get_or_insert_with(|| DynamicFilters::of(&unit, cluster, counter))
                    .check(node, cluster)
                {
                    Ok(()) => promise = Some(vec![(node, least.requests.clone())]),
                    Err(failure) => has_existing_anti_affinity |= failure == FilterFailure::Shunned,
                }
                if promise.is_some() && least.is_one_per_node {
                    offer.taken.insert((id, node));
                }
            } else {
                let domain = entry.domain_of(node, cluster);
                if let Some(domain) = domain.as_ref().filter(|domain| !offer.exhausted.contains(*domain)) {
                    promise = entry.reserve_in(domain, &unit, promised, cluster);
                }
                if promise.is_some() || !self.soft_reservations.is_empty() {
                    self.contended.insert(node);
                }
                // Minimum resources are promised to nobody, so the gangs that have them are woken one at a time.
                if promise.is_none() || !entry.demand.total.is_empty() {
                    offer.exhausted.extend(domain);
                    offer.nodes.remove(index);
                }
            }
            if promise.is_some() {
                break;
            }
        }
        if has_existing_anti_affinity {
            self.classes.update_subscription(id, cluster);
        }
        promise
    }

    fn wake_first(&mut self, class: ClassId, promise: SoftReservation, keys: &mut Vec<Name>) {
        let Some(first) = self.classes.get(class).and_then(|class| class.first().cloned()) else { return };
        self.classes.remove(&first.1);
        self.soft_reservations.add(&first, class, promise);
        keys.push(first.1);
    }
}
