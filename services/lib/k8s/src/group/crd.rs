//! CRDs for clusters that have none of these projects installed.
//!
//! These CRDs preserve unknown fields, so that an unsupported constraint reaches Ullage and is refused by name.

use kube::api::ApiResource;
use serde_json::{Value, json};

use super::{GroupKind, KaiTopology};
use crate::{HyperNode, Kind};

pub(crate) fn crd(kind: GroupKind) -> Value {
    let count = json!({"type": "integer", "format": "int32", "minimum": 0});
    let schema = json!({
        "description": "Pods that are scheduled together or not at all.",
        "type": "object",
        "properties": {
            "spec": open(json!({"minMember": count})),
            "status": open(json!({"phase": {"type": "string"}, "running": count, "succeeded": count, "failed": count})),
        },
    });
    let column = |(name, kind, path)| json!({"name": name, "type": kind, "jsonPath": path});
    let mut columns = vec![
        ("Phase", "string", ".status.phase"),
        ("MinMember", "integer", ".spec.minMember"),
        ("Running", "integer", ".status.running"),
        ("Age", "date", ".metadata.creationTimestamp"),
    ];
    if kind == GroupKind::Kai {
        columns.retain(|(_, _, path)| !path.starts_with(".status"));
    }
    let mut crd = definition(kind.resource(), "Namespaced", &schema);
    let version = &mut crd["spec"]["versions"][0];
    version["additionalPrinterColumns"] = columns.into_iter().map(column).collect();
    version["subresources"] = if kind.has_status_subresource() { json!({"status": {}}) } else { json!({}) };
    if kind == GroupKind::OldCoscheduling {
        // The API server asks for this of any group under k8s.io.
        crd["metadata"]["annotations"] = json!({"api-approved.kubernetes.io": "https://github.com/kubernetes-sigs/scheduler-plugins/pull/52"});
    }
    crd
}

pub(crate) fn kai_topology_crd() -> Value {
    let levels = json!({"type": "array", "items": open(json!({"nodeLabel": {"type": "string"}}))});
    let schema = json!({
        "description": "Node labels, coarsest first, whose levels a PodGroup can name.",
        "type": "object",
        "properties": {"spec": open(json!({"levels": levels}))},
    });
    definition(KaiTopology::resource(), "Cluster", &schema)
}

pub(crate) fn hyper_node_crd() -> Value {
    let any = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let spec = json!({
        "tier": {"type": "integer", "minimum": 0},
        "tierName": {"type": "string"},
        "members": {"type": "array", "items": any},
    });
    let schema = json!({
        "description": "Nodes, or other HyperNodes, that are close to each other in the network.",
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": {"type": "object", "required": ["tier"], "properties": spec}, "status": any},
    });
    let mut crd = definition(HyperNode::resource(), "Cluster", &schema);
    crd["spec"]["versions"][0]["subresources"] = json!({"status": {}});
    crd
}

fn open(properties: Value) -> Value {
    json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": properties})
}

fn definition(resource: ApiResource, scope: &str, schema: &Value) -> Value {
    let ApiResource { group, version, kind, plural, .. } = resource;
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural, "singular": kind.to_lowercase()},
            "versions": [{"name": version, "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
        },
    })
}
