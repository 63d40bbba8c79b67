//! The sources' health, for probes and metrics.

use std::time::Duration;

use prometheus_client::metrics::{family::Family, gauge::Gauge};
use ullage_mesh::Mesh;

use crate::service::Service;

const PERIOD: Duration = Duration::from_secs(1);
const PERIOD_UNTIL_SYNCED: Duration = Duration::from_millis(100);

/// Updates readiness and the metrics. The informer is ready once it has synced, and stays ready: old state with its
/// age is better than none.
pub(crate) fn publish(mesh: &Mesh, service: Service) {
    let family = Family::<[(&str, String); 1], Gauge>::default;
    let failing =
        mesh.metric("informer_source_failing", "1 if the last attempt to read the source failed", family());
    let age =
        mesh.metric("informer_source_age_seconds", "Time since the source was known to be current", family());
    let subscribers = mesh.metric("informer_subscribers", "Open Watch calls", Gauge::<i64>::default());
    let mut unsynced = Some(mesh.pending("its sources to sync (HasSynced names them)"));
    mesh.spawn(async move {
        loop {
            let health = service.health();
            if health.synced {
                unsynced = None;
            }
            for source in health.sources {
                let labels = [("source", source.name)];
                failing.get_or_create(&labels).set((!source.error.is_empty()).into());
                if let Some(since) = source.age {
                    age.get_or_create(&labels).set(since.seconds);
                }
            }
            subscribers.set(service.subscribers.list().len() as i64);
            tokio::time::sleep(if unsynced.is_some() { PERIOD_UNTIL_SYNCED } else { PERIOD }).await;
        }
    });
}
