//! The scheduling queue: the units that have pods to place, in order.
//!
//! ```text
//!           add_or_update          pop            mark_unschedulable
//!  Inactive ─────────────▶ Active ─────▶ InFlight ──────────────────▶ Unschedulable
//!     ▲                     ▲  ▲  requeue   │                              │ a cluster event
//!     │ deactivate          │  └────────────┤                              │ that could help
//!   (any)                   ├─ BackingOff ◀─┤                              │
//!                           ├─ Yielding ◀───┘                              │
//!                           └──────────────────────────────────────────────┘
//! ```
//!
//! Updating a unit gives it a new generation and makes it active, unless it is backing off. A decision for an older
//! generation then finds nothing in flight. An active unit that is equivalent to an unschedulable one becomes
//! unschedulable too, without going to a scheduler. So does one that is over a limit of its queue.

mod claim;
mod classes;
mod demand;
mod demands;
mod fair_order;
mod hints;
mod next_turn;
mod ordinals;
mod over_limit;
mod soft_reservations;
mod starvation;
mod unschedulable;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_mesh::Backoff;
use ullage_model::{Cluster, Horizon, Name, NodeId, OverLimit, Place, QueueRequest, Unit, Wait};
use ullage_proto::cache::UnitStage;

use self::{claim::Claim, unschedulable::Unschedulable};
pub(crate) use self::{classes::Failure, fair_order::FairOrder, starvation::Starvation};
use crate::{
    cluster_state::ClusterState,
    context::Timeouts,
    flags::BackfillFlags,
    key::{QueueOrder, UnitKey},
    queues::{
        backlog::{Backlog, Waiting},
        tally::Tally,
    },
};

/// A unit is tried again after this long if its scheduler may have reasons that it cannot express in `wake_on`.
const MAX_UNSCHEDULABLE: Duration = Duration::from_secs(60);
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
/// A conflict that no change explains may still be a race, so this many in a row are no reason to back off.
const CONFLICTS_BEFORE_BACKOFF: u32 = 8;
/// How long a unit gives way to a more urgent one, and how many times in a row.
const MAX_YIELDING: Duration = Duration::from_secs(2);
const MAX_YIELDS: u32 = 32;
/// Past this many more urgent units, a unit gives way without checking whether they need its nodes.
const MAX_COMPETITORS: usize = 64;

/// Why a unit goes back to the queue.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Cause {
    /// The unit's decision was dropped for a reason that has nothing to do with the unit.
    Undecided,
    /// The unit's node changed while it was being decided.
    LostRace,
    /// The unit does not fit where it was put, for no reason that is known to be a race.
    Conflict,
    /// The unit's scheduler went away. The first of that scheduler's units may have caused that.
    SchedulerLost { was_first: bool },
    /// A bind, an eviction or a pre-bind step failed, or a decision was invalid.
    Error,
}

