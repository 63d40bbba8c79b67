//! The example scheduler and the manual's look-ups, against a real cache with no other scheduler.

use k8s_openapi::api::core::v1::Node;
use kube::{Api, api::Patch};
use ullage_k8s::annotations;
use ullage_sandbox::{SimulatedNode, free_port};

use super::*;

async fn start_example(cluster: &Cluster, examples: &str, cache: &str) -> Result<Process> {
    generate(cluster, examples).await?;
    python(cluster, examples, "scheduler.py", &[&cluster.addr(cache)])
}

async fn prints(example: &mut Process, line: &str) -> Result<()> {
    let matches = |log: &str| log.lines().filter(|printed| *printed == line).map(drop).collect();
    watched(example, 1, matches).await.map(drop).with_context(|| format!("no line {line:?}"))
}

/// A node with 4 CPUs, whose name starts with its rack.
fn node(name: &str) -> SimulatedNode {
    SimulatedNode::new(name).label("rack", &name[..1]).resource("cpu", "4")
}

async fn set_taints(cluster: &Cluster, node: &str, taints: Value) -> Result<()> {
    let patch = Patch::Merge(json!({"spec": {"taints": taints}}));
    Api::<Node>::all(cluster.sandbox.client()).patch(node, &Default::default(), &patch).await?;
    Ok(())
}

#[tokio::test]
#[ignore = "tier clients: needs Python with the examples' requirements"]
async fn it_binds_a_pod_and_a_gang_and_says_why_another_waits() -> Result<()> {
    binds_and_explains(EXAMPLES).await
}

pub(crate) async fn binds_and_explains(examples: &str) -> Result<()> {
    let cluster = Cluster::bare().await?;
    cluster.sandbox.create_nodes(&["a1", "a2", "b1", "b2", "b3"].map(node)).await?;
    let _cache = cluster.start("cache", &[])?;
    let mut example = start_example(&cluster, examples, "cache").await?;

    cluster.create(pod("lone", json!({"cpu": "3"}))).await?;
    assert_eq!(cluster.bound("lone").await?, "a1");

    // Only one of the two fits in rack a.
    for index in 0..2 {
        cluster.create(member("pair", index, 2, json!({"cpu": "4"}))).await?;
    }
    assert_eq!([cluster.bound("pair-0").await?, cluster.bound("pair-1").await?], ["b1", "b2"]);
    prints(&mut example, "group/default/pair: placed on b1, b2").await?;
    // A further member stays with its gang, though a2 comes first.
    cluster.create(member("pair", 2, 2, json!({"cpu": "4"}))).await?;
    assert_eq!(cluster.bound("pair-2").await?, "b3");

    cluster.create(pod("next", json!({"cpu": "3"}))).await?;
    assert_eq!(cluster.bound("next").await?, "a2");
    cluster.create(pod("last", json!({"cpu": "3"}))).await?;
    assert_eq!(
        cluster.waits("last", "Unschedulable").await?,
        "first fit found no room for 1 pod(s) on 5 node(s)"
    );
    cluster.remove("lone").await?;
    assert_eq!(cluster.bound("last").await?, "a1");
    assert!(!example.log().contains("REFUSAL"), "{}", example.log());
    Ok(())
}

#[tokio::test]
#[ignore = "tier clients: needs Python with the examples' requirements"]
async fn a_bad_placement_is_refused_with_the_reason_and_binds_nothing() -> Result<()> {
    is_refused_and_recovers(EXAMPLES).await
}

pub(crate) async fn is_refused_and_recovers(examples: &str) -> Result<()> {
    let cluster = Cluster::bare().await?;
    cluster.sandbox.create_nodes(&["a1", "a2"].map(node)).await?;
    set_taints(&cluster, "a2", json!([{"key": "special", "effect": "NoSchedule"}])).await?;
    let _cache = cluster.start("cache", &[])?;
    let mut example = start_example(&cluster, examples, "cache").await?;

    // The example does not read taints. Its first pod fits a1, and must not be bound without the second.
    for index in 0..2 {
        cluster.create(member("pair", index, 2, json!({"cpu": "4"}))).await?;
    }
    let uid = cluster.pods().get("pair-1").await?.metadata.uid.context("no UID")?;
    let why = format!("pod {uid} does not fit node a2: untolerated taint");
    prints(&mut example, &format!("group/default/pair: REFUSAL_REASON_CONFLICT: {why}")).await?;
    for name in ["pair-0", "pair-1"] {
        let message = cluster.waits(name, "Unschedulable").await?;
        assert!(message.ends_with(&why), "{message}");
    }
    let metrics = cluster.admin("cache", "/metrics").await?;
    for line in ["ullage_cache_decisions_total{outcome=\"conflict\"} 1", "ullage_cache_holds 0"] {
        assert!(metrics.lines().any(|shown| shown == line), "no {line:?} in:\n{metrics}");
    }

    // It gives up the node that was refused, and keeps the other.
    cluster.sandbox.create_nodes(&[node("a3")]).await?;
    assert_eq!([cluster.bound("pair-0").await?, cluster.bound("pair-1").await?], ["a1", "a3"]);

    // A refusal is not held against a node for ever.
    cluster.create(pod("lone", json!({"cpu": "4"}))).await?;
    assert!(cluster.waits("lone", "Unschedulable").await?.ends_with("node a2: untolerated taint"));
    set_taints(&cluster, "a2", json!([])).await?;
    assert_eq!(cluster.bound("lone").await?, "a2");
    Ok(())
}

