//! The nodes and the queues that a history is played on.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, ensure};
use ullage_k8s::queue::{InFormat, QueueFormat, QueueSpec};
use ullage_model::{
    Resources,
    resources::{CPU, MEMORY},
};
use ullage_simulator::scenario::{Amounts, Node, Queue, Quota, Resource};

use crate::manifest::{self, Object};

pub(super) const MAX_NODES: usize = 5000;
/// Keeps every sum of amounts within 64 bits.
const MAX_AMOUNT: i64 = 1 << 36;

/// The simulator's name for a resource, and the amount in its unit. Every vendor's GPUs are one resource.
fn convert(name: &str, amount: i64) -> Option<(Resource, i64)> {
    let (resource, amount) = match name {
        CPU => (Resource::Cpu, amount),
        MEMORY => (Resource::Memory, amount >> 20),
        _ if name.ends_with("/gpu") => (Resource::Gpu, amount),
        _ => return None,
    };
    Some((resource, amount.min(MAX_AMOUNT)))
}

fn by_resource(resources: &Resources) -> BTreeMap<Resource, i64> {
    resources.iter().filter_map(|(name, amount)| convert(name, amount)).collect()
}

pub(super) fn amounts(resources: &Resources) -> Amounts {
    let [millicpu, memory_mib, gpus] =
        Resource::ALL.map(|it| by_resource(resources).get(&it).copied().unwrap_or(0));
    Amounts { millicpu, memory_mib, gpus }
}

/// Equal nodes. Their CPU and memory are made up, so jobs take those in proportion to GPUs.
pub(super) fn equal_nodes(count: u16, gpus: u16) -> Vec<Node> {
    let allocatable = Amounts { gpus: gpus.into(), ..Amounts::of_cpu(4000 * i64::from(gpus)) };
    (0..count).map(|index| Node { name: format!("node-{index}"), allocatable, ..Node::default() }).collect()
}

/// The file's Nodes that are not cordoned.
pub(super) fn nodes_in(path: &Path) -> Result<Vec<Node>> {
    let mut nodes = BTreeMap::new();
    for mut object in manifest::read(path)?.into_iter().filter(|object| object.is("v1", "Node")) {
        object.normalize()?;
        let node: ullage_k8s::Node =
            ullage_k8s::decode(&object.value).map_err(|why| object.error_at("", &why))?;
        let node = node.for_scheduling();
        if !node.unschedulable {
            nodes.insert(node.name.to_string(), amounts(&node.allocatable));
        }
    }
    let name = path.display();
    ensure!(!nodes.is_empty(), "{name} has no Node that takes pods; save `kubectl get nodes -o yaml`");
    ensure!(nodes.len() <= MAX_NODES, "{name} has more than {MAX_NODES} Nodes");
    Ok(nodes.into_iter().map(|(name, allocatable)| Node { name, allocatable, ..Node::default() }).collect())
}

/// Ullage's own Queues, by name.
#[derive(Default)]
pub(super) struct Queues(BTreeMap<String, QueueSpec>);

impl Queues {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let mut queues = BTreeMap::new();
        let objects = manifest::read(path)?;
        for object in objects.iter().filter(|object| object.queue_format().is_some()) {
            queues.insert(object.name().to_string(), spec_of(object)?);
        }
        for object in objects.iter().filter(|object| object.queue_format().is_some()) {
            if let Some(parent) =
                queues[object.name()].parent.as_ref().filter(|it| !queues.contains_key(it.as_str()))
            {
                return Err(
                    object.error_at("/spec/parent", &format!("there is no Queue {parent} in the file"))
                );
            }
        }
        Ok(Self(queues))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The queue of the team's name, or else the one that has a namespace of that name.
    pub(super) fn of_team(&self, team: &str) -> Option<&String> {
        let team = team.to_lowercase();
        let by_namespace =
            || self.0.iter().find(|(_, spec)| spec.default_for.iter().any(|name| *name == team));
        self.0.get_key_value(&team).or_else(by_namespace).map(|(name, _)| name)
    }

    pub(super) fn is_movable(&self, queue: &str) -> bool {
        let path = std::iter::successors(self.0.get(queue), |spec| self.0.get(spec.parent.as_deref()?));
        path.take(self.0.len()).find_map(|spec| spec.movable).unwrap_or(false)
    }

    pub(super) fn for_simulator(&self) -> Vec<Queue> {
        let queue = |(name, spec): (&String, &QueueSpec)| {
            let [guaranteed, reserved, limit] =
                [&spec.guaranteed, &spec.reserved, &spec.limit].map(by_resource);
            Queue {
                name: name.clone(),
                parent: spec.parent.as_ref().map(ToString::to_string),
                quota: Quota { guaranteed, reserved, limit },
                weight: Some(spec.weight as u32),
                min_runtime: spec.min_runtime,
                ..Queue::default()
            }
        };
        self.0.iter().map(queue).collect()
    }
}

fn spec_of(object: &Object) -> Result<QueueSpec> {
    if object.queue_format() != Some(QueueFormat::Ullage) {
        return Err(object.error_at("/apiVersion", "a replay reads only Ullage's own Queues"));
    }
    let InFormat::<{ QueueFormat::Ullage as usize }>(queue) =
        ullage_k8s::decode(&object.value).map_err(|why| object.error_at("", &why))?;
    match queue.problem {
        Some(problem) => Err(object.error_at("", &problem)),
        None if !queue.spec.pools.is_empty() => {
            Err(object.error_at("/spec/pools", "a replay has no node pools"))
        }
        None if queue.spec.weight.fract() != 0.0 => {
            Err(object.error_at("/spec/weight", "a replay needs a whole number"))
        }
        None => Ok(queue.spec),
    }
}
