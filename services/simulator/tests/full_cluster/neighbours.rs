//! Ullage beside a scheduler that preempts too.

use super::*;

/// Three pods fill the only node, and a pod of the other scheduler needs all of it. They take up to 6 s to stop.
fn contested(is_preemptor_ours: bool, seed: u64) -> Simulation {
    let mut scenario = full(1);
    let low = job("low", 3, gpus(2), 0);
    scenario.workloads =
        vec![Workload { running_on: vec![0; 3], is_for_other_scheduler: is_preemptor_ours, ..low }];
    let high = Workload { is_for_other_scheduler: !is_preemptor_ours, ..job("high", 1, gpus(8), 1000) };
    scenario.workloads[0].requests.millicpu = 10_000;
    scenario.steps = at_once([Action::Create(high)]);
    Simulation::new(scenario, Options { seed, grace: Duration::from_secs(6), ..Options::default() })
}

#[test]
fn another_schedulers_nomination_keeps_what_its_victims_free() {
    for seed in 0..5 {
        let mut simulation = contested(false, seed);
        let report = simulation.run_until(LEAD_IN + Duration::from_secs(60));
        assert_eq!((started(report, "high").len(), report.started.len()), (1, 1), "seed {seed}");
        assert_eq!((report.counts.foreign_preemptions, &report.violations), (3, &vec![]));
    }
}

#[test]
fn a_preemptor_whose_capacity_another_scheduler_refills_pauses_and_then_stops() {
    let mut simulation = contested(true, 0);
    for (seconds, evictions, ending) in [
        (55, 3, "so preemption pauses for 1m"),
        (295, 6, "so preemption pauses for 4m"),
        (3600, 9, "3 times, so no more pods are preempted for this one"),
    ] {
        let report = simulation.run_until(LEAD_IN + Duration::from_secs(seconds));
        assert_eq!((report.counts.evictions, &report.violations), (evictions, &vec![]));
        let message = simulation.waiting()[0].1;
        assert!(message.contains("; default-scheduler gave its own pods the resources"), "{message}");
        assert!(message.ends_with(ending), "{message}");
    }
}
