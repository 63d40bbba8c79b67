//! Making the objects of `resource.k8s.io/v1`, and reading back what was allocated.
//!
//! They are JSON, as are the pods read here, because our Kubernetes types are older than that API.

use anyhow::{Context, Result, ensure};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};
use ullage_sandbox::{DEVICE_GATES, Options, Process, Sandbox};

use super::{Cluster, eventually, until};

pub(crate) const NVIDIA: &str = "gpu.nvidia.com";

/// A claim's `spec.devices`, with one request called `device`.
pub(crate) fn one_of(class: &str) -> Value {
    json!({"requests": [{"name": "device", "exactly": {"deviceClassName": class}}]})
}

pub(crate) fn selectors(expression: &str) -> Value {
    json!([{"cel": {"expression": expression}}])
}

/// The spec of a class that has all of a driver's devices.
pub(crate) fn all_of(driver: &str) -> Value {
    json!({"selectors": selectors(&format!("device.driver == '{driver}'"))})
}

/// A GPU as NVIDIA's driver publishes it with `--consumable-shares=memory`.
pub(crate) fn shared_gpu(name: &str, memory: &str) -> Value {
    let policy = json!({"default": memory, "validRange": {"min": "1Mi", "step": "1Mi", "max": memory}});
    json!({
        "name": name, "allowMultipleAllocations": true, "attributes": {"type": {"string": "gpu"}},
        "capacity": {"memory": {"value": memory, "requestPolicy": policy}},
    })
}

fn claiming(mut pod: Value, field: &str, name: &str) -> Value {
    pod["spec"]["resourceClaims"] = json!([{"name": "devices", field: name}]);
    pod["spec"]["containers"][0]["resources"]["claims"] = json!([{"name": "devices"}]);
    pod
}

pub(crate) fn with_claim(pod: Value, claim: &str) -> Value {
    claiming(pod, "resourceClaimName", claim)
}

pub(crate) fn with_template(pod: Value, template: &str) -> Value {
    claiming(pod, "resourceClaimTemplateName", template)
}

/// Empty for what is not a list.
pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Empty for what is not a string.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn results(claim: &Value) -> &[Value] {
    items(&claim["status"]["allocation"]["devices"]["results"])
}

/// One field of each of a claim's results.
pub(crate) fn allocated<'a>(claim: &'a Value, field: &str) -> Vec<&'a str> {
    results(claim).iter().map(|result| text(&result[field])).collect()
}

/// The memory that a claim's first result consumes.
pub(crate) fn consumed_memory(claim: &Value) -> &str {
    text(&claim["status"]["allocation"]["devices"]["results"][0]["consumedCapacity"]["memory"])
}

pub(crate) fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("resource.k8s.io", "v1", kind))
}

impl Cluster {
    /// A control plane with the controller manager, every feature of DRA, and `more_gates`.
    pub(crate) async fn for_devices(more_gates: &[&str]) -> Result<Self> {
        let options = Options { controller_manager: true, kube_scheduler: false };
        let sandbox = Sandbox::start_with_gates(options, &[&DEVICE_GATES, more_gates].concat()).await?;
        Ok(Self { sandbox, env: Vec::new() })
    }

    pub(crate) fn start_scheduling_as(&self, name: &str) -> Result<[Process; 2]> {
        Ok([self.start("scheduler", &[])?, self.start("cache", &["--scheduler-name", name])?])
    }

    /// Creates or replaces the spec of an object. One that has a namespace is in `default`.
    pub(crate) async fn set_spec(&self, kind: &str, name: &str, spec: Value) -> Result<()> {
        let (client, resource) = (self.sandbox.client(), resource(kind));
        let api: Api<DynamicObject> = if kind.starts_with("ResourceClaim") {
            Api::default_namespaced_with(client, &resource)
        } else {
            Api::all_with(client, &resource)
        };
        let object = json!({"apiVersion": resource.api_version, "kind": kind, "metadata": {"name": name}, "spec": spec});
        api.patch(name, &PatchParams::apply("test"), &Patch::Apply(object)).await?;
        Ok(())
    }

