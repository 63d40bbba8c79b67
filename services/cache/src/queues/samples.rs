//! Samples the queues for the metrics, their objects' status and the usage history. A sample reads every queue, so one
//! is taken only after a change, and less often the more queues there are.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use ullage_k8s::queue::QueueObject;
use ullage_model::{NodePool, Queues, Resources, Version};
use ullage_proto::cache::{QueueStatus, Resource};

use crate::{context::Context, store::QueueStore, usage::Fractions};

const MIN_PERIOD: Duration = Duration::from_secs(1);
/// About a hundred times what one queue's sample takes.
const PERIOD_PER_QUEUE: Duration = Duration::from_millis(2);

/// Decides when a sample is taken.
#[derive(Debug, Default)]
pub(crate) struct Sampler {
    /// The versions of the use, the objects and the caller's own inputs at the last one.
    taken_for: Option<(Version, u64, u64)>,
    not_before: Option<Instant>,
}

impl Sampler {
    /// Something that has no version has changed.
    pub(crate) fn invalidate(&mut self) {
        self.taken_for = None;
    }

    /// Says whether to take a sample now, and counts it as taken. `version` changes with what else the sample reads.
    pub(crate) fn take(&mut self, version: u64, cx: &Context) -> bool {
        let store = cx.store.queues();
        // With no queue object ever, the store's version is zero.
        if store.version() == 0 || store.is_tree_stale() || self.not_before.is_some_and(|at| at > cx.now) {
            return false;
        }
        let versions = Some((cx.cluster.queues().version(), store.version(), version));
        if self.taken_for == versions {
            return false;
        }
        self.taken_for = versions;
        self.not_before = Some(cx.now + MIN_PERIOD.max(PERIOD_PER_QUEUE * store.tree().iter().len() as u32));
        true
    }
}

/// Every queue's use as fractions of the capacity. Node pools have no shares, and so no history.
pub(crate) fn fractions(queues: &Queues) -> Fractions {
    let capacity = queues.capacity().filter(|name, _| !NodePool::is_amount_name(name));
    let mut all = Fractions::new();
    for (key, _) in queues.iter() {
        let fractions = all.entry(key.clone()).or_default();
        for (name, used) in queues.usage(key).used.iter() {
            fractions.extend(capacity.get(name).map(|total| (name.clone(), used as f64 / total as f64)));
        }
    }
    all
}

/// Every queue object with its status. `statuses` are the tree's, by key.
pub(crate) fn by_object(
    store: &QueueStore,
    mut statuses: Vec<QueueStatus>,
) -> Vec<(Arc<QueueObject>, QueueStatus)> {
    let tree = store.tree();
    let mut all = Vec::new();
    for object in store.objects().filter(|object| object.spec.is_root) {
        let is_below = |status: &&QueueStatus| {
            tree.get(&status.key)
                .is_some_and(|node| node.format == object.format && node.queue.parent.is_empty())
        };
        all.push((object.clone(), total(&Vec::from_iter(statuses.iter().filter(is_below)))));
    }
    for object in store.objects().filter(|object| !object.spec.is_root) {
        let key = object.key();
        let ignored = |problem| QueueStatus { problem, ..QueueStatus::default() };
        let status = match statuses.binary_search_by(|status| status.key.as_str().cmp(&key)) {
            Ok(at) if store.object(&key).is_some_and(|read| Arc::ptr_eq(read, object)) => std::mem::replace(
                &mut statuses[at],
                QueueStatus { key: key.into(), ..QueueStatus::default() },
            ),
            Ok(_) => ignored(format!("this object is ignored, because an older one is for the queue {key}")),
            Err(_) => ignored(tree.why_missing(&key)),
        };
        all.push((object.clone(), status));
    }
    all
}

/// The status of the object that stands for the root of a project's tree.
fn total(top: &[&QueueStatus]) -> QueueStatus {
    let sum = |list: fn(&QueueStatus) -> &[Resource]| {
        let sums =
            Resources::from_iter(top.iter().flat_map(|it| list(it)).map(|it| (it.name.as_str(), it.amount)));
        sums.iter().map(|(name, amount)| Resource { name: name.to_string(), amount }).collect()
    };
    QueueStatus {
        allocated: sum(|it| &it.allocated),
        non_preemptible: sum(|it| &it.non_preemptible),
        waiting: sum(|it| &it.waiting),
        share: sum(|it| &it.share),
        running_pods: top.iter().map(|it| it.running_pods).sum(),
        waiting_pods: top.iter().map(|it| it.waiting_pods).sum(),
        ..QueueStatus::default()
    }
}
