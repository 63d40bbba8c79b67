//! The manifests of NVIDIA's driver, DRANET and the example driver. Their pods name no scheduler, so Ullage
//! answers to the default name.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use ullage_sandbox::{Kubelets, Process, SimulatedNode};

use super::data;
use crate::harness::{devices::*, *};

const A100_NODE: &str = "ip-192-168-153-160.ec2.internal";
const SCHEDULER: &str = "default-scheduler";
const EXAMPLE: &str = "gpu.example.com";

impl Cluster {
    async fn with_nvidias_class(node: &str) -> Result<(Self, Kubelets, [Process; 2])> {
        let cluster = Self::for_devices(&[]).await?;
        // The lines that Helm would leave.
        let template = data("devices/nvidia-deviceclass-gpu.yaml.tmpl")?;
        let lines: Vec<_> = template.lines().filter(|line| !line.trim_start().starts_with("{{")).collect();
        let class = lines.join("\n").replace("{{ $resourceApiVersion }}", "resource.k8s.io/v1");
        cluster.kubectl_apply(&class).await?;
        let kubelets = cluster.sandbox.simulate_nodes(vec![SimulatedNode::new(node)]).await?;
        let services = cluster.start_scheduling_as(SCHEDULER)?;
        Ok((cluster, kubelets, services))
    }

    async fn apply_example(&self, name: &str) -> Result<()> {
        self.kubectl_apply(&data(&format!("devices/{name}.yaml"))?).await
    }

    /// Publishes one of the real node's slices, and returns each device's PCIe root.
    async fn publish_real(&self, name: &str) -> Result<BTreeMap<String, String>> {
        let list: Value =
            serde_saphyr::from_str(&data(&format!("devices/dranet-a100-resourceslice-{name}.yaml"))?)?;
        // Its metadata names an owner without a UID, which the API server refuses.
        let spec = &list["items"][0]["spec"];
        self.set_spec("ResourceSlice", name, spec.clone()).await?;
        let root =
            |device: &Value| text(&device["attributes"]["resource.kubernetes.io/pcieRoot"]["string"]).into();
        Ok(items(&spec["devices"])
            .iter()
            .map(|device| (text(&device["name"]).into(), root(device)))
            .collect())
    }
}

fn distinct<'a>(claims: &'a [Value], field: &str) -> BTreeSet<&'a str> {
    claims.iter().flat_map(|claim| allocated(claim, field)).collect()
}

#[tokio::test]
#[ignore = "tier shared: needs ../shared/data"]
async fn the_a100_node_takes_four_pods_with_a_gpu_and_a_nic_on_one_pcie_root() -> Result<()> {
    let (cluster, _kubelets, _services) = Cluster::with_nvidias_class(A100_NODE).await?;
    let mut roots = cluster.publish_real("gpu").await?;
    roots.extend(cluster.publish_real("dranet").await?);
    cluster.apply_example("dranet-a100-device-class").await?;
    cluster.apply_example("dranet-a100-resource-claim-template").await?;
    // This selector fails on every GPU, which must harm nobody else.
    cluster.apply_example("nvidia-gpu-test6").await?;
    cluster.pending("gpu-test6", "", 4, "index").await?;

    for index in 0..5 {
        let mut worker = with_template(pod(&format!("worker-{index}"), json!({})), "gpu-efa-aligned");
        worker["spec"]["schedulerName"] = SCHEDULER.into();
        cluster.create(worker).await?;
    }
    cluster.bound_claims("default", "", 4).await?;
    cluster.pending("default", "", 1, "efa.networking.k8s.aws").await?;
    let mut used = BTreeSet::new();
    for claim in cluster.bound_claims("default", "", 4).await? {
        assert_eq!(BTreeSet::from_iter(allocated(&claim, "driver")), ["dra.net", NVIDIA].into());
        let [one, other] = allocated(&claim, "device").try_into().ok().context("not two devices")?;
        assert_eq!(roots[one], roots[other], "{one} and {other}");
        used.insert(&*roots[one]);
    }
    assert_eq!(used, ["pci0000:10", "pci0000:20", "pci0000:90", "pci0000:a0"].into());
    Ok(())
}

fn example_gpu(index: usize) -> Value {
    json!({
        "name": format!("gpu-{index}"),
        "attributes": {"index": {"int": index}, "model": {"string": "LATEST-GPU-MODEL"}},
        "capacity": {"memory": {"value": "80Gi"}, "compute": {"value": "100"}},
    })
}

