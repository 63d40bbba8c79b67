//! A real node with all five services, the measured service and the batch pods.

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use ullage_model::resources::{RECLAIMED_MEMORY, RECLAIMED_MILLICPU};
use ullage_sandbox::{
    Sandbox,
    real_node::{IMAGE, RealNode},
};

use super::service::{Class, VARIABLES};
use crate::{
    Launcher,
    conform::objects::create,
    service::{Service, address},
};

const NAME: &str = "node";
/// What the names of the service's pods begin with.
const SERVICE: &str = "service-";
const BATCH: [&str; 2] = ["best-effort", "burstable"];
const SYSTEM_CGROUP: &str = "/sys/fs/cgroup/cpu/system.slice";
const BATCH_PIDS: &str = "/run/batch.pids";
const TIMEOUT: Duration = Duration::from_secs(120);
/// Each of the two batch pods asks for this much of each CPU.
const BATCH_MILLICPU: usize = 225;

pub(crate) struct Node {
    /// The reclaimer, the informer and the reporter.
    pub(crate) services: [Service; 3],
    pub(crate) scheduling: Vec<Service>,
    launcher: Launcher,
    _node: RealNode,
    sandbox: Sandbox,
}

impl Node {
    pub(crate) async fn start(launcher: &Launcher) -> Result<Self> {
        // As under systemd. In the root cgroup, each thread of the control plane would weigh as much as a core's worth of pods.
        fs::create_dir(SYSTEM_CGROUP)
            .and_then(|()| fs::write(Path::new(SYSTEM_CGROUP).join("cgroup.procs"), "0"))
            .with_context(|| format!("cannot enter {SYSTEM_CGROUP}"))?;
        let sandbox = Sandbox::start(Default::default()).await?;
        sandbox.install_crds(&ullage_k8s::crds()?).await?;
        let node = RealNode::start(&sandbox, NAME, []).await?;
        let informer = address(&sandbox, "informer");
        let cache = address(&sandbox, "cache");
        let start = |args: &[&str]| Service::start(&sandbox, launcher, args[0], args);
        let services = [
            start_reclaimer(&sandbox, launcher, &[])?,
            start(&["informer", "--node-name", NAME, "--listen", &informer])?,
            start_plugin_user(&sandbox, launcher, &["reporter", "--state-dir", "/run/reporter"])?,
        ];
        let scheduling =
            vec![start(&["cache", "--listen", &cache])?, start(&["scheduler", "--cache", &cache])?];
        Ok(Self { services, scheduling, launcher: launcher.clone(), _node: node, sandbox })
    }

    /// One in five is reclaimed, and those come first, while the node is idle.
    pub(crate) async fn start_sleepers(&self, count: usize) -> Result<()> {
        let limits = |index| {
            if index < count / 5 {
                json!({RECLAIMED_MILLICPU: "10", RECLAIMED_MEMORY: "32Mi"})
            } else {
                json!({})
            }
        };
        for indices in [0..count / 5, count / 5..count] {
            let sleeper = |index| {
                bare_pod(
                    &format!("sleeper-{index}"),
                    json!(["sleep", "1d"]),
                    json!({"limits": limits(index)}),
                )
            };
            self.run(&Vec::from_iter(indices.map(sleeper))).await?;
        }
        Ok(())
    }

    /// Replaces the reclaimer, and waits until the new one has acted on a sample.
    pub(super) async fn restart_reclaimer(&mut self, flags: &[&str]) -> Result<()> {
        self.services[0].process.kill();
        self.services[0] = start_reclaimer(&self.sandbox, &self.launcher, flags)?;
        let capacity = r#"terms{resource="millicpu",term="capacity"}"#;
        until("the reclaimer to start", async || Ok(self.metric(capacity).await.is_ok_and(|it| it > 0.0)))
            .await
    }

    pub(super) async fn start_services(&self, classes: &[Class], cpus: usize) -> Result<()> {
        for &class in classes {
            let resources = match class {
                Class::Burstable => json!({"requests": {"cpu": format!("{}m", cpus * 500 / classes.len())}}),
                Class::Guaranteed => {
                    json!({"limits": {"cpu": format!("{}m", cpus * 500), "memory": "256Mi"}})
                }
            };
            // The node's one image has no libraries, so the service runs from the machine's own files.
            let command = json!(["busybox", "chroot", "/host", env::current_exe()?, "colocated-service"]);
            let mut pod = pod(&format!("{SERVICE}{class:?}").to_lowercase(), command, resources);
            let env = VARIABLES.into_iter().zip([class.socket().into(), cpus.to_string()]);
            pod["spec"]["containers"][0]["env"] =
                env.map(|(name, value)| json!({"name": name, "value": value})).collect();
            self.run(&[pod]).await?;
            until("the service to listen", async || Ok(Path::new(class.socket()).exists())).await?;
        }
        Ok(())
    }

    pub(super) async fn service_restarts(&self) -> Result<i32> {
        let pods = self.pods().list(&Default::default()).await?.into_iter();
        let statuses = pods
            .filter(|pod| pod.name_any().starts_with(SERVICE))
            .filter_map(|pod| pod.status?.container_statuses);
        Ok(statuses.flatten().map(|it| it.restart_count).sum())
    }

