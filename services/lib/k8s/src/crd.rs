//! The parts that Ullage's hand-written CRDs share.

use kube::api::ApiResource;
use serde_json::{Value, json};

/// The schema of an object that keeps unknown fields, so that they reach Ullage and are refused by name.
pub(crate) fn open(properties: Value) -> Value {
    json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": properties})
}

pub(crate) fn definition(resource: ApiResource, scope: &str, schema: &Value) -> Value {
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

/// Gives the CRD its printer columns, each a name, a type and a path, and maybe a status subresource.
pub(crate) fn add_status(crd: &mut Value, columns: &[(&str, &str, &str)], is_subresource: bool) {
    let column =
        |(name, kind, path): &(&str, &str, &str)| json!({"name": name, "type": kind, "jsonPath": path});
    let version = &mut crd["spec"]["versions"][0];
    version["additionalPrinterColumns"] = columns.iter().map(column).collect();
    version["subresources"] = if is_subresource { json!({"status": {}}) } else { json!({}) };
    if crd["spec"]["group"] == "scheduling.sigs.k8s.io" {
        // The API server asks for this of any group under k8s.io.
        crd["metadata"]["annotations"] = json!({"api-approved.kubernetes.io": "https://github.com/kubernetes-sigs/scheduler-plugins/pull/52"});
    }
}
