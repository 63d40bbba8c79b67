use serde_json::json;
use ullage_k8s::{Event, Pod, Preemptibility};
use ullage_model::{Budget, LabelSelector, QueuePreemption, Taint, TaintEffect, Toleration};

use super::world::*;
use crate::input::WatchEvent;

const NOBODY: [&str; 0] = [];

#[test]
fn two_elastic_gangs_share_an_odd_cluster_without_a_loop() {
    let mut world = World::new(&[11], &[("a", guaranteed(5)), ("b", guaranteed(5))]);
    world.submit(gang("a", 5, 2, 2));
    assert_eq!(world.submit(gang("b", 5, 2, 2)).len(), 2);
    world.pass(7200);
    assert_eq!((world.settle().len(), world.running(["a", "b"])), (0, [3, 2]));
}

#[test]
fn a_victims_replacement_does_not_get_the_capacity_back_whatever_its_priority() {
    let mut world = World::new(&[8], &[("a", guaranteed(3)), ("b", guaranteed(5))]);
    world.submit([with_priority(1000, jobs("a", 1, 4)), jobs("b-small", 1, 1)].concat());
    assert_eq!(world.submit(jobs("b-large", 1, 4)), ["a-00"]);
    assert_eq!(world.running(["a", "b"]), [0, 2]);
}

#[test]
fn a_plan_is_not_made_fair_by_the_preemptors_own_pods() {
    let mut world =
        World::with(QueuePreemption::Guaranteed, &[1, 4], &[("a", guaranteed(4)), ("b", json!({}))]);
    world.submit(jobs("b", 1, 4));
    world.submit(jobs("a-low", 1, 1));
    assert_eq!(world.submit(with_priority(9, jobs("a-high", 1, 4))), NOBODY);
    assert_eq!(world.finish("a-low", 1), ["b-00"]);
}

#[test]
fn only_as_many_members_go_as_are_needed() {
    let mut world = World::new(&[11], &[("a", guaranteed(1)), ("b", guaranteed(1))]);
    world.submit(gang("a", 11, 1, 1));
    assert_eq!(world.submit(jobs("b", 1, 1)).len(), 1);
}

#[test]
fn a_private_pool_is_filled_whatever_the_shares_and_is_not_taken_back() {
    let mut world = World::new(&[4, 4], &[("a", json!({"weight": 10})), ("b", json!({"weight": 10_000}))]);
    let taint = Taint { key: "a".into(), value: "".into(), effect: TaintEffect::NoSchedule };
    world.change_node("n0", |node| node.taints = vec![taint]);
    world.submit(jobs("b", 20, 1));
    let tolerant = |spec: &mut ullage_model::SchedulingSpec| {
        spec.tolerations = vec![Toleration { key: "a".into(), value: None, effect: None }];
    };
    assert_eq!(world.submit(with_spec(jobs("a", 4, 1), tolerant)), NOBODY);
    assert_eq!((world.running(["a", "b"]), world.gpus("a")[2]), ([4, 4], 0));
}

#[test]
fn a_guarantee_is_taken_back_when_guarantees_add_up_to_the_cluster() {
    let mut world = World::new(&[5], &[("a", guaranteed(4)), ("b", guaranteed(1))]);
    world.submit(jobs("a", 5, 1));
    assert_eq!(world.submit(jobs("b", 1, 1)).len(), 1);
}

#[test]
fn the_flag_says_how_much_is_taken_back() {
    use QueuePreemption::*;
    for (preemption, running) in [(Share, [8, 8]), (Guaranteed, [14, 2]), (Off, [16, 0])] {
        let mut world = World::with(preemption, &[8, 8], &[("a", guaranteed(2)), ("b", guaranteed(2))]);
        world.submit(jobs("a", 16, 1));
        assert_eq!(world.submit(jobs("b", 16, 1)).len(), running[1]);
        assert_eq!((world.running(["a", "b"]), world.gpus("b")[2]), (running, 8));
    }
}

