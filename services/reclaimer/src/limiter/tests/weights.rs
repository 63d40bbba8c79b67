//! The weight policy.

use super::*;

const BURSTABLE: &str = "kubepods/burstable";
const DIRS: [&str; 4] = [POD, "kubepods/burstable/podbatch", "kubepods/burstable/podweb", "kubepods/poddb"];

/// A pod that requests half a core.
fn pod(uid: &str, class: &str, millicpu: i64) -> PodUsage {
    let mut usage = edited(batch(uid, (1, 0), Some((0, 0))), |pod| {
        (pod.reclaimed, pod.qos_class) = (uid == "batch", class.into());
        pod.cgroup_dir = format!("{}/pod{uid}", if class == "Burstable" { BURSTABLE } else { "kubepods" });
        pod.requests.insert(CPU.into(), 500);
        pod.requests.remove(RECLAIMED_MEMORY);
    });
    usage.used.as_mut().unwrap().millicpu = millicpu;
    usage
}

impl Machine {
    fn written_in_burstable(&self) -> Vec<String> {
        self.written().iter().filter_map(|it| Some(it.split_once(BURSTABLE)?.1.to_owned())).collect()
    }

    fn limit(&self, limiter: &mut Limiter, pods: Vec<PodUsage>) -> Vec<String> {
        assert_eq!(limiter.limit(&self.sample(0, pods), &settings(""), &Quotas::default()).pods[0].error, "");
        self.written_in_burstable()
    }
}

#[test]
fn a_burstable_pod_gets_the_lowest_weight_and_lends_its_parent_none_until_it_is_restored() {
    for (version, lowered, restored) in [
        (
            1,
            &["/cpu.shares 2", "/podbatch/cpu.shares 2"][..],
            &["/cpu.shares 512", "/podbatch/cpu.shares 512"][..],
        ),
        (2, &["/cpu.weight 1", "/podbatch/cpu.idle 1"], &["/cpu.weight 20", "/podbatch/cpu.idle 0"]),
    ] {
        let (machine, mut limiter) = (Machine::new(version, &DIRS), Limiter::default());
        let pods = vec![pod("batch", "Burstable", 9000), pod("db", "Guaranteed", 100)];
        assert_eq!(machine.limit(&mut limiter, pods.clone()), lowered);
        assert_eq!(limiter.restore(&machine.sample(0, pods)).error, None);
        assert_eq!(machine.written_in_burstable(), restored);
        assert_eq!(machine.written().len(), 2);
    }
}

#[test]
fn the_quota_policy_restores_a_weight_that_an_earlier_process_lowered() {
    let machine = Machine::new(1, &DIRS);
    let pods = vec![pod("batch", "Burstable", 0)];
    machine.limit(&mut Limiter::default(), pods.clone());
    Limiter::default().limit(&machine.sample(0, pods), &settings(QUOTA), &Quotas::default());
    assert!(machine.written_in_burstable().contains(&"/podbatch/cpu.shares 512".into()));
}

#[test]
fn an_idle_services_weight_does_not_go_to_reclaimed_pods() {
    let (machine, mut limiter) = (Machine::new(1, &DIRS), Limiter::default());
    let mut shares = |used| {
        let pods = vec![
            pod("batch", "Burstable", 9000),
            pod("web", "Burstable", used),
            pod("db", "Guaranteed", 100),
        ];
        let written = machine.limit(&mut limiter, pods);
        written[0].strip_prefix("/cpu.shares ").map_or(512, |it| it.parse().unwrap())
    };
    assert_eq!([25, 0, 0].map(&mut shares), [512, 460, 414]);
    assert_eq!([0; 30].map(&mut shares)[29], 102);
    assert_eq!(shares(400), 512);
}

#[test]
fn in_version_2_a_service_outweighs_best_effort_pods_as_in_version_1() {
    let (machine, mut limiter) = (Machine::new(2, &DIRS), Limiter::default());
    let mut pods = vec![with_memory(G), pod("web", "Burstable", 0)];
    assert_eq!(machine.limit(&mut limiter, pods.clone()), ["/cpu.weight 256"]);
    // A Guaranteed pod's weight is not raised, so its peers' cannot be.
    pods.push(pod("db", "Guaranteed", 0));
    assert_eq!(machine.limit(&mut limiter, pods), ["/cpu.weight 20"]);
}

#[test]
fn a_pod_is_not_idle_while_it_is_resized() {
    let (machine, mut limiter) = (Machine::new(2, &DIRS), Limiter::default());
    let mut limit = |resizing| {
        let pod = edited(pod("batch", "Burstable", 0), |pod| pod.resizing = resizing);
        machine.limit(&mut limiter, vec![pod])[1..].join(" ")
    };
    let want = ["1", "0 /podbatch/cpu.weight 1", "1 /podbatch/cpu.weight 1"]
        .map(|it| format!("/podbatch/cpu.idle {it}"));
    assert_eq!([false, true, false].map(&mut limit), want);
}

#[test]
fn a_pod_has_a_quota_only_under_a_throttle_or_a_threshold_and_may_exceed_its_request() {
    let (machine, mut limiter) = (Machine::new(2, &DIRS), Limiter::default());
    let mut quota = |args, quotas| {
        limiter.limit(&machine.sample(1, vec![with_memory(G)]), &settings(args), &quotas);
        fs::read_to_string(machine.0.path().join(POD).join("cpu.max")).unwrap().replace(" 100000", "")
    };
    let throttled = || Quotas { total: Some(5000), ..Quotas::default() };
    assert_eq!(quota("", Quotas::default()), "max\n");
    assert_eq!(quota("--cpu-suppress-threshold-percent 80", Quotas::default()), "700000");
    assert_eq!(quota("", throttled()), "500000");
    assert_eq!(quota("", Quotas { by_pod: [("a".into(), 30)].into(), ..throttled() }), "3000");
    assert_eq!(quota("", Quotas { killed: ["a".into()].into(), ..throttled() }), "max");
}

#[test]
fn a_terminating_pod_keeps_enough_cpu_to_exit() {
    let machine = Machine::new(2, &DIRS);
    let sample = machine.sample(1, vec![edited(with_memory(G), |pod| pod.terminating = true)]);
    let limits =
        Limiter::default().limit(&sample, &settings(""), &Quotas { total: Some(20), ..Quotas::default() });
    assert_eq!(limits.pods[0].millicpu, 250);
}
