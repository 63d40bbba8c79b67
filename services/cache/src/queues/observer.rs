//! Counts the pods that queues lose to others, for the metrics.

use foldhash::HashMap;
use ullage_model::{Cluster, Name, Unit, derived_labels};

use crate::metrics::Metrics;

#[derive(Debug, Default)]
pub(crate) struct QueueObserver {
    /// By UID: the pods that are being evicted for another queue, each with the queues that lose it.
    victims: HashMap<Name, Vec<Name>>,
}

impl QueueObserver {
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
