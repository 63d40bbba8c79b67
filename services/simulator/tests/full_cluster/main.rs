//! What must hold on a full cluster, in virtual time. Every run must also satisfy the checker.

#![cfg(test)]

mod gang_life;
mod neighbours;
mod queues;
mod time;

use std::time::Duration;

use ullage_simulator::{
    busy::{ARRIVAL, Busy, NEW_GANG, PREEMPTOR},
    scenario::*,
    *,
};

const LEAD_IN: Duration = Duration::from_secs(10);
const NODE: Amounts = Amounts { millicpu: 32_000, memory_mib: 128 << 10, gpus: 8 };

fn gpus(gpus: i64) -> Amounts {
    Amounts { gpus, ..Amounts::of_cpu(1000) }
}

fn job(name: &str, replicas: usize, requests: Amounts, priority: i32) -> Workload {
    Workload { name: name.into(), kind: Kind::Job, replicas, requests, priority, ..Workload::default() }
}

fn gang(name: &str, size: usize, requests: Amounts, priority: i32) -> Workload {
    Workload { kind: Kind::Gang { min_member: size, one_rack: false }, ..job(name, size, requests, priority) }
}

/// On each node `N`, the Job `on-N` of priority 0 has all the GPUs.
fn full(nodes: usize) -> Scenario {
    let node = |index| Node { name: format!("node-{index}"), allocatable: NODE, ..Node::default() };
    let running = |index| Workload { running_on: vec![index], ..job(&format!("on-{index}"), 1, gpus(8), 0) };
    Scenario {
        nodes: (0..nodes).map(node).collect(),
        workloads: (0..nodes).map(running).collect(),
        ..Scenario::default()
    }
}

fn at_once(actions: impl IntoIterator<Item = Action>) -> Vec<(Duration, Action)> {
    actions.into_iter().map(|action| (Duration::ZERO, action)).collect()
}

/// What Ullage had done when the steps began, and the report so many seconds later.
fn play(scenario: Scenario, options: Options, seconds: u64) -> (Counts, Report) {
    let lead_in = options.lead_in;
    let mut simulation = Simulation::new(scenario, options);
    let before = simulation.run_until(lead_in).counts;
    let report = simulation.run_until(lead_in + Duration::from_secs(seconds)).clone();
    assert_eq!(report.violations, []);
    (before, report)
}

fn started<'a>(report: &'a Report, prefix: &str) -> Vec<&'a Started> {
    report.started.iter().filter(|pod| pod.workload.starts_with(prefix)).collect()
}

#[test]
fn a_pod_that_fits_is_bound_at_once_behind_urgent_pods_that_no_eviction_helps() {
    let mut scenario = full(60);
    for workload in &mut scenario.workloads {
        workload.max_unavailable = Some(0);
    }
    let urgent =
        (0..128).map(|n| job(&format!("urgent-{n}"), 1, Amounts { millicpu: 1000 + n, ..gpus(8) }, 1000));
    scenario.steps = at_once(urgent.chain([job("fits", 1, gpus(0), 0)]).map(Action::Create));
    let (_, report) = play(scenario, Options::default(), 5);
    assert_eq!((report.started.len(), report.counts.evictions), (1, 0));
    assert!(report.started[0].bound - LEAD_IN < Duration::from_millis(50), "{:?}", report.started);
}

#[test]
fn a_large_gang_with_claims_preempts_within_budgets_and_holds_up_nobody() {
    let mut scenario = full(300);
    for (index, workload) in scenario.workloads.iter_mut().enumerate() {
        workload.max_unavailable = Some(index % 3);
    }
    let big = Workload { has_claims: true, ..gang("big", 200, gpus(8), 1000) };
    scenario.steps = at_once([big, job("fits", 1, gpus(0), 0)].map(Action::Create));
    let (_, report) = play(scenario, Options::default(), 10);
    assert_eq!((started(&report, "big").len(), report.counts.evictions), (200, 200));
    assert!(started(&report, "fits")[0].bound - LEAD_IN < Duration::from_millis(50));
}

