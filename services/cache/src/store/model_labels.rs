//! A pod's labels as schedulers get them: its own, and those that are [derived](ullage_model::derived_labels) from it.

use std::sync::Arc;

use ullage_k8s::Pod;
use ullage_model::{Labels, Name, Shared};

pub(crate) fn model_labels(pod: &Pod) -> Arc<Labels> {
    let derived: Vec<(Name, Name)> = Vec::new();
    if derived.is_empty() {
        return pod.labels.clone();
    }
    let mut labels = Labels::clone(&pod.labels);
    labels.extend(derived);
    Arc::new(labels).shared()
}
