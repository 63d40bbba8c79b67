//! The `real-node` tier: a real kubelet, containers and cgroups. It needs root and cgroup v1.
//!
//! `.ci/run real-node` installs what it needs, and runs one test at a time because some measure CPU use.

mod chart;
mod informer;
mod lifetime;
mod reclaimer;

use std::{env, fs, process::Command, thread};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use ullage_sandbox::real_node::{self, IMAGE};

use crate::harness::*;

/// Names the file that an isolated test creates when it has passed.
const PASSED: &str = "E2E_PASSED";

/// A command that runs the calling test again, alone.
fn this_test() -> Result<Command> {
    let thread = thread::current();
    let mut command = Command::new(env::current_exe()?);
    let name = thread.name().context("the test runner did not name this thread")?;
    command.args(["--ignored", "--quiet", "--exact", name]);
    Ok(command)
}

/// Runs `test` in a copy of this process that may start a real node.
async fn isolated(test: impl AsyncFnOnce() -> Result<()>) -> Result<()> {
    if real_node::is_isolated() {
        test().await?;
        return Ok(fs::write(env::var(PASSED)?, "")?);
    }
    let dir = tempfile::tempdir()?;
    let passed = dir.path().join("passed");
    let status = real_node::isolate(this_test()?.env(PASSED, &passed)).await?;
    ensure!(status.success(), "the isolated test failed ({status}); its output is above");
    // A name that matches no test also gives success.
    ensure!(passed.exists(), "the isolated test did not run");
    Ok(())
}

/// A pod on [`NODE`] that runs `script` once.
fn real_pod(name: &str, resources: Value, script: &str) -> Value {
    let container =
        json!({"name": "main", "image": IMAGE, "command": ["sh", "-c", script], "resources": resources});
    let spec = json!({"nodeName": NODE, "restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [container]});
    json!({"metadata": {"name": name}, "spec": spec})
}

async fn reaches(cluster: &Cluster, name: &str, phase: &str) -> Result<Pod> {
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
async fn delete(cluster: &Cluster, names: &[&str]) -> Result<()> {
    for name in names {
        cluster.pods().delete(name, &Default::default()).await?;
    }
    for name in names {
        until(&format!("{name} to go"), async || Ok(cluster.pods().get_opt(name).await?.is_none())).await?;
    }
    Ok(())
}
