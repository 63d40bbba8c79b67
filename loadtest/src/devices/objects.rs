//! The nodes, slices, claims and pods, with the attributes that NVIDIA's driver publishes.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{
    Summary, Workload,
    trace::{self, Size},
    workload::{self, Entry, Grouping, objects::Scope},
};

/// The class has the same name.
const DRIVER: &str = "gpu.nvidia.com";
const GPUS_PER_NODE: usize = 8;
/// Only GPUs run out. They are in slices, and in neither a node's allocatable nor a pod's requests.
const NODE: Size = Size { cpu_milli: 64_000, memory_mib: 512 << 10, gpus: 0 };
const POD: Size = Size { cpu_milli: 4000, memory_mib: 16 << 10, gpus: 0 };
const SELECTOR: &str = "device.attributes['gpu.nvidia.com'].architecture == 'Ampere' && \
    device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('80Gi')) >= 0";

#[derive(Clone, Copy)]
pub(super) struct Gpu {
    node: usize,
    index: usize,
}

/// Which of the GPUs that match the selector are held, and how many pods wait for the others.
pub(super) struct Layout {
    pub(super) nodes: Vec<workload::Node>,
    pub(super) held: Vec<Gpu>,
    pub(super) free: Vec<Gpu>,
    pub(super) waiting: usize,
}

/// Some GPUs are too small, so that a scheduler which ignored the selector would fail the audit.
fn memory_gib(node: usize) -> u8 {
    if node % 10 == 1 { 40 } else { 80 }
}

fn node_name(node: usize) -> String {
    format!("n{node}")
}

fn row(name: String, entry: Entry) -> workload::Pod {
    let row = trace::Pod { name, size: POD, models: Vec::new() };
    workload::Pod { row, grouping: Grouping::None, is_reclaimed: false, entry }
}

impl Layout {
    pub(super) fn new(nodes: usize, waiting: usize, free: Option<usize>) -> Result<Self> {
        let matching = (0..nodes).filter(|&node| memory_gib(node) == 80);
        let mut held = Vec::from_iter(
            matching.flat_map(|node| (0..GPUS_PER_NODE).map(move |index| Gpu { node, index })),
        );
        let (all, free) = (held.len(), free.unwrap_or(held.len()));
        ensure!(
            free <= all,
            "--free may be at most {all}, the GPUs of {nodes} nodes that match the selector"
        );
        // The free ones are scattered, and the same for each scheduler.
        fastrand::Rng::with_seed(1).shuffle(&mut held);
        let free = held.split_off(all - free);
        let node = |index| {
            let row = trace::Node { name: node_name(index), size: NODE, model: None };
            workload::Node { row, rack: 0, zone: 0, reclaimed: None }
        };
        Ok(Self { nodes: (0..nodes).map(node).collect(), held, free, waiting })
    }

    pub(super) fn summary(&self) -> Summary {
        let entries = [(Entry::Running, self.held.len()), (Entry::Backlog, self.waiting)];
        let pods = entries.into_iter().flat_map(|(entry, count)| vec![row(String::new(), entry); count]);
        let mut workload = Workload {
            name: "devices".into(),
            nodes: self.nodes.clone(),
            pods: pods.collect(),
            is_ordered: false,
        };
        workload.nodes.iter_mut().for_each(|node| node.row.size.gpus = GPUS_PER_NODE as u64);
        workload.pods.iter_mut().for_each(|pod| pod.row.size.gpus = 1);
        workload.summary()
    }
}

impl Gpu {
    pub(super) fn node_name(self) -> String {
        node_name(self.node)
    }

    /// The status of a claim that has this GPU for the pod.
    pub(super) fn status(self, pod: &str, uid: &str) -> Value {
        let (node, device) = (self.node_name(), format!("gpu-{}", self.index));
        let result = json!({"request": "gpu", "driver": DRIVER, "pool": node, "device": device});
        let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        json!({
            "allocation": {"devices": {"results": [result]}, "nodeSelector": {"nodeSelectorTerms": [term]}},
            "reservedFor": [{"resource": "pods", "name": pod, "uid": uid}],
        })
    }
}

pub(super) fn class() -> Value {
    let expression = format!("device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == 'gpu'");
    json!({"metadata": {"name": DRIVER}, "spec": {"selectors": [{"cel": {"expression": expression}}]}})
}

pub(super) fn slice(node: usize) -> Value {
    let (name, memory) = (node_name(node), memory_gib(node));
    let device = |index: usize| {
        let bus = 0x10 * (1 + index / 2);
        let attributes = json!({
            "addressingMode": {"string": "HMM"},
            "architecture": {"string": "Ampere"},
            "brand": {"string": "Nvidia"},
            "cudaComputeCapability": {"version": "8.0.0"},
            "cudaDriverVersion": {"version": "13.0.0"},
            "driverVersion": {"version": "580.126.9"},
            "productName": {"string": format!("NVIDIA A100-SXM4-{memory}GB")},
            "resource.kubernetes.io/pciBusID": {"string": format!("0000:{bus:x}:{:x}.0", 0x1c + index % 2)},
            "resource.kubernetes.io/pcieRoot": {"string": format!("pci0000:{bus:x}")},
            "type": {"string": "gpu"},
            "uuid": {"string": format!("GPU-{node:08x}-0000-0000-0000-{index:012x}")},
        });
        let capacity = json!({"memory": {"value": format!("{memory}Gi")}});
        json!({"name": format!("gpu-{index}"), "attributes": attributes, "capacity": capacity})
    };
    let pool = json!({"name": name, "generation": 1, "resourceSliceCount": 1});
    let devices = Value::from_iter((0..GPUS_PER_NODE).map(device));
    json!({
        "metadata": {"name": format!("{name}-{DRIVER}")},
        "spec": {"driver": DRIVER, "nodeName": name, "pool": pool, "devices": devices},
    })
}

pub(super) fn claim(name: &str) -> Value {
    let exactly = json!({"deviceClassName": DRIVER, "selectors": [{"cel": {"expression": SELECTOR}}]});
    json!({"metadata": {"name": name}, "spec": {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}})
}

/// Its claim has the same name.
pub(super) fn pod(name: &str, scheduler_name: &str) -> Value {
    let mut pod = Scope::default().pod(&row(name.into(), Entry::Backlog), scheduler_name);
    pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": name}]);
    pod["spec"]["containers"][0]["resources"]["claims"] = json!([{"name": "gpu"}]);
    pod
}
