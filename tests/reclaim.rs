//! Taking capacity back, with a real API server and a tree of files for cgroup v2.

use std::time::Duration;

use anyhow::Result;
use kube::{ResourceExt, api::Patch};
use loadtest::proxy::{Proxy, Treatment};
use serde_json::json;
use tokio::time::{Instant, sleep};
use ullage_model::resources::{BATCH_CPU, BATCH_MEMORY, RECLAIMED_MEMORY, RECLAIMED_MILLICPU};
use ullage_sandbox::SimulatedNode;

use crate::harness::*;

const GUARD: &str = "{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: all}, spec: {minAvailable: 9, selector: {}}}";

/// A running pod that uses 2 GiB. Returns its cgroup's path.
pub(crate) async fn run_batch(cluster: &Cluster, host: &HostTree) -> Result<String> {
    let mut batch = pod("batch", json!({RECLAIMED_MILLICPU: "1500", RECLAIMED_MEMORY: "3Gi"}));
    batch["spec"]["nodeName"] = NODE.into();
    cluster.create(batch).await?;
    let dir = format!("kubepods/besteffort/pod{}", cluster.pods().get("batch").await?.uid().unwrap());
    for (file, text) in [
        ("cpu.max", "max 100000\n"),
        ("cpu.idle", "0\n"),
        ("cpu.weight", "1\n"),
        ("memory.max", "max\n"),
        ("cgroup.kill", ""),
    ] {
        host.write(&format!("sys/fs/cgroup/{dir}/{file}"), text)?;
    }
    host.add_cgroup(&dir, 2 << 30)?;
    let running = Patch::Merge(json!({"status": {"phase": "Running"}}));
    cluster.pods().patch_status("batch", &Default::default(), &running).await?;
    Ok(format!("sys/fs/cgroup/{dir}"))
}

async fn shows(host: &HostTree, dir: &str, file: &str, want: &str) -> Result<()> {
    until(&format!("{file} to be {want}"), async || Ok(host.read(&format!("{dir}/{file}"))? == want)).await
}

#[tokio::test]
async fn limits_follow_the_node_slo_and_fail_closed() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    let dir = &run_batch(&cluster, &host).await?;
    let [mut informer, _reclaimer, _reporter] = cluster.start_node_services(&host)?;
    shows(&host, dir, "cpu.idle", "1").await?;
    shows(&host, dir, "memory.max", "3221225472").await?;

    for (thresholds, quota, offer) in [
        (json!({"cpuSuppressThresholdPercent": 10}), "80000", 800),
        (json!({"enable": false}), "max", 0),
        (json!({}), "max", 4800),
    ] {
        cluster.set_thresholds(thresholds).await?;
        shows(&host, dir, "cpu.max", &format!("{quota} 100000")).await?;
        cluster.offers(RECLAIMED_MILLICPU, Some(offer)).await?;
        let findings = cluster.attempt(ULLAGE, "doctor").await?.1;
        assert_eq!(findings.contains("turn reclaim off on node-a"), offer == 0, "{findings}");
    }

    informer.kill();
    shows(&host, dir, "cpu.max", "2000 100000").await?;
    let _informer = cluster.start("informer", &["--host-root", host.root()])?;
    cluster.offers(RECLAIMED_MILLICPU, Some(4800)).await?;
    std::fs::remove_file(format!("{}/{dir}/memory.max", host.root()))?;
    cluster.offers(RECLAIMED_MILLICPU, Some(0)).await.map(drop)
}

