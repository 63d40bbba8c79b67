//! Backfill, expected starts and moves, each through a failover.

use anyhow::Result;
use serde_json::{Value, json};
use ullage_k8s::annotations::{BACKFILLED_FOR, EXPECTED_RUNTIME, MOVABLE};
use ullage_sandbox::Process;

use crate::harness::*;

fn gpus(count: u32) -> Value {
    json!({"nvidia.com/gpu": count})
}

fn with(key: &str, value: &str, mut pod: Value) -> Value {
    pod["metadata"]["annotations"][key] = value.into();
    pod
}

/// With no kubelet, an evicted pod stays until the test removes it.
async fn start(cluster: &Cluster, name: &str) -> Result<Process> {
    let cache = cluster.run(name, &["cache", "--listen", &cluster.addr("cache"), "--reserve-after", "1s"])?;
    cluster.admin_shows(name, "/metrics", "ullage_cache_leading 1").await?;
    Ok(cache)
}

async fn says_within(cluster: &Cluster, pod: &str, text: &str) -> Result<()> {
    until(&format!("{pod} to say {text}"), async || {
        Ok(cluster.waits(pod, "Unschedulable").await?.contains(text))
    })
    .await
}

/// One cluster, since starting it takes longer than either part.
#[tokio::test]
async fn a_short_pod_is_backfilled_and_a_pod_is_moved_each_through_a_failover() -> Result<()> {
    let cluster = Cluster::bare().await?;
    cluster.sandbox.create_nodes(&racks().split_off(3)).await?;
    let _scheduler = cluster.start("scheduler", &["--strategy", "pack"])?;
    let second = backfill(&cluster, start(&cluster, "first").await?).await?;
    for name in ["gang-0", "gang-1", "long"] {
        cluster.remove(name).await?;
    }
    move_a_pod(&cluster, second).await
}

async fn backfill(cluster: &Cluster, mut leader: Process) -> Result<Process> {
    let mut running = pod("running", gpus(4));
    running["spec"]["activeDeadlineSeconds"] = 3600.into();
    cluster.create(running).await?;
    cluster.bound("running").await?;
    for index in 0..2 {
        cluster.create(member("gang", index, 2, gpus(8))).await?;
    }
    says_within(cluster, "gang-0", "expected to start by").await?;
    let told = cluster.ask_json("explain group/gang").await?;
    let in_seconds = told["expectedStart"].as_str().unwrap().parse::<jiff::Timestamp>()?.as_second()
        - jiff::Timestamp::now().as_second();
    assert!((3500..=3635).contains(&in_seconds), "{told}");
    assert_eq!(told["startsAfter"][0]["job"], "pod default/running");

    cluster.create(with(EXPECTED_RUNTIME, "2h", pod("long", gpus(1)))).await?;
    cluster.waits("long", "Unschedulable").await?;
    let pending = cluster.ask_json("pending -A").await?;
    assert_eq!(pending["units"][0]["expectedStart"], told["expectedStart"], "{pending}");
    assert_eq!(
        (&pending["units"][1]["name"], &pending["units"][1]["expectedStart"]),
        (&json!("long"), &Value::Null)
    );
    let top = cluster.ask_json("top jobs").await?;
    assert_eq!(
        (&top["rows"][0]["name"], &top["capacity"][0]["reserved"]),
        (&json!("pod default/running"), &json!(12)),
        "{top}"
    );
    cluster.create(with(EXPECTED_RUNTIME, "1s", pod("overdue", gpus(1)))).await?;
    cluster.bound("overdue").await?;
    assert_eq!(
        cluster.pods().get("overdue").await?.metadata.annotations.unwrap()[BACKFILLED_FOR],
        "group/default/gang"
    );
    assert!(
        cluster
            .says("explain pod/long", &["Expected start: not known", "No known end: group default/gang"])
            .await?
    );

    leader.terminate(DRAIN).await?;
    let next = start(cluster, "second").await?;
    cluster.create(with(EXPECTED_RUNTIME, "10m", pod("short", gpus(2)))).await?;
    cluster.bound("short").await?;
    assert_eq!(cluster.ask_json("explain group/gang").await?["expectedStart"], told["expectedStart"]);
    cluster.remove("short").await?;
    cluster.remove("running").await?;
    assert!(cluster.events("overdue", "OutlivedEstimate").await?[0].ends_with("reserved for default/gang"));
    cluster.remove("overdue").await?;
    cluster.bound("gang-1").await?;
    cluster.waits("long", "Unschedulable").await?;
    Ok(next)
}

async fn move_a_pod(cluster: &Cluster, mut leader: Process) -> Result<()> {
    let notebook = |name: &str| {
        let mut pod = pod(name, gpus(1));
        pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "notebook", "uid": "n", "controller": true}]);
        pod
    };
    cluster.create(notebook("notebook-3")).await?;
    let from = cluster.bound("notebook-3").await?;
    let to = if from == "b1" { "b2" } else { "b1" };
    // Its replacement would come back to the same node.
    let mut pinned = with(MOVABLE, "true", notebook("pinned"));
    pinned["spec"]["nodeName"] = to.into();
    let mut bare = with(MOVABLE, "true", pod("bare", gpus(5)));
    bare["spec"]["nodeName"] = to.into();
    for pod in [pinned, bare, pod("large", gpus(8))] {
        cluster.create(pod).await?;
    }
    says_within(cluster, "large", "are reserved for this pod").await?;
    let hint = [
        "9 GPUs are free; moving default/notebook-3 would make room",
        "No known end: pod default/notebook-3",
    ];
    assert!(cluster.says("explain pod/large", &hint).await?);

    cluster.kubectl(&format!("annotate pod notebook-3 {MOVABLE}=true")).await?;
    assert!(
        cluster.events("notebook-3", "Moved").await?[0]
            .starts_with("moved to make room for the pod default/large")
    );
    says_within(cluster, "large", "1 moved pod(s)").await?;
    assert!(
        cluster.says("explain pod/large", &["It waits for the end of 1 pod", "default/notebook-3"]).await?
    );
    assert!(
        cluster
            .says("explain sts/notebook", &["sts/notebook has 2 pods, and 0 of them without a node"])
            .await?
    );
    leader.terminate(DRAIN).await?;
    let _next = start(cluster, "third").await?;
    cluster.admin_shows("third", "/metrics", "ullage_cache_reserving 2").await?;
    cluster.create(pod("thief", gpus(2))).await?;
    cluster.waits("thief", "Unschedulable").await?;
    cluster.remove("notebook-3").await?;
    assert_eq!(cluster.bound("large").await?, from);
    cluster.create(notebook("notebook-3")).await?;
    assert_eq!(cluster.bound("notebook-3").await?, to);
    cluster.admin_shows("third", "/metrics", "ullage_cache_moves_total{outcome=\"replaced\"} 1").await
}
