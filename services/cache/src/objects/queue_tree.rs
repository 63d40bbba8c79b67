//! Passes changes to the queue objects on to the cluster state, the bound pods and the units.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use ullage_model::QueueChange;

use super::queue_labels::QueueLabels;
use crate::{cluster_state::ClusterState, store::PodStore, throttle::Throttle};

/// How often guarantees are compared with the cluster's capacity.
const CAPACITY_PERIOD: Duration = Duration::from_secs(1);

/// A queue adds as much to the work of a new tree as this many pods do.
const PODS_PER_QUEUE: usize = 8;

#[derive(Default)]
pub(crate) struct TreeUpdater {
    /// A new tree reads every pod, and queues are often created by the hundred.
    throttle: Throttle,
    capacity_checked: Option<Instant>,
}

impl TreeUpdater {
    /// Says whether there is a new tree. With `at_once`, a stale one is replaced however recently it was built.
    pub(crate) fn update(
        &mut self,
        store: &mut PodStore,
        labels: &mut QueueLabels,
        cluster: &mut ClusterState,
        (now, at_once): (Instant, bool),
    ) -> bool {
        // Waiting pods take new capacity at once, so what is reserved of it cannot wait for the next period.
        let keeps_more = store.queues().tree().could_keep_more(cluster.queues());
        if !at_once && !keeps_more && !self.throttle.is_due(now) {
            return false;
        }
        let mut is_new = keeps_more || store.queues().is_tree_stale();
        if is_new {
            rebuild(store, labels, cluster);
        }
        // A first tree, or one with a new pool, shows the capacity only once it has been applied.
        if !cluster.queues().is_empty()
            && (is_new || self.capacity_checked.is_none_or(|at| at + CAPACITY_PERIOD <= now))
        {
            self.capacity_checked = Some(now);
            if !store.queues().tree().is_right_for(&cluster.queues().capacity()) {
                rebuild(store, labels, cluster);
                is_new = true;
            }
        }
        if is_new {
            let work = labels.len()
                + store.unit_keys().count()
                + PODS_PER_QUEUE * store.queues().tree().iter().len();
            self.throttle = Throttle::after(work, now);
        }
        is_new
    }
}

fn rebuild(store: &mut PodStore, labels: &mut QueueLabels, cluster: &mut ClusterState) {
    let capacity = (!cluster.queues().is_empty()).then(|| cluster.queues().capacity());
    store.queues_mut().build_tree(capacity.as_ref());
    let (tree, known) = (store.queues().tree(), cluster.queues());
    let gone = known.iter().filter(|(key, _)| tree.get(key).is_none());
    let changed = tree.iter().filter(|(key, node)| known.get(key).is_none_or(|it| **it != node.queue));
    let changes = gone.map(|(key, _)| QueueChange::Queue(key.clone(), None)).chain(
        changed.map(|(key, node)| QueueChange::Queue(key.clone(), Some(Arc::new(node.queue.clone())))),
    );
    cluster.apply_to_queues(changes.collect());
    labels.update_all(store, cluster);
}
