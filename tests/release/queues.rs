//! A run with queues, whose metrics, JSON output and stored objects each release from the second on keeps.
//!
//! As in the other scenario, add to it, but remove and rename nothing.

use super::{
    scenario::GPU,
    stored::{objects, with_crds},
    *,
};

pub(super) const STORED: &str = "stored/queues.json";
const FLAGS: [&str; 2] = ["--usage-half-life", "1m"];

const QUEUES: &str = "
apiVersion: ullage.dev/v1alpha1
kind: Queue
metadata: {name: research}
spec: {limit: {nvidia.com/gpu: 8}, minRuntime: 1h}
---
apiVersion: ullage.dev/v1alpha1
kind: Queue
metadata: {name: vision}
spec:
  parent: research
  guaranteed: {nvidia.com/gpu: 8}
  weight: 2
  pools: [{name: rack-b, nodeSelector: {rack: b}, limit: {nvidia.com/gpu: 8}}]
---
apiVersion: ullage.dev/v1alpha1
kind: Queue
metadata: {name: serving}
spec: {reserved: {nvidia.com/gpu: 8}}
";

fn in_queue(queue: &str, name: &str) -> Value {
    let mut pod = pod(name, json!({"cpu": 1, GPU: "8"}));
    pod["metadata"]["labels"] = json!({"ullage.dev/queue": queue});
    pod["metadata"]["annotations"] =
        json!({"ullage.dev/expected-runtime": "2h", "ullage.dev/movable": "true"});
    pod
}

pub(super) async fn play() -> Result<()> {
    let cluster = with_crds().await?;
    cluster.sandbox.create_nodes(&racks()).await?;
    cluster.kubectl_apply(QUEUES).await?;
    // It runs before the cache starts, so that the first history that is saved has its use.
    let mut earlier = in_queue("serving", "earlier");
    earlier["spec"]["nodeName"] = "a1".into();
    cluster.create(earlier).await?;
    let _services = [cluster.start("scheduler", &[])?, cluster.start("cache", &FLAGS)?];
    cluster.create(in_queue("vision", "running")).await?;
    cluster.bound("running").await?;
    cluster.create(in_queue("vision", "waiting")).await?;
    cluster.waits("waiting", "QueueLimit").await?;
    until("the history and the statuses", async || {
        let stored = cluster.kubectl("get nodes,queues.ullage.dev,pods,configmaps -o json").await?;
        record(STORED, &stored)?;
        let stored: Value = serde_json::from_str(&stored)?;
        let all = items(&stored["items"]);
        Ok(all.iter().any(|it| it["data"].to_string().contains("serving"))
            && all.iter().all(|it| it["kind"] != "Queue" || it["status"].is_object()))
    })
    .await?;

    let history = format!("{CHART}/../../examples/history.csv");
    for (name, line) in [
        ("queues", "queues"),
        ("top", "top"),
        ("top-nodes", "top nodes"),
        ("top-queues", "top queues"),
        ("pending", "pending"),
        ("explain-limited", "explain pod/waiting"),
        ("replay", &format!("replay {history} --nodes 8")),
    ] {
        record(&format!("output/{name}.json"), &cluster.ask(&format!("{line} -o json")).await?)?;
    }
    cluster.admin_shows("cache", "/metrics", r#"queue="vision""#).await?;
    record("metrics/queues.txt", &cluster.metrics_of("cache").await?)
}

#[tokio::test]
#[ignore = "tier release: needs an API server of its own"]
async fn the_cache_keeps_the_releases_queues_charges_and_usage_history() -> Result<()> {
    for &release in &RELEASES[1..] {
        let cluster = with_crds().await?;
        // Without its pod, only the history says what `serving` has used.
        cluster.restore(&objects(release, STORED)?, |_, name| name != "earlier").await?;
        // Only the annotation now says which queue the pod is charged to.
        cluster.kubectl("label pod running ullage.dev/queue-").await?;
        let _services = [cluster.start("scheduler", &[])?, cluster.start("cache", &FLAGS)?];
        cluster.ready("cache").await?;
        until("the past use of serving", async || {
            let answer = cluster.ask_json("queues serving").await?;
            Ok(answer["queues"][0]["pastUsage"][GPU].as_f64() > Some(0.0))
        })
        .await?;
        cluster.create(in_queue("vision", "new")).await?;
        cluster.waits("new", "QueueLimit").await?;
        assert_eq!(node_of(&cluster.pods().get("waiting").await?), None, "running is no longer charged");
        cluster.remove("running").await?;
        cluster.remove("new").await?;
        cluster.bound("waiting").await?;
    }
    Ok(())
}
