//! The units that wait to be placed, in order.
//!
//! ```text
//!          offer            pop               park
//!  Idle ──────────▶ Ready ───────▶ Assigned ───────▶ Unschedulable
//!   ▲                ▲ ▲  requeue     │                    │ an event that could help
//!   │ suspend        │ └──────────────┤                    │
//!  (any)             ├── BackingOff ◀─┤                    │
//!                    ├── Yielding ◀───┘                    │
//!                    └─────────────────────────────────────┘
//! ```
//!
//! Offering a unit that differs from the one queued gives it a new generation and makes it ready, unless it
//! is backing off. A decision for an older generation then finds nothing assigned. A ready unit that is like an
//! unschedulable one joins it without being assigned.

mod classes;
mod demand;
mod demands;
mod hints;
mod ordinals;
mod soft_reservations;
mod starvation;
mod unschedulable;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_model::{Name, NodeId, Unit};
use ullage_proto::cache::UnitStage;

use self::unschedulable::Unschedulable;
pub(super) use self::{classes::Failure, starvation::Starvation};
use crate::state::{ClusterState, store::Rank};

/// A safety net for a scheduler whose reasons to wait are beyond what it can say in `wake_on`.
const MAX_UNSCHEDULABLE: Duration = Duration::from_secs(60);
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// A conflict that no change explains may still be a race, so this many in a row are no reason to back off.
const FREE_CONFLICTS: u32 = 8;
/// A unit gives way to more urgent ones for so long at a time, so many times in a row, and to so many of them at once.
const MAX_YIELDING: Duration = Duration::from_secs(2);
const MAX_YIELDS: u32 = 32;
const MAX_RIVALS: usize = 64;

/// Why an assigned unit goes back to the queue.
#[derive(Clone, Copy)]
pub(super) enum Cause {
    /// Its decision was not judged on its merits.
    Undecided,
    /// Its node changed while it was being decided.
    LostRace,
    /// It does not fit where it was put, for no reason that is known to be a race.
    Conflict,
    /// Its scheduler went away, which the unit that it was working on may have caused.
    SchedulerLost { was_first: bool },
    /// A bind or an eviction was denied, or a decision made no sense.
    Fault,
}

/// What is to be done with the most urgent ready unit.
pub(super) enum Next {
    /// A scheduler is to decide it. The node is one that it was woken for.
    Assign { unit: Arc<Unit>, rank: Rank, generation: u64, node: Option<NodeId> },
    /// It has become unschedulable, since a like unit is.
    Known(Arc<Unit>, Failure),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    /// No pod needs placing just now. The entry stays to remember failed attempts.
    #[default]
    Idle,
    Ready,
    Assigned,
    Unschedulable {
        until: Option<Instant>,
    },
    BackingOff {
        until: Instant,
    },
    /// It is ready once a more urgent unit has been decided.
    Yielding {
        until: Instant,
    },
}

#[derive(Default)]
struct Entry {
    /// `None` exactly while idle.
    work: Option<(Arc<Unit>, Rank)>,
    generation: u64,
    stage: Stage,
    failures: u32,
    yields: u32,
    has_lost_scheduler: bool,
    /// It has been through a decision, so units that were assigned before its present turn came after its first.
    has_waited: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    entries: HashMap<Name, Entry>,
    active: usize,
    generations: u64,
    // Each of these indexes the entries in some stages, and `move_to` keeps it right.
    ready: BTreeSet<(Rank, Name)>,
    /// In play, and have waited before.
    retrying: BTreeSet<(Rank, Name)>,
    timers: BTreeSet<(Instant, Name)>,
    unschedulable: Unschedulable,
    /// By the key of a unit in play: those that have yielded to it.
    yielded_to: HashMap<Name, Vec<Name>>,
}

impl Queue {
    /// How many units have pods to place.
    pub(super) fn len(&self) -> usize {
        self.active
    }

    /// Queues a unit. Returns it if it was not queued in any form before.
    pub(super) fn offer(&mut self, unit: Unit, rank: Rank) -> Option<Arc<Unit>> {
        let key = unit.key.clone();
        let entry = self.entries.entry(key.clone()).or_default();
        if entry.work.as_ref().is_some_and(|(queued, queued_rank)| **queued == unit && *queued_rank == rank) {
            return None;
        }
        let (before, unit) = (entry.stage, Arc::new(unit));
        self.suspend(&key);
        self.generations += 1;
        let entry = self.entries.get_mut(&key)?;
        (entry.work, entry.generation) = (Some((unit.clone(), rank)), self.generations);
        entry.has_waited |= before == Stage::Assigned;
        self.move_to(&key, if matches!(before, Stage::BackingOff { .. }) { before } else { Stage::Ready });
        (before == Stage::Idle).then_some(unit)
    }

    pub(super) fn suspend(&mut self, key: &Name) {
        self.move_to(key, Stage::Idle);
    }

    pub(super) fn remove(&mut self, key: &Name) {
        self.suspend(key);
        self.entries.remove(key);
    }

