//! Queues on a full cluster.

use ullage_simulator::history::{History, Job};

use super::*;

fn guaranteed(name: &str, gpus: i64) -> Queue {
    let quota = Quota { guaranteed: [(Resource::Gpu, gpus)].into(), ..Quota::default() };
    Queue { name: name.into(), quota, ..Queue::default() }
}

#[test]
fn a_borrower_is_evicted_after_its_minimum_run_time_and_starts_again_from_nothing() {
    let job = |queue: &str, submitted, run_time| Job {
        submitted: Duration::from_secs(submitted),
        run_time: Duration::from_secs(run_time),
        pods: 1,
        requests: gpus(8),
        priority: 0,
        queue: Some(queue.into()),
        ..Job::default()
    };
    let borrower = Queue { min_runtime: Some(Duration::from_secs(600)), ..guaranteed("borrower", 0) };
    let history = History {
        nodes: full(1).nodes,
        queues: vec![borrower, guaranteed("owner", 8)],
        jobs: vec![job("borrower", 0, 6000), job("owner", 60, 1200)],
    };
    let outcome = history.play(Options { is_checked: true, ..History::options() }, |_| {});
    assert_eq!(outcome.violations, []);
    let minutes = |runs: &[std::ops::Range<Duration>]| {
        Vec::from_iter(runs.iter().map(|run| [run.start, run.end].map(|it| (it.as_secs() + 30) / 60)))
    };
    let [borrower, owner] = &outcome.jobs[..] else { panic!("{outcome:?}") };
    assert_eq!((minutes(&borrower.lost), minutes(&borrower.completed)), (vec![[0, 10]], vec![[30, 130]]));
    assert_eq!((minutes(&owner.lost), minutes(&owner.completed)), (vec![], vec![[10, 30]]));
}

fn in_queue(queue: &str, workload: Workload) -> Workload {
    Workload { queue: Some(queue.into()), ..workload }
}

#[test]
fn a_pod_that_is_assumed_when_the_first_queue_is_made_counts_against_its_limit() {
    let mut scenario = Scenario { workloads: Vec::new(), ..full(2) };
    let quota = Quota { limit: [(Resource::Gpu, 8)].into(), ..Quota::default() };
    // The first pod is only assumed until its volume has been made.
    let first = Workload { has_claims: true, ..job("first", 1, gpus(8), 0) };
    let steps = [
        (0, Action::Create(in_queue("a", first))),
        (50, Action::SetQueue(Queue { name: "a".into(), quota, ..Queue::default() })),
        (100, Action::Create(in_queue("a", job("second", 1, gpus(8), 0)))),
    ];
    scenario.steps = steps.map(|(millis, action)| (Duration::from_millis(millis), action)).into();
    let (_, report) = play(scenario, Options::default(), 5);
    assert_eq!((started(&report, "first").len(), report.started.len()), (1, 1));
}

#[test]
fn a_preemptor_waits_for_its_victim_and_not_in_what_another_queue_has_reserved() {
    let mut scenario = full(2);
    scenario.workloads.pop();
    let quota = Quota { reserved: [(Resource::Gpu, 8)].into(), ..Quota::default() };
    scenario.queues = vec![guaranteed("owner", 8), Queue { name: "idle".into(), quota, ..Queue::default() }];
    scenario.steps = at_once([Action::Create(in_queue("owner", job("owner", 1, gpus(8), 0)))]);
    let (_, report) = play(scenario, Options { grace: Duration::from_secs(30), ..Options::default() }, 40);
    assert_eq!((report.started.len(), report.counts.evictions), (1, 1));
    assert!(report.started[0].bound - LEAD_IN > Duration::from_secs(6), "{:?}", report.started);
}

#[test]
fn a_preemptor_pauses_if_its_victim_comes_back_in_what_a_queue_has_reserved() {
    let mut scenario = full(2);
    scenario.nodes[1].zone = 1;
    scenario.workloads[0].is_for_other_scheduler = true;
    scenario.workloads[1].requests = gpus(0);
    let quota = Quota { reserved: [(Resource::Gpu, 8)].into(), ..Quota::default() };
    scenario.queues = vec![Queue { name: "idle".into(), quota, ..Queue::default() }];
    scenario.steps = at_once([Action::Create(Workload { zone: Some(0), ..job("high", 1, gpus(8), 1000) })]);
    let mut simulation =
        Simulation::new(scenario, Options { grace: Duration::from_secs(6), ..Options::default() });
    let report = simulation.run_until(LEAD_IN + Duration::from_secs(10));
    assert_eq!((report.counts.evictions, &report.violations), (1, &vec![]));
    let message = simulation.waiting()[0].1;
    assert!(message.contains("; another scheduler gave its own pods the resources"), "{message}");
}

#[test]
fn a_starving_gang_of_another_queue_or_the_same_priority_does_not_get_what_a_preemptor_has_freed() {
    for queues in [&["a", "b"][..], &[]] {
        let mut scenario = full(1);
        scenario.workloads[0].queue = Some("a".into());
        scenario.queues = queues.iter().map(|name| guaranteed(name, 0)).collect();
        let starving = Workload { never_preempts: true, ..gang("gang", 2, gpus(4), 1000) };
        let workloads = [in_queue("b", starving), in_queue("a", job("high", 1, gpus(8), 1000))];
        scenario.steps = at_once(workloads.map(Action::Create));
        let (reserve_after, grace) = (Duration::from_secs(2), Duration::from_secs(30));
        let (_, report) = play(scenario, Options { reserve_after, grace, ..Options::default() }, 40);
        assert_eq!((started(&report, "high").len(), report.started.len()), (1, 1), "{queues:?}");
    }
}

#[test]
fn three_starving_gangs_that_outrank_each_other_in_a_cycle_come_to_rest() {
    let mut scenario = full(4);
    for workload in &mut scenario.workloads {
        workload.max_unavailable = Some(0);
    }
    scenario.queues = vec![guaranteed("a", 8), guaranteed("b", 0)];
    // They are within a's guarantee, over its share with a higher priority, and within b's share.
    let gangs = [("a", "small", 1, 0), ("a", "large", 4, 1000), ("b", "other", 1, 0)];
    scenario.steps = at_once(gangs.map(|(queue, name, size, priority)| {
        Action::Create(Workload {
            never_preempts: true,
            ..in_queue(queue, gang(name, size, gpus(8), priority))
        })
    }));
    let (before, report) =
        play(scenario, Options { reserve_after: Duration::from_secs(2), ..Options::default() }, 5);
    let reserved = report.counts.reservations - before.reservations;
    assert!((1..=6).contains(&reserved), "{reserved}");
}

#[test]
fn random_trees_break_no_rule_and_a_seed_replays() {
    let run = |seed| {
        let (mut simulation, end) = random::simulation(random::generate_with_queues(seed));
        let report = simulation.run_until(end);
        assert_eq!(report.violations, [], "seed {seed}");
        (report.counts, report.started.clone())
    };
    let first = run(0);
    assert!(first == run(0), "seed 0 ran differently");
    assert!(first.0.evictions + run(1).0.evictions > 0);
}
