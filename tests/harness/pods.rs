//! Making pods, and reading back what became of them.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::{
    Api,
    api::{DeleteParams, ListParams},
};
use serde_json::{Value, json};
use ullage_k8s::annotations;
use ullage_sandbox::SimulatedNode;

use super::{Cluster, eventually, until};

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

/// Racks `a` of three nodes and `b` of two, with 8 GPUs on each node. A node's name starts with its rack.
pub(crate) fn racks() -> Vec<SimulatedNode> {
    let node = |name: &str| {
        SimulatedNode::new(name)
            .label("rack", &name[..1])
            .resource("cpu", "8")
            .resource("nvidia.com/gpu", "8")
    };
    ["a1", "a2", "a3", "b1", "b2"].map(node).into()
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

    /// Waits for the pod or group to have an event with this reason, and returns the messages of all such.
    pub(crate) async fn events(&self, name: &str, reason: &str) -> Result<Vec<String>> {
        let events = Api::<Event>::default_namespaced(self.sandbox.client());
        let chosen = ListParams::default().fields(&format!("involvedObject.name={name},reason={reason}"));
        eventually(&format!("a {reason} event for {name}"), async || {
            let messages: Vec<_> =
                events.list(&chosen).await?.into_iter().filter_map(|event| event.message).collect();
            Ok(Some(messages).filter(|messages| !messages.is_empty()))
        })
        .await
    }

    pub(crate) async fn is_gone(&self, pod: &str) -> Result<()> {
        until(&format!("{pod} to be gone"), async || Ok(self.pods().get_opt(pod).await?.is_none())).await
    }

    /// From now on the API server denies the binds of any pod called `denied`.
    pub(crate) async fn deny_binds_of_denied(&self) -> Result<()> {
        const POLICY: &str = r#"
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: no-binds}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods, pods/binding]}]
  validations:
    - expression: "request.name != (object.kind == 'Binding' ? 'denied' : 'canary')"
      message: not this one
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: no-binds}
spec: {policyName: no-binds, validationActions: [Deny]}
"#;
        self.kubectl_apply(POLICY).await?;
        let canary = serde_json::from_value(pod("canary", json!({})))?;
        let dry_run = kube::api::PostParams { dry_run: true, ..Default::default() };
        until("the policy to apply", async || Ok(self.pods().create(&dry_run, &canary).await.is_err())).await
    }

    /// Waits for the pod to be bound, and returns its node.
    pub(crate) async fn bound(&self, name: &str) -> Result<String> {
        eventually(&format!("{name} to be bound"), async || Ok(node_of(&self.pods().get(name).await?))).await
    }

    /// Waits for the pod to have PodScheduled=False for `reason`, and returns the message. Being bound fails.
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
