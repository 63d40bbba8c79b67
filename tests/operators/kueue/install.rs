//! A cluster with Ullage, and with Kueue as its chart sets it up.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use serde_json::{Value, json};
use ullage_sandbox::{Kubelets, Process, SimulatedNode};

use crate::{
    harness::*,
    operators::install::{
        GPU, WEBHOOK_DIR, apply, built, install_rendered_crds, object, parse, prepare_cache,
    },
};

const MANUAL: &str = include_str!("../../../docs/using/kueue.md");
const NAMESPACE: &str = "kueue-system";
/// A node's name starts with its GPU model.
const NODES: [&str; 4] = ["a100-1", "h100-1", "h100-2", "h100-3"];

pub(super) struct Kueue {
    _processes: Vec<Process>,
    _kubelets: Kubelets,
    pub(super) cluster: Cluster,
}

/// The manual's object of this kind.
pub(super) fn example(kind: &str) -> Result<Value> {
    let blocks = MANUAL.split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next());
    let objects = parse(&Vec::from_iter(blocks).join("---\n"))?;
    objects.into_iter().find(|it| it["kind"] == kind).with_context(|| format!("the manual has no {kind}"))
}

impl Kueue {
    pub(super) async fn start() -> Result<Self> {
        let version = MANUAL.split_once("with Kueue ").and_then(|(_, rest)| rest.split(',').next());
        let (program, source) = built("kueue", version.context("the manual names no release")?)?;
        let cluster = Cluster::bare().await?;
        let node = |name: &str| SimulatedNode::new(name).label("gpu", &name[..4]).resource(GPU, "8");
        let kubelets = cluster.sandbox.simulate_nodes(NODES.map(node).into()).await?;
        let mut urgent = object("scheduling.k8s.io/v1", "PriorityClass", "urgent");
        urgent["value"] = 100.into();
        apply(&cluster, &urgent).await?;

        let [names, kubeconfig] = prepare_cache(&cluster, &["schedulerNames={ullage}"]).await?;
        let mut processes = vec![
            cluster.start("cache", &[&names, &kubeconfig, "--reserve-after=1s", "--replacement-time=10m"])?,
            cluster.start("scheduler", &[])?,
            start_kueue(&cluster, &program, &source).await?,
        ];
        processes.push(cluster.sandbox.start_controller_manager().await?);
        cluster.ready("cache").await?;
        for kind in ["ResourceFlavor", "ClusterQueue", "LocalQueue"] {
            let object = example(kind)?;
            let is_applied = async || Ok(apply(&cluster, &object).await.is_ok());
            until(&format!("Kueue's webhooks to admit the {kind}"), is_applied).await?;
        }
        cluster.kubectl("wait localqueue/training --for=condition=Active").await?;
        Ok(Self { _processes: processes, _kubelets: kubelets, cluster })
    }
}

async fn start_kueue(cluster: &Cluster, program: &Path, source: &str) -> Result<Process> {
    let line = format!("template kueue {source}/charts/kueue --namespace {NAMESPACE} --kube-version 1.33.0");
    let objects = parse(&cluster.call("helm", &line).await?)?;
    install_rendered_crds(cluster, &objects).await?;
    // No pod runs the controller, so its Service leads to this network's loopback.
    let mut service = object("v1", "Service", "kueue-webhook-service");
    service["metadata"]["namespace"] = NAMESPACE.into();
    service["spec"] = json!({"type": "ExternalName", "externalName": "127.0.0.1"});
    let kinds = ["Secret", "MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"];
    let mut items = vec![object("v1", "Namespace", NAMESPACE), service];
    items.extend(objects.iter().filter(|it| kinds.iter().any(|kind| it["kind"] == *kind)).cloned());
    cluster.kubectl_apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()).await?;

    let config = objects.iter().find_map(|it| it["data"]["controller_manager_config.yaml"].as_str());
    let mut config: Value = serde_saphyr::from_str(config.context("the chart has no configuration")?)?;
    config["webhook"]["port"] = 443.into();
    // The election and the API for pending Workloads both need to run in a pod.
    config["leaderElection"]["leaderElect"] = false.into();
    config["featureGates"]["VisibilityOnDemand"] = false.into();
    let path = cluster.path("kueue.yaml");
    fs::write(&path, config.to_string())?;
    let mut command = Command::new(program);
    command.arg(format!("--config={path}"));
    let process = cluster.sandbox.spawn("kueue", command)?;

    // Kueue writes its certificate to a Secret, and waits for a kubelet to mount that.
    let secrets = Api::<Secret>::namespaced(cluster.sandbox.client(), NAMESPACE);
    let files =
        eventually("Kueue's certificate", async || Ok(secrets.get("kueue-webhook-server-cert").await?.data));
    let (files, staged) = (files.await?, Path::new(WEBHOOK_DIR).join("staged"));
    fs::create_dir(&staged)?;
    for (name, content) in files {
        fs::write(staged.join(name), content.0)?;
    }
    fs::rename(staged, Path::new(WEBHOOK_DIR).join("serving-certs"))?;
    Ok(process)
}