    /// One BestEffort pod and one Burstable, each of which could fill the machine.
    pub(super) async fn start_batch(&self, cpus: usize) -> Result<()> {
        let script =
            format!("{}wait", format!("while :; do :; done & echo $! >>/host{BATCH_PIDS}; ").repeat(cpus));
        let limits =
            json!({RECLAIMED_MILLICPU: (cpus * BATCH_MILLICPU).to_string(), RECLAIMED_MEMORY: "256Mi"});
        let batch = |(name, requests)| {
            let mut pod =
                pod(name, json!(["sh", "-c", script]), json!({"limits": limits, "requests": requests}));
            pod["spec"]["hostPID"] = true.into();
            pod
        };
        let requests = [json!({}), json!({"cpu": format!("{}m", cpus * BATCH_MILLICPU)})];
        self.run(&Vec::from_iter(BATCH.into_iter().zip(requests).map(batch))).await?;
        let are_listed = async || {
            Ok(fs::read_to_string(BATCH_PIDS).is_ok_and(|it| it.lines().count() == BATCH.len() * cpus))
        };
        until("the batch pods' processes", are_listed).await
    }

    /// Stops the batch pods' work, or lets it go on.
    pub(super) fn run_batch(&self, is_running: bool) -> Result<()> {
        for line in fs::read_to_string(BATCH_PIDS)?.lines() {
            let pid = Pid::from_raw(line.parse()?).context("a batch pod has no process")?;
            kill_process(pid, if is_running { Signal::CONT } else { Signal::STOP })?;
        }
        Ok(())
    }

    pub(super) async fn delete_batch(&self) -> Result<()> {
        self.delete(&BATCH).await
    }

    /// Deletes those of the pods that exist, and waits until they have gone.
    pub(super) async fn delete(&self, names: &[&str]) -> Result<()> {
        for name in names {
            if let Err(error) = self.pods().delete(name, &Default::default()).await
                && self.pods().get_opt(name).await?.is_some()
            {
                return Err(error.into());
            }
        }
        for name in names {
            until(&format!("the pod {name} to go"), async || Ok(self.pods().get_opt(name).await?.is_none()))
                .await?;
        }
        Ok(())
    }

    pub(super) async fn memory_cgroup(&self, name: &str) -> Result<PathBuf> {
        let pod = self.pods().get(name).await?;
        let class = pod.status.and_then(|it| it.qos_class).unwrap_or_default().to_lowercase();
        Ok(format!("/sys/fs/cgroup/memory/kubepods/{class}/pod{}", pod.metadata.uid.unwrap_or_default())
            .into())
    }

    /// One of the reclaimer's series, without its prefix. A counter that has not counted is zero.
    pub(super) async fn metric(&self, series: &str) -> Result<f64> {
        Ok(self.services[0].metrics().await?.remove(&format!("ullage_reclaimer_{series}")).unwrap_or(0.0))
    }

    /// The CPU that the reclaimer has divided among the batch pods' quotas.
    pub(super) async fn batch_millicpu(&self) -> Result<f64> {
        self.metric(r#"budget_millicpu{term="granted"}"#).await
    }

    pub(super) async fn batch_millicpu_until(&self, is_right: impl Fn(f64) -> bool) -> Result<()> {
        until("the batch pods' CPU to change", async || Ok(is_right(self.batch_millicpu().await?))).await
    }

    fn pods(&self) -> Api<Pod> {
        Api::default_namespaced(self.sandbox.client())
    }

    pub(super) async fn run(&self, pods: &[Value]) -> Result<()> {
        let (client, api) = (self.sandbox.client(), self.pods());
        for pod in pods {
            create(&client, "v1", "Pod", pod.clone()).await?;
        }
        for name in pods.iter().filter_map(|pod| pod["metadata"]["name"].as_str()) {
            let is_running = async || Ok(json!(api.get(name).await?)["status"]["phase"] == "Running");
            until(&format!("the pod {name} to run (is the machine otherwise idle?)"), is_running).await?;
        }
        Ok(())
    }
}

fn start_reclaimer(sandbox: &Sandbox, launcher: &Launcher, flags: &[&str]) -> Result<Service> {
    start_plugin_user(sandbox, launcher, &[&["reclaimer"], flags].concat())
}

/// Starts the reclaimer or the reporter.
fn start_plugin_user(sandbox: &Sandbox, launcher: &Launcher, args: &[&str]) -> Result<Service> {
    let informer = address(sandbox, "informer");
    let shared = ["--node-name", NAME, "--informer", &informer, "--plugin-dir", "/run/plugins"];
    Service::start(sandbox, launcher, args[0], &[args, &shared].concat())
}

/// A pod that has the machine's files under `/host`.
pub(super) fn pod(name: &str, command: Value, resources: Value) -> Value {
    let mut pod = bare_pod(name, command, resources);
    pod["spec"]["volumes"] = json!([{"name": "host", "hostPath": {"path": "/"}}]);
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "host", "mountPath": "/host"}]);
    pod
}

fn bare_pod(name: &str, command: Value, resources: Value) -> Value {
    let container = json!({"name": "main", "image": IMAGE, "command": command, "resources": resources});
    let spec =
        json!({"schedulerName": "ullage", "terminationGracePeriodSeconds": 1, "containers": [container]});
    json!({"metadata": {"name": name, "namespace": "default"}, "spec": spec})
}

pub(super) async fn until(what: &str, mut is_done: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let polling = async {
        while !is_done().await? {
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    };
    timeout(TIMEOUT, polling).await.with_context(|| format!("gave up waiting for {what}"))?
}
