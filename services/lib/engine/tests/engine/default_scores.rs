//! The scores that pods get without asking: replicas spread, GPUs are packed, and other pods keep off GPU nodes.

use std::{collections::BTreeSet, sync::Arc};

use ullage_engine::*;
use ullage_model::*;

use crate::fixtures::*;

const GPU: &str = Policy::GPU_RESOURCE;

fn sized(name: &str, zone: &str, gpus: i64) -> Node {
    let zone = if zone.is_empty() { String::new() } else { format!("{ZONE}={zone}") };
    node(name, &format!("host={name},rack=r,{zone}"), [("cpu", 100), ("memory", 100), (GPU, gpus)])
}

fn load(cluster: &mut Cluster, node: &str, percent: i64) {
    occupy(cluster, node, [("cpu", percent), ("memory", percent)], LifetimeClass::Service);
}

fn small() -> SchedulingSpec {
    asking([("cpu", 1), ("memory", 1)])
}

fn with_gpus(cpu: i64, gpus: i64) -> SchedulingSpec {
    asking([("cpu", cpu), ("memory", 1), (GPU, gpus)])
}

fn replicas(owner: &str, spec: SchedulingSpec, count: usize) -> Unit {
    let mut unit = unit(vec![spec; count]);
    for member in &mut unit.members {
        member.labels = replica_labels(owner);
    }
    unit
}

/// Places a copy of `unit` `times` times, and returns the nodes in that order.
fn place_copies(engine: &mut Engine, unit: &Unit, times: usize, cluster: &mut Cluster) -> Vec<Name> {
    let mut nodes = Vec::new();
    for _ in 0..times {
        let mut unit = unit.clone();
        for member in &mut unit.members {
            member.uid = format!("{}-{}", cluster.occupants().count(), member.uid).into();
        }
        let placements = engine.place(&unit, vec![], cluster).unwrap_or_default().placements;
        nodes.extend(placements.into_iter().map(|placement| placement.node));
    }
    nodes
}

fn distinct(nodes: &[Name]) -> usize {
    BTreeSet::from_iter(nodes).len()
}

/// The nodes a1 to c2, in these zones. All but a1 have some load.
fn six_nodes(zones: [&str; 6]) -> Cluster {
    let names = ["a1", "a2", "b1", "b2", "c1", "c2"];
    let mut cluster = cluster(names.iter().zip(zones).map(|(name, zone)| sized(name, zone, 0)));
    for name in &names[1..] {
        load(&mut cluster, name, 30);
    }
    cluster
}

const THREE_ZONES: [&str; 6] = ["a", "a", "b", "b", "c", "c"];

#[test]
fn six_replicas_take_six_nodes_although_one_is_emptier_whichever_nodes_have_zones() {
    for zones in [THREE_ZONES, [""; 6], ["a"; 6], ["", "a", "b", "b", "c", "c"]] {
        let pod = replicas("web", small(), 1);
        let nodes = place_copies(&mut with_defaults(), &pod, 6, &mut six_nodes(zones));
        assert_eq!(distinct(&nodes), 6, "{zones:?}: {nodes:?}");
        let mut without = Engine::new(Strategy::Spread, in_tree());
        assert_eq!(place_copies(&mut without, &pod, 6, &mut six_nodes(zones)), ["a1"; 6]);
    }
}

#[test]
fn replicas_take_each_zone_before_a_second_host_in_one_and_other_owners_do_not_count() {
    let cluster = &mut six_nodes(THREE_ZONES);
    let engine = &mut with_defaults();
    for owner in ["web", "db"] {
        assert_eq!(place_copies(engine, &replicas(owner, small(), 1), 3, cluster), ["a1", "b1", "c1"]);
        load(cluster, "b2", 2);
        load(cluster, "c2", 2);
    }
}

#[test]
fn a_gang_spreads_unless_it_has_a_topology_and_a_constraint_of_its_own_replaces_the_default() {
    let hosts =
        |unit: &Unit| distinct(&place_copies(&mut with_defaults(), unit, 1, &mut six_nodes(THREE_ZONES)));
    let gang = replicas("web", small(), 6);
    assert_eq!(hosts(&gang), 6);
    assert_eq!(hosts(&Unit { affinity: within(&["rack"]), ..gang }), 1);
    for is_required in [false, true] {
        let spec = SchedulingSpec { spread: vec![spread("web", "rack", is_required)], ..small() };
        assert_eq!(hosts(&replicas("web", spec, 6)), 1);
    }
}

#[test]
fn replicas_spread_within_a_plugins_nodes_and_within_a_share() {
    let pod = replicas("web", small(), 3);
    let mut plugins = in_tree();
    plugins.push_advised("pool").unwrap();
    let engine = Engine::new(Strategy::Spread, plugins).with_default_scores(all_default_scores());
    let located = Some(NodeSet { names: names(&["a1", "a2", "b1"]), selector: None });
    let advice = vec![Advice { located, ..Advice::default() }];
    assert_eq!(
        nodes_of(decide_by(engine, &pod, advice, &six_nodes(THREE_ZONES)).unwrap()),
        ["a1", "a2", "b1"]
    );

    let share = Share::new(0, 2).unwrap();
    let engine = &mut with_defaults();
    engine.set_share(Some(share));
    let nodes = place_copies(engine, &replicas("web", small(), 1), 3, &mut six_nodes(THREE_ZONES));
    assert!(distinct(&nodes) == 3 && nodes.iter().all(|node| share.has(node)), "{nodes:?}");
    let large = replicas("web", asking([("cpu", 60)]), 1);
    assert_eq!(distinct(&place_copies(engine, &large, 7, &mut six_nodes(THREE_ZONES))), 6);
}

