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
}

impl<'a> Context<'a> {
    pub(crate) fn pods(&self, key: &UnitKey) -> UnitPods<'a> {
        UnitPods::of(key, self.store, self.cluster)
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
    /// How long the pre-bind steps of a commit may take.
    pub(crate) pre_bind: Duration,
}
