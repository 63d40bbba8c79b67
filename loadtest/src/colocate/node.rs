//! A real node with all five services, the measured service and the batch pods.

use std::{env, path::Path, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use ullage_model::resources::{RECLAIMED_MEMORY, RECLAIMED_MILLICPU};
use ullage_sandbox::{
    Sandbox,
    real_node::{IMAGE, RealNode},
};

use super::service::SOCKET;
use crate::{
    Launcher,
    conform::objects::create,
    service::{Service, address},
};

const NAME: &str = "node";
const TIMEOUT: Duration = Duration::from_secs(120);
/// Each of the two batch pods asks for this much of each CPU.
const BATCH_MILLICPU: usize = 225;

pub(crate) struct Node {
    /// The reclaimer, the informer and the reporter.
    pub(crate) services: [Service; 3],
    pub(crate) scheduling: Vec<Service>,
    _node: RealNode,
    sandbox: Sandbox,
}

impl Node {
    pub(crate) async fn start(launcher: &Launcher, reclaimer_flags: &[&str]) -> Result<Self> {
        let sandbox = Sandbox::start(Default::default()).await?;
        sandbox.install_crds(&ullage_k8s::crds()?).await?;
        let node = RealNode::start(&sandbox, NAME, []).await?;
        let informer = address(&sandbox, "informer");
        let cache = address(&sandbox, "cache");
        let start = |args: &[&[&str]]| Service::start(&sandbox, launcher, args[0][0], &args.concat());
        let plugin: &[&str] = &["--node-name", NAME, "--informer", &informer, "--plugin-dir", "/run/plugins"];
        let services = [
            start(&[&["reclaimer"], plugin, reclaimer_flags])?,
            start(&[&["informer", "--node-name", NAME, "--listen", &informer]])?,
            start(&[&["reporter", "--state-dir", "/run/reporter"], plugin])?,
        ];
        let scheduling =
            vec![start(&[&["cache", "--listen", &cache]])?, start(&[&["scheduler", "--cache", &cache]])?];
        Ok(Self { services, scheduling, _node: node, sandbox })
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
                pod(&format!("sleeper-{index}"), json!(["sleep", "1d"]), json!({"limits": limits(index)}))
            };
            self.run(&Vec::from_iter(indices.map(sleeper))).await?;
        }
        Ok(())
    }

    pub(super) async fn start_service(&self, cpus: usize) -> Result<()> {
        // The node's one image has no libraries, so the service runs from the machine's own files.
        let command = json!(["busybox", "chroot", "/host", env::current_exe()?, "colocated-service"]);
        let mut pod = pod("service", command, json!({"requests": {"cpu": format!("{}m", cpus * 500)}}));
        pod["spec"]["volumes"] = json!([{"name": "host", "hostPath": {"path": "/"}}]);
        pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "host", "mountPath": "/host"}]);
        self.run(&[pod]).await?;
        until("the service to listen", async || Ok(Path::new(SOCKET).exists())).await
    }

    /// One BestEffort pod and one Burstable, each of which could fill the machine.
    pub(super) async fn start_batch(&self, cpus: usize) -> Result<()> {
        let script = format!("{}wait", "while :; do :; done & ".repeat(cpus));
        let limits =
            json!({RECLAIMED_MILLICPU: (cpus * BATCH_MILLICPU).to_string(), RECLAIMED_MEMORY: "256Mi"});
        let batch = |(name, requests)| {
            pod(name, json!(["sh", "-c", script]), json!({"limits": limits, "requests": requests}))
        };
        self.run(&[("best-effort", json!({})), ("burstable", json!({"cpu": "100m"}))].map(batch)).await
    }

    pub(super) async fn turn_reclaim_off(&self) -> Result<()> {
        let slo =
            json!({"metadata": {"name": NAME}, "spec": {"resourceUsedThresholdWithBE": {"enable": false}}});
        create(&self.sandbox.client(), "slo.koordinator.sh/v1alpha1", "NodeSLO", slo).await?;
        self.batch_millicpu_until(|millicpu| millicpu == 0.0).await
    }

    /// The CPU that the reclaimer has divided among the batch pods' quotas. Zero while it does not limit them.
    pub(super) async fn batch_millicpu(&self) -> Result<f64> {
        let granted =
            self.services[0].metrics().await?.remove(r#"ullage_reclaimer_budget_millicpu{term="granted"}"#);
        granted.context("the reclaimer shows no budget")
    }

    pub(super) async fn batch_millicpu_until(&self, is_right: impl Fn(f64) -> bool) -> Result<()> {
        until("the batch pods' CPU to change", async || Ok(is_right(self.batch_millicpu().await?))).await
    }

    async fn run(&self, pods: &[Value]) -> Result<()> {
        let client = self.sandbox.client();
        let api = Api::<Pod>::default_namespaced(client.clone());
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

fn pod(name: &str, command: Value, resources: Value) -> Value {
    let container = json!({"name": "main", "image": IMAGE, "command": command, "resources": resources});
    json!({"metadata": {"name": name, "namespace": "default"}, "spec": {"schedulerName": "ullage", "containers": [container]}})
}

async fn until(what: &str, is_done: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let polling = async {
        while !is_done().await? {
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    };
    timeout(TIMEOUT, polling).await.with_context(|| format!("gave up waiting for {what}"))?
}
