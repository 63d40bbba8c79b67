//! Small, crowded clusters that a seed makes up, with the faults that go with them.

mod queues;

use std::time::Duration;

use fastrand::Rng;

use crate::{
    Cost, Fault, Options, Simulation, Strategy,
    scenario::{Action, Amounts, Kind, Node, Scenario, Topology, Workload},
};

/// How long a run goes on after its last step, so that evictions which never stop and work at rest show.
const RUN_AFTER_LAST_STEP: Duration = Duration::from_secs(1500);

/// The simulation of a generated scenario, and the time at which it ends.
pub fn simulation((scenario, options): (Scenario, Options)) -> (Simulation, Duration) {
    let end = scenario.steps.last().map_or(Duration::ZERO, |(at, _)| *at) + RUN_AFTER_LAST_STEP;
    (Simulation::new(scenario, options), end)
}

/// What [`generate`] gives for the seed, on a full cluster and in a tree of queues that changes.
pub fn generate_with_queues(seed: u64) -> (Scenario, Options) {
    let (mut scenario, mut options) = generate(seed);
    queues::add(&mut scenario, &mut options, &mut Rng::with_seed(seed).fork());
    (scenario, options)
}

/// Bursts of changes, with pauses between them in which the cluster can come to rest.
pub fn generate(seed: u64) -> (Scenario, Options) {
    let rng = &mut Rng::with_seed(seed);
    let node = |index: usize| {
        let gpus = pick(rng, [0, 4, 8]);
        let rack = index as u32 / 3;
        let allocatable = Amounts { gpus, ..Amounts::of_cpu(pick(rng, [4000, 8000, 8000])) };
        Node { name: format!("node-{index}"), zone: rack % 3, rack, allocatable }
    };
    let count = Rng::with_seed(!seed).usize(3..16);
    let mut scenario = Scenario { nodes: (0..count).map(node).collect(), ..Scenario::default() };
    let mut options = options(seed, rng);
    let has_faults = rng.bool();
    let has_other_scheduler = seed % 3 == 2;
    let mut at = Duration::ZERO;
    let mut workloads = 0;
    for _ in 0..rng.usize(3..9) {
        for _ in 0..rng.usize(1..16) {
            let node = rng.usize(..count);
            let name = format!("w{}", rng.usize(..workloads.max(1)));
            let action = match rng.u8(..23) {
                0..10 => {
                    workloads += 1;
                    let workload = workload(format!("w{}", workloads - 1), rng);
                    let is_theirs = has_other_scheduler && rng.u8(..3) == 0;
                    Action::Create(if is_theirs { for_other_scheduler(workload) } else { workload })
                }
                10..12 => Action::Delete(name),
                // Often the newest, which may be preempting just now.
                12 => Action::Delete(format!("w{}", workloads.max(1) - 1)),
                13 => Action::Complete(name),
                14..16 => Action::FailPod(name),
                16 => Action::Relabel(node),
                17 => Action::Drain(node),
                18 => Action::FinishPod(name),
                19 => Action::DeletePod(name),
                20 => Action::FailPod(name),
                _ => Action::Uncordon(node),
            };
            scenario.steps.push((at, action));
            if has_faults && rng.u8(..16) == 0 {
                let soon = Duration::from_millis(pick(rng, [1, 10, 100, 1000]));
                options.faults.push((options.lead_in + at + soon.mul_f64(rng.f64()), fault(rng)));
            }
            at += Duration::from_millis(pick(rng, [0, 0, 5, 50, 500, 5000])).mul_f64(rng.f64());
        }
        at += Duration::from_secs(pick(rng, [15, 150, 250]));
    }
    if seed % 2 == 1 {
        add_times(&mut scenario, &mut Rng::with_seed(!seed).fork());
    }
    if has_faults {
        options.lost_replies = pick(rng, [0.0, 0.02, 0.1]);
        options.denied_binds = pick(rng, [0.0, 0.0, 0.05]);
    }
    (scenario, options)
}

