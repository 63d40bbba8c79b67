use serde_json::json;
use ullage_k8s::{
    Event, GangSpec, Phase, Pod, Preemptibility,
    group::{Dialect, GroupSpec, InDialect, PodGroup},
    queue::QueueFormat,
};

use super::world::*;
use crate::{input::WatchEvent, tests::harness::group};

#[test]
fn a_limit_on_one_resource_does_not_hold_up_pods_without_it() {
    let mut world = World::new(&[8], &[("a", limit(2))]);
    world.submit([jobs("a-gpu", 3, 1), jobs("a-cpu", 1, 0)].concat());
    assert_eq!(world.running(["a-gpu", "a-cpu"]), [2, 1]);
    assert_eq!(world.why("a-gpu-02"), "QueueLimit: the queue a has a limit of 2 x/gpu: 0 left, 1 needed");
}

#[test]
fn a_pod_that_fits_no_node_is_neither_use_nor_demand() {
    let mut world = World::new(&[4, 4, 4], &[("a", limit(8))]);
    world.submit(jobs("a-large", 1, 8));
    world.submit(jobs("a-small", 1, 4));
    assert_eq!((world.running(["a-small"]), world.gpus("a")), ([1], [4, 0, 4]));
}

#[test]
fn finished_and_deleted_pods_are_charged_no_more() {
    let mut world = World::new(&[8], &[("a", limit(4))]);
    world.submit([gang("a-first", 4, 4, 1), gang("a-next", 4, 4, 1)].concat());
    assert_eq!(world.running(["a-first", "a-next"]), [4, 0]);
    for name in ["a-first-00", "a-first-01"] {
        world.set(Pod { phase: Phase::Succeeded, ..world.pods[name].clone() });
    }
    world.delete("a-first-02");
    world.set(Pod { terminating: true, ..world.pods["a-first-03"].clone() });
    world.settle();
    assert_eq!((world.running(["a-next"]), world.gpus("a")[0]), ([0], 1));
    world.delete("a-first-03");
    world.settle();
    assert_eq!((world.running(["a-next"]), world.gpus("a")[0]), ([4], 4));
}

#[test]
fn a_limit_is_never_overshot() {
    let mut world = World::new(&[32], &[("a", limit(10)), ("b", limit(2))]);
    world.submit([jobs("a", 1, 9), jobs("b", 4, 1)].concat());
    world.submit(jobs("a-large", 1, 10));
    assert_eq!(world.running(["a", "b"]), [1, 2]);
    world.finish("b", 1);
    assert_eq!((world.running(["b"]), world.reasons()), ([2], "2 QueueLimit".into()));
}

#[test]
fn a_gang_is_charged_whole_or_not_at_all_and_its_surplus_stops_at_the_limit() {
    let mut world = World::new(&[32], &[("a", limit(5))]);
    world.submit(gang("a-large", 6, 6, 1));
    world.submit(gang("a-elastic", 9, 2, 1));
    assert_eq!(world.running(["a-large", "a-elastic"]), [0, 5]);
    world.pass(3600);
    world.finish("a-elastic", 2);
    assert_eq!((world.running(["a-large", "a-elastic"]), world.reasons()), ([0, 5], "8 QueueLimit".into()));
}

#[test]
fn drivers_do_not_fill_the_limit() {
    let mut world = World::new(&[32], &[("a", limit(6))]);
    let member = |index: usize, role: &str, gpus| Pod {
        group: Some(format!("g{index}").into()),
        gang_terms: Some(GangSpec { dialect: Some(Dialect::Volcano), ..GangSpec::default() }.into()),
        ..job(&format!("a-{role}-{index}"), gpus)
    };
    for index in 0..10 {
        let terms = GroupSpec { min_member: 1, min_resources: [(GPU, 3)].into(), ..GroupSpec::default() };
        let group = PodGroup {
            namespace: "ns".into(),
            name: format!("g{index}").into(),
            ..group(Dialect::Volcano, terms)
        };
        world.event(WatchEvent::VolcanoGroup(Event::Updated(InDialect(group))));
    }
    world.submit((0..10).map(|index| member(index, "driver", 1)));
    for first in (0..10).step_by(2) {
        assert_eq!(world.running(["a-driver"]), [2]);
        world.submit([first, first + 1].map(|index| member(index, "executor", 2)));
        assert_eq!((world.running(["a-executor"]), world.gpus("a")[0]), ([2], 6));
        world.finish("a-", 4);
    }
    assert_eq!(world.pods.len(), 0);
}