    /// Publishes a driver's pool of one slice, named after its node.
    pub(crate) async fn publish(&self, driver: &str, node: &str, devices: Value) -> Result<()> {
        let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
        let spec = json!({"driver": driver, "nodeName": node, "pool": pool, "devices": devices});
        self.set_spec("ResourceSlice", &format!("{node}-{driver}"), spec).await
    }

    pub(crate) async fn create_resource_claim(&self, name: &str, devices: Value) -> Result<()> {
        self.set_spec("ResourceClaim", name, json!({"devices": devices})).await
    }

    pub(crate) async fn create_claim_template(&self, name: &str, devices: Value) -> Result<()> {
        self.set_spec("ResourceClaimTemplate", name, json!({"spec": {"devices": devices}})).await
    }

    pub(crate) fn resource_claims(&self, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.sandbox.client(), namespace, &resource("ResourceClaim"))
    }

    pub(crate) async fn resource_claim(&self, name: &str) -> Result<Value> {
        Ok(json!(self.resource_claims("default").get(name).await?))
    }

    fn whole_pods(&self, namespace: &str) -> Api<DynamicObject> {
        let pods = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Pod"));
        Api::namespaced_with(self.sandbox.client(), namespace, &pods)
    }

    pub(crate) async fn whole_pod(&self, name: &str) -> Result<Value> {
        Ok(json!(self.whole_pods("default").get(name).await?))
    }

    /// The one claim of a bound pod, which must be allocated and reserved for it.
    async fn claim_held_by(&self, pod: &Value) -> Result<Value> {
        let names = [
            &pod["spec"]["resourceClaims"][0]["resourceClaimName"],
            &pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"],
            &pod["status"]["extendedResourceClaimStatus"]["resourceClaimName"],
        ];
        let name = names.into_iter().find_map(Value::as_str).with_context(|| format!("no claim in {pod}"))?;
        let claim = json!(self.resource_claims(text(&pod["metadata"]["namespace"])).get(name).await?);
        let is_reserved =
            items(&claim["status"]["reservedFor"]).iter().any(|user| user["uid"] == pod["metadata"]["uid"]);
        ensure!(is_reserved && !results(&claim).is_empty(), "a pod was bound without its claim: {claim}");
        Ok(claim)
    }

    /// Waits for the pod to be bound, and returns its claim.
    pub(crate) async fn bound_claim(&self, pod: &str) -> Result<Value> {
        self.bound(pod).await?;
        self.claim_held_by(&self.whole_pod(pod).await?).await
    }

    /// Waits for `count` of the pods with these labels to be bound, and returns their claims in order of the pods'
    /// names. More being bound fails.
    pub(crate) async fn bound_claims(
        &self,
        namespace: &str,
        labels: &str,
        count: usize,
    ) -> Result<Vec<Value>> {
        let chosen = ListParams::default().labels(labels).fields("spec.nodeName!=");
        let pods = eventually(&format!("{count} pods in {namespace} to be bound"), async || {
            let pods = self.whole_pods(namespace).list(&chosen).await?.items;
            ensure!(pods.len() <= count, "{} were bound", pods.len());
            Ok((pods.len() == count).then(|| json!(pods)))
        })
        .await?;
        futures::future::try_join_all(items(&pods).iter().map(|pod| self.claim_held_by(pod))).await
    }

    /// Waits for `count` of the pods with these labels to have PodScheduled=False, with `words` in the message.
    pub(crate) async fn pending(
        &self,
        namespace: &str,
        labels: &str,
        count: usize,
        words: &str,
    ) -> Result<()> {
        let chosen = ListParams::default().labels(labels).fields("spec.nodeName=");
        let mut messages = Vec::new();
        let outcome = until(&format!("{count} pods in {namespace} to wait for {words:?}"), async || {
            let pods = self.whole_pods(namespace).list(&chosen).await?;
            let conditions = pods.iter().flat_map(|pod| items(&pod.data["status"]["conditions"]));
            let refusals = conditions.filter(|it| it["type"] == "PodScheduled" && it["status"] == "False");
            messages = refusals.map(|it| text(&it["message"]).to_owned()).collect();
            Ok(messages.iter().filter(|message| message.contains(words)).count() == count)
        })
        .await;
        outcome.with_context(|| format!("their messages are {messages:?}"))
    }
}
