//! Makes sure that taking capacity back stops.
//!
//! Standings alone do not: a pod takes a node back, a larger pod of its own queue preempts it by priority, and another
//! queue takes the node from that one in turn. In any such loop, capacity that was taken back is lost again:
//! another queue takes it, or its pod has to take back once more. So once that has happened twice to pods of one queue and size,
//! such pods take nothing back until something changes that preemption did not cause.
//! There are only so many queues and sizes, so a cluster that is left alone comes to rest.

use std::{collections::BTreeSet, time::Duration};

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;
use ullage_mesh::Backoff;
use ullage_model::{Cluster, Member, Name, Place, Resources, Unit, derived_labels};

use crate::store::add_labels;

/// A queue that borrows may well lose any of its pods, so one loss shows no loop.
const LOSSES_BEFORE_PAUSE: u32 = 2;
/// Something is always changing in a busy cluster, so a pause also has a least length.
const PAUSE: Backoff = Backoff::new(Duration::from_secs(60), Duration::from_secs(3600));
/// Losses are forgotten once something else has changed, and there has been none for this long.
const MEMORY: Duration = Duration::from_secs(2 * 3600);

/// A queue's key and a pod's requests.
type Shape = (Name, Resources);

#[derive(Debug, Default)]
pub(crate) struct TakeBacks {
    /// By UID: the pods that hold capacity which was taken back, each with the shapes of the pods that took it.
    takers: HashMap<Name, HashSet<Shape>>,
    /// The UIDs of the pods in queues that have been preempted, until they are deleted.
    victims: HashSet<Name>,
    losses: HashMap<Shape, Losses>,
    /// How many pods have ended by themselves.
    ends: u64,
}

#[derive(Debug)]
struct Losses {
    count: u32,
    last: Instant,
    /// The number of other changes at the last.
    changes: u64,
    is_paused: bool,
}

impl TakeBacks {
    /// A preemption has been accepted, and its victims are not yet marked. Returns the queues that must now pause.
    /// `capacity_changes` counts the changes to nodes and queues.
    pub(crate) fn record(
        &mut self,
        (unit, place): (&Unit, &Place),
        takes_back: bool,
        cluster: &Cluster,
        capacity_changes: u64,
        now: Instant,
    ) -> BTreeSet<Name> {
        let mut paused = BTreeSet::new();
        if cluster.queues().is_empty() {
            return paused;
        }
        self.victims.extend(place.victims.iter().cloned());
        let (mut lost, mut passed_on) = (HashSet::default(), HashSet::default());
        for shapes in place.victims.iter().filter_map(|uid| self.takers.remove(uid)) {
            for shape in shapes {
                if Some(&shape.0) == unit.queue() {
                    passed_on.insert(shape)
                } else {
                    lost.insert(shape)
                };
            }
        }
        let placed = HashSet::from_iter(place.placements.iter().map(|it| &it.uid));
        for member in unit.members.iter().filter(|member| placed.contains(&member.uid)) {
            let mut shapes = self.takers.remove(&member.uid).unwrap_or_default();
            if takes_back {
                lost.extend(shapes.drain());
                shapes.extend(shape_of(member));
            }
            shapes.extend(passed_on.iter().cloned());
            if !shapes.is_empty() {
                self.takers.insert(member.uid.clone(), shapes);
            }
        }
        let changes = self.ends + capacity_changes;
        for shape in lost {
            let losses = self.losses.entry(shape.clone()).or_insert(Losses {
                count: 0,
                last: now,
                changes,
                is_paused: false,
            });
            // What was taken back before a pause does not make it longer.
            if !losses.is_paused {
                let count = losses.count.saturating_add(1);
                *losses = Losses { count, last: now, changes, is_paused: count >= LOSSES_BEFORE_PAUSE };
                paused.extend(losses.is_paused.then_some(shape.0));
            }
        }
        paused
    }

    /// The unit's victims were not evicted, so it has taken nothing.
    pub(crate) fn cancel(&mut self, unit: &Unit) {
        for member in &unit.members {
            self.takers.remove(&member.uid);
        }
    }

    /// A pod has finished, or with `is_deleted` is gone.
    pub(crate) fn pod_ended(&mut self, uid: &Name, is_deleted: bool) {
        let was_preempted = if is_deleted { self.victims.remove(uid) } else { self.victims.contains(uid) };
        self.ends += u64::from(!was_preempted);
        for shape in self.takers.remove(uid).into_iter().flatten() {
            self.losses.entry(shape).and_modify(|losses| losses.count = 0);
        }
    }

    /// Ends the pauses that are over, and returns their queues.
    pub(crate) fn resume(&mut self, capacity_changes: u64, now: Instant) -> BTreeSet<Name> {
        let mut resumed = BTreeSet::new();
        self.losses.retain(|(queue, _), losses| {
            let has_changed = losses.changes != self.ends + capacity_changes;
            let pause = PAUSE.delay(losses.count.saturating_sub(LOSSES_BEFORE_PAUSE));
            if losses.is_paused && has_changed && losses.last + pause <= now {
                losses.is_paused = false;
                resumed.insert(queue.clone());
            }
            !has_changed || now < losses.last + MEMORY
        });
        resumed
    }

    /// Tells schedulers if the unit may take nothing back.
    pub(crate) fn restrict(&self, unit: &mut Unit) {
        if self.is_paused(unit) {
            for member in &mut unit.members {
                member.labels = add_labels(&member.labels, [(derived_labels::NO_TAKE_BACK, "true".into())]);
            }
        }
    }

    /// Adds to the message that says why the unit waits.
    pub(crate) fn explain(&self, unit: &Unit, message: &mut String) {
        if self.is_paused(unit) {
            *message += "; it takes nothing back for now, because pods like it have lost what they took";
        }
    }

    fn is_paused(&self, unit: &Unit) -> bool {
        let is_paused = |shape| self.losses.get(&shape).is_some_and(|losses| losses.is_paused);
        !self.losses.is_empty() && unit.members.iter().filter_map(shape_of).any(is_paused)
    }
}

fn shape_of(member: &Member) -> Option<Shape> {
    Some((derived_labels::queue_of(&member.labels)?.clone(), member.spec().requests.clone()))
}