#[tokio::test]
#[ignore = "tier clients: needs Python with the examples' requirements"]
async fn it_follows_a_redirect_and_outlives_a_frozen_leader_and_a_restart() -> Result<()> {
    follows_the_leader(EXAMPLES).await
}

pub(crate) async fn follows_the_leader(examples: &str) -> Result<()> {
    let cluster = Cluster::bare().await?;
    // More than one chunk of a snapshot holds. Occupants come after nodes, so they are in the last.
    let nodes: Vec<_> = (0..1030).map(|index| node(&format!("n{index:04}"))).collect();
    cluster.sandbox.create_nodes(&nodes).await?;
    let start =
        |name| cluster.run(name, &["cache", "--listen", &cluster.addr(name), "--lease-duration", "10s"]);
    let mut first = start("first")?;
    cluster.admin_shows("first", "/metrics", "ullage_cache_leading 1").await?;
    let mut second = start("second")?;
    cluster.create(pod("before", json!({"cpu": "4"}))).await?;

    let mut example = start_example(&cluster, examples, "second").await?;
    let old = cluster.addr("first");
    let new = cluster.addr("second");
    prints(&mut example, &format!("{new}: redirects to {old}")).await?;
    assert_eq!(cluster.bound("before").await?, "n0000");

    first.freeze()?;
    cluster.create(pod("after", json!({"cpu": "4"}))).await?;
    prints(&mut example, &format!("{old}: the cache is silent")).await?;
    assert_eq!(cluster.bound("after").await?, "n0001");
    let noted = cluster.pods().get("after").await?.metadata.annotations.context("no annotations")?;
    prints(&mut example, &format!("{new}: leads in term {}", noted[annotations::TERM])).await?;

    assert!(second.terminate(DRAIN).await?.success());
    let _second = start("second")?;
    cluster.create(pod("again", json!({"cpu": "4"}))).await?;
    assert_eq!(cluster.bound("again").await?, "n0002");
    assert!(!example.log().contains("REFUSAL"), "{}", example.log());
    Ok(())
}

#[tokio::test]
#[ignore = "tier clients: needs grpcurl"]
async fn the_manuals_look_ups_work_as_printed() -> Result<()> {
    const PRINTED: &str = "127.0.0.1:7102";
    let manual = include_str!("../../docs/using/commands.md");
    let commands: Vec<_> = manual.lines().filter(|line| line.starts_with("grpcurl ")).collect();
    let [get, list] = commands[..] else { anyhow::bail!("the manual has other look-ups: {commands:?}") };

    let cluster = Cluster::bare().await?;
    cluster.sandbox.create_nodes(&["my-node", "other"].map(node)).await?;
    let mut running = pod("running", json!({"cpu": "3"}));
    running["spec"]["nodeName"] = "my-node".into();
    cluster.create(running).await?;
    let address = format!("127.0.0.1:{}", free_port()?);
    let _cache = cluster.start("cache", &["--read-listen", &address])?;
    cluster.ready("cache").await?;
    let run = async |name, line: &str| {
        ensure!(line.contains(PRINTED), "its address changed: {line}");
        let mut command = Command::new("sh");
        command.arg("-ec").arg(line.replace(PRINTED, &address));
        Ok(serde_json::from_str::<Value>(&output(spawn(&cluster, name, command)?).await?)?)
    };

    let found = run("get-node", get).await?;
    assert_eq!(
        found["state"]["requested"],
        json!([{"name": "cpu", "amount": "3000"}, {"name": "pods", "amount": "1"}])
    );
    assert_eq!(found["occupants"][0]["uid"], json!(cluster.pods().get("running").await?.metadata.uid));
    let page = run("list-nodes", list).await?;
    let names: Vec<_> =
        page["nodes"].as_array().context("no nodes")?.iter().map(|node| &node["name"]).collect();
    assert_eq!(names, ["my-node", "other"]);
    assert_eq!(page["nodes"][0], found["state"]);
    Ok(())
}
