//! The `shared` tier: other projects' own files, which are read from `../shared/data` beside the checkout.
//!
//! Run it with `cargo test --workspace -- --ignored shared::`. It fails if the files are missing.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use kube::api::{Patch, PatchParams};
use serde_json::json;
use ullage_model::resources::{RECLAIMED_MEMORY, RECLAIMED_MILLICPU};

use crate::harness::*;

const UPSTREAM_CNR: &str = "crds/node.katalyst.kubewharf.io_customnoderesources.yaml";
const POD: &str = "reclaimed-normal-pod";

fn data(file: &str) -> Result<String> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data").join(file);
    fs::read_to_string(&path).with_context(|| format!("the shared tier needs {}", path.display()))
}

/// Katalyst's example pod, waiting in a cluster that has `crd` and a node.
async fn with_waiting_pod(crd: &str) -> Result<(Cluster, [ullage_sandbox::Process; 2])> {
    let (manifest, cluster) = (data("manifests/katalyst-reclaimed-pod.yaml")?, Cluster::bare().await?);
    cluster.sandbox.install_crds(crd).await?;
    cluster.add_node().await?;
    let services = [
        cluster.start("cache", &["--scheduler-name", "katalyst-scheduler"])?,
        cluster.start("scheduler", &[])?,
    ];
    cluster.kubectl_apply(&manifest).await?;
    cluster.waits(POD, "InsufficientReclaimed").await?;
    Ok((cluster, services))
}

#[tokio::test]
#[ignore = "tier shared: needs ../shared/data"]
async fn katalysts_pod_is_bound_once_a_cnr_offers_the_room_and_not_before() -> Result<()> {
    for crd in [data(UPSTREAM_CNR)?, ullage_k8s::crds()?] {
        let (cluster, _services) = with_waiting_pod(&crd).await?;
        let cnr = json!({"apiVersion": "node.katalyst.kubewharf.io/v1alpha1", "kind": "CustomNodeResource", "metadata": {"name": NODE}});
        cluster.cnrs().create(&Default::default(), &serde_json::from_value(cnr)?).await?;
        let offer = async |millicpu: &str| {
            let status = json!({"status": {"resources": {"allocatable": {RECLAIMED_MILLICPU: millicpu, RECLAIMED_MEMORY: "1Gi"}}}});
            cluster.cnrs().patch_status(NODE, &PatchParams::default(), &Patch::Merge(status)).await
        };
        offer("1999").await?;
        // This pod is bound only once the cache has the offer that is one millicore short.
        let mut witness = pod("witness", json!({RECLAIMED_MILLICPU: "1"}));
        witness["spec"]["schedulerName"] = "katalyst-scheduler".into();
        cluster.create(witness).await?;
        cluster.bound("witness").await?;
        cluster.remove("witness").await?;
        cluster.waits(POD, "InsufficientReclaimed").await?;
        offer("2k").await?;
        assert_eq!(cluster.bound(POD).await?, NODE);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "tier shared: needs ../shared/data"]
async fn the_reporter_fills_and_clears_katalysts_own_crd() -> Result<()> {
    let ((cluster, _services), host) = (with_waiting_pod(&data(UPSTREAM_CNR)?).await?, HostTree::new()?);
    let [_informer, reclaimer, _reporter] = cluster.start_node_services(&host)?;
    assert_eq!(cluster.bound(POD).await?, NODE);
    drop(reclaimer);
    cluster.offers(RECLAIMED_MILLICPU, None).await?;
    Ok(())
}

#[tokio::test]
#[ignore = "tier shared: needs ../shared/data"]
async fn a_node_slo_is_read_through_koordinators_own_crd() -> Result<()> {
    crate::informer::node_slo_comes_and_goes(&data("crds/slo.koordinator.sh_nodeslos.yaml")?).await
}

#[tokio::test]
#[ignore = "tier shared: needs ../shared/data"]
async fn every_reported_field_suits_the_upstream_crds() -> Result<()> {
    let crds =
        [data(UPSTREAM_CNR)?, data("crds/topology.node.k8s.io_noderesourcetopologies.yaml")?].join("\n---\n");
    crate::reporter::every_field_comes_and_goes(&crds).await?;
    crate::reporter::topology_is_published(&crds).await
}
