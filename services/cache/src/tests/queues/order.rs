use serde_json::json;
use ullage_model::QueuePreemption;

use super::world::*;

#[test]
fn gangs_that_are_larger_than_their_shares_run_one_after_the_other() {
    for [older, younger] in [["a", "b"], ["b", "a"]] {
        let mut world = World::new(&[3], &[("a", json!({})), ("b", json!({}))]);
        world.submit(gang(older, 2, 2, 1));
        assert_eq!(
            (world.submit(gang(younger, 2, 2, 1)).len(), world.running([older, younger])),
            (0, [2, 0])
        );
        world.finish(older, 2);
        assert_eq!(world.running([younger]), [2]);
    }
}

fn example() -> World {
    let queue = |gpus: i64, weight: u8| json!({"guaranteed": {GPU: gpus}, "weight": weight});
    World::with(
        QueuePreemption::Off,
        &[10; 10],
        &[("a", queue(30, 1)), ("b", queue(20, 1)), ("c", queue(10, 2)), ("d", json!({}))],
    )
}

#[test]
fn a_burst_is_placed_by_shares_whatever_its_priorities() {
    let mut world = example();
    world.submit([with_priority(9, jobs("a", 100, 1)), jobs("b", 10, 1), jobs("c", 100, 1)].concat());
    assert_eq!(world.running(["a", "b", "c"]), [47, 10, 43]);
    assert_eq!(["a", "b", "c"].map(|key| world.gpus(key)), [[47, 53, 47], [10, 0, 10], [43, 57, 43]]);
}

#[test]
fn freed_capacity_goes_by_shares_whether_it_comes_by_the_pod_or_all_at_once() {
    for at_once in [1, 20, 100] {
        let mut world = example();
        world.submit(jobs("d", 100, 1));
        world.submit(with_priority(9, jobs("a", 100, 1)));
        world.submit([jobs("b", 10, 1), jobs("c", 100, 1)].concat());
        for _ in 0..100 / at_once {
            world.finish("d", at_once);
        }
        assert_eq!(world.running(["a", "b", "c"]), [47, 10, 43], "{at_once} at once");
    }
}

#[test]
fn an_elastic_gang_goes_past_its_share_only_once_others_have_had_theirs() {
    for (others, running) in [(12, [6, 6]), (2, [10, 2])] {
        let mut world = World::with(QueuePreemption::Off, &[12], &[("a", json!({})), ("b", json!({}))]);
        world.submit([gang("a", 12, 2, 1), jobs("b", others, 1)].concat());
        assert_eq!(world.running(["a", "b"]), running);
    }
}

#[test]
fn a_department_with_many_teams_gets_no_more_than_one_with_few() {
    let below = |parent: &str| json!({"parent": parent});
    let queues = [
        ("x", json!({})),
        ("y", json!({})),
        ("a", below("x")),
        ("b", below("x")),
        ("c", below("x")),
        ("d", below("y")),
    ];
    let mut world = World::with(QueuePreemption::Off, &[12], &queues);
    world.submit(["a", "b", "c", "d"].map(|queue| jobs(queue, 12, 1)).concat());
    assert_eq!(world.running(["a", "b", "c", "d"]), [2, 2, 2, 6]);
}

#[test]
fn within_a_queue_priority_goes_first_although_a_smaller_pod_would_stay_within_the_guarantee() {
    let mut world = World::with(QueuePreemption::Off, &[4], &[("a", guaranteed(1)), ("b", json!({}))]);
    world.submit(jobs("b", 1, 4));
    world.submit([jobs("a-low", 1, 1), with_priority(9, jobs("a-high", 1, 4))].concat());
    assert_eq!((world.finish("b", 1).len(), world.running(["a-low", "a-high"])), (0, [0, 1]));
}

#[test]
fn guarantees_shrink_with_the_cluster_and_scheduling_goes_on() {
    let mut world = World::new(&[8; 4], &[("a", guaranteed(24)), ("b", guaranteed(8))]);
    world.change_node("n3", |node| node.unschedulable = true);
    world.submit([jobs("a", 40, 1), jobs("b", 40, 1)].concat());
    assert_eq!(world.running(["a", "b"]), [18, 6]);
    assert_eq!(
        world.status("b").warnings,
        [
            "the top queues' guarantees add up to more than the cluster has (x/gpu 32), and shrink in proportion"
        ]
    );
}

#[test]
fn reserved_amounts_that_add_up_to_more_than_the_cluster_have_a_warning() {
    let reserving = json!({"reserved": {GPU: 6}});
    let mut world = World::new(&[8], &[("a", reserving.clone()), ("b", reserving)]);
    world.settle();
    assert!(world.status("a").warnings.concat().contains("add up to more than the cluster has (x/gpu 12)"));
}

#[test]
fn amounts_past_the_clusters_size_cost_other_queues_nothing() {
    for mistake in [guaranteed(8000), json!({"reserved": {GPU: 8000}})] {
        let mut world = World::new(&[8], &[("a", mistake), ("b", guaranteed(3))]);
        world.submit(jobs("b-first", 2, 1));
        world.submit(jobs("a", 20, 1));
        world.submit(jobs("b", 9, 1));
        assert!(world.running(["b"])[0] >= 3, "{:?}", world.running(["a", "b"]));
        assert!(world.status("a").warnings[0].contains("more than the cluster has (x/gpu 8000)"));
        assert!(world.why("a-19").ends_with("the queue a is promised more than the cluster has"));
    }
}

#[test]
fn a_queue_in_a_better_standing_may_use_a_starving_gangs_reservation() {
    let mut world = World::with(QueuePreemption::Off, &[8], &[("a", json!({})), ("b", guaranteed(1))]);
    world.submit(jobs("a-first", 8, 1));
    world.submit(gang("a-gang", 8, 8, 1));
    world.pass(100);
    world.submit(jobs("a-later", 4, 1));
    world.finish("a-first", 2);
    world.submit(with_priority(-9, jobs("b", 1, 1)));
    assert_eq!(world.running(["a-later", "b"]), [0, 1]);
}
