//! The `busy` workload: a cluster that is full, shared and never still.
//!
//! Each node has 30 pods on average, which ask for 95% of its CPU, and two more pods wait. The rates of change do
//! not depend on the number of nodes, so that the cost of one change can be compared between sizes.

use std::time::Duration;

use fastrand::Rng;

use crate::scenario::{Action, Amounts, Kind, Node, Scenario, Topology, Workload};

/// The priority of Jobs.
pub const LOW: i32 = 0;
/// The priority of Deployments and gangs.
pub const NORMAL: i32 = 1000;
/// The priority of preemptors.
pub const HIGH: i32 = 10_000;

/// How the names of workloads begin whose pods fit as they arrive.
pub const ARRIVAL: &str = "arrival-";
/// The same for those that fit only by preemption.
pub const PREEMPTOR: &str = "preemptor-";
/// The same for the gangs that arrive as others finish.
pub const NEW_GANG: &str = "new-gang-";
/// The same for those that nothing can help.
pub const BACKLOG: &str = "backlog-";

/// The number of nodes is rounded up to a multiple of this: ten racks, of which one has GPUs.
pub const NODE_STEP: usize = 10 * RACK;
const RACK: usize = 10;
const GANG: usize = 5;
/// Preemptors keep to this zone, where no node is drained and no gang finishes, so that they do have to preempt.
const PREEMPTORS_ZONE: u32 = 2;
const GANG_MEMBER: Amounts = Amounts { millicpu: 40_000, memory_mib: 320 << 10, gpus: 8 };

/// One kind of node, and the pods that fill it.
struct Pool {
    allocatable: Amounts,
    /// How many pods of Deployments ask for each amount of CPU.
    services: [(usize, i64); 3],
    /// How many Jobs of one CPU there are.
    jobs: usize,
}

const GENERAL: Pool = Pool {
    allocatable: Amounts { millicpu: 32_000, memory_mib: 128 << 10, gpus: 0 },
    services: [(5, 2000), (14, 1000), (1, 400)],
    jobs: 6,
};
const LARGE: Pool = Pool {
    allocatable: Amounts { millicpu: 64_000, memory_mib: 256 << 10, gpus: 0 },
    services: [(12, 2000), (26, 1000), (2, 400)],
    jobs: 10,
};
const GPU: Pool = Pool {
    allocatable: Amounts { millicpu: 64_000, memory_mib: 512 << 10, gpus: 8 },
    services: [(5, 2000), (6, 1000), (2, 400)],
    jobs: 4,
};

/// One kind of change, at its own steady rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// Each second, a Deployment of 10 and 10 Jobs of one pod.
    Arrivals,
    /// Each second, 14 Jobs succeed, which frees what the arrivals take.
    Completions,
    /// Each second, two pods that fit only by preemption. Each runs for 10 s.
    Preemptors,
    /// Every 5 s a gang succeeds, and another arrives with new claims.
    Gangs,
    /// Each second, five nodes change a label.
    LabelChurn,
    /// Every 10 s a node is drained, and it is uncordoned 5 s later.
    Drains,
}

impl Stream {
    /// Together they are the whole workload.
    pub const ALL: [Self; 6] =
        [Self::Arrivals, Self::Completions, Self::Preemptors, Self::Gangs, Self::LabelChurn, Self::Drains];
}

/// How large a busy cluster is, and what happens in it.
#[derive(Clone, Debug)]
pub struct Busy {
    /// Rounded up to a multiple of [`NODE_STEP`].
    pub nodes: usize,
    /// Pods run at the start.
    pub is_full: bool,
    /// Pods wait at the start.
    pub has_backlog: bool,
    /// What changes.
    pub streams: Vec<Stream>,
    /// For how many seconds.
    pub seconds: u64,
}

impl Busy {
    /// The whole workload.
    pub fn new(nodes: usize, seconds: u64) -> Self {
        Self { nodes, is_full: true, has_backlog: true, streams: Stream::ALL.into(), seconds }
    }

    /// The same nodes and arrivals, and nothing else.
    #[must_use]
    pub fn emptied(&self) -> Self {
        Self { is_full: false, has_backlog: false, streams: vec![Stream::Arrivals], ..*self }
    }

