//! A plain, slow placer. It keeps only the objects, and computes everything from scratch for each pod.

use std::collections::BTreeMap;

use ullage_engine::{DefaultScores, Load, Policy, Strategy};
use ullage_model::{AffinityKind, Change, Name, Node, Occupant, Report, SchedulingSpec, resources::*};

#[derive(Clone, Default)]
pub(crate) struct Oracle {
    /// Only the scores for GPUs are applied here.
    pub(crate) defaults: DefaultScores,
    pub(crate) nodes: BTreeMap<Name, Node>,
    reports: BTreeMap<Name, Report>,
    /// By node.
    pods: BTreeMap<Name, Vec<Occupant>>,
}

impl Oracle {
    pub(crate) fn apply(&mut self, change: Change) {
        match change {
            Change::Node(node) => drop(self.nodes.insert(node.name.clone(), (*node).clone())),
            Change::NodeRemoved(name) => drop(self.nodes.remove(&name)),
            Change::Report(report) => drop(self.reports.insert(report.node.clone(), report)),
            Change::ReportRemoved(name) => drop(self.reports.remove(&name)),
            Change::Occupant(pod) => self.pods.entry(pod.node.clone()).or_default().push(pod),
            Change::OccupantRemoved(uid) => {
                for pods in self.pods.values_mut() {
                    pods.retain(|p| p.uid != uid);
                }
            }
            Change::Namespace(..) | Change::Volume(..) | Change::Budget(..) | Change::Gang(..) => {}
        }
    }

    pub(crate) fn assume(&mut self, uid: &str, node: &Name, spec: &SchedulingSpec) {
        let requests = spec.requests.clone();
        self.apply(Change::Occupant(Occupant {
            uid: uid.into(),
            node: node.clone(),
            requests,
            ..Occupant::default()
        }));
    }

    /// The node's allocatable, and what would be requested with the pod on it.
    pub(crate) fn load(&self, node: &Node, spec: &SchedulingSpec, resource: &str) -> (i64, i64) {
        let reported = self.reports.get(&node.name).and_then(|report| report.allocatable.get(resource));
        let pods = self.pods.get(&node.name).into_iter().flatten().map(|pod| &pod.requests);
        let requested = pods.chain([&spec.requests]).filter_map(|requests| requests.get(resource)).sum();
        (node.allocatable.get(resource).or(reported).unwrap_or(0), requested)
    }

    /// The node's score, if the pod fits.
    pub(crate) fn score(&self, node: &Node, spec: &SchedulingSpec, strategy: Strategy) -> Option<u32> {
        spec.check_node(node).ok()?;
        let mut loads = spec.requests.iter().map(|(resource, _)| self.load(node, spec, resource));
        if loads.any(|(allocatable, requested)| requested > allocatable) {
            return None;
        }
        let share = |resource| match self.load(node, spec, resource) {
            (0, _) => 1.0,
            (allocatable, requested) => (requested as f64 / allocatable as f64).min(1.0),
        };
        let [cpu, memory, gpus, pods] = if spec.requests.any_reclaimed() {
            [RECLAIMED_MILLICPU, RECLAIMED_MEMORY, "", PODS].map(share)
        } else {
            [CPU, MEMORY, Policy::GPU_RESOURCE, PODS].map(share)
        };
        let wants_gpus = spec.requests.get(Policy::GPU_RESOURCE).is_some_and(|amount| amount > 0);
        if wants_gpus && self.defaults.pack_gpus {
            let gpus = share(Policy::GPU_RESOURCE);
            let stranded = (cpu.max(memory) - gpus).max(0.0) * cpu.max(memory) * cpu.max(memory);
            let by_pack = ((cpu + memory + gpus) / 3.0 + 0.01 * pods + 10.0 * (1.0 - stranded)) / 11.0;
            return Some((1e6 * (0.99 * gpus + 0.01 * by_pack)).round_ties_even() as u32);
        }
        let load = Load { cpu, memory, gpus, pods };
        let score = Policy::from(strategy).score(load);
        if wants_gpus || !self.defaults.avoid_gpu_nodes {
            return Some(score);
        }
        if self.load(node, spec, Policy::GPU_RESOURCE).0 == 0 {
            let mut kinds = spec.affinity_terms().iter().map(|term| term.kind());
            let has_affinity =
                kinds.any(|kind| matches!(kind, AffinityKind::Preferred(weight) if weight > 0));
            return Some(
                score + if has_affinity || !spec.preferred_nodes.is_empty() { 1_000_000 } else { 4_000_000 },
            );
        }
        if strategy == Strategy::Pack || spec.requests.any_reclaimed() {
            return Some(score);
        }
        Some(Policy::from(Strategy::Pack).score(load) + 1_000_000)
    }

    /// The best score, and a node that has it, among the nodes that `allowed` accepts.
    pub(crate) fn best(
        &self,
        spec: &SchedulingSpec,
        strategy: Strategy,
        allowed: impl Fn(&Node) -> bool,
    ) -> Option<(u32, Name)> {
        let nodes = self.nodes.values().filter(|node| allowed(node));
        nodes.filter_map(|node| Some((self.score(node, spec, strategy)?, node.name.clone()))).max()
    }
}
