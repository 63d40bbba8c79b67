//! What has become of a job's pods and its PodGroup.

use std::{collections::BTreeSet, fmt::Write, time::Duration};

use anyhow::{Result, anyhow, ensure};
use k8s_openapi::api::core::v1::{Pod, PodCondition};
use kube::{ResourceExt, api::DynamicObject};
use serde_json::json;
use ullage_k8s::group::Dialect;

use super::{
    install::{GPU, Installation},
    job::Job,
    recipe::Operator,
};
use crate::harness::*;

/// Shorter than the time for which capacity is kept for a replacement, so that a step cannot pass by waiting that out.
const STEP_TIME: Duration = Duration::from_secs(50);

pub(super) async fn step<T>(what: &str, check: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
    let outcome = tokio::time::timeout(STEP_TIME, eventually(what, check)).await;
    outcome.map_err(|_| anyhow!("gave up waiting for {what}"))?
}

fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}

fn has_ended(pod: &Pod) -> bool {
    matches!(phase(pod), "Succeeded" | "Failed")
}

pub(super) fn is_running(pod: &Pod) -> bool {
    phase(pod) == "Running"
}

pub(super) fn is_head(pod: &Pod) -> bool {
    pod.name_any().contains("-master-") || pod.name_any().contains("-head")
}

fn has_gpus(pod: &Pod) -> bool {
    !json!(pod.spec)["containers"][0]["resources"]["limits"][GPU].is_null()
}

pub(super) fn not_scheduled(pod: &Pod) -> Option<&PodCondition> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|it| it.type_ == "PodScheduled" && it.status == "False")
}

fn is_unschedulable(pod: &Pod) -> bool {
    not_scheduled(pod).is_some_and(|it| it.reason.as_deref() == Some("Unschedulable"))
}

fn is_owned_by(object: &impl ResourceExt, name: &str) -> bool {
    object.owner_references().iter().any(|owner| owner.name == name)
}

pub(super) fn uids(pods: &[Pod]) -> BTreeSet<String> {
    pods.iter().filter_map(ResourceExt::uid).collect()
}

impl Installation {
    /// Fails if a node's GPUs are given twice, which a simulated kubelet would not notice.
    pub(super) async fn all_pods(&self) -> Result<Vec<Pod>> {
        let pods = self.cluster.pods().list(&Default::default()).await?.items;
        let mut taken = BTreeSet::new();
        for node in pods.iter().filter(|pod| has_gpus(pod) && !has_ended(pod)).filter_map(node_of) {
            ensure!(taken.insert(node.clone()), "two pods have the GPUs of {node}");
        }
        Ok(pods)
    }

    pub(super) async fn all_groups(&self) -> Result<Vec<DynamicObject>> {
        let is_coscheduling = self.recipe.values.iter().any(|it| it.starts_with("crds.coschedulingPodGroup"));
        let dialect = if is_coscheduling { Dialect::Coscheduling } else { Dialect::Volcano };
        Ok(self.cluster.groups(dialect).list(&Default::default()).await?.items)
    }

    /// The job's pods that have not ended and are not terminating.
    async fn members(&self, job: Job) -> Result<Vec<Pod>> {
        let mut pods = self.all_pods().await?;
        pods.retain(|pod| {
            is_owned_by(pod, &self.name_of(job))
                && !has_ended(pod)
                && pod.metadata.deletion_timestamp.is_none()
        });
        Ok(pods)
    }