    /// The scenario is the same each time.
    pub fn scenario(&self) -> Scenario {
        let mut scenario = Scenario::default();
        for rack in 0..self.nodes.max(1).next_multiple_of(NODE_STEP) / RACK {
            let pool = match rack % 10 {
                9 => &GPU,
                2 | 6 => &LARGE,
                _ => &GENERAL,
            };
            let first = scenario.nodes.len();
            scenario.nodes.extend((first..first + RACK).map(|index| Node {
                name: format!("node-{index}"),
                zone: rack as u32 % 3,
                rack: rack as u32,
                allocatable: pool.allocatable,
            }));
            if self.is_full {
                fill(first, pool, &mut scenario.workloads);
            }
        }
        if self.has_backlog {
            scenario.workloads.extend((0..scenario.nodes.len() / NODE_STEP).flat_map(backlog));
        }
        for &stream in &self.streams {
            let steps = self.steps(stream, &scenario);
            scenario.steps.extend(steps);
        }
        scenario.steps.sort_by_key(|(at, _)| *at);
        scenario
    }

    /// With one burst in place of its streams: lone pods and gangs of three priorities that never preempt, and that
    /// ask for an eighth more than is free.
    pub fn with_burst(&self) -> Scenario {
        let mut scenario = Self { streams: Vec::new(), ..self.clone() }.scenario();
        // Nine units are twelve pods, and 100 nodes have free capacity for 160.
        for n in 0..scenario.nodes.len() * 27 / 20 {
            let lone = job(format!("{ARRIVAL}{n}"), 1000);
            let mut unit =
                Workload { priority: [LOW, NORMAL, HIGH][n / 9 % 3], never_preempts: true, ..lone };
            if n % 9 == 0 {
                unit.kind = Kind::Gang { min_member: 4, one_rack: true };
                unit.replicas = 4;
            }
            scenario.steps.push((Duration::ZERO, Action::Create(unit)));
        }
        scenario
    }

    fn steps(&self, stream: Stream, Scenario { nodes, workloads, .. }: &Scenario) -> Vec<(Duration, Action)> {
        let rng = &mut Rng::with_seed(stream as u64);
        // Streams start at different offsets, so that their changes do not all come at once.
        let every = |millis: u64| {
            let times = (7 * (stream as u64 + 1)..self.seconds * 1000).step_by(millis as usize);
            times.map(Duration::from_millis).enumerate()
        };
        let running = |is_such: &dyn Fn(&Workload) -> bool, rng: &mut Rng| {
            let mut names =
                Vec::from_iter(workloads.iter().filter(|it| is_such(it)).map(|it| it.name.clone()));
            rng.shuffle(&mut names);
            names
        };
        let mut steps = Vec::new();
        match stream {
            Stream::Arrivals => {
                for (n, at) in every(1000) {
                    let at = at + Duration::from_millis(50);
                    steps.push((at, Action::Create(deployment(format!("{ARRIVAL}web-{n}"), 400))));
                }
                for (n, at) in every(100) {
                    steps.push((at, Action::Create(job(format!("{ARRIVAL}job-{n}"), 1000))));
                }
            }
            Stream::Completions => {
                let jobs = running(&|it| it.name.starts_with("job-"), rng);
                steps.extend(every(71).zip(jobs).map(|((_, at), name)| (at, Action::Complete(name))));
            }
            Stream::Preemptors => {
                for (n, at) in every(500) {
                    let name = format!("{PREEMPTOR}{n}");
                    steps.push((
                        at,
                        Action::Create(Workload {
                            priority: HIGH,
                            zone: Some(PREEMPTORS_ZONE),
                            ..job(name.clone(), 6000)
                        }),
                    ));
                    steps.push((at + Duration::from_secs(10), Action::Complete(name)));
                }
            }
            Stream::Gangs => {
                let mut gangs = running(
                    &|it| it.name.starts_with("gang-") && nodes[it.running_on[0]].zone != PREEMPTORS_ZONE,
                    rng,
                );
                for (n, at) in every(5000) {
                    gangs.push(format!("{NEW_GANG}{n}"));
                    steps.push((at, Action::Create(gang(format!("{NEW_GANG}{n}"), GANG))));
                    steps.push((at + Duration::from_secs(1), Action::Complete(gangs[n].clone())));
                }
            }
            Stream::LabelChurn => {
                steps.extend(every(200).map(|(_, at)| (at, Action::Relabel(rng.usize(..nodes.len())))));
            }
            Stream::Drains => {
                let is_general = |&index: &usize| {
                    nodes[index].allocatable == GENERAL.allocatable && nodes[index].zone != PREEMPTORS_ZONE
                };
                let mut general = Vec::from_iter((0..nodes.len()).filter(is_general));
                rng.shuffle(&mut general);
                for ((_, at), node) in every(10_000).zip(general) {
                    steps.push((at, Action::Drain(node)));
                    steps.push((at + Duration::from_secs(5), Action::Uncordon(node)));
                }
            }
        }
        steps
    }
}

