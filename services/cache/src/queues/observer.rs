//! Keeps the queues' metrics up to date.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_model::{Cluster, Name, Unit, Version, derived_labels};

use crate::metrics::Metrics;

/// The metrics are at most this old, and more with many queues.
const PERIOD: Duration = Duration::from_secs(1);
/// About a hundred times what one queue's status takes.
const PAUSE_PER_QUEUE: Duration = Duration::from_millis(2);

#[derive(Debug, Default)]
pub(crate) struct QueueObserver {
    /// The versions of the queues and of the backlog that the metrics show.
    shown: Option<(Version, u64)>,
    not_before: Option<Instant>,
    /// By UID: the pods that are being evicted for another queue, each with the queues that lose it.
    victims: HashMap<Name, Vec<Name>>,
}

impl QueueObserver {
    /// Whether the metrics are to be set now. They are then taken to have been.
    pub(crate) fn take_due(&mut self, cluster: &Cluster, backlog_version: u64, now: Instant) -> bool {
        let versions = Some((cluster.queues().version(), backlog_version));
        if self.shown == versions || self.not_before.is_some_and(|due| now < due) {
            return false;
        }
        self.shown = versions;
        self.not_before = Some(now + PERIOD + PAUSE_PER_QUEUE * cluster.queues().iter().len() as u32);
        true
    }

    /// A problem can come or go with no change that schedulers see.
    pub(crate) fn tree_changed(&mut self) {
        self.shown = None;
    }

    /// A preemption has been accepted, and its victims are not yet marked. A parent of both queues loses nothing.
    pub(crate) fn preempting(&mut self, unit: &Unit, victims: &[Name], cluster: &Cluster) {
        let Some(ours) = unit.queue() else { return };
        let queues = cluster.queues();
        for uid in victims {
            let pod = cluster.occupant(uid).and_then(|it| it.pod_info()).filter(|pod| !pod.is_terminating());
            let path = pod.and_then(|pod| derived_labels::queue_of(&pod.labels)).map(|it| queues.path(it));
            let losers = path.into_iter().flatten().filter(|&key| queues.path(ours).all(|own| own != key));
            let losers = Vec::from_iter(losers.cloned());
            if !losers.is_empty() {
                self.victims.insert(uid.clone(), losers);
            }
        }
    }

    pub(crate) fn eviction_cancelled(&mut self, uid: &Name) {
        self.victims.remove(uid);
    }

    /// A pod has left its node.
    pub(crate) fn pod_ended(&mut self, uid: &Name, metrics: &Metrics) {
        if let Some(losers) = self.victims.remove(uid) {
            metrics.queues.count_preempted(losers);
        }
    }
}
