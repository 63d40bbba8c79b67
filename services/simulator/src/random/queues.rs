//! Puts a random scenario's workloads in a random tree of queues, which changes during the run.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;

use super::pick;
use crate::{
    Options, QueuePreemption,
    scenario::{Action, Amounts, Kind, Node, Queue, Quota, Resource, Scenario, Workload},
};

/// Makes queues whose amounts suit some nodes.
struct Planner<'a> {
    rng: &'a mut Rng,
    nodes: &'a [Node],
    /// The resources that the queues name.
    resources: &'a [Resource],
    has_pools: bool,
    /// Each with the fraction of the cluster that it was made for.
    queues: Vec<(Queue, f64)>,
}

pub(super) fn add(scenario: &mut Scenario, options: &mut Options, rng: &mut Rng) {
    use QueuePreemption::{Guaranteed, Off, Share};
    use Resource::{Cpu, Gpu};
    options.queue_preemption = pick(rng, [Guaranteed, Guaranteed, Guaranteed, Share, Share, Share, Off]);
    let resources = pick::<&[Resource], 4>(rng, [&[Cpu], &[Cpu], &[Gpu], &[Cpu, Gpu]]);
    let (has_pools, depth, total) = (rng.u8(..3) == 0, rng.usize(1..=3), pick(rng, [0.6, 0.9, 1.0, 1.5]));
    let mut planner = Planner { rng, nodes: &scenario.nodes, resources, has_pools, queues: Vec::new() };
    planner.add_children(None, total, depth);
    scenario.queues = planner.queues.iter().map(|(queue, _)| queue.clone()).collect();
    let is_leaf = |name: &String| scenario.queues.iter().all(|it| it.parent.as_ref() != Some(name));
    let leaves = Vec::from_iter(scenario.queues.iter().map(|it| it.name.clone()).filter(is_leaf));

    let mut steps = Vec::new();
    for (at, mut action) in std::mem::take(&mut scenario.steps) {
        if let Action::Create(workload) = &mut action {
            workload.queue = match planner.rng.u8(..20) {
                0 => None,
                1 => Some(planner.any().0.name),
                _ => planner.rng.choice(&leaves).cloned(),
            };
        }
        steps.push((at, action));
        if planner.rng.u8(..12) == 0 {
            steps.extend(planner.edit().into_iter().map(|edit| (at, edit)));
        }
    }
    // The first of these borrows all that it may, so that the others find the cluster full.
    let cpus = scenario.nodes.iter().map(|it| it.allocatable.millicpu).sum::<i64>() / 1000;
    for index in 0..rng.usize(1..4) {
        let workload = backlog(format!("backlog-{index}"), rng.choice(&leaves).cloned(), cpus, rng);
        let at = if index == 0 { 0 } else { rng.usize(..steps.len()) };
        steps.insert(at, (steps[at].0, Action::Create(workload)));
    }
    scenario.steps = steps;
}

/// Like pods that would fill the cluster, and never finish.
fn backlog(name: String, queue: Option<String>, cluster_cpus: i64, rng: &mut Rng) -> Workload {
    let cpus = pick(rng, [2, 2, 4]);
    Workload {
        name,
        kind: pick(rng, [Kind::Deployment, Kind::Job]),
        replicas: (cluster_cpus / cpus) as usize,
        requests: Amounts { gpus: pick(rng, [0, 0, 1, 2]), ..Amounts::of_cpu(1000 * cpus) },
        queue,
        priority: pick(rng, [0, 0, 100, 1000]),
        ..Workload::default()
    }
}

impl Planner<'_> {
    fn add_children(&mut self, parent: Option<&str>, fraction: f64, depth: usize) {
        let count = if parent.is_none() { self.rng.usize(2..5) } else { self.rng.usize(1..4) };
        let parts = Vec::from_iter((0..count).map(|_| self.rng.f64() + 0.2));
        for (index, part) in parts.iter().enumerate() {
            let name = parent.map_or(format!("q{index}"), |parent| format!("{parent}-{index}"));
            let own = fraction * part / parts.iter().sum::<f64>();
            let queue = self.queue(name.clone(), parent.map(Into::into), own);
            self.queues.push((queue, own));
            if depth > 1 && self.rng.bool() {
                self.add_children(Some(&name), own, depth - 1);
            }
        }
    }

    fn queue(&mut self, name: String, parent: Option<String>, fraction: f64) -> Queue {
        let zones = self.nodes.iter().map(|it| it.zone + 1).max().unwrap_or(1);
        let zone = (self.has_pools && self.rng.bool()).then(|| self.rng.u32(..zones));
        Queue {
            name,
            parent,
            quota: self.quota(None, fraction),
            pools: BTreeMap::from_iter(zone.map(|zone| (zone, self.quota(Some(zone), fraction)))),
            weight: pick(self.rng, [None, None, Some(2), Some(5)]),
            min_runtime: pick(self.rng, [None, None, None, Some(0), Some(10), Some(90)])
                .map(Duration::from_secs),
        }
    }

    fn quota(&mut self, zone: Option<u32>, fraction: f64) -> Quota {
        let nodes = self.nodes.iter().filter(|it| zone.is_none_or(|zone| zone == it.zone));
        let total: Amounts = nodes.map(|it| it.allocatable).sum();
        let amounts = |is_named: bool, times: f64| {
            let amount = |resource| {
                let step = if resource == Resource::Cpu { 1000 } else { 1 };
                (resource, (total.of(resource) as f64 * fraction * times) as i64 / step * step)
            };
            self.resources.iter().copied().filter(|_| is_named).map(amount).collect()
        };
        Quota {
            guaranteed: amounts(self.rng.u8(..6) > 0, 1.0),
            reserved: amounts(self.rng.u8(..6) == 0, 0.5),
            limit: amounts(self.rng.u8(..3) == 0, pick(self.rng, [1.0, 1.5, 2.5])),
        }
    }

    fn any(&mut self) -> (Queue, f64) {
        self.queues[self.rng.usize(..self.queues.len())].clone()
    }

    fn edit(&mut self) -> Vec<Action> {
        let (queue, fraction) = self.any();
        match self.rng.u8(..16) {
            0..7 => {
                let fraction = fraction * pick(self.rng, [0.3, 1.0, 2.0]);
                vec![Action::SetQueue(self.queue(queue.name, queue.parent, fraction))]
            }
            // The new parent may be a leaf that has pods, or make a cycle.
            7..9 => vec![Action::SetQueue(Queue { parent: Some(self.any().0.name), ..queue })],
            9..12 => vec![Action::DeleteQueue(queue.name)],
            12 => self.queues.iter().map(|(it, _)| Action::DeleteQueue(it.name.clone())).collect(),
            _ => self.queues.iter().map(|(it, _)| Action::SetQueue(it.clone())).collect(),
        }
    }
}
