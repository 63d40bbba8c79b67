//! The CustomNodeResource, with Katalyst's field names and merge rules.
//!
//! This is the kind's complete schema. The CRD and the cache's decoder in `ullage-k8s` each cover a part of it, and
//! the tests of `kinds` fail if either disagrees with this file.

use serde_json::{Value, json};
use ullage_k8s::{Kind, annotations, cnr};

use super::metadata::{ANNOTATIONS, LABELS};
use crate::{
    json::{drop_reclaimed, set},
    registry::{Context, Field, Merged, Owned, Registry, Reporter},
    schema::{Schema, Schema::*, TEXT, names, null_if_empty, optional, or_zero, required},
};

/// Taints under this prefix are the reporter's, whoever wrote them, for as long as any plugin reports taints.
const TAINT_PREFIX: &str = "node.katalyst.kubewharf.io";
const TAINT_KEY: &[&str] = &["key", "qosLevel", "effect"];
/// The effect that Katalyst used before taints had a QoS level, when all were for reclaimed pods.
const OLD_EFFECT: &str = "NoScheduleForReclaimedTasks";
const RESOURCES_LABEL: &str = "Status.Resources";

pub(super) fn register(registry: &mut Registry, context: &Context) -> Result<(), String> {
    let lease = context.lease.clone();
    let post_process = move |object: &mut Value, reported: &Merged| {
        set(object, &["metadata", "annotations", annotations::LEASE], lease.as_str().into());
        // A fresh Lease must not make reclaimed resources count that an earlier agent left behind.
        if !reported.contains_key(RESOURCES_LABEL)
            && let Some(resources) = object.pointer_mut("/status/resources")
        {
            drop_reclaimed(resources);
        }
    };
    let resource = cnr::Observed::resource();
    registry.add_reporter(Reporter {
        resource,
        fields: &FIELDS,
        post_process: Box::new(post_process),
        is_read_by_cache: true,
    })
}

static FIELDS: [&Field; 9] = [
    &ANNOTATIONS,
    &LABELS,
    &Field::whole("Spec.NodeResourceProperties", &List(&PROPERTY)),
    &Field {
        label: "Spec.Taints",
        schema: &ListMap(TAINT_KEY, &Normalized(&TAINT, upgrade_effect)),
        apply: apply_taints,
    },
    &Field::whole("Status.Conditions", &List(&CONDITION)),
    &Field::whole("Status.NodeMetricStatus", &METRICS),
    &Field::whole(RESOURCES_LABEL, &RESOURCES),
    &Field::whole("Status.TopologyPolicy", &TEXT),
    &Field::whole("Status.TopologyZone", &ZONES),
];

static QOS_LEVEL: Schema = Text(|level| {
    names::one_of(level, &["reclaimed_cores", "shared_cores", "dedicated_cores", "system_cores"])
});
static AMOUNTS: Schema = Map(names::qualified, &Amount);
pub(super) static ATTRIBUTES: Schema =
    ListMap(&["name"], &Object(&[required("name", &TEXT), or_zero("value", &TEXT, || json!(""))]));

// Katalyst's own plugins send a property with no name.
static PROPERTY: Schema = Object(&[
    or_zero("propertyName", &TEXT, || json!("")),
    optional("propertyValues", &List(&TEXT)),
    optional("propertyQuantity", &Number),
]);

static TAINT: Schema = Object(&[
    required("key", &Text(names::qualified)),
    optional("value", &Text(names::label_value)),
    required(
        "effect",
        &Text(|effect| names::one_of(effect, &["NoSchedule", "PreferNoSchedule", "NoExecute", OLD_EFFECT])),
    ),
    optional("timeAdded", &Time),
    or_zero("qosLevel", &QOS_LEVEL, || json!("reclaimed_cores")),
]);

static CONDITION: Schema = Object(&[
    required("type", &TEXT),
    required("status", &TEXT),
    optional("lastHeartbeatTime", &Time),
    optional("reason", &TEXT),
    optional("message", &TEXT),
]);

static NUMA_USAGE: Schema =
    List(&Object(&[or_zero("numaId", &Integer, || json!(0)), or_zero("usage", &AMOUNTS, || json!({}))]));

static METRICS: Schema = Object(&[
    required("updateTime", &Time),
    optional(
        "nodeMetric",
        &Object(&[optional("genericUsage", &AMOUNTS), optional("numaUsage", &NUMA_USAGE)]),
    ),
    optional("groupMetric", &List(&GROUP_METRIC)),
]);

static GROUP_METRIC: Schema = Object(&[
    required("QoSLevel", &QOS_LEVEL),
    optional("podList", &List(&TEXT)),
    optional("genericUsage", &AMOUNTS),
    optional("numaUsage", &NUMA_USAGE),
]);

static RESOURCES: Schema = Object(&[
    optional("allocatable", &AMOUNTS),
    optional("capacity", &AMOUNTS),
    optional("resourcePackages", &ListMap(&["packageName"], &PACKAGE)),
    optional("resourcePools", &ListMap(&["poolName"], &POOL)),
]);

static PACKAGE: Schema = Object(&[
    required("packageName", &TEXT),
    optional("allocatable", &AMOUNTS),
    optional("attributes", &ATTRIBUTES),
]);

static POOL: Schema = Object(&[
    required("poolName", &TEXT),
    optional("minAllocatable", &AMOUNTS),
    optional("maxAllocatable", &AMOUNTS),
    optional("attributes", &ATTRIBUTES),
]);

static ZONES: Schema = ListMap(&["type", "name"], &ZONE);

static ZONE: Schema = Object(&[
    required("type", &TEXT),
    required("name", &TEXT),
    optional("resources", &RESOURCES),
    optional("attributes", &ATTRIBUTES),
    optional("allocations", &ListMap(&["consumer"], &ALLOCATION)),
    optional("children", &Nested(&ZONES)),
    optional("siblings", &ListMap(&["type", "name"], &SIBLING)),
]);

static ALLOCATION: Schema = Object(&[required("consumer", &TEXT), optional("requests", &AMOUNTS)]);

static SIBLING: Schema =
    Object(&[required("type", &TEXT), required("name", &TEXT), optional("attributes", &ATTRIBUTES)]);

fn upgrade_effect(taint: &mut Value) {
    if taint["effect"] == OLD_EFFECT {
        taint["effect"] = "NoSchedule".into();
    }
}

/// Another writer's taint survives, and beats a reported one with the same key, level and effect.
fn apply_taints(stored: &Value, reported: Option<&Value>, owned: &Owned) -> (Value, Owned) {
    let text = |taint: &Value, key: &str| taint[key].as_str().unwrap_or_default().to_owned();
    let key = |taint: &Value| TAINT_KEY.iter().map(|key| text(taint, key)).collect::<Vec<_>>();
    let id = |taint: &Value| key(taint).join(":");
    let is_ours = |taint: &Value| {
        owned.contains(&id(taint)) || reported.is_some() && text(taint, "key").starts_with(TAINT_PREFIX)
    };
    let mut taints: Vec<_> =
        stored.as_array().into_iter().flatten().filter(|taint| !is_ours(taint)).cloned().collect();
    let theirs: Owned = taints.iter().map(id).collect();
    let ours: Vec<_> = reported
        .and_then(Value::as_array)
        .into_iter()
        .flatten()
        .filter(|t| !theirs.contains(&id(t)))
        .collect();
    taints.extend(ours.iter().copied().cloned());
    taints.sort_by_cached_key(key);
    (null_if_empty(taints.into()), ours.into_iter().map(id).collect())
}
