//! Preferences about nodes, and what their reports say.

use serde_json::{Value, json};
use ullage_engine::*;
use ullage_model::*;

use crate::fixtures::*;

fn report(cluster: &mut Cluster, node: &str, details: Details) {
    cluster.apply(Change::Report(Report { node: node.into(), details: details.into(), ..Report::default() }));
}

fn taint(effect: TaintEffect) -> Taint {
    Taint { key: "busy".into(), value: "".into(), effect }
}

#[test]
fn a_soft_taint_outweighs_a_preference_which_outweighs_free_capacity_unless_the_weights_say_otherwise() {
    let sized = |name, labels| node(name, labels, [("cpu", 8), ("memory", 8)]);
    let tainted = Node { taints: vec![taint(TaintEffect::PreferNoSchedule)], ..sized("tainted", "disk=ssd") };
    let mut cluster = cluster([sized("empty", ""), sized("busy", "disk=ssd"), tainted]);
    occupy(&mut cluster, "busy", [("cpu", 6), ("memory", 6)], LifetimeClass::Batch);
    // A heavier term that no node matches does not weaken the one that some do.
    let preferred_nodes =
        [(1, "ssd"), (100, "nvme")].map(|(weight, disk)| (weight, selector("disk", disk).terms.remove(0)));
    let pod = unit([SchedulingSpec {
        preferred_nodes: preferred_nodes.into(),
        ..asking([("cpu", 1), ("memory", 1)])
    }]);
    for (weights, want) in
        [(json!({}), "busy"), (json!({"taints": 0}), "tainted"), (json!({"allocation": 9}), "empty")]
    {
        let policy = Policy { weights: serde_json::from_value(weights).unwrap(), ..Strategy::Spread.into() };
        assert_eq!(
            nodes_of(decide_by(Engine::new(policy, in_tree()), &pod, vec![], &cluster).unwrap()),
            [want]
        );
    }
}

#[test]
fn a_reported_taint_is_for_its_level_alone_and_a_ranking_follows_it() {
    let mut cluster = cluster([node("n", "", [])]);
    let mut engine = Engine::new(Strategy::Spread, in_tree());
    let mut fits = |cluster: &mut Cluster, level: &str, tolerations| {
        let pod =
            unit([SchedulingSpec { qos_level: level.into(), tolerations, ..SchedulingSpec::default() }]);
        let outcome = engine.place(&pod, vec![], cluster);
        cluster.take("0");
        outcome.is_ok()
    };
    assert!(fits(&mut cluster, "reclaimed_cores", vec![]));
    let taints = vec![("reclaimed_cores".into(), taint(TaintEffect::NoSchedule))];
    report(&mut cluster, "n", Details { taints, ..Details::default() });
    assert!(!fits(&mut cluster, "reclaimed_cores", vec![]) && fits(&mut cluster, "shared_cores", vec![]));
    assert!(fits(
        &mut cluster,
        "reclaimed_cores",
        vec![Toleration { key: "busy".into(), value: None, effect: None }]
    ));
}

#[test]
fn properties_filter_and_score_and_a_missing_one_follows_its_rule() {
    let mut cluster = cluster(["cold", "hot", "silent", "warm"].map(|name| node(name, "", [])));
    for (name, heat) in [("cold", "-1500m"), ("warm", "60"), ("hot", "1k")] {
        let property =
            Property { name: "heat".into(), values: vec![name.into()], quantity: Some(heat.into()) };
        report(&mut cluster, name, Details { properties: vec![property], ..Details::default() });
    }
    let place = |filter: Value, score: Value| {
        let named = |mut rule: Value| {
            (!rule.is_null()).then(|| {
                rule["name"] = "heat".into();
                rule
            })
        };
        let filters = Vec::from_iter(named(filter).map(|it| serde_json::from_value(it).unwrap()));
        let scores = Vec::from_iter(named(score).map(|it| serde_json::from_value(it).unwrap()));
        let engine = Engine::new(Policy { filters, scores, ..Strategy::Spread.into() }, in_tree());
        decide_by(engine, &unit([SchedulingSpec::default()]), vec![], &cluster)
            .map_or_else(|wait| wait.message, |it| nodes_of(it)[0].to_string())
    };
    for (filter, score, want) in [
        (json!({"min": -1, "max": 80}), Value::Null, "warm"),
        (json!({"min": "2k"}), Value::Null, "0/4 nodes fit: 4 ruled out by a property filter"),
        (json!({"min": "2k", "whenMissing": "Allow"}), Value::Null, "silent"),
        (json!({"oneOf": ["hot"]}), Value::Null, "hot"),
        (Value::Null, json!({"worst": 0, "best": 100}), "hot"),
        (json!({"min": 0, "whenMissing": "Allow"}), json!({"worst": 100, "best": 0}), "warm"),
        (
            json!({"min": 0, "whenMissing": "Allow"}),
            json!({"worst": 100, "best": 0, "whenMissing": 50}),
            "silent",
        ),
    ] {
        assert_eq!(place(filter, score), want);
    }
}
