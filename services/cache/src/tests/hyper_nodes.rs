//! HyperNodes: the labels that nodes get, and what a gang's network topology comes to.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use ullage_k8s::{Event, HyperNode, group::Dialect::Volcano};
use ullage_model::derived_labels::tier_of_key;
use ullage_proto::cache::RefusalReason::*;

use super::{harness::*, subgroups::part};
use crate::input::WatchEvent;

fn hyper_node(name: &str, tier: i64, kind: &str, selectors: &[Value]) -> HyperNode {
    let members =
        Vec::from_iter(selectors.iter().map(|selector| json!({"type": kind, "selector": selector})));
    let spec = json!({"tier": tier, "tierName": format!("t{tier}"), "members": members});
    ullage_k8s::decode(&json!({"metadata": {"name": name}, "spec": spec})).unwrap()
}

fn exactly(name: &str) -> Value {
    json!({"exactMatch": {"name": name}})
}

fn regex(pattern: &str) -> Value {
    json!({"regexMatch": {"pattern": pattern}})
}

fn in_rack(rack: &str) -> Value {
    json!({"labelMatch": {"matchLabels": {"rack": rack}}})
}

fn parent(name: &str, tier: i64, children: &[&str]) -> HyperNode {
    hyper_node(name, tier, "HyperNode", &Vec::from_iter(children.iter().map(|name| exactly(name))))
}

fn set(cache: &mut Cache, hyper_node: HyperNode) {
    cache.event(WatchEvent::HyperNode(Event::Updated(hyper_node)));
}

fn delete(cache: &mut Cache, name: &str) {
    cache.event(WatchEvent::HyperNode(Event::Deleted(name.into())));
}

/// Nodes a and b are in the leaf `ab`, and c in `c`. Both leaves are in `spine`, of tier 3.
fn with_tree() -> (Cache, Scheduler) {
    let (mut cache, scheduler) = Cache::leader();
    set(&mut cache, hyper_node("ab", 1, "Node", &[in_rack("r1")]));
    set(&mut cache, hyper_node("c", 1, "Node", &[regex(r"^c\d*$")]));
    set(&mut cache, parent("spine", 3, &["ab", "c", "absent"]));
    (cache, scheduler)
}

/// Each node with its HyperNode in each tier.
fn labels(cache: &Cache) -> String {
    let of_node = |node: &ullage_model::Node| {
        let tiers =
            node.labels.iter().filter_map(|(key, name)| Some(format!(" {}={name}", tier_of_key(key)?)));
        format!("{}:{}", node.name, String::from_iter(tiers))
    };
    let mut all = Vec::from_iter(cache.cluster().nodes().map(|(_, node)| of_node(node)));
    all.sort();
    all.join(", ")
}

#[test]
fn each_node_has_its_highest_hyper_node_of_each_tier() {
    let (mut cache, _scheduler) = with_tree();
    cache.set_node("c7", "r2", 4);
    cache.set_node("d", "r2", 4);
    assert_eq!(labels(&cache), "a: 1=ab 3=spine, b: 1=ab 3=spine, c7: 1=c 3=spine, c: 1=c 3=spine, d:");
    cache.set_node("b", "r2", 4);
    set(&mut cache, hyper_node("spine", 2, "Node", &[exactly("d"), exactly("a")]));
    delete(&mut cache, "c");
    assert_eq!(labels(&cache), "a: 1=ab 2=ab, b:, c7:, c:, d: 2=spine");
}

#[test]
fn the_labels_and_faults_depend_only_on_the_objects() {
    let outcome = |cache: &mut Cache| {
        cache.set_group(volcano_group(json!({"networkTopology": {"highestTierName": "t1"}})));
        let group = cache.store().groups().next().unwrap().1;
        let (topology, mut affinity) = (group.terms.network_topology.as_ref().unwrap(), Default::default());
        (labels(cache), cache.store().hyper_nodes().constrain(topology, &mut affinity), affinity)
    };
    for seed in 0..60 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (mut cache, mut nodes, mut hyper_nodes) = (Cache::new(), BTreeMap::new(), BTreeMap::new());
        for _ in 0..25 {
            let [name, child] = [(); 2].map(|()| rng.choice(["p", "q", "r", "s"]).unwrap());
            let (node, rack) = (rng.choice(["a", "b", "c"]).unwrap(), rng.choice(["r1", "r2"]).unwrap());
            let selector = rng.choice([exactly(node), regex(&format!("a|{node}")), in_rack(rack)]).unwrap();
            let new =
                [hyper_node(name, rng.i64(1..3), "Node", &[selector]), parent(name, rng.i64(1..4), &[child])];
            match rng.usize(..6) {
                kind @ (0 | 1) => {
                    hyper_nodes.insert(name, new[kind].clone());
                    set(&mut cache, new[kind].clone());
                }
                2 => {
                    hyper_nodes.remove(name);
                    delete(&mut cache, name);
                }
                3 => {
                    nodes.remove(node);
                    cache.event(WatchEvent::Node(Event::Deleted(node.into())));
                }
                _ => {
                    nodes.insert(node, rack);
                    cache.set_node(node, rack, 4);
                }
            }
        }
        let mut fresh = Cache::new();
        for hyper_node in hyper_nodes.into_values() {
            set(&mut fresh, hyper_node);
        }
        for (node, rack) in nodes {
            fresh.set_node(node, rack, 4);
        }
        assert_eq!(outcome(&mut cache), outcome(&mut fresh), "seed {seed}");
    }
}

