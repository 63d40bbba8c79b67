//! Gangs whose commit was cut short, by a denied bind or by the end of a term.
//!
//! ```text
//! Completing ──its minimum is bound──▶ over
//!   │    ▲ no pod could be evicted
//!   ▼    │
//! Evicting ──none of it is bound──▶ over
//! ```
//!
//! While it is completing, the gang goes before every other unit, and a member whose bind was denied keeps its
//! room between attempts. It is evicted only once its time is up and its last attempt has failed.

use std::time::Duration;

use tokio::time::Instant;
use ullage_k8s::Condition;
use ullage_model::{Change, Name};

use super::{Leader, PodRef, queue::Setback};
use crate::state::{
    Picture, Roster,
    roster::{PART_BOUND, condition},
};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const MAX_RETRY: Duration = Duration::from_secs(16);

pub(super) struct Repair {
    deadline: Instant,
    /// Members that keep their holds although their binds were denied, each with the API server's words.
    denied: Vec<(Name, Condition)>,
    /// When they are tried again, and the pause before that.
    retry: Option<(Instant, Duration)>,
    /// Some of it has been seen bound with no more on the way. Until then it may all be denied, or all be bound.
    is_part_bound: bool,
    /// Why it is being evicted.
    verdict: Option<Condition>,
    /// It cannot go back to completing.
    is_doomed: bool,
}

impl Repair {
    pub(super) fn verdict(&self) -> Option<&Condition> {
        self.verdict.as_ref()
    }

    /// After an attempt that got rid of `evicted` pods.
    pub(super) fn tried_evicting(&mut self, evicted: usize, next_deadline: Instant) {
        self.is_doomed |= evicted > 0;
        // A disruption budget may never allow it, and the gang is still whole enough to be completed.
        if !self.is_doomed {
            (self.verdict, self.deadline) = (None, next_deadline);
        }
    }
}

impl Leader {
    fn repair(&mut self, key: &Name, now: Instant) -> &mut Repair {
        let deadline = now + self.repair_time;
        let new = || Repair {
            deadline,
            denied: Vec::new(),
            retry: None,
            is_part_bound: false,
            verdict: None,
            is_doomed: false,
        };
        self.repairs.entry(key.clone()).or_insert_with(new)
    }

    /// Takes up what an earlier term left undone.
    pub(super) fn look_for_damage(&mut self, key: &Name, picture: &Picture, roster: &Roster, now: Instant) {
        if let Some(why) = roster.half_evicted(key, picture.cluster()) {
            let repair = self.repair(key, now);
            (repair.verdict, repair.is_part_bound) = (Some(why.clone()), true);
        } else if roster.is_cut_short(key, picture.cluster()) {
            self.begin_repair(key, now);
        }
    }

    pub(super) fn begin_repair(&mut self, key: &Name, now: Instant) {
        tracing::warn!(unit = key.as_str(), "completing a gang that is part-bound");
        self.repair(key, now).is_part_bound = true;
    }

    pub(super) fn keep_room_for(&mut self, key: &Name, uid: Name, denial: Condition, now: Instant) {
        let repair = self.repair(key, now);
        if repair.denied.is_empty() {
            let pause = repair.retry.map_or(FIRST_RETRY, |(_, pause)| (pause * 2).min(MAX_RETRY));
            repair.retry = Some((now + pause, pause));
        }
        repair.denied.push((uid, denial));
    }

    /// For a gang that cannot stay as it is bound.
    pub(super) fn doom(&mut self, key: &Name, why: Condition, now: Instant) {
        let repair = self.repair(key, now);
        (repair.verdict, repair.is_doomed, repair.is_part_bound) = (Some(why), true, true);
        self.changed.insert(key.clone());
    }

    /// A part-bound gang is waiting for a scheduler's answer, so no other unit may take room.
    pub(super) fn is_repairing(&self) -> bool {
        self.repairs.keys().any(|key| self.queue.is_in_play(key))
    }

    pub(super) fn review_repairs(&mut self, picture: &mut Picture, roster: &Roster, now: Instant) {
        for key in self.repairs.keys().cloned().collect::<Vec<_>>() {
            self.review(&key, picture, roster, now);
        }
    }

    fn review(&mut self, key: &Name, picture: &mut Picture, roster: &Roster, now: Instant) {
        let Some(repair) = self.repairs.get_mut(key) else { return };
        repair.denied.retain(|(uid, _)| self.holds.contains(uid));
        let census = roster.census(key, picture.cluster());
        let is_binding = census.held > repair.denied.len();
        let is_whole = repair.verdict.is_none() && census.bound.len() + census.succeeded >= census.minimum;
        if is_whole && !census.bound.is_empty() || census.bound.is_empty() && !is_binding {
            let outcome = if repair.verdict.is_some() {
                "evicted"
            } else if census.bound.is_empty() {
                "gone"
            } else {
                "completed"
            };
            return self.end_repair(key, outcome, picture, roster, now);
        }
        if is_binding {
            return;
        }
        repair.is_part_bound = true;
        let is_given_up = repair.verdict.is_none() && repair.deadline <= now && !self.queue.is_in_play(key);
        if is_given_up {
            let (bound, needed, time) = (census.bound.len(), census.minimum, self.repair_time);
            let cause =
                repair.denied.first().map_or("the rest could not be placed", |(_, denial)| &denial.message);
            let why = format!(
                "only {bound} of the {needed} pods that the group needs were bound within {time:?}: {cause}"
            );
            repair.verdict = Some(condition(PART_BOUND, &why));
        }
        if let Some(why) = &repair.verdict {
            self.evictions.request(
                key,
                || census.bound.iter().map(|&pod| PodRef::from(pod)).collect(),
                why,
                now,
            );
        }
        let is_due = !repair.denied.is_empty() && repair.retry.is_some_and(|(due, _)| due <= now);
        if is_given_up || is_due {
            let denied = std::mem::take(&mut repair.denied);
            self.release(key, denied, picture, roster, now);
        }
    }

    fn end_repair(
        &mut self,
        key: &Name,
        outcome: &'static str,
        picture: &mut Picture,
        roster: &Roster,
        now: Instant,
    ) {
        let Some(repair) = self.repairs.remove(key) else { return };
        if repair.is_part_bound {
            self.metrics.repairs.count(outcome);
        }
        self.evictions.forget(key);
        let is_denied = !repair.denied.is_empty();
        self.release(key, repair.denied, picture, roster, now);
        if is_denied {
            self.queue.set_back(key, Setback::Fault, now);
        }
    }

    /// Gives up the holds of denied pods, and tells them why.
    pub(super) fn release(
        &mut self,
        key: &Name,
        denied: Vec<(Name, Condition)>,
        picture: &mut Picture,
        roster: &Roster,
        now: Instant,
    ) {
        for (uid, _) in &denied {
            self.holds.remove(uid);
            picture.apply(Change::OccupantRemoved(uid.clone()));
        }
        self.refresh(key, picture, roster, now);
        for (uid, denial) in denied {
            roster.pod(&uid).into_iter().for_each(|pod| self.notices.post(pod, denial.clone(), now));
        }
    }
}
