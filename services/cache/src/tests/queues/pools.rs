use serde_json::{Value, json};

use super::world::*;

fn on_h100(amount: &str, gpus: i64) -> Value {
    json!({"pools": [{"name": "h100", "nodeSelector": {"model": "h100"}, amount: {GPU: gpus}}]})
}

fn world(queues: &[(&str, Value)]) -> World {
    let mut world = World::new(&[4], queues);
    world.node("h", "h100", 4);
    world
}

fn on_h(world: &World, prefix: &str) -> usize {
    world.pods.values().filter(|pod| pod.name.starts_with(prefix) && pod.node.as_deref() == Some("h")).count()
}

#[test]
fn a_borrower_of_other_nodes_loses_nothing() {
    let mut world = world(&[("a", guaranteed(8)), ("b", json!({}))]);
    world.submit([on_model("a100", jobs("b", 4, 1)), on_model("h100", jobs("a", 4, 1))].concat());
    assert_eq!(world.submit(on_model("h100", jobs("a-more", 2, 1))).len(), 0);
}

#[test]
fn a_guarantee_on_a_pool_is_taken_back_there_and_before_one_on_the_cluster() {
    for selects in [true, false] {
        let mut world =
            World::with(Default::default(), &[4], &[("a", on_h100("guaranteed", 2)), ("b", guaranteed(8))]);
        world.node("h", "h100", 4);
        world.submit(jobs("b", 8, 1));
        let victims = world.submit(if selects { on_model("h100", jobs("a", 4, 1)) } else { jobs("a", 4, 1) });
        assert_eq!((victims.len(), on_h(&world, "a"), world.running(["a", "b"])), (2, 2, [2, 6]));
    }
}

#[test]
fn a_limit_on_a_pool_sends_the_rest_of_a_gang_elsewhere() {
    let mut world = world(&[("a", on_h100("limit", 1))]);
    world.submit(gang("a", 6, 6, 1));
    assert_eq!(world.running(["a"]), [0]);
    world.submit(gang("a-less", 5, 5, 1));
    assert_eq!((world.running(["a"]), on_h(&world, "a")), ([5], 1));
}

#[test]
fn a_pod_that_needs_a_pool_waits_for_its_limit_there() {
    let mut world = world(&[("a", on_h100("limit", 2))]);
    world.submit(on_model("h100", jobs("a", 4, 1)));
    assert_eq!(
        world.why("a-03"),
        "QueueLimit: the queue a has a limit of 2 x/gpu{model=h100}: 0 left, 1 needed"
    );
    world.finish("a", 1);
    assert_eq!(world.running(["a"]), [2]);
    // The use follows the node's labels.
    world.change_node("h", |node| node.labels = [("model".into(), "a100".into())].into());
    world.change_node("n0", |node| node.labels = [("model".into(), "h100".into())].into());
    world.settle();
    assert_eq!(world.running(["a"]), [3]);
}

#[test]
fn a_pod_that_could_go_anywhere_is_tried_again_when_its_limit_on_a_pool_has_enough_left() {
    let mut world = world(&[("a", on_h100("limit", 1)), ("b", guaranteed(4))]);
    world.node("h2", "h100", 4);
    world.submit([on_model("a100", jobs("b", 4, 1)), jobs("a", 2, 1)].concat());
    let node = world.pods["a-00"].node.clone().unwrap();
    world.change_node(&node, |node| node.unschedulable = true);
    world.finish("a", 1);
    assert_eq!(world.running(["a"]), [1]);
}

#[test]
fn what_is_reserved_on_a_pool_is_not_lent() {
    let mut world = world(&[("a", on_h100("reserved", 3)), ("b", json!({}))]);
    world.submit(jobs("b", 8, 1));
    assert_eq!((world.running(["b"]), on_h(&world, "b")), ([5], 1));
    assert_eq!((world.submit(on_model("h100", jobs("a", 3, 1))).len(), world.running(["a"])), (0, [3]));
}

#[test]
fn a_preemptor_keeps_what_its_victims_leave_of_a_limit_on_a_pool() {
    let mut world = World::new(&[], &[("a", on_h100("limit", 4))]);
    world.node("h", "h100", 8);
    world.node("h2", "h100", 8);
    world.submit(jobs("a-low", 4, 1));
    assert_eq!(world.submit(with_priority(9, jobs("a-high", 1, 4))).len(), 4);
    assert_eq!(world.running(["a-low", "a-high"]), [0, 1]);
}

#[test]
fn one_member_on_a_guaranteed_pool_does_not_protect_a_gang_elsewhere() {
    let mut world = world(&[("a", on_h100("guaranteed", 4)), ("b", guaranteed(4))]);
    world.submit(gang("a", 2, 2, 4));
    assert_eq!((world.submit(on_model("a100", jobs("b", 1, 4))).len(), world.running(["b"])), (2, [1]));
}

#[test]
fn a_pod_that_takes_back_on_a_pool_goes_there() {
    let queues = [("a", on_h100("guaranteed", 2)), ("b", json!({})), ("c", json!({"reserved": {GPU: 4}}))];
    let mut world = World::with(Default::default(), &[4], &queues);
    world.node("h", "h100", 4);
    world.submit(on_model("h100", jobs("b", 4, 1)));
    // Both fit the other node, which is idle only for the sake of c.
    assert_eq!(world.submit(on_model("a100", jobs("a-elsewhere", 1, 1))).len(), 0);
    assert_eq!((world.submit(jobs("a", 1, 1)).len(), on_h(&world, "a")), (1, 1));
}

#[test]
fn a_node_that_was_idle_for_a_reserved_amount_is_lent_once_its_queue_uses_that_elsewhere() {
    let queues = [("a", on_h100("reserved", 1)), ("b", json!({})), ("c", json!({}))];
    let mut world = World::with(Default::default(), &[], &queues);
    world.node("h", "h100", 1);
    world.node("large", "h100", 2);
    world.change_node("h", |node| {
        node.labels = [("model".into(), "h100".into()), ("small".into(), "".into())].into()
    });
    let on_small = |pods| with_spec(pods, |spec| spec.node_selector = [("small".into(), "".into())].into());
    world.submit(on_small(jobs("c", 1, 1)));
    world.submit(jobs("b", 1, 2));
    assert_eq!(world.running(["b", "c"]), [0, 1]);
    // The queue's pod takes the place of c's at once, so no capacity is ever left free.
    assert_eq!(world.submit(on_small(jobs("a", 1, 1))), ["c-00"]);
    assert_eq!(world.running(["a", "b"]), [1, 1]);
}
