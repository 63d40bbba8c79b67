//! What a container sees of the devices that Ullage allocates, through the kubelet, [a driver](super::driver) and CDI.
//!
//! It needs containerd 2, which has CDI on. `.ci/run real-node` builds the one that `containerd/go.mod` pins.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ullage_sandbox::real_node::RealNode;

use super::{
    delete,
    driver::{DRIVER, Driver},
    isolated, reaches, real_pod,
};
use crate::harness::{devices::*, *};

const RESOURCE: &str = "example.com/gpu";

/// A pod for Ullage to bind, which prints its GPUs and its share, and keeps them.
fn looker(name: &str, resources: Value) -> Value {
    let mut pod = real_pod(name, resources, "echo $(find /dev -type c -name 'gpu-*') $GPU_MEMORY; sleep 1d");
    pod["spec"]["nodeName"] = Value::Null;
    pod["spec"]["schedulerName"] = "ullage".into();
    pod
}

/// What the pod printed.
async fn seen_by(cluster: &Cluster, name: &str) -> Result<String> {
    let uid = reaches(cluster, name, "Running").await?.metadata.uid.context("no UID")?;
    eventually(&format!("{name} to print"), async || {
        // A line starts with the time, the stream and a flag.
        let log = fs::read_to_string(format!("/var/log/pods/default_{name}_{uid}/main/0.log"))?;
        Ok(log.split_once(" stdout F ").map(|(_, line)| line.trim().to_owned()))
    })
    .await
}

async fn create_classes_and_templates(cluster: &Cluster) -> Result<()> {
    let class =
        |test: &str| json!({"selectors": selectors(&format!("device.driver == '{DRIVER}' && {test}"))});
    let mut whole = class("!device.allowMultipleAllocations");
    whole["extendedResourceName"] = RESOURCE.into();
    cluster.set_spec("DeviceClass", "whole", whole).await?;
    cluster.set_spec("DeviceClass", "shared", class("device.allowMultipleAllocations")).await?;

    let mut second = one_of("whole");
    second["requests"][0]["exactly"]["selectors"] =
        selectors(&format!("device.attributes['{DRIVER}'].index == 1"));
    cluster.create_claim_template("second-gpu", second).await?;
    for (name, memory) in [("small", "10Gi"), ("large", "30Gi")] {
        let mut share = one_of("shared");
        share["requests"][0]["exactly"]["capacity"] = json!({"requests": {"memory": memory}});
        cluster.create_claim_template(name, share).await?;
    }
    Ok(())
}

#[tokio::test]
#[ignore = "tier real-node: needs root, cgroup v1 and containerd 2"]
async fn containers_see_the_devices_and_shares_that_were_allocated() -> Result<()> {
    isolated(async || {
        let cluster = Cluster::for_devices(&[]).await?;
        let version = cluster.call("containerd", "--version").await?;
        ensure!(version.contains("/containerd/v2 "), "put containerd 2 first on PATH, in place of {version}");
        let gates = json!({"DRAConsumableCapacity": true, "DRAExtendedResource": true});
        let _node = RealNode::start(&cluster.sandbox, NODE, [("featureGates", gates)]).await?;
        let whole =
            |index: u32| json!({"name": format!("gpu-{index}"), "attributes": {"index": {"int": index}}, "capacity": {"memory": {"value": "40Gi"}}});
        let driver =
            Driver::start(&cluster, json!([whole(0), whole(1), shared_gpu("gpu-2", "40Gi")])).await?;
        create_classes_and_templates(&cluster).await?;

        // They wait before there is a scheduler, so they reach the node together.
        for name in ["second-gpu", "small", "large"] {
            cluster.create(with_template(looker(name, json!({})), name)).await?;
        }
        cluster.create(looker("without", json!({}))).await?;
        let _services = cluster.start_scheduling_as("ullage")?;
        for (name, device, memory) in
            [("second-gpu", "gpu-1", "all"), ("small", "gpu-2", "10Gi"), ("large", "gpu-2", "30Gi")]
        {
            assert_eq!(allocated(&cluster.bound_claim(name).await?, "device"), [device]);
            assert_eq!(seen_by(&cluster, name).await?, format!("/dev/{device} {memory}"));
        }
        assert_eq!(seen_by(&cluster, "without").await?, "");

        cluster.create(looker("plain", json!({"limits": {RESOURCE: 1}}))).await?;
        assert_eq!(allocated(&cluster.bound_claim("plain").await?, "device"), ["gpu-0"]);
        assert_eq!(seen_by(&cluster, "plain").await?, "/dev/gpu-0 all");
        assert_eq!(driver.prepared_claims()?, 4);

        // The shared GPU is full until a share is given back.
        cluster.create(with_template(looker("next", json!({})), "small")).await?;
        cluster.waits("next", "Unschedulable").await?;
        delete(&cluster, &["large"]).await?;
        assert_eq!(seen_by(&cluster, "next").await?, "/dev/gpu-2 10Gi");

        delete(&cluster, &["second-gpu", "small", "plain", "next"]).await?;
        assert_eq!(driver.prepared_claims()?, 0);
        let claims = cluster.resource_claims("default");
        until("the claims to go", async || Ok(claims.list(&Default::default()).await?.items.is_empty())).await
    })
    .await
}
