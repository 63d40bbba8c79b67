//! A gang whose commit was cut short: by the end of a term, or by a member that was denied, deleted or rejected.
//!
//! ```text
//!           some of the commit is bound,                its minimum is bound
//! Possible ──────────────────────────────▶ Completing ─────────────────────▶ (ends)
//!    │       and no bind is in flight        │    ▲
//!    │                        its time is up ▼    │ an eviction fails
//!    └──▶ (ends) if none of it is           Evicting ──────────────────────▶ (ends)
//!         bound, or enough is                           no member is bound
//! ```
//!
//! While it is completing, the gang goes before every other unit and is placed one member at a time, and a member
//! whose bind was denied stays assumed between attempts. The gang is evicted only once its time is up and its last
//! attempt has failed.

use std::time::Duration;

use tokio::time::Instant;
use ullage_k8s::Condition;
use ullage_mesh::Backoff;
use ullage_model::{Cluster, Name, Occupant};

use crate::{metrics::GangOutcome, reason::Reason, unit_pods::UnitPods};

const DENIAL_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(16));

#[derive(Debug)]
pub(super) struct PartialGang {
    stage: GangStage,
    deadline: Instant,
    /// The UIDs of the members that stay assumed although their binds were denied, each with its condition.
    denied: Vec<(Name, Condition)>,
    /// When they are scheduled again.
    retry_at: Instant,
    retries: u32,
    /// The UIDs of the members that were placed and did not start.
    missing: Vec<Name>,
}

#[derive(Debug)]
enum GangStage {
    /// A member did not start, and it is not yet known whether others of its commit did.
    Possible,
    Completing,
    Evicting(Condition),
}

/// What the controller sees of a gang.
pub(crate) struct GangStatus<'a> {
    pub(crate) pods: &'a UnitPods<'a>,
    /// The gang's bound members make up its minimum, without those that are to be evicted for a late bind.
    pub(crate) has_minimum_bound: bool,
    /// The gang is with a scheduler, or is about to be.
    pub(crate) awaits_decision: bool,
}

/// What follows from a [`GangStatus`].
pub(super) enum Review {
    /// The gang has turned out to be partially bound.
    Confirmed,
    /// `forget` are denied members that are to be scheduled again.
    Continues {
        evict: Option<Condition>,
        forget: Option<Vec<(Name, Condition)>>,
    },
    Ended {
        outcome: Option<GangOutcome>,
        denied: Vec<(Name, Condition)>,
    },
}

impl PartialGang {
    pub(super) fn new(deadline: Instant) -> Self {
        Self {
            stage: GangStage::Possible,
            deadline,
            denied: Vec::new(),
            retry_at: deadline,
            retries: 0,
            missing: Vec::new(),
        }
    }

    pub(super) fn is_completing(&self) -> bool {
        matches!(self.stage, GangStage::Completing)
    }

    pub(super) fn eviction_reason(&self) -> Option<&Condition> {
        match &self.stage {
            GangStage::Evicting(why) => Some(why),
            GangStage::Possible | GangStage::Completing => None,
        }
    }

    pub(super) fn add_missing(&mut self, uid: Name) {
        if matches!(self.stage, GangStage::Possible) {
            self.missing.push(uid);
        }
    }

    pub(super) fn add_denied(&mut self, uid: Name, why: Condition, now: Instant) {
        self.add_missing(uid.clone());
        if self.denied.is_empty() {
            self.retry_at = now + DENIAL_BACKOFF.delay(self.retries);
            self.retries = self.retries.saturating_add(1);
        }
        self.denied.push((uid, why));
    }

    /// Says whether it was not known to be partially bound before.
    pub(super) fn start_completing(&mut self) -> bool {
        let is_new = matches!(self.stage, GangStage::Possible);
        if is_new {
            self.stage = GangStage::Completing;
        }
        is_new
    }

    pub(super) fn resume_completing(&mut self, deadline: Instant) {
        self.stage = GangStage::Completing;
        self.deadline = deadline;
    }

    pub(super) fn start_evicting(&mut self, why: Condition) {
        self.stage = GangStage::Evicting(why);
    }

    pub(super) fn review(
        &mut self,
        status: &GangStatus,
        timeout: Duration,
        cluster: &Cluster,
        now: Instant,
    ) -> Review {
        let pods = status.pods;
        self.denied.retain(|(uid, _)| cluster.occupant(uid).is_some_and(Occupant::is_assumed));
        let is_binding = pods.assumed.len() > self.denied.len();
        let is_complete = status.has_minimum_bound && self.eviction_reason().is_none();
        if is_complete || pods.bound.is_empty() && !is_binding {
            return self.end(match self.stage {
                GangStage::Possible => None,
                GangStage::Completing if is_complete => Some(GangOutcome::Completed),
                GangStage::Completing => Some(GangOutcome::Gone),
                GangStage::Evicting(_) => Some(GangOutcome::Evicted),
            });
        }
        if is_binding {
            return Review::Continues { evict: None, forget: None };
        }
        if matches!(self.stage, GangStage::Possible) {
            // If none of this commit was bound, the members that run are no worse off than they were.
            let mut successors = pods.bound.iter().filter_map(|pod| pod.next_in_commit.as_ref());
            if !successors.any(|uid| self.missing.contains(uid)) {
                return self.end(None);
            }
            self.stage = GangStage::Completing;
            return Review::Confirmed;
        }
        let has_timed_out = self.is_completing() && self.deadline <= now && !status.awaits_decision;
        if has_timed_out {
            let (bound, needed) = (pods.bound.len(), pods.quorum.members);
            let cause = self.denied.first().map_or("the rest could not be placed", |(_, why)| &why.message);
            self.start_evicting(Reason::PartBound.with(format!(
                "only {bound} of the {needed} pods that the group needs were bound within {timeout:?}: {cause}"
            )));
        }
        let is_retry_due = !self.denied.is_empty() && self.retry_at <= now;
        let forget = (has_timed_out || is_retry_due).then(|| std::mem::take(&mut self.denied));
        Review::Continues { evict: self.eviction_reason().cloned(), forget }
    }

    fn end(&mut self, outcome: Option<GangOutcome>) -> Review {
        Review::Ended { outcome, denied: std::mem::take(&mut self.denied) }
    }
}
