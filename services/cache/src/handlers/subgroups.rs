//! Keeps each stored pod's subgroup up to date, which depends on its PodGroup as well as on the pod.

use std::sync::Arc;

use ullage_model::{Change, Labels, Occupant, PodInfo, Shared, Subgroup, derived_labels::SUBGROUPS};

use crate::{key::UnitKey, objects::Objects};

/// For a PodGroup whose subgroups have changed.
pub(super) fn reassign_members(Objects { cluster, store, .. }: &mut Objects, unit: &UnitKey) {
    let mut changed = Vec::new();
    for pod in store.members(unit) {
        let path = store.subgroups_of(pod);
        if path != pod.subgroups {
            changed.push((pod.uid.clone(), path));
        }
    }
    for (uid, path) in changed {
        if let Some(occupant) = cluster.occupant(&uid)
            && let Some(pod) = occupant.pod_info()
        {
            let others = pod.labels.iter().filter(|(key, _)| *key != SUBGROUPS);
            let others = others.map(|(key, value)| (key.clone(), value.clone()));
            let labels = Arc::new(Labels::from_iter(others.chain(Subgroup::label(&path)))).shared();
            let occupant =
                Occupant { pod: Some(PodInfo { labels, ..pod.clone() }.into()), ..occupant.clone() };
            cluster.apply(Change::Occupant(occupant));
        }
        store.set_subgroups(&uid, path);
    }
}