#[test]
fn nothing_is_evicted_for_a_pod_that_fragments_cannot_make_fit() {
    let mut world = World::new(&[8; 4], &[("a", json!({})), ("b", guaranteed(9))]);
    let protections = vec![Preemptibility::NonPreemptible.protection(0)];
    for (index, pod) in jobs("a", 32, 1).into_iter().enumerate() {
        let protections = if index % 8 < 6 { protections.clone() } else { Vec::new() };
        world.set(Pod { node: Some(format!("n{}", index / 8).into()), protections, ..pod });
    }
    assert_eq!(world.submit(jobs("b-large", 1, 8)), NOBODY);
    assert_eq!(
        world.why("b-large-00"),
        "Unschedulable: 0/4 nodes fit: 4 insufficient x/gpu; its queue may take capacity back, but what other queues can \
         lose would not make it fit; a borrowing pod stays because it is protected from preemption"
    );
    assert_eq!(world.submit(jobs("b-small", 1, 1)).len(), 1);
    let decisions = world.decisions;
    world.pass(3600);
    assert_eq!((world.settle().len(), world.decisions), (0, decisions));
}

#[test]
fn a_borrower_has_its_minimum_run_time_also_under_a_new_leader_and_older_ones_go_first() {
    let queues =
        [("top", json!({"minRuntime": "60s"})), ("a", json!({"parent": "top"})), ("b", guaranteed(2))];
    let mut world = World::new(&[2], &queues);
    world.submit(jobs("a-old", 1, 1));
    world.pass(100);
    world.submit(jobs("a-new", 1, 1));
    assert_eq!(world.submit(jobs("b", 2, 1)), ["a-old-00"]);
    assert!(
        world.why("b-01").contains("it has not had its queue's minimum run time"),
        "{}",
        world.why("b-01")
    );
    world.fail_over();
    assert_eq!(world.settle(), NOBODY);
    world.pass(60);
    assert_eq!(world.settle(), ["a-new-00"]);
}

#[test]
fn a_queue_that_is_over_evicts_nobody_whatever_its_priority() {
    let mut world = World::new(&[8, 8], &[("a", guaranteed(4)), ("b", guaranteed(12))]);
    world.submit([jobs("a", 4, 1), jobs("b", 12, 1)].concat());
    assert_eq!(world.submit(with_priority(1000, jobs("a-urgent", 1, 8))), NOBODY);
    assert_eq!(world.submit(with_priority(1000, jobs("a-small", 1, 1))).len(), 1);
    assert_eq!(world.running(["a", "a-small", "b"]), [4, 1, 12]);
}

#[test]
fn the_queue_that_is_furthest_over_loses_first_and_its_lowest_priority() {
    let mut world = World::new(&[12], &[("a", guaranteed(4)), ("b", guaranteed(2)), ("c", guaranteed(6))]);
    world.submit(
        [jobs("a", 5, 1), with_priority(5, jobs("b-high", 6, 1)), with_priority(4, jobs("b-low", 1, 1))]
            .concat(),
    );
    assert_eq!(world.submit(jobs("c-first", 1, 1)), ["b-low-00"]);
    world.submit(jobs("c", 9, 1));
    assert_eq!(world.running(["a", "b", "c"]), [4, 2, 6]);
}

#[test]
fn a_gang_goes_whole_for_a_guarantee_but_not_to_below_its_own_for_a_share() {
    let mut world = World::new(&[8], &[("a", guaranteed(2)), ("b", json!({})), ("c", guaranteed(1))]);
    world.submit(gang("a", 4, 4, 2));
    assert_eq!(world.submit(jobs("b", 1, 1)), NOBODY);
    assert_eq!(world.submit(jobs("c", 1, 1)).len(), 4);
    assert_eq!(world.running(["a", "b", "c"]), [0, 1, 1]);
}

#[test]
fn a_budget_and_an_unreclaimable_queue_hold() {
    let mut world = World::new(&[4], &[("a", json!({})), ("b", guaranteed(4))]);
    let spec = json!({"reclaimable": false});
    world.object(
        json!({"apiVersion": "scheduling.volcano.sh/v1beta1", "metadata": {"name": "v"}, "spec": spec}),
    );
    let mut kept = jobs("v", 2, 1);
    kept.iter_mut().for_each(|pod| pod.queue_names[0].format = ullage_k8s::queue::QueueFormat::Volcano);
    let budget = |allowed| {
        let model = Some(Budget { selector: LabelSelector::default(), allowed });
        WatchEvent::Budget(Event::Updated(ullage_k8s::Budget {
            key: "ns/all".into(),
            model,
            ..Default::default()
        }))
    };
    world.event(budget(0));
    world.submit([kept, jobs("a", 2, 1)].concat());
    assert_eq!(world.submit(jobs("b", 4, 1)), NOBODY);
    world.event(budget(9));
    assert_eq!(world.settle(), ["a-00", "a-01"]);
    assert_eq!(world.running(["v", "b"]), [2, 2]);
}

