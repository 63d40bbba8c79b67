use serde_json::{Value, json};

pub(super) const DRIVER: &str = "gpu.x";
pub(super) const GPUS: &str = "gpu.deviceclass.resource.k8s.io/devices";

fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"kind": kind, "metadata": {"name": name, "namespace": "ns", "uid": name}, "spec": spec})
}

/// `object` with `more` merged into it.
pub(super) fn with(mut object: Value, more: Value) -> Value {
    merge(&mut object, &more);
    object
}

/// A JSON merge patch.
pub(super) fn merge(object: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return *object = patch.clone() };
    if !object.is_object() {
        *object = json!({});
    }
    for (key, value) in fields {
        match value {
            Value::Null => _ = object.as_object_mut().unwrap().remove(key),
            value => merge(&mut object[key], value),
        }
    }
}

pub(super) fn node(name: &str) -> Value {
    let status = json!({"allocatable": {"cpu": "64", "pods": "110"}});
    with(object("Node", name, json!({})), json!({"metadata": {"labels": {"host": name}}, "status": status}))
}

/// The class `gpu`, of all of [`DRIVER`]'s devices.
pub(super) fn class() -> Value {
    object("DeviceClass", "gpu", json!({"selectors": [{"cel": {"expression": "device.driver == 'gpu.x'"}}]}))
}

/// The node's whole pool.
pub(super) fn slice(node: &str, devices: Vec<Value>) -> Value {
    let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
    object(
        "ResourceSlice",
        node,
        json!({"driver": DRIVER, "nodeName": node, "pool": pool, "devices": devices}),
    )
}

/// `g0`, `g1` and so on, each with its `index`.
pub(super) fn gpus(count: usize) -> Vec<Value> {
    (0..count)
        .map(|index| json!({"name": format!("g{index}"), "attributes": {"index": {"int": index}}}))
        .collect()
}

pub(super) fn shareable(count: usize, memory: &str) -> Vec<Value> {
    let more = json!({"allowMultipleAllocations": true, "capacity": {"memory": {"value": memory}}});
    gpus(count).into_iter().map(|gpu| with(gpu, more.clone())).collect()
}

/// What a claim has under `spec.devices`, for one request of the class `gpu` with `more`.
pub(super) fn asking(more: Value) -> Value {
    json!({"requests": [{"name": "gpu", "exactly": with(json!({"deviceClassName": "gpu"}), more)}]})
}

pub(super) fn one() -> Value {
    asking(json!({}))
}

pub(super) fn memory(amount: &str) -> Value {
    asking(json!({"capacity": {"requests": {"memory": amount}}}))
}

pub(super) fn selecting(expression: &str) -> Value {
    asking(json!({"selectors": [{"cel": {"expression": expression}}]}))
}

pub(super) fn claim(name: &str, devices: Value) -> Value {
    object("ResourceClaim", name, json!({"devices": devices}))
}

/// A claim to which something else has given this device of the node.
pub(super) fn foreign_claim(name: &str, node: &str, device: &str) -> Value {
    let results = json!([{"request": "gpu", "driver": DRIVER, "pool": node, "device": device}]);
    let users = json!([{"apiGroup": "x", "resource": "things", "name": name, "uid": name}]);
    with(
        claim(name, one()),
        json!({"status": {"allocation": {"devices": {"results": results}}, "reservedFor": users}}),
    )
}

pub(super) fn pod(name: &str, claims: &[&str]) -> Value {
    let claims =
        Vec::from_iter(claims.iter().map(|claim| json!({"name": claim, "resourceClaimName": claim})));
    let containers = json!([{"name": "main", "resources": {"requests": {"cpu": "1"}}}]);
    object(
        "Pod",
        name,
        json!({"schedulerName": "ullage", "restartPolicy": "Never", "containers": containers, "resourceClaims": claims}),
    )
}

/// A pod with a claim of its own, under its own name.
pub(super) fn job(name: &str, devices: Value) -> Vec<Value> {
    vec![claim(name, devices), pod(name, &[name])]
}

/// `PREFIX0`, `PREFIX1` and so on.
pub(super) fn jobs(prefix: &str, count: usize, devices: Value) -> Vec<Value> {
    (0..count).flat_map(|index| job(&format!("{prefix}{index}"), devices.clone())).collect()
}

/// A pod that requests `x/gpu`, and has no claim.
pub(super) fn plain(name: &str, count: u32) -> Value {
    let containers = json!([{"name": "main", "resources": {"requests": {"x/gpu": count.to_string()}}}]);
    with(pod(name, &[]), json!({"spec": {"containers": containers}}))
}

pub(super) fn serving_class() -> Value {
    with(class(), json!({"spec": {"extendedResourceName": "x/gpu"}}))
}

pub(super) fn queue(name: &str, spec: Value) -> Value {
    let mut queue = object("Queue", name, spec);
    queue["metadata"].as_object_mut().unwrap().remove("namespace");
    queue
}

/// The objects, with `more` merged into each pod.
pub(super) fn pods_with(more: Value, objects: Vec<Value>) -> Vec<Value> {
    objects.into_iter().map(|it| if it["kind"] == "Pod" { with(it, more.clone()) } else { it }).collect()
}

pub(super) fn at_priority(priority: i32, objects: Vec<Value>) -> Vec<Value> {
    pods_with(json!({"spec": {"priority": priority}}), objects)
}

pub(super) fn in_queue(name: &str, objects: Vec<Value>) -> Vec<Value> {
    pods_with(json!({"metadata": {"labels": {"ullage.dev/queue": name}}}), objects)
}

/// All of the pods are the gang's minimum.
pub(super) fn gang(name: &str, objects: Vec<Value>) -> Vec<Value> {
    let count = objects.iter().filter(|it| it["kind"] == "Pod").count().to_string();
    let annotations = json!({"gang.scheduling.koordinator.sh/name": name, "gang.scheduling.koordinator.sh/min-available": count});
    pods_with(json!({"metadata": {"annotations": annotations}}), objects)
}
