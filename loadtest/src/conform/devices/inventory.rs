//! A cluster's devices and their allocations, as the reference allocator reads them and as a difference shows them.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{claims::Case, cluster::Cluster, slices::PADDING};
use crate::json::{items, text};

/// By the name of a capacity or a counter.
pub(super) type Amounts<'a> = BTreeMap<&'a str, i64>;

pub(super) struct Inventory<'a> {
    pub(super) cluster: &'a Cluster,
    /// Of every generation, less the padding.
    pub(super) devices: Vec<Device<'a>>,
}

pub(super) struct Device<'a> {
    /// Its driver, pool and name.
    pub(super) id: [&'a str; 3],
    pub(super) kind: &'a str,
    pub(super) spec: &'a Value,
    /// The spec of its slice.
    pub(super) slice: &'a Value,
    /// Whichever of those two says which nodes it reaches.
    pub(super) reach: &'a Value,
    /// For each node, whether it does.
    pub(super) reaches: Vec<bool>,
    pub(super) is_old: bool,
    pub(super) is_in_first_slice: bool,
    pub(super) is_shared: bool,
    /// Some claim has it, other than by admin access.
    pub(super) is_allocated: bool,
    /// By its shares.
    pub(super) consumed: Amounts<'a>,
    /// What it takes of its slice's one set of counters.
    pub(super) counters: Amounts<'a>,
}

/// The quantities here are whole numbers, of bytes, Mi or Gi.
pub(super) fn amount(quantity: &Value) -> i64 {
    let (number, shift) = match text(quantity) {
        it if it.ends_with("Gi") => (&it[..it.len() - 2], 30),
        it if it.ends_with("Mi") => (&it[..it.len() - 2], 20),
        it => (it, 0),
    };
    quantity.as_i64().or(number.parse().ok()).unwrap_or_default() << shift
}

pub(super) fn entries(map: &Value) -> impl Iterator<Item = (&str, &Value)> {
    map.as_object().into_iter().flatten().map(|(name, value)| (name.as_str(), value))
}

/// A selector has one term, whose operators are `In` and `NotIn`. None at all selects every node.
pub(super) fn selects(selector: &Value, node: &Value) -> bool {
    let (term, metadata) = (&selector["nodeSelectorTerms"][0], &node["metadata"]);
    let holds = |rule: &Value, value| items(&rule["values"]).contains(value) == (rule["operator"] == "In");
    items(&term["matchFields"]).iter().all(|rule| holds(rule, &metadata["name"]))
        && items(&term["matchExpressions"])
            .iter()
            .all(|rule| holds(rule, &metadata["labels"][text(&rule["key"])]))
}

fn results(claim: &Value) -> impl Iterator<Item = ([&str; 3], &Value)> {
    let results = items(&claim["status"]["allocation"]["devices"]["results"]);
    results.iter().map(|result| (["driver", "pool", "device"].map(|key| text(&result[key])), result))
}

impl<'a> Inventory<'a> {
    pub(super) fn new(cluster: &'a Cluster) -> Self {
        let mut held = BTreeMap::<_, Amounts>::new();
        let all_results = cluster.allocated.iter().flat_map(|it| results(&it.claim));
        for (id, result) in all_results.filter(|(_, result)| result["adminAccess"] != true) {
            let consumed = held.entry(id).or_default();
            for (name, quantity) in entries(&result["consumedCapacity"]) {
                *consumed.entry(name).or_default() += amount(quantity);
            }
        }
        let mut pools = BTreeMap::<_, Vec<&Value>>::new();
        for slice in cluster.slices.iter().map(|slice| &slice["spec"]) {
            pools.entry([text(&slice["driver"]), text(&slice["pool"]["name"])]).or_default().push(slice);
        }
        let mut devices = Vec::new();
        for ([driver, pool], mut slices) in pools {
            let generation = |slice: &Value| slice["pool"]["generation"].as_u64();
            slices.sort_by_key(|slice| std::cmp::Reverse(generation(slice)));
            for (position, &slice) in slices.iter().enumerate() {
                for spec in items(&slice["devices"]) {
                    let (id, kind) =
                        ([driver, pool, text(&spec["name"])], text(&spec["attributes"]["type"]["string"]));
                    if kind == PADDING {
                        continue;
                    }
                    let reach = if slice["perDeviceNodeSelection"] == true { spec } else { slice };
                    let reaches = |node: &Value| match reach.get("nodeName") {
                        Some(name) => *name == node["metadata"]["name"],
                        None => selects(&reach["nodeSelector"], node),
                    };
                    let counters = entries(&spec["consumesCounters"][0]["counters"]);
                    devices.push(Device {
                        id,
                        kind,
                        spec,
                        slice,
                        reach,
                        reaches: cluster.nodes.iter().map(reaches).collect(),
                        is_old: generation(slice) < generation(slices[0]),
                        is_in_first_slice: position == 0,
                        is_shared: spec["allowMultipleAllocations"] == true,
                        is_allocated: held.contains_key(&id),
                        consumed: held.get(&id).cloned().unwrap_or_default(),
                        counters: counters.map(|(name, counter)| (name, amount(&counter["value"]))).collect(),
                    });
                }
            }
        }
        Self { cluster, devices }
    }

    /// The pod and its claims, and the node with the devices that it reaches and their allocations, a line for each.
    pub(super) fn describe(&self, case: &Case, node: &str) -> String {
        let Cluster { nodes, plugin_pods, allocated, .. } = self.cluster;
        let index = nodes.iter().position(|it| it["metadata"]["name"] == node).unwrap_or_default();
        let mut lines = vec![format!("Pod: {}", case.pod["spec"])];
        lines.extend(case.claims.iter().chain(&case.shared).map(|claim| format!("Claim: {claim}")));
        lines.push(format!("Node: {}", nodes[index]));
        let plugin_pods = plugin_pods.iter().filter(|pod| pod["spec"]["nodeName"] == node);
        lines.extend(plugin_pods.map(|pod| format!("Bound pod: {}", pod["spec"])));
        let devices = Vec::from_iter(self.devices.iter().filter(|device| device.reaches[index]));
        for devices in devices.chunk_by(|a, b| std::ptr::eq(a.slice, b.slice)) {
            let fields = entries(devices[0].slice).filter(|(key, _)| *key != "devices");
            lines.push(format!("Slice: {}", json!(BTreeMap::from_iter(fields))));
            lines.extend(devices.iter().map(|device| format!("  {}", device.spec)));
        }
        for claim in allocated.iter().map(|it| &it.claim) {
            let here = results(claim).filter(|(id, _)| devices.iter().any(|device| device.id == *id));
            lines.extend(
                here.map(|(_, result)| {
                    format!("Allocated to {}: {result}", text(&claim["metadata"]["name"]))
                }),
            );
        }
        lines.join("\n") + "\n"
    }
}
