//! Backfill, told starts and moves.

use ullage_simulator::history::{History, Job};

use super::*;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// One pod that runs for `time`, and says that it runs for `estimate`.
fn timed(name: &str, count: i64, time: u64, estimate: u64) -> Workload {
    Workload {
        run_time: Some(seconds(time)),
        estimate: Some(seconds(estimate)),
        ..job(name, 1, gpus(count), 0)
    }
}

fn start(report: &Report, name: &str) -> u64 {
    started(report, name).first().map_or(u64::MAX, |pod| (pod.bound - LEAD_IN).as_secs())
}

fn slow_ticks() -> Options {
    Options { tick: seconds(1), ..Options::default() }
}

#[test]
fn a_pod_past_its_estimate_is_evicted_only_once_it_alone_holds_the_gang_up() {
    // The first pod is past its own estimate too, but was not backfilled.
    for (first_runs, kills_leader) in [(600, false), (600, true), (800, false)] {
        let mut scenario = full(2);
        scenario.workloads = vec![Workload { running_on: vec![0], ..timed("first", 4, first_runs, 600) }];
        scenario.steps = vec![
            (seconds(0), Action::Create(gang("gang", 2, gpus(8), 0))),
            (seconds(100), Action::Create(timed("long", 1, 900, 900))),
            (seconds(100), Action::Create(timed("short", 8, 50, 50))),
            (seconds(100), Action::Create(timed("overdue", 2, 9000, 100))),
        ];
        let faults = Vec::from_iter(kills_leader.then_some((seconds(400), Fault::KillLeader)));
        let (_, report) = play(scenario, Options { faults, ..slow_ticks() }, 1000);
        assert_eq!(["short", "overdue", "long"].map(|name| start(&report, name)), [100, 100, u64::MAX]);
        let ended = started(&report, "overdue")[0].ended.unwrap().as_secs();
        assert!((first_runs..first_runs + 5).contains(&ended), "{ended}");
        assert!(start(&report, "gang") < first_runs, "{:?}", report.started);
        assert_eq!((report.counts.evictions, report.counts.backfills), (1, 2));
    }
}

#[test]
fn a_unit_that_needs_every_node_is_not_passed_by_later_reservations() {
    let mut scenario = full(3);
    for (index, workload) in scenario.workloads.iter_mut().enumerate() {
        workload.run_time = Some(seconds(300 + 100 * index as u64));
        workload.estimate = workload.run_time;
    }
    let later = (0..20).map(|index| (seconds(5 + 20 * index), timed(&format!("later-{index}"), 8, 300, 300)));
    let first = [(seconds(0), timed("early", 8, 100, 100)), (seconds(2), gang("all", 3, gpus(8), 0))];
    scenario.steps = first.into_iter().chain(later).map(|(at, it)| (at, Action::Create(it))).collect();
    let (_, report) = play(scenario, slow_ticks(), 1000);
    assert!(start(&report, "all") < 710, "{:?}", report.started);
}

/// Each node has one pod of 2 GPUs, which has opted in, and a gang of `size` whole nodes waits.
fn fragmented(nodes: usize, size: usize) -> Scenario {
    let mut scenario = full(nodes);
    for workload in &mut scenario.workloads {
        *workload =
            Workload { kind: Kind::Deployment, requests: gpus(2), is_movable: true, ..workload.clone() };
    }
    scenario.steps = at_once([Action::Create(gang("gang", size, gpus(8), 0))]);
    scenario
}

#[test]
fn pods_move_only_for_a_unit_that_then_starts_and_within_budgets_and_the_rate() {
    for (size, budget, per_hour, moves) in
        [(3, None, 60, 3), (4, None, 60, 0), (3, Some(0), 60, 0), (3, None, 2, 0)]
    {
        let mut scenario = fragmented(4, size);
        scenario.workloads.iter_mut().for_each(|it| it.max_unavailable = budget);
        let mut options = slow_ticks();
        options.moves.moves_per_hour = per_hour;
        let (_, report) = play(scenario, options, 1200);
        assert_eq!((report.counts.moves, report.counts.evictions), (moves, moves));
        assert_eq!([started(&report, "gang").len(), started(&report, "on-").len()], [moves as usize; 2]);
    }
}

#[test]
fn a_new_leader_keeps_the_room_that_pods_are_moving_out_of() {
    let mut scenario = fragmented(4, 3);
    // It would take the first node that a pod leaves.
    scenario.steps.push((seconds(63), Action::Create(job("thief", 1, gpus(4), 0))));
    let faults = vec![(LEAD_IN + seconds(64), Fault::KillLeader)];
    let (_, report) = play(scenario, Options { faults, grace: seconds(60), ..slow_ticks() }, 300);
    assert_eq!(
        (report.counts.moves, started(&report, "gang").len(), start(&report, "thief")),
        (3, 3, u64::MAX)
    );
}

#[test]
fn with_true_run_times_nothing_starts_later_than_it_was_told_and_no_move_is_in_vain() {
    let (mut told, mut moves) = (0, 0);
    for seed in [0, 2] {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let job = |index: u64| {
            let (run_time, (pods, count)) =
                (seconds(rng.u64(60..3000)), [(1, 1), (1, 1), (1, 2), (1, 8), (3, 8)][rng.usize(..5)]);
            let (submitted, estimate) = (seconds(index * (150 + 100 * seed)), Some(run_time));
            Job {
                submitted,
                run_time,
                estimate,
                pods,
                requests: gpus(count),
                is_movable: seed > 0,
                ..Job::default()
            }
        };
        let history = History { nodes: full(6).nodes, queues: Vec::new(), jobs: (0..60).map(job).collect() };
        let outcome = history.play(Options { seed, grace: seconds(30), ..History::options() }, |_| {});
        for (job, it) in history.jobs.iter().zip(&outcome.jobs) {
            assert!(
                it.finished(job.pods).is_some() && it.told.is_none_or(|told| it.started() <= Some(told)),
                "{seed}: {it:?}"
            );
            told += usize::from(it.told.is_some());
        }
        assert_eq!(outcome.moves_in_vain, 0, "{seed}");
        moves += outcome.moves;
    }
    assert!(told > 20 && moves > 0, "{told} {moves}");
}

/// In the first, a gang that outlives its estimate is replaced for ever. In the second, one of several equal pods gets a
/// reservation that takes the last of their queue's limit.
#[test]
fn backfill_and_lone_pods_reservations_come_to_rest() {
    for generated in [random::generate(69), random::generate_with_queues(110)] {
        let (mut simulation, end) = random::simulation(generated);
        assert_eq!(simulation.run_until(end).violations, []);
    }
}
