//! Taking capacity back, with a real API server and a tree of files for cgroup v2.

use anyhow::Result;
use kube::ResourceExt;
use serde_json::json;
use ullage_model::resources::{RECLAIMED_MEMORY, RECLAIMED_MILLICPU};

use crate::harness::*;

const GUARD: &str = "{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: all}, spec: {minAvailable: 9, selector: {}}}";

/// A running pod that uses 2 GiB. Returns its cgroup's path.
pub(crate) async fn run_batch(cluster: &Cluster, host: &HostTree) -> Result<String> {
    let mut batch = pod("batch", json!({RECLAIMED_MILLICPU: "1500", RECLAIMED_MEMORY: "3Gi"}));
    batch["spec"]["nodeName"] = NODE.into();
    cluster.create(batch).await?;
    let dir = format!("kubepods/besteffort/pod{}", cluster.pods().get("batch").await?.uid().unwrap());
    for (file, text) in [("cpu.max", "max 100000\n"), ("memory.max", "max\n"), ("cgroup.kill", "")] {
        host.write(&format!("sys/fs/cgroup/{dir}/{file}"), text)?;
    }
    host.add_cgroup(&dir, 2 << 30)?;
    let running = kube::api::Patch::Merge(json!({"status": {"phase": "Running"}}));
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
    shows(&host, dir, "cpu.max", "150000 100000").await?;
    shows(&host, dir, "memory.max", "3221225472").await?;

    for (thresholds, quota, offer) in
        [("cpuSuppressThresholdPercent: 10", "80000", 800), ("enable: false", "max", 0), ("", "150000", 4800)]
    {
        let spec = format!("{{resourceUsedThresholdWithBE: {{{thresholds}}}}}");
        let slo = format!(
            "apiVersion: slo.koordinator.sh/v1alpha1\nkind: NodeSLO\nmetadata: {{name: {NODE}}}\nspec: {spec}"
        );
        cluster.kubectl_apply(&slo).await?;
        shows(&host, dir, "cpu.max", &format!("{quota} 100000")).await?;
        cluster.offers(RECLAIMED_MILLICPU, Some(offer)).await?;
    }

    informer.kill();
    shows(&host, dir, "cpu.max", "2000 100000").await?;
    let _informer = cluster.start("informer", &["--host-root", host.root()])?;
    cluster.offers(RECLAIMED_MILLICPU, Some(4800)).await?;
    std::fs::remove_file(format!("{}/{dir}/cpu.max", host.root()))?;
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
    Ok(())
}
