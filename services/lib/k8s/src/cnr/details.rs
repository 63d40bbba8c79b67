//! Reads a report's properties, taints and NUMA zones. The CRD does not validate zones' children, so an invalid entry
//! is skipped and the rest are kept.

use std::collections::BTreeMap;

use serde_json::Value;
use ullage_model::{Details, Property, Resources, Taint, Zone};

use super::QuantityText;
use crate::{
    json::{list, text},
    raw::taint_effect,
};

pub(super) fn read(spec: &Value, status: &Value) -> Details {
    let property = |property: &Value| Property {
        name: text(&property["propertyName"]),
        values: list(&property["propertyValues"]).map(text).collect(),
        quantity: property
            .get("propertyQuantity")
            .map(|quantity| QuantityText::from(quantity.clone()).0.into()),
    };
    let taint = |taint: &Value| {
        // Before taints had a level, all were for reclaimed pods.
        let level = taint["qosLevel"].as_str().filter(|level| !level.is_empty()).unwrap_or("reclaimed_cores");
        let effect = taint_effect(&text(&taint["effect"]));
        (level.into(), Taint { key: text(&taint["key"]), value: text(&taint["value"]), effect })
    };
    let mut zones = BTreeMap::new();
    let mut attributes = &Value::Null;
    for top in list(&status["topologyZone"]) {
        let socket = id_of(top, "Socket");
        let children = if socket.is_some() { &top["children"] } else { &Value::Null };
        for numa in list(children).chain([top]) {
            if let Some(id) = id_of(numa, "Numa") {
                zones.entry(id).or_insert_with(|| zone(id, socket, numa));
                attributes = &numa["attributes"];
            }
        }
    }
    let policy = status["topologyPolicy"].as_str().filter(|policy| !policy.eq_ignore_ascii_case("none"));
    Details {
        properties: list(&spec["nodeResourceProperties"])
            .map(property)
            .filter(|p| !p.name.is_empty())
            .collect(),
        taints: list(&spec["taints"]).map(taint).collect(),
        topology_policy: policy.unwrap_or_default().into(),
        zones: zones.into_values().collect(),
        ..pinning(attributes)
    }
}

/// Details with only the fields that the attributes `cpuManagerPolicy` and `memoryManagerPolicy` give.
pub(crate) fn pinning(attributes: &Value) -> Details {
    let pins = |name| attribute(attributes, name).map(|policy| !policy.eq_ignore_ascii_case("none"));
    Details {
        pins_cpus: pins("cpuManagerPolicy"),
        pins_memory: pins("memoryManagerPolicy"),
        ..Details::default()
    }
}

pub(crate) fn attribute<'a>(attributes: &'a Value, name: &str) -> Option<&'a str> {
    list(attributes).find(|attribute| attribute["name"] == name)?["value"]
        .as_str()
        .filter(|value| !value.is_empty())
}

fn zone(id: u32, socket: Option<u32>, numa: &Value) -> Zone {
    let allocation = |allocation: &Value| (text(&allocation["consumer"]), amounts(&allocation["requests"]));
    let allocations = list(&numa["allocations"]).map(allocation).collect();
    let [capacity, allocatable] = ["capacity", "allocatable"].map(|key| amounts(&numa["resources"][key]));
    Zone { id, socket, capacity, allocatable, allocations }
}

fn id_of(zone: &Value, kind: &str) -> Option<u32> {
    if zone["type"] != kind {
        return None;
    }
    zone["name"].as_str()?.parse().ok()
}

fn amounts(quantities: &Value) -> Resources {
    let entries = quantities.as_object().into_iter().flatten();
    entries
        .filter_map(|(name, value)| Some((name, QuantityText::from(value.clone()).amount_of(name).ok()?)))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use ullage_model::TaintEffect;

    use super::*;

    #[test]
    fn invalid_entries_are_skipped_and_the_rest_are_kept() {
        let spec = json!({
            "nodeResourceProperties": [{"propertyName": "nbw", "propertyQuantity": -1}, {"propertyName": ""}],
            "taints": [{"key": "k", "effect": "NoScheduleForReclaimedTasks"}],
        });
        let numa = json!({
            "type": "Numa",
            "name": "252",
            "resources": {"allocatable": {"cpu": "1500m", "memory": "lots"}},
            "allocations": [{"consumer": "ns/p/u"}],
        });
        let children = json!([numa, 7, {"type": "Numa", "name": "x"}, {"type": "GPU", "name": "1"}]);
        let zones = json!([{"type": "Socket", "name": "1", "children": children}, {"type": "Numa", "name": "3", "children": 0}]);
        let allocations = vec![("ns/p/u".into(), Resources::default())];
        let want = Details {
            properties: vec![Property { name: "nbw".into(), values: vec![], quantity: Some("-1".into()) }],
            taints: vec![(
                "reclaimed_cores".into(),
                Taint { key: "k".into(), value: "".into(), effect: TaintEffect::NoSchedule },
            )],
            topology_policy: "".into(),
            zones: vec![
                Zone { id: 3, ..Zone::default() },
                Zone {
                    id: 252,
                    socket: Some(1),
                    allocatable: [("cpu", 1500)].into(),
                    allocations,
                    ..Zone::default()
                },
            ],
            ..Details::default()
        };
        assert_eq!(read(&spec, &json!({"topologyPolicy": "none", "topologyZone": zones})), want);
    }
}