#[tokio::test]
#[ignore = "tier shared: needs ../shared/data"]
async fn the_example_drivers_manifests_are_scheduled_unedited() -> Result<()> {
    let (cluster, _kubelets, _services) = Cluster::with_nvidias_class(NODE).await?;
    cluster.set_spec("DeviceClass", EXAMPLE, all_of(EXAMPLE)).await?;
    // Each example finds free only the devices that are added for it.
    let mut devices = Vec::new();
    let mut run = async |name: &str, more: &[Value], pods: usize| {
        devices.extend_from_slice(more);
        cluster.publish(EXAMPLE, NODE, json!(devices)).await?;
        cluster.apply_example(&format!("example-{name}")).await?;
        cluster.bound_claims(name, "", pods).await
    };

    let claims = run("basic-shared-claim-across-pods", &[example_gpu(0)], 2).await?;
    assert_eq!(allocated(&claims[0], "device"), ["gpu-0"]);
    assert_eq!(items(&claims[0]["status"]["reservedFor"]).len(), 2);

    let [mut old, mut small, right] = [1, 2, 3].map(example_gpu);
    old["attributes"]["model"]["string"] = "OLDER-GPU-MODEL".into();
    small["capacity"]["memory"]["value"] = "4095Mi".into();
    let claims = run("cel-selector", &[old, small, right], 1).await?;
    assert_eq!(allocated(&claims[0], "device"), ["gpu-3"]);

    // With the small GPU there are two of the latest model, so pod1 finds one whichever pod0 takes.
    let claims = run("prioritized-alternatives", &[example_gpu(4)], 2).await?;
    let requests: Vec<_> = claims.iter().flat_map(|claim| allocated(claim, "request")).collect();
    assert_eq!(requests, ["gpu/older-gpu", "gpu/latest-gpu"]);
    assert_eq!(distinct(&claims, "device").len(), 2);

    // It replaces the GPUs above, since one of them is still free and could be taken whole.
    let mut shared = example_gpu(5);
    shared["allowMultipleAllocations"] = true.into();
    cluster.publish(EXAMPLE, NODE, json!([shared])).await?;
    cluster.apply_example("example-gpu-allow-multiple-allocations").await?;
    let claims = cluster.bound_claims("gpu-allow-multiple-allocations", "", 2).await?;
    assert_eq!((distinct(&claims, "device"), distinct(&claims, "shareID").len()), (["gpu-5"].into(), 2));
    for claim in &claims {
        assert_eq!(results(claim)[0]["consumedCapacity"], json!({"memory": "16Gi", "compute": "20"}));
    }
    Ok(())
}

/// A MIG device's name starts with its GPU's, as in `gpu-0-mig-2`.
fn mig_device(gpu: usize, index: usize, profile: &str) -> Value {
    let attributes = json!({
        "type": {"string": "mig"}, "profile": {"string": profile}, "parentUUID": {"string": format!("GPU-{gpu}")},
    });
    json!({"name": format!("gpu-{gpu}-mig-{index}"), "attributes": attributes})
}

#[tokio::test]
#[ignore = "tier shared: needs ../shared/data"]
async fn nvidias_mig_and_memory_sharing_manifests_are_scheduled_unedited() -> Result<()> {
    const PROFILES: [&str; 4] = ["1g.5gb", "1g.5gb", "2g.10gb", "3g.20gb"];
    let (cluster, _kubelets, _services) = Cluster::with_nvidias_class(NODE).await?;
    let is_mig = format!("device.driver == '{NVIDIA}' && device.attributes['{NVIDIA}'].type == 'mig'");
    cluster.set_spec("DeviceClass", "mig.nvidia.com", json!({"selectors": selectors(&is_mig)})).await?;
    // The GPUs' devices are interleaved, so that the first that match are not of one GPU.
    let partitions =
        PROFILES.iter().enumerate().flat_map(|(index, it)| (0..4).map(move |gpu| mig_device(gpu, index, it)));
    cluster
        .publish(NVIDIA, NODE, [shared_gpu("gpu-4", "40Gi")].into_iter().chain(partitions).collect())
        .await?;

    cluster.apply_example("nvidia-gpu-test4").await?;
    let claims = cluster.bound_claims("gpu-test4", "", 4).await?;
    assert_eq!(distinct(&claims, "device").len(), 16);
    for claim in &claims {
        let mut gpus = BTreeSet::new();
        for result in results(claim) {
            let (gpu, index) = text(&result["device"]).split_once("-mig-").context("not a MIG device")?;
            let profile = PROFILES[index.parse::<usize>()?].replace('.', "-");
            assert!(text(&result["request"]).contains(&profile), "{result}");
            gpus.insert(gpu);
        }
        assert_eq!(gpus.len(), 1, "{claim}");
    }

    cluster.apply_example("nvidia-memory-sharing").await?;
    let claims = cluster.bound_claims("gpu-share-memory", "", 2).await?;
    assert_eq!((distinct(&claims, "device"), distinct(&claims, "shareID").len()), (["gpu-4"].into(), 2));
    assert_eq!(claims.iter().map(consumed_memory).collect::<Vec<_>>(), ["4Gi"; 2]);
    Ok(())
}
