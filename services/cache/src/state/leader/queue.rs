//! The units that wait to be placed.
//!
//! ```text
//!          offer            assign_next            park
//!  Idle ──────────▶ Ready ──────────────▶ Assigned ──────▶ Parked
//!   ▲                ▲ ▲    retry            │ set_back      │ a change that could help, or 60 s
//!   │ suspend        │ └─────────────────────┤               │
//!  (any)             ├────── BackingOff ◀────┘               │
//!                    └───────────────────────────────────────┘
//! ```
//!
//! Offering a unit that differs from the one queued gives it a new generation and makes it ready, unless it
//! is backing off. A decision for an older generation then finds nothing assigned.

use std::{
    collections::BTreeSet,
    sync::{Arc, LazyLock},
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;
use ullage_model::{Name, NodeId, Reservation, Resources, Template, Toleration, Unit, Wait};
use ullage_proto::cache::UnitStage;

use crate::state::{Picture, roster::Rank};

/// A safety net for a scheduler whose reasons to wait are beyond what it can say in `wake_on`.
const MAX_PARKED: Duration = Duration::from_secs(60);
/// Pods come and go all the time, so units that wait on others are woken no more often than this.
const PEER_PERIOD: Duration = Duration::from_millis(500);
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// Schedulers race for the same nodes, so losing this many times in a row is no reason to back off.
const FREE_RACES: u32 = 8;

pub(super) enum Setback {
    /// Another commit came first.
    Race,
    /// A bind was denied, or a decision made no sense.
    Fault,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    /// No pod needs placing just now. The entry stays to remember setbacks.
    #[default]
    Idle,
    Ready,
    Assigned,
    Parked {
        until: Instant,
        on_room: bool,
        on_topology: bool,
        on_peers: bool,
    },
    BackingOff {
        until: Instant,
    },
}

#[derive(Default)]
struct Entry {
    /// `None` exactly while idle.
    work: Option<(Arc<Unit>, Rank)>,
    generation: u64,
    stage: Stage,
    setbacks: u32,
}

#[derive(Default)]
pub(super) struct Queue {
    entries: HashMap<Name, Entry>,
    active: usize,
    generations: u64,
    /// Parked units have been woken for the changes up to this sequence.
    woken_through: u64,
    /// When those that wait on other pods were last looked at, and the sequence then.
    peers_woken: Option<(Instant, u64)>,
    // Each of these indexes the entries in some stages, and only `move_to` changes them.
    ready: BTreeSet<(Rank, Name)>,
    timers: BTreeSet<(Instant, Name)>,
    parked_on_room: HashMap<Arc<Template>, HashSet<Name>>,
    parked_on_topology: HashSet<Name>,
    parked_on_peers: HashSet<Name>,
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

    /// The most urgent ready unit, and its generation.
    pub(super) fn assign_next(&mut self, only_repairs: bool) -> Option<(Arc<Unit>, u64)> {
        let key = self.ready.first().filter(|(rank, _)| !(only_repairs && rank.is_ordinary))?.1.clone();
        self.move_to(&key, Stage::Assigned);
        let entry = self.entries.get(&key)?;
        Some((entry.work.as_ref()?.0.clone(), entry.generation))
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
            Stage::Ready => UnitStage::Queued,
            Stage::Assigned => UnitStage::Deciding,
            Stage::Parked { .. } => UnitStage::Parked,
            Stage::BackingOff { .. } => UnitStage::BackingOff,
        };
        Some((&entry.work.as_ref()?.0, stage))
    }

    /// The unit is ready for a scheduler, or is with one.
    pub(super) fn is_in_play(&self, key: &Name) -> bool {
        self.entries.get(key).is_some_and(|entry| matches!(entry.stage, Stage::Ready | Stage::Assigned))
    }

    #[cfg(test)]
    pub(super) fn entries(&self) -> usize {
        self.entries.len() + self.timers.len() + self.parked_on_room.len()
    }

    pub(super) fn retry(&mut self, key: &Name) {
        self.move_to(key, Stage::Ready);
    }

    /// One of the unit's pods has been bound, so its next setback is its first.
    pub(super) fn forgive(&mut self, key: &Name) {
        self.entries.get_mut(key).into_iter().for_each(|entry| entry.setbacks = 0);
    }

    pub(super) fn set_back(&mut self, key: &Name, setback: Setback, now: Instant) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        // Several members of one commit may be denied, which is one setback.
        if matches!(entry.stage, Stage::BackingOff { .. }) {
            return;
        }
        let floor = if matches!(setback, Setback::Fault) { FREE_RACES } else { 0 };
        entry.setbacks = entry.setbacks.max(floor).saturating_add(1);
        let stage =
            entry.setbacks.checked_sub(FREE_RACES + 1).map_or(Stage::Ready, |doublings| Stage::BackingOff {
                until: now + FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(doublings)).min(MAX_BACKOFF),
            });
        self.move_to(key, stage);
    }

    /// Parks a unit that could not be placed in the state at `sequence`, unless help has come since.
    pub(super) fn park(&mut self, key: &Name, wait: &Wait, sequence: u64, picture: &Picture, now: Instant) {
        let Some(Entry { work: Some((unit, _)), setbacks, .. }) = self.entries.get_mut(key) else { return };
        *setbacks = 0;
        let (on_room, on_topology, on_peers) = (wait.wake_on_room, wait.wake_on_topology, wait.wake_on_peers);
        let longest = if on_peers && picture.has_stirred(unit, sequence) { PEER_PERIOD } else { MAX_PARKED };
        let gains = picture.gains_since(sequence);
        let helped = on_topology && picture.topology_changed_since(sequence)
            || on_room
                && templates(unit)
                    .any(|template| fits_any(template, gains.as_deref(), picture, |r| unit.may_take(r)));
        let stage = if helped {
            Stage::Ready
        } else {
            Stage::Parked {
                until: now + wait.retry_after.map_or(longest, |time| time.min(longest)),
                on_peers,
                on_room,
                on_topology,
            }
        };
        self.move_to(key, stage);
    }

    /// Readies the units whose time is up, and those that the changes since the last call could help.
    pub(super) fn wake(&mut self, picture: &Picture, now: Instant) {
        let since = std::mem::replace(&mut self.woken_through, picture.cursor().sequence);
        let due = self.timers.iter().take_while(|(until, _)| *until <= now);
        let mut woken: Vec<Name> = due.map(|(_, key)| key.clone()).collect();
        if picture.topology_changed_since(since) {
            woken.extend(self.parked_on_topology.iter().cloned());
        }
        if self.peers_woken.is_none_or(|(at, _)| at + PEER_PERIOD <= now) {
            let since =
                self.peers_woken.replace((now, self.woken_through)).map_or(0, |(_, sequence)| sequence);
            let units =
                self.parked_on_peers.iter().filter_map(|key| Some(&self.entries.get(key)?.work.as_ref()?.0));
            woken.extend(units.filter(|unit| picture.has_stirred(unit, since)).map(|unit| unit.key.clone()));
        }
        let gains = picture.gains_since(since);
        if gains.as_ref().is_none_or(|gains| !gains.is_empty()) {
            let is_any_reserved = picture.cluster().reservations().len() > 0;
            for (template, keys) in &self.parked_on_room {
                let fits = |may_take: &dyn Fn(&Reservation) -> bool| {
                    fits_any(template, gains.as_deref(), picture, may_take)
                };
                if fits(&|_| false) {
                    woken.extend(keys.iter().cloned());
                } else if is_any_reserved && fits(&|_| true) {
                    let units = keys.iter().filter_map(|key| Some(&self.entries.get(key)?.work.as_ref()?.0));
                    woken.extend(
                        units.filter(|unit| fits(&|kept| unit.may_take(kept))).map(|unit| unit.key.clone()),
                    );
                }
            }
        }
        woken.iter().for_each(|key| self.retry(key));
    }

    /// Does nothing to a unit that has no pods to place.
    fn move_to(&mut self, key: &Name, stage: Stage) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        let Some((unit, rank)) = entry.work.clone() else { return };
        match std::mem::replace(&mut entry.stage, stage) {
            Stage::Idle => self.active += 1,
            Stage::Assigned => {}
            Stage::Ready => _ = self.ready.remove(&(rank.clone(), key.clone())),
            Stage::BackingOff { until } => _ = self.timers.remove(&(until, key.clone())),
            Stage::Parked { until, .. } => {
                self.timers.remove(&(until, key.clone()));
                self.parked_on_topology.remove(key);
                self.parked_on_peers.remove(key);
                for template in templates(&unit) {
                    if self
                        .parked_on_room
                        .get_mut(template)
                        .is_some_and(|keys| keys.remove(key) && keys.is_empty())
                    {
                        self.parked_on_room.remove(template);
                    }
                }
            }
        }
        match stage {
            Stage::Idle => (entry.work, self.active) = (None, self.active - 1),
            Stage::Assigned => {}
            Stage::Ready => _ = self.ready.insert((rank, key.clone())),
            Stage::BackingOff { until } => _ = self.timers.insert((until, key.clone())),
            Stage::Parked { until, on_room, on_topology, on_peers } => {
                self.timers.insert((until, key.clone()));
                self.parked_on_peers.extend(on_peers.then(|| key.clone()));
                self.parked_on_topology.extend(on_topology.then(|| key.clone()));
                for template in templates(&unit).filter(|_| on_room) {
                    self.parked_on_room.entry(template.clone()).or_default().insert(key.clone());
                }
            }
        }
    }
}

