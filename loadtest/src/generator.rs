//! Generates racks of nodes, and pods and gangs from a seed.

use anyhow::{Context, Result};
use fastrand::Rng;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{DeleteParams, ListParams},
    core::Request,
};
use serde_json::{Value, json};
use ullage_sandbox::SimulatedNode;

const PODS_URL: &str = "/api/v1/namespaces/default/pods";
pub(crate) const CPUS_PER_NODE: usize = 16;
const NODES_PER_RACK: usize = 4;
/// Every pod of a unit has the unit's name as this label.
pub(crate) const UNIT_LABEL: &str = "unit";
const CONCURRENCY: usize = 8;

pub(crate) fn nodes(count: usize) -> Vec<SimulatedNode> {
    let node = |index: usize| {
        let rack = format!("r{}", index / NODES_PER_RACK);
        SimulatedNode::new(format!("n{index}"))
            .label("rack", &rack)
            .resource("cpu", &CPUS_PER_NODE.to_string())
    };
    (0..count).map(node).collect()
}

/// Makes units: half are lone pods, and half are gangs of 2 to 6, most of which must share a rack.
pub(crate) struct Units {
    rng: Rng,
    made: usize,
}

impl Units {
    pub(crate) fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), made: 0 }
    }

    /// Exactly so many pods, of 1 to 4 CPUs each.
    pub(crate) fn take(&mut self, count: usize) -> Vec<Value> {
        let mut pods = Vec::new();
        while pods.len() < count {
            self.made += 1;
            let name = format!("u{}", self.made);
            let rng = &mut self.rng;
            let size = if rng.bool() { 1 } else { rng.usize(2..=6) }.min(count - pods.len());
            let mut annotations = json!({});
            if size > 1 {
                let minimum = if rng.u8(..5) == 0 { size - 1 } else { size };
                annotations = json!({"ullage.dev/group": name, "ullage.dev/min-member": minimum.to_string()});
                if rng.u8(..4) > 0 {
                    annotations["ullage.dev/required-topology"] = "rack".into();
                }
            }
            let container =
                json!({"name": "main", "image": "none", "resources": {"requests": {"cpu": rng.u8(1..=4)}}});
            // With no grace period, a deleted pod goes without a kubelet.
            let spec = json!({"schedulerName": "ullage", "terminationGracePeriodSeconds": 0, "containers": [container]});
            pods.extend((0..size).map(|index| {
                let metadata = json!({"name": format!("{name}-{index}"), "labels": {UNIT_LABEL: name}, "annotations": annotations});
                json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
            }));
        }
        pods
    }
}

pub(crate) async fn create(client: &Client, pods: &[Value]) -> Result<()> {
    let post = async |pod: &Value| {
        client
            .request_text(Request::new(PODS_URL).create(&Default::default(), pod.to_string().into())?)
            .await?;
        anyhow::Ok(())
    };
    stream::iter(pods)
        .map(post)
        .buffer_unordered(CONCURRENCY)
        .try_collect()
        .await
        .context("cannot create a pod")
}

/// Deletes every pod of these units.
pub(crate) async fn delete(client: &Client, units: &[String]) -> Result<()> {
    let pods = Api::<Pod>::default_namespaced(client.clone());
    for units in units.chunks(100) {
        let chosen = ListParams::default().labels(&format!("{UNIT_LABEL} in ({})", units.join(",")));
        pods.delete_collection(&DeleteParams::default(), &chosen).await.context("cannot delete pods")?;
    }
    Ok(())
}
