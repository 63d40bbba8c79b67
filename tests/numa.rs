//! What a node's reports mean for placement: NUMA zones and taints.

use anyhow::Result;
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, Patch},
};
use serde_json::{Value, json};
use ullage_k8s::{annotations, nrt};
use ullage_model::resources::RECLAIMED_MILLICPU;
use ullage_sandbox::SimulatedNode;

use crate::harness::*;

const GPU: &str = "nvidia.com/gpu";

impl Cluster {
    /// [`NODE`] has two zones, each of 4 CPUs, 8 GiB and 4 GPUs.
    pub(crate) async fn with_two_zones(crds: &str) -> Result<Self> {
        let cluster = Self::bare().await?;
        cluster.sandbox.install_crds(crds).await?;
        let node =
            SimulatedNode::new(NODE).resource("cpu", "16").resource("memory", "16Gi").resource(GPU, "8");
        cluster.sandbox.create_nodes(&[node]).await?;
        Ok(cluster)
    }

    /// Another pod has `taken` CPUs in each zone.
    pub(crate) async fn report_zones(&self, policy: &str, taken: u32, spec: Value) -> Result<()> {
        let cnr = json!({"apiVersion": "node.katalyst.kubewharf.io/v1alpha1", "kind": "CustomNodeResource", "metadata": {"name": NODE}, "spec": spec});
        self.cnrs().create(&Default::default(), &serde_json::from_value(cnr)?).await?;
        let each = json!({"cpu": 4, "memory": "8Gi", GPU: 4});
        let allocations = json!([{"consumer": "ns/o/o", "requests": {"cpu": taken}}]);
        let zone = |id: &str| json!({"type": "Numa", "name": id, "resources": {"allocatable": each}, "allocations": allocations});
        let socket = json!({"type": "Socket", "name": "0", "children": [zone("0"), zone("1")]});
        let status = json!({"topologyPolicy": policy, "topologyZone": [socket], "resources": {"allocatable": {RECLAIMED_MILLICPU: 1000}}});
        self.cnrs().patch_status(NODE, &Default::default(), &Patch::Merge(json!({"status": status}))).await?;
        Ok(())
    }
}

fn guaranteed(name: &str, cpus: u32) -> Value {
    pod(name, json!({"cpu": cpus, "memory": "1Gi"}))
}

#[tokio::test]
async fn a_cnrs_numa_zones_and_taints_are_enforced() -> Result<()> {
    let cluster = Cluster::with_two_zones(&ullage_k8s::crds()?).await?;
    let taints = json!({"taints": [{"key": "noisy", "effect": "NoSchedule", "qosLevel": "reclaimed_cores"}]});
    cluster.report_zones("SingleNUMANodePodLevel", 1, taints).await?;
    let _services = cluster.start_scheduling()?;
    cluster.create(guaranteed("four", 4)).await?;
    assert_eq!(cluster.waits("four", "Unschedulable").await?, "0/1 nodes fit: 1 no NUMA zone fits");
    cluster.create(guaranteed("three", 3)).await?;
    cluster.bound("three").await?;
    let predicted = cluster.pods().get("three").await?.annotations()[annotations::NUMA].clone();
    assert_eq!(predicted, r#"{"0":{"cpu":3000,"memory":1073741824}}"#);

    cluster.create(pod("idle", json!({RECLAIMED_MILLICPU: "1"}))).await?;
    assert_eq!(cluster.waits("idle", "Unschedulable").await?, "0/1 nodes fit: 1 untolerated taint");
    cluster.cnrs().patch(NODE, &Default::default(), &Patch::Merge(json!({"spec": {"taints": []}}))).await?;
    cluster.bound("idle").await.map(drop)
}

#[tokio::test]
async fn a_burst_cannot_outrun_an_nrt_that_lags_even_across_a_restart() -> Result<()> {
    let cluster = Cluster::with_two_zones(&ullage_k8s::crds()?).await?;
    let report = async |available: [u32; 2]| {
        let zone = |id: usize| {
            let gpus = json!({"name": GPU, "capacity": 4, "allocatable": 4, "available": available[id]});
            json!({"name": format!("node-{id}"), "type": "Node", "resources": [gpus]})
        };
        let object = json!({
            "apiVersion": nrt::resource().api_version, "kind": "NodeResourceTopology", "metadata": {"name": NODE},
            "attributes": [{"name": "topologyManagerPolicy", "value": "single-numa-node"}], "zones": [zone(0), zone(1)],
        });
        let topologies = Api::<DynamicObject>::all_with(cluster.sandbox.client(), &nrt::resource());
        topologies.patch(NODE, &kube::api::PatchParams::apply("test"), &Patch::Apply(object)).await
    };
    report([4, 4]).await?;
    for (name, gpus) in [("p", 3), ("q", 3), ("r", 2)] {
        cluster.create(pod(name, json!({GPU: gpus}))).await?;
    }
    let [_scheduler, mut cache] = cluster.start_scheduling()?;
    assert_eq!([cluster.bound("p").await?, cluster.bound("q").await?], [NODE, NODE]);
    assert!(cluster.waits("r", "Unschedulable").await?.ends_with("no NUMA zone fits"));

    cache.terminate(DRAIN).await?;
    let _cache = cluster.start("cache", &[])?;
    cluster.create(pod("s", json!({GPU: 2}))).await?;
    assert!(cluster.waits("s", "Unschedulable").await?.ends_with("no NUMA zone fits"));
    cluster.remove("s").await?;

    // The report catches up, and p and q are not counted twice.
    report([1, 1]).await?;
    cluster.create(pod("t", json!({GPU: 1}))).await?;
    cluster.bound("t").await?;
    cluster.remove("p").await?;
    report([3, 1]).await?;
    cluster.bound("r").await.map(drop)
}
