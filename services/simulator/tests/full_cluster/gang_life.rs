//! Gangs whose members fail, finish and are replaced, always with another job waiting.

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// The gang `g` fills four nodes, and an older job waits for one. The controller replaces a failed pod after `delay`.
fn running_gang(delay: u64) -> Scenario {
    let mut scenario = Scenario { workloads: Vec::new(), ..full(4) };
    let replacement_delay = Duration::from_secs(delay);
    scenario.steps = vec![
        (Duration::ZERO, Action::Create(Workload { replacement_delay, ..gang("g", 4, gpus(8), 0) })),
        (2 * SECOND, Action::Create(job("waiting", 1, gpus(8), 0))),
    ];
    scenario
}

/// How many seconds after the steps began each of the workload's pods was bound.
fn seconds(report: &Report, prefix: &str) -> Vec<u64> {
    started(report, prefix).iter().map(|pod| (pod.bound - LEAD_IN).as_secs()).collect()
}

#[test]
fn a_lost_members_capacity_goes_to_its_replacement_through_any_failover() {
    for action in [Action::FailPod("g".into()), Action::DeletePod("g".into())] {
        for fault in [None, Some(Fault::KillLeader), Some(Fault::LoseLease)] {
            for grace in [SECOND, 30 * SECOND] {
                let mut scenario = running_gang(20);
                scenario.steps.push((10 * SECOND, action.clone()));
                let faults = Vec::from_iter(fault.map(|fault| (LEAD_IN + 12 * SECOND, fault)));
                let (_, report) = play(scenario, Options { faults, grace, ..Options::default() }, 45);
                let counts = (started(&report, "g").len(), started(&report, "waiting").len());
                assert_eq!(counts, (5, 0), "{action:?}, {fault:?}, {grace:?}");
            }
        }
    }
}

#[test]
fn capacity_is_kept_for_a_replacement_for_a_minute_and_the_gang_then_goes_first() {
    let mut scenario = running_gang(100);
    scenario.steps.extend([
        (10 * SECOND, Action::FailPod("g".into())),
        (80 * SECOND, Action::Create(job("older", 1, gpus(8), 0))),
        (120 * SECOND, Action::Complete("waiting".into())),
    ]);
    let (_, report) = play(scenario, Options { reserve_after: 1000 * SECOND, ..Options::default() }, 130);
    assert_eq!((seconds(&report, "waiting"), seconds(&report, "g")), (vec![70], vec![0, 0, 0, 0, 120]));
    assert_eq!((started(&report, "older").len(), report.counts.evictions), (0, 0));
}

#[test]
fn members_that_fail_together_keep_their_capacity_through_a_failover() {
    for fault in [None, Some(Fault::KillLeader)] {
        let mut scenario = running_gang(20);
        scenario.steps.extend(vec![(10 * SECOND, Action::FailPod("g".into())); 4]);
        let faults = Vec::from_iter(fault.map(|fault| (LEAD_IN + 12 * SECOND, fault)));
        let (_, report) = play(scenario, Options { faults, grace: 30 * SECOND, ..Options::default() }, 35);
        assert_eq!((started(&report, "g").len(), started(&report, "waiting").len()), (8, 0), "{fault:?}");
    }
}

#[test]
fn a_gang_is_not_evicted_as_broken_while_its_job_backs_off() {
    let mut scenario = Scenario { workloads: Vec::new(), ..full(2) };
    let job = Workload { replacement_delay: 80 * SECOND, evicts_if_broken: true, ..gang("g", 2, gpus(8), 0) };
    scenario.steps = vec![(Duration::ZERO, Action::Create(job)), (10 * SECOND, Action::FailPod("g".into()))];
    let (_, report) = play(scenario, Options::default(), 200);
    assert_eq!((seconds(&report, "g"), report.counts.evictions), (vec![0, 0, 90], 0));
}

#[test]
fn a_gang_that_finishes_or_is_deleted_keeps_nothing() {
    for action in [Action::FinishPod, Action::Complete, Action::Delete] {
        let mut scenario = running_gang(0);
        scenario.steps.push((10 * SECOND, action("g".into())));
        assert_eq!(seconds(&play(scenario, Options::default(), 12).1, "waiting"), [10]);
    }
}

