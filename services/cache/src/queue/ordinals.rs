//! The labels with which a controller numbers its pods. Pods that differ only in these are equivalent, unless a
//! selector reads them.

use std::sync::Arc;

use ullage_model::{Cluster, Member, PodSelector, Unit};

use super::demand::selectors;

const KEYS: [&str; 4] = [
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/job-completion-index",
    "statefulset.kubernetes.io/pod-name",
    "training.kubeflow.org/replica-index",
];

/// The unit's only pod, if it has such a label.
pub(super) fn numbered_pod(unit: &Unit) -> Option<&Member> {
    let [pod] = unit.members.as_slice() else { return None };
    KEYS.iter().any(|key| pod.labels.get(key).is_some()).then_some(pod)
}

/// The unit without such labels.
pub(super) fn without_ordinals(unit: &Arc<Unit>) -> Arc<Unit> {
    let Some(pod) = numbered_pod(unit) else { return unit.clone() };
    let labels = pod.labels.iter().filter(|(key, _)| !KEYS.contains(&key.as_str()));
    let labels = Arc::new(labels.map(|(key, value)| (key.clone(), value.clone())).collect());
    Arc::new(Unit { members: vec![Member { labels, ..pod.clone() }], ..Unit::clone(unit) })
}

pub(super) fn reads_ordinal(selector: &PodSelector) -> bool {
    selector.labels.iter().flat_map(|it| &it.0).any(|requirement| KEYS.contains(&requirement.key.as_str()))
}

/// Whether the pod's own constraints, or other pods' affinity terms, may tell it from its siblings.
pub(super) fn is_ordinal_significant(unit: &Unit, cluster: &Cluster) -> bool {
    numbered_pod(unit).is_some_and(|pod| {
        selectors(pod).any(reads_ordinal)
            || cluster.terms_about(&unit.namespace, &pod.labels).any(|term| reads_ordinal(&term.pods))
    })
}
