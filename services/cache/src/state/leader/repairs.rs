//! Gangs whose commit was cut short: by the end of a term, or by a member that was denied, deleted or rejected.
//!
//! ```text
//! Suspected ──some of the commit is bound, and no more is on its way──▶ Completing ──its minimum is bound──▶ over
//!     └──none of it is, or enough is──▶ over                              │    ▲ an eviction is refused
//!                                                                         ▼    │
//!                                                                        Evicting ──none of it is bound──▶ over
//! ```
//!
//! While it is completing, the gang goes before every other unit and takes room one member at a time, and a
//! member whose bind was denied keeps its room between attempts. It is evicted only once its time is up and its
//! last attempt has failed.

use std::time::Duration;

use tokio::time::Instant;
use ullage_k8s::Condition;
use ullage_model::{Change, Name};

use super::{Leader, PodRef, queue::Cause};
use crate::state::{
    ClusterState, PodStore,
    store::{PART_BOUND, condition},
};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const MAX_RETRY: Duration = Duration::from_secs(16);

pub(super) struct Repair {
    deadline: Instant,
    /// Members that keep their holds although their binds were denied, each with the API server's words.
    denied: Vec<(Name, Condition)>,
    /// When they are tried again, and the pause before that.
    retry: Option<(Instant, Duration)>,
    /// Members that were placed and did not start.
    missing: Vec<Name>,
    stage: Stage,
}

enum Stage {
    Suspected,
    Completing,
    Evicting(Condition),
}

impl Repair {
    /// Why the gang is being evicted.
    pub(super) fn verdict(&self) -> Option<&Condition> {
        if let Stage::Evicting(why) = &self.stage { Some(why) } else { None }
    }

    pub(super) fn is_completing(&self) -> bool {
        matches!(self.stage, Stage::Completing)
    }

    /// A disruption budget may not allow the eviction until the gang has been completed.
    pub(super) fn reprieve(&mut self, deadline: Instant) {
        (self.stage, self.deadline) = (Stage::Completing, deadline);
    }
}

impl Leader {
    fn repair(&mut self, key: &Name, now: Instant) -> &mut Repair {
        let deadline = now + self.times.repair;
        let new = || Repair {
            deadline,
            denied: Vec::new(),
            retry: None,
            missing: Vec::new(),
            stage: Stage::Suspected,
        };
        self.repairs.entry(key.clone()).or_insert_with(new)
    }

    pub(super) fn begin_repair(&mut self, key: &Name, now: Instant) {
        let repair = self.repair(key, now);
        if matches!(repair.stage, Stage::Suspected) {
            tracing::warn!(unit = key.as_str(), "completing a gang that is part-bound");
            repair.stage = Stage::Completing;
            self.changed.insert(key.clone());
        }
    }

    /// A member was placed, and will not start.
    pub(in crate::state) fn suspect(&mut self, key: &Name, uid: Name, now: Instant) {
        let repair = self.repair(key, now);
        if matches!(repair.stage, Stage::Suspected) {
            repair.missing.push(uid);
        }
    }

    pub(super) fn keep_room_for(&mut self, key: &Name, uid: Name, denial: Condition, now: Instant) {
        self.suspect(key, uid.clone(), now);
        let repair = self.repair(key, now);
        if repair.denied.is_empty() {
            let pause = repair.retry.map_or(FIRST_RETRY, |(_, pause)| (pause * 2).min(MAX_RETRY));
            repair.retry = Some((now + pause, pause));
        }
        repair.denied.push((uid, denial));
    }

    /// For a gang that cannot stay as it is bound.
    pub(super) fn doom(&mut self, key: &Name, why: Condition, now: Instant) {
        self.repair(key, now).stage = Stage::Evicting(why);
        self.changed.insert(key.clone());
    }

    /// A part-bound gang is waiting for a scheduler's answer, so no other unit may take room.
    pub(super) fn is_repairing(&self) -> bool {
        self.repairs.iter().any(|(key, repair)| repair.is_completing() && self.queue.awaits_decision(key))
    }