#[test]
fn a_retry_starts_although_its_siblings_have_succeeded_and_been_deleted() {
    for (finished, fault) in
        [(1, None), (3, None), (1, Some(Fault::KillLeader)), (3, Some(Fault::KillLeader))]
    {
        let mut scenario = Scenario { workloads: Vec::new(), ..full(4) };
        let indexed = Workload { deletes_succeeded: true, ..gang("g", 4, gpus(8), 0) };
        scenario.steps = at_once([Action::Create(indexed)]);
        scenario.steps.extend(vec![(3 * SECOND, Action::FinishPod("g".into())); finished]);
        scenario.steps.push((20 * SECOND, Action::FailPod("g".into())));
        let faults = Vec::from_iter(fault.map(|fault| (LEAD_IN + 10 * SECOND, fault)));
        let (_, report) = play(scenario, Options { faults, ..Options::default() }, 25);
        assert_eq!(seconds(&report, "g"), [0, 0, 0, 0, 20], "{finished} finished, {fault:?}");
    }
}

#[test]
fn a_gang_whose_rack_is_full_says_so_and_starts_afresh_only_if_it_asked_to() {
    for evicts_if_broken in [false, true] {
        let mut scenario = full(4);
        for (index, node) in scenario.nodes.iter_mut().enumerate() {
            node.rack = index as u32 / 2;
        }
        scenario.workloads.drain(..2);
        let kind = Kind::Gang { min_member: 2, one_rack: true };
        scenario.steps = vec![
            (Duration::ZERO, Action::Create(Workload { kind, evicts_if_broken, ..gang("g", 2, gpus(8), 0) })),
            (5 * SECOND, Action::Complete("on-2".into())),
            (5 * SECOND, Action::Complete("on-3".into())),
            (10 * SECOND, Action::Drain(0)),
        ];
        let mut simulation = Simulation::new(scenario, Options::default());
        assert_eq!(simulation.run_until(LEAD_IN + 69 * SECOND).counts.evictions, 0);
        let message = simulation.waiting()[0].1;
        assert!(message.contains("the group is running 1 member(s) short of its minimum"), "{message}");
        assert_eq!(message.contains("ullage.dev/on-broken"), !evicts_if_broken, "{message}");

        let report = simulation.run_until(LEAD_IN + 300 * SECOND);
        let mut nodes = Vec::from_iter(started(report, "g").iter().map(|pod| pod.node));
        nodes.sort_unstable();
        let want = if evicts_if_broken { (vec![0, 1, 2, 3], 1) } else { (vec![0, 1], 0) };
        assert_eq!(((nodes, report.counts.evictions), &report.violations), (want, &vec![]));
    }
}

#[test]
fn a_replacement_preempts_nobody_while_its_predecessor_terminates() {
    let mut scenario = full(3);
    scenario.workloads.truncate(1);
    scenario.steps = at_once([Action::Create(gang("g", 2, gpus(8), 100))]);
    scenario.steps.push((5 * SECOND, Action::DeletePod("g".into())));
    let (_, report) = play(scenario, Options { grace: 30 * SECOND, ..Options::default() }, 40);
    assert_eq!((started(&report, "g").len(), report.counts.evictions), (3, 0));
}

#[test]
fn a_starving_gang_keeps_what_it_has_collected_through_a_failover() {
    for fault in [Fault::KillLeader, Fault::LoseLease] {
        let mut scenario = full(2);
        scenario.workloads.extend([job("older", 1, gpus(1), 0), gang("starving", 2, gpus(8), 0)]);
        scenario.steps = vec![
            (Duration::ZERO, Action::Complete("on-0".into())),
            (20 * SECOND, Action::Complete("on-1".into())),
        ];
        let faults = vec![(LEAD_IN + 5 * SECOND, fault)];
        let (_, report) =
            play(scenario, Options { faults, reserve_after: 5 * SECOND, ..Options::default() }, 25);
        assert_eq!((seconds(&report, "starving"), report.started.len()), (vec![20, 20], 2), "{fault:?}");
    }
}

#[test]
fn a_preemptor_keeps_what_its_victims_free_through_a_failover() {
    for seed in 0..5 {
        let mut scenario = full(1);
        scenario.workloads.push(Workload { never_preempts: true, ..job("older", 1, gpus(8), 100) });
        scenario.steps = at_once([Action::Create(job("urgent", 1, gpus(8), 100))]);
        let faults = vec![(LEAD_IN + SECOND, Fault::KillLeader)];
        let (_, report) =
            play(scenario, Options { seed, faults, grace: 10 * SECOND, ..Options::default() }, 20);
        assert_eq!((started(&report, "urgent").len(), report.started.len()), (1, 1), "seed {seed}");
    }
}