#[test]
fn a_replica_finds_the_one_node_that_its_volume_allows_behind_many_better_ones() {
    let mut cluster = cluster((0..200).map(|n| sized(&format!("n{n}"), ["a", "b"][n % 2], 0)));
    load(&mut cluster, "n199", 90);
    let engine = &mut with_defaults();
    let mut pod = replicas("db", small(), 1);
    place_copies(engine, &pod, 1, &mut cluster);
    pod.members[0].claims = vec![Claim { nodes: vec![selector("host", "n199")], ..Claim::default() }];
    assert_eq!(place_copies(engine, &pod, 1, &mut cluster), ["n199"]);
}

#[test]
fn small_gpu_pods_leave_whole_nodes_for_a_large_one_even_as_replicas_with_much_cpu() {
    for cpu in [1, 24] {
        for (pack_gpus, is_placed) in [(true, true), (false, false)] {
            let cluster = &mut cluster(["a", "b", "c", "d"].map(|name| sized(name, name, 8)));
            let mut defaults = all_default_scores();
            defaults.pack_gpus = pack_gpus;
            let engine = &mut Engine::new(Strategy::Spread, in_tree()).with_default_scores(defaults);
            let nodes = place_copies(engine, &replicas("model", with_gpus(cpu, 1), 1), 4, cluster);
            assert_eq!(distinct(&nodes), if pack_gpus { 1 } else { 4 });
            assert_eq!(engine.place(&unit([with_gpus(1, 8)]), vec![], cluster).is_ok(), is_placed);
        }
    }
}

#[test]
fn replicas_without_gpus_fill_the_other_nodes_first_with_any_share() {
    for share in [None, Share::new(0, 2), Share::new(1, 2)] {
        for pod in [replicas("web", asking([("cpu", 20)]), 1), unit([asking([("cpu", 20)])])] {
            let cluster = &mut cluster([sized("g1", "a", 8), sized("g2", "b", 8), sized("plain", "a", 0)]);
            let engine = &mut with_defaults();
            engine.set_share(share);
            let nodes = place_copies(engine, &pod, 6, cluster);
            assert_eq!(nodes[..5], ["plain"; 5]);
            assert!(nodes[5].starts_with('g'));
        }
    }
}

#[test]
fn among_gpu_nodes_a_pod_without_gpus_takes_the_one_whose_gpus_are_in_use() {
    let cluster = &mut cluster(["a", "b"].map(|name| sized(name, "", 8)));
    occupy(cluster, "b", [("cpu", 40), (GPU, 8)], LifetimeClass::Batch);
    let engine = &mut with_defaults();
    assert_eq!(place_copies(engine, &unit([asking([("cpu", 30)])]), 2, cluster), ["b", "b"]);
    assert_eq!(place_copies(engine, &unit([with_gpus(100, 8)]), 1, cluster), ["a"]);
}

#[test]
fn only_a_preference_for_a_gpu_node_takes_a_pod_without_gpus_there() {
    let mut cluster = cluster([sized("gpu", "", 8), sized("plain", "", 0)]);
    load(&mut cluster, "plain", 50);
    run(&mut cluster, "trainer", "gpu", 0, PodInfo { labels: app("trainer"), ..PodInfo::default() });
    run(&mut cluster, "noisy", "plain", 0, PodInfo { labels: app("noisy"), ..PodInfo::default() });
    let preferring = |key, value| SchedulingSpec {
        preferred_nodes: vec![(1, selector(key, value).terms.remove(0))],
        ..small()
    };
    let near = |app, weight| SchedulingSpec {
        presence: with_term(app, "host", AffinityKind::Preferred(weight)),
        ..small()
    };
    // One engine decides them all, so that specs which may not share a ranking are seen not to.
    let engine = &mut with_defaults();
    for (spec, want) in [
        (small(), "plain"),
        (near("trainer", 1), "gpu"),
        (near("noisy", -1), "plain"),
        (preferring("host", "gpu"), "gpu"),
        (preferring("rack", "r"), "plain"),
    ] {
        assert_eq!(place_copies(engine, &unit([spec]), 1, &mut cluster), [want]);
    }
}

#[test]
fn a_terminating_replica_does_not_count() {
    for (is_leaving, want) in [(false, "a2"), (true, "a1")] {
        let mut cluster = six_nodes([""; 6]);
        let labels: Arc<Labels> = replica_labels("web");
        run(&mut cluster, "old", "a1", 0, PodInfo { labels, is_leaving, ..PodInfo::default() });
        assert_eq!(place_copies(&mut with_defaults(), &replicas("web", small(), 1), 1, &mut cluster), [want]);
    }
}