#[test]
fn nothing_is_decided_or_written_while_nothing_changes() {
    let mut scenario = full(20);
    let waiting = (0..100).map(|n| job(&format!("waits-{n}"), 2, gpus(1), 0));
    scenario.workloads.extend(waiting.chain([gang("never", 21, gpus(8), 0)]));
    scenario.workloads.push(Workload { running_on: vec![0], ..job("low", 1, gpus(0), -100) });
    let options =
        Options { lead_in: Duration::from_secs(100), tick: Duration::from_secs(1), ..Options::default() };
    let (before, report) = play(scenario, options, 3600);
    assert!(before.decisions > 100);
    assert_eq!(report.counts, before);
}

#[test]
fn freed_capacity_wakes_only_as_many_units_as_fit() {
    let like = vec![job("like", 600, gpus(4), 0)];
    let unlike =
        (0..600).map(|n| job(&format!("unlike-{n}"), 1, Amounts { millicpu: 1000 + n, ..gpus(4) }, 0));
    for (waiting, most_at_first) in [(like, 128), (unlike.collect(), 600)] {
        let mut scenario = full(10);
        scenario.workloads.extend(waiting);
        scenario.steps = at_once([Action::Complete("on-3".into())]);
        let (before, report) = play(scenario, Options::default(), 5);
        assert!(before.decisions <= most_at_first, "{before:?}");
        assert_eq!((report.started.len(), report.counts.decisions - before.decisions), (2, 2));
    }
}

#[test]
fn numbered_pods_that_avoid_each_other_are_woken_as_like_pods_are() {
    let mut scenario = Scenario { workloads: Vec::new(), ..full(5) };
    scenario
        .workloads
        .push(Workload { anti_affinity: Some(Topology::Host), ..job("indexed", 200, gpus(0), 0) });
    scenario.steps = at_once([Action::FailPod("indexed".into())]);
    let (before, report) = play(scenario, Options::default(), 5);
    let decisions = report.counts.decisions - before.decisions;
    assert!(report.started.len() == 6 && decisions < 10, "{decisions} for {:?}", report.started);
}

#[test]
fn a_freed_node_goes_to_the_most_urgent_unit_however_many_schedulers_there_are() {
    for seed in 0..30 {
        let mut scenario = full(2);
        let high = if seed % 2 == 0 { job("high", 1, gpus(8), 1000) } else { gang("high", 2, gpus(4), 1000) };
        scenario.workloads.push(Workload { never_preempts: true, ..high });
        // The low pods are with schedulers, or on their way there, when the node is freed.
        let arrive =
            |n: u64| (Duration::from_millis(20 * n), Action::Create(job(&format!("low-{n}"), 1, gpus(8), 0)));
        scenario.steps = (0..20).map(arrive).collect();
        scenario.steps.push((Duration::from_millis(10 * seed), Action::Complete("on-1".into())));
        let cost = Cost::Counted(Duration::from_millis(50));
        let options = Options { seed, schedulers: 1 + seed as usize % 3, cost, ..Options::default() };
        let (_, report) = play(scenario, options, 5);
        assert!(!report.started.is_empty() && started(&report, "low").is_empty(), "seed {seed}");
    }
}

#[test]
fn a_starving_gang_keeps_each_freed_node_however_many_schedulers_there_are() {
    for seed in 0..6 {
        let mut scenario = full(3);
        scenario.workloads.push(gang("starving", 3, gpus(8), 0));
        // Small pods are with schedulers whenever a node is freed.
        let at = |n: u64| Duration::from_millis(20 * n);
        let arrive = |n: u64| {
            (
                at(n),
                Action::Create(job(
                    &format!("small-{n}"),
                    1,
                    Amounts { millicpu: 1000 + n as i64, ..gpus(1) },
                    0,
                )),
            )
        };
        let free = |node: u64| (at(10 + 10 * node + seed), Action::Complete(format!("on-{node}")));
        scenario.steps = (0..40).map(arrive).chain((0..3).map(free)).collect();
        scenario.steps.sort_by_key(|(at, _)| *at);
        let options = Options {
            seed,
            schedulers: 1 + seed as usize % 3,
            cost: Cost::Counted(Duration::from_millis(50)),
            reserve_after: Duration::from_secs(5),
            ..Options::default()
        };
        let (_, report) = play(scenario, options, 5);
        assert_eq!((started(&report, "starving").len(), report.started.len()), (3, 3), "seed {seed}");
    }
}

