//! Chooses the unschedulable units that the cluster's events could help.
//!
//! Freed capacity is matched with them in order. Each unit that is woken has a soft reservation until it is decided, so
//! no more are woken than could fit, and what it leaves is then matched again. Any other event wakes one unit of each
//! class that it may help, and more only as those are placed.
//!
//! With queues, the order follows their use, and no more units are woken than their limits could hold. What a unit may
//! take back depends on every other queue, so the classes that may are simply tried again as the cluster changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_model::{Cluster, FilterFailure, Name, NodeId, Unit};

use super::{
    classes::{ClassId, Classes, Failure},
    demand::{DynamicFilters, could_use},
    demands::{DemandId, Domain},
    fair_order::FairOrder,
    hints::asks_for_reclaimed,
    over_limit::OverLimits,
    soft_reservations::{SoftReservation, SoftReservations},
};
use crate::{
    cluster_state::{ClusterState, events::ClusterEvent},
    key::{QueueOrder, UnitKey},
    queues::tally::Tally,
};

/// Pods come and go all the time, so the units that wait for other pods are woken no more often than this.
const HINT_PERIOD: Duration = Duration::from_millis(500);
/// So many classes are tried in each period for what they may take back. Those that were tried least lately go first.
const MAX_RETRIED: usize = 64;
/// So many units are woken at once for what their limits have left. More follow as those are decided.
const MAX_WITHIN_LIMITS: usize = 256;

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
    /// What the units that have a soft reservation ask of their queues.
    woken: Tally,
    over_limits: OverLimits,
    next_retry: Option<Instant>,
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
        let (is_over_limit, position) = (failure.is_over_limit, failure.position);
        let id = self.classes.add(unit, order, failure, cluster);
        if let Some(class) = self.classes.get(id).filter(|class| class.failure.position == position) {
            class.waits_for_limit = is_over_limit;
        }
        if is_over_limit && let Some(queue) = unit.queue() {
            // The limit may have had enough left again since the decision.
            self.over_limits.add(queue.clone(), id);
            self.over_limits.release(queue.clone());
        }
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

    /// In no order, and with repeats.
    pub(super) fn first_of_each_demand(&self) -> impl Iterator<Item = &(QueueOrder, UnitKey)> {
        self.classes.first_of_each_demand()
    }

    /// The nodes that the unit was woken for.
    pub(super) fn woken_for(&self, key: &UnitKey) -> &[NodeId] {
        self.soft_reservations.nodes_of(key)
    }

    /// The units that were woken for the node, in that order.
    pub(super) fn woken_on(&self, id: NodeId) -> impl Iterator<Item = &UnitKey> {
        self.soft_reservations.units_on(id)
    }

    /// Why the unit is unschedulable, if it is.
    pub(super) fn failure_of(&self, key: &UnitKey) -> Option<&Failure> {
        self.classes.failure_of(key)
    }

    /// The unit has been decided or is gone. If it was woken, the nodes that it was woken for are matched again.
    pub(super) fn end_soft_reservation(&mut self, key: &UnitKey) {
        let Some((class, nodes)) = self.soft_reservations.remove(key) else { return };
        if let Some(queue) = self.woken.remove(key) {
            self.over_limits.release(queue);
        }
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

    /// A unit of this rank is about to take some of its queue's limits. The classes of a higher priority that could
    /// preempt to get within those are tried at the next [`wake`](Self::wake), or it would be their first victim.
    pub(super) fn try_preemptors_for_limit(
        &mut self,
        order: &QueueOrder,
        queue: &Name,
        cluster: &ClusterState,
    ) {
        for id in self.over_limits.above(queue, cluster.queues()) {
            if let Some(class) = self.classes.get(id)
                && class.example.queue() == Some(queue)
                && class.first().is_some_and(|(first, _)| first.priority() > order.priority())
                && class.may_gain_by_queue(cluster)
            {
                class.hinted = cluster.events().position();
                self.to_try.push(id);
            }
        }
    }

    /// Takes out the units that may fit now, and returns their keys.
    pub(super) fn wake(&mut self, cluster: &mut ClusterState, now: Instant) -> Vec<UnitKey> {
        let mut keys = std::mem::take(&mut self.outdated);
        keys.retain(|key| self.classes.has(key));
        if self.classes.is_empty() {
            self.read = cluster.events().position();
            (self.freed_nodes_to_match, self.hinted, self.to_try, self.over_limits) = Default::default();
            return keys;
        }
        self.read_events(cluster);
        self.match_freed_nodes(&mut keys, cluster);
        if !cluster.queues().is_empty() {
            self.match_limits(&mut keys, cluster);
            if self.next_retry.is_none_or(|due| due <= now) {
                self.next_retry = Some(now + HINT_PERIOD);
                self.hint_by_queues(cluster);
            }
        }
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

    /// Hints the classes whose queues may give them more than when they last failed.
    fn hint_by_queues(&mut self, cluster: &ClusterState) {
        let position = cluster.events().position();
        let (mut hopeful, mut known) = (Vec::new(), HashMap::default());
        for (id, class) in self.classes.iter_mut() {
            let checked = class.failure.position.max(class.queues_checked);
            let Some(request) = class.request.as_ref().filter(|_| checked < position) else { continue };
            let unit = &class.example;
            // Jobs have labels of their own, so thousands of classes may ask the same of a few queues.
            let may_gain = if cluster.queues().of_reservation(&unit.key).is_some() {
                class.may_gain_by_queue(cluster)
            } else {
                let terms = (
                    request.clone(),
                    unit.priority,
                    unit.victims_below(),
                    unit.precedence,
                    unit.is_take_back_paused(),
                );
                *known.entry(terms).or_insert_with(|| class.may_gain_by_queue(cluster))
            };
            if may_gain || !class.waits_for_limit && cluster.queues().has_pool_limits(&request.queue) {
                hopeful.push((checked, id));
            } else {
                class.queues_checked = position;
            }
        }
        hopeful.sort_unstable();
        for (_, id) in hopeful.into_iter().take(MAX_RETRIED) {
            if let Some(class) = self.classes.get(id) {
                (class.hinted, class.queues_checked) = (position, position);
                self.to_try.push(id);
            }
        }
    }

    fn try_class(&mut self, id: ClassId, keys: &mut Vec<UnitKey>, cluster: &Cluster) {
        let Some(class) = self.classes.get(id).filter(|class| class.is_hinted()) else { return };
        if class.may_gain_by_queue(cluster) || self.could_fit(id, cluster) {
            self.wake_first(id, Vec::new(), keys, cluster);
        } else if let Some(class) = self.classes.get(id) {
            // Capacity must be freed first, and that wakes it.
            class.hinted = 0;
        }
    }

    /// False only if no node has the capacity, even once pods of a lower priority have gone.
    fn could_fit(&mut self, id: ClassId, cluster: &Cluster) -> bool {
        let Some(class) = self.classes.get(id) else { return false };
        let (unit, demands) = (class.example.clone(), class.demands.clone());
        let is_counted = class.failure.is_cacheable && !demands.is_empty() && !asks_for_reclaimed(&unit);
        let could_fit = |&demand: &DemandId| {
            self.classes.demands().get(demand).is_some_and(|it| it.could_fit(&unit, cluster))
        };
        !is_counted || demands.iter().any(could_fit)
    }

    /// Says whether the class is over a limit, and if so has it wait for that.
    fn hold_for_limit(&mut self, id: ClassId, cluster: &Cluster) -> bool {
        let Some(class) = self.classes.get(id) else { return false };
        // Less urgent units of its own queue do not keep it asleep. They yield to it.
        let first = class.first().zip(class.example.queue());
        let is_ahead =
            first.is_some_and(|((order, _), queue)| self.soft_reservations.has_any_behind(order, queue));
        let beside = if is_ahead { &Tally::default() } else { &self.woken };
        let Some(over) = class.over_limit(beside, cluster) else { return false };
        class.waits_for_limit = true;
        self.over_limits.add(over.queue, id);
        true
    }

    /// Wakes the units for which their limits now have enough left.
    fn match_limits(&mut self, keys: &mut Vec<UnitKey>, cluster: &Cluster) {
        let mut by_order = FairOrder::default();
        for id in self.over_limits.take_due(cluster.queues()) {
            if self.classes.get(id).is_some_and(|class| class.waits_for_limit)
                && !self.hold_for_limit(id, cluster)
            {
                self.enter(id, (), &mut by_order);
            }
        }
        let most = keys.len() + MAX_WITHIN_LIMITS;
        while let Some((_, (id, ()))) = by_order.pop(cluster.queues(), &self.woken) {
            if self.hold_for_limit(id, cluster) {
                continue;
            }
            let could_fit = self.could_fit(id, cluster);
            let Some(class) = self.classes.get(id) else { continue };
            if keys.len() >= most {
                // The empty key is due whenever any woken unit has been decided.
                self.over_limits.add(Name::default(), id);
            } else if could_fit {
                self.wake_first(id, Vec::new(), keys, cluster);
                self.enter(id, (), &mut by_order);
            } else if class.failure.is_over_limit {
                // One unit is tried, so that the class shows why it waits now.
                self.over_limits.add(Name::default(), id);
                self.wake_first(id, Vec::new(), keys, cluster);
            } else {
                class.waits_for_limit = false;
            }
        }
    }

    /// Puts the class in `by_order`, at the place of its first unit.
    fn enter<T: Ord>(&mut self, id: ClassId, with: T, by_order: &mut FairOrder<(ClassId, T)>) {
        if let Some(class) = self.classes.get(id)
            && let Some((order, _)) = class.first()
        {
            by_order.insert((order.clone(), (id, with)), class.request.as_ref());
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
        let mut by_order = FairOrder::default();
        for &demand in by_demand.keys() {
            self.enter_next_class(demand, None, &mut by_order);
        }
        while let Some((order, (class, demand))) = by_order.pop(cluster.queues(), &self.woken) {
            let Some(freed_nodes) = by_demand.get_mut(&demand) else { continue };
            if !self.hold_for_limit(class, cluster)
                && let Some(reservation) = self.find_capacity(class, demand, freed_nodes, cluster)
            {
                self.wake_first(class, reservation, keys, cluster);
            }
            if !freed_nodes.nodes.is_empty() {
                self.enter_next_class(demand, Some(&(order, class)), &mut by_order);
            }
        }
    }

    /// Puts the demand's most urgent class after `last` in `by_order`.
    fn enter_next_class(
        &mut self,
        demand: DemandId,
        last: Option<&(QueueOrder, ClassId)>,
        by_order: &mut FairOrder<(ClassId, DemandId)>,
    ) {
        let after = (last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        if let Some(&(_, next)) =
            self.classes.demands().get(demand).and_then(|it| it.classes.range(after).next())
        {
            self.enter(next, demand, by_order);
        }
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
        let reserved = |node| self.soft_reservations.ahead_of(&order, unit.queue(), node);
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
                if entry.demand.ends_too_late(&unit, node, reserved(node).as_ref(), cluster) {
                    continue;
                }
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

    fn wake_first(
        &mut self,
        id: ClassId,
        reservation: SoftReservation,
        keys: &mut Vec<UnitKey>,
        cluster: &Cluster,
    ) {
        let Some(class) = self.classes.get(id) else { return };
        let Some(first) = class.first().cloned() else { return };
        // A unit that has a reservation counts as use already.
        if let Some(request) =
            class.request.as_ref().filter(|_| cluster.queues().of_reservation(&first.1).is_none())
        {
            self.woken.add(&first.1, request, cluster.queues());
        }
        self.soft_reservations.add(&first, (id, class.example.queue()), reservation);
        self.classes.remove(&first.1);
        keys.push(first.1);
    }
}
