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
const PATIENCE: Duration = Duration::from_secs(120);
/// Each of the two batch pods asks for this much of each CPU.
const BATCH_MILLICPU: usize = 225;

pub(super) struct Node {
    reclaimer: Service,
    _others: Vec<Service>,
    _node: RealNode,
    sandbox: Sandbox,
}

impl Node {
    pub(super) async fn start(launcher: &Launcher, cpus: usize) -> Result<Self> {
        let sandbox = Sandbox::start(Default::default()).await?;
        sandbox.install_crds(&ullage_k8s::crds()?).await?;
        let node = RealNode::start(&sandbox, NAME, []).await?;
        let (informer, cache) = (address(&sandbox, "informer"), address(&sandbox, "cache"));
        let start = |args: String| {
            let args: Vec<_> = args.split(' ').collect();
            Service::start(&sandbox, launcher, args[0], &args)
        };
        let plugin = format!("--node-name {NAME} --informer {informer} --plugin-dir /run/plugins");
        // Pods are held to what they asked for, so with the default offer the node would stay just under 60%.
        let reclaimer =
            start(format!("reclaimer {plugin} --growth-window 2s --cpu-reclaim-threshold-percent 65"))?;
        let others = [
            format!("informer --node-name {NAME} --listen {informer}"),
            format!("reporter {plugin} --state-dir /run/reporter"),
            format!("cache --listen {cache}"),
            format!("scheduler --cache {cache}"),
        ];
        let others = others.into_iter().map(start).collect::<Result<_>>()?;
        let this = Self { reclaimer, _others: others, _node: node, sandbox };

        // The node's one image has no libraries, so the service runs from the machine's own files.
        let command = json!(["busybox", "chroot", "/host", env::current_exe()?, "colocated-service"]);
        let mut pod = pod("service", command, json!({"requests": {"cpu": format!("{}m", cpus * 500)}}));
        pod["spec"]["volumes"] = json!([{"name": "host", "hostPath": {"path": "/"}}]);
        pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "host", "mountPath": "/host"}]);
        this.run(pod).await?;
        until("the service to listen", async || Ok(Path::new(SOCKET).exists())).await?;
        Ok(this)
    }

    /// One BestEffort pod and one Burstable, each of which could fill the machine.
    pub(super) async fn start_batch(&self, cpus: usize) -> Result<()> {
        for (name, requests) in [("best-effort", json!({})), ("burstable", json!({"cpu": "100m"}))] {
            let script = format!("{}wait", "while :; do :; done & ".repeat(cpus));
            let limits =
                json!({RECLAIMED_MILLICPU: (cpus * BATCH_MILLICPU).to_string(), RECLAIMED_MEMORY: "256Mi"});
            self.run(pod(name, json!(["sh", "-c", script]), json!({"limits": limits, "requests": requests})))
                .await?;
        }
        Ok(())
    }

    pub(super) async fn turn_reclaim_off(&self) -> Result<()> {
        let slo =
            json!({"metadata": {"name": NAME}, "spec": {"resourceUsedThresholdWithBE": {"enable": false}}});
        create(&self.sandbox.client(), "slo.koordinator.sh/v1alpha1", "NodeSLO", slo).await?;
        self.batch_millicpu_until(|millicpu| millicpu == 0.0).await
    }

    /// What the reclaimer has divided among their quotas. Zero while it does not limit them.
    pub(super) async fn batch_millicpu(&self) -> Result<f64> {
        let granted =
            self.reclaimer.metrics().await?.remove(r#"ullage_reclaimer_budget_millicpu{term="granted"}"#);
        granted.context("the reclaimer shows no budget")
    }

    pub(super) async fn batch_millicpu_until(&self, is_right: impl Fn(f64) -> bool) -> Result<()> {
        until("the batch pods' CPU to change", async || Ok(is_right(self.batch_millicpu().await?))).await
    }

    async fn run(&self, pod: Value) -> Result<()> {
        let (client, name) =
            (self.sandbox.client(), pod["metadata"]["name"].as_str().unwrap_or_default().to_owned());
        create(&client, "v1", "Pod", pod).await?;
        let pods = Api::<Pod>::namespaced(client, "default");
        let is_running = async || Ok(json!(pods.get(&name).await?)["status"]["phase"] == "Running");
        until(&format!("the pod {name} to run (is the machine otherwise idle?)"), is_running).await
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
    timeout(PATIENCE, polling).await.with_context(|| format!("gave up waiting for {what}"))?
}