#[tokio::test]
async fn a_disruption_budget_holds_until_memory_runs_out() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    let dir = &run_batch(&cluster, &host).await?;
    cluster.kubectl_apply(&format!("---\n{GUARD}")).await?;
    host.use_memory_gib(12)?;
    let _services = cluster.start_node_services(&host)?;
    cluster.admin_shows("reclaimer", "/metrics", r#"evictions_total{outcome="failed"}"#).await?;
    assert_eq!(host.read(&format!("{dir}/cgroup.kill"))?, "");
    cluster.offers(RECLAIMED_MILLICPU, Some(0)).await?;

    host.use_memory_gib(15)?;
    shows(&host, dir, "cgroup.kill", "1").await?;
    let events = cluster.events("batch", "Killed").await?;
    assert!(
        events[0].contains("15360 of 16384 MiB of memory (93%)") && events[0].contains("2048 MiB"),
        "{events:?}"
    );
    until("its work to count as lost", async || {
        let metrics = cluster.admin("reclaimer", "/metrics").await?;
        Ok(metrics.lines().any(|line| {
            line.contains(r#"memory_byte_seconds_total{kind="lost"}"#) && !line.ends_with(" 0.0")
        }))
    })
    .await
}

#[tokio::test]
async fn a_service_that_stays_delayed_has_batch_work_throttled_then_refused_then_evicted() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    let dir = &run_batch(&cluster, &host).await?;
    let mut web = pod("web", json!({}));
    web["spec"]["nodeName"] = NODE.into();
    cluster.create(web).await?;
    let web = &format!("kubepods/besteffort/pod{}", cluster.pods().get("web").await?.uid().unwrap());
    host.add_cgroup(web, 1 << 30)?;
    let _services = cluster.start_node_services(&host)?;
    cluster.offers(RECLAIMED_MILLICPU, Some(HostTree::IDLE_MILLICPU)).await?;
    let start = Instant::now();
    // It runs for 400 ms of each second. Once its baseline has been taken, it waits for memory for 500.
    let stalling = async {
        loop {
            let millis = start.elapsed().as_millis();
            host.write(&format!("sys/fs/cgroup/{web}/cpu.stat"), &format!("usage_usec {}\n", millis * 400))?;
            host.write(
                &format!("sys/fs/cgroup/{web}/memory.pressure"),
                &format!("some avg10=0.00 total={}\n", millis.saturating_sub(7000) * 500),
            )?;
            sleep(Duration::from_millis(20)).await;
        }
    };
    let evicted = tokio::select! {
        failed = stalling => return failed,
        events = cluster.events("batch", "Evicted") => events?,
    };
    assert!(
        evicted[0].ends_with(
            "though reclaimed pods are throttled; this reclaimed pod uses 2048 MiB, at priority 0"
        ),
        "{evicted:?}"
    );
    for reason in ["ReclaimedPodsThrottled", "OfferWithdrawn"] {
        let events = cluster.events(NODE, reason).await?;
        assert!(
            events[0].starts_with("default/web waits for memory ") && events[0].contains("20m"),
            "{events:?}"
        );
    }
    shows(&host, dir, "cpu.max", "2000 100000").await?;
    cluster.offers(RECLAIMED_MILLICPU, Some(0)).await.map(drop)
}

#[tokio::test]
async fn koordinators_pods_share_the_pool_and_pods_avoid_an_overloaded_node() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let spare = SimulatedNode::new("spare").resource("cpu", "2").resource("memory", "1Gi");
    cluster.sandbox.create_nodes(&[spare]).await?;
    let report = json!({
        "apiVersion": "node.katalyst.kubewharf.io/v1alpha1",
        "kind": "CustomNodeResource",
        "metadata": {"name": NODE},
        "status": {"resources": {"allocatable": {RECLAIMED_MILLICPU: "1000", RECLAIMED_MEMORY: "1Gi"}}},
    });
    cluster.kubectl_apply(&report.to_string()).await?;
    cluster.cnrs().patch_status(NODE, &Default::default(), &Patch::Merge(report)).await?;
    std::fs::write(cluster.path("config.yaml"), "loadAware: {}")?;
    let proxy = Proxy::start(&cluster.sandbox).await?;
    let mut refusals = 0..2;
    proxy.set_rule(move |call| {
        let is_refused = call.says("kubernetes.io/batch-cpu")
            && call.path.contains("/nodes/")
            && refusals.next().is_some();
        if is_refused { Treatment::Refuse(503) } else { Treatment::Pass }
    });
    let _services = [
        cluster.start_cache_behind(&proxy, "cache", &[])?,
        cluster.start("scheduler", &["--config", &cluster.path("config.yaml")])?,
    ];

    cluster.create(pod("koordinated", json!({BATCH_CPU: "600", BATCH_MEMORY: "1Mi"}))).await?;
    assert_eq!(cluster.bound("koordinated").await?, NODE);
    assert!(
        cluster.kubectl(&format!("get node {NODE} -o yaml")).await?.contains("kubernetes.io/batch-cpu: 8k")
    );
    for (name, resource) in [("second", BATCH_CPU), ("ours", RECLAIMED_MILLICPU)] {
        cluster.create(pod(name, json!({resource: "600"}))).await?;
        cluster.waits(name, "InsufficientReclaimed").await?;
    }

    let load = json!({"spec": {"nodeResourceProperties": [{"propertyName": "ullage.dev/cpu-usage", "propertyQuantity": "7"}]}});
    cluster.cnrs().patch(NODE, &Default::default(), &Patch::Merge(load)).await?;
    std::fs::write(cluster.path("pod.json"), json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "big"}, "spec": pod("", json!({"cpu": "3"}))["spec"]}).to_string())?;
    cluster.says("simulate -f pod.json", &["1 of 2  insufficient idle CPU (loadAware)"]).await?;
    cluster.says(&format!("nodes {NODE}"), &["It reports using 7 cpu."]).await?;
    cluster.create(pod("small", json!({"cpu": "1"}))).await?;
    assert_eq!(cluster.bound("small").await?, "spare");
    Ok(())
}
