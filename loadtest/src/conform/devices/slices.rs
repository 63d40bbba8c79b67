//! Random ResourceSlices: each node's GPUs and NICs, and devices on a fabric.
//!
//! These are left out, because kube-scheduler 1.34.3 differs from later releases or from the API's rules:
//!
//! - Pools that are incomplete or invalid. It allocates from the first, and gives up on the pod at the second. It sees
//!   only the slices that reach a node, so those of one pool all reach the same nodes.
//! - Counters in another slice than their devices, which its API server refuses.
//! - Counters on a shared device, which it charges for each share, or for none.
//! - Taints on a device with counters. It keeps the counters of a device that it passes over for a taint.

use fastrand::Rng;
use serde_json::{Value, json};

use super::selectors::{FABRIC, GPUS, NICS, PRODUCTS, VERSIONS};
use crate::{
    conform::{
        objects::{ZONE, ZONES},
        pods::{chance, pick},
    },
    json::items,
};

/// The `type` of the devices that start every slice, and that no class selects.
///
/// kube-scheduler 1.34.3 checks a request's nth device against the capacity of the slice's nth as well. So it refuses
/// shares once the first device lacks room, and crashes if the slice is shorter than the request. These have room for
/// anything, which leaves only the check that is right.
pub(super) const PADDING: &str = "padding";
/// No request can take more on one node: the quarters of two GPUs.
const PADDING_DEVICES: usize = 8;
pub(super) const PCIE_ROOT: &str = "resource.kubernetes.io/pcieRoot";
pub(super) const NUMA: &str = "example.com/numa";
pub(super) const TAINT_KEYS: [&str; 2] = ["example.com/unhealthy", "example.com/reserved"];

/// A pool's slices. `reach` has the fields that say which nodes they reach.
struct Pool {
    driver: &'static str,
    name: String,
    reach: Value,
}

impl Pool {
    /// Each of `specs` has `devices`, and perhaps `sharedCounters`.
    fn slices(&self, generation: u8, specs: Vec<Value>) -> Vec<Value> {
        let count = specs.len();
        let slice = |(index, mut spec): (usize, Value)| {
            let padding = (0..PADDING_DEVICES).map(|number| {
                let capacity = json!({"memory": {"value": "1Ti"}, "cores": {"value": "1000"}});
                let name = format!("{PADDING}-{index}-{number}");
                let attributes = json!({"type": {"string": PADDING}});
                let all_nodes = self.reach.get("perDeviceNodeSelection");
                json!({"name": name, "attributes": attributes, "capacity": capacity, "allNodes": all_nodes})
            });
            spec["devices"] = padding.chain(items(&spec["devices"]).iter().cloned()).collect();
            spec["driver"] = self.driver.into();
            spec["pool"] = json!({"name": self.name, "generation": generation, "resourceSliceCount": count});
            for (key, value) in self.reach.as_object().into_iter().flatten() {
                spec[key] = value.clone();
            }
            let name = format!("{}-{generation}-{index}.{}", self.name, self.driver);
            json!({"metadata": {"name": name}, "spec": spec})
        };
        specs.into_iter().enumerate().map(slice).collect()
    }
}

/// One or two slices' worth.
fn split(mut devices: Vec<Value>, rng: &mut Rng) -> Vec<Value> {
    let second =
        (devices.len() > 1 && chance(rng, 50)).then(|| devices.split_off(rng.usize(1..devices.len())));
    [Some(devices), second].into_iter().flatten().map(|devices| json!({"devices": devices})).collect()
}

fn device(name: String, kind: &str, rng: &mut Rng) -> Value {
    let root = pick(rng, &["pci0000:10", "pci0000:20", "pci0000:90"]);
    let uuid = format!("{:x}", rng.u64(..));
    let mut attributes =
        json!({"type": {"string": kind}, "uuid": {"string": uuid}, PCIE_ROOT: {"string": root}});
    // The same value in another type is no match.
    match rng.u8(..10) {
        0 => {}
        1 => attributes[NUMA] = json!({"string": rng.u8(..2).to_string()}),
        _ => attributes[NUMA] = json!({"int": rng.u8(..2)}),
    }
    let mut device = json!({"name": name, "attributes": attributes});
    if kind != "mig" && chance(rng, 18) {
        let effect = pick(rng, &["NoSchedule", "NoExecute"]);
        device["taints"] =
            json!([{"key": pick(rng, &TAINT_KEYS), "value": pick(rng, &["", "yes"]), "effect": effect}]);
    }
    device
}

fn gpu(name: String, kind: &str, index: usize, rng: &mut Rng) -> Value {
    let mut gpu = device(name, kind, rng);
    let attributes = &mut gpu["attributes"];
    attributes["index"] = json!({"int": index});
    attributes["productName"] = json!({"string": pick(rng, &PRODUCTS)});
    attributes["driverVersion"] = json!({"version": pick(rng, &VERSIONS)});
    if chance(rng, 70) {
        attributes["nvlink"] = json!({"bool": chance(rng, 70)});
    }
    gpu["capacity"] = json!({"memory": {"value": pick(rng, &["16Gi", "40Gi", "80Gi"])}});
    gpu
}

