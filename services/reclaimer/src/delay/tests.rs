use ullage_proto::informer::PodUsage;

use super::*;
use crate::fixtures::*;

/// A service that uses one core and 10G, on a node of 100G whose memory is all in use or cached.
fn node(service_usage: PodUsage, batch_used: Pair) -> WatchUsageResponse {
    let pod = edited(service((1, 10), Some((1, 10))), |pod| pod.key = "ns/web".into());
    let pods = vec![
        PodUsage { pod: pod.pod, used: pod.used, ..service_usage },
        batch("b", (1, 1), Some(batch_used)),
    ];
    WatchUsageResponse { free_memory_bytes: Some(G), ..sample((10, 100), (9, 50), pods) }
}

fn after_calm() -> Baselines {
    let mut baselines = Baselines::default();
    for _ in 0..FIRST_SAMPLES {
        baselines.longest_delays(&node(PodUsage::default(), (0, 0)), 20);
    }
    baselines
}

fn waiting(millis: i64) -> PodUsage {
    PodUsage { cpu_wait_millis: Some(millis), ..PodUsage::default() }
}

#[test]
fn only_a_wait_beyond_what_the_pod_has_without_batch_work_is_a_delay() {
    let mut baselines = Baselines::default();
    let mut delay = |millis, batch_cores| {
        let [cpu, _] = baselines.longest_delays(&node(waiting(millis), (batch_cores, 0)), 20);
        cpu.map(|it| it.to_string()).unwrap_or_default()
    };
    // Delays beside batch work are never learnt, however long they last.
    for _ in 0..100 {
        assert_eq!(delay(1500, 5), "ns/web waits for CPU 50% of the time, against a baseline of 0%");
    }
    for _ in 0..10 {
        assert_eq!(delay(375, 0), "");
    }
    assert_eq!(delay(200, 5), "");
    assert_eq!(delay(1500, 5), "ns/web waits for CPU 50% of the time, against a baseline of 20%");
    for _ in 0..600 {
        delay(0, 5);
    }
    assert!(delay(1500, 5).ends_with("of 0%"));
}

#[test]
fn a_wait_for_memory_is_blamed_on_batch_pods_only_if_they_hold_memory_that_is_short() {
    let refaulting = || PodUsage { refault_bytes: 8 << 20, ..PodUsage::default() };
    let delay = |sample| after_calm().longest_delays(&sample, 20)[1].as_ref().map(Delay::to_string);
    assert_eq!(
        delay(node(refaulting(), (0, 30))).unwrap(),
        "ns/web reads 8.0 MiB/s of lost page cache again, against a baseline of 0.0"
    );
    assert_eq!(
        delay(node(PodUsage { memory_wait_millis: Some(375), ..refaulting() }, (0, 30))).unwrap(),
        "ns/web waits for memory 20% of the time, against a baseline of 0%"
    );
    assert_eq!(delay(node(PodUsage { memory_wait_millis: Some(0), ..refaulting() }, (0, 30))), None);
    assert_eq!(delay(node(refaulting(), (0, 1))), None);
    assert_eq!(
        delay(WatchUsageResponse { free_memory_bytes: Some(6 * G), ..node(refaulting(), (0, 30)) }),
        None
    );
    let mut limited = node(refaulting(), (0, 30));
    limited.pods[0].pod.as_mut().unwrap().limits.insert(MEMORY.into(), 11 * G);
    assert_eq!(delay(limited), None);
}

#[test]
fn a_pod_that_has_always_reread_its_files_is_not_delayed() {
    let sample = node(PodUsage { refault_bytes: 8 << 20, ..PodUsage::default() }, (0, 30));
    let is_delayed = |baselines: &mut Baselines| {
        (0..20)
            .any(|_| baselines.longest_delays(&sample, 20)[1].as_ref().is_some_and(|it| it.excess() > 10.0))
    };
    let mut baselines = after_calm();
    assert!(is_delayed(&mut baselines) && !is_delayed(&mut Baselines::default()));
    baselines.learn_again();
    assert!(!is_delayed(&mut baselines));
}

#[test]
fn pods_at_their_floor_delay_nobody_and_a_host_application_counts_as_a_pod_does() {
    let mut sample = node(PodUsage::default(), (2, 0));
    sample.host_applications = vec![application("", "LS", "nginx", (1, 0))];
    sample.host_applications[0].cpu_wait_millis = Some(1500);
    let percent =
        |floor| Baselines::default().longest_delays(&sample, floor)[0].as_ref().map(|it| it.percent);
    assert_eq!([20, 2000].map(percent), [Some(50.0), None]);
}

#[test]
fn a_pod_with_cpus_of_its_own_is_judged_by_all_that_it_runs() {
    let mut sample =
        node(PodUsage { exclusive_millicpu: 1000, memory_wait_millis: Some(375), ..waiting(1500) }, (5, 30));
    crate::usage::keep_shared_pool(&mut sample);
    assert_eq!(
        after_calm().longest_delays(&sample, 20).map(|it| it.map(|it| it.percent)),
        [None, Some(20.0)]
    );
}
