//! Turns a trace into Kubernetes objects.

use indicatif::ProgressBar;
use kube::{Client, api::PostParams, core::Request};
use serde_json::{Value, json};
use ullage_sandbox::{Sandbox, SimulatedNode};

use crate::{
    error::Error,
    observer::SlimPod,
    trace::{Node, Pod, Size, Trace},
};

pub(crate) const GPU: &str = "nvidia.com/gpu";
pub(crate) const PODS_URL: &str = "/api/v1/namespaces/default/pods";
/// The label that NVIDIA's GPU feature discovery sets.
const MODEL_LABEL: &str = "nvidia.com/gpu.product";

/// Creates the nodes, with no kubelets, and then the pods. Returns the last pod's resource version.
pub(crate) async fn create(
    sandbox: &Sandbox,
    trace: &Trace,
    scheduler_name: &str,
    progress: &ProgressBar,
) -> Result<String, Error> {
    sandbox.create_nodes(&trace.nodes.iter().map(node).collect::<Vec<_>>()).await?;
    let client = sandbox.client();
    let mut version = String::new();
    // One at a time, as nothing else keeps the file's order.
    for row in &trace.pods {
        let created = post(&client, &pod(row, scheduler_name)).await;
        version = created
            .map_err(|error| Error::api(format!("create the pod {}", row.name), error))?
            .into_version();
        progress.inc(1);
    }
    Ok(version)
}

async fn post(client: &Client, pod: &Value) -> kube::Result<SlimPod> {
    let request = Request::new(PODS_URL).create(&PostParams::default(), pod.to_string().into_bytes());
    client.request(request.map_err(kube::Error::BuildRequest)?).await
}

fn node(row: &Node) -> SimulatedNode {
    let node = quantities(row.size)
        .fold(SimulatedNode::new(&row.name), |node, (name, quantity)| node.resource(name, &quantity));
    match &row.model {
        Some(model) => node.label(MODEL_LABEL, model),
        None => node,
    }
}

fn pod(row: &Pod, scheduler_name: &str) -> Value {
    let mut resources = json!({ "requests": Value::from_iter(quantities(row.size)) });
    if row.size.gpus > 0 {
        // Kubernetes wants an extended resource's limit to equal its request.
        resources["limits"] = json!({ GPU: resources["requests"][GPU] });
    }
    let mut spec = json!({
        "schedulerName": scheduler_name,
        "containers": [{ "name": "main", "image": "pause", "resources": resources }],
    });
    if !row.models.is_empty() {
        let term =
            json!({ "matchExpressions": [{ "key": MODEL_LABEL, "operator": "In", "values": row.models }] });
        spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
            json!({ "nodeSelectorTerms": [term] });
    }
    json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": row.name }, "spec": spec })
}

fn quantities(size: Size) -> impl Iterator<Item = (&'static str, String)> {
    let gpus = (size.gpus > 0).then(|| (GPU, size.gpus.to_string()));
    [("cpu", format!("{}m", size.cpu_milli)), ("memory", format!("{}Mi", size.memory_mib))]
        .into_iter()
        .chain(gpus)
}
