//! Kubernetes objects as the API's messages, with their cgroups looked up.

use std::collections::BTreeMap;

use prost::Message;
use ullage_k8s::{Phase, Pod, local, slo};
use ullage_mesh::{MAX_MESSAGE_BYTES, clip};
use ullage_model::Resources;
use ullage_proto::informer::{
    ContainerMeta, HostApplication, Node, NodeSlo, NodeSloSpec, PodMeta, QosLevel, Thresholds,
};

use crate::{host::Cgroups, sources::Objects};

/// The rest of a message is for the value that the pods are sent with.
const MAX_PODS_BYTES: usize = MAX_MESSAGE_BYTES / 4 * 3;

pub(super) fn node(node: &local::Node) -> Node {
    let model = &node.common.model;
    Node {
        name: model.name.to_string(),
        uid: node.common.uid.to_string(),
        labels: model.labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
        annotations: node.annotations.clone(),
        capacity: amounts(&node.common.capacity),
        allocatable: amounts(&model.allocatable),
    }
}

pub(super) fn pods(pods: &Objects<local::Pod>, cgroups: &Cgroups) -> Vec<PodMeta> {
    // Anyone can write a mirror pod's annotation. A cgroup belongs to the pod with its UID, or else to the oldest
    // mirror pod that names that UID.
    let owns_cgroup = |pod: &Pod| {
        let Some(uid) = &pod.static_uid else { return true };
        let mirror_pods =
            pods.values().map(|other| &other.common).filter(|other| other.static_uid == pod.static_uid);
        !pods.contains_key(uid)
            && mirror_pods.min_by_key(|other| other.created).is_some_and(|first| first.uid == pod.uid)
    };
    let dir_of = |pod: &Pod| if owns_cgroup(pod) { cgroups.pod_dir(pod) } else { None };
    let mut pods: Vec<_> = pods.values().map(|pod| pod_meta(pod, dir_of(&pod.common), cgroups)).collect();
    if pods.iter().map(Message::encoded_len).sum::<usize>() > MAX_PODS_BYTES {
        for pod in &mut pods {
            pod.labels.clear();
            pod.annotations.clear();
            pod.metadata_cut = true;
        }
    }
    pods
}

fn pod_meta(pod: &local::Pod, pod_dir: Option<String>, cgroups: &Cgroups) -> PodMeta {
    let common = &pod.common;
    let container = |container: &local::Container| {
        let (cgroup_dir, error) =
            split(cgroups.container_dir(pod_dir.as_deref(), &container.id).map(Option::unwrap_or_default));
        ContainerMeta {
            name: container.name.to_string(),
            id: clip(&container.id),
            cgroup_dir,
            error,
            millicpu_limit: container.millicpu_limit,
            waiting: container.is_waiting,
        }
    };
    let qos_level = match pod.qos_level {
        local::QosLevel::Shared => QosLevel::SharedCores,
        local::QosLevel::Dedicated => QosLevel::DedicatedCores,
        local::QosLevel::Reclaimed => QosLevel::ReclaimedCores,
        local::QosLevel::System => QosLevel::SystemCores,
    };
    PodMeta {
        key: format!("{}/{}", common.namespace, common.name),
        uid: common.uid.to_string(),
        phase: format!("{:?}", common.phase),
        running_or_pending: matches!(common.phase, Phase::Running | Phase::Pending),
        reclaimed: common.spec().requests.any_reclaimed(),
        requests: amounts(&common.spec().requests),
        qos_level: qos_level.into(),
        qos_class: format!("{:?}", common.qos_class),
        containers: pod.containers.iter().map(container).collect(),
        cgroup_dir: pod_dir.unwrap_or_default(),
        labels: pod.labels.clone(),
        annotations: pod.annotations.clone(),
        metadata_cut: pod.metadata_cut,
        priority: common.priority,
        head: common.is_head,
        terminating: common.terminating,
        limits: amounts(&pod.limits),
        batch_limits: amounts(&pod.batch_limits),
        resizing: pod.is_resizing,
    }
}

/// `specs` has the spec as written and as merged over the defaults, if the node has a NodeSLO.
pub(super) fn node_slo(specs: Option<&(slo::Settings, slo::Settings)>, cgroups: &Cgroups) -> NodeSlo {
    let absent = || (slo::Settings::default(), slo::Settings::default().merged());
    let (written, merged) = specs.cloned().unwrap_or_else(absent);
    let application = |application: &slo::HostApplication| {
        let (cgroup_dir, error) = split(cgroups.host_application_dir(application));
        let slo::HostApplication { name, priority, qos, .. } = application.clone();
        HostApplication { name, priority, qos, cgroup_dir, error }
    };
    NodeSlo {
        exists: specs.is_some(),
        host_applications: written.spec.host_applications.iter().flatten().map(application).collect(),
        written: Some(spec(written)),
        merged: Some(spec(merged)),
    }
}

fn spec(settings: slo::Settings) -> NodeSloSpec {
    let thresholds = settings.spec.thresholds.map(|thresholds| Thresholds {
        enable: thresholds.enable,
        cpu_suppress_threshold_percent: thresholds.cpu_suppress_threshold_percent,
        cpu_suppress_min_percent: thresholds.cpu_suppress_min_percent,
        cpu_suppress_policy: thresholds.cpu_suppress_policy,
        memory_evict_threshold_percent: thresholds.memory_evict_threshold_percent,
        memory_evict_lower_percent: thresholds.memory_evict_lower_percent,
    });
    NodeSloSpec { json: settings.json.to_string(), thresholds }
}

/// A directory and an error, of which one is empty.
fn split(dir: Result<String, String>) -> (String, String) {
    dir.map_or_else(|error| (String::new(), clip(&error)), |dir| (dir, String::new()))
}

fn amounts(resources: &Resources) -> BTreeMap<String, i64> {
    resources.iter().map(|(name, amount)| (name.to_string(), amount)).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::host::tests::Tree;

    #[test]
    fn no_two_pods_have_one_cgroup() {
        let tree = Tree::new();
        for uid in ["a", "static"] {
            tree.write_v2_cgroup(&format!("kubepods/besteffort/pod{uid}"), 0, 0);
        }
        let objects =
            [("a", None, 9), ("b", Some("a"), 0), ("c", Some("static"), 2), ("d", Some("static"), 1)];
        let objects = objects.map(|(uid, static_uid, created)| {
            let common =
                Pod { uid: uid.into(), static_uid: static_uid.map(Into::into), created, ..Pod::default() };
            (uid.into(), Arc::new(local::Pod { common, ..Default::default() }))
        });
        let metas = pods(&objects.into(), &tree.cgroups());
        assert_eq!(
            metas.iter().map(|meta| meta.cgroup_dir.is_empty()).collect::<Vec<_>>(),
            [false, true, true, false]
        );
    }

    #[test]
    fn too_large_a_pod_list_drops_metadata_and_keeps_every_pod() {
        let cgroups = Tree::new().cgroups();
        let pod = Arc::new(local::Pod {
            annotations: [("a".into(), "x".repeat(4000))].into(),
            ..Default::default()
        });
        for (count, is_cut) in [(700, false), (1100, true)] {
            let metas = pods(&(0..count).map(|n| (n.to_string().into(), pod.clone())).collect(), &cgroups);
            assert_eq!(metas.len(), count);
            assert!(
                metas.iter().all(|meta| meta.metadata_cut == is_cut && meta.annotations.is_empty() == is_cut)
            );
        }
    }
}
