//! Worked cases of gangs, explanations and the registry.

use std::sync::Arc;

use serde_json::{Value, json};
use ullage_engine::*;
use ullage_model::{resources::RECLAIMED_MILLICPU, *};

/// Nodes as (name, zone, rack, GPUs).
fn cluster(nodes: &[(&str, &str, &str, i64)]) -> Cluster {
    let mut cluster = Cluster::default();
    for &(name, zone, rack, gpus) in nodes {
        let labels = [("zone".into(), zone.into()), ("rack".into(), rack.into())].into();
        let node = Node { name: name.into(), labels, allocatable: [("gpu", gpus)].into(), ..Node::default() };
        cluster.apply(Change::Node(node.into()));
    }
    cluster
}

fn racks() -> Cluster {
    cluster(&[
        ("a1", "z", "a", 8),
        ("a2", "z", "a", 8),
        ("a3", "z", "a", 8),
        ("b1", "z", "b", 8),
        ("b2", "z", "b", 8),
    ])
}

fn gang(pods: usize, request: (&str, i64), topology: &[&str]) -> Unit {
    let template = Arc::new(Template { requests: [request].into(), ..Template::default() });
    Unit {
        members: (0..pods)
            .map(|n| Member { uid: n.to_string().into(), template: template.clone() })
            .collect(),
        needed: pods,
        required_topology: topology.iter().copied().map(Name::from).collect(),
        ..Unit::default()
    }
}

fn place_with(plugins: Plugins, unit: &Unit, mut cluster: Cluster) -> Result<Vec<Name>, Wait> {
    let placements = Engine::new(Strategy::Spread, plugins).place(unit, &mut cluster)?;
    Ok(placements.into_iter().map(|placement| placement.node).collect())
}

fn place(unit: &Unit, cluster: Cluster) -> Result<Vec<Name>, Wait> {
    place_with(Registry::in_tree().enable_all().unwrap(), unit, cluster)
}

#[test]
fn a_gang_takes_the_tightest_rack_that_holds_all_of_it() {
    assert_eq!(place(&gang(2, ("gpu", 8), &["rack"]), racks()).unwrap(), ["b1", "b2"]);
    let elastic = Unit { needed: 2, ..gang(3, ("gpu", 8), &["rack"]) };
    assert_eq!(place(&elastic, racks()).unwrap(), ["a1", "a2", "a3"]);
}

#[test]
fn a_gang_that_fits_no_rack_hears_how_near_it_came() {
    let wait = place(&gang(4, ("gpu", 8), &["rack"]), racks()).unwrap_err();
    assert_eq!(
        wait.message,
        "the nearest domain, rack=a, has room for 3 of the 4 pods needed; \
         0/3 of its nodes fit the next: 3 insufficient gpu"
    );
    assert_eq!((wait.reason, wait.wake_on_topology), (WaitReason::NoFit, true));
    let wait = place(&gang(1, ("gpu", 8), &["row"]), racks()).unwrap_err();
    assert_eq!(wait.message, "no node has the labels row");
}

#[test]
fn racks_of_one_name_in_two_zones_are_two_domains() {
    let cluster = || cluster(&[("n1", "east", "r1", 8), ("n2", "west", "r1", 8)]);
    assert!(place(&gang(2, ("gpu", 8), &["rack"]), cluster()).is_ok());
    assert!(place(&gang(2, ("gpu", 8), &["zone", "rack"]), cluster()).is_err());
}

#[test]
fn later_members_join_the_placed_ones() {
    let anchored = |anchors: &[&str]| Unit {
        anchors: anchors.iter().copied().map(Name::from).collect(),
        ..gang(1, ("gpu", 8), &["rack"])
    };
    assert_eq!(place(&anchored(&["a3", "deleted"]), racks()).unwrap(), ["a1"]);
    assert_eq!(place(&anchored(&["a3", "b1"]), racks()).unwrap_err().reason, WaitReason::Refused);
}

#[test]
fn a_required_topology_is_not_ignored_without_its_plugin() {
    let wait = place_with(Plugins::default(), &gang(4, ("gpu", 8), &["rack"]), racks()).unwrap_err();
    assert!(wait.message.contains("JobLevelAffinity plugin is not enabled"), "{wait:?}");
}

#[test]
fn a_shortage_of_reclaimed_capacity_has_its_own_reason() {
    let wait = place(&gang(1, (RECLAIMED_MILLICPU, 1), &[]), racks()).unwrap_err();
    assert_eq!(wait.reason, WaitReason::ReclaimedShortage);
}

#[derive(serde::Deserialize)]
struct Avoid {
    node: String,
}

impl UnitPlugin for Avoid {
    fn locate(&mut self, _: &Unit, cluster: &Cluster, located: Domain) -> Result<Domain, Refusal> {
        let others = cluster.nodes().filter(|(_, node)| node.name != self.node).map(|(id, _)| id).collect();
        Ok(located.narrowed_to(&others))
    }
}

#[test]
fn a_registered_plugin_gets_its_arguments_and_narrows_the_domains() {
    let (mut registry, mut plugins) = (Registry::in_tree(), Plugins::default());
    registry.register("Avoid", |avoid: Avoid| avoid).unwrap();
    registry.enable(&mut plugins, "JobLevelAffinity", Value::Null).unwrap();
    registry.enable(&mut plugins, "Avoid", json!({"node": "b2"})).unwrap();
    assert_eq!(place_with(plugins, &gang(2, ("gpu", 8), &["rack"]), racks()).unwrap(), ["a1", "a2"]);
}

#[test]
fn the_registry_names_what_is_wrong() {
    let (mut registry, mut plugins) = (Registry::in_tree(), Plugins::default());
    let mut enable =
        |name, arguments| registry.enable(&mut plugins, name, arguments).map_err(|e| e.to_string());
    assert!(enable("Nop", Value::Null).unwrap_err().ends_with("the plugins are JobLevelAffinity, Noop"));
    assert!(enable("Noop", json!({"loud": true})).unwrap_err().contains("unknown field `loud`"));
    assert_eq!(enable("Noop", Value::Null), Ok(()));
    assert!(enable("Noop", Value::Null).unwrap_err().contains("twice"));
    assert!(registry.register("Noop", |avoid: Avoid| avoid).is_err());
}

#[test]
fn a_shortage_of_idle_capacity_is_the_reason_only_where_nothing_else_is_lacking() {
    for (gpus, want) in [(8, WaitReason::ReclaimedShortage), (99, WaitReason::NoFit)] {
        let mut unit = gang(1, ("gpu", gpus), &[]);
        Arc::make_mut(&mut unit.members[0].template).requests =
            [("gpu", gpus), (RECLAIMED_MILLICPU, 1)].into();
        assert_eq!(place(&unit, racks()).unwrap_err().reason, want);
    }
}
