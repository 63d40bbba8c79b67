//! Combines the machine's topology with the kubelet's PodResources into each NUMA zone's capacity, allocatable
//! resources and allocations.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use ullage_k8s::Pod;
use ullage_model::resources::{CPU, MEMORY};
use ullage_proto::{
    informer::{Allocation, Device, KubeletConfig, NumaNode, Topology, ZoneResource},
    pod_resources::{ContainerDevices, ContainerMemory, ContainerResources, TopologyInfo},
};

use crate::sources::PodResources;

const MILLIS_PER_CPU: i64 = 1000;

/// A pod that the kubelet lists, and that has not finished.
struct ListedPod<'a> {
    key: String,
    uid: &'a str,
    containers: &'a [ContainerResources],
}

#[derive(Default)]
struct DeviceState<'a> {
    numa_nodes: BTreeSet<u32>,
    is_healthy: bool,
    owner: Option<&'a ListedPod<'a>>,
}

/// One NUMA zone, while its allocations are being added up.
struct Zone {
    node: NumaNode,
    resources: BTreeMap<String, ZoneResource>,
    allocations: BTreeMap<String, Allocation>,
}

pub(crate) fn assemble(
    machine: &Topology,
    kubelet: Option<&KubeletConfig>,
    pod_resources: Option<&PodResources>,
    pods: &[&Pod],
) -> Topology {
    let mut zones: Vec<Zone> =
        machine.numa_nodes.iter().map(|node| Zone::new(node, kubelet, pod_resources)).collect();
    let mut devices = Vec::new();
    if let Some(pod_resources) = pod_resources {
        let listed_pods = listed_pods(pod_resources, pods);
        for zone in &mut zones {
            for pod in &listed_pods {
                zone.pin_cpus(pod);
            }
        }
        pin_memory(&mut zones, &listed_pods);
        devices = place_devices(&mut zones, &pod_resources.allocatable.devices, &listed_pods);
    }
    let numa_nodes = zones.into_iter().map(Zone::finish).collect();
    Topology { numa_nodes, devices, kubelet: kubelet.cloned(), ..machine.clone() }
}

