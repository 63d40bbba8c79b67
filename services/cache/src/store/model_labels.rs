//! A pod's labels as schedulers get them: its own, and those that are [derived](ullage_model::derived_labels) from it.

use std::sync::Arc;

use ullage_k8s::Pod;
use ullage_model::{Labels, Name, Shared, Subgroup, derived_labels};

/// The owners whose pods kube-scheduler spreads by default.
const KINDS_WITH_REPLICAS: [&str; 3] = ["ReplicaSet", "StatefulSet", "ReplicationController"];

pub(crate) fn model_labels(pod: &Pod) -> Arc<Labels> {
    let mut derived: Vec<(Name, Name)> = Vec::new();
    if let Some(owner) = &pod.owner
        && KINDS_WITH_REPLICAS.contains(&owner.kind.as_str())
    {
        derived.push((derived_labels::REPLICA_OF.into(), owner.uid.clone()));
    }
    derived.extend(Subgroup::label(&pod.subgroups));
    if derived.is_empty() {
        return pod.labels.clone();
    }
    let mut labels = Labels::clone(&pod.labels);
    labels.extend(derived);
    Arc::new(labels).shared()
}

/// `labels` with these derived ones.
pub(crate) fn add_labels(
    labels: &Labels,
    more: impl IntoIterator<Item = (&'static str, Name)>,
) -> Arc<Labels> {
    let mut labels = labels.clone();
    labels.extend(more.into_iter().map(|(key, value)| (Name::new_static(key), value)));
    Arc::new(labels).shared()
}
