//! Worked cases of gangs, explanations and the registry.

use std::sync::Arc;

use serde_json::{Value, json};
use ullage_engine::*;
use ullage_model::{resources::RECLAIMED_MILLICPU, *};

use crate::fixtures::*;

#[test]
fn a_gang_takes_the_fullest_rack_that_fits_all_of_it() {
    assert_eq!(place(&gang(2, ("gpu", 8), &["rack"]), &racks()).unwrap(), ["b1", "b2"]);
    let elastic = Unit { needed: 2.into(), ..gang(3, ("gpu", 8), &["rack"]) };
    assert_eq!(place(&elastic, &racks()).unwrap(), ["a1", "a2", "a3"]);
}

#[test]
fn a_gang_that_fits_no_rack_is_told_how_near_it_came() {
    let wait = place(&gang(4, ("gpu", 8), &["rack"]), &racks()).unwrap_err();
    assert_eq!(
        wait.message,
        "the nearest domain, rack=a, fits 3 of the 4 pods needed; \
         the next pod fits 0/3 nodes there: 3 insufficient gpu"
    );
    assert_eq!((wait.reason, wait.wake_on_topology), (WaitReason::NoFit, true));
    let wait = place(&gang(1, ("gpu", 8), &["row"]), &racks()).unwrap_err();
    assert_eq!(wait.message, "no node has the labels row");
}

#[test]
fn the_nearest_domain_is_one_whose_nodes_the_gang_may_use() {
    let taint = Taint { key: "repair".into(), value: "".into(), effect: TaintEffect::NoSchedule };
    for (tainted_nodes, free_in_r2, is_starving) in
        [(4, 4, false), (4, 4, true), (6, 4, true), (4, 0, false), (6, 0, true)]
    {
        let in_rack = |rack: &str, at| node(&format!("{rack}-{at}"), &format!("rack={rack}"), [("gpu", 8)]);
        let r3 = (0..tainted_nodes).map(|at| Node { taints: vec![taint.clone()], ..in_rack("r3", at) });
        let mut cluster = cluster((0..5).map(|at| in_rack("r2", at)).chain(r3));
        for at in free_in_r2..5 {
            occupy(&mut cluster, &format!("r2-{at}"), [("gpu", 8)], LifetimeClass::Batch);
        }
        let unit = Unit { is_starving, ..gang(5, ("gpu", 8), &["rack"]) };
        // The second time, a starving gang has its reservation.
        for _ in 0..2 {
            let wait = place(&unit, &cluster).unwrap_err();
            assert!(
                wait.message.starts_with(&format!("the nearest domain, rack=r2, fits {free_in_r2} of")),
                "{wait:?}"
            );
            assert_eq!(wait.reserve.len(), if is_starving { 5 } else { 0 });
            for occupant in unit.reservation(Purpose::Starving).occupants(&wait.reserve) {
                cluster.apply(Change::Occupant(occupant));
            }
        }
    }
}

#[test]
fn racks_of_one_name_in_two_zones_are_two_domains() {
    let cluster =
        cluster(["east", "west"].map(|zone| node(zone, &format!("zone={zone},rack=r1"), [("gpu", 8)])));
    assert!(place(&gang(2, ("gpu", 8), &["rack"]), &cluster).is_ok());
    assert!(place(&gang(2, ("gpu", 8), &["zone", "rack"]), &cluster).is_err());
}

#[test]
fn later_members_join_the_placed_ones() {
    let anchored = |anchors: &[&str]| Unit {
        anchors: anchors.iter().copied().map(Name::from).collect(),
        ..gang(1, ("gpu", 8), &["rack"])
    };
    assert_eq!(place(&anchored(&["a3", "deleted"]), &racks()).unwrap(), ["a1"]);
    assert_eq!(place(&anchored(&["a3", "b1"]), &racks()).unwrap_err().reason, WaitReason::Refused);
}

#[test]
fn a_required_topology_is_not_ignored_without_its_plugin() {
    let wait = decide(Plugins::default(), &gang(4, ("gpu", 8), &["rack"]), vec![], &racks()).unwrap_err();
    assert!(
        wait.message.starts_with("JobLevelAffinity: ") && wait.message.ends_with("is not enabled"),
        "{wait:?}"
    );
}

#[test]
fn a_shortage_of_reclaimed_capacity_has_its_own_reason() {
    let wait = place(&gang(1, (RECLAIMED_MILLICPU, 1), &[]), &racks()).unwrap_err();
    assert_eq!(wait.reason, WaitReason::ReclaimedShortage);
}

#[derive(serde::Deserialize)]
struct Avoid {
    node: String,
}

impl UnitPlugin for Avoid {
    fn locate(&mut self, _: &Unit, cluster: &Cluster, located: Domain) -> Result<Domain, Refusal> {
        Ok(located.filtered(cluster, |node| node.name != self.node))
    }
}

#[test]
fn a_registered_plugin_gets_its_arguments_and_narrows_the_domains() {
    let mut registry = Registry::in_tree();
    let mut plugins = Plugins::default();
    registry.register("Avoid", |avoid: Avoid| avoid).unwrap();
    registry.enable(&mut plugins, "JobLevelAffinity", Value::Null).unwrap();
    registry.enable(&mut plugins, "Avoid", json!({"node": "b2"})).unwrap();
    let place = decide(plugins, &gang(2, ("gpu", 8), &["rack"]), vec![], &racks()).unwrap();
    assert_eq!(nodes_of(place), ["a1", "a2"]);
}

