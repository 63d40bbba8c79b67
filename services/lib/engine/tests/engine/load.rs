//! Load-aware placement.

use std::time::Duration;

use serde_json::{Value, json};
use ullage_engine::*;
use ullage_model::*;

use crate::fixtures::*;

const SIZE: [(&str, i64); 3] = [("cpu", 10_000), ("memory", 1 << 40), ("pods", 110)];

fn engine(settings: Value) -> Engine {
    with_defaults().with_load_aware(Some(serde_json::from_value(settings).unwrap()))
}

/// The node has measured all pods that it has now.
fn report(cluster: &mut Cluster, node: &str, millicpu: i64) {
    let load = NodeLoad::new([("cpu", millicpu)].into(), cluster.requested(cluster.id(node).unwrap()));
    let property = |(name, text): (&str, String)| Property {
        name: name.into(),
        values: vec![],
        quantity: Some(text.into()),
    };
    let details =
        Details { properties: load.properties().map(property).collect(), ..Details::default() }.into();
    cluster.apply(Change::Report(Report { node: node.into(), details, ..Report::default() }));
}

/// Each node has a name, requests and a use.
fn loaded(nodes: &[(&str, i64, i64)]) -> Cluster {
    let mut cluster = cluster(nodes.iter().map(|(name, ..)| node(name, "", SIZE)));
    for &(name, requested, used) in nodes {
        occupy(&mut cluster, name, [("cpu", requested), ("pods", 1)], LifetimeClass::Service);
        report(&mut cluster, name, used);
    }
    cluster
}

fn pod(index: usize, millicpu: i64) -> Unit {
    let mut pod = unit([asking([("cpu", millicpu), ("pods", 1)])]);
    pod.members[0].uid = format!("pod-{index}").into();
    pod
}

/// Where each of `count` pods goes, by its node's first letter. One that waits is a dash.
fn burst(engine: &mut Engine, cluster: &mut Cluster, count: usize, millicpu: i64) -> String {
    let first = cluster.occupants().count();
    let place = |index| {
        engine
            .place(&pod(index, millicpu), vec![], cluster)
            .map_or("-".into(), |it| it.placements[0].node[..1].to_owned())
    };
    (first..first + count).map(place).collect()
}

#[test]
fn use_decides_where_requests_would_mislead() {
    let nodes = [("hot", 1000, 6000), ("cold", 5000, 500)];
    assert_eq!(burst(&mut with_defaults(), &mut loaded(&nodes), 1, 500), "h");
    assert_eq!(burst(&mut engine(json!({})), &mut loaded(&nodes), 1, 500), "c");
}

#[test]
fn a_burst_does_not_herd_onto_the_node_that_was_coldest() {
    for millicpu in [0, 100] {
        let mut cluster = loaded(&[("a", 1000, 0), ("b", 1000, 1000), ("c", 1000, 1000)]);
        let nodes = burst(&mut engine(json!({})), &mut cluster, 40, millicpu);
        assert!((14..=20).contains(&nodes.matches('a').count()), "{nodes}");
    }
}

#[test]
fn a_node_at_a_threshold_takes_pods_again_once_it_reports_that_they_are_idle() {
    let (mut engine, mut cluster) = (engine(json!({})), loaded(&[("a", 0, 4000), ("hot", 0, 6500)]));
    assert_eq!(burst(&mut engine, &mut cluster, 4, 1000), "aaa-");
    let wait = engine.place(&pod(9, 1000), vec![], &mut cluster).unwrap_err();
    assert_eq!(wait.message, "0/2 nodes fit: 2 insufficient idle CPU (loadAware)");
    assert_eq!(wait.retry_after, Some(Duration::from_secs(30)));
    // No fall in load would help this one.
    assert_eq!(engine.place(&pod(9, 11_000), vec![], &mut cluster).unwrap_err().retry_after, None);
    report(&mut cluster, "a", 4500);
    assert_eq!(burst(&mut engine, &mut cluster, 3, 1000), "aa-");
    cluster.apply(Change::ReportRemoved("hot".into()));
    assert_eq!(burst(&mut engine, &mut cluster, 11, 1000), "hhhhhhhhhh-");
}

#[test]
fn the_filter_can_be_turned_off_and_spares_a_gangs_own_members_and_a_pod_that_names_its_node() {
    let hot = || loaded(&[("hot", 0, 9000)]);
    assert_eq!(burst(&mut engine(json!({"cpuThresholdPercent": 0})), &mut hot(), 1, 1000), "h");
    let daemon = unit([SchedulingSpec {
        node_affinity: Some(selector("metadata.name", "hot")),
        ..asking([("cpu", 1)])
    }]);
    assert!(decide_by(engine(json!({})), &daemon, vec![], &hot()).is_ok());
    let whole_node = gang(10, ("cpu", 1000), &[]);
    assert!(decide_by(engine(json!({})), &whole_node, vec![], &loaded(&[("a", 0, 0)])).is_ok());
    assert!(decide_by(engine(json!({})), &whole_node, vec![], &hot()).is_err());
}

#[test]
fn an_engine_that_has_followed_every_change_decides_as_a_new_one_does() {
    let names = Vec::from_iter((0..200).map(|index| format!("n{index:03}")));
    let mut cluster = loaded(&Vec::from_iter(names.iter().map(|name| (name.as_str(), 0, 6000))));
    let (mut old, mut rng) = (engine(json!({})), fastrand::Rng::with_seed(1));
    for index in 0..300 {
        report(&mut cluster, &names[rng.usize(..200)], rng.i64(0..9000));
        cluster.apply(Change::OccupantRemoved(format!("pod-{}", rng.usize(..=index)).into()));
        let pod = pod(index, rng.i64(1..6) * 500);
        let want = decide_by(engine(json!({})), &pod, vec![], &cluster);
        assert_eq!(old.place(&pod, vec![], &mut cluster), want);
    }
}

#[test]
fn reclaimed_pods_are_no_load() {
    let (mut engine, mut cluster) = (engine(json!({})), loaded(&[("a", 0, 6000)]));
    for _ in 0..30 {
        occupy(&mut cluster, "a", [(resources::RECLAIMED_MILLICPU, 100), ("pods", 1)], LifetimeClass::Batch);
    }
    assert_eq!(burst(&mut engine, &mut cluster, 2, 1000), "a-");
}

#[test]
fn a_system_critical_pod_passes_the_filter_and_the_next_pod_does_not() {
    let (mut engine, mut cluster) = (engine(json!({})), loaded(&[("hot", 0, 9000)]));
    assert_eq!(burst(&mut engine, &mut cluster, 1, 1000), "-");
    assert!(engine.place(&Unit { priority: 2_000_000_000, ..pod(7, 1000) }, vec![], &mut cluster).is_ok());
    assert_eq!(burst(&mut engine, &mut cluster, 1, 1000), "-");
}

#[test]
fn a_gang_may_be_completed_on_its_own_overloaded_node() {
    let (mut engine, mut cluster) = (engine(json!({})), loaded(&[("hot", 0, 9000)]));
    assert_eq!(burst(&mut engine, &mut cluster, 1, 1000), "-");
    let late_member = Unit { anchors: names(&["hot"]), ..pod(7, 1000) };
    assert!(engine.place(&late_member, vec![], &mut cluster).is_ok());
    assert_eq!(burst(&mut engine, &mut cluster, 1, 1000), "-");
}
