//! What a simulation has come to so far.

use std::{ops::AddAssign, time::Duration};

use serde::Serialize;

use crate::Violation;

/// What a simulation has come to so far.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// What Ullage has done.
    pub counts: Counts,
    /// The real time that the caches' code has taken.
    pub cache_cpu: Duration,
    /// The same for the schedulers.
    pub scheduler_cpu: Duration,
    /// Each pod that has been bound, in order.
    pub started: Vec<Started>,
    /// The first few broken rules.
    pub violations: Vec<Violation>,
}

/// What Ullage has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Counts {
    /// Schedulers' decisions, of any outcome.
    pub decisions: u64,
    /// The steps of their searches.
    pub steps: u64,
    /// Decisions that the cache refused, for any reason.
    pub refused: u64,
    /// Decisions that had victims.
    pub preemptions: u64,
    /// Pods that were evicted.
    pub evictions: u64,
    /// Those of them that were moved.
    pub moves: u64,
    /// Pods that were bound in a reservation because they end in time.
    pub backfills: u64,
    /// Pods that the other scheduler preempted.
    pub foreign_preemptions: u64,
    /// Requests to the API server.
    pub requests: u64,
    /// Reservations that were made for starving gangs, by node.
    pub reservations: u64,
    /// Claims that were given a node.
    pub claims: u64,
    /// Terms that began after the first.
    pub failovers: u64,
}

/// A pod that has been bound.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Started {
    /// The name of its workload.
    pub workload: String,
    /// The index of the pod's node.
    pub node: usize,
    /// When it was created.
    pub created: Duration,
    /// When it was bound.
    pub bound: Duration,
    /// When it left its node, if it has.
    pub ended: Option<Duration>,
    /// It ran to its end.
    pub has_succeeded: bool,
    /// It was evicted so that its replacement runs elsewhere.
    pub was_moved: bool,
    /// The first start that it was told while it waited.
    pub told: Option<Duration>,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        let Self {
            decisions,
            steps,
            refused,
            preemptions,
            evictions,
            moves,
            backfills,
            foreign_preemptions,
            requests,
            reservations,
            claims,
            failovers,
        } = other;
        self.decisions += decisions;
        self.steps += steps;
        self.refused += refused;
        self.preemptions += preemptions;
        self.evictions += evictions;
        self.moves += moves;
        self.backfills += backfills;
        self.foreign_preemptions += foreign_preemptions;
        self.requests += requests;
        self.reservations += reservations;
        self.claims += claims;
        self.failovers += failovers;
    }
}

impl Report {
    /// Of the caches and the schedulers together.
    pub fn cpu(&self) -> Duration {
        self.cache_cpu + self.scheduler_cpu
    }
}
