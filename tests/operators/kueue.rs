//! The examples of docs/using/kueue.md with the real Kueue, on a cluster that is kept full.

mod install;

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::ListParams};
use serde_json::{Value, json};
use ullage_k8s::{annotations, queue::QUEUE_LABEL};
use ullage_sandbox::RUN_TIME_ANNOTATION;

use self::install::{Kueue, example};
use super::{
    install::{GPU, api_of, apply, object},
    observe::{is_running, not_scheduled, step},
};
use crate::harness::*;

pub(super) async fn run_scenarios() -> Result<()> {
    let kueue = Kueue::start().await?;
    // Each goes on from where the last one ended.
    let scenarios = async {
        held_work_takes_nothing_and_starts_whole_once_admitted(&kueue).await?;
        evicted_work_frees_its_nodes_and_reservations(&kueue).await?;
        a_gang_names_the_resource_quota_that_keeps_it_short(&kueue).await?;
        a_job_in_a_queue_of_ours_passes_both(&kueue).await
    };
    if let Err(error) = scenarios.await {
        let columns = "NAME:metadata.name,NODE:spec.nodeName,WHY:status.conditions[*].message";
        bail!(
            "{error:#}\n{}",
            kueue.cluster.kubectl(&format!("get pods,workloads -o custom-columns={columns}")).await?
        );
    }
    Ok(())
}

async fn held_work_takes_nothing_and_starts_whole_once_admitted(kueue: &Kueue) -> Result<()> {
    let cluster = &kueue.cluster;
    // The node of the other GPU model is free too.
    kueue.submit_job("first", |_| {}).await?;
    kueue.runs_whole("first", 3).await?;
    kueue.create_outsider("filler", "a100").await?;
    cluster.bound("filler").await?;

    kueue.submit_job("second", |pod| pod["spec"]["priorityClassName"] = "urgent".into()).await?;
    kueue.is_held("second").await?;
    // Kueue orders workloads of one priority by their creation time, which is in whole seconds.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    // Without their gates they would preempt the running pods.
    kueue.submit_pods("gated", "urgent").await?;
    kueue.is_held("gated").await?;
    kueue.create_outsider("later", "a100").await?;
    cluster.waits("later", "Unschedulable").await?;
    cluster.remove("filler").await?;
    cluster.bound("later").await?;
    for gauge in ["units", "holds", "reserving"] {
        cluster.admin_shows("cache", "/metrics", &format!("ullage_cache_{gauge} 0\n")).await?;
    }
    ensure!(kueue.members("second").await?.is_empty(), "a suspended Job has pods");
    kueue.runs_whole("first", 3).await?;

    cluster.kubectl("delete job first").await?;
    kueue.runs_whole("second", 3).await?;
    for name in ["gated-0", "gated-1"] {
        cluster.waits(name, "SchedulingGated").await?;
    }
    cluster.kubectl("delete job second").await?;
    kueue.runs_whole("gated", 2).await
}

/// The cache would keep a starving gang's reservation, and a lost member's, for longer than a step may take.
async fn evicted_work_frees_its_nodes_and_reservations(kueue: &Kueue) -> Result<()> {
    let cluster = &kueue.cluster;
    let outsiders = ["outsider-0", "outsider-1", "outsider-2"];
    let take_all_nodes = async |evicted: &str| {
        for name in outsiders {
            if cluster.pods().get_opt(name).await?.is_none() {
                kueue.create_outsider(name, "h100").await?;
            }
        }
        cluster.waits(outsiders[2], "Unschedulable").await?;
        kueue.set_active(evicted, false).await?;
        for name in outsiders {
            step(&format!("{name} to get a node of {evicted}"), async || {
                Ok(node_of(&cluster.pods().get(name).await?))
            })
            .await?;
        }
        cluster.admin_shows("cache", "/metrics", "ullage_cache_reserving 0\n").await
    };
    take_all_nodes("gated").await?;

    // The quota has room for this Job, and the nodes do not.
    kueue.submit_job("starving", |_| {}).await?;
    kueue.waits("starving", 3, "Unschedulable", "").await?;
    cluster.admin_shows("cache", "/metrics", "ullage_cache_reserving 1\n").await?;
    for name in &outsiders[1..] {
        cluster.remove(name).await?;
    }
    take_all_nodes("starving").await?;

    for name in outsiders {
        cluster.remove(name).await?;
    }
    kueue.set_active("starving", true).await?;
    kueue.runs_whole("starving", 3).await?;
    take_all_nodes("starving").await?;
    cluster.kubectl("delete job starving").await?;
    for name in outsiders.into_iter().chain(["later"]) {
        cluster.remove(name).await?;
    }
    Ok(())
}

async fn a_gang_names_the_resource_quota_that_keeps_it_short(kueue: &Kueue) -> Result<()> {
    let cluster = &kueue.cluster;
    apply(cluster, &example("ResourceQuota")?).await?;
    let used = r"--for=jsonpath={.status.used.requests\.nvidia\.com/gpu}=0";
    cluster.kubectl(&format!("wait resourcequota/team {used}")).await?;
    kueue.submit_job("short", |_| {}).await?;
    let cause = "would exceed ResourceQuota team (requests.nvidia.com/gpu: 8 more, with 16 of 16 used)";
    kueue.waits("short", 2, "MissingMembers", cause).await?;
    cluster.kubectl("delete resourcequota team").await?;
    kueue.runs_whole("short", 3).await
}

