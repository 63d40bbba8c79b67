//! Which pods a selector selects. That depends on the labels of the cluster's namespaces.

use super::Cluster;
use crate::{LabelSelector, Labels, Name, PodInfo, PodSelector, SchedulingSpec};

impl PodSelector {
    /// Whether a pod with these labels in this namespace is selected.
    pub fn matches(&self, namespace: &Name, labels: &Labels, cluster: &Cluster) -> bool {
        let by_selector = |selector: &LabelSelector| selector.matches(cluster.namespace_labels(namespace));
        (self.namespaces.contains(namespace) || self.namespace_selector.as_ref().is_some_and(by_selector))
            && self.labels.as_ref().is_some_and(|selector| selector.matches(labels))
    }

    /// Whether any pod on a node is selected.
    pub fn matches_any(&self, cluster: &Cluster) -> bool {
        let mut pods = cluster.candidates_for(self).into_iter().filter_map(|occupant| occupant.pod_info());
        pods.any(|pod| !pod.is_nominated && self.matches(&pod.namespace, &pod.labels, cluster))
    }
}

impl SchedulingSpec {
    pub(crate) fn has_required_rule_about(&self, pod: &PodInfo, cluster: &Cluster) -> bool {
        self.required_pod_selectors().any(|selector| selector.matches(&pod.namespace, &pod.labels, cluster))
    }
}
