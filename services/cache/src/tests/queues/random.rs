//! Random trees and backlogs, checked by sums over the pods each time that the cluster is at rest.

use fastrand::Rng;
use serde_json::json;
use ullage_k8s::Pod;
use ullage_model::{Cluster, QueuePreemption};

use super::world::*;

const LEAVES: [&str; 4] = ["xa", "xb", "ya", "z"];
const NODES: [i64; 4] = [4, 4, 8, 8];

#[derive(Clone, Copy)]
struct Amounts {
    guaranteed: i64,
    limit: i64,
}

fn gpus(pod: &Pod) -> i64 {
    pod.template.requests.get(GPU).unwrap_or(0)
}

/// Of the queue whose pods' names start with `prefix`.
fn used(world: &World, prefix: &str) -> i64 {
    world.pods.values().filter(|pod| pod.node.is_some() && pod.name.starts_with(prefix)).map(gpus).sum()
}

fn check(world: &World, leaves: &[Amounts], limit_of_x: i64) {
    let left = |at: usize| {
        let of_parent = if LEAVES[at].starts_with('x') { limit_of_x - used(world, "x") } else { i64::MAX };
        of_parent.min(leaves[at].limit - used(world, LEAVES[at]))
    };
    let on = |node: usize| {
        world.pods.values().filter(|it| it.node == Some(format!("n{node}").into())).map(gpus).sum::<i64>()
    };
    let most_free = (0..NODES.len()).map(|node| NODES[node] - on(node)).max().unwrap();
    let is_reserving = world.cache.cluster().reservations().len() > 0;
    for (at, leaf) in LEAVES.iter().enumerate() {
        assert!(left(at) >= 0, "{leaf} is past a limit");
        for pod in world
            .pods
            .values()
            .filter(|it| it.node.is_none() && it.group.is_none() && it.name.starts_with(leaf))
        {
            let why = world.why(&pod.name);
            assert!(is_reserving || gpus(pod) > most_free.min(left(at)), "{} could run: {why}", pod.name);
            assert!(gpus(pod) <= left(at) || why.starts_with("QueueLimit"), "{}: {why}", pod.name);
        }
    }

    // The use that has been kept up to date is what counting from nothing gives.
    let (cluster, mut counted) = (world.cache.cluster(), Cluster::default());
    for change in Cluster::snapshot(cluster) {
        counted.apply(change);
    }
    counted.apply_to_queues(cluster.queues().snapshot());
    for other in [&counted, world.mirrored()] {
        assert_eq!(other.queues().snapshot(), cluster.queues().snapshot());
        assert_eq!(other.queues().capacity(), cluster.queues().capacity());
        for (key, _) in cluster.queues().iter() {
            assert_eq!(other.queues().usage(key), cluster.queues().usage(key), "{key}");
        }
    }
}

#[test]
fn limits_hold_nothing_is_left_idle_and_a_guarantee_can_always_be_had() {
    let mut taken_back = 0;
    for seed in 0..16 {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let leaves = LEAVES
            .map(|_| rng.i64(0..=6))
            .map(|guaranteed| Amounts { guaranteed, limit: guaranteed + rng.i64(1..20) });
        let limit_of_x = leaves[0].guaranteed + leaves[1].guaranteed + rng.i64(1..12);
        let preemption = [QueuePreemption::Guaranteed, QueuePreemption::Share][rng.usize(..2)];
        let mut world = World::with(preemption, &NODES, &[("x", limit(limit_of_x)), ("y", json!({}))]);
        for (leaf, Amounts { guaranteed, limit }) in LEAVES.iter().zip(leaves) {
            let parent = (leaf.len() > 1).then(|| &leaf[..1]);
            world.queue(leaf, json!({"parent": parent, "guaranteed": {GPU: guaranteed}, "limit": {GPU: limit}, "weight": rng.u8(1..4)}));
        }
        for step in 0..25 {
            let at = rng.usize(..LEAVES.len());
            let (prefix, count) = (format!("{}-{step:02}", LEAVES[at]), rng.usize(1..5));
            let before = LEAVES.map(|leaf| used(&world, leaf));
            match rng.u8(..8) {
                0 => world.fail_over(),
                1 | 2 => _ = world.finish(LEAVES[at], count.min(world.running([LEAVES[at]])[0])),
                3 => {
                    _ = world.submit(with_priority(
                        rng.i32(0..3),
                        gang(&prefix, count + 1, rng.u32(1..=count as u32), rng.i64(1..3)),
                    ))
                }
                4 if before[at] < leaves[at].guaranteed
                    && world
                        .pods
                        .values()
                        .all(|it| it.node.is_some() || !it.name.starts_with(LEAVES[at])) =>
                {
                    taken_back += world.submit(with_priority(-1, jobs(&prefix, 1, 1))).len();
                    assert!(used(&world, LEAVES[at]) > before[at], "{}", world.why(&format!("{prefix}-00")));
                }
                _ => {
                    _ = world.submit(with_priority(
                        rng.i32(0..3),
                        jobs(&prefix, count, [1, 1, 2, 4][rng.usize(..4)]),
                    ))
                }
            }
            world.settle();
            check(&world, &leaves, limit_of_x);
        }
    }
    assert!(taken_back > 0);
}
