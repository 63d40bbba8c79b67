use super::{Resource::Memory, Step::*, *};

/// Ten cores, on which batch pods use all that they may of `idle`. `is_delayed` is given the second and that use.
/// Returns each step with its second, and the use in each second.
fn run(
    resource: Resource,
    idle: i64,
    seconds: u32,
    is_delayed: impl Fn(u32, i64) -> bool,
) -> (Vec<(u32, Step)>, Vec<i64>) {
    let mut throttle = super::Throttle::default();
    let (mut steps, mut uses) = (Vec::new(), Vec::new());
    for second in 1..=seconds {
        let used = throttle.state().and_then(Throttled::quota).unwrap_or(idle);
        let delay =
            Delay { pod: String::new(), resource, percent: 50.0, baseline: 0.0, is_by_refaults: false };
        let cpu = Cpu { capacity: 10_000, idle, used, floor: 20 };
        steps.extend(
            throttle.update(is_delayed(second, used).then_some(delay), cpu).map(|step| (second, step)),
        );
        uses.push(used);
    }
    (steps, uses)
}

#[test]
fn a_delay_of_six_samples_at_a_time_changes_nothing() {
    assert_eq!(run(Resource::Cpu, 8000, 100, |second, _| second % 7 != 0).0, []);
}

#[test]
fn a_short_delay_throttles_and_the_pods_come_back_slowly() {
    let (steps, uses) = run(Resource::Cpu, 4000, 30, |second, _| second <= 8);
    assert_eq!(steps, [(7, Step::Throttle), (24, Release)]);
    assert_eq!(uses[5..16], [4000, 4000, 2000, 1000, 1000, 1000, 1000, 1000, 1500, 2000, 2500]);
}

#[test]
fn a_delay_that_lasts_withdraws_the_offer_and_then_evicts() {
    let steps = |resource, seconds| run(resource, 8000, seconds, |_, _| true).0;
    assert_eq!(steps(Memory, 7), [(2, Step::Throttle), (4, WithdrawOffer), (7, Evict(Memory))]);
    assert_eq!(steps(Resource::Cpu, 31)[2..], [(30, Evict(Resource::Cpu))]);
}

#[test]
fn an_eviction_for_memory_is_judged_only_after_its_pod_has_gone() {
    let steps = |terminating: std::ops::Range<u32>| {
        let mut throttle = super::Throttle::default();
        let delay =
            Delay { pod: "a".into(), resource: Memory, percent: 50.0, baseline: 0.0, is_by_refaults: false };
        let cpu = Cpu { capacity: 1000, idle: 1000, used: 1000, floor: 0 };
        let step = |second| {
            if terminating.contains(&second) {
                throttle.wait_for_exit();
            }
            Some((second, throttle.update(Some(delay.clone()), cpu)?))
        };
        Vec::from_iter((1..=20).filter_map(step).skip(2))
    };
    assert_eq!(steps(0..0), [7, 12, 17].map(|second| (second, Evict(Memory))), "each was refused");
    assert_eq!(steps(8..17), [(7, Evict(Memory)), (20, GiveUp)]);
}

#[test]
fn pods_that_delay_a_service_whenever_they_come_back_are_let_in_ever_more_rarely_and_not_evicted() {
    let (steps, uses) = run(Resource::Cpu, 8000, 3600, |_, used| used > 3000);
    assert!(steps.iter().all(|(_, step)| matches!(step, Step::Throttle | WithdrawOffer)), "{steps:?}");
    assert!(uses[600..].iter().filter(|&&used| used > 3000).count() < 30);
    assert!(uses[600..].iter().all(|&used| used >= 700));
}

#[test]
fn a_delay_that_the_quota_itself_causes_does_not_keep_the_pods_throttled() {
    let (steps, uses) =
        run(Resource::Cpu, 8000, 60, |second, used| second <= 7 || (3000..8000).contains(&used));
    assert_eq!((steps.last(), uses[59]), (Some(&(30, Release)), 8000));
}

#[test]
fn on_a_busy_node_the_pods_keep_a_quota_of_what_is_idle() {
    let (steps, uses) = run(Resource::Cpu, 1000, 100, |second, _| second <= 7);
    assert_eq!((steps, uses[99]), (vec![(7, Step::Throttle)], 1000));
}
