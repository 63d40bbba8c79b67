//! When a key makes its pod wait. Only a value that asks for something does: many also have a harmless form.

use serde_json::Value;

use super::row::Entry;
use crate::json::{is_blank, list};

/// Gödel's filter plugins whose checks Ullage makes for every pod.
const GODEL_FILTERS: [&str; 12] = [
    "Coscheduling",
    "InterPodAffinity",
    "NodeAffinity",
    "NodePorts",
    "NodeResourcesFit",
    "NodeUnschedulable",
    "NodeVolumeLimits",
    "NonNativeTopology",
    "PodLauncher",
    "PodTopologySpread",
    "TaintToleration",
    "VolumeBinding",
];

/// Text that is not JSON is read as a string, which has no fields.
fn json(entry: &Entry) -> Value {
    serde_json::from_str(entry.value).unwrap_or_else(|_| entry.value.into())
}

pub(super) fn always(_: &Entry) -> bool {
    true
}

pub(super) fn is_set(entry: &Entry) -> bool {
    !is_blank(&json(entry))
}

pub(super) fn needs_a_group(entry: &Entry) -> bool {
    entry.subject.is_ungrouped_sibling && !entry.value.is_empty()
}

pub(super) fn needs_a_group_unless_soft(entry: &Entry) -> bool {
    needs_a_group(entry) && !entry.subject.topology_mode.eq_ignore_ascii_case("soft")
}

pub(super) fn is_unknown_numa_policy(entry: &Entry) -> bool {
    entry.subject.is_guaranteed
        && !matches!(entry.value, "" | "none" | "best-effort" | "restricted" | "single-numa-node")
}

pub(super) fn names_other_groups(entry: &Entry) -> bool {
    json(entry).as_array().is_none_or(|ids| ids.iter().any(|id| id != entry.subject.group_key))
}

pub(super) fn must_gather(entry: &Entry) -> bool {
    entry.value.contains("MustGather")
        || list(&json(entry)["gatherStrategy"]).any(|rule| rule["podCountMultiple"].as_i64() > Some(1))
}

/// A kubelet aligns only Guaranteed pods, and keeps no zone for one pod.
pub(super) fn needs_koordinators_numa(entry: &Entry) -> bool {
    let spec = json(entry);
    let is_strict = matches!(spec["numaTopologyPolicy"].as_str(), Some("Restricted" | "SingleNUMANode"));
    spec["singleNUMANodeExclusive"] == "Required" || is_strict && !entry.subject.is_guaranteed
}

pub(super) fn requires_a_cpu_policy(entry: &Entry) -> bool {
    !is_blank(&json(entry)["requiredCPUBindPolicy"])
}

pub(super) fn has_required_part(entry: &Entry) -> bool {
    let spec = json(entry);
    !is_blank(&spec["required"]) || !is_blank(&spec["requiredScope"])
}

pub(super) fn restricts_the_partition(entry: &Entry) -> bool {
    let spec = json(entry);
    spec["allocatePolicy"] == "Restricted" || !is_blank(&spec["ringBusBandwidth"])
}

pub(super) fn is_placeholder(entry: &Entry) -> bool {
    entry.value == "Reservation"
}

pub(super) fn is_not_kubelet(entry: &Entry) -> bool {
    !matches!(entry.value, "" | "kubelet")
}

/// A name may be followed by a colon and a weight.
pub(super) fn names_another_filter(entry: &Entry) -> bool {
    let mut names = entry.value.split(',').filter_map(|item| item.split(':').next()).map(str::trim);
    names.any(|name| !name.is_empty() && !GODEL_FILTERS.contains(&name))
}

pub(super) fn is_not_zero_time(entry: &Entry) -> bool {
    entry.value != "0s"
}

/// These keys have no prefix, so beside a whole GPU they are taken for the user's own notes.
pub(super) fn asks_for_part_of_a_gpu(entry: &Entry) -> bool {
    entry.value.trim().parse().is_ok_and(|amount: f64| amount > 0.0)
        && entry.subject.requests.get("nvidia.com/gpu").unwrap_or(0) == 0
        && !entry.subject.has_gpu_share
}

pub(super) fn is_not_requested(entry: &Entry) -> bool {
    is_set(entry) && entry.subject.requests.get(entry.key).is_none()
}
