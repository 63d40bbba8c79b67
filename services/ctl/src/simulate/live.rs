//! Reads from Kubernetes what a cache's snapshot leaves out, and only as much as the files need.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use kube::{Api, Client, api::ApiResource, core::GroupVersionKind};
use ullage_k8s::{Kind, Pod, queue::QueueFormat};
use ullage_proto::cache::QueueStatus;

use super::{SimulatedCluster, claim_templates, workload::Workload};
use crate::pages;

const STORAGE: [&str; 5] =
    ["PersistentVolumeClaim", "PersistentVolume", "StorageClass", "CSIDriver", "CSIStorageCapacity"];

/// Which objects are needed.
#[derive(Clone, Copy)]
pub(super) enum Scope<'a> {
    /// Those that bear on these workloads' pods.
    Of(&'a [Workload]),
    /// Those that bear on any pod. A changed queue may move running pods, and let waiting ones start.
    Everything,
}

/// `queues` are the cache's.
pub(super) async fn complete(
    simulated: &mut SimulatedCluster,
    scope: Scope<'_>,
    queues: &[QueueStatus],
    client: Option<&Client>,
) -> Result<()> {
    let (workloads, is_everything) = match scope {
        Scope::Of(workloads) => (workloads, false),
        Scope::Everything => (&[][..], true),
    };
    simulated.what_if().add_queue_history(queues, !is_everything);
    let Some(client) = client else {
        ensure!(
            !is_everything,
            "a change to a queue needs the cluster's pods and queues; give --kubeconfig too"
        );
        simulated.note(
            "without --kubeconfig, classes, PodGroups, claims and volumes come only from the files".into(),
        );
        for &format in QueueFormat::ALL {
            simulated.what_if().add_queues_from(queues, format);
        }
        return Ok(());
    };
    let pods = workloads
        .iter()
        .filter_map(|it| ullage_k8s::decode::<Pod>(&it.pod(0, simulated.default_namespace())).ok());
    let pods = Vec::from_iter(pods);
    let groups =
        BTreeSet::from_iter(pods.iter().filter_map(|pod| Some((&pod.namespace, pod.group.as_ref()?))));
    let namespaces = BTreeSet::from_iter(groups.iter().map(|(namespace, _)| namespace.as_str()));
    let has_claims = pods.iter().any(|pod| !pod.claims.is_empty());
    // Members that exist count towards their group's minimum, and tie it to their domain.
    let is_member = |pod: Pod| pod.group.is_some_and(|group| groups.contains(&(&pod.namespace, &group)));

    let claiming = pods.iter().filter(|pod| pod.devices.as_ref().is_some_and(|it| !it.claims.is_empty()));
    let claiming = BTreeSet::from_iter(claiming.map(|pod| pod.namespace.as_str()));
    let templates =
        ApiResource::from_gvk(&GroupVersionKind::gvk("resource.k8s.io", "v1", claim_templates::KIND));
    for resource in simulated.kinds().into_iter().chain([templates]) {
        let is_pod = resource == Pod::resource();
        let format = QueueFormat::ALL.iter().copied().find(|format| format.resource() == resource);
        let apis = match resource.kind.as_str() {
            "Pod" | "PodGroup" | "PodDisruptionBudget" | "ResourceClaim" | claim_templates::KIND
                if is_everything =>
            {
                vec![Api::all_with(client.clone(), &resource)]
            }
            "Pod" | "PodGroup" => {
                namespaces.iter().map(|it| Api::namespaced_with(client.clone(), it, &resource)).collect()
            }
            "ResourceClaim" | claim_templates::KIND => {
                claiming.iter().map(|it| Api::namespaced_with(client.clone(), it, &resource)).collect()
            }
            kind if kind == "PriorityClass"
                || format.is_some() && (is_everything || !queues.is_empty())
                || matches!(kind, "Topology" | "HyperNode") && (is_everything || !groups.is_empty())
                || (is_everything || has_claims) && STORAGE.contains(&kind) =>
            {
                vec![Api::all_with(client.clone(), &resource)]
            }
            _ => Vec::new(),
        };
        for api in apis {
            let listed = pages::each_as_json(&api, &resource, |object| {
                if is_everything || !is_pod || ullage_k8s::decode(&object).is_ok_and(is_member) {
                    simulated.add_existing(&object);
                }
            });
            match (listed.await, format) {
                (Err(error), _) if error.code() == Some(404) => {}
                (Err(error), _)
                    if error.code() == Some(403) && is_everything && (is_pod || format.is_some()) =>
                {
                    bail!("a change to a queue needs `list` on all {}: {error}", resource.plural);
                }
                (Err(error), Some(format)) if error.code() == Some(403) => {
                    simulated.what_if().add_queues_from(queues, format);
                }
                (Err(error), _) if error.code() == Some(403) => {
                    simulated.note(format!(
                        "you may not list {}, so they come only from the files",
                        resource.plural
                    ));
                }
                (outcome, _) => outcome.with_context(|| format!("cannot list {}", resource.plural))?,
            }
        }
    }
    Ok(())
}
