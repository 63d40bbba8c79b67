use serde_json::json;
use ullage_model::devices::Scalar;

use super::*;
use crate::decode;

fn object<K: Decode>(spec: Value, status: Value) -> K {
    decode(&json!({"metadata": {"name": "a", "namespace": "ns"}, "spec": spec, "status": status})).unwrap()
}

/// `value` with the field `new` in the object at `pointer`.
fn with_new_field(mut value: Value, pointer: &str) -> Value {
    value.pointer_mut(pointer).unwrap()["new"] = json!({});
    value
}

fn slice() -> Value {
    let counters = json!({"memory": {"value": "10"}});
    let policy = json!({"default": "2", "validRange": {"min": "1", "step": "500m"}});
    json!({
        "driver": "d", "nodeName": "n", "pool": {"name": "a/b", "generation": 3, "resourceSliceCount": 2},
        "sharedCounters": [{"name": "set", "counters": counters}],
        "devices": [{
            "name": "g",
            "attributes": {"one": {"version": "1.0.0"}, "some": {"ints": [1, 2]}},
            "capacity": {"memory": {"value": "100Ei", "requestPolicy": policy}},
            "consumesCounters": [{"counterSet": "set", "counters": counters}],
            "taints": [{"key": "a", "effect": "NoExecute"}, {"key": "b", "effect": "None"}, {"key": "c", "effect": "New"}],
        }],
    })
}

#[test]
fn a_slice_is_read() {
    let slice = object::<ResourceSlice>(slice(), json!({})).model;
    let device = &slice.devices[0];
    assert_eq!((&*slice.pool, slice.generation, slice.slice_count), ("d/a/b", 3, 2));
    assert_eq!(
        (model::split_id(&device.id), &*device.node, &*device.unsupported),
        (["d", "a/b", "g"], "n", "")
    );
    let attributes = Vec::from_iter(device.attributes.iter().map(|it| (it.is_list, it.values.clone())));
    assert_eq!(
        attributes,
        [(false, vec![Scalar::Version("1.0.0".into())]), (true, vec![Scalar::Int(1), Scalar::Int(2)])]
    );
    let memory = &device.capacities[0];
    assert_eq!((memory.value, memory.default, memory.min, memory.step), (i64::MAX, Some(2000), 1000, 500));
    assert_eq!(device.consumes, slice.counter_sets);
    assert_eq!(Vec::from_iter(device.taints.iter().map(|it| &*it.key)), ["a"]);
}

#[test]
fn an_unknown_field_of_a_slice_makes_its_devices_unusable() {
    let in_device = [
        "",
        "/attributes/one",
        "/capacity/memory",
        "/capacity/memory/requestPolicy",
        "/consumesCounters/0",
        "/consumesCounters/0/counters/memory",
    ];
    for pointer in in_device.map(|it| format!("/devices/0{it}")).iter().chain([&String::new()]) {
        let slice = object::<ResourceSlice>(with_new_field(slice(), pointer), json!({}));
        assert_eq!(slice.model.devices[0].unsupported, "new", "{pointer}");
    }
    let slice = object::<ResourceSlice>(with_new_field(slice(), "/sharedCounters/0"), json!({}));
    assert_eq!(slice.model.counter_sets, []);
}

fn claim() -> Value {
    let exact = json!({"deviceClassName": "c", "selectors": [{"cel": {"expression": "true"}}], "capacity": {"requests": {"memory": 2}}});
    let alternatives = json!([{"name": "all", "deviceClassName": "c", "allocationMode": "All"}, {"name": "two", "deviceClassName": "c", "count": 2}]);
    let requests = json!([{"name": "a", "exactly": exact}, {"name": "b", "firstAvailable": alternatives}]);
    json!({"devices": {"requests": requests, "constraints": [{"distinctAttribute": "d/uuid"}]}})
}

#[test]
fn a_claim_is_read() {
    let result = json!({"request": "b/two", "driver": "d", "pool": "p", "device": "g", "shareID": "1", "consumedCapacity": {"memory": "2"}});
    let status = json!({"allocation": {"devices": {"results": [result]}}, "reservedFor": [{"uid": "u"}]});
    let claim = object::<ResourceClaim>(claim(), status);
    let requests =
        Vec::from_iter(claim.spec.requests.iter().map(|it| (&*it.name, it.count, it.capacity.get("memory"))));
    assert_eq!(requests, [("a", 1, Some(2000)), ("b/all", 0, None), ("b/two", 2, None)]);
    assert!(claim.spec.constraints[0].is_distinct && claim.unsupported.is_none());
    let allocation = claim.allocation.unwrap();
    let result = &allocation.devices[0];
    assert_eq!((&*result.class, &*result.device, &*allocation.users[0]), ("c", "d/p/g", "u"));
    assert_eq!(result.consumed, Some([("memory", 2000)].into()));
}

#[test]
fn an_unknown_field_or_mode_of_a_claim_is_named() {
    let unsupported = |spec| object::<ResourceClaim>(spec, json!({})).unsupported.unwrap_or_default();
    let in_requests = ["0", "0/exactly", "0/exactly/selectors/0", "0/exactly/capacity", "1/firstAvailable/1"];
    let pointers = in_requests.map(|it| format!("/devices/requests/{it}"));
    for pointer in pointers.iter().map(String::as_str).chain(["", "/devices", "/devices/constraints/0"]) {
        assert_eq!(unsupported(with_new_field(claim(), pointer)), "new", "{pointer}");
    }
    let mut claim = claim();
    claim["devices"]["requests"][0]["exactly"]["allocationMode"] = "Most".into();
    assert_eq!(unsupported(claim), "the allocationMode Most");
}

#[test]
fn a_rule_taints_the_devices_that_it_selects() {
    for (selector, is_tainted) in [
        (Value::Null, false),
        (json!({}), true),
        (json!({"driver": "d", "pool": "a/b", "device": "g"}), true),
        (json!({"driver": "d", "pool": "a"}), false),
    ] {
        let spec = json!({"deviceSelector": selector, "taint": {"key": "k", "effect": "NoSchedule"}});
        assert_eq!(
            object::<DeviceTaintRule>(spec, json!({})).taint_for("d/a/b/g").is_some(),
            is_tainted,
            "{selector}"
        );
    }
}