#[test]
fn a_hard_topology_requires_one_tier_and_prefers_those_below() {
    for (topology, required, preferred) in [
        (json!({"highestTierAllowed": 1}), &[1][..], &[][..]),
        (json!({"highestTierAllowed": 2}), &[1], &[]),
        (json!({"highestTierName": "t3"}), &[3], &[1]),
        (json!({"highestTierAllowed": 4}), &[], &[3, 1]),
        (json!({"mode": "soft", "highestTierAllowed": 1}), &[], &[3, 1]),
    ] {
        let (mut cache, mut scheduler) = with_tree();
        cache.set_group(volcano_group(json!({"networkTopology": topology})));
        cache.set(member_of(Volcano, "p", 1));
        let unit = scheduler.next().unit.unwrap();
        let tiers = |keys: &[String]| Vec::from_iter(keys.iter().map(|key| tier_of_key(key).unwrap()));
        assert_eq!([tiers(&unit.required_topology), tiers(&unit.preferred_topology)], [required, preferred]);
    }
}

#[test]
fn a_gang_waits_by_name_until_the_hyper_nodes_are_a_tree_with_its_tier() {
    let hard = || json!({"highestTierAllowed": 1});
    for (topology, broken, want) in [
        (json!({"highestTierAllowed": 0}), None, "no HyperNode has a tier of 0 or lower"),
        (json!({"highestTierName": "t0"}), None, "no HyperNode has the tierName \"t0\""),
        (hard(), Some(parent("x", 3, &["c"])), "the HyperNode c has two parents, spine and x"),
        (hard(), Some(parent("x", 2, &["spine", "x"])), "there is a cycle among the HyperNodes x"),
    ] {
        let (mut cache, mut scheduler) = with_tree();
        if let Some(broken) = broken {
            set(&mut cache, broken);
        }
        cache.set_group(volcano_group(json!({"subGroupPolicy": [{"networkTopology": topology}]})));
        cache.set(member_of(Volcano, "p", 1));
        let shown = cache.shown("p");
        assert!(shown.starts_with("HyperNodesNotReady: ") && shown.ends_with(want), "{shown}");
        set(&mut cache, hyper_node("x", 0, "Node", &[exactly("a")]));
        assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "a")])), None);
    }
}

#[test]
fn a_member_that_is_invalid_selects_nothing_and_is_named() {
    for (kind, selector, want) in [
        ("Node", regex("a("), "its regexMatch is invalid: unclosed group"),
        ("Node", regex("(a{999}){999}"), "exceeds size limit"),
        ("Node", json!({"labelMatch": {}}), "its labelMatch is empty"),
        ("Node", json!({}), "it needs exactly one of"),
        ("HyperNode", regex("c"), "only by exactMatch"),
        ("Rack", exactly("a"), "its type must be Node or HyperNode"),
    ] {
        let (mut cache, mut scheduler) = Cache::leader();
        set(&mut cache, hyper_node("x", 1, kind, &[selector]));
        assert_eq!(labels(&cache), "a:, b:, c:");
        cache.set(pod("p", 1));
        cache.decide_next(&mut scheduler, wait("no node is in a HyperNode of tier 1 or lower"));
        let shown = cache.shown("p");
        assert!(
            shown.contains("; in the HyperNode x, spec.members[0] selects nothing") && shown.contains(want),
            "{shown}"
        );
    }
}

#[test]
fn a_replacement_must_join_its_subgroups_hyper_node() {
    let (mut cache, mut scheduler) = with_tree();
    let entry =
        json!({"matchLabelKeys": ["part"], "subGroupSize": 2, "networkTopology": {"highestTierAllowed": 1}});
    cache.set_group(volcano_group(json!({"subGroupPolicy": [entry]})));
    for pod in [bound(part("x0"), "a"), bound(part("y0"), "c"), bound(part("y1"), "c"), part("x1")] {
        cache.set(pod);
    }
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("x1", "c")])), Some(Conflict));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("x1", "b")])), None);
}
