//! The names of the lone pods that wait, since a reservation knows its pod only by UID.

use std::collections::HashMap;

use ullage_model::{Cluster, with_pod_names};
use ullage_proto::cache::UnitStatus;

use crate::target::Cache;

/// By UID: `NAMESPACE/NAME`.
#[derive(Default)]
pub(crate) struct PodNames(HashMap<String, String>);

impl PodNames {
    pub(crate) fn of(units: &[UnitStatus]) -> Self {
        let entry = |it: &UnitStatus| {
            Some((it.key.strip_prefix("pod/")?.into(), format!("{}/{}", it.namespace, it.name)))
        };
        Self(units.iter().filter_map(entry).collect())
    }

    /// Empty if the cache cannot list its units, as release 1's cannot.
    pub(crate) async fn read(cache: &mut Cache) -> Self {
        Self::of(&cache.pending(false).await.unwrap_or_default().0)
    }

    /// Whether a lone pod has a reservation.
    pub(crate) fn are_needed(cluster: &Cluster) -> bool {
        cluster.reservations().any(|it| it.unit.starts_with("pod/"))
    }

    /// Asks the cache only if the names are needed.
    pub(crate) async fn for_reservations(cluster: &Cluster, cache: &mut Cache) -> Self {
        if Self::are_needed(cluster) { Self::read(cache).await } else { Self::default() }
    }

    /// The text, with `pod/NAMESPACE/NAME` for each `pod/UID`.
    pub(crate) fn put_in(&self, text: &str) -> String {
        with_pod_names(text, |uid| self.0.get(uid).cloned())
    }
}
