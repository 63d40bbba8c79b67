//! Reads Volcano's Queue.

use serde_json::Value;
use ullage_model::resources::{CPU, MEMORY};

use super::{
    QueueSpec,
    reader::{Field, Reader},
};
use crate::{Object, json::is_blank};

const ROOT: &str = "root";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const FIELDS: [&str; 11] = [
    "parent",
    "deserved",
    "guarantee",
    "capability",
    "weight",
    "priority",
    "reclaimable",
    "affinity",
    "dequeueStrategy",
    "type",
    "extendClusters",
];

pub(super) fn read(reader: &mut Reader, object: &Object<Value, Value>, spec: &Field) -> QueueSpec {
    reader.allow_only(spec, &FIELDS);
    reader.allow_only(&spec.at("guarantee"), &["resource"]);
    let kinds = ["nodeGroupAffinity", "nodeGroupAntiAffinity"];
    reader.allow_only(&spec.at("affinity"), &kinds);
    for kind in kinds {
        let required = spec.at("affinity").at(kind).at(REQUIRED);
        if !is_blank(required.value) {
            reader.unsupported(&required.path);
        }
    }
    let is_limit = |name: &str, amount| amount > 0 || name != CPU && name != MEMORY;
    QueueSpec {
        parent: reader.name(&spec.at("parent")).filter(|name| name != ROOT),
        is_root: object.metadata.name.as_deref() == Some(ROOT),
        guaranteed: reader.amounts(&spec.at("deserved")),
        reserved: reader.amounts(&spec.at("guarantee").at("resource")),
        limit: reader.amounts(&spec.at("capability")).filter(is_limit),
        // Volcano's webhook takes a weight of zero for one that is not set.
        weight: reader.weight(&spec.at("weight")).filter(|&weight| weight > 0.0).unwrap_or(1.0),
        order: reader.get(&spec.at("priority")).unwrap_or(0),
        is_reclaimable: reader.get(&spec.at("reclaimable")).unwrap_or(true),
        is_closed: !matches!(object.status["state"].as_str(), None | Some("" | "Open")),
        ..QueueSpec::default()
    }
}