#[test]
fn the_registry_names_what_is_wrong() {
    let mut registry = Registry::in_tree();
    let mut plugins = Plugins::default();
    let mut enable =
        |name, arguments| registry.enable(&mut plugins, name, arguments).map_err(|e| e.to_string());
    assert!(
        enable("Nop", Value::Null)
            .unwrap_err()
            .ends_with("are DaemonSet, VirtualKubelet, JobLevelAffinity, Noop")
    );
    assert!(enable("Noop", json!({"loud": true})).unwrap_err().contains("unknown field `loud`"));
    assert_eq!(enable("Noop", Value::Null), Ok(()));
    assert!(enable("Noop", Value::Null).unwrap_err().contains("twice"));
    assert!(registry.register("Noop", |avoid: Avoid| avoid).is_err());
}

#[test]
fn a_shortage_of_reclaimed_capacity_is_the_reason_only_where_nothing_else_is_lacking() {
    for (gpus, want) in [(8, WaitReason::ReclaimedShortage), (99, WaitReason::NoFit)] {
        let mut unit = gang(1, ("gpu", gpus), &[]);
        Arc::make_mut(&mut unit.members[0].template).requests =
            [("gpu", gpus), (RECLAIMED_MILLICPU, 1)].into();
        assert_eq!(place(&unit, &racks()).unwrap_err().reason, want);
    }
}

#[test]
fn a_mixed_gang_is_rearranged_when_the_best_node_for_each_leaves_one_out() {
    let cluster = cluster([node("n1", "", [("cpu", 7)]), node("n2", "", [("cpu", 6)])]);
    let unit = unit([4, 3, 3, 3].map(|cpu| asking([("cpu", cpu)])));
    assert_eq!(place(&unit, &cluster).unwrap(), ["n1", "n1", "n2", "n2"]);
}

#[test]
fn each_role_gets_its_minimum_before_another_gets_more() {
    let mut unit = unit([8, 8, 8, 8, 8, 1].map(|gpus| asking([("gpu", gpus)])));
    unit.members[5].role = "master".into();
    unit.needed = Quorum::new(3, [("master".into(), 1)]);
    let placed = decide(in_tree(), &unit, vec![], &racks()).unwrap().placements;
    assert!(placed.len() == 5 && placed.iter().any(|placement| placement.uid == "5"), "{placed:?}");

    Arc::make_mut(&mut unit.members[5].template).requests = [("gpu", 9)].into();
    let message = place(&unit, &racks()).unwrap_err().message;
    assert!(message.starts_with("the cluster fits 2 of the 3 pods needed"), "{message}");
}

#[test]
fn a_large_elastic_gang_starts_with_the_members_that_fit() {
    let cluster = cluster((0..100).map(|index| node(&format!("n{index}"), "", [("cpu", 8)])));
    let sizes = (0..1000).map(|index| asking([("cpu", if index < 400 { 8 } else { 1 })]));
    assert_eq!(place(&Unit { needed: 600.into(), ..unit(sizes) }, &cluster).unwrap().len(), 625);
}

fn advised(advice: Advice, unit: &Unit) -> Result<Vec<Name>, Wait> {
    let mut plugins = in_tree();
    plugins.push_advised("remote").unwrap();
    decide(plugins, unit, vec![advice], &racks()).map(nodes_of)
}

#[test]
fn advice_narrows_and_splits_what_the_other_plugins_leave() {
    let named = |nodes: &[&str]| Some(NodeSet { names: names(nodes), selector: None });
    let pair = gang(2, ("gpu", 8), &["rack"]);
    assert_eq!(advised(Advice::default(), &pair).unwrap(), ["b1", "b2"]);
    let located = Some(NodeSet { names: names(&["b1", "unknown"]), selector: Some(selector("rack", "a")) });
    assert_eq!(advised(Advice { located, ..Advice::default() }, &pair).unwrap(), ["a1", "a2"]);

    // The first domain is in two racks, and the required topology holds all the same.
    let domains = vec![("x".into(), named(&["a1", "b1"])), ("y".into(), named(&["a2", "a3"]))];
    let advice = Advice { domains, ..Advice::default() };
    assert_eq!(advised(advice.clone(), &pair).unwrap(), ["a2", "a3"]);
    assert_eq!(advised(advice.clone(), &gang(2, ("gpu", 8), &[])).unwrap(), ["a1", "b1"]);
    let message = advised(advice, &gang(3, ("gpu", 8), &["rack"])).unwrap_err().message;
    assert!(message.starts_with("the nearest domain, rack=a,y, fits 2"), "{message}");

    let nowhere = advised(Advice { located: named(&[]), ..Advice::default() }, &pair).unwrap_err();
    assert_eq!(nowhere.message, "the unit plugin remote left no nodes to try");
}

#[test]
fn a_plugin_that_failed_is_asked_again_sooner_than_one_that_refused() {
    for (refusal, message, is_retried) in [
        (Refusal::Refused("no".into()), "remote: no", false),
        (Refusal::Failed("down".into()), "the unit plugin remote failed: down", true),
    ] {
        let advice = Advice { refusal: Some(refusal), ..Advice::default() };
        let wait = advised(advice, &gang(1, ("gpu", 1), &[])).unwrap_err();
        assert_eq!(
            (wait.reason, &*wait.message, wait.retry_after.is_some()),
            (WaitReason::Refused, message, is_retried)
        );
    }
}
