//! How the control plane and the simulated kubelets behave.

use std::{net::TcpListener, process::Command, sync::Mutex};

use anyhow::Result;
use k8s_openapi::api::{
    apps::v1::Deployment,
    authorization::v1::SubjectAccessReview,
    batch::v1::Job,
    coordination::v1::Lease,
    core::v1::{Namespace, Node, Pod},
};
use kube::{
    Api, Client,
    api::{EvictParams, PostParams},
};
use serde_json::{Value, from_value, json, to_value};

use super::eventually;
use crate::{
    Error, Options, RUN_TIME_ANNOTATION, Sandbox, SimulatedNode, control_plane::ControlPlane, free_port,
};

const CRDS: &str = "\
---
# Nothing but a comment.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: casks.example.com}
spec:
  group: example.com
  scope: Cluster
  names: {kind: Cask, plural: casks}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
";

fn pod_spec(restart_policy: &str) -> Value {
    json!({ "restartPolicy": restart_policy, "containers": [{ "name": "main", "image": "pause" }] })
}

/// Creates an object from JSON, and gives back the result as JSON.
macro_rules! create {
    ($api:expr, $($object:tt)+) => {
        to_value($api.create(&PostParams::default(), &from_value(json!($($object)+))?).await?)?
    };
}

#[tokio::test]
async fn a_bare_control_plane_survives_a_lost_port_and_needs_no_controllers() -> Result<()> {
    let rival = TcpListener::bind("127.0.0.1:0")?;
    let taken = Mutex::new(Some(rival.local_addr()?.port()));
    let mut plane = ControlPlane::new()?;
    plane.pick_port = Box::new(move || taken.lock().unwrap().take().map_or_else(free_port, Ok));
    let sandbox = Sandbox::start_on(plane, Options::default()).await?;
    let client = sandbox.client();

    create!(Api::<Namespace>::all(client.clone()), { "metadata": { "name": "fresh" } });
    for namespace in ["default", "fresh"] {
        let pods = Api::<Pod>::namespaced(client.clone(), namespace);
        create!(pods, { "metadata": { "name": "by-hand" }, "spec": pod_spec("Always") });
    }
    let node = create!(Api::<Node>::all(client.clone()), { "metadata": { "name": "by-hand" } });
    assert_eq!(node["spec"]["taints"], Value::Null);

    let review = create!(Api::<SubjectAccessReview>::all(client.clone()), {
        "spec": { "user": "stranger", "resourceAttributes": { "verb": "list", "resource": "pods" } },
    });
    assert_eq!(review["status"]["allowed"], false);

    let crds = format!("{CRDS}{}", CRDS.replace("cask", "vat").replace("Cask", "Vat"));
    sandbox.install_crds(&crds).await?;
    sandbox.install_crds(&crds).await?;
    let refused = sandbox.install_crds("kind: Pod\nmetadata: {name: p}").await;
    assert!(matches!(refused, Err(Error::InvalidCrds(_))), "{refused:?}");

    let mut kubectl = Command::new(sandbox.kubectl().await?);
    kubectl.args(["get", "casks,vats,pods", "--output=name"]).env("HOME", sandbox.dir());
    let mut kubectl = sandbox.spawn("kubectl", kubectl)?;
    assert!(kubectl.exited().await.success(), "{}", kubectl.log());
    assert!(kubectl.log().contains("pod/by-hand\n"), "{}", kubectl.log());

    let dir = sandbox.dir().to_owned();
    drop(sandbox);
    assert!(!dir.exists());
    assert!(client.apiserver_version().await.is_err());
    Ok(())
}

