//! The NodeResourceTopology: a node's NUMA layout, in the form that several schedulers read.

use kube::api::{ApiResource, GroupVersionKind};
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use ullage_model::{Details, Name, Resources, Zone};

use crate::{
    Decode, Kind, Object,
    cnr::{
        QuantityText,
        details::{attribute, pinning},
    },
    json::list,
    object::name_of,
};

/// The fields of a NodeResourceTopology that Ullage reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Observed {
    /// The node's name.
    pub node: Name,
    /// The node's NUMA zones and the kubelet's policies.
    pub details: Details,
}

impl Kind for Observed {
    fn resource() -> ApiResource {
        resource()
    }
}

impl Decode for Observed {
    type Spec = Value;
    type Status = IgnoredAny;
    const IS_FLAT: bool = true;

    fn decode(Object { metadata, spec, .. }: Object<Value, IgnoredAny>) -> Result<Self, String> {
        let attributes = &spec["attributes"];
        let scope =
            if attribute(attributes, "topologyManagerScope") == Some("pod") { "Pod" } else { "Container" };
        let topology_policy = match attribute(attributes, "topologyManagerPolicy") {
            Some("single-numa-node") => format!("SingleNUMANode{scope}Level").into(),
            Some("restricted") => format!("Restricted{scope}Level").into(),
            Some(_) => Name::default(),
            None => {
                spec["topologyPolicies"][0].as_str().filter(|&name| name != "None").unwrap_or_default().into()
            }
        };
        let mut zones: Vec<_> = list(&spec["zones"]).filter_map(zone).collect();
        zones.sort_by_key(|zone| zone.id);
        zones.dedup_by_key(|zone| zone.id);
        Ok(Self {
            node: name_of(&metadata.name),
            details: Details { topology_policy, zones, ..pinning(attributes) },
        })
    }
}

/// A NUMA zone's name ends with its id, as in `node-0`.
fn zone(zone: &Value) -> Option<Zone> {
    if zone["type"] != "Node" {
        return None;
    }
    let name = zone["name"].as_str()?;
    let id = name.rsplit(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
    let [capacity, allocatable, available] =
        ["capacity", "allocatable", "available"].map(|key| -> Resources {
            let amount = |resource: &Value| {
                let name = resource["name"].as_str()?;
                Some((Name::from(name), QuantityText::from(resource[key].clone()).amount_of(name).ok()?))
            };
            list(&zone["resources"]).filter_map(amount).collect()
        });
    let allocations = vec![(Name::default(), allocatable.minus(&available))];
    Some(Zone { id, socket: None, capacity, allocatable, allocations })
}

/// The API resource, in version `v1alpha2`.
pub fn resource() -> ApiResource {
    let kind = GroupVersionKind::gvk("topology.node.k8s.io", "v1alpha2", "NodeResourceTopology");
    ApiResource::from_gvk_with_plural(&kind, "noderesourcetopologies")
}

/// The CRD is written by hand, because the kind has no spec for a derive to start from.
pub(crate) fn crd() -> Value {
    let ApiResource { group, version, kind, plural, .. } = resource();
    let text = json!({"type": "string"});
    let quantity = QuantityText::json_schema(&mut Default::default());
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
