use ullage_k8s::Phase;
use ullage_proto::{
    informer::{HugePages, ReservedMemory},
    pod_resources as kubelet,
};

use super::*;

const GIB: i64 = 1 << 30;
const GPU: &str = "example.com/gpu";

/// Zones 0 and 2 have 4 CPUs and 8 GiB each, and 2 GiB of zone 2 are huge pages.
fn machine() -> Topology {
    let node = |id, cpus: [u32; 4], pages| NumaNode {
        id,
        cpus: cpus.into(),
        memory_bytes: 8 * GIB,
        huge_pages: vec![HugePages { page_bytes: 2 << 20, pages: 0 }, HugePages { page_bytes: GIB, pages }],
        ..NumaNode::default()
    };
    Topology { numa_nodes: vec![node(0, [0, 1, 2, 3], 0), node(2, [4, 5, 6, 7], 2)], ..Topology::default() }
}

fn near(ids: &[i64]) -> Option<TopologyInfo> {
    Some(TopologyInfo { nodes: ids.iter().map(|&id| kubelet::NumaNode { id }).collect() })
}

fn memory(gib: i64, ids: &[i64]) -> ContainerMemory {
    ContainerMemory { memory_type: MEMORY.into(), size: (gib * GIB) as u64, topology: near(ids) }
}

fn gpus(names: &[&str], ids: &[i64]) -> ContainerDevices {
    let device_ids = names.iter().map(|&name| name.into()).collect();
    ContainerDevices { resource_name: GPU.into(), device_ids, topology: near(ids) }
}

fn listed(name: &str, containers: Vec<ContainerResources>) -> kubelet::PodResources {
    kubelet::PodResources { name: name.into(), namespace: "ns".into(), containers }
}

fn pinned(cpu_ids: &[i64]) -> ContainerResources {
    ContainerResources { cpu_ids: cpu_ids.into(), ..ContainerResources::default() }
}

/// Capacity, allocatable and available in each zone that has the resource.
fn amounts(topology: &Topology, name: &str) -> Vec<(i64, i64, Option<i64>)> {
    let resources = topology.numa_nodes.iter().flat_map(|node| &node.resources);
    resources.filter(|r| r.name == name).map(|r| (r.capacity, r.allocatable, r.available)).collect()
}

#[test]
fn without_pod_resources_the_available_amounts_are_unknown() {
    let kubelet = KubeletConfig {
        reserved_cpus: vec![0],
        memory_manager_policy: "Static".into(),
        reserved_memory: vec![ReservedMemory { numa_node: 0, limits: [(MEMORY.into(), GIB)].into() }],
        ..KubeletConfig::default()
    };
    let topology = assemble(&machine(), Some(&kubelet), None, &[]);
    assert_eq!(amounts(&topology, CPU), [(4000, 3000, None), (4000, 4000, None)]);
    assert_eq!(amounts(&topology, MEMORY), [(8 * GIB, 7 * GIB, None), (8 * GIB, 6 * GIB, None)]);
    assert_eq!(amounts(&topology, "hugepages-1Gi"), [(2 * GIB, 2 * GIB, None)]);
    assert_eq!(amounts(&topology, "hugepages-2Mi"), []);
    assert_eq!([64 << 10, 2 << 20].map(huge_page_resource), ["hugepages-64Ki", "hugepages-2Mi"]);
}

#[test]
fn a_finished_pod_that_is_still_listed_has_no_allocations() {
    let mut pod_resources = PodResources::default();
    pod_resources.allocatable.cpu_ids = (1..8).collect();
    pod_resources.pods = vec![
        listed("live", vec![pinned(&[3]), pinned(&[3, 4])]),
        listed("done", vec![pinned(&[5, 6])]),
        listed("unknown", vec![pinned(&[7, 99])]),
        listed("shared", vec![pinned(&[])]),
    ];
    let pod = |name: &str, phase| Pod {
        namespace: "ns".into(),
        name: name.into(),
        uid: "u".into(),
        phase,
        ..Pod::default()
    };
    let pods = [&pod("live", Phase::Running), &pod("done", Phase::Succeeded)];
    let topology = assemble(&machine(), None, Some(&pod_resources), &pods);
    assert_eq!(amounts(&topology, CPU), [(4000, 3000, Some(2000)), (4000, 4000, Some(2000))]);
    let allocation = |pod: &str, uid: &str, cpu| Allocation {
        pod: pod.into(),
        uid: uid.into(),
        cpus: vec![cpu],
        resources: [(CPU.into(), 1000)].into(),
    };
    assert_eq!(topology.numa_nodes[0].allocations, [allocation("ns/live", "u", 3)]);
    assert_eq!(
        topology.numa_nodes[1].allocations,
        [allocation("ns/live", "u", 4), allocation("ns/unknown", "", 7)]
    );
}

#[test]
fn memory_that_spans_zones_fills_them_in_order_however_pods_are_listed() {
    let holding =
        |name, block| listed(name, vec![ContainerResources { memory: vec![block], ..Default::default() }]);
    let mut pod_resources = PodResources::default();
    pod_resources.allocatable.memory = vec![memory(7, &[0]), memory(6, &[2])];
    pod_resources.pods = vec![holding("a", memory(8, &[0, 2])), holding("b", memory(1, &[0]))];
    let topology = assemble(&machine(), None, Some(&pod_resources), &[]);
    assert_eq!(amounts(&topology, MEMORY), [(8 * GIB, 7 * GIB, Some(0)), (8 * GIB, 6 * GIB, Some(4 * GIB))]);
    assert_eq!(topology.numa_nodes[1].allocations[0].resources[MEMORY], 2 * GIB);
    pod_resources.pods.reverse();
    assert_eq!(assemble(&machine(), None, Some(&pod_resources), &[]), topology);
}

#[test]
fn a_device_counts_once_and_an_unhealthy_one_is_never_available() {
    let mut pod_resources = PodResources::default();
    pod_resources.allocatable.devices =
        vec![gpus(&["a", "b"], &[0]), gpus(&["b"], &[2]), gpus(&["c"], &[2]), gpus(&["nowhere"], &[-1])];
    let devices = vec![gpus(&["a", "c"], &[0, 2]), gpus(&["broken"], &[2])];
    pod_resources.pods = vec![listed("p", vec![ContainerResources { devices, ..Default::default() }])];
    let topology = assemble(&machine(), None, Some(&pod_resources), &[]);
    assert_eq!(amounts(&topology, GPU), [(2, 2, Some(1)), (2, 1, Some(0))]);
    let devices: Vec<_> =
        topology.devices.iter().map(|d| (d.id.as_str(), &d.numa_nodes[..], d.pod.as_str())).collect();
    let want = [
        ("a", &[0][..], "ns/p"),
        ("b", &[0, 2], ""),
        ("broken", &[2], "ns/p"),
        ("c", &[2], "ns/p"),
        ("nowhere", &[], ""),
    ];
    assert_eq!(devices, want);
}