#[tokio::test]
async fn workloads_run_on_simulated_nodes() -> Result<()> {
    // Spawned, which also shows that the futures are `Send`.
    let (sandbox, _kubelets) = tokio::spawn(async {
        let sandbox = Sandbox::start(Options { controller_manager: true, kube_scheduler: true }).await?;
        let nodes = ["a", "b"].map(|name| SimulatedNode::new(name).label("rack", "r1").resource("cpu", "8"));
        let kubelets = sandbox.simulate_nodes(nodes.into()).await?;
        anyhow::Ok((sandbox, kubelets))
    })
    .await??;
    let client = sandbox.client();
    tokio::try_join!(
        a_job_completes(&client),
        a_deployment_becomes_available(&client),
        an_evicted_pod_is_removed(&client),
        only_pods_on_simulated_nodes_run(&client),
        nodes_stay_ready(&client),
    )?;
    Ok(())
}

async fn a_job_completes(client: &Client) -> Result<()> {
    let jobs = Api::<Job>::default_namespaced(client.clone());
    create!(jobs, {
        "metadata": { "name": "job" },
        "spec": { "completions": 3, "parallelism": 2, "template": { "spec": pod_spec("Never") } },
    });
    eventually("the Job completes", async || {
        let status = jobs.get("job").await?.status.unwrap_or_default();
        Ok(status.completion_time.is_some() && status.succeeded == Some(3))
    })
    .await
}

async fn a_deployment_becomes_available(client: &Client) -> Result<()> {
    let deployments = Api::<Deployment>::default_namespaced(client.clone());
    let labels = json!({ "app": "web" });
    create!(deployments, {
        "metadata": { "name": "web" },
        "spec": {
            "replicas": 3,
            "selector": { "matchLabels": labels },
            "template": { "metadata": { "labels": labels }, "spec": pod_spec("Always") },
        },
    });
    eventually("the Deployment is available", async || {
        Ok(deployments.get("web").await?.status.unwrap_or_default().available_replicas == Some(3))
    })
    .await
}

async fn has_phase(pods: &Api<Pod>, name: &str, phase: &str) -> Result<bool> {
    Ok(to_value(pods.get(name).await?)?["status"]["phase"] == phase)
}

async fn an_evicted_pod_is_removed(client: &Client) -> Result<()> {
    let pods = Api::<Pod>::default_namespaced(client.clone());
    create!(pods, { "metadata": { "name": "victim" }, "spec": pod_spec("Always") });
    eventually("the pod runs", async || has_phase(&pods, "victim", "Running").await).await?;
    pods.evict("victim", &EvictParams::default()).await?;
    eventually("the pod is gone", async || Ok(pods.get_opt("victim").await?.is_none())).await
}

async fn only_pods_on_simulated_nodes_run(client: &Client) -> Result<()> {
    let pods = Api::<Pod>::default_namespaced(client.clone());
    for node in ["elsewhere", "a"] {
        let mut spec = pod_spec("OnFailure");
        spec["nodeName"] = node.into();
        create!(pods, { "metadata": { "name": node, "annotations": { RUN_TIME_ANNOTATION: "1s" } }, "spec": spec });
    }
    eventually("the pod succeeds", async || has_phase(&pods, "a", "Succeeded").await).await?;
    assert!(has_phase(&pods, "elsewhere", "Pending").await?);
    Ok(())
}

async fn nodes_stay_ready(client: &Client) -> Result<()> {
    let leases = Api::<Lease>::namespaced(client.clone(), "kube-node-lease");
    let renewed = async || anyhow::Ok(leases.get_opt("a").await?.and_then(|lease| lease.spec?.renew_time));
    eventually("the Lease exists", async || Ok(renewed().await?.is_some())).await?;
    let first = renewed().await?;
    eventually("the Lease is renewed", async || Ok(renewed().await? > first)).await?;

    let node = to_value(Api::<Node>::all(client.clone()).get("a").await?)?;
    assert_eq!(node["status"]["conditions"][0]["status"], "True");
    assert_eq!(node["status"]["allocatable"], json!({ "cpu": "8", "pods": "110" }));
    assert_eq!(node["metadata"]["labels"]["rack"], "r1");
    assert_eq!(node["spec"]["taints"], Value::Null);
    Ok(())
}
