//! The weight policy beside a real kubelet, and Koordinator's pods.

use std::{fs, time::Duration};

use anyhow::Result;
use kube::{ResourceExt, api::Patch};
use serde_json::{Value, json};
use tokio::time::sleep;
use ullage_model::resources::{BATCH_CPU, BATCH_MEMORY, RECLAIMED_MILLICPU};
use ullage_sandbox::real_node::RealNode;

use super::{
    delete, isolated, reaches, real_pod,
    reclaimer::{number, quota},
};
use crate::harness::*;

const BURSTABLE: &str = "kubepods/burstable";

#[tokio::test]
#[ignore = "tier real-node: needs root and cgroup v1"]
async fn batch_work_uses_what_is_idle_at_the_lowest_weight() -> Result<()> {
    isolated(async || {
        let cluster = &Cluster::bare().await?;
        cluster.sandbox.install_crds(&ullage_k8s::crds()?).await?;
        let mut node = RealNode::start(&cluster.sandbox, NODE, []).await?;
        // The control plane runs on the node too, so the defaults would leave little.
        let flags = ["--cpu-reclaim-threshold-percent", "90", "--growth-window", "2s"];
        let _services = [cluster.start("informer", &[])?, cluster.start("reporter", &[])?, cluster.start("reclaimer", &flags)?];
        let _scheduling = cluster.start_scheduling()?;
        koordinators_pod_runs_unchanged(cluster).await?;

        let spin = format!("{}wait", "while :; do :; done & ".repeat(std::thread::available_parallelism()?.get()));
        let asked = json!({"requests": {"cpu": "500m"}, "limits": {RECLAIMED_MILLICPU: "10"}});
        let batch = &run(cluster, "batch", asked, &spin).await?;
        run(cluster, "web", json!({"requests": {"cpu": "200m"}}), "sleep 1d").await?;
        have_shares([(batch, 2), (BURSTABLE, 204)]).await?;
        until("the batch pod to use far more than it asked for", async || Ok(millicpu([batch]).await?[0] > 1000)).await?;

        node.restart_kubelet(&cluster.sandbox).await?;
        let resize = json!({"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": "600m"}}}]}});
        cluster.pods().patch_subresource("resize", "batch", &Default::default(), &Patch::Strategic(resize)).await?;
        until("the resize", async || {
            Ok(json!(cluster.pods().get("batch").await?)["status"]["containerStatuses"][0]["resources"]["requests"]["cpu"] == "600m")
        })
        .await?;
        have_shares([(batch, 2), (BURSTABLE, 204)]).await?;

        // The idle service's weight does not count for the batch pod against a Guaranteed one.
        run(cluster, "db", json!({"limits": {"cpu": "100m", "memory": "32Mi"}}), "sleep 1d").await?;
        have_shares([(batch, 2), (BURSTABLE, 102)]).await?;
        cluster.set_thresholds(json!({"enable": false})).await?;
        have_shares([(batch, 614), (BURSTABLE, 819)]).await?;
        cluster.set_thresholds(json!({})).await?;

        // An ordinary BestEffort pod has no weight to protect it, so its delay does.
        let meek = &run(cluster, "meek", json!({}), &spin).await?;
        let events = cluster.events(NODE, "ReclaimedPodsThrottled").await?;
        assert!(events[0].starts_with("default/meek waits for CPU"), "{events:?}");
        until("the ordinary pod to have the node", async || {
            let [meek, batch] = millicpu([meek, batch]).await?;
            Ok(meek > 10 * batch)
        })
        .await?;
        delete(cluster, &["meek"]).await?;
        cluster.events(NODE, "ReclaimedPodsReleased").await?;
        until("the quota to go", async || Ok(quota(batch)? < 0)).await?;
        cluster.cnr_where("the node's load", |cnr| cnr["spec"].to_string().contains("ullage.dev/cpu-usage")).await.map(drop)
    })
    .await
}

/// Returns the pod's cgroup.
async fn run(cluster: &Cluster, name: &str, resources: Value, script: &str) -> Result<String> {
    let mut pod = real_pod(name, resources, script);
    pod["spec"]["nodeName"] = Value::Null;
    pod["spec"]["schedulerName"] = "ullage".into();
    cluster.create(pod).await?;
    let pod = reaches(cluster, name, "Running").await?;
    let class = json!(pod)["status"]["qosClass"]
        .as_str()
        .unwrap_or_default()
        .to_lowercase()
        .replace("guaranteed", "");
    Ok(format!("kubepods/{class}/pod{}", pod.uid().unwrap_or_default()))
}

async fn have_shares(wanted: [(&str, i64); 2]) -> Result<()> {
    let has = |&(dir, shares): &(&str, i64)| number("cpu", dir, "cpu.shares").is_ok_and(|it| it == shares);
    until(&format!("the shares {wanted:?}"), async || Ok(wanted.iter().all(has))).await
}

/// What each cgroup uses in the same second.
async fn millicpu<const N: usize>(dirs: [&String; N]) -> Result<[i64; N]> {
    let read = || dirs.iter().map(|dir| number("cpuacct", dir, "cpuacct.usage")).collect::<Result<Vec<_>>>();
    let before = read()?;
    sleep(Duration::from_secs(1)).await;
    let after = read()?;
    Ok(std::array::from_fn(|index| (after[index] - before[index]) / 1_000_000))
}

async fn koordinators_pod_runs_unchanged(cluster: &Cluster) -> Result<()> {
    let resources = json!({"requests": {BATCH_CPU: "100", BATCH_MEMORY: "32Mi"}, "limits": {BATCH_CPU: "200", BATCH_MEMORY: "64Mi"}});
    // This is why the cache lists the resources on the Node before it binds.
    cluster.create(real_pod("unlisted", resources.clone(), "sleep 1d")).await?;
    let reason =
        reaches(cluster, "unlisted", "Failed").await?.status.and_then(|it| it.reason).unwrap_or_default();
    assert!(reason.starts_with("OutOfkubernetes.io/batch-"), "{reason}");

    let dir = run(cluster, "koordinated", resources, "sleep 1d").await?;
    let limit = format!("/sys/fs/cgroup/memory/{dir}/memory.limit_in_bytes");
    until("its memory limit", async || Ok(fs::read_to_string(&limit)?.trim() == (64 << 20).to_string())).await
}