    /// Whether [`pop`](Self::pop) has anything to give.
    pub(super) fn has_ready(&self, only_repairs: bool) -> bool {
        self.ready.first().is_some_and(|(rank, _)| !(only_repairs && rank.is_ordinary))
    }

    pub(super) fn pop(&mut self, cluster_state: &ClusterState) -> Option<Next> {
        let (rank, key) = self.ready.first()?.clone();
        let entry = self.entries.get(&key)?;
        let (unit, generation) = (entry.work.as_ref()?.0.clone(), entry.generation);
        if let Some(failure) = self.unschedulable.add_if_like(&unit, &rank, cluster_state.cluster()) {
            self.move_to(&key, Stage::Unschedulable { until: None });
            return Some(Next::Known(unit, failure));
        }
        self.move_to(&key, Stage::Assigned);
        Some(Next::Assign {
            unit,
            rank,
            generation,
            node: self.unschedulable.woken_for(&key).first().copied(),
        })
    }

    /// The unit, if this generation of it is with a scheduler.
    pub(super) fn assigned(&self, key: &Name, generation: u64) -> Option<Arc<Unit>> {
        let entry =
            self.entries.get(key).filter(|e| e.stage == Stage::Assigned && e.generation == generation)?;
        Some(entry.work.as_ref()?.0.clone())
    }

    pub(super) fn rank(&self, key: &Name) -> Option<&Rank> {
        Some(&self.entries.get(key)?.work.as_ref()?.1)
    }

    /// Each unit that has pods to place, in no order.
    pub(super) fn ranks(&self) -> impl Iterator<Item = (&Rank, &Name)> {
        self.entries.iter().filter_map(|(key, entry)| Some((&entry.work.as_ref()?.1, key)))
    }

    pub(super) fn find(&self, key: &str) -> Option<(&Unit, UnitStage)> {
        let entry = self.entries.get(key)?;
        let stage = match entry.stage {
            Stage::Idle => return None,
            Stage::Ready | Stage::Yielding { .. } => UnitStage::Queued,
            Stage::Assigned => UnitStage::Deciding,
            Stage::Unschedulable { .. } => UnitStage::Parked,
            Stage::BackingOff { .. } => UnitStage::BackingOff,
        };
        Some((&entry.work.as_ref()?.0, stage))
    }

    /// The unit is with a scheduler, or waits only for its turn with one.
    pub(super) fn awaits_decision(&self, key: &Name) -> bool {
        self.entries.get(key).is_some_and(|entry| entry.stage.awaits_decision())
    }

    #[cfg(test)]
    pub(super) fn entries(&self) -> usize {
        let Self { entries, ready, retrying, timers, unschedulable, yielded_to, active, generations: _ } =
            self;
        entries.len()
            + ready.len()
            + retrying.len()
            + timers.len()
            + unschedulable.entries()
            + yielded_to.len()
            + active
    }

    /// The unit has been bound or found unschedulable, so its next failure is its first.
    pub(super) fn reset_backoff(&mut self, key: &Name) {
        if let Some(entry) = self.entries.get_mut(key) {
            (entry.failures, entry.yields, entry.has_lost_scheduler) = (0, 0, false);
        }
    }

