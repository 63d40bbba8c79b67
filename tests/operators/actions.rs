//! What users and kubelets do to the cluster.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::Patch};
use serde_json::json;

use super::{
    install::{GPU, Installation, NODES, api_of, apply, object},
    job::Job,
    observe::{is_running, step},
};
use crate::harness::*;

impl Installation {
    /// Creates the job, or changes its size.
    pub(super) async fn submit(&self, job: Job) -> Result<()> {
        apply(&self.cluster, &self.manifest(job)?).await
    }

    /// Submits a job for which there is no room.
    pub(super) async fn enqueue(&self, job: Job) -> Result<()> {
        self.submit_and(job, self.waits(job)).await
    }

    /// Submits a job for which there is room, and returns its pods.
    pub(super) async fn launch(&self, job: Job) -> Result<Vec<Pod>> {
        self.submit_and(job, self.runs(job)).await
    }

    /// training-operator sometimes makes a job's PodGroup and then no pods, so a job that takes long is annotated to have
    /// it reconciled again.
    async fn submit_and<T>(&self, job: Job, outcome: impl Future<Output = Result<T>>) -> Result<T> {
        self.submit(job).await?;
        let reconcile_again = async {
            tokio::time::sleep(std::time::Duration::from_secs(15)).await;
            let patch =
                Patch::Merge(json!({"metadata": {"annotations": {"example.com/reconcile": "again"}}}));
            api_of(&self.cluster, &self.manifest(job)?)?
                .patch(&self.name_of(job), &Default::default(), &patch)
                .await?;
            std::future::pending().await
        };
        tokio::select! {
            outcome = outcome => outcome,
            failure = reconcile_again => failure,
        }
    }

    /// Its pods go later, when the garbage collector gets to them.
    pub(super) async fn delete(&self, job: Job) -> Result<()> {
        api_of(&self.cluster, &self.manifest(job)?)?.delete(&self.name_of(job), &Default::default()).await?;
        Ok(())
    }

    /// Has a Deployment take so many nodes, through kube-scheduler.
    pub(super) async fn scale_service(&self, nodes: usize) -> Result<()> {
        let labels = json!({"app": "service"});
        let mut spec = pod("", json!({GPU: 8}))["spec"].take();
        spec["schedulerName"] = "default-scheduler".into();
        spec["priorityClassName"] = "service".into();
        let mut service = object("apps/v1", "Deployment", "service");
        service["spec"] = json!({
            "replicas": nodes,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        });
        apply(&self.cluster, &service).await?;
        step(&format!("the service to have {nodes} pod(s)"), async || {
            let mut pods = self.all_pods().await?;
            pods.retain(|pod| pod.name_any().starts_with("service-"));
            Ok((pods.len() == nodes && pods.iter().all(is_running)).then_some(()))
        })
        .await
    }

    /// Reports, as a kubelet would, that the pod's container has exited.
    pub(super) async fn exit(&self, pod: &Pod, exit_code: i32) -> Result<()> {
        let mut container = json!(pod.status)["containerStatuses"][0].take();
        container["state"] = json!({"terminated": {"exitCode": exit_code}});
        container["ready"] = false.into();
        container["started"] = false.into();
        let phase = if exit_code == 0 { "Succeeded" } else { "Failed" };
        let patch = Patch::Merge(json!({"status": {"phase": phase, "containerStatuses": [container]}}));
        self.cluster.pods().patch_status(&pod.name_any(), &Default::default(), &patch).await?;
        Ok(())
    }

    pub(super) async fn uncordon(&self, name: &str) -> Result<()> {
        let mut node = object("v1", "Node", name);
        node["spec"]["unschedulable"] = false.into();
        apply(&self.cluster, &node).await
    }

    /// Leaves an empty cluster, whatever state a scenario ended in.
    pub(super) async fn clear(&mut self) -> Result<()> {
        self.round += 1;
        self.operator.thaw()?;
        let jobs = api_of(&self.cluster, &self.manifest(Job::new("any", 1))?)?;
        jobs.delete_collection(&Default::default(), &Default::default()).await?;
        self.scale_service(0).await?;
        for node in NODES {
            self.uncordon(node).await?;
        }
        step("an empty cluster", async || {
            self.cluster.pods().delete_collection(&Default::default(), &Default::default()).await?;
            Ok((self.all_pods().await?.is_empty() && self.all_groups().await?.is_empty()).then_some(()))
        })
        .await
    }
}