    pub(super) fn review_repairs(
        &mut self,
        cluster_state: &mut ClusterState,
        store: &PodStore,
        now: Instant,
    ) {
        for key in self.repairs.keys().cloned().collect::<Vec<_>>() {
            self.review(&key, cluster_state, store, now);
        }
    }

    fn review(&mut self, key: &Name, cluster_state: &mut ClusterState, store: &PodStore, now: Instant) {
        let Some(repair) = self.repairs.get_mut(key) else { return };
        repair.denied.retain(|(uid, _)| self.holds.contains(uid));
        let census = store.census(key, cluster_state.cluster());
        let is_binding = census.held.len() > repair.denied.len();
        let staying = || census.bound.iter().copied().filter(|pod| !self.excess.contains_key(&pod.uid));
        let is_whole = repair.verdict().is_none()
            && staying().next().is_some()
            && census.missing_beside(staying()).is_met();
        if is_whole || census.bound.is_empty() && !is_binding {
            let outcome = match repair.stage {
                Stage::Suspected => None,
                Stage::Completing => Some(if is_whole { "completed" } else { "gone" }),
                Stage::Evicting(_) => Some("evicted"),
            };
            return self.end_repair(key, outcome, cluster_state, store, now);
        }
        if is_binding {
            return;
        }
        if matches!(repair.stage, Stage::Suspected) {
            // If none of this commit landed, the members that run are no worse off than they were.
            let is_missed = |uid: &Name| repair.missing.contains(uid);
            if !census.bound.iter().filter_map(|pod| pod.next_in_commit.as_ref()).any(is_missed) {
                return self.end_repair(key, None, cluster_state, store, now);
            }
            self.begin_repair(key, now);
            return self.refresh(key, cluster_state, store, now);
        }
        let is_given_up =
            repair.is_completing() && repair.deadline <= now && !self.queue.awaits_decision(key);
        if is_given_up {
            let (bound, needed, time) = (census.bound.len(), census.quorum.members, self.times.repair);
            let cause =
                repair.denied.first().map_or("the rest could not be placed", |(_, denial)| &denial.message);
            let why = format!(
                "only {bound} of the {needed} pods that the group needs were bound within {time:?}: {cause}"
            );
            repair.stage = Stage::Evicting(condition(PART_BOUND, &why));
        }
        if let Some(why) = repair.verdict() {
            self.groups.blame(key, census.group, why, now);
            self.disruption.request(
                key,
                census.bound.iter().map(|&pod| PodRef::from(pod)).collect(),
                why,
                now,
            );
        }
        let is_due = !repair.denied.is_empty() && repair.retry.is_some_and(|(due, _)| due <= now);
        if is_given_up || is_due {
            let denied = std::mem::take(&mut repair.denied);
            self.release(key, denied, cluster_state, store, now);
        }
    }

    fn end_repair(
        &mut self,
        key: &Name,
        outcome: Option<&'static str>,
        cluster_state: &mut ClusterState,
        store: &PodStore,
        now: Instant,
    ) {
        let Some(repair) = self.repairs.remove(key) else { return };
        if let Some(outcome) = outcome {
            self.metrics.repairs.count(outcome);
        }
        self.disruption.forget(key);
        let is_denied = !repair.denied.is_empty();
        self.release(key, repair.denied, cluster_state, store, now);
        if is_denied {
            self.queue.requeue(key, Cause::Fault, now);
        }
    }

    /// Gives up the holds of denied pods, and tells them why.
    pub(super) fn release(
        &mut self,
        key: &Name,
        denied: Vec<(Name, Condition)>,
        cluster_state: &mut ClusterState,
        store: &PodStore,
        now: Instant,
    ) {
        for (uid, _) in &denied {
            self.holds.remove(uid);
            cluster_state.apply(Change::OccupantRemoved(uid.clone()));
        }
        self.refresh(key, cluster_state, store, now);
        for (uid, denial) in denied {
            store.pod(&uid).into_iter().for_each(|pod| self.notices.post(pod, denial.clone(), now));
        }
    }
}
