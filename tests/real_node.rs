//! The `real-node` tier: a real kubelet, containers and cgroups. It needs root and cgroup v1.
//!
//! `.ci/run real-node` installs what it needs, and runs one test at a time because some measure CPU use.

mod chart;
mod devices;
mod driver;
mod informer;
mod lifetime;
mod reclaimer;
mod weights;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use ullage_sandbox::real_node::{self, IMAGE};

use crate::harness::*;

/// Runs `test` in a copy of this process that may start a real node.
async fn isolated(test: impl AsyncFnOnce() -> Result<()>) -> Result<()> {
    run_in_copy(real_node::is_isolated(), real_node::isolate, test).await
}

/// A pod on [`NODE`] that runs `script` once.
pub(crate) fn real_pod(name: &str, resources: Value, script: &str) -> Value {
    let container =
        json!({"name": "main", "image": IMAGE, "command": ["sh", "-c", script], "resources": resources});
    let spec = json!({"nodeName": NODE, "restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [container]});
    json!({"metadata": {"name": name}, "spec": spec})
}

pub(crate) async fn reaches(cluster: &Cluster, name: &str, phase: &str) -> Result<Pod> {
    let mut status = Value::Null;
    let reached = eventually(&format!("{name} to be {phase}"), async || {
        let pod = cluster.pods().get_opt(name).await?;
        status = json!(pod)["status"].take();
        ensure!(status["phase"] == phase || status["phase"] != "Failed", "it failed");
        Ok(if status["phase"] == phase { pod } else { None })
    })
    .await;
    reached.with_context(|| format!("the status of {name} is {status}"))
}

/// Deletes pods gracefully, so that the kubelet has freed their resources when this returns.
pub(crate) async fn delete(cluster: &Cluster, names: &[&str]) -> Result<()> {
    for name in names {
        cluster.pods().delete(name, &Default::default()).await?;
    }
    for name in names {
        until(&format!("{name} to go"), async || Ok(cluster.pods().get_opt(name).await?.is_none())).await?;
    }
    Ok(())
}
