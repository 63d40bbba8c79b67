//! The `clients` tier: programs in other languages work with a real informer, reporter, cache and scheduler.
//!
//! `.ci/run clients` puts grpcurl, Go, buf and a `python3` with the examples' requirements on `PATH`. The
//! functions that take `examples` also run each release's copy of that directory.

pub(crate) mod plugins;
pub(crate) mod scheduler;
pub(crate) mod unit_plugin;

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Deserializer, Value, json};
use ullage_sandbox::Process;

use crate::harness::*;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../proto/examples");
const INSTALL: &str = "`.ci/run clients` installs what this tier needs";
const SERVICE: &str = "ullage.informer.v1.InformerService";

/// A ready informer, on a node that has the pod `first`.
async fn with_informer(host: &HostTree) -> Result<(Cluster, Process)> {
    let cluster = Cluster::with_node().await?;
    add_pod(&cluster, "first").await?;
    let informer = cluster.start("informer", &["--host-root", host.root()])?;
    cluster.ready("informer").await?;
    Ok((cluster, informer))
}

async fn add_pod(cluster: &Cluster, name: &str) -> Result<()> {
    let mut pod = pod(name, json!({}));
    pod["spec"]["nodeName"] = NODE.into();
    cluster.create(pod).await
}

fn spawn(cluster: &Cluster, name: &str, command: Command) -> Result<Process> {
    cluster.sandbox.spawn(name, command).context(INSTALL)
}

/// Writes Python modules for the .proto files above `examples` to the sandbox's `generated`.
async fn generate(cluster: &Cluster, examples: &str) -> Result<()> {
    output(python(cluster, examples, "generate.py", &[&cluster.path("generated")])?).await.map(drop)
}

/// Runs a Python example, with the modules that [`generate`] wrote.
fn python(cluster: &Cluster, examples: &str, script: &str, arguments: &[&str]) -> Result<Process> {
    let mut command = Command::new("python3");
    command.arg(format!("{examples}/python/{script}")).args(arguments);
    command.env("PYTHONPATH", cluster.path("generated"));
    spawn(cluster, script, command)
}

/// All that a client prints before it succeeds.
async fn output(mut client: Process) -> Result<String> {
    let status = eventually("the client to end", async || Ok(client.exit_status())).await?;
    ensure!(status.success(), "{} failed: {}", client.name(), client.log());
    Ok(client.log())
}

/// The first `count` responses that `parse` finds in the output of a client that goes on watching.
async fn watched<T>(client: &mut Process, count: usize, parse: impl Fn(&str) -> Vec<T>) -> Result<Vec<T>> {
    eventually(&format!("response {count} of a watch"), async || {
        ensure!(client.exit_status().is_none(), "{} stopped: {}", client.name(), client.log());
        Ok(Some(parse(&client.log())).filter(|responses| responses.len() >= count))
    })
    .await
}

#[tokio::test]
#[ignore = "tier clients: needs Python with the examples' requirements"]
async fn the_python_example_reads_and_watches() -> Result<()> {
    reads_and_watches(EXAMPLES).await
}

pub(crate) async fn reads_and_watches(examples: &str) -> Result<()> {
    let host = HostTree::new()?;
    let (cluster, _informer) = with_informer(&host).await?;
    generate(&cluster, examples).await?;

    let mut client = python(&cluster, examples, "informer_client.py", &[&cluster.addr("informer")])?;
    let updates = |log: &str| -> Vec<String> {
        log.split_inclusive('\n')
            .filter_map(|line| Some(line.strip_prefix("watch: ")?.strip_suffix('\n')?.into()))
            .collect()
    };
    watched(&mut client, 1, updates).await?;
    let log = client.log();
    for line in
        ["synced: True", "node: node-a, with 8000m of CPU allocatable", "pods: default/first (Pending)"]
    {
        assert!(log.lines().any(|printed| printed == line), "no {line:?} in:\n{log}");
    }
    add_pod(&cluster, "second").await?;
    assert_eq!(
        watched(&mut client, 2, updates).await?,
        ["default/first (Pending)", "default/first (Pending), default/second (Pending)"]
    );
    Ok(())
}

#[tokio::test]
#[ignore = "tier clients: needs grpcurl"]
async fn grpcurl_reads_and_watches_by_reflection() -> Result<()> {
    let host = HostTree::new()?;
    let (cluster, _informer) = with_informer(&host).await?;
    let call = |method: &str, request: Value| {
        let mut command = Command::new("grpcurl");
        command.args(["-plaintext", "-d", &request.to_string(), &cluster.addr("informer")]);
        command.arg(format!("{SERVICE}/{method}"));
        spawn(&cluster, &format!("grpcurl-{method}"), command)
    };
    let read = async |method: &str| {
        anyhow::Ok(serde_json::from_str::<Value>(&output(call(method, json!({}))?).await?)?)
    };
    assert_eq!(read("HasSynced").await?["synced"], true);
    assert_eq!(read("GetNode").await?["node"]["name"], NODE);
    assert_eq!(read("GetNodeSLO").await?["nodeSlo"]["merged"]["thresholds"]["cpuSuppressPolicy"], "cpuset");
    assert_eq!(read("GetNodeTopo").await?["topology"]["cpus"][7]["id"], 7);
    assert_eq!(keys(&read("GetAllPods").await?["pods"]), ["default/first"]);

    let mut client = call("Watch", json!({"name": "grpcurl", "kinds": ["KIND_ALL_PODS"]}))?;
    let updates = |log: &str| -> Vec<Vec<String>> {
        let responses = Deserializer::from_str(log).into_iter::<Value>().map_while(Result::ok);
        responses.map(|response| keys(&response["target"]["pods"])).collect()
    };
    watched(&mut client, 1, updates).await?;
    assert_eq!(read("ListSubscribers").await?["subscribers"][0]["name"], "grpcurl");
    add_pod(&cluster, "second").await?;
    assert_eq!(
        watched(&mut client, 2, updates).await?,
        [&["default/first"][..], &["default/first", "default/second"]]
    );
    Ok(())
}

fn keys(pods: &Value) -> Vec<String> {
    let mut keys: Vec<String> =
        pods.as_array().into_iter().flatten().map(|pod| pod["key"].as_str().unwrap().into()).collect();
    keys.sort();
    keys
}
