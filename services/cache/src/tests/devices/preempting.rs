//! Priorities and queues on a cluster whose devices are all taken.

use serde_json::json;

use super::{objects::*, world::World};

#[test]
fn a_preemptor_evicts_the_holder_of_the_device_that_it_selects_and_nobody_else_gets_it() {
    let mut world = World::new([gpus(4), gpus(1)]);
    world.submit(jobs("low", 5, one()));
    let holder = world.running().into_iter().find(|pod| world.devices(pod) == ["n0/g2"]).unwrap();
    world.submit(jobs("waiting", 3, one()));
    (world.victims_go, world.clears_claims) = (false, false);
    world.submit(at_priority(5, job("high", selecting("device.attributes['gpu.x'].index == 2"))));
    assert_eq!(world.victims, [&*holder]);
    assert!(world.why("high").contains("waiting for 1 preempted pod"), "a terminating pod keeps its device");
    world.finish(&holder);
    assert_eq!((world.running().len(), world.victims.len()), (4, 1), "the claim is not cleared yet");
    world.clears_claims = true;
    world.settle();
    assert_eq!((world.devices("high"), world.victims.len()), (vec!["n0/g2".into()], 1));
}

#[test]
fn a_nominated_pod_keeps_its_device_although_the_node_has_another_free() {
    let mut world = World::new([gpus(2)]);
    let first = || selecting("device.attributes['gpu.x'].index == 0");
    world.submit(job("low", first()));
    world.victims_go = false;
    let large = json!({"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": "63"}}}]}});
    world.submit([with(pod("filler", &[]), large.clone())]);
    world.submit(at_priority(5, pods_with(large, job("high", first()))));
    world.submit(pods_with(json!({"spec": {"containers": [{"name": "main"}]}}), job("rival", first())));
    world.finish("low");
    assert_eq!(world.running(), ["filler"]);
    world.finish("filler");
    assert_eq!(world.running(), ["high"]);
}

#[test]
fn nobody_is_evicted_for_devices_that_are_about_to_be_cleared_or_that_would_not_match() {
    let mut world = World::new([gpus(2)]);
    world.submit(jobs("low", 2, one()));
    world.submit(at_priority(5, job("picky", selecting("device.attributes['gpu.x'].index == 9"))));
    world.clears_claims = false;
    world.api.delete("Pod", "low0");
    world.add(at_priority(5, job("high", one())));
    for _ in 0..5 {
        world.step(1);
    }
    assert!(world.why("high").contains("waiting for Kubernetes to clear the ResourceClaims"));
    world.clears_claims = true;
    world.settle();
    assert_eq!((world.running(), &world.victims[..]), (vec!["high".into(), "low1".into()], &[][..]));
}

#[test]
fn a_shared_claim_counts_once_and_is_freed_only_if_all_its_users_go() {
    let mut world = World::new([gpus(1)]);
    world.submit([
        claim("c", one()),
        pod("a", &["c"]),
        with(pod("b", &["c"]), json!({"spec": {"priority": 5}})),
    ]);
    assert_eq!(world.cache.cluster().requested(0).get(GPUS), Some(1000));
    world.submit(at_priority(3, job("middle", one())));
    assert!(world.victims.is_empty());
    world.submit(at_priority(9, job("high", one())));
    world.victims.sort();
    assert_eq!((world.running(), &world.victims[..]), (vec!["high".into()], &["a".into(), "b".into()][..]));
}

#[test]
fn a_share_evicts_only_from_one_device_and_only_what_it_needs() {
    let mut world = World::new([shareable(2, "100")]);
    world.submit(jobs("low", 8, memory("25")));
    world.submit(at_priority(5, job("high", memory("50"))));
    assert_eq!((world.victims.len(), world.running().len()), (2, 7));
}

#[test]
fn a_gang_preempts_for_all_of_its_devices_or_none() {
    let mut world = World::new([gpus(2), gpus(2)]);
    world.submit([jobs("low", 3, one()), at_priority(9, job("top", one()))].concat());
    world.submit(at_priority(5, gang("large", jobs("large", 4, one()))));
    assert!(world.victims.is_empty());
    world.submit(at_priority(5, gang("g", jobs("g", 3, one()))));
    assert_eq!(world.running(), ["g0", "g1", "g2", "top"]);
}

#[test]
fn a_queues_limit_counts_devices_and_shares_however_they_are_asked_for() {
    let mut world = World::new([shareable(4, "80Gi"), shareable(4, "40Gi")]);
    world.add([serving_class(), queue("q", json!({"limit": {GPUS: "1.5"}}))]);
    let used = |world: &World| world.cache.cluster().queues().usage("q").used.get(GPUS);
    let on_small = json!({"spec": {"nodeSelector": {"host": "n1"}}});
    world.submit(in_queue("q", pods_with(on_small, jobs("a", 4, memory("20Gi")))));
    assert_eq!((world.running().len(), used(&world)), (3, Some(1500)));
    world.submit(in_queue(
        "q",
        [job("b", asking(json!({"allocationMode": "All"}))), vec![plain("c", 1)]].concat(),
    ));
    assert!(
        world.why("c").contains(&format!("devices within a queue's limit ({GPUS} in the queue q)")),
        "{}",
        world.why("c")
    );
    for pod in ["a3", "a0", "a1"] {
        world.finish(pod);
    }
    assert_eq!((world.running(), used(&world)), (vec!["a2".into(), "c".into()], Some(1500)));
}

#[test]
fn a_queue_takes_back_its_guarantee_of_devices() {
    let mut world = World::new([gpus(2), gpus(2)]);
    world.add(["a", "b"].map(|name| queue(name, json!({"guaranteed": {GPUS: 2}}))));
    world.submit(in_queue("a", jobs("a", 6, one())));
    assert_eq!(world.running().len(), 4);
    world.submit(in_queue("b", jobs("b", 3, one())));
    assert_eq!((world.victims.len(), &world.running()[2..]), (2, &["b0".into(), "b1".into()][..]));
}

#[test]
fn a_starving_gang_gets_devices_as_they_are_freed() {
    let mut world = World::new([gpus(2), gpus(2)]);
    world.submit(jobs("a", 4, one()));
    world.submit(gang("g", jobs("g", 4, one())));
    world.step(101);
    world.submit(jobs("late", 4, one()));
    for index in 0..4 {
        world.finish(&format!("a{index}"));
    }
    assert_eq!(world.running(), ["g0", "g1", "g2", "g3"]);
}

#[test]
fn a_claim_for_all_devices_takes_nothing_back_on_a_guarantee_of_one() {
    let mut world = World::new([gpus(4)]);
    world.add([queue("a", json!({})), queue("b", json!({"guaranteed": {GPUS: 1}}))]);
    world.submit(in_queue("a", jobs("a", 4, one())));
    world.submit(in_queue("b", job("b", asking(json!({"allocationMode": "All"})))));
    assert_eq!(world.running(), ["a0", "a1", "a2", "a3"]);
}

#[test]
fn a_share_that_takes_all_of_some_capacity_counts_as_a_device() {
    let with_cores = |gpu| with(gpu, json!({"capacity": {"cores": {"value": "100"}}}));
    let mut world = World::new([shareable(4, "80Gi").into_iter().map(with_cores).collect()]);
    world.add([queue("q", json!({"limit": {GPUS: 1}}))]);
    world.submit(in_queue("q", jobs("a", 4, memory("1Gi"))));
    assert_eq!(world.running(), ["a0"]);
}
