//! The leader's metrics for each queue.
//!
//! The actor only replaces a list of statuses. Series are made from that when the metrics are read, on another task, so
//! those of a queue end with it.

use std::{
    collections::BTreeSet,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use foldhash::HashMap;
use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder, NoLabelSet},
    metrics::MetricType,
};
use ullage_mesh::Mesh;
use ullage_model::{
    Name, NodePool,
    resources::{CPU, MEMORY, is_device, is_in_thousandths},
};
use ullage_proto::cache::{QueueStatus, Resource};

/// A queue has series for at most this many resources, counting those on node pools.
const MAX_RESOURCES: usize = 8;

#[derive(Clone, Debug, Default)]
pub(crate) struct QueueMetrics(Arc<Mutex<Latest>>);

#[derive(Debug, Default)]
struct Latest {
    statuses: Arc<[QueueStatus]>,
    /// By queue: its pods that were evicted for other queues.
    preempted: HashMap<Name, u64>,
}

/// One metric, with a series for each queue or for each of its resources.
#[derive(Clone, Debug)]
struct Series(QueueMetrics, Figure);

#[derive(Clone, Copy, Debug)]
enum Figure {
    /// A resource that is not listed has no series.
    Given(fn(&QueueStatus) -> Option<&[Resource]>),
    /// A resource that is not listed is zero.
    Amounts(fn(&QueueStatus) -> &[Resource]),
    /// The same, but a node pool has none.
    Share,
    Count(fn(&QueueStatus) -> u32),
    Preempted,
}

const FIGURES: [(&str, &str, Figure); 8] = [
    ("used", "What a queue's pods use. CPU is in cores", Figure::Amounts(|it| &it.used)),
    ("guaranteed", "A queue's guaranteed amounts", Figure::Given(|it| Some(&it.queue.as_ref()?.guaranteed))),
    ("limit", "A queue's limits", Figure::Given(|it| Some(&it.queue.as_ref()?.limit))),
    ("share", "What a queue is entitled to now", Figure::Share),
    ("backlog", "What a queue's waiting pods request", Figure::Amounts(|it| &it.waiting)),
    ("waiting_units", "A queue's waiting units", Figure::Count(|it| it.waiting_units)),
    (
        "invalid",
        "1 while a queue takes no pods because of a problem",
        Figure::Count(|it| (!it.problem.is_empty()).into()),
    ),
    ("preempted_pods", "A queue's pods that were evicted for other queues", Figure::Preempted),
];

impl QueueMetrics {
    pub(super) fn register(mesh: &Mesh) -> Self {
        let metrics = Self::default();
        for (name, help, figure) in FIGURES {
            mesh.metric(&format!("cache_queue_{name}"), help, Series(metrics.clone(), figure));
        }
        metrics
    }

    /// Replaces all series. `statuses` are in the order of their keys.
    pub(crate) fn set(&self, statuses: Vec<QueueStatus>) {
        let mut latest = self.latest();
        latest.preempted.retain(|key, _| statuses.binary_search_by(|it| it.key.as_str().cmp(key)).is_ok());
        latest.statuses = statuses.into();
    }

    /// Counts a pod that was evicted for another queue. `losers` are its queue and some above it.
    pub(crate) fn count_preempted(&self, losers: Vec<Name>) {
        let mut latest = self.latest();
        for key in losers {
            *latest.preempted.entry(key).or_default() += 1;
        }
    }