/// What is to be done with the most urgent active unit.
pub(crate) enum Next {
    /// A scheduler is to decide it. The node is one that it was woken for.
    Assign { unit: Arc<Unit>, order: QueueOrder, generation: u64, node: Option<NodeId> },
    /// The unit has become unschedulable, because an equivalent unit is or because it is over a limit.
    Unschedulable(Arc<Unit>, Failure),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum QueueStage {
    /// No pod needs placing just now. The entry stays to remember failed attempts.
    #[default]
    Inactive,
    Active,
    /// A scheduler has the unit.
    InFlight,
    Unschedulable {
        until: Option<Instant>,
    },
    BackingOff {
        until: Instant,
    },
    /// The unit becomes active once a more urgent unit has been decided.
    Yielding {
        until: Instant,
    },
}

#[derive(Debug, Default)]
struct Entry {
    /// `None` exactly while inactive.
    queued: Option<(Arc<Unit>, QueueOrder)>,
    /// What the queued unit asks of its queue, if it is in one.
    waiting: Option<Arc<Waiting>>,
    generation: u64,
    stage: QueueStage,
    failures: u32,
    yields: u32,
    has_lost_scheduler: bool,
    /// This generation has had its decision, so the next update counts even if the unit is unchanged.
    is_answered: bool,
    /// The unit has had a decision before. Less urgent units may have been assigned since, and must yield to it.
    has_waited: bool,
    /// The answer for an equivalent unit does not do for this one's next attempt.
    needs_own_decision: bool,
}

/// Holds every unit that has pods to place, in one [`QueueStage`].
#[derive(Debug)]
pub(crate) struct Queue {
    entries: HashMap<UnitKey, Entry>,
    /// How many entries are not inactive.
    len: usize,
    generations: u64,
    // Each of these indexes the entries in some stages, and `move_to` keeps it right.
    active: FairOrder<UnitKey>,
    in_flight: Tally,
    backlog: Backlog,
    /// The units that await a decision, and have had one before.
    retrying: BTreeSet<(QueueOrder, UnitKey)>,
    timers: BTreeSet<(Instant, UnitKey)>,
    unschedulable: Unschedulable,
    /// For a unit that awaits a decision: the units that have yielded to it.
    yielded_to: HashMap<UnitKey, Vec<UnitKey>>,
    starvation: Starvation,
}

impl Queue {
    pub(crate) fn new(timeouts: &Timeouts, backfill: &BackfillFlags) -> Self {
        Self {
            entries: HashMap::default(),
            len: 0,
            generations: 0,
            active: FairOrder::default(),
            in_flight: Tally::default(),
            backlog: Backlog::default(),
            retrying: BTreeSet::new(),
            timers: BTreeSet::new(),
            unschedulable: Unschedulable::default(),
            yielded_to: HashMap::default(),
            starvation: Starvation::new(
                *timeouts,
                if backfill.is_on { backfill.max_reservations.into() } else { 1 },
            ),
        }
    }

    pub(crate) fn starvation(&mut self) -> &mut Starvation {
        &mut self.starvation
    }

    pub(crate) fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    /// How many units have pods to place.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Queues a unit. Returns it if it was not queued in any form before.
    pub(crate) fn add_or_update(
        &mut self,
        unit: Unit,
        order: QueueOrder,
        cluster: &Cluster,
    ) -> Option<Arc<Unit>> {
        let (key, waiting) = (UnitKey::of(&unit), Waiting::of(&unit, cluster));
        let entry = self.entries.entry(key.clone()).or_default();
        if let Some((queued, queued_order)) = &entry.queued {
            if **queued == unit
                && *queued_order == order
                && entry.waiting.as_deref() == waiting.as_ref()
                && !entry.is_answered
            {
                return None;
            }
            if !requests_the_same(queued, &unit) {
                self.starvation.reconsider(&key);
            }
        }
        let (before, unit) = (entry.stage, Arc::new(unit));
        self.deactivate(&key);
        self.generations += 1;
        let entry = self.entries.get_mut(&key)?;
        entry.queued = Some((unit.clone(), order));
        entry.waiting = waiting.map(|waiting| self.backlog.add(waiting));
        entry.generation = self.generations;
        entry.is_answered = false;
        entry.has_waited |= before == QueueStage::InFlight;
        self.move_to(
            &key,
            if matches!(before, QueueStage::BackingOff { .. }) { before } else { QueueStage::Active },
        );
        (before == QueueStage::Inactive).then_some(unit)
    }

    /// The unit in flight has had its decision, and is to be scheduled again after its next update.
    pub(crate) fn mark_answered(&mut self, key: &UnitKey) {
        if let Some(entry) = self.entries.get_mut(key) {
            entry.is_answered = true;
        }
    }

    /// An active unit is not tried until its next update, whatever happens in the cluster.
    pub(crate) fn defer_until_update(&mut self, key: &UnitKey) {
        if self.entries.get(key).is_some_and(|entry| entry.stage == QueueStage::Active) {
            self.move_to(key, QueueStage::Unschedulable { until: None });
            self.mark_answered(key);
        }
    }

    pub(crate) fn deactivate(&mut self, key: &UnitKey) {
        self.move_to(key, QueueStage::Inactive);
    }

    pub(crate) fn remove(&mut self, key: &UnitKey) {
        self.deactivate(key);
        self.entries.remove(key);
    }

    /// Whether [`pop`](Self::pop) has anything to give.
    pub(crate) fn can_pop(&self, only_partial_gangs: bool) -> bool {
        if only_partial_gangs { self.active.has_partially_bound() } else { !self.active.is_empty() }
    }

