//! A real node leaves nothing behind.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use ullage_sandbox::real_node::{self, RealNode};

use super::{reaches, real_pod};
use crate::harness::*;

/// Set for the copies of the test that play the owner and its node, to where the node names its namespace.
const REPORT: &str = "E2E_REPORT";

async fn run_a_pod_for_ever(report: &Path) -> Result<()> {
    let cluster = Cluster::bare().await?;
    let _node = RealNode::start(&cluster.sandbox, NODE, []).await?;
    cluster.create(real_pod("sleeper", json!({}), "sleep 1d")).await?;
    reaches(&cluster, "sleeper", "Running").await?;
    std::os::unix::fs::symlink(fs::read_link("/proc/self/ns/pid")?, report)?;
    std::future::pending().await
}

/// The directories in `/proc` of the processes for which `is_wanted` holds.
fn processes(is_wanted: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    Ok(fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).filter(|dir| is_wanted(dir)).collect())
}

/// The cgroups called `name` directly under those of this process.
fn cgroups(name: &str) -> Result<Vec<PathBuf>> {
    let dir = |line: &str| {
        let (controllers, own) = line.split_once(':')?.1.split_once(':')?;
        let dir = format!("/sys/fs/cgroup/{}/{own}/{name}", controllers.trim_start_matches("name="));
        Some(PathBuf::from(dir)).filter(|dir| dir.exists())
    };
    Ok(fs::read_to_string("/proc/self/cgroup")?.lines().filter_map(dir).collect())
}

/// What a kubelet would change on a machine that it had to itself.
fn machine() -> impl PartialEq + std::fmt::Debug {
    let settings =
        ["/proc/sys/vm/overcommit_memory", "/proc/sys/kernel/panic", "/proc/sys/net/ipv4/ip_forward"];
    let dirs =
        ["/var/lib/kubelet", "/var/log/pods", "/opt/containerd", "/usr/libexec/kubernetes", "/etc/cni"];
    (settings.map(|file| fs::read_to_string(file).ok()), dirs.map(|dir| Path::new(dir).exists()))
}

#[tokio::test]
#[ignore = "tier real-node: needs root and cgroup v1"]
async fn a_killed_owner_leaves_no_container_cgroup_or_file() -> Result<()> {
    if let Some(report) = env::var_os(REPORT) {
        if real_node::is_isolated() {
            return run_a_pod_for_ever(report.as_ref()).await;
        }
        anyhow::bail!("the node stopped ({})", real_node::isolate(&this_test()?).await?);
    }
    // The owner's own temporary directory, so that what it leaves can be seen.
    let before = machine();
    let dir = tempfile::tempdir()?;
    let scratch = tempfile::tempdir_in("/tmp")?;
    let report = dir.path().join("namespace");
    let mut command = tokio::process::Command::from(this_test()?);
    command.env(REPORT, &report).env("TMPDIR", scratch.path());
    let mut owner = command.kill_on_drop(true).spawn()?;
    // The first run installs programs, and each step of the owner has a deadline of its own.
    while !report.is_symlink() {
        ensure!(owner.try_wait()?.is_none(), "the owner failed; its output is above");
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }

    // The cgroups are named after the owner's one directory.
    let name = fs::read_dir(&scratch)?.next().context("the owner has no directory")??.file_name();
    let name = name.to_str().unwrap();
    let namespace = fs::read_link(&report)?;
    let is_member = |dir: &Path| {
        fs::read_link(dir.join("ns/pid")).is_ok_and(|link| link == namespace)
            || fs::read_to_string(dir.join("cgroup")).is_ok_and(|cgroups| cgroups.contains(name))
    };
    let is_container = |dir: &Path| fs::read(dir.join("cmdline")).is_ok_and(|line| line == b"sleep\x001d\0");
    assert_eq!(processes(|dir| is_member(dir) && is_container(dir))?.len(), 1);
    assert!(cgroups(name)?.iter().filter(|root| root.join("kubepods").exists()).count() >= 4);

    owner.kill().await?;
    until("the processes to go", async || Ok(processes(is_member)?.is_empty())).await?;
    until("the cgroups to go", async || Ok(cgroups(name)?.is_empty())).await?;
    until("the files to go", async || Ok(fs::read_dir(&scratch)?.count() == 0)).await?;
    assert_eq!(machine(), before);
    Ok(())
}
