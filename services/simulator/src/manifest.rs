//! A scenario's objects as Kubernetes' API has them.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::scenario::{Amounts, Kind, Node, Queue, Quota, Resource, Topology, Workload};

/// Of every pod, claim and budget.
pub const NAMESPACE: &str = "default";
/// Of every claim.
pub const STORAGE_CLASS: &str = "zonal";
/// The provisioner of that class.
pub const DRIVER: &str = "disks.example.com";
/// The label that [`Relabel`](crate::scenario::Action::Relabel) changes.
pub const REVISION: &str = "example.com/revision";
const HOST: &str = "kubernetes.io/hostname";
const ZONE: &str = "topology.kubernetes.io/zone";
const RACK: &str = "example.com/rack";
pub(crate) const GPU: &str = "nvidia.com/gpu";

fn quantities(Amounts { millicpu, memory_mib, gpus }: Amounts) -> Value {
    let mut all = json!({"cpu": format!("{millicpu}m"), "memory": format!("{memory_mib}Mi")});
    if gpus > 0 {
        all[GPU] = gpus.to_string().into();
    }
    all
}

fn selector(workload: &Workload) -> Value {
    json!({"matchLabels": {"app": workload.name}})
}

/// A Node that takes 110 pods.
pub fn node(node: &Node) -> Value {
    let mut resources = quantities(node.allocatable);
    resources["pods"] = "110".into();
    let labels = json!({HOST: node.name, ZONE: format!("z{}", node.zone), RACK: format!("r{}", node.rack)});
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": node.name, "labels": labels},
        "status": {"capacity": resources, "allocatable": resources},
    })
}

/// One of the workload's pods, with the priority that admission would give it. Its claim has its name.
pub fn pod(workload: &Workload, name: &str, scheduler_name: &str) -> Value {
    let mut resources = json!({"requests": quantities(workload.requests)});
    if workload.requests.gpus > 0 {
        resources["limits"] = json!({GPU: workload.requests.gpus.to_string()});
    }
    let mut metadata = json!({"namespace": NAMESPACE, "name": name, "labels": {"app": workload.name}});
    let mut spec = json!({
        "schedulerName": scheduler_name,
        "priority": workload.priority,
        "preemptionPolicy": if workload.never_preempts { "Never" } else { "PreemptLowerPriority" },
        "restartPolicy": if workload.kind == Kind::Deployment { "Always" } else { "Never" },
        "containers": [{"name": "main", "image": "example.com/app", "resources": resources}],
    });
    if let Kind::Gang { min_member, one_rack } = workload.kind {
        metadata["annotations"] =
            json!({"ullage.dev/group": workload.name, "ullage.dev/min-member": min_member.to_string()});
        if workload.evicts_if_broken {
            metadata["annotations"]["ullage.dev/on-broken"] = "evict".into();
        }
        if one_rack {
            metadata["annotations"]["ullage.dev/required-topology"] = RACK.into();
        }
    }
    if let Some(time) = workload.estimate {
        metadata["annotations"]["ullage.dev/expected-runtime"] = format!("{}ms", time.as_millis()).into();
    }
    if workload.is_movable {
        metadata["annotations"]["ullage.dev/movable"] = "true".into();
    }
    if let Some(queue) = &workload.queue {
        metadata["labels"]["ullage.dev/queue"] = queue.as_str().into();
    }
    if let Some(zone) = workload.zone {
        spec["nodeSelector"] = json!({ZONE: format!("z{zone}")});
    }
    if let Some(topology) = workload.anti_affinity {
        let key = if topology == Topology::Host { HOST } else { ZONE };
        let term = json!({"labelSelector": selector(workload), "topologyKey": key});
        spec["affinity"] =
            json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    }
    if workload.soft_spread {
        spec["topologySpreadConstraints"] = json!([{
            "maxSkew": 1,
            "topologyKey": ZONE,
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": selector(workload),
        }]);
    }
    if workload.has_claims {
        spec["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
    }
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}

/// The workload's PodDisruptionBudget, with no status.
pub fn budget(workload: &Workload) -> Option<Value> {
    Some(json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"namespace": NAMESPACE, "name": workload.name},
        "spec": {"maxUnavailable": workload.max_unavailable?, "selector": selector(workload)},
    }))
}

pub(crate) fn queue(queue: &Queue) -> Value {
    let mut spec = quota(&queue.quota);
    let pools = queue.pools.iter().map(|(zone, amounts)| {
        let mut pool = quota(amounts);
        pool["name"] = format!("z{zone}").into();
        pool["nodeSelector"] = json!({ZONE: format!("z{zone}")});
        pool
    });
    spec["pools"] = pools.collect();
    if let Some(parent) = &queue.parent {
        spec["parent"] = parent.as_str().into();
    }
    if let Some(weight) = queue.weight {
        spec["weight"] = weight.into();
    }
    if let Some(time) = queue.min_runtime {
        spec["minRuntime"] = format!("{}s", time.as_secs()).into();
    }
    let metadata = json!({"name": queue.name, "uid": queue.name});
    json!({"apiVersion": "ullage.dev/v1alpha1", "kind": "Queue", "metadata": metadata, "spec": spec})
}

fn quota(Quota { guaranteed, reserved, limit }: &Quota) -> Value {
    let quantities = |amounts: &BTreeMap<Resource, i64>| {
        Value::from_iter(amounts.iter().map(|(resource, amount)| match resource {
            Resource::Cpu => ("cpu", format!("{amount}m")),
            Resource::Memory => ("memory", format!("{amount}Mi")),
            Resource::Gpu => (GPU, amount.to_string()),
        }))
    };
    json!({"guaranteed": quantities(guaranteed), "reserved": quantities(reserved), "limit": quantities(limit)})
}

/// A class whose volumes are made once a pod has been given a node.
pub fn storage_class() -> Value {
    json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": STORAGE_CLASS},
        "provisioner": DRIVER,
        "volumeBindingMode": "WaitForFirstConsumer",
    })
}

/// A claim that is not bound.
pub fn claim(name: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"namespace": NAMESPACE, "name": name},
        "spec": {
            "storageClassName": STORAGE_CLASS,
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "10Gi"}},
        },
    })
}

/// The volume that the provisioner makes for a claim. It has the claim's name.
pub fn volume(claim: &str, claim_uid: &str, zone: u32) -> Value {
    let near = json!({"key": ZONE, "operator": "In", "values": [format!("z{zone}")]});
    json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": claim},
        "spec": {
            "storageClassName": STORAGE_CLASS,
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "10Gi"},
            "csi": {"driver": DRIVER, "volumeHandle": claim},
            "claimRef": {"namespace": NAMESPACE, "name": claim, "uid": claim_uid},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [near]}]}},
        },
    })
}