    pub(crate) fn pop(&mut self, cluster: &ClusterState) -> Option<Next> {
        let (order, key) = self.active.first(cluster.queues(), &self.in_flight)?.clone();
        let needs_own_decision = std::mem::take(&mut self.entries.get_mut(&key)?.needs_own_decision);
        let entry = self.entries.get(&key)?;
        let (unit, generation) = (entry.queued.as_ref()?.0.clone(), entry.generation);
        if !needs_own_decision
            && let Some(failure) = self.unschedulable.add_if_equivalent(&unit, &order, cluster)
        {
            self.move_to(&key, QueueStage::Unschedulable { until: None });
            return Some(Next::Unschedulable(unit, failure));
        }
        if let Some(request) = entry.request() {
            if let Some(over) = hopeless_limit(&unit, request, cluster) {
                let wait = Wait { message: over.to_string(), wake_on_room: true, ..Wait::default() }.into();
                let position = cluster.events().position();
                let failure = Failure { wait, is_cacheable: true, is_over_limit: true, position };
                self.unschedulable.add(&unit, &order, failure.clone(), cluster);
                self.move_to(&key, QueueStage::Unschedulable { until: None });
                return Some(Next::Unschedulable(unit, failure));
            }
            self.in_flight.add(&key, request, cluster.queues());
        }
        self.move_to(&key, QueueStage::InFlight);
        Some(Next::Assign {
            unit,
            order,
            generation,
            node: self.unschedulable.woken_for(&key).first().copied(),
        })
    }

    /// Undoes [`pop`](Self::pop) for a unit that no scheduler is free to take.
    pub(crate) fn put_back(&mut self, key: &UnitKey) {
        if let Some(entry) = self.entries.get_mut(key) {
            (entry.has_waited, entry.needs_own_decision) = (true, true);
            self.move_to(key, QueueStage::Active);
        }
    }

    /// The unit, if this generation of it is with a scheduler.
    pub(crate) fn in_flight(&self, key: &UnitKey, generation: u64) -> Option<Arc<Unit>> {
        let entry = self
            .entries
            .get(key)
            .filter(|e| e.stage == QueueStage::InFlight && e.generation == generation)?;
        Some(entry.queued.as_ref()?.0.clone())
    }

    pub(crate) fn order(&self, key: &UnitKey) -> Option<&QueueOrder> {
        Some(&self.entries.get(key)?.queued.as_ref()?.1)
    }

    /// Each unit that has pods to place, in no order.
    pub(crate) fn orders(&self) -> impl Iterator<Item = (&QueueOrder, &UnitKey)> {
        self.entries.iter().filter_map(|(key, entry)| Some((&entry.queued.as_ref()?.1, key)))
    }

    pub(crate) fn find(&self, key: &UnitKey) -> Option<(&Unit, UnitStage)> {
        let entry = self.entries.get(key)?;
        let stage = match entry.stage {
            QueueStage::Inactive => return None,
            QueueStage::Active | QueueStage::Yielding { .. } => UnitStage::Queued,
            QueueStage::InFlight => UnitStage::Deciding,
            QueueStage::Unschedulable { .. } => UnitStage::Parked,
            QueueStage::BackingOff { .. } => UnitStage::BackingOff,
        };
        Some((&entry.queued.as_ref()?.0, stage))
    }

    /// The unit and the answer for it, if it is unschedulable.
    pub(crate) fn failure_of(&self, key: &UnitKey) -> Option<(Arc<Unit>, Failure)> {
        Some((self.entries.get(key)?.queued.as_ref()?.0.clone(), self.unschedulable.failure_of(key)?.clone()))
    }

    /// Returns the starving unit that has become a candidate for a turn, or that no longer is one.
    pub(crate) fn next_starving(&mut self, cluster: &ClusterState, now: Instant) -> Option<UnitKey> {
        let find = |key: &UnitKey| {
            let entry = self.entries.get(key)?;
            Some((&*entry.queued.as_ref()?.0, entry.waiting.as_ref()))
        };
        let is_too_large = |key: &UnitKey| {
            find(key).is_some_and(|(unit, _)| unit.specs().all(|spec| cluster.exceeds_every_node(spec)))
        };
        self.starvation.next_candidate(cluster.events().capacity_changes(), now, is_too_large, |choice| {
            if cluster.queues().is_empty() {
                starvation::by_priority(choice)
            } else {
                next_turn::by_standing(choice, find, cluster)
            }
        })
    }

