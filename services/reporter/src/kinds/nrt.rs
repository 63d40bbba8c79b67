//! The NodeResourceTopology, in version `v1alpha2`.

use serde_json::{Value, json};
use ullage_k8s::nrt;

use super::{
    cnr::ATTRIBUTES,
    metadata::{ANNOTATIONS, LABELS},
};
use crate::{
    json::set,
    registry::{Context, Field, Merged, Registry, Reporter},
    schema::{Schema, Schema::*, TEXT, names, optional, or_zero, required},
};

/// Each name for a policy, with the kubelet's policy and scope. The first name for a pair is the usual one.
pub(crate) const POLICIES: [(&str, &str, &str); 10] = [
    ("None", "none", "container"),
    ("None", "none", "pod"),
    ("SingleNUMANodeContainerLevel", "single-numa-node", "container"),
    ("SingleNUMANodePodLevel", "single-numa-node", "pod"),
    ("RestrictedContainerLevel", "restricted", "container"),
    ("RestrictedPodLevel", "restricted", "pod"),
    ("BestEffortContainerLevel", "best-effort", "container"),
    ("BestEffortPodLevel", "best-effort", "pod"),
    ("Restricted", "restricted", "container"),
    ("BestEffort", "best-effort", "container"),
];

pub(super) fn register(registry: &mut Registry, _: &Context) -> Result<(), String> {
    // The CRD requires the list.
    let post_process = |object: &mut Value, _: &Merged| {
        if object["zones"].is_null() {
            set(object, &["zones"], json!([]));
        }
    };
    registry.add_reporter(Reporter {
        resource: nrt::resource(),
        fields: &FIELDS,
        post_process: Box::new(post_process),
        is_read_by_cache: false,
    })
}

static FIELDS: [&Field; 5] = [
    &ANNOTATIONS,
    &LABELS,
    &Field::whole("Attributes", &ATTRIBUTES),
    // Readers take the first policy, and a node has only one.
    &Field::whole("TopologyPolicies", &Atomic(&List(&TEXT))),
    &Field::whole("Zones", &ListMap(&["name"], &ZONE)),
];

static ZONE: Schema = Object(&[
    required("name", &TEXT),
    required("type", &TEXT),
    optional("parent", &TEXT),
    optional(
        "costs",
        &ListMap(&["name"], &Object(&[required("name", &TEXT), or_zero("value", &Integer, || json!(0))])),
    ),
    optional("attributes", &ATTRIBUTES),
    optional("resources", &ListMap(&["name"], &RESOURCE)),
]);

static RESOURCE: Schema = Object(&[
    required("name", &Text(names::qualified)),
    required("capacity", &Amount),
    required("allocatable", &Amount),
    required("available", &Amount),
]);
