//! The `browser` tier: the page of `ullage ui`, in headless Chromium. `browser/page.js` uses it.

use std::process::Stdio;

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use ullage_k8s::{
    annotations::{EXPECTED_RUNTIME, GROUP, MIN_MEMBER},
    queue::QUEUE_LABEL,
};
use ullage_sandbox::{Options, Sandbox, SimulatedNode};

use crate::harness::{devices::NVIDIA, *};

const GPU: &str = "nvidia.com/gpu";
const OBJECTS: &str = "
---
{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: urgent}, value: 100}
---
{apiVersion: ullage.dev/v1alpha1, kind: Queue, metadata: {name: research}, spec: {guaranteed: {nvidia.com/gpu: 16}}}
---
{apiVersion: ullage.dev/v1alpha1, kind: Queue, metadata: {name: vision}, spec: {parent: research, limit: {nvidia.com/gpu: 64}}}";

/// The first three have GPUs, and so has the first of the second rack, which is cordoned.
fn node(index: usize) -> SimulatedNode {
    let node = SimulatedNode::new(format!("n{index}"))
        .label("rack", &format!("r{}", index / 20))
        .label("example.com/release-track", "stable")
        .resource("cpu", "4");
    if index < 3 || index == 20 { node.resource(GPU, "8") } else { node }
}

fn in_vision(mut pod: Value) -> Value {
    pod["metadata"]["labels"][QUEUE_LABEL] = "vision".into();
    pod["metadata"]["annotations"][EXPECTED_RUNTIME] = "10h".into();
    pod
}

/// Every whole GPU is taken, one is shared, one pod has been preempted, and 10,002 units wait.
async fn fill(cluster: &Cluster) -> Result<()> {
    for index in 0..2 {
        cluster.create(in_vision(member("train", index, 2, json!({GPU: 8})))).await?;
    }
    cluster.bound("train-1").await?;
    cluster.create(pod("victim", json!({GPU: 8}))).await?;
    cluster.bound("victim").await?;
    let mut urgent = pod("urgent", json!({GPU: 8, "cpu": "40m"}));
    urgent["spec"]["priorityClassName"] = "urgent".into();
    cluster.create(urgent).await?;
    cluster.events("victim", "Preempted").await?;
    cluster.remove("victim").await?;
    cluster.bound("urgent").await?;

    cluster.set_spec("DeviceClass", NVIDIA, devices::all_of(NVIDIA)).await?;
    cluster
        .publish(NVIDIA, "n3", json!(["gpu-0", "gpu-1"].map(|name| devices::shared_gpu(name, "80Gi"))))
        .await?;
    let mut share = devices::one_of(NVIDIA);
    share["requests"][0]["exactly"]["capacity"] = json!({"requests": {"memory": "20Gi"}});
    cluster.create_resource_claim("share", share).await?;
    cluster.create(devices::with_claim(pod("serve", json!({})), "share")).await?;
    cluster.bound("serve").await?;

    cluster.create(in_vision(pod("next", json!({GPU: 2})))).await?;
    let mut marked = pod("marked", json!({"cpu": "5"}));
    marked["metadata"]["annotations"] = json!({GROUP: "<img src=x onerror=alert(1)>", MIN_MEMBER: "1"});
    cluster.create(marked).await?;
    cluster.waits("marked", "Unschedulable").await?;
    cluster.waits("next", "Unschedulable").await?;
    // Gated pods get no conditions, which would take the API server another minute.
    let create = |index| {
        let mut pod = pod(&format!("waiting-{index}"), json!({"cpu": "5"}));
        pod["spec"]["schedulingGates"] =
            if index % 10 == 0 { json!([]) } else { json!([{"name": "example.com/later"}]) };
        cluster.create(pod)
    };
    stream::iter(0..10_000).map(create).buffer_unordered(32).try_for_each(async |_| Ok(())).await
}

#[tokio::test]
#[ignore = "tier browser: needs chromium, and `npm ci` in tests/browser"]
async fn the_page_works_by_mouse_and_keyboard_with_5000_nodes_and_10000_waiting_units() -> Result<()> {
    let sandbox = Sandbox::start_with_gates(Options::default(), &["DRAConsumableCapacity"]).await?;
    let cluster = Cluster { sandbox, env: Vec::new() };
    cluster.sandbox.create_nodes(&Vec::from_iter((0..5000).map(node))).await?;
    cluster.sandbox.install_crds(&ullage_k8s::crds()?).await?;
    cluster.kubectl("cordon n20").await?;
    cluster.kubectl_apply(OBJECTS).await?;
    let mut services = Vec::from(cluster.start_scheduling()?);
    fill(&cluster).await?;

    let (mut page, address) = cluster.start_page().await?;
    let mut user = tokio::process::Command::new("node")
        .args([concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/browser/page.js"), &address])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let (mut asked, mut answers) =
        (BufReader::new(user.stdout.take().unwrap()).lines(), user.stdin.take().unwrap());
    while let Some(change) = asked.next_line().await? {
        match change.as_str() {
            "delete the last node" => _ = cluster.kubectl("delete node n4999").await?,
            "freeze the page's server" => page.freeze()?,
            "thaw it, and stop the cache and the scheduler" => {
                page.thaw()?;
                for mut service in services.drain(..) {
                    service.terminate(DRAIN).await?;
                }
            }
            "start another cache" => {
                services.push(cluster.run("next", &["cache", "--listen", &cluster.addr("next")])?)
            }
            other => bail!("the script asked to {other}"),
        }
        answers.write_all(b"done\n").await?;
    }
    ensure!(user.wait().await?.success(), "the script failed; the page's server said:\n{}", page.log_tail());
    Ok(())
}