fn deployment(name: String, millicpu: i64) -> Workload {
    Workload {
        name,
        replicas: RACK,
        requests: Amounts::of_cpu(millicpu),
        priority: NORMAL,
        anti_affinity: Some(Topology::Host),
        soft_spread: true,
        max_unavailable: Some(1),
        ..Workload::default()
    }
}

fn job(name: String, millicpu: i64) -> Workload {
    let requests = Amounts::of_cpu(millicpu);
    Workload { name, kind: Kind::Job, replicas: 1, requests, priority: LOW, ..Workload::default() }
}

fn gang(name: String, size: usize) -> Workload {
    Workload {
        name,
        kind: Kind::Gang { min_member: size, one_rack: true },
        replicas: size,
        requests: GANG_MEMBER,
        priority: NORMAL,
        has_claims: true,
        ..Workload::default()
    }
}

/// Adds what runs on the rack that begins at the node `first`.
fn fill(first: usize, pool: &Pool, workloads: &mut Vec<Workload>) {
    let rack = first..first + RACK;
    for millicpu in pool.services.iter().flat_map(|&(count, millicpu)| std::iter::repeat_n(millicpu, count)) {
        let name = format!("web-{}", workloads.len());
        workloads.push(Workload { running_on: rack.clone().collect(), ..deployment(name, millicpu) });
    }
    for node in rack.clone().cycle().take(RACK * pool.jobs) {
        workloads.push(Workload { running_on: vec![node], ..job(format!("job-{}", workloads.len()), 1000) });
    }
    if pool.allocatable.gpus > 0 {
        for start in rack.step_by(GANG) {
            let name = format!("gang-{}", workloads.len());
            workloads.push(Workload { running_on: (start..start + GANG).collect(), ..gang(name, GANG) });
        }
    }
}

/// What waits for each [`NODE_STEP`] nodes: 200 pods that no completion, drain or eviction here can help.
fn backlog(step: usize) -> Vec<Workload> {
    let mut all = Vec::new();
    // Only an empty large node would fit one, and those are not drained.
    for n in 0..8 {
        all.push(deployment(format!("{BACKLOG}web-{step}-{n}"), 56_000));
    }
    for n in 0..80 {
        // No two ask for the same.
        all.push(job(format!("{BACKLOG}job-{step}-{n}"), 50_000 + (80 * step + n) as i64));
    }
    for n in 0..28 {
        let name = format!("{BACKLOG}gpus-{step}-{n}");
        let requests = Amounts { gpus: 16, ..GANG_MEMBER };
        all.push(Workload { priority: HIGH, requests, ..job(name, 0) });
    }
    // Its pods are too large for a node, so that they also wait where gangs are not understood.
    let requests = Amounts { gpus: 9, ..GANG_MEMBER };
    all.push(Workload { requests, ..gang(format!("{BACKLOG}gang-{step}"), 12) });
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_is_95_percent_full_with_30_pods_on_average_and_two_waiting() {
        let Scenario { nodes, workloads, .. } = Busy::new(200, 0).scenario();
        let mut taken = vec![Amounts::default(); nodes.len()];
        let mut waiting = 0;
        for workload in &workloads {
            for &node in &workload.running_on {
                taken[node] = taken[node] + workload.requests;
            }
            waiting += workload.replicas - workload.running_on.len();
        }
        for (node, taken) in nodes.iter().zip(taken) {
            assert!(taken.fits_in(node.allocatable));
            assert_eq!(taken.millicpu * 100, node.allocatable.millicpu * 95);
        }
        let running: usize = workloads.iter().map(|workload| workload.running_on.len()).sum();
        assert_eq!((running, waiting), (6000, 400));
    }
}
