//! The cache's metrics. None has a label for each pod, group or node.

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use ullage_mesh::Mesh;

/// Counts by outcome.
#[derive(Clone, Debug, Default)]
pub(crate) struct Outcomes(Family<[(&'static str, &'static str); 1], Counter>);

impl Outcomes {
    pub(crate) fn count(&self, outcome: &'static str) {
        self.0.get_or_create(&[("outcome", outcome)]).inc();
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Metrics {
    pub(crate) leading: Gauge,
    pub(crate) nodes: Gauge,
    pub(crate) schedulers: Gauge,
    pub(crate) units: Gauge,
    pub(crate) holds: Gauge,
    pub(crate) decisions: Outcomes,
    pub(crate) binds: Outcomes,
    pub(crate) notices: Outcomes,
}

impl Metrics {
    pub(crate) fn register(mesh: &Mesh) -> Self {
        let gauge = |name, help| mesh.metric(name, help, Gauge::default());
        let outcomes = |name, help| Outcomes(mesh.metric(name, help, Family::default()));
        Self {
            leading: gauge("cache_leading", "1 while this cache hands out work"),
            nodes: gauge("cache_nodes", "Nodes known"),
            schedulers: gauge("cache_schedulers", "Schedulers taking work"),
            units: gauge("cache_units", "Units in the leader's queue, in any state"),
            holds: gauge("cache_holds", "Pods placed whose bind is not yet confirmed"),
            decisions: outcomes("cache_decisions", "Schedulers' decisions"),
            binds: outcomes("cache_binds", "Bind requests"),
            notices: outcomes("cache_notices", "Attempts to tell a pod why it waits"),
        }
    }
}