#[test]
fn departments_are_compared_before_their_teams() {
    let team = |parent: &str, gpus: i64| json!({"parent": parent, "guaranteed": {GPU: gpus}});
    let queues =
        [("x", json!({})), ("y", json!({})), ("a", team("x", 2)), ("b", team("x", 4)), ("c", team("y", 4))];
    let mut world = World::with(QueuePreemption::Guaranteed, &[10], &queues);
    world.submit(jobs("c", 12, 1));
    // The team borrows what its sibling leaves of their department's guarantee.
    world.submit(jobs("a", 12, 1));
    assert_eq!(world.running(["a", "b", "c"]), [6, 0, 4]);
    world.submit(jobs("b", 12, 1));
    assert_eq!(world.running(["a", "b", "c"]), [2, 4, 4]);
}

#[test]
fn a_guarantee_is_taken_back_from_a_sibling_that_has_the_parents_limit_although_nodes_are_free() {
    let queues = [
        ("top", limit(4)),
        ("a", json!({"parent": "top"})),
        ("b", json!({"parent": "top", "guaranteed": {GPU: 3}})),
        ("c", json!({})),
    ];
    for nodes in [&[2, 2, 8][..], &[2, 2, 2]] {
        let mut world = World::new(nodes, &queues);
        world.submit([jobs("a", 4, 1), jobs("c", 2, 1)].concat());
        let victims = world.submit(gang("b", 3, 3, 1));
        assert_eq!((victims.len(), world.running(["a", "b", "c"])), (3, [1, 3, 2]), "{victims:?}");
    }
}

#[test]
fn pods_that_wait_for_each_others_victims_do_not_pause_their_queue() {
    let mut world = World::new(&[4, 4], &[("a", json!({})), ("b", guaranteed(8))]);
    world.submit(jobs("a", 8, 1));
    for pod in jobs("b", 4, 1) {
        world.set(pod);
    }
    world.pass(0);
    world.decide();
    for eviction in std::mem::take(&mut world.cache.evictions) {
        world.delete(&eviction.pod.uid);
        world.pass(0);
        world.decide();
        world.decide();
    }
    assert!(world.cache.metrics().decisions.get("preempting") >= 6, "some pods must have planned twice");
    world.submit(jobs("b-later", 4, 1));
    assert_eq!(world.running(["a", "b"]), [0, 8]);
}

#[test]
fn priority_and_taking_back_do_not_undo_each_other_for_ever() {
    // Each queue's large pod preempts its own small one, and the other queue's small one then takes the node back.
    let mut world = World::new(&[8], &[("a", guaranteed(5)), ("b", guaranteed(5))]);
    world.node("other", "h100", 2);
    let pods = |queue: &str| {
        [jobs(&format!("{queue}-low"), 1, 5), with_priority(9, jobs(&format!("{queue}-high"), 1, 8))]
    };
    let victims = world.submit([pods("a"), pods("b")].concat().concat());
    assert!((4..12).contains(&victims.len()), "{victims:?}");
    assert!(
        world
            .pods
            .values()
            .filter_map(|it| it.unscheduled.as_ref())
            .any(|it| it.message.contains("takes nothing back for now"))
    );
    for _ in 0..5 {
        world.pass(7200);
        assert_eq!(world.settle(), NOBODY);
    }
    world.submit(jobs("a-cpu", 1, 0));
    assert!(!world.finish("a-cpu", 1).is_empty(), "the pause ends once something else has changed");
}

#[test]
fn a_guarantee_of_cpu_is_no_claim_on_gpus() {
    for of_cpu in [json!({"cpu": 1}), json!({"cpu": 1, GPU: 0})] {
        let queues = [("a", json!({"guaranteed": of_cpu})), ("b", guaranteed(4)), ("c", json!({}))];
        let mut world = World::with(QueuePreemption::Guaranteed, &[8], &queues);
        world.submit([jobs("a", 4, 1), jobs("c", 4, 1)].concat());
        assert_eq!(world.submit(jobs("a-more", 4, 1)), NOBODY);
        world.finish("c", 4);
        assert_eq!((world.submit(jobs("b", 4, 1)).len(), world.running(["a", "b"])), (4, [4, 4]));
    }
}