    /// The most urgent of the unschedulable units that wait for the same capacity, for each such group, in order.
    pub(crate) fn first_of_each_demand(&self) -> BTreeSet<(&QueueOrder, &UnitKey)> {
        self.unschedulable.first_of_each_demand().map(|(order, key)| (order, key)).collect()
    }

    /// A scheduler is to decide an unschedulable unit again, even if equivalent ones stay so.
    pub(crate) fn decide_again(&mut self, key: &UnitKey) {
        if let Some(entry) =
            self.entries.get_mut(key).filter(|it| matches!(it.stage, QueueStage::Unschedulable { .. }))
        {
            entry.needs_own_decision = true;
            self.move_to(key, QueueStage::Active);
        }
    }

    /// Whether the unit is with a scheduler, or waits only for one to be free.
    pub(crate) fn awaits_decision(&self, key: &UnitKey) -> bool {
        self.entries.get(key).is_some_and(|entry| entry.stage.awaits_decision())
    }

    /// The unit has been bound or found unschedulable, so its next failure is its first.
    pub(crate) fn reset_backoff(&mut self, key: &UnitKey) {
        if let Some(entry) = self.entries.get_mut(key) {
            (entry.failures, entry.yields, entry.has_lost_scheduler) = (0, 0, false);
        }
    }

    pub(crate) fn requeue(&mut self, key: &UnitKey, cause: Cause, now: Instant) {
        // Several members of one commit may be denied, which is one failure.
        let entry =
            self.entries.get_mut(key).filter(|entry| !matches!(entry.stage, QueueStage::BackingOff { .. }));
        let Some(entry) = entry else { return };
        entry.has_waited = true;
        let least_failures = match cause {
            Cause::Undecided | Cause::LostRace => None,
            Cause::Conflict => Some(0),
            Cause::SchedulerLost { was_first } => {
                // A partially bound gang would lose its capacity to other units during a backoff.
                let may_have_caused_it =
                    was_first && entry.queued.as_ref().is_some_and(|(_, order)| !order.is_partially_bound());
                (std::mem::replace(&mut entry.has_lost_scheduler, true) || may_have_caused_it)
                    .then_some(CONFLICTS_BEFORE_BACKOFF)
            }
            Cause::Error => Some(CONFLICTS_BEFORE_BACKOFF),
        };
        let mut stage = QueueStage::Active;
        if let Some(least) = least_failures {
            entry.failures = entry.failures.max(least).saturating_add(1);
            if let Some(earlier) = entry.failures.checked_sub(CONFLICTS_BEFORE_BACKOFF + 1) {
                stage = QueueStage::BackingOff { until: now + BACKOFF.delay(earlier) };
            }
        }
        self.move_to(key, stage);
    }

    /// For a unit that is in flight. The next [`wake`](Self::wake) shows it the events that it has missed.
    pub(crate) fn mark_unschedulable(
        &mut self,
        key: &UnitKey,
        failure: Failure,
        cluster: &ClusterState,
        now: Instant,
    ) {
        self.reset_backoff(key);
        let Some((unit, order)) = self.entries.get(key).and_then(|entry| entry.queued.as_ref()) else {
            return;
        };
        let longest = (!failure.is_cacheable).then_some(MAX_UNSCHEDULABLE);
        let until = failure.wait.retry_after.into_iter().chain(longest).min().map(|time| now + time);
        if self.unschedulable.add(unit, order, failure, cluster) {
            self.move_to(key, QueueStage::Unschedulable { until });
        } else {
            self.requeue(key, Cause::Undecided, now);
        }
    }

    /// Activates the units whose time is up, and those that the events since the last call could help.
    pub(crate) fn wake(&mut self, cluster: &mut ClusterState, now: Instant) {
        while let Some((_, key)) = self.timers.first().filter(|(until, _)| *until <= now).cloned() {
            self.move_to(&key, QueueStage::Active);
        }
        for key in self.unschedulable.wake(cluster, now) {
            self.move_to(&key, QueueStage::Active);
        }
    }

    /// Activates every unschedulable unit, as schedulers may now answer differently.
    pub(crate) fn wake_all(&mut self) {
        for key in Vec::from_iter(self.unschedulable.keys().cloned()) {
            self.move_to(&key, QueueStage::Active);
        }
    }

