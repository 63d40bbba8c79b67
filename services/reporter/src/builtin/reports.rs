//! Converts the informer's topology into fields of the CustomNodeResource and of the NodeResourceTopology.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use ullage_k8s::nrt;
use ullage_model::{
    NodeLoad,
    resources::{CPU, MEMORY},
};
use ullage_proto::{
    informer::{KubeletConfig, Load, NumaNode, Topology, ZoneResource},
    plugin::{FieldType, GroupVersionKind, ReportContent, ReportField},
};

use crate::kinds::POLICIES;

pub(super) fn properties(topology: &Topology, load: Option<&Load>) -> Vec<ReportContent> {
    let cpus = topology.cpus.len() as i64;
    let zones = topology.numa_nodes.len() as i64;
    let quantities = [("cpu", cpus), ("memory", topology.memory_bytes), ("numa", zones)];
    let amounts = |all: &BTreeMap<String, i64>| all.iter().map(|(name, amount)| (name, *amount)).collect();
    let load = load.map(|it| NodeLoad::new(amounts(&it.used), amounts(&it.measured)));
    let load = load.iter().flat_map(NodeLoad::properties).map(|(name, quantity)| (name, json!(quantity)));
    let all = quantities.into_iter().map(|(name, quantity)| (name, json!(quantity))).chain(load);
    let value =
        all.map(|(name, quantity)| json!({"propertyName": name, "propertyQuantity": quantity})).collect();
    vec![ReportContent::for_cnr(vec![field(FieldType::Spec, "NodeResourceProperties", &value)])]
}

pub(super) fn zones(topology: &Topology) -> Vec<ReportContent> {
    let kubelet = topology.kubelet.as_ref();
    let mut cnr = vec![field(FieldType::Status, "TopologyZone", &sockets(topology))];
    let zones = topology.numa_nodes.iter().map(|node| nrt_zone(node, kubelet)).collect();
    let mut nrt = vec![field(FieldType::Status, "Zones", &zones)];
    if let Some(KubeletConfig { topology_manager_policy: policy, topology_manager_scope: scope, .. }) =
        kubelet
    {
        let own = [
            json!({"name": "topologyManagerPolicy", "value": policy}),
            json!({"name": "topologyManagerScope", "value": scope}),
        ];
        let attributes = pinning_policies(kubelet).chain(own).collect();
        nrt.push(field(FieldType::Status, "Attributes", &attributes));
        if let Some((name, ..)) = POLICIES.iter().find(|known| (known.1, known.2) == (policy, scope)) {
            cnr.push(field(FieldType::Status, "TopologyPolicy", &json!(name)));
            nrt.push(field(FieldType::Status, "TopologyPolicies", &json!([name])));
        }
    }
    let resource = nrt::resource();
    let kind = GroupVersionKind { group: resource.group, version: resource.version, kind: resource.kind };
    vec![ReportContent::for_cnr(cnr), ReportContent { group_version_kind: Some(kind), field: nrt }]
}

/// The CPU and memory manager policies, which tell a scheduler which resources the topology policy applies to.
fn pinning_policies(kubelet: Option<&KubeletConfig>) -> impl Iterator<Item = Value> {
    let policies = kubelet.into_iter().flat_map(|kubelet| {
        [
            ("cpuManagerPolicy", &kubelet.cpu_manager_policy),
            ("memoryManagerPolicy", &kubelet.memory_manager_policy),
        ]
    });
    policies.filter(|(_, value)| !value.is_empty()).map(|(name, value)| json!({"name": name, "value": value}))
}

fn field(part: FieldType, name: &str, value: &Value) -> ReportField {
    ReportField { field_type: part.into(), field_name: name.into(), value: value.to_string().into_bytes() }
}

/// Each NUMA zone under its first socket. A zone with no CPUs has no socket, and is listed at the top level.
fn sockets(topology: &Topology) -> Value {
    let mut children = BTreeMap::<u32, Vec<Value>>::new();
    let mut zones = Vec::new();
    for node in &topology.numa_nodes {
        let zone = cnr_zone(node, topology.kubelet.as_ref());
        if node.cpus.is_empty() {
            zones.push(zone);
        } else {
            // Readers look for zones only under sockets, so a kernel that names none gets socket 0.
            let socket = topology.sockets.iter().find(|socket| socket.numa_nodes.contains(&node.id));
            children.entry(socket.map_or(0, |socket| socket.id)).or_default().push(zone);
        }
    }
    zones.extend(
        children
            .into_iter()
            .map(|(id, children)| json!({"type": "Socket", "name": id.to_string(), "children": children})),
    );
    zones.into()
}

