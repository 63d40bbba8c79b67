//! The reporter's metrics. None has a label for each plugin, as plugins choose their own names.

use std::time::Duration;

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use ullage_mesh::Mesh;
use ullage_proto::reporter::PluginState;

use crate::store::ReportStore;

const MIN_PERIOD: Duration = Duration::from_secs(1);

/// By kind and outcome.
pub(crate) type Writes = Family<[(&'static str, String); 2], Counter>;

pub(crate) fn start(mesh: &Mesh, store: &ReportStore) -> Writes {
    let by_state = Family::<[(&str, &str); 1], Gauge>::default();
    let plugins = mesh.metric("reporter_plugins", "Plugins, by state", by_state);
    let refusals = mesh.metric(
        "reporter_refusals",
        "Parts of the last reports that were refused",
        Gauge::<i64>::default(),
    );
    let conflicts =
        mesh.metric("reporter_conflicts", "Values on which plugins disagree", Gauge::<i64>::default());
    let mut states = store.subscribe();
    mesh.spawn(async move {
        loop {
            let list = states.borrow_and_update().describe();
            for (label, state) in
                [("live", PluginState::Live), ("failing", PluginState::Failing), ("gone", PluginState::Gone)]
            {
                let count = list.plugins.iter().filter(|plugin| plugin.state() == state).count();
                plugins.get_or_create(&[("state", label)]).set(count as i64);
            }
            refusals.set(list.plugins.iter().map(|plugin| plugin.refusals.len() as i64).sum());
            conflicts.set(list.targets.iter().map(|target| target.conflicts.len() as i64).sum());
            tokio::time::sleep(MIN_PERIOD).await;
            let _ = states.changed().await;
        }
    });
    mesh.metric("reporter_writes", "Attempts to change an object, by kind and outcome", Writes::default())
}
