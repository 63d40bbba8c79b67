//! What the API server fills in when an object is created, as far as that affects placement.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use ullage_k8s::storage::BIND_COMPLETED;
use ullage_model::{
    Quantity,
    resources::{CPU, MEMORY},
};

use super::workload::without_nulls;
use crate::manifest::list;

pub(super) const UID_PREFIX: &str = "simulated-";
const DEFAULT_CLASS: &str = "storageclass.kubernetes.io/is-default-class";
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
/// Every cluster has these, so files seldom do.
const SYSTEM_PRIORITIES: [(&str, i64); 2] =
    [("system-cluster-critical", 2_000_000_000), ("system-node-critical", 2_000_001_000)];

/// A JSON pointer into the object, and what is wrong there.
type FieldError = (&'static str, String);

/// A model of the API server's defaulting and admission, with the classes and claims that it has seen.
#[derive(Default)]
pub(super) struct Admission {
    /// By name. The default class is also stored under the empty name.
    priority_classes: BTreeMap<String, Value>,
    default_storage_class: Option<Value>,
    /// By class: the provisioners that make a volume without waiting for a pod.
    eager_provisioners: BTreeMap<String, Value>,
    claims: BTreeSet<String>,
    admitted: u64,
}

fn key(object: &Value) -> String {
    format!("{}/{}/{}", object["kind"], object["metadata"]["namespace"], object["metadata"]["name"])
}

impl Admission {
    pub(super) fn learn(&mut self, object: &Value) {
        let name = &object["metadata"]["name"];
        match object["kind"].as_str() {
            Some("PriorityClass") => {
                if let Some(name) = name.as_str() {
                    self.priority_classes.insert(name.into(), object.clone());
                }
                if object["globalDefault"] == true {
                    self.priority_classes.insert(String::new(), object.clone());
                }
            }
            Some("StorageClass") => {
                if object["metadata"]["annotations"][DEFAULT_CLASS] == "true" {
                    self.default_storage_class = Some(name.clone());
                }
                if object["volumeBindingMode"] != "WaitForFirstConsumer"
                    && object["provisioner"] != NO_PROVISIONER
                {
                    self.eager_provisioners.insert(name.to_string(), object["provisioner"].clone());
                }
            }
            Some("PersistentVolumeClaim" | "ResourceClaim") => _ = self.claims.insert(key(object)),
            _ => {}
        }
    }

    pub(super) fn has_claim(&self, claim: &Value) -> bool {
        self.claims.contains(&key(claim))
    }

    /// If a provisioner would bind the admitted claim at once, binds it and returns its volume.
    pub(super) fn provision(&self, claim: &mut Value) -> Option<Value> {
        let driver = self.eager_provisioners.get(&claim["spec"]["storageClassName"].to_string())?;
        if !claim["spec"]["volumeName"].is_null() {
            return None;
        }
        let name = claim["metadata"]["uid"].clone();
        claim["spec"]["volumeName"] = name.clone();
        claim["metadata"]["annotations"] = json!({BIND_COMPLETED: "yes"});
        let metadata = json!({"name": name});
        let spec = json!({"csi": {"driver": driver}});
        Some(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}))
    }

    /// Gives a new object a UID and its defaults. The types of a pod's fields must have been checked.
    pub(super) fn admit(&mut self, object: &mut Value, namespace: &str) -> Result<(), FieldError> {
        without_nulls(object);
        if let Some(part) =
            ["/spec", "/status"].into_iter().find(|it| object.pointer(it).is_some_and(|it| !it.is_object()))
        {
            return Err((part, "expected a mapping".into()));
        }
        self.admitted += 1;
        object["metadata"]["uid"] = format!("{UID_PREFIX}{:05}", self.admitted).into();
        fill(&mut object["metadata"], "namespace", namespace.into());
        match object["kind"].as_str() {
            Some("Pod") => return self.admit_pod(object),
            Some("Node") => {
                let capacity = object["status"]["capacity"].clone();
                fill(&mut object["status"], "allocatable", capacity);
            }
            Some("PersistentVolumeClaim") => {
                fill(
                    &mut object["spec"],
                    "storageClassName",
                    self.default_storage_class.clone().unwrap_or_default(),
                );
            }
            Some("PersistentVolume") => fill(&mut object["status"], "phase", "Available".into()),
            _ => {}
        }
        Ok(())
    }

    fn admit_pod(&self, pod: &mut Value) -> Result<(), FieldError> {
        let labels = pod["metadata"]["labels"].clone();
        let spec = &mut pod["spec"];
        let name = spec["priorityClassName"].as_str().unwrap_or_default().to_owned();
        let system = SYSTEM_PRIORITIES.iter().find(|it| it.0 == name).map(|it| json!({"value": it.1}));
        match self.priority_classes.get(&name).or(system.as_ref()) {
            Some(class) => {
                fill(spec, "priority", class["value"].clone());
                fill(spec, "preemptionPolicy", class["preemptionPolicy"].clone());
            }
            None if name.is_empty() || !spec["priority"].is_null() => {}
            None => return Err(("/spec/priorityClassName", format!("there is no PriorityClass {name:?}"))),
        }
        let is_on_host = spec["hostNetwork"] == true;
        let mut is_guaranteed = true;
        for (field, at) in [("containers", "/spec/containers"), ("initContainers", "/spec/initContainers")] {
            for container in spec.get_mut(field).and_then(Value::as_array_mut).into_iter().flatten() {
                is_guaranteed &= request_limits(container, |_| true);
                check_requests(container).map_err(|why| (at, format!("in {}, {why}", container["name"])))?;
                if is_on_host && let Some(Value::Array(ports)) = container.get_mut("ports") {
                    for port in ports {
                        port["hostPort"] = port["containerPort"].clone();
                    }
                }
            }
        }
        let containers =
            Vec::from_iter(list(&spec["containers"]).chain(list(&spec["initContainers"])).cloned());
        request_limits(spec, |name| containers.iter().all(|it| it["resources"]["requests"][name].is_null()));
        if let Some(affinity) = spec.get_mut("affinity") {
            merge_label_keys(affinity, &labels);
        }
        // A pod that a file puts on a node stands for one that runs there, and so uses its disruption budget.
        if !pod["spec"]["nodeName"].is_null() && pod["status"]["phase"].is_null() {
            fill(&mut pod["status"], "phase", "Running".into());
            fill(&mut pod["status"], "conditions", json!([{"type": "Ready", "status": "True"}]));
        }
        fill(&mut pod["status"], "qosClass", if is_guaranteed { "Guaranteed" } else { "Burstable" }.into());
        Ok(())
    }
}