/// Some kubelets go on listing a finished pod, whose CPUs they would give to the next one.
fn listed_pods<'a>(pod_resources: &'a PodResources, pods: &[&'a Pod]) -> Vec<ListedPod<'a>> {
    let by_name: BTreeMap<_, _> =
        pods.iter().map(|&pod| ((pod.namespace.as_str(), pod.name.as_str()), pod)).collect();
    let listed_pods = pod_resources.pods.iter().filter_map(|listed| {
        let uid = match by_name.get(&(listed.namespace.as_str(), listed.name.as_str())) {
            Some(pod) if pod.phase.is_terminal() => return None,
            Some(pod) => pod.uid.as_str(),
            None => "",
        };
        Some(ListedPod {
            key: format!("{}/{}", listed.namespace, listed.name),
            uid,
            containers: &listed.containers,
        })
    });
    listed_pods.collect()
}

impl Zone {
    fn new(node: &NumaNode, kubelet: Option<&KubeletConfig>, pod_resources: Option<&PodResources>) -> Self {
        let allocatable_resources = pod_resources.map(|pod_resources| &pod_resources.allocatable);
        let is_allocatable = |cpu: &&u32| match allocatable_resources
            .filter(|allocatable_resources| !allocatable_resources.cpu_ids.is_empty())
        {
            Some(allocatable_resources) => allocatable_resources.cpu_ids.contains(&i64::from(**cpu)),
            None => kubelet.is_none_or(|kubelet| !kubelet.reserved_cpus.contains(cpu)),
        };
        let millis = |cpus: usize| cpus as i64 * MILLIS_PER_CPU;
        let mut sizes = vec![(
            CPU.to_owned(),
            millis(node.cpus.len()),
            millis(node.cpus.iter().filter(is_allocatable).count()),
        )];

        let huge_pages = node.huge_pages.iter().filter(|size| size.pages > 0);
        let huge_pages = huge_pages
            .map(|size| (huge_page_resource(size.page_bytes), size.pages.saturating_mul(size.page_bytes)));
        let mut ordinary = node.memory_bytes;
        let mut memory: Vec<_> = huge_pages.map(|(name, bytes)| (name, bytes, bytes)).collect();
        for (_, bytes, _) in &memory {
            ordinary = (ordinary - bytes).max(0);
        }
        memory.push((MEMORY.to_owned(), node.memory_bytes, ordinary));
        // Only the static memory manager knows each zone's share of the reservations.
        if let Some(allocatable_resources) =
            allocatable_resources.filter(|allocatable_resources| !allocatable_resources.memory.is_empty())
        {
            for (name, _, allocatable) in &mut memory {
                let is_here = |block: &&ContainerMemory| {
                    block.memory_type == *name && ids(&block.topology).contains(&node.id)
                };
                *allocatable = allocatable_resources
                    .memory
                    .iter()
                    .filter(is_here)
                    .map(bytes_of)
                    .fold(0, i64::saturating_add);
            }
        } else if let Some(kubelet) = kubelet.filter(|kubelet| kubelet.memory_manager_policy == "Static") {
            let here = || kubelet.reserved_memory.iter().filter(|reserved| reserved.numa_node == node.id);
            for (name, _, allocatable) in &mut memory {
                *allocatable = here()
                    .filter_map(|reserved| reserved.limits.get(name))
                    .fold(*allocatable, |left, bytes| (left - bytes).max(0));
            }
        }
        sizes.extend(memory);

        let resources = sizes.into_iter().map(|(name, capacity, allocatable)| {
            (
                name.clone(),
                ZoneResource { name, capacity, allocatable, available: pod_resources.map(|_| allocatable) },
            )
        });
        Self { node: node.clone(), resources: resources.collect(), allocations: BTreeMap::new() }
    }

    /// An app container may reuse the CPUs of an init container, so they are counted as a set.
    fn pin_cpus(&mut self, owner: &ListedPod) {
        let pinned: BTreeSet<i64> = owner.containers.iter().flat_map(|c| &c.cpu_ids).copied().collect();
        let cpus: Vec<u32> =
            self.node.cpus.iter().copied().filter(|&cpu| pinned.contains(&cpu.into())).collect();
        if !cpus.is_empty() {
            let millis = cpus.len() as i64 * MILLIS_PER_CPU;
            self.take(CPU, millis);
            self.allocate(owner, CPU, millis).cpus = cpus;
        }
    }

    fn available(&self, resource: &str) -> i64 {
        self.resources.get(resource).and_then(|resource| resource.available).unwrap_or(0)
    }

    fn take(&mut self, resource: &str, amount: i64) {
        let left = (self.available(resource) - amount).max(0);
        if let Some(resource) = self.resources.get_mut(resource) {
            resource.available = Some(left);
        }
    }

    fn allocate(&mut self, owner: &ListedPod, resource: &str, amount: i64) -> &mut Allocation {
        let new = || Allocation { pod: owner.key.clone(), uid: owner.uid.into(), ..Allocation::default() };
        let allocation = self.allocations.entry(owner.key.clone()).or_insert_with(new);
        let total = allocation.resources.entry(resource.into()).or_default();
        *total = total.saturating_add(amount);
        allocation
    }

    fn finish(self) -> NumaNode {
        let resources = self.resources.into_values().collect();
        let allocations = self.allocations.into_values().collect();
        NumaNode { resources, allocations, ..self.node }
    }
}

/// A memory block that spans zones does not say how it is split. The kubelet fills the zones in order, and so does
/// this.
fn pin_memory(zones: &mut [Zone], listed_pods: &[ListedPod]) {
    let mut blocks = Vec::new();
    for owner in listed_pods {
        let memory = owner.containers.iter().flat_map(|container| &container.memory);
        blocks.extend(memory.map(|block| (ids(&block.topology), owner, block)));
    }
    // The kubelet lists pods in any order, and that must not look like a change.
    blocks.sort_by_key(|(ids, owner, _)| (ids.len(), &owner.key));
    for (ids, owner, block) in blocks {
        let mut left = bytes_of(block);
        for zone in zones.iter_mut().filter(|zone| ids.contains(&zone.node.id)) {
            let is_last = ids.last() == Some(&zone.node.id);
            let bytes = if is_last { left } else { left.min(zone.available(&block.memory_type)) };
            if bytes > 0 {
                zone.take(&block.memory_type, bytes);
                zone.allocate(owner, &block.memory_type, bytes);
                left -= bytes;
            }
        }
    }
}

/// An unhealthy device is not allocatable, but stays allocated to its pod.
fn place_devices<'a>(
    zones: &mut [Zone],
    healthy: &'a [ContainerDevices],
    listed_pods: &'a [ListedPod],
) -> Vec<Device> {
    let allocated = listed_pods.iter().flat_map(|owner| {
        owner
            .containers
            .iter()
            .flat_map(|container| &container.devices)
            .map(move |batch| (batch, Some(owner)))
    });
    let mut states = BTreeMap::<_, DeviceState>::new();
    for (batch, owner) in healthy.iter().map(|batch| (batch, None)).chain(allocated) {
        for id in &batch.device_ids {
            let state = states.entry((batch.resource_name.as_str(), id.as_str())).or_default();
            state.is_healthy |= owner.is_none();
            state.owner = owner.or(state.owner);
            // A pod's batch may list the zones of all its devices together.
            if owner.is_none() || !state.is_healthy {
                state.numa_nodes.extend(ids(&batch.topology));
            }
        }
    }
    let place = |((resource, id), state): ((&str, &str), DeviceState)| {
        if let Some(zone) = zones.iter_mut().find(|zone| state.numa_nodes.first() == Some(&zone.node.id)) {
            let new = || ZoneResource { name: resource.into(), ..ZoneResource::default() };
            let counts = zone.resources.entry(resource.into()).or_insert_with(new);
            counts.capacity = counts.capacity.saturating_add(1);
            counts.allocatable = counts.allocatable.saturating_add(state.is_healthy.into());
            let is_free = state.is_healthy && state.owner.is_none();
            counts.available = Some(counts.available().saturating_add(is_free.into()));
            if let Some(owner) = state.owner {
                zone.allocate(owner, resource, 1);
            }
        }
        let pod = state.owner.map(|owner| owner.key.clone()).unwrap_or_default();
        Device {
            resource: resource.into(),
            id: id.into(),
            numa_nodes: state.numa_nodes.into_iter().collect(),
            pod,
        }
    };
    states.into_iter().map(place).collect()
}

/// Device plugins write -1 for a device that has no NUMA affinity.
fn ids(topology: &Option<TopologyInfo>) -> BTreeSet<u32> {
    topology.iter().flat_map(|topology| &topology.nodes).filter_map(|node| node.id.try_into().ok()).collect()
}

fn bytes_of(block: &ContainerMemory) -> i64 {
    block.size.try_into().unwrap_or(i64::MAX)
}

/// The resource's name, such as `hugepages-2Mi`. A page is a whole number of KiB.
fn huge_page_resource(page_bytes: i64) -> String {
    let units = [("Gi", 30), ("Mi", 20)];
    let (unit, shift) =
        units.into_iter().find(|(_, shift)| page_bytes % (1 << shift) == 0).unwrap_or(("Ki", 10));
    format!("hugepages-{}{unit}", page_bytes >> shift)
}