    /// Takes a unit in flight back if a more urgent one, which was waiting when it was assigned, needs the nodes of `place`.
    /// Says whether it did.
    pub(crate) fn yield_if_contended(
        &mut self,
        key: &UnitKey,
        place: &Place,
        cluster: &mut ClusterState,
        now: Instant,
    ) -> bool {
        let Some(Entry { queued: Some((unit, order)), yields: yields @ ..MAX_YIELDS, .. }) =
            self.entries.get(key)
        else {
            return false;
        };
        let nodes = place.placements.iter().filter_map(|placement| cluster.id(&placement.node));
        let nodes = Vec::from_iter(BTreeSet::from_iter(nodes));
        let (order, claim) = (order.clone(), Claim::of(unit, place, cluster));
        if let Some(queue) = unit.queue().filter(|_| *yields == 0 && claim != Claim::OwnNomination) {
            self.unschedulable.try_preemptors_for_limit(&order, queue, cluster);
        }
        self.unschedulable.try_at_once(&order, &nodes, cluster);
        self.wake(cluster, now);
        let Some(competitor) = self
            .competitor_for(key, &order, claim, &nodes, cluster)
            .or_else(|| self.rival_queue_for(key, &nodes, cluster).filter(|_| claim != Claim::OwnNomination))
        else {
            return false;
        };
        if let Some(entry) = self.entries.get_mut(key) {
            entry.yields += 1;
            entry.has_waited = true;
        }
        // The unit waits for its competitor. Otherwise it would be decided first again, and take the same nodes.
        self.yielded_to.entry(competitor).or_default().push(key.clone());
        self.move_to(key, QueueStage::Yielding { until: now + MAX_YIELDING });
        true
    }

    /// A unit of another queue that was woken for one of `nodes`, and is to be decided first.
    fn rival_queue_for(
        &self,
        key: &UnitKey,
        nodes: &[NodeId],
        cluster: &mut ClusterState,
    ) -> Option<UnitKey> {
        let (ours, woken_for) = (self.entries.get(key)?.request()?, self.unschedulable.woken_for(key));
        let (cluster, counter) = cluster.with_counter();
        let is_rival = |(id, other): &(NodeId, &UnitKey)| {
            let entry =
                self.entries.get(*other).filter(|it| !matches!(it.stage, QueueStage::Yielding { .. }));
            let Some((theirs, (unit, _))) = entry.and_then(|it| it.request().zip(it.queued.as_ref())) else {
                return false;
            };
            if theirs.queue == ours.queue {
                false
            } else if woken_for.contains(id) {
                // Should that unit not fit, a more urgent and larger one of this queue gets the node.
                true
            } else {
                // Units that were woken together may swap their nodes.
                !cluster.queues().goes_before(ours, theirs)
                    && (woken_for.is_empty() || demand::depends_on(unit, nodes, 0, cluster, counter))
            }
        };
        let earlier = |&id: &NodeId| {
            self.unschedulable.woken_on(id).take_while(|other| *other != key).map(move |other| (id, other))
        };
        nodes.iter().flat_map(earlier).take(MAX_COMPETITORS).find(is_rival).map(|(_, other)| other.clone())
    }

    fn competitor_for(
        &self,
        key: &UnitKey,
        order: &QueueOrder,
        claim: Claim,
        nodes: &[NodeId],
        cluster: &mut ClusterState,
    ) -> Option<UnitKey> {
        // Priority and age order only the units of one queue.
        let queue_of = |key: &UnitKey| Some(&self.entries.get(key)?.request()?.queue);
        let is_comparable =
            |other: &UnitKey| queue_of(other).is_none_or(|theirs| Some(theirs) == queue_of(key));
        let ahead = self
            .retrying
            .iter()
            .take_while(|(other, _)| other < order)
            .take(MAX_COMPETITORS * MAX_COMPETITORS);
        let (cluster, counter) = cluster.with_counter();
        let competitors =
            ahead.filter(|other| claim.concerns(order, other, cluster) && is_comparable(&other.1));
        let mut ahead = 0;
        for (index, (_, competitor)) in competitors.enumerate() {
            let (unit, _) = self.find(competitor)?;
            // Nodes that the competitor was woken for count even if it could go elsewhere: other woken units need them then.
            let is_reserved =
                self.unschedulable.woken_for(competitor).iter().any(|id| nodes.binary_search(id).is_ok());
            if is_reserved
                || index == MAX_COMPETITORS
                || claim != Claim::OwnNomination && self.takes_limit_from(key, competitor, cluster)
                || demand::depends_on(unit, nodes, ahead, cluster, counter)
            {
                return Some(competitor.clone());
            }
            ahead += unit.members.len();
        }
        None
    }