#[test]
fn only_as_many_pods_are_unschedulable_as_the_limit_could_hold() {
    let mut world =
        World::new(&[0], &[("top", limit(16)), ("a", json!({"parent": "top", "limit": {GPU: 8}}))]);
    world.submit(jobs("a", 5, 8));
    assert_eq!(world.reasons(), "4 QueueLimit, 1 Unschedulable");
    assert_eq!(
        world.why("a-04"),
        "QueueLimit: the queue a has a limit of 8 x/gpu: 0 left, 8 needed, counting its pods that wait for nodes"
    );
    world.delete("a-00");
    world.settle();
    assert_eq!(world.reasons(), "3 QueueLimit, 1 Unschedulable");
    world.queue("a", json!({"parent": "top"}));
    world.settle();
    assert_eq!(world.reasons(), "2 QueueLimit, 2 Unschedulable");
    world.node("new", "a100", 16);
    world.settle();
    assert_eq!(world.reasons(), "2 QueueLimit");
    world.change_node("new", |node| node.unschedulable = true);
    world.finish("a", 1);
    assert_eq!(world.reasons(), "1 QueueLimit, 1 Unschedulable");
    assert!(world.why("a-03").starts_with("Unschedulable: 0/2 nodes fit"), "{}", world.why("a-03"));
}

#[test]
fn a_gangs_members_past_the_limit_are_not_unschedulable() {
    let mut world = World::new(&[0], &[("a", limit(5))]);
    world.submit(gang("a", 20, 2, 1));
    assert_eq!(world.reasons(), "15 QueueLimit, 5 Unschedulable");
    world.queue("a", limit(7));
    world.settle();
    assert_eq!(world.reasons(), "13 QueueLimit, 7 Unschedulable");
}

#[test]
fn the_clusters_size_is_no_limit() {
    let mut world = World::new(&[4], &[("a", guaranteed(2))]);
    world.submit(gang("a", 3, 3, 4));
    assert_eq!(world.reasons(), "3 Unschedulable");
}

#[test]
fn siblings_do_not_use_what_is_reserved() {
    let reserving = json!({"reserved": {GPU: 2}});
    let mut world = World::new(&[9], &[("a", reserving.clone()), ("b", reserving.clone()), ("c", reserving)]);
    world.submit([job("a-0", 4), job("b-0", 4)]);
    assert_eq!(world.running(["a", "b"]), [1, 0]);
    assert!(
        world.why("b-0").starts_with("Unschedulable: other queues have reserved 2 idle x/gpu"),
        "{}",
        world.why("b-0")
    );
    assert_eq!((world.submit(jobs("c", 1, 2)).len(), world.running(["c"])), (0, [1]));
    world.node("new", "a100", 4);
    world.settle();
    assert_eq!(world.running(["b"]), [1]);
}

#[test]
fn a_guarantee_is_taken_back_beside_what_a_third_queue_has_reserved() {
    let mut world =
        World::new(&[4, 4], &[("a", json!({})), ("b", guaranteed(3)), ("c", json!({"reserved": {GPU: 2}}))]);
    world.submit(jobs("a", 10, 1));
    assert_eq!(world.submit(jobs("b", 3, 1)).len(), 3);
    assert_eq!(world.running(["a", "b"]), [3, 3]);
}

#[test]
fn a_starving_gang_keeps_freed_quota() {
    let mut world = World::new(&[32], &[("a", limit(8))]);
    world.submit(jobs("a-first", 8, 1));
    world.submit(gang("a-gang", 8, 8, 1));
    world.submit(jobs("a-later", 20, 1));
    world.finish("a-first", 1);
    assert_eq!(world.running(["a-later"]), [1]);
    world.pass(100);
    world.settle();
    for _ in 0..7 {
        world.finish("a-first", 1);
    }
    assert_eq!(world.running(["a-later", "a-gang"]), [1, 0]);
    world.finish("a-later", 1);
    assert_eq!(world.running(["a-later", "a-gang"]), [0, 8]);
}

#[test]
fn fractions_fit_exactly() {
    let mut world = World::new(&[0], &[("a", json!({"limit": {"cpu": 0.3}}))]);
    let asking = |name, cpu| with_spec(jobs(name, 1, 0), |spec| spec.requests = [("cpu", cpu)].into());
    world.submit([asking("a-1", 100), asking("a-2", 200), asking("a-3", 1)].concat());
    assert_eq!(world.running(["a-1", "a-2", "a-3"]), [1, 1, 0]);
}

#[test]
fn a_lowered_limit_evicts_nobody_and_its_excess_goes_to_any_claim() {
    let mut world = World::new(&[8], &[("a", guaranteed(8)), ("b", json!({}))]);
    world.submit(jobs("a", 10, 1));
    world.queue("a", json!({"guaranteed": {GPU: 4}, "limit": {GPU: 4}}));
    assert_eq!((world.finish("a", 1).len(), world.running(["a"])), (0, [7]));
    assert_eq!((world.submit(jobs("b", 8, 1)).len(), world.running(["a", "b"])), (3, [4, 4]));
}

#[test]
fn priority_preempts_within_a_queue_to_get_under_its_limit() {
    let mut world = World::new(&[1, 1, 1, 2, 8], &[("a", limit(5))]);
    world.submit([jobs("a-small", 3, 1), jobs("a-large", 1, 2)].concat());
    let victims = world.submit(with_priority(9, jobs("a-high", 1, 3)));
    assert_eq!((world.running(["a-high"]), world.gpus("a")[0]), ([1], 5), "{victims:?}");
    assert!(victims.len() <= 3, "{victims:?}");
}