    /// `ullage simulate` makes the pods and the minimum that the operator has made, and `explain` finds them by their owner.
    pub(super) async fn is_as_simulated(&self, job: Job) -> Result<()> {
        let (cluster, name, manifest) = (&self.cluster, self.name_of(job), self.manifest(job)?);
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "none"}});
        let dump = format!("{node}{}", cluster.kubectl("get priorityclasses -o json").await?);
        std::fs::write(cluster.path("dump.json"), dump)?;
        std::fs::write(cluster.path("job.json"), manifest.to_string())?;
        let unit = cluster.ask_json("simulate -f job.json --cluster dump.json").await?["units"][0].take();

        // KubeRay's names have random endings.
        let role = |pod: &str| ["head", "master", "worker"].into_iter().find(|role| pod.contains(role));
        let mut real = Vec::from_iter(self.members(job).await?.iter().map(|pod| role(&pod.name_any())));
        let mut simulated =
            Vec::from_iter(unit["waiting"].as_array().into_iter().flatten().map(|it| role(it.as_str()?)));
        real.sort_unstable();
        simulated.sort_unstable();
        let group = self.all_groups().await?.into_iter().find(|it| is_owned_by(it, &name));
        let minimum = group.map(|it| it.data["spec"]["minMember"].clone()).unwrap_or_default();
        ensure!(
            real == simulated && unit["shortage"]["needed"] == minimum,
            "{real:?} with {minimum}, but {unit}"
        );

        let owner = format!("{}/{name}", manifest["kind"].as_str().unwrap_or_default());
        let explained = cluster.ask_json(&format!("explain {owner}")).await?;
        ensure!(explained["kind"] == "group", "{explained}");
        Ok(())
    }

    fn pod_count(&self, job: Job) -> usize {
        job.nodes + usize::from(self.recipe.operator == Operator::KubeRay)
    }

    /// Waits for all of the job's pods to be unschedulable. One that is bound fails.
    pub(super) async fn waits(&self, job: Job) -> Result<()> {
        step(&format!("{} to wait", job.name), async || {
            let pods = self.members(job).await?;
            ensure!(pods.iter().all(|pod| node_of(pod).is_none()), "a pod was bound");
            Ok((pods.len() == self.pod_count(job) && pods.iter().all(is_unschedulable)).then_some(()))
        })
        .await
    }

    /// Waits for the job to run on so many nodes with its head, and for its other pods to be unschedulable.
    /// Returns the pods that run.
    pub(super) async fn runs_on(&self, job: Job, nodes: usize) -> Result<Vec<Pod>> {
        step(&format!("{} to run on {nodes} node(s)", job.name), async || {
            let (running, others): (Vec<_>, Vec<_>) =
                self.members(job).await?.into_iter().partition(is_running);
            let is_right = running.len() + others.len() == self.pod_count(job)
                && running.iter().filter(|pod| has_gpus(pod)).count() == nodes
                && running.iter().any(is_head)
                && others.iter().all(is_unschedulable);
            Ok(is_right.then_some(running))
        })
        .await
    }

    /// Waits for all of the job's pods to run, and for its PodGroup to say so.
    pub(super) async fn runs(&self, job: Job) -> Result<Vec<Pod>> {
        let pods = self.runs_on(job, job.nodes).await?;
        step(&format!("the PodGroup of {} to be Running", job.name), async || {
            let group =
                self.all_groups().await?.into_iter().find(|group| is_owned_by(group, &self.name_of(job)));
            let status = group.map(|mut group| group.data["status"].take()).unwrap_or_default();
            Ok((status["phase"] == "Running" && status["running"] == pods.len()).then_some(()))
        })
        .await?;
        Ok(pods)
    }

    pub(super) async fn are_gone(&self, pods: &[Pod]) -> Result<()> {
        step("the old pods to be gone", async || {
            Ok(uids(&self.all_pods().await?).is_disjoint(&uids(pods)).then_some(()))
        })
        .await
    }

    /// The pods and PodGroups, for a failure's message.
    pub(super) async fn describe(&self) -> Result<String> {
        let mut text = String::new();
        for pod in self.cluster.pods().list(&Default::default()).await? {
            let why = not_scheduled(&pod).map(|it| (&it.reason, &it.message));
            let place = node_of(&pod).unwrap_or_else(|| json!(why).to_string());
            writeln!(text, "  pod {} is {}: {place}", pod.name_any(), phase(&pod))?;
        }
        for group in self.all_groups().await? {
            writeln!(
                text,
                "  group {} is {}: {}",
                group.name_any(),
                group.data["status"]["phase"],
                group.data["spec"]
            )?;
        }
        Ok(text)
    }
}