#[test]
fn more_schedulers_are_never_slower_and_share_out_costly_decisions() {
    for strategy in [Strategy::Spread, Strategy::Pack] {
        for (micros, least_gain) in [(20, 0.95), (20_000, 3.0)] {
            let [one, four] = [1, 4].map(|schedulers| {
                let mut scenario = Scenario { workloads: Vec::new(), ..full(80) };
                scenario.steps = at_once([Action::Create(job("job", 600, gpus(1), 0))]);
                let cost = Cost::Counted(Duration::from_micros(micros));
                let (_, report) =
                    play(scenario, Options { schedulers, strategy, cost, ..Options::default() }, 13);
                assert!(report.started.len() == 600 && report.counts.refused < 12, "{:?}", report.counts);
                (report.started[599].bound - LEAD_IN).as_secs_f64()
            });
            assert!(one / four >= least_gain, "{strategy:?}, {micros} us: {one} s against {four} s");
        }
    }
}

#[test]
fn preemptors_share_a_victim() {
    let mut scenario = full(4);
    scenario.steps = at_once([Action::Create(job("urgent", 8, gpus(1), 1000))]);
    let (_, report) = play(scenario, Options { schedulers: 2, ..Options::default() }, 5);
    assert_eq!((started(&report, "urgent").len(), report.counts.evictions, report.counts.refused), (8, 1, 0));
}

#[test]
fn a_wave_of_preemptors_does_not_get_in_its_own_way() {
    let (nodes, pods) = (20, 160);
    for grace in [Duration::ZERO, Duration::from_millis(20)] {
        let mut scenario = full(nodes);
        let running_on = (0..pods).map(|pod| pod % nodes).collect();
        scenario.workloads = vec![Workload { running_on, ..job("low", pods, gpus(1), 0) }];
        scenario.steps = at_once([Action::Create(job("urgent", pods, gpus(1), 1000))]);
        let cost = Cost::Counted(Duration::from_micros(100));
        let (_, report) = play(scenario, Options { grace, cost, ..Options::default() }, 2);
        let Counts { evictions, decisions, preemptions, .. } = report.counts;
        assert_eq!((started(&report, "urgent").len(), evictions), (pods, pods as u64));
        assert!(decisions <= 5 * evictions && preemptions <= evictions * 5 / 4, "{:?}", report.counts);
    }
}

#[test]
fn evictions_stop_when_their_preemptor_is_deleted() {
    let mut scenario = full(160);
    let victim = |n: usize| Workload {
        running_on: (8 * n..8 * n + 8).collect(),
        ..gang(&format!("v{n}"), 8, gpus(8), 0)
    };
    scenario.workloads = (0..20).map(victim).collect();
    scenario.steps = at_once([Action::Create(gang("urgent", 160, gpus(8), 1000))]);
    scenario.steps.push((Duration::from_millis(470), Action::Delete("urgent".into())));
    let evictions = play(scenario, Options::default(), 5).1.counts.evictions;
    assert!((8..=32).contains(&evictions) && evictions.is_multiple_of(8), "{evictions}");
}

#[test]
fn everything_that_arrives_in_a_busy_cluster_starts() {
    let (before, report) = play(Busy::new(100, 6).scenario(), Options::default(), 12);
    let counts = [ARRIVAL, PREEMPTOR, NEW_GANG].map(|prefix| started(&report, prefix).len());
    assert!(counts[0] >= 120 && counts[1..] == [12, 10], "{counts:?}");
    assert!(report.counts.preemptions - before.preemptions >= 6, "{:?}", report.counts);
}

#[test]
fn random_scenarios_break_no_rule_and_a_seed_replays() {
    let run = |seed| {
        let (mut simulation, end) = random::simulation(random::generate(seed));
        let (sender, lines) = std::sync::mpsc::channel();
        simulation.log_to(move |at, line| sender.send((at, line)).unwrap());
        let report = simulation.run_until(end);
        assert_eq!(report.violations, [], "seed {seed}");
        (report.counts, Vec::from_iter(lines.try_iter()))
    };
    let mut total = Counts::default();
    for seed in 0..6 {
        let first = run(seed);
        if seed < 2 {
            assert!(first == run(seed), "seed {seed} ran differently");
        }
        total += first.0;
    }
    assert!(
        [total.evictions, total.foreign_preemptions, total.reservations, total.claims, total.failovers]
            .iter()
            .all(|&it| it > 0),
        "{total:?}"
    );
}