#[test]
fn pods_that_opt_out_of_preemption_must_fit_in_kais_quota() {
    let mut world = World::new(&[8], &[]);
    let (gpu, other) = (json!({"quota": 0, "limit": -1}), json!({"quota": 2, "limit": -1}));
    let spec = json!({"resources": {"gpu": gpu, "cpu": other, "memory": other}});
    world.object(json!({"apiVersion": "scheduling.run.ai/v2", "metadata": {"name": "k"}, "spec": spec}));
    let mut pods = jobs("k", 6, 0);
    for (index, pod) in pods.iter_mut().enumerate() {
        pod.queue_names[0].format = QueueFormat::Kai;
        pod.protections.extend((index < 3).then(|| Preemptibility::NonPreemptible.protection(0)));
    }
    world.submit(pods);
    assert_eq!(world.running(["k"]), [5]);
    assert!(
        world.why("k-02").contains("must fit in the queue kai/k's guarantee of 2m cpu"),
        "{}",
        world.why("k-02")
    );
}

#[test]
fn a_backlog_that_is_over_its_limit_costs_one_decision_for_each_pod_that_starts() {
    let mut world = World::new(&[64], &[("a", limit(4))]);
    world.submit(jobs("a", 90, 1));
    let before = world.decisions;
    for _ in 0..10 {
        world.finish("a", 1);
    }
    assert_eq!((world.decisions - before, world.running(["a"])), (10, [4]));
}

#[test]
fn a_former_leaders_late_bind_past_a_limit_is_evicted() {
    let mut world = World::new(&[8], &[("a", limit(1))]);
    world.submit(jobs("a", 2, 1));
    let late = Pod {
        node: Some("n0".into()),
        term: Some(0),
        charged_queue: Some("a".into()),
        ..world.pods["a-01"].clone()
    };
    world.set(late);
    assert_eq!(world.settle(), ["a-01"]);
}

#[test]
fn a_reserved_amount_that_the_cluster_has_shrunk_below_is_still_guaranteed() {
    let mut world =
        World::with(Default::default(), &[8, 8], &[("a", json!({"reserved": {GPU: 12}})), ("b", json!({}))]);
    world.change_node("n1", |node| node.unschedulable = true);
    world.submit(jobs("b", 8, 1));
    world.submit(jobs("a", 12, 1));
    assert_eq!(world.running(["a", "b"]), [8, 0]);
}

#[test]
fn nothing_is_reserved_beyond_a_parents_limit() {
    let reserving = json!({"parent": "top", "reserved": {GPU: 6}});
    let mut world =
        World::new(&[16], &[("top", limit(4)), ("a", reserving.clone()), ("c", reserving), ("b", json!({}))]);
    world.submit(jobs("b", 16, 1));
    assert_eq!((world.submit(jobs("a", 9, 1)).len(), world.running(["a", "b"])), (0, [4, 12]));
}

#[test]
fn a_reserved_amount_is_kept_as_soon_as_the_cluster_has_grown_to_it() {
    let queues = [("a", json!({"reserved": {GPU: 6}})), ("b", json!({}))];
    let mut world = World::with(Default::default(), &[4], &queues);
    world.submit(jobs("b", 12, 1));
    world.node("new", "a100", 8);
    world.settle();
    assert_eq!(world.running(["b"]), [6]);
}

#[test]
fn a_queues_terminating_pods_use_its_reserved_amount_and_leave_it_no_other_queues() {
    let reserving = json!({"reserved": {GPU: 4}});
    let mut world = World::new(&[8], &[("a", reserving.clone()), ("b", reserving)]);
    world.submit(jobs("a-old", 1, 4));
    world.set(Pod { terminating: true, ..world.pods["a-old-00"].clone() });
    world.submit(jobs("a-new", 1, 4));
    assert_eq!(world.running(["a-new"]), [0]);
    world.finish("a-old", 1);
    assert_eq!(world.running(["a-new"]), [1]);
}

#[test]
fn what_a_limit_has_left_goes_to_the_most_urgent_pod_whichever_node_was_freed() {
    let mut world = World::new(&[2], &[("a", limit(2))]);
    world.node("h", "h100", 2);
    world.submit(on_model("a100", jobs("a-running", 2, 1)));
    world.submit(on_model("h100", jobs("a-older", 1, 1)));
    world.submit(on_model("a100", jobs("a-younger", 1, 1)));
    world.finish("a-running", 1);
    assert_eq!(world.running(["a-older", "a-younger"]), [1, 0]);
}

#[test]
fn a_pod_does_not_start_only_to_be_preempted_for_its_queues_limit() {
    let mut world = World::new(&[8; 4], &[("a", limit(16))]);
    world.submit([with_priority(9, jobs("a-top", 3, 4)), jobs("a-low", 2, 4)].concat());
    assert_eq!(world.submit(with_priority(9, jobs("a-large", 1, 8))).len(), 0);
    world.delete("a-top-00");
    assert_eq!(world.settle(), ["a-low-00"]);
}
