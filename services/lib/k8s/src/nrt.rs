//! The NodeResourceTopology: a node's NUMA layout, in the form that several schedulers read.

use kube::api::{ApiResource, GroupVersionKind};
use schemars::JsonSchema;
use serde_json::{Value, json};

use crate::cnr::QuantityText;

/// Where the API server keeps them, in version `v1alpha2`.
pub fn resource() -> ApiResource {
    let kind = GroupVersionKind::gvk("topology.node.k8s.io", "v1alpha2", "NodeResourceTopology");
    ApiResource::from_gvk_with_plural(&kind, "noderesourcetopologies")
}

/// Written out, because the kind has no spec for a derive to start from.
pub(crate) fn crd() -> Value {
    let ApiResource { group, version, kind, plural, .. } = resource();
    let (text, quantity) = (json!({"type": "string"}), QuantityText::json_schema(&mut Default::default()));
    let list = |required: &[&str], properties: Value| json!({"type": "array", "items": {"type": "object", "required": required, "properties": properties}});
    let attributes = list(&["name", "value"], json!({"name": text, "value": text}));
    let amounts = json!({"name": text, "capacity": quantity, "allocatable": quantity, "available": quantity});
    let zone = json!({
        "name": text,
        "type": text,
        "parent": text,
        "attributes": attributes,
        "costs": list(&["name", "value"], json!({"name": text, "value": {"type": "integer", "format": "int64"}})),
        "resources": list(&["name", "capacity", "allocatable", "available"], amounts),
    });
    let schema = json!({
        "description": "A node's NUMA zones and what is left in each. It has the node's name.",
        "type": "object",
        "required": ["zones"],
        "properties": {
            "zones": list(&["name", "type"], zone),
            "attributes": attributes,
            "topologyPolicies": {"type": "array", "items": text},
        },
    });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("{plural}.{group}"),
            // The API server asks for this of any group under k8s.io.
            "annotations": {"api-approved.kubernetes.io": "https://github.com/kubernetes/enhancements/pull/1870"},
        },
        "spec": {
            "group": group,
            "scope": "Cluster",
            "names": {"kind": kind, "plural": plural, "singular": kind.to_lowercase(), "shortNames": ["node-res-topo"]},
            "versions": [{"name": version, "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
        },
    })
}
