//! The last hour, for as much of it as this process has run. It outlasts a change of leader.

use std::collections::VecDeque;

use jiff::Timestamp;
use serde::Serialize;
use ullage_model::{CapacitySurvey, Cluster, Name};
use ullage_proto::cache::{GetStatusResponse, RecentEviction};

const SECONDS_KEPT: i64 = 3600;
const SECONDS_BETWEEN_SAMPLES: i64 = 10;
const MAX_EVICTIONS: usize = 200;

#[derive(Default)]
pub(super) struct History {
    /// The oldest first.
    pub(super) samples: VecDeque<Sample>,
    /// The newest first.
    pub(super) evictions: VecDeque<Eviction>,
}

#[derive(Serialize)]
pub(super) struct Sample {
    /// In Unix seconds.
    at: i64,
    /// Each resource, with how much is requested and how much is allocatable.
    amounts: Vec<(Name, i64, i64)>,
}

#[derive(Serialize)]
pub(super) struct Eviction {
    /// In Unix seconds.
    at: i64,
    #[serde(skip)]
    uid: String,
    pub(super) pod: String,
    reason: String,
    pub(super) message: String,
}

impl History {
    pub(super) fn record(&mut self, cluster: &Cluster, status: &GetStatusResponse, now: Timestamp) {
        let now = now.as_second();
        if self.samples.back().is_none_or(|last| last.at + SECONDS_BETWEEN_SAMPLES <= now) {
            let all = CapacitySurvey::of(cluster).into_iter();
            self.samples.push_back(Sample {
                at: now,
                amounts: all.map(|(name, it)| (name, it.requested, it.allocatable)).collect(),
            });
        }
        for RecentEviction { uid, pod, reason, message, age_seconds } in
            status.recent_evictions.iter().cloned()
        {
            if !self.evictions.iter().any(|it| it.uid == uid) {
                self.evictions.push_front(Eviction {
                    at: now - i64::from(age_seconds),
                    uid,
                    pod,
                    reason,
                    message,
                });
            }
        }
        self.evictions.truncate(MAX_EVICTIONS);
        self.evictions.retain(|it| it.at + SECONDS_KEPT >= now);
        self.samples.retain(|it| it.at + SECONDS_KEPT >= now);
    }
}
