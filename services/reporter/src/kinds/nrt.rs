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
    shape::{Shape, Shape::*, TEXT, names, optional, or_zero, required},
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
    let revise = |object: &mut Value, _: &Merged| {
        if object["zones"].is_null() {
            set(object, &["zones"], json!([]));
        }
    };
    registry.add_reporter(Reporter {
        resource: nrt::resource(),
        fields: &FIELDS,
        revise: Box::new(revise),
        feeds_cache: false,
    })
}

static FIELDS: [&Field; 5] = [
    &ANNOTATIONS,
    &LABELS,
    &Field::whole("Attributes", &ATTRIBUTES),
    // Readers take the first policy, and a node has only one.
    &Field::whole("TopologyPolicies", &Whole(&List(&TEXT))),
    &Field::whole("Zones", &Keyed(&["name"], &ZONE)),
];

static ZONE: Shape = Object(&[
    required("name", &TEXT),
    required("type", &TEXT),
    optional("parent", &TEXT),
    optional(
        "costs",
        &Keyed(&["name"], &Object(&[required("name", &TEXT), or_zero("value", &Integer, || json!(0))])),
    ),
    optional("attributes", &ATTRIBUTES),
    optional("resources", &Keyed(&["name"], &RESOURCE)),
]);

static RESOURCE: Shape = Object(&[
    required("name", &Text(names::qualified)),
    required("capacity", &Amount),
    required("allocatable", &Amount),
    required("available", &Amount),
]);