fn shared_gpu(index: usize, rng: &mut Rng) -> Value {
    let mut gpu = gpu(format!("shared-{index}"), "shared", index, rng);
    gpu["allowMultipleAllocations"] = true.into();
    gpu["capacity"]["memory"]["requestPolicy"] = match rng.u8(..5) {
        0 => Value::Null,
        1 => json!({"default": "4Gi", "validValues": ["4Gi", "8Gi", "16Gi"]}),
        2 => json!({"default": "8Gi", "validRange": {"min": "8Gi"}}),
        3 => json!({"default": "6Gi", "validRange": {"min": "6Gi", "step": "6Gi"}}),
        _ => json!({"default": "4Gi", "validRange": {"min": "4Gi", "step": "4Gi", "max": "12Gi"}}),
    };
    if chance(rng, 60) {
        let policy = json!({"default": "10", "validRange": {"min": "10", "step": "10"}});
        gpu["capacity"]["cores"] =
            json!({"value": "100", "requestPolicy": chance(rng, 70).then_some(policy)});
    }
    gpu
}

/// The whole GPU, its halves and its quarters, over one set of counters. The set has the same name on every node.
fn partitions(index: usize, rng: &mut Rng) -> Value {
    let set = format!("gpu-{index}");
    let counters = |first: usize, size: usize, memory_gib: usize| {
        let places =
            (first..first + size).map(|place| (format!("memory-slice-{place}"), json!({"value": "1"})));
        Value::from_iter(places.chain([("memory".into(), json!({"value": format!("{memory_gib}Gi")}))]))
    };
    let placements = [(0, 4), (0, 2), (2, 2), (0, 1), (1, 1), (2, 1), (3, 1)];
    let devices = placements.map(|(first, size)| {
        let mut device = gpu(format!("{set}-mig-{size}g-{first}"), "mig", first, rng);
        device["capacity"]["memory"]["value"] = format!("{}Gi", size * 10).into();
        device["consumesCounters"] =
            json!([{"counterSet": set, "counters": counters(first, size, size * 10)}]);
        device
    });
    let memory_gib = if chance(rng, 70) { 40 } else { 30 };
    json!({"devices": devices, "sharedCounters": [{"name": set, "counters": counters(0, 4, memory_gib)}]})
}

/// Both drivers name their pool after the node.
pub(super) fn local(node: &str, rng: &mut Rng) -> Vec<Value> {
    let pool = |driver| Pool { driver, name: node.into(), reach: json!({"nodeName": node}) };
    let whole = |count: usize, rng: &mut Rng| {
        Vec::from_iter((0..count).map(|index| gpu(format!("gpu-{index}"), "gpu", index, rng)))
    };
    let mut gpus = whole(rng.usize(..7), rng);
    gpus.extend((0..rng.usize(..3)).map(|index| shared_gpu(index, rng)));
    rng.shuffle(&mut gpus);
    let mut specs = split(gpus, rng);
    if chance(rng, 60) {
        specs.extend((0..rng.usize(1..3)).map(|index| partitions(index, rng)));
    }
    // Generation 10 is the newer, although its name sorts first.
    let generation = if chance(rng, 50) { 10 } else { 3 };
    let mut slices = pool(GPUS).slices(generation, specs);
    if chance(rng, 35) {
        slices.extend(pool(GPUS).slices(2, vec![json!({"devices": whole(4, rng)})]));
    }
    let count = rng.usize(..4);
    let nic = |index| {
        let mut nic = device(format!("nic-{index}"), "nic", rng);
        if chance(rng, 70) {
            nic["attributes"]["rdma"] = json!({"bool": chance(rng, 50)});
        }
        nic
    };
    let nics = Vec::from_iter((0..count).map(nic));
    if !nics.is_empty() {
        slices.extend(pool(NICS).slices(1, split(nics, rng)));
    }
    rng.shuffle(&mut slices);
    slices
}

fn in_zones(operator: &str, zone: &str) -> Value {
    json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": ZONE, "operator": operator, "values": [zone]}]}]})
}

/// A pool for each of two zones, one for all nodes, and one whose devices each say where they reach.
pub(super) fn fabric(rng: &mut Rng) -> Vec<Value> {
    let mut slices = Vec::new();
    let mut add = |name: &str, reach: Value, mut devices: Vec<Value>| {
        for (index, fields) in devices.iter_mut().enumerate() {
            let mut device = device(format!("link-{index}"), "fabric", rng);
            device["attributes"]["lanes"] = json!({"int": 4 << rng.u8(..3)});
            for (key, value) in fields.as_object().into_iter().flatten() {
                device[key] = value.clone();
            }
            *fields = device;
        }
        slices.extend(Pool { driver: FABRIC, name: name.into(), reach }.slices(1, split(devices, rng)));
    };
    for zone in &ZONES[..2] {
        add(zone, json!({"nodeSelector": in_zones("In", zone)}), vec![json!({}); 2]);
    }
    add("everywhere", json!({"allNodes": true}), vec![json!({})]);
    let each = vec![
        json!({"nodeName": "n0"}),
        json!({"nodeName": "n1"}),
        json!({"nodeSelector": in_zones("NotIn", ZONES[0])}),
        json!({"allNodes": true}),
    ];
    add("each", json!({"perDeviceNodeSelection": true}), each);
    slices
}
