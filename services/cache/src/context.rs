//! What the leader's parts work with, and do not own.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    cluster_state::ClusterState, key::UnitKey, metrics::Metrics, store::PodStore, unit_pods::UnitPods,
};

/// The surroundings of one call into the leader.
pub(crate) struct Context<'a> {
    pub(crate) cluster: &'a mut ClusterState,
    pub(crate) store: &'a PodStore,
    pub(crate) metrics: &'a Metrics,
    pub(crate) timeouts: &'a Timeouts,
    pub(crate) now: Instant,
    /// The same moment, for comparing with the times in objects.
    pub(crate) date: jiff::Timestamp,
}

impl<'a> Context<'a> {
    pub(crate) fn pods(&self, key: &UnitKey) -> UnitPods<'a> {
        UnitPods::of(key, self.store, self.cluster)
    }

    /// How long ago an object's time in Unix seconds was. Zero if that is unknown, or in the future.
    pub(crate) fn time_since(&self, seconds: Option<i64>) -> Duration {
        let elapsed = seconds.map_or(0, |seconds| self.date.as_second().saturating_sub(seconds));
        Duration::from_secs(elapsed.try_into().unwrap_or(0))
    }
}

/// The times that flags set.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timeouts {
    /// How long a partially bound gang has to be completed.
    pub(crate) partial_gang: Duration,
    /// How long a gang that does not fit waits before capacity is reserved for it.
    pub(crate) reserve_after: Duration,
    /// How long such a reservation lasts at first.
    pub(crate) reserve: Duration,
    /// How long the rest of a gang's `minResources` is reserved for members that do not exist yet.
    pub(crate) late_members: Duration,
    /// How long a lost member's resources are reserved for its replacement.
    pub(crate) replacement: Duration,
    /// How long the pre-bind steps of a commit may take.
    pub(crate) pre_bind: Duration,
    /// How long a pod waits for another project's controller to name its group.
    pub(crate) grouping: Duration,
}
