//! CRDs for clusters that have none of these projects installed.
//!
//! These CRDs preserve unknown fields, so that an unsupported constraint reaches Ullage and is refused by name.

use kube::api::ApiResource;
use serde_json::{Value, json};

use super::Dialect;

pub(crate) fn crd(dialect: Dialect) -> Value {
    let ApiResource { group, version, kind, plural, .. } = dialect.resource();
    let open = |properties| json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": properties});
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
    let columns = [
        ("Phase", "string", ".status.phase"),
        ("MinMember", "integer", ".spec.minMember"),
        ("Running", "integer", ".status.running"),
        ("Age", "date", ".metadata.creationTimestamp"),
    ];
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": dialect.crd_name()},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural, "singular": kind.to_lowercase()},
            "versions": [{
                "name": version,
                "served": true,
                "storage": true,
                "schema": {"openAPIV3Schema": schema},
                "additionalPrinterColumns": columns.map(column),
                // Volcano's clients write the status with the object.
                "subresources": if dialect == Dialect::Volcano { json!({}) } else { json!({"status": {}}) },
            }],
        },
    })
}
