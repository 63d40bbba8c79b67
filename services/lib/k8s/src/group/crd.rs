//! CRDs for clusters that have none of these projects installed.
//!
//! These CRDs preserve unknown fields, so that an unsupported constraint reaches Ullage and is refused by name.

use serde_json::{Value, json};

use super::{GroupKind, KaiTopology};
use crate::{
    HyperNode, Kind,
    crd::{add_status, definition, open},
};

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
    add_status(&mut crd, &columns, kind.has_status_subresource());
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