    pub(super) fn requeue(&mut self, key: &Name, cause: Cause, now: Instant) {
        // Several members of one commit may be denied, which is one failure.
        let entry =
            self.entries.get_mut(key).filter(|entry| !matches!(entry.stage, Stage::BackingOff { .. }));
        let Some(entry) = entry else { return };
        entry.has_waited = true;
        let least_failures = match cause {
            Cause::Undecided | Cause::LostRace => None,
            Cause::Conflict => Some(0),
            Cause::SchedulerLost { was_first } => {
                // A part-bound gang would lose its room to others meanwhile.
                let is_suspect = was_first && entry.work.as_ref().is_some_and(|(_, rank)| rank.is_ordinary);
                (std::mem::replace(&mut entry.has_lost_scheduler, true) || is_suspect)
                    .then_some(FREE_CONFLICTS)
            }
            Cause::Fault => Some(FREE_CONFLICTS),
        };
        let mut stage = Stage::Ready;
        if let Some(least) = least_failures {
            entry.failures = entry.failures.max(least).saturating_add(1);
            if let Some(doublings) = entry.failures.checked_sub(FREE_CONFLICTS + 1) {
                let backoff = FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(doublings));
                stage = Stage::BackingOff { until: now + backoff.min(MAX_BACKOFF) };
            }
        }
        self.move_to(key, stage);
    }

    /// Makes an assigned unit unschedulable. The next [`wake`](Self::wake) shows it the events that it has missed.
    pub(super) fn park(&mut self, key: &Name, failure: Failure, cluster_state: &ClusterState, now: Instant) {
        self.reset_backoff(key);
        let Some((unit, rank)) = self.entries.get(key).and_then(|entry| entry.work.as_ref()) else { return };
        let longest = (!failure.is_conclusive).then_some(MAX_UNSCHEDULABLE);
        let until = failure.wait.retry_after.into_iter().chain(longest).min().map(|time| now + time);
        if self.unschedulable.add(unit, rank, failure, cluster_state) {
            self.move_to(key, Stage::Unschedulable { until });
        } else {
            self.requeue(key, Cause::Undecided, now);
        }
    }

    /// Readies the units whose time is up, and those that the events since the last call could help.
    pub(super) fn wake(&mut self, cluster_state: &mut ClusterState, now: Instant) {
        while let Some((_, key)) = self.timers.first().filter(|(until, _)| *until <= now).cloned() {
            self.move_to(&key, Stage::Ready);
        }
        for key in self.unschedulable.wake(cluster_state, now) {
            self.move_to(&key, Stage::Ready);
        }
    }

    /// Readies every unschedulable unit, as schedulers may now answer differently.
    pub(super) fn wake_all(&mut self) {
        for key in Vec::from_iter(self.unschedulable.keys().cloned()) {
            self.move_to(&key, Stage::Ready);
        }
    }

    /// Takes the assigned unit back if a more urgent one, which was waiting when it was assigned, needs `nodes`.
    pub(super) fn make_yield<'a>(
        &mut self,
        key: &Name,
        nodes: impl Iterator<Item = &'a Name>,
        cluster_state: &mut ClusterState,
        now: Instant,
    ) -> bool {
        let Some(Entry { work: Some((_, rank)), yields: ..MAX_YIELDS, .. }) = self.entries.get(key) else {
            return false;
        };
        let nodes =
            Vec::from_iter(BTreeSet::from_iter(nodes.filter_map(|name| cluster_state.cluster().id(name))));
        let rank = rank.clone();
        self.unschedulable.try_at_once(&rank, &nodes, cluster_state);
        self.wake(cluster_state, now);
        let Some(rival) = self.rival_of(&rank, &nodes, cluster_state) else { return false };
        if let Some(entry) = self.entries.get_mut(key) {
            (entry.yields, entry.has_waited) = (entry.yields + 1, true);
        }
        // Assigned again now, it would once more be decided before the rival, and take the same nodes.
        self.yielded_to.entry(rival).or_default().push(key.clone());
        self.move_to(key, Stage::Yielding { until: now + MAX_YIELDING });
        true
    }

    fn rival_of(&self, rank: &Rank, nodes: &[NodeId], cluster_state: &mut ClusterState) -> Option<Name> {
        let rivals = self.retrying.iter().take_while(|(other, _)| other < rank);
        let (cluster, counter) = cluster_state.with_counter();
        let mut ahead = 0;
        for (index, (_, rival)) in rivals.enumerate() {
            let (unit, _) = self.find(rival)?;
            // Units behind the rival may be waiting for what it leaves of its promise.
            let is_promised =
                self.unschedulable.woken_for(rival).iter().any(|id| nodes.binary_search(id).is_ok());
            if is_promised || index == MAX_RIVALS || demand::depends_on(unit, nodes, ahead, cluster, counter)
            {
                return Some(rival.clone());
            }
            ahead += unit.members.len();
        }
        None
    }

    /// Does nothing to a unit that has no pods to place.
    fn move_to(&mut self, key: &Name, stage: Stage) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        let Some((_, rank)) = &entry.work else { return };
        let place = (rank.clone(), key.clone());
        let before = std::mem::replace(&mut entry.stage, stage);
        match before {
            Stage::Idle => self.active += 1,
            Stage::Ready => _ = self.ready.remove(&place),
            Stage::Unschedulable { .. } => self.unschedulable.remove(key),
            Stage::Assigned | Stage::BackingOff { .. } | Stage::Yielding { .. } => {}
        }
        if let Some(until) = before.until() {
            self.timers.remove(&(until, key.clone()));
        }
        if let Some(until) = stage.until() {
            self.timers.insert((until, key.clone()));
        }
        entry.has_waited |= matches!(stage, Stage::Unschedulable { .. });
        if !stage.awaits_decision() {
            self.retrying.remove(&place);
            self.unschedulable.end_soft_reservation(key);
        } else if entry.has_waited {
            self.retrying.insert(place.clone());
        }
        match stage {
            Stage::Idle => (entry.work, self.active) = (None, self.active - 1),
            Stage::Ready => _ = self.ready.insert(place),
            _ => {}
        }
        if !stage.awaits_decision() {
            for other in self.yielded_to.remove(key).unwrap_or_default() {
                if self.entries.get(&other).is_some_and(|it| matches!(it.stage, Stage::Yielding { .. })) {
                    self.move_to(&other, Stage::Ready);
                }
            }
        }
    }
}

impl Stage {
    fn awaits_decision(self) -> bool {
        matches!(self, Self::Ready | Self::Assigned | Self::Yielding { .. })
    }

    /// When it ends by itself.
    fn until(self) -> Option<Instant> {
        match self {
            Self::Unschedulable { until } => until,
            Self::BackingOff { until } | Self::Yielding { until } => Some(until),
            Self::Idle | Self::Ready | Self::Assigned => None,
        }
    }
}
