//! All that the cache knows from its watches. Every replica keeps this, whether it leads or not.

pub(crate) mod rejections;
pub(crate) mod reports;
mod victim_labels;
pub(crate) mod watch_status;

use foldhash::HashMap;
use ullage_model::{Name, Resources};

use self::{
    rejections::Rejections, reports::NodeReports, victim_labels::VictimLabels, watch_status::WatchStatuses,
};
use crate::{cluster_state::ClusterState, feed::Feed, store::PodStore, unit_change::UnitChange};

/// The stores that the [handlers](crate::handlers) write to. Each keeps its own invariants.
pub(crate) struct Objects {
    pub(crate) cluster: ClusterState,
    pub(crate) store: PodStore,
    pub(crate) reports: NodeReports,
    pub(crate) rejections: Rejections,
    pub(crate) victim_labels: VictimLabels,
    /// By node, from its CSINode.
    pub(crate) attach_limits: HashMap<Name, Resources>,
    pub(crate) watches: WatchStatuses,
    /// What the last event means for the leader, until that is passed on.
    pub(crate) unit_changes: Vec<UnitChange>,
}

impl Objects {
    /// The reporters' Leases are in `namespace`.
    pub(crate) fn new(scheduler_names: Vec<Name>, namespace: Name, feed: Feed) -> Self {
        Self {
            cluster: ClusterState::new(feed),
            store: PodStore::new(scheduler_names),
            reports: NodeReports::new(namespace),
            rejections: Rejections::default(),
            victim_labels: VictimLabels::default(),
            attach_limits: HashMap::default(),
            watches: WatchStatuses::default(),
            unit_changes: Vec::new(),
        }
    }

    pub(crate) fn set_date(&mut self, date: jiff::Timestamp) {
        self.reports.set_date(date);
        self.victim_labels.set_date(date);
    }

    /// Call it after each event, while its unit changes are still here.
    pub(crate) fn label_changed_groups(&mut self) {
        self.victim_labels.update_groups(&self.unit_changes, &self.store, &mut self.cluster);
    }
}
