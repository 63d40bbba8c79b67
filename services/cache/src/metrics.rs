//! The cache's metrics. None has a label for each pod, group or node.

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use ullage_mesh::Mesh;

type Labels<const N: usize> = [(&'static str, &'static str); N];

/// Counts by outcome.
#[derive(Debug, Default)]
pub(crate) struct Outcomes(Family<Labels<1>, Counter>);

impl Outcomes {
    pub(crate) fn count(&self, outcome: &'static str) {
        self.add(outcome, 1);
    }

    pub(crate) fn add(&self, outcome: &'static str, count: usize) {
        self.0.get_or_create(&[("outcome", outcome)]).inc_by(count as u64);
    }

    #[cfg(test)]
    pub(crate) fn get(&self, outcome: &'static str) -> u64 {
        self.0.get_or_create(&[("outcome", outcome)]).get()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Metrics {
    pub(crate) leading: Gauge,
    pub(crate) nodes: Gauge,
    pub(crate) nodes_backed_off: Gauge,
    pub(crate) schedulers: Gauge,
    pub(crate) units: Gauge,
    pub(crate) holds: Gauge,
    pub(crate) reserving: Gauge,
    pub(crate) watch_age: Family<Labels<1>, Gauge>,
    pub(crate) watch_events: Family<Labels<2>, Counter>,
    pub(crate) decisions: Outcomes,
    pub(crate) remembered: Counter,
    pub(crate) binds: Outcomes,
    pub(crate) late_binds: Outcomes,
    pub(crate) repairs: Outcomes,
    pub(crate) evictions: Outcomes,
    pub(crate) notices: Outcomes,
    pub(crate) events: Outcomes,
    pub(crate) reservations: Outcomes,
    pub(crate) group_writes: Outcomes,
}

impl Metrics {
    pub(crate) fn register(mesh: &Mesh) -> Self {
        let gauge = |name, help| mesh.metric(name, help, Gauge::default());
        let outcomes = |name, help| Outcomes(mesh.metric(name, help, Family::default()));
        Self {
            leading: gauge("cache_leading", "1 while this cache hands out work"),
            nodes: gauge("cache_nodes", "Nodes known"),
            nodes_backed_off: gauge(
                "cache_nodes_backed_off",
                "Nodes whose kubelets have rejected a pod lately",
            ),
            schedulers: gauge("cache_schedulers", "Schedulers taking work"),
            units: gauge("cache_units", "Units in the leader's queue, in any state"),
            holds: gauge("cache_holds", "Pods placed whose bind is not yet confirmed"),
            reserving: gauge("cache_reserving", "Gangs that room is being kept for"),
            watch_age: mesh.metric(
                "cache_watch_age_seconds",
                "Time since a watch was last heard from",
                Family::default(),
            ),
            watch_events: mesh.metric("cache_watch_events", "What the watches have given", Family::default()),
            decisions: outcomes("cache_decisions", "Schedulers' decisions"),
            remembered: mesh.metric(
                "cache_remembered_waits",
                "Units that wait without a decision, because a like one does",
                Counter::default(),
            ),
            binds: outcomes("cache_binds", "Bind requests"),
            late_binds: outcomes(
                "cache_late_binds",
                "Binds that landed after their hold or their term had ended",
            ),
            repairs: outcomes("cache_repairs", "Gangs that were left part-bound"),
            evictions: outcomes("cache_evictions", "Eviction requests"),
            notices: outcomes("cache_notices", "Attempts to tell a pod why it waits"),
            events: outcomes("cache_events", "Events about pods and groups"),
            reservations: outcomes("cache_reservations", "Reservations that have ended"),
            group_writes: outcomes("cache_group_writes", "Attempts to write a PodGroup's status"),
        }
    }
}