/// Gives Ullage's workloads estimates that are right, too long or too short, and lets some of them be moved.
fn add_times(scenario: &mut Scenario, rng: &mut Rng) {
    for (_, action) in &mut scenario.steps {
        if let Action::Create(workload) = action
            && !workload.is_for_other_scheduler
        {
            let factor = pick(rng, [None, Some(1.0), Some(1.0), Some(3.0), Some(0.1)])
                .filter(|_| workload.kind != Kind::Deployment);
            workload.estimate =
                factor.map(|factor| workload.run_time.unwrap_or(Duration::from_secs(200)).mul_f64(factor));
            workload.is_movable = rng.bool();
        }
    }
}

fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}

fn options(seed: u64, rng: &mut Rng) -> Options {
    Options {
        seed,
        caches: rng.usize(1..3),
        schedulers: pick(rng, [1, 2, 2, 3, 4]),
        strategy: pick(rng, [Strategy::Spread, Strategy::Pack]),
        cost: Cost::Counted(Duration::from_micros(pick(rng, [20, 5000, 60_000]))),
        reserve_after: Duration::from_secs(20),
        reserve_time: Duration::from_secs(150),
        tick: Duration::from_millis(500),
        api_delay: Duration::from_millis(pick(rng, [2, 20, 300])),
        stream_delay: Duration::from_micros(pick(rng, [200, 5000, 50_000])),
        grace: Duration::from_secs(pick(rng, [1, 30])),
        ..Options::default()
    }
}

fn workload(name: String, rng: &mut Rng) -> Workload {
    let replicas = rng.usize(1..7);
    let min_member = if rng.bool() { replicas } else { rng.usize(1..=replicas) };
    let gang = Kind::Gang { min_member, one_rack: rng.u8(..3) == 0 };
    let kind = pick(rng, [Kind::Deployment, Kind::Job, gang]);
    let mut workload = Workload {
        name,
        kind,
        replicas,
        requests: Amounts {
            gpus: pick(rng, [0, 0, 0, 1, 4, 8]),
            ..Amounts::of_cpu(pick(rng, [500, 1000, 2000, 4000, 8000]))
        },
        priority: pick(rng, [0, 0, 100, 1000]),
        never_preempts: rng.u8(..3) == 0,
        zone: (rng.u8(..6) == 0).then(|| rng.u32(..3)),
        has_claims: rng.u8(..5) == 0,
        ..Workload::default()
    };
    if kind == Kind::Deployment {
        workload.anti_affinity =
            pick(rng, [None, Some(Topology::Host), Some(Topology::Host), Some(Topology::Zone)]);
        workload.soft_spread = rng.bool();
        workload.max_unavailable = pick(rng, [None, Some(0), Some(1), Some(3)]);
    } else {
        workload.anti_affinity = (rng.u8(..8) == 0).then_some(Topology::Host);
        workload.run_time = pick(rng, [None, Some(3), Some(30), Some(200)]).map(Duration::from_secs);
        workload.replacement_delay = Duration::from_secs(pick(rng, [0, 10, 80]));
        workload.deletes_succeeded = rng.bool();
        workload.evicts_if_broken = rng.u8(..4) == 0;
    }
    workload
}

fn for_other_scheduler(workload: Workload) -> Workload {
    let Workload { name, replicas, requests, priority, never_preempts, run_time, .. } = workload;
    let plain = Workload { kind: Kind::Job, is_for_other_scheduler: true, ..Workload::default() };
    Workload { name, replicas, requests, priority, never_preempts, run_time, ..plain }
}

fn fault(rng: &mut Rng) -> Fault {
    let scheduler = rng.usize(..4);
    let time = Duration::from_secs(pick(rng, [1, 5, 20]));
    let of_scheduler =
        [Fault::KillScheduler(scheduler), Fault::Disconnect(scheduler), Fault::Freeze(scheduler, time)];
    if rng.bool() { pick(rng, of_scheduler) } else { pick(rng, [Fault::KillLeader, Fault::LoseLease]) }
}