fn cnr_zone(node: &NumaNode, kubelet: Option<&KubeletConfig>) -> Value {
    let amounts =
        |pick: fn(&ZoneResource) -> i64| quantities(node.resources.iter().map(|r| (&r.name, pick(r))));
    let allocations = node.allocations.iter().map(|allocation| {
        let requests = quantities(allocation.resources.iter().map(|(name, amount)| (name, *amount)));
        json!({"consumer": format!("{}/{}", allocation.pod, allocation.uid), "requests": requests})
    });
    json!({
        "type": "Numa",
        "name": node.id.to_string(),
        "resources": {"capacity": amounts(|r| r.capacity), "allocatable": amounts(|r| r.allocatable)},
        "attributes": pinning_policies(kubelet).collect::<Value>(),
        "allocations": allocations.collect::<Value>(),
    })
}

fn nrt_zone(node: &NumaNode, kubelet: Option<&KubeletConfig>) -> Value {
    let resources = node.resources.iter().map(|ZoneResource { name, capacity, allocatable, available }| {
        // If the kubelet pins a resource and its allocations are unknown, none of the resource counts as available.
        let is_pinned = kubelet.is_some_and(|kubelet| match name.as_str() {
            CPU => kubelet.cpu_manager_policy == "static",
            name => {
                (name == MEMORY || name.starts_with("hugepages-"))
                    && kubelet.memory_manager_policy == "Static"
            }
        });
        let available = available.unwrap_or(if is_pinned { 0 } else { *allocatable });
        let [capacity, allocatable, available] =
            [*capacity, *allocatable, available].map(|amount| quantity(name, amount));
        json!({"name": name, "capacity": capacity, "allocatable": allocatable, "available": available})
    });
    json!({"name": format!("node-{}", node.id), "type": "Node", "resources": resources.collect::<Value>()})
}

fn quantities<'a>(amounts: impl Iterator<Item = (&'a String, i64)>) -> Value {
    amounts.map(|(name, amount)| (name, quantity(name, amount))).collect()
}

fn quantity(resource: &str, amount: i64) -> String {
    match resource {
        CPU if amount % 1000 == 0 => (amount / 1000).to_string(),
        CPU => format!("{amount}m"),
        _ => amount.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use ullage_proto::informer::{Allocation, Socket};

    use super::*;
    use crate::parse::tests::checked;

    fn machine(available: Option<i64>, kubelet: Option<KubeletConfig>) -> Topology {
        let cpu = ZoneResource { name: CPU.into(), capacity: 4000, allocatable: 3500, available };
        let allocation = Allocation {
            pod: "ns/p".into(),
            uid: "u".into(),
            cpus: vec![1],
            resources: [(CPU.into(), 1000)].into(),
        };
        let busy = NumaNode {
            id: 2,
            cpus: vec![1],
            resources: vec![cpu],
            allocations: vec![allocation],
            ..Default::default()
        };
        let numa_nodes = vec![busy, NumaNode { id: 9, ..NumaNode::default() }];
        Topology {
            numa_nodes,
            sockets: vec![Socket { id: 1, numa_nodes: vec![2] }],
            kubelet,
            ..Default::default()
        }
    }

    fn pinning() -> Option<KubeletConfig> {
        Some(KubeletConfig {
            cpu_manager_policy: "static".into(),
            topology_manager_policy: "single-numa-node".into(),
            topology_manager_scope: "pod".into(),
            ..KubeletConfig::default()
        })
    }

    #[test]
    fn zones_and_the_policy_go_to_both_kinds() {
        let fields = checked(&zones(&machine(Some(2500), pinning())));
        let pinned = json!({"name": "cpuManagerPolicy", "value": "static"});
        let numa = json!({
            "attributes": [pinned],
            "type": "Numa",
            "name": "2",
            "resources": {"capacity": {"cpu": "4"}, "allocatable": {"cpu": "3500m"}},
            "allocations": [{"consumer": "ns/p/u", "requests": {"cpu": "1"}}],
        });
        let cpu = json!({"name": "cpu", "capacity": "4", "allocatable": "3500m", "available": "2500m"});
        let want = json!({
            "CustomNodeResource.Status.TopologyPolicy": "SingleNUMANodePodLevel",
            "CustomNodeResource.Status.TopologyZone": [{"type": "Numa", "name": "9", "attributes": [pinned]}, {"type": "Socket", "name": "1", "children": [numa]}],
            "NodeResourceTopology.Attributes": [
                pinned,
                {"name": "topologyManagerPolicy", "value": "single-numa-node"},
                {"name": "topologyManagerScope", "value": "pod"},
            ],
            "NodeResourceTopology.TopologyPolicies": ["SingleNUMANodePodLevel"],
            "NodeResourceTopology.Zones": [{"name": "node-2", "type": "Node", "resources": [cpu]}, {"name": "node-9", "type": "Node"}],
        });
        assert_eq!(fields, want);
    }

    #[test]
    fn a_pinned_resource_with_unknown_allocations_is_not_available() {
        for (kubelet, available, count) in [(pinning(), "0", 5), (None, "3500m", 2)] {
            let fields = checked(&zones(&machine(None, kubelet)));
            assert_eq!(fields["NodeResourceTopology.Zones"][0]["resources"][0]["available"], available);
            assert_eq!(fields.as_object().unwrap().len(), count);
        }
    }
}