    /// Whether placing the unit would put `other` over a limit, or make the unit its victim for one.
    fn takes_limit_from(&self, key: &UnitKey, other: &UnitKey, cluster: &Cluster) -> bool {
        let entry = |key| self.entries.get(key).and_then(|it| Some((&it.queued.as_ref()?.0, it.request()?)));
        let Some(((own, ours), (unit, theirs))) = entry(key).zip(entry(other)) else { return false };
        let taken = |_: &Name, resource: &Name| ours.amounts.get(resource).unwrap_or(0);
        match unit.check_limits(theirs, Horizon::Now, cluster) {
            Ok(()) => unit.check_limits_beside(theirs, Horizon::Now, taken, cluster).is_err(),
            Err(over) => unit.may_preempt(own.priority) && unit.may_preempt_for_limit(&over, cluster),
        }
    }

    /// Does nothing to a unit that has no pods to place.
    fn move_to(&mut self, key: &UnitKey, stage: QueueStage) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        let Some((_, order)) = &entry.queued else { return };
        let position = (order.clone(), key.clone());
        let before = std::mem::replace(&mut entry.stage, stage);
        match before {
            QueueStage::Inactive => self.len += 1,
            QueueStage::Active => self.active.remove(&position, entry.request()),
            QueueStage::Unschedulable { .. } => self.unschedulable.remove(key),
            QueueStage::InFlight => {
                self.in_flight.remove(key).into_iter().for_each(|it| self.active.reconsider(it))
            }
            QueueStage::BackingOff { .. } | QueueStage::Yielding { .. } => {}
        }
        if let Some(until) = before.until() {
            self.timers.remove(&(until, key.clone()));
        }
        if let Some(until) = stage.until() {
            self.timers.insert((until, key.clone()));
        }
        entry.has_waited |= matches!(stage, QueueStage::Unschedulable { .. });
        if !stage.awaits_decision() {
            self.retrying.remove(&position);
            self.unschedulable.end_soft_reservation(key);
        } else if entry.has_waited {
            self.retrying.insert(position.clone());
        }
        match stage {
            QueueStage::Inactive => {
                entry.queued = None;
                if let Some(waiting) = entry.waiting.take() {
                    self.backlog.remove(&waiting);
                }
                self.len -= 1;
            }
            QueueStage::Active => self.active.insert(position, entry.request()),
            _ => {}
        }
        if !stage.awaits_decision() {
            for other in self.yielded_to.remove(key).unwrap_or_default() {
                if self.entries.get(&other).is_some_and(|it| matches!(it.stage, QueueStage::Yielding { .. }))
                {
                    self.move_to(&other, QueueStage::Active);
                }
            }
        }
    }
}

impl Entry {
    fn request(&self) -> Option<&QueueRequest> {
        Some(&self.waiting.as_ref()?.minimum)
    }
}

/// The limit that the unit is over, unless a scheduler could preempt or reserve to get it within that.
fn hopeless_limit(unit: &Unit, request: &QueueRequest, cluster: &Cluster) -> Option<OverLimit> {
    let over = unit.check_limits(request, Horizon::Now, cluster).err()?;
    let may_reserve = unit.is_starving && !cluster.queues().is_too_large(request);
    (!may_reserve && !unit.may_preempt_for_limit(&over, cluster)).then_some(over)
}

fn requests_the_same(a: &Unit, b: &Unit) -> bool {
    (&a.members, &a.needed, &a.affinity, &a.min_resources)
        == (&b.members, &b.needed, &b.affinity, &b.min_resources)
}

impl QueueStage {
    fn awaits_decision(self) -> bool {
        matches!(self, Self::Active | Self::InFlight | Self::Yielding { .. })
    }

    /// When the stage ends by itself.
    fn until(self) -> Option<Instant> {
        match self {
            Self::Unschedulable { until } => until,
            Self::BackingOff { until } | Self::Yielding { until } => Some(until),
            Self::Inactive | Self::Active | Self::InFlight => None,
        }
    }
}
