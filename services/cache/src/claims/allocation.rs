//! A claim's `status.allocation`, and the claim that is made for a pod's extended resources.

use serde_json::{Value, json};
use ullage_k8s::{
    Pod,
    devices::{EXTENDED_RESOURCE_CLAIM, FINALIZER, ResourceClaim},
};
use ullage_model::{
    Name, NodeSelector, Requirement, Resources,
    devices::{AllocatedClaim, AllocatedDevice, DeviceRequest, split_id, thousandths_as_quantity},
};

use crate::{
    context::Context,
    writes::{ClaimOperation, ClaimUser},
};

/// A claim's name may have 253 characters.
const MAX_POD_NAME_CHARS: usize = 200;

/// The allocation of `claim` that has these devices.
pub(super) fn of(claim: &ResourceClaim, decided: &AllocatedClaim, cx: &Context) -> Value {
    let mut config = Vec::new();
    let mut classes = Vec::<(&Name, Vec<&Name>)>::new();
    for AllocatedDevice { class, request, .. } in &decided.devices {
        match classes.iter_mut().find(|(other, _)| *other == class) {
            Some((_, requests)) if requests.contains(&request) => {}
            Some((_, requests)) => requests.push(request),
            None => classes.push((class, vec![request])),
        }
    }
    for (class, requests) in classes {
        for entry in cx.store.devices().class(class).into_iter().flat_map(|it| &it.config) {
            config.push(with(entry, json!({"source": "FromClass", "requests": requests})));
        }
    }
    let is_used = |name: &Value| {
        decided
            .devices
            .iter()
            .any(|it| *name == *it.request || it.request.split_once('/').is_some_and(|it| name == it.0))
    };
    for entry in &claim.config {
        if entry["requests"].as_array().is_none_or(|names| names.is_empty() || names.iter().any(is_used)) {
            config.push(with(entry, json!({"source": "FromClaim"})));
        }
    }
    let results = Vec::from_iter(decided.devices.iter().map(|it| result(it, claim, cx)));
    let is_timed = results.iter().any(|it| it.get("bindingConditions").is_some());
    let optional = json!({
        "nodeSelector": decided.node_selector.as_ref().map(node_selector),
        "allocationTimestamp": is_timed.then(|| format!("{:.0}", cx.date)),
    });
    with(&json!({"devices": with(&json!({"results": results}), json!({"config": config}))}), optional)
}

/// The key of a new claim for the pod's extended resources, and the operation that makes it. Each container gets a request
/// of its own for each resource.
pub(super) fn for_extended_resources(
    pod: &Pod,
    user: ClaimUser,
    mut decided: AllocatedClaim,
    cx: &Context,
) -> (Name, ClaimOperation) {
    let (mut requests, mut mappings) = (Vec::new(), Vec::new());
    for container in pod.devices.iter().flat_map(|it| it.extended.chunk_by(|a, b| a.index == b.index)) {
        for (position, wanted) in container.iter().enumerate() {
            let made_up = DeviceRequest::name_for(&wanted.resource);
            let name = Name::from(format!("container-{}-request-{position}", wanted.index));
            let mut class = None;
            for result in
                decided.devices.iter_mut().filter(|it| it.request == made_up).take(wanted.count as usize)
            {
                (result.request, class) = (name.clone(), Some(result.class.clone()));
            }
            if let Some(class) = class {
                let exactly =
                    json!({"deviceClassName": class, "allocationMode": "ExactCount", "count": wanted.count});
                requests.push(json!({"name": name, "exactly": exactly}));
                mappings.push(json!({"containerName": wanted.container, "resourceName": wanted.resource, "requestName": name}));
            }
        }
    }
    let start = String::from_iter(pod.name.chars().take(MAX_POD_NAME_CHARS));
    let name = format!("{}-extended-resources-{:08x}", start.trim_end_matches(['.', '-']), fastrand::u32(..));
    let owner =
        json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid, "controller": true});
    let claim = json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {
            "name": name,
            "ownerReferences": [owner],
            "annotations": {EXTENDED_RESOURCE_CLAIM: "true"},
            "finalizers": [FINALIZER],
        },
        "spec": {"devices": {"requests": requests}},
    });
    let allocation = of(&ResourceClaim::default(), &decided, cx);
    let pod_status = json!({"resourceClaimName": name, "requestMappings": mappings});
    (
        format!("{}/{name}", pod.namespace).into(),
        ClaimOperation::Create { user, decided, claim, allocation, pod_status },
    )
}

fn result(result: &AllocatedDevice, claim: &ResourceClaim, cx: &Context) -> Value {
    let [driver, pool, name] = split_id(&result.device);
    let device = cx.cluster.devices().device(&result.device);
    let tolerations = claim.tolerations.iter().find(|(request, _)| *request == result.request);
    let optional = json!({
        "adminAccess": result.is_admin.then_some(true),
        "shareID": result.consumed.as_ref().map(|_| uuid::Builder::from_random_bytes(fastrand::u128(..).to_ne_bytes()).into_uuid().to_string()),
        "consumedCapacity": result.consumed.as_ref().map(quantities),
        "tolerations": tolerations.map(|(_, all)| all),
        "bindingConditions": device.map(|it| &it.binding_conditions),
        "bindingFailureConditions": device.map(|it| &it.binding_failure_conditions),
    });
    with(&json!({"request": result.request, "driver": driver, "pool": pool, "device": name}), optional)
}

fn quantities(thousandths: &Resources) -> Value {
    thousandths.iter().map(|(name, amount)| (name.as_str(), thousandths_as_quantity(amount))).collect()
}

fn node_selector(selector: &NodeSelector) -> Value {
    let all = |requirements: &[Requirement]| {
        let one = |it: &Requirement| json!({"key": it.key, "operator": format!("{:?}", it.operator), "values": it.values});
        Vec::from_iter(requirements.iter().map(one))
    };
    let terms = selector.terms.iter().map(|term| {
        with(&json!({}), json!({"matchExpressions": all(&term.labels), "matchFields": all(&term.fields)}))
    });
    json!({"nodeSelectorTerms": Vec::from_iter(terms)})
}

/// `object` with the fields of `more` that are neither null nor an empty list.
fn with(object: &Value, more: Value) -> Value {
    let mut object = object.clone();
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(
            more.into_iter().filter(|(_, it)| !it.is_null() && it.as_array().is_none_or(|it| !it.is_empty())),
        );
    }
    object
}