/// Sets a field unless it has a value. `parent` must be a mapping or null.
fn fill(parent: &mut Value, field: &str, value: Value) {
    if parent[field].is_null() && !value.is_null() {
        parent[field] = value;
    }
}

/// Defaults each missing request to its limit. Returns whether requests equal limits for both CPU and memory.
fn request_limits(owner: &mut Value, applies: impl Fn(&str) -> bool) -> bool {
    let limits = owner.pointer("/resources/limits").cloned().unwrap_or_default();
    for (name, amount) in limits.as_object().into_iter().flatten().filter(|(name, _)| applies(name)) {
        fill(&mut owner["resources"]["requests"], name, amount.clone());
    }
    let requests = owner.pointer("/resources/requests").cloned().unwrap_or_default();
    let amount = |all: &Value, name| all[name].as_str()?.parse::<Quantity>().ok()?.amount_of(name).ok();
    [CPU, MEMORY]
        .iter()
        .all(|name| amount(&limits, *name) > Some(0) && amount(&limits, name) == amount(&requests, name))
}

/// Refuses what the API server would.
fn check_requests(container: &Value) -> Result<(), String> {
    let thousandths = |it: &Value| it.as_str()?.parse::<Quantity>().ok()?.amount_of(CPU).ok();
    for (name, text) in container["resources"]["requests"].as_object().into_iter().flatten() {
        let request = thousandths(text);
        let limit = thousandths(&container["resources"]["limits"][name]);
        let is_extended = name.contains('/') && !name.contains("kubernetes.io/");
        let why = match request {
            Some(amount) if is_extended && amount % 1000 != 0 => "must be a whole number",
            Some(_) if is_extended && request != limit => "needs an equal limit",
            Some(_) if limit.is_some() && request > limit => "is above its limit",
            _ => continue,
        };
        return Err(format!("the request of {text} for {name} {why}"));
    }
    Ok(())
}

/// Merges the pod's own values for `matchLabelKeys` and `mismatchLabelKeys` into each affinity term's selector.
fn merge_label_keys(value: &mut Value, labels: &Value) {
    if value["labelSelector"].is_object() {
        let mut expressions = Vec::from_iter(list(&value["labelSelector"]["matchExpressions"]).cloned());
        for (field, operator) in [("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")] {
            let own = list(&value[field]).filter_map(|key| Some((key, labels.get(key.as_str()?)?)));
            expressions
                .extend(own.map(|(key, own)| json!({"key": key, "operator": operator, "values": [own]})));
        }
        value["labelSelector"]["matchExpressions"] = expressions.into();
    } else if let Some(fields) = value.as_object_mut() {
        for field in fields.values_mut() {
            merge_label_keys(field, labels);
        }
    } else if let Some(items) = value.as_array_mut() {
        for item in items {
            merge_label_keys(item, labels);
        }
    }
}
