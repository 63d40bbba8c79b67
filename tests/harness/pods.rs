//! Making pods, and reading back what became of them.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::DeleteParams};
use serde_json::{Value, json};
use ullage_k8s::annotations;

use super::{Cluster, eventually};

pub(crate) fn pod(name: &str, requests: Value) -> Value {
    let container = json!({"name": "main", "image": "none", "resources": {"limits": requests}});
    json!({"metadata": {"name": name}, "spec": {"schedulerName": "ullage", "containers": [container]}})
}

/// Member `index` of a gang that must share a value of the node label `rack`.
pub(crate) fn member(group: &str, index: usize, min_member: usize, requests: Value) -> Value {
    let mut pod = pod(&format!("{group}-{index}"), requests);
    pod["metadata"]["annotations"] = json!({
        annotations::GROUP: group,
        annotations::MIN_MEMBER: min_member.to_string(),
        annotations::REQUIRED_TOPOLOGY: "rack",
    });
    pod
}

pub(crate) fn node_of(pod: &Pod) -> Option<String> {
    pod.spec.as_ref()?.node_name.clone()
}

impl Cluster {
    pub(crate) fn pods(&self) -> Api<Pod> {
        Api::default_namespaced(self.sandbox.client())
    }

    pub(crate) async fn create(&self, pod: Value) -> Result<()> {
        self.pods().create(&Default::default(), &serde_json::from_value(pod)?).await?;
        Ok(())
    }

    pub(crate) async fn remove(&self, name: &str) -> Result<()> {
        self.pods().delete(name, &DeleteParams::default().grace_period(0)).await?;
        Ok(())
    }

    /// Waits for the pod to be bound, and returns its node.
    pub(crate) async fn bound(&self, name: &str) -> Result<String> {
        eventually(&format!("{name} to be bound"), async || Ok(node_of(&self.pods().get(name).await?))).await
    }

    /// Waits for the pod to be told that it waits for `reason`, and returns the message. Being bound fails.
    pub(crate) async fn waits(&self, name: &str, reason: &str) -> Result<String> {
        let message = async || {
            let pod = self.pods().get(name).await?;
            ensure!(node_of(&pod).is_none(), "it was bound");
            let mut conditions = pod.status.into_iter().flat_map(|status| status.conditions).flatten();
            let condition = conditions.find(|c| c.type_ == "PodScheduled" && c.status == "False");
            Ok(condition.filter(|c| c.reason.as_deref() == Some(reason)).and_then(|c| c.message))
        };
        eventually(&format!("{name} to wait as {reason}"), message).await
    }
}