    fn latest(&self) -> MutexGuard<'_, Latest> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The series' lines, without the prefix of their names.
    #[cfg(test)]
    pub(crate) fn lines(&self) -> Vec<String> {
        let mut registry = prometheus_client::registry::Registry::default();
        for (name, help, figure) in FIGURES {
            registry.register(name, help, Series(self.clone(), figure));
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
        text.lines().filter(|line| !line.starts_with('#')).map(Into::into).collect()
    }
}

/// The resources that a queue has series for: those that it has amounts of, and then the devices, CPU and memory that it
/// uses or waits for. Pods can name any resource, so theirs cannot push out the queue's own.
fn resources(status: &QueueStatus) -> Vec<&str> {
    let given = status.queue.iter().flat_map(|it| it.guaranteed.iter().chain(&it.reserved).chain(&it.limit));
    let given = BTreeSet::from_iter(given.map(|it| it.name.as_str()));
    let wanted = status.used.iter().chain(&status.waiting).map(|it| it.name.as_str());
    let is_usual = |name: &&str| is_device(name) || [CPU, MEMORY].contains(&NodePool::resource_of(name));
    let wanted = BTreeSet::from_iter(wanted.filter(is_usual));
    given.iter().chain(wanted.difference(&given)).copied().take(MAX_RESOURCES).collect()
}

impl Figure {
    fn amount(self, status: &QueueStatus, resource: &str) -> Option<f64> {
        let find = |amounts: &[Resource]| amounts.iter().find(|it| it.name == resource).map(|it| it.amount);
        let amount = match self {
            Self::Given(amounts) => find(amounts(status)?)?,
            Self::Amounts(amounts) => find(amounts(status)).unwrap_or(0),
            Self::Share if !NodePool::is_amount_name(resource) => find(&status.share).unwrap_or(0),
            Self::Share | Self::Count(_) | Self::Preempted => return None,
        };
        Some(amount as f64 / if is_in_thousandths(NodePool::resource_of(resource)) { 1000.0 } else { 1.0 })
    }
}

impl EncodeMetric for Series {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let Self(metrics, figure) = self;
        let statuses = metrics.latest().statuses.clone();
        for status in statuses.iter() {
            let parent = status.queue.as_ref().map_or("", |queue| &queue.parent);
            let labels = [("queue", status.key.as_str()), ("parent", parent)];
            match figure {
                Figure::Count(count) => encoder.encode_family(&labels)?.encode_gauge(&count(status))?,
                Figure::Preempted => {
                    let count = metrics.latest().preempted.get(status.key.as_str()).copied().unwrap_or(0);
                    encoder.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(&count, None)?;
                }
                Figure::Given(_) | Figure::Amounts(_) | Figure::Share => {
                    for resource in resources(status) {
                        if let Some(amount) = figure.amount(status, resource) {
                            let labels = [labels[0], labels[1], ("resource", resource)];
                            encoder.encode_family(&labels)?.encode_gauge(&amount)?;
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn metric_type(&self) -> MetricType {
        if matches!(self.1, Figure::Preempted) { MetricType::Counter } else { MetricType::Gauge }
    }

    fn is_empty(&self) -> bool {
        self.0.latest().statuses.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use ullage_proto::cache::Queue;

    use super::*;

    #[test]
    fn pods_resources_neither_pass_the_bound_nor_push_out_the_queues_own() {
        let amount = |name: &str, amount| Resource { name: name.into(), amount };
        let queue = Queue { limit: vec![amount("z/gpu{a=\"\n}", 2), amount(CPU, 1500)], ..Queue::default() };
        let waiting = (0..100).map(|index| amount(&format!("a/{index}"), 1)).collect();
        let metrics = QueueMetrics::default();
        metrics.set(vec![QueueStatus { key: "q".into(), queue: Some(queue), waiting, ..Default::default() }]);
        let of = |name| Vec::from_iter(metrics.lines().into_iter().filter(|line| line.starts_with(name)));
        assert_eq!(["used", "backlog", "share", "guaranteed"].map(|name| of(name).len()), [8, 8, 7, 0]);
        let want = [
            r#"limit{queue="q",parent="",resource="cpu"} 1.5"#,
            r#"limit{queue="q",parent="",resource="z/gpu{a=\"\n}"} 2.0"#,
        ];
        assert_eq!(of("limit"), want);
    }
}
