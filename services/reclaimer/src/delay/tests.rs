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

fn waiting(millis: i64) -> PodUsage {
    PodUsage { cpu_wait_millis: Some(millis), ..PodUsage::default() }
}

#[test]
fn only_a_wait_beyond_what_the_pod_has_without_batch_work_is_a_delay() {
    let mut baselines = Baselines::default();
    let mut delay = |millis, batch_cores| {
        let [cpu, _] = baselines.longest_delays(&node(waiting(millis), (batch_cores, 0)));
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
    let delay = |sample| Baselines::default().longest_delays(&sample)[1].as_ref().map(Delay::to_string);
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