async fn a_job_in_a_queue_of_ours_passes_both(kueue: &Kueue) -> Result<()> {
    let cluster = &kueue.cluster;
    let in_vision = |pod: &mut Value| pod["metadata"]["labels"][QUEUE_LABEL] = "vision".into();
    let mut queue = example("Queue")?;
    apply(cluster, &queue).await?;
    kueue.submit_job("both", in_vision).await?;
    kueue.is_held("both").await?;
    cluster.kubectl("delete job short").await?;
    kueue.waits("both", 3, "QueueLimit", "vision").await?;
    queue["spec"]["limit"][GPU] = 48.into();
    apply(cluster, &queue).await?;
    kueue.runs_whole("both", 3).await?;

    // Our limit has room for another, and Kueue's quota does not.
    kueue.submit_job("both-again", in_vision).await?;
    kueue.is_held("both-again").await?;
    cluster.kubectl("delete job both").await?;
    kueue.runs_whole("both-again", 3).await
}

impl Kueue {
    /// `edit` gets the pod template.
    async fn submit_job(&self, name: &str, edit: impl FnOnce(&mut Value)) -> Result<()> {
        let mut job: Value = serde_json::from_str(&example("Job")?.to_string().replace("my-job", name))?;
        let template = &mut job["spec"]["template"];
        template["metadata"]["annotations"][RUN_TIME_ANNOTATION] = "1h".into();
        edit(template);
        apply(&self.cluster, &job).await
    }

    async fn submit_pods(&self, group: &str, priority: &str) -> Result<()> {
        for index in 0..2 {
            let mut pod: Value =
                serde_json::from_str(&example("Pod")?.to_string().replace("my-group", group))?;
            pod["metadata"]["name"] = format!("{group}-{index}").into();
            pod["spec"]["priorityClassName"] = priority.into();
            self.cluster.create(pod).await?;
        }
        Ok(())
    }

    /// A pod that Kueue does not manage, and that takes a whole node with this GPU model.
    async fn create_outsider(&self, name: &str, model: &str) -> Result<()> {
        let mut pod = pod(name, json!({GPU: 8}));
        pod["spec"]["nodeSelector"] = json!({"gpu": model});
        self.cluster.create(pod).await
    }

    /// The gang's pods that are not terminating.
    async fn members(&self, gang: &str) -> Result<Vec<Pod>> {
        let mut pods = self.cluster.pods().list(&ListParams::default()).await?.items;
        pods.retain(|pod| {
            pod.annotations().get(annotations::GROUP).is_some_and(|it| it == gang)
                && pod.metadata.deletion_timestamp.is_none()
        });
        Ok(pods)
    }

    /// Kueue's Workload for the Job or the group of pods with this name.
    async fn workload(&self, name: &str) -> Result<Option<Value>> {
        let workloads = api_of(&self.cluster, &object("kueue.x-k8s.io/v1beta2", "Workload", name))?;
        let mut all = workloads.list(&ListParams::default()).await?.into_iter();
        let found =
            all.find(|it| it.name_any() == name || it.owner_references().iter().any(|it| it.name == name));
        Ok(found.map(|workload| json!(workload)))
    }

    /// Kueue evicts a Workload that is not active.
    async fn set_active(&self, name: &str, is_active: bool) -> Result<()> {
        let workload = self.workload(name).await?.context("there is no such Workload")?;
        let name = workload["metadata"]["name"].as_str().unwrap_or_default();
        let patch = json!({"spec": {"active": is_active}});
        self.cluster.kubectl(&format!("patch workload {name} --type=merge --patch={patch}")).await.map(drop)
    }

    async fn is_held(&self, name: &str) -> Result<()> {
        step(&format!("Kueue to find no quota for {name}"), async || {
            let workload = self.workload(name).await?.unwrap_or_default();
            let mut conditions = workload["status"]["conditions"].as_array().into_iter().flatten();
            Ok(conditions.any(|it| it["type"] == "QuotaReserved" && it["status"] == "False").then_some(()))
        })
        .await
    }

    /// Waits for the gang to have so many pods, each with this reason and `text` in its message. One that is bound fails.
    async fn waits(&self, gang: &str, count: usize, reason: &str, text: &str) -> Result<()> {
        step(&format!("{gang} to wait as {reason}, with {text:?}"), async || {
            let pods = self.members(gang).await?;
            ensure!(pods.iter().all(|pod| node_of(pod).is_none()), "a pod was bound");
            let says_so = |pod: &Pod| {
                not_scheduled(pod).is_some_and(|it| {
                    it.reason.as_deref() == Some(reason)
                        && it.message.as_ref().is_some_and(|it| it.contains(text))
                })
            };
            Ok((pods.len() == count && pods.iter().all(says_so)).then_some(()))
        })
        .await
    }

    /// Waits for the gang to run. Its pods must have been placed in one commit, on the flavor's nodes.
    async fn runs_whole(&self, gang: &str, count: usize) -> Result<()> {
        let pods = step(&format!("{gang} to run"), async || {
            Ok(Some(self.members(gang).await?)
                .filter(|pods| pods.len() == count && pods.iter().all(is_running)))
        })
        .await?;
        let commits = BTreeSet::from_iter(pods.iter().map(|pod| pod.annotations().get(annotations::COMMIT)));
        let nodes = BTreeSet::from_iter(pods.iter().filter_map(node_of));
        ensure!(commits.len() == 1 && !commits.contains(&None), "{gang} started in parts: {commits:?}");
        ensure!(
            nodes.len() == count && nodes.iter().all(|it| it.starts_with("h100")),
            "{gang} is on {nodes:?}"
        );
        Ok(())
    }
}
