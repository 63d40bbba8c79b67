//! The `shared` tier: other projects' own files, which are read from `../shared/data` beside the checkout.
//!
//! Run it with `cargo test --workspace -- --ignored shared::`. It fails if the files are missing.

mod devices;

use std::{collections::BTreeSet, fs, path::Path};

use anyhow::{Context, Result};
use kube::api::{Patch, PatchParams};
use serde_json::json;
use ullage_k8s::group::Dialect;
use ullage_model::resources::{RECLAIMED_MEMORY, RECLAIMED_MILLICPU};
use ullage_sandbox::{Options, Sandbox, SimulatedNode};

use crate::{harness::*, queue_formats::other_projects_queues_work};

const UPSTREAM_CNR: &str = "crds/node.katalyst.kubewharf.io_customnoderesources.yaml";
const POD: &str = "reclaimed-normal-pod";

fn data(file: &str) -> Result<String> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data").join(file);
    fs::read_to_string(&path).with_context(|| format!("the shared tier needs {}", path.display()))
}

/// Katalyst's example pod, waiting in a cluster that has `crd` and a node.
async fn with_waiting_pod(crd: &str) -> Result<(Cluster, [ullage_sandbox::Process; 2])> {
    let manifest = data("manifests/katalyst-reclaimed-pod.yaml")?;
    let cluster = Cluster::bare().await?;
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
async fn katalysts_pod_is_bound_once_a_cnr_reports_enough_capacity_and_not_before() -> Result<()> {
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
        let mut marker = pod("marker", json!({RECLAIMED_MILLICPU: "1"}));
        marker["spec"]["schedulerName"] = "katalyst-scheduler".into();
        cluster.create(marker).await?;
        cluster.bound("marker").await?;
        cluster.remove("marker").await?;
        cluster.waits(POD, "InsufficientReclaimed").await?;
        offer("2k").await?;
        assert_eq!(cluster.bound(POD).await?, NODE);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "tier shared: needs ../shared/data"]
async fn the_reporter_fills_and_clears_katalysts_own_crd() -> Result<()> {
    let (cluster, _services) = with_waiting_pod(&data(UPSTREAM_CNR)?).await?;
    let host = HostTree::new()?;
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

fn upstream_pod_groups() -> Result<String> {
    let files = ["godel.kubewharf.io", "volcano.sh", "x-k8s.io"]
        .map(|group| data(&format!("crds/scheduling.{group}_podgroups.yaml")));
    Ok(files.into_iter().collect::<Result<Vec<_>>>()?.join("\n---\n"))
}

#[tokio::test]
#[ignore = "tier shared: needs ../shared/data"]
async fn operators_work_on_the_upstream_crds() -> Result<()> {
    crate::gangs::operators::each_starts_its_job(&upstream_pod_groups()?).await
}

#[tokio::test]
#[ignore = "tier shared: needs ../shared/data"]
async fn what_cannot_be_honoured_is_named_on_the_upstream_crds() -> Result<()> {
    crate::gangs::what_cannot_be_honoured_is_named(&upstream_pod_groups()?).await
}

#[tokio::test]
#[ignore = "tier shared: needs ../shared/data"]
async fn other_projects_queues_work_on_the_upstream_crds_as_on_ours() -> Result<()> {
    let files = ["volcano.sh_queues", "run.ai_queues", "sigs.k8s.io_elasticquotas", "x-k8s.io_elasticquotas"]
        .map(|name| data(&format!("crds/scheduling.{name}.yaml")));
    let upstream = files.into_iter().collect::<Result<Vec<_>>>()?.join("\n---\n");
    let ours = ullage_k8s::crds()?;
    tokio::try_join!(other_projects_queues_work(&upstream), other_projects_queues_work(&ours)).map(drop)
}

#[tokio::test]
#[ignore = "tier shared: needs ../shared/data"]
async fn godels_manifests_are_scheduled_unedited() -> Result<()> {
    let sandbox = Sandbox::start(Options { controller_manager: true, kube_scheduler: false }).await?;
    let cluster = Cluster { sandbox, env: Vec::new() };
    cluster.sandbox.install_crds(&upstream_pod_groups()?).await?;
    let nets = [("a", "x"), ("b", "x"), ("a", "y"), ("a", "x"), ("c", "x"), ("d", "x")];
    let nodes = nets.into_iter().zip(1..).map(|((main, micro), index)| {
        let node = SimulatedNode::new(format!("w{index}")).label("mainnet", main).label("micronet", micro);
        node.resource("cpu", "6").resource("memory", "8Gi")
    });
    let _kubelets = cluster.sandbox.simulate_nodes(nodes.collect()).await?;
    let _services =
        [cluster.start("cache", &["--scheduler-name", "godel-scheduler"])?, cluster.start("scheduler", &[])?];
    let apply =
        async |name: &str| cluster.kubectl_apply(&data(&format!("manifests/godel-{name}.yaml"))?).await;

    apply("gang-podgroup").await?;
    apply("gang-pod-1").await?;
    cluster.waits("pod-1", "MissingMembers").await?;
    cluster.group_is(Dialect::Godel, "test-podgroup", "Pending").await?;
    apply("gang-pod-2").await?;
    let status = cluster.group_is(Dialect::Godel, "test-podgroup", "Scheduled").await?;
    let phases: Vec<_> =
        status["conditions"].as_array().context("none")?.iter().map(|c| &c["phase"]).collect();
    assert_eq!(phases, ["Pending", "PreScheduling", "Scheduled"]);
    for name in ["pod-1", "pod-2"] {
        cluster.bound(name).await?;
        cluster.remove(name).await?;
    }

    apply("affinity-podgroup").await?;
    apply("affinity-deployment").await?;
    let used_by = async |count: usize| {
        let bound = async || {
            let nodes: Vec<_> =
                cluster.pods().list(&Default::default()).await?.iter().filter_map(node_of).collect();
            Ok((nodes.len() == count).then(|| Vec::from_iter(BTreeSet::from_iter(nodes))))
        };
        eventually(&format!("{count} pods to be bound"), bound).await
    };
    assert_eq!(used_by(10).await?, ["w1", "w4"]);
    cluster
        .kubectl_apply(
            &data("manifests/godel-affinity-deployment.yaml")?.replace("replicas: 10", "replicas: 15"),
        )
        .await?;
    assert_eq!(used_by(15).await?, ["w1", "w3", "w4"]);
    Ok(())
}

#[tokio::test]
#[ignore = "tier shared: needs ../shared/data"]
async fn katalysts_dedicated_pods_each_get_a_zone_to_themselves() -> Result<()> {
    let cluster = Cluster::with_two_zones(&data(UPSTREAM_CNR)?).await?;
    let _services = [
        cluster.start("cache", &["--scheduler-name", "katalyst-scheduler"])?,
        cluster.start("scheduler", &[])?,
    ];
    let manifest = data("manifests/katalyst-dedicated-pod.yaml")?;
    cluster.kubectl_apply(&manifest).await?;
    assert!(cluster.waits("dedicated-normal-pod", "Unschedulable").await?.ends_with("no NUMA zone fits"));
    cluster.report_zones("NumericContainerLevel", 0, json!({})).await?;
    cluster.bound("dedicated-normal-pod").await?;
    for name in ["second", "third"] {
        cluster.kubectl_apply(&manifest.replace("dedicated-normal-pod", name)).await?;
    }
    cluster.bound("second").await?;
    cluster.waits("third", "Unschedulable").await.map(drop)
}
