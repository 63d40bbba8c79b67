//! Checks that the pods of the chart's Deployments and DaemonSets are ready.

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams},
};
use ullage_k8s::within_deadline;

use super::Findings;
use crate::output::some_of;

pub(super) async fn check(findings: &mut Findings, client: &Client, namespace: Option<&str>) {
    let ours = ListParams::default().labels("app.kubernetes.io/name=ullage");
    let mut healthy = Vec::new();
    for (resource, counts) in [
        (ApiResource::erase::<Deployment>(&()), ["/status/readyReplicas", "/spec/replicas"]),
        (ApiResource::erase::<DaemonSet>(&()), ["/status/numberReady", "/status/desiredNumberScheduled"]),
    ] {
        let api: Api<DynamicObject> = match namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
            None => Api::all_with(client.clone(), &resource),
        };
        let workloads = match within_deadline(api.list(&ours)).await {
            Ok(workloads) => workloads,
            Err(error) => return findings.unchecked("workloads", error),
        };
        for workload in workloads {
            let [ready, wanted] =
                counts.map(|at| workload.data.pointer(at).and_then(|it| it.as_u64()).unwrap_or(0));
            let namespace = workload.namespace().unwrap_or_default();
            let kind = &resource.kind;
            let name = workload.name_any();
            let detail = format!("the {kind} {name} has {ready} of {wanted} pods ready");
            let remedy = format!(
                "`kubectl -n {namespace} get events` says why, as when Pod Security or a quota refuses them."
            );
            match ready {
                _ if ready >= wanted => healthy.push(name),
                0 => findings.error("workloads", detail, &remedy),
                // A rollout, or a node that is down.
                _ => findings.warn("workloads", detail, &remedy),
            }
        }
    }
    if !healthy.is_empty() {
        findings.ok("workloads", format!("all pods of these are ready: {}", some_of(&healthy)));
    }
}
