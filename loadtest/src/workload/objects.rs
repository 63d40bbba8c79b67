//! A workload's nodes and pods as Kubernetes objects.

use serde_json::{Value, json};
use ullage_k8s::{annotations, queue::QUEUE_LABEL};
use ullage_model::resources::{RECLAIMED_MEMORY, RECLAIMED_MILLICPU};

use super::{GPU, Grouping, Node, PODS_PER_NODE, Pod};
use crate::trace::Size;

/// In a cluster that is not ours, a run's objects have this label. Its nodes have it as a taint too.
pub(crate) const RUN: &str = "ullage.dev/loadtest";
/// The label that NVIDIA's GPU feature discovery sets.
const MODEL: &str = "nvidia.com/gpu.product";
const HOST: &str = "kubernetes.io/hostname";
const ZONE: &str = "topology.kubernetes.io/zone";

/// Keeps one run's objects apart from a cluster's own. A sandbox needs no name.
#[derive(Clone, Default)]
pub(crate) struct Scope(pub(crate) Option<String>);

impl Scope {
    pub(crate) fn namespace(&self) -> &str {
        self.0.as_deref().unwrap_or("default")
    }

    pub(crate) fn node_name(&self, node: &Node) -> String {
        self.0.as_ref().map_or(node.row.name.clone(), |run| format!("{run}-{}", node.row.name))
    }

    pub(crate) fn metadata(&self, name: &str) -> Value {
        json!({"name": name, "labels": Value::from_iter(self.0.iter().map(|run| (RUN, run.as_str())))})
    }

    pub(crate) fn node(&self, node: &Node) -> Value {
        let name = self.node_name(node);
        let mut metadata = self.metadata(&name);
        let labels = &mut metadata["labels"];
        labels[HOST] = name[..name.len().min(63)].trim_end_matches(['-', '.']).into();
        labels["rack"] = format!("r{}", node.rack).into();
        labels[ZONE] = format!("z{}", node.zone).into();
        if let Some(model) = &node.row.model {
            labels[MODEL] = model.as_str().into();
        }
        let mut resources = ordinary(node.row.size);
        resources["pods"] = PODS_PER_NODE.to_string().into();
        let taints = Value::from_iter(
            self.0.iter().map(|run| json!({"key": RUN, "value": run, "effect": "NoSchedule"})),
        );
        let status = json!({"capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]});
        json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"taints": taints}, "status": status})
    }

    pub(crate) fn pod(&self, pod: &Pod, scheduler_name: &str) -> Value {
        // Kubernetes wants an extended resource's limit to equal its request.
        let size = pod.row.size;
        let (mut requests, mut limits) =
            if pod.is_reclaimed { (reclaimed(size), reclaimed(size)) } else { (ordinary(size), json!({})) };
        if size.gpus > 0 {
            requests[GPU] = size.gpus.to_string().into();
            limits[GPU] = size.gpus.to_string().into();
        }
        let container =
            json!({"name": "main", "image": "pause", "resources": {"requests": requests, "limits": limits}});
        // With no grace period, a deleted pod goes without a kubelet.
        let mut spec = json!({"schedulerName": scheduler_name, "terminationGracePeriodSeconds": 0, "containers": [container]});
        let mut metadata = json!({"name": pod.row.name});

        let choices = [(MODEL, pod.row.models.as_slice()), (RUN, self.0.as_slice())];
        let rules = choices.iter().filter(|(_, values)| !values.is_empty());
        let rules = Vec::from_iter(
            rules.map(|(key, values)| json!({"key": key, "operator": "In", "values": values})),
        );
        if !rules.is_empty() {
            spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                json!({"nodeSelectorTerms": [{"matchExpressions": rules}]});
        }
        if let Some(run) = &self.0 {
            spec["tolerations"] = json!([{"key": RUN, "value": run}]);
        }
        match &pod.grouping {
            Grouping::None => {}
            Grouping::Queue(name) => metadata["labels"] = json!({QUEUE_LABEL: name}),
            Grouping::Gang(name, size) => {
                metadata["annotations"] = json!({
                    annotations::GROUP: name,
                    annotations::MIN_MEMBER: size.to_string(),
                    annotations::REQUIRED_TOPOLOGY: "rack",
                });
            }
            Grouping::Spread(name) => {
                metadata["labels"] = json!({"app": name});
                let selector = json!({"matchLabels": {"app": name}});
                spec["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                    json!([{"labelSelector": selector, "topologyKey": HOST}]);
                spec["topologySpreadConstraints"] = json!([{"labelSelector": selector, "topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]);
            }
        }
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    }
}

fn ordinary(size: Size) -> Value {
    let gpus = (size.gpus > 0).then(|| (GPU, size.gpus.to_string()));
    [("cpu", format!("{}m", size.cpu_milli)), ("memory", format!("{}Mi", size.memory_mib))]
        .into_iter()
        .chain(gpus)
        .collect()
}

pub(crate) fn reclaimed(size: Size) -> Value {
    json!({RECLAIMED_MILLICPU: size.cpu_milli.to_string(), RECLAIMED_MEMORY: format!("{}Mi", size.memory_mib)})
}