/// What room would help the unit: its members' templates, with neighbouring repeats left out. Its minimum
/// resources may be found in pieces too small for any member, or on nodes that admit none.
fn templates(unit: &Unit) -> impl Iterator<Item = &Arc<Template>> {
    static ANYWHERE: LazyLock<Arc<Template>> = LazyLock::new(|| {
        let tolerations = vec![Toleration { key: Name::default(), value: None, effect: None }];
        Template { tolerations, ..Template::default() }.into()
    });
    let members = unit.members.chunk_by(|a, b| a.template == b.template).map(|run| &run[0].template);
    members.chain(has_remainder(unit).then_some(&*ANYWHERE))
}

fn has_remainder(unit: &Unit) -> bool {
    let requests = || Resources::total(unit.members.iter().map(|member| &member.template.requests));
    !unit.min_resources.is_empty() && !unit.min_resources.minus(&requests()).is_empty()
}

/// Whether one of the nodes that gained fits `template`. `None` is any node at all.
fn fits_any(
    template: &Template,
    gains: Option<&[NodeId]>,
    picture: &Picture,
    may_take: impl Fn(&Reservation) -> bool,
) -> bool {
    gains.is_none_or(|gains| gains.iter().any(|&id| picture.cluster().fit(template, id, &may_take).is_ok()))
}
