//! The leader's metrics for the totals of `ullage top`.
//!
//! They are added up a few nodes at a time, so that no pod waits for that.

use std::{cmp::Reverse, sync::atomic::AtomicU64, time::Duration};

use foldhash::HashMap;
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use tokio::time::Instant;
use ullage_mesh::Mesh;
use ullage_model::{
    Capacity, CapacitySurvey, Cluster, Name, NodeId, Resources, Version, resources::is_in_thousandths,
};

const NODES_PER_STEP: usize = 25;
const PAUSE_AFTER_STEP: Duration = Duration::from_millis(100);
const PAUSE_AFTER_ALL: Duration = Duration::from_secs(10);
const MAX_NAMESPACES: usize = 100;
/// No namespace can have this name.
const OTHER_NAMESPACES: &str = "(other)";

type Gauges = Family<[(&'static str, String); 2], Gauge<f64, AtomicU64>>;

#[derive(Debug, Default)]
pub(crate) struct CapacityMetrics {
    capacity: Gauges,
    namespaces: Gauges,
    not_before: Option<Instant>,
    /// That of the cluster when the last count began.
    version: Option<Version>,
    count: Option<Count>,
}

#[derive(Debug, Default)]
struct Count {
    next: NodeId,
    survey: CapacitySurvey,
    by_namespace: HashMap<Name, Resources>,
}

impl CapacityMetrics {
    pub(crate) fn register(mesh: &Mesh) -> Self {
        let gauges = |name, help| mesh.metric(name, help, Gauges::default());
        Self {
            capacity: gauges("cache_capacity", "The nodes' resources by state. CPU is in cores"),
            namespaces: gauges("cache_namespace_requested", "What a namespace's bound pods request"),
            ..Self::default()
        }
    }

    /// `cluster` is `None` on a standby, which has no series.
    pub(crate) fn advance(&mut self, cluster: Option<&Cluster>, now: Instant) {
        let Some(cluster) = cluster else {
            if self.version.take().is_some() {
                self.count = None;
                self.publish(Count::default());
            }
            return;
        };
        if self.not_before.is_some_and(|at| now < at)
            || self.count.is_none() && self.version.replace(cluster.version()) == self.version
        {
            return;
        }
        let mut count = self.count.take().unwrap_or_default();
        for id in (count.next..cluster.id_limit()).take(NODES_PER_STEP) {
            count.add(id, cluster);
        }
        let is_done = count.next >= cluster.id_limit();
        self.not_before = Some(now + if is_done { PAUSE_AFTER_ALL } else { PAUSE_AFTER_STEP });
        if is_done { self.publish(count) } else { self.count = Some(count) }
    }

    fn publish(&self, Count { survey, by_namespace, .. }: Count) {
        let totals = survey.finish();
        let mut namespaces = Vec::from_iter(by_namespace);
        namespaces.sort_by_cached_key(|(name, used)| {
            (Reverse(Vec::from_iter(totals.iter().map(|it| used.get(&it.0).unwrap_or(0)))), name.clone())
        });
        if namespaces.len() > MAX_NAMESPACES {
            let others = Resources::total(namespaces.split_off(MAX_NAMESPACES).iter().map(|it| &it.1));
            namespaces.push((OTHER_NAMESPACES.into(), others));
        }
        self.capacity.clear();
        self.namespaces.clear();
        for (resource, total) in totals {
            let set = |gauges: &Gauges, (label, value): (&'static str, &str), amount: i64| {
                let labels = [(label, value.into()), ("resource", resource.to_string())];
                let unit = if is_in_thousandths(&resource) { 1000.0 } else { 1.0 };
                gauges.get_or_create(&labels).set(amount as f64 / unit);
            };
            let Capacity { allocatable, requested, reserved, unavailable, stranded, free, .. } = total;
            let states = ["allocatable", "requested", "reserved", "unavailable", "stranded", "free"];
            for (state, amount) in
                states.into_iter().zip([allocatable, requested, reserved, unavailable, stranded, free])
            {
                set(&self.capacity, ("state", state), amount);
            }
            for (name, used) in &namespaces {
                if let Some(amount) = used.get(&resource).filter(|&it| it > 0) {
                    set(&self.namespaces, ("pod_namespace", name), amount);
                }
            }
        }
    }
}

impl Count {
    fn add(&mut self, id: NodeId, cluster: &Cluster) {
        self.next = id + 1;
        self.survey.add(id, cluster);
        for occupant in cluster.occupants_on(id).filter(|it| it.reservation().is_none()) {
            if let Some(pod) = occupant.pod_info() {
                let used = self.by_namespace.entry(pod.namespace.clone()).or_default();
                *used = used.plus(&occupant.requests);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use ullage_model::{Change, Node, Occupant, PodInfo, resources::CPU};

    use super::*;

    #[test]
    fn many_namespaces_keep_to_the_bound_and_still_add_up_and_a_standby_has_no_series() {
        let mut cluster = Cluster::default();
        for index in 0..130 {
            let name = Name::from(format!("n{index}"));
            let node = Node { name: name.clone(), allocatable: [(CPU, 4000)].into(), ..Node::default() };
            cluster.apply(Change::Node(node.into()));
            let pod = Some(PodInfo { namespace: name.clone(), ..PodInfo::default() }.into());
            let requests = [(CPU, 1000)].into();
            cluster.apply(Change::Occupant(Occupant {
                uid: name.clone(),
                node: name,
                requests,
                pod,
                ..Occupant::default()
            }));
        }
        let (mut metrics, now) = (CapacityMetrics::default(), Instant::now());
        let get = |gauges: &Gauges, label, value: &str| {
            gauges.get(&[(label, value.into()), ("resource", CPU.into())]).map(|it| it.get())
        };
        for step in 0..6 {
            assert_eq!(get(&metrics.capacity, "state", "free"), None);
            metrics.advance(Some(&cluster), now + PAUSE_AFTER_STEP * step);
        }
        assert_eq!(get(&metrics.capacity, "state", "free"), Some(390.0));
        assert_eq!(get(&metrics.namespaces, "pod_namespace", OTHER_NAMESPACES), Some(30.0));
        metrics.advance(None, now);
        assert_eq!(get(&metrics.capacity, "state", "free"), None);
    }
}