#[test]
fn a_departments_guarantee_holds_although_its_teams_shares_are_too_small_for_their_pods() {
    let below = json!({"parent": "top"});
    let mut world = World::new(
        &[8, 8],
        &[("top", guaranteed(8)), ("x", below.clone()), ("y", below), ("b", guaranteed(8))],
    );
    world.submit(jobs("b", 2, 8));
    assert_eq!(world.submit([job("x-0", 8), job("y-0", 8)]).len(), 1);
    assert_eq!(world.running(["x", "y", "b"]), [1, 0, 1]);
}

#[test]
fn preemption_by_priority_does_not_pause_a_guarantee() {
    let mut world = World::new(&[8], &[("a", json!({})), ("b", guaranteed(8))]);
    world.submit(jobs("a", 8, 1));
    world.submit(jobs("b-low", 8, 1));
    assert_eq!(world.submit(with_priority(9, jobs("b-high", 8, 1))).len(), 8);
    for uid in Vec::from_iter(world.pods.keys().filter(|uid| uid.starts_with("b-")).cloned()) {
        world.delete(&uid);
    }
    world.settle();
    assert_eq!(world.submit(jobs("b", 8, 1)).len(), 8);
}

#[test]
fn a_pod_that_waits_for_a_deleted_queues_pods_says_so() {
    let mut world = World::new(&[1], &[("a", json!({})), ("b", guaranteed(1))]);
    world.submit(jobs("a", 1, 1));
    world.delete_queue("a");
    assert_eq!(world.submit(jobs("b", 1, 1)), NOBODY);
    assert!(world.why("b-00").contains("stays because its queue does not exist"), "{}", world.why("b-00"));
}

#[test]
fn a_gang_that_must_go_whole_spares_the_pods_that_were_chosen_before_it() {
    let mut world = World::new(&[8; 6], &[("a", json!({})), ("b", guaranteed(24))]);
    world.submit(gang("a-gang", 4, 4, 8));
    world.submit(jobs("a-lone", 4, 4));
    assert_eq!(world.submit(gang("b", 3, 3, 8)), ["a-gang-00", "a-gang-01", "a-gang-02", "a-gang-03"]);
}

#[test]
fn a_lone_pod_goes_for_a_limit_before_a_younger_gang() {
    let team = json!({"parent": "top", "guaranteed": {GPU: 16}});
    let mut world = World::new(&[8; 8], &[("top", limit(32)), ("a", team.clone()), ("b", team)]);
    world.submit(jobs("b-lone", 1, 8));
    world.submit(gang("b-gang", 3, 3, 8));
    assert_eq!(world.submit(jobs("a", 1, 8)), ["b-lone-00"]);
}

#[test]
fn the_borrower_that_loses_the_least_work_goes_whichever_node_it_is_on() {
    let mut world = World::new(&[1, 1, 1], &[("a", json!({})), ("b", guaranteed(1))]);
    // The oldest pod waits for its node, and is the last to start.
    world.submit(on_model("h100", jobs("a-waited", 1, 1)));
    world.submit(jobs("a-started", 3, 1));
    world.pass(3600);
    world.node("n3", "h100", 1);
    world.settle();
    assert_eq!(world.submit(jobs("b", 1, 1)), ["a-waited-00"]);
}

#[test]
fn a_small_old_borrower_goes_before_a_large_one_that_would_lose_more() {
    for (minutes, victim) in [(120, "a-small-00"), (6000, "a-large-00")] {
        let mut world = World::new(&[8, 8], &[("a", json!({})), ("b", guaranteed(1)), ("c", guaranteed(7))]);
        world.submit([jobs("a-small", 1, 1), jobs("c", 1, 7)].concat());
        world.pass(60 * minutes);
        world.submit(jobs("a-large", 1, 8));
        world.pass(3600);
        assert_eq!(world.submit(jobs("b", 1, 1)), [victim]);
    }
}

#[test]
fn several_young_borrowers_go_before_one_old_one_on_their_node() {
    let mut world = World::new(&[8], &[("a", json!({})), ("b", guaranteed(4))]);
    world.submit(jobs("a-old", 1, 4));
    world.pass(3600);
    world.submit(jobs("a-young", 4, 1));
    assert_eq!((world.submit(jobs("b", 1, 4)).len(), world.running(["a-old", "b"])), (4, [1, 1]));
}
