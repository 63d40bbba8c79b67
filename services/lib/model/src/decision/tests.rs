use std::sync::Arc;

use crate::*;

/// Nodes of 4 CPUs: a1 and a2 in one rack, b1 in another, and x in none.
fn cluster() -> Cluster {
    let mut cluster = Cluster::default();
    for (name, rack) in [("a1", Some("a")), ("a2", Some("a")), ("b1", Some("b")), ("x", None)] {
        let labels = rack.map(|rack| ("rack".into(), rack.into())).into_iter().collect();
        let node = Node { name: name.into(), labels, allocatable: [("cpu", 4)].into(), ..Node::default() };
        cluster.apply(Change::Node(node.into()));
    }
    cluster
}

/// A one-rack gang of three pods of 2 CPUs, of which two are needed. Each has its name as its role.
fn gang() -> Unit {
    let spec = Arc::new(SchedulingSpec { requests: [("cpu", 2)].into(), ..SchedulingSpec::default() });
    let member =
        |uid: &str| Member { uid: uid.into(), role: uid.into(), template: spec.clone(), ..Member::default() };
    Unit {
        key: "group/ns/g".into(),
        members: ["p", "q", "r"].map(member).into(),
        needed: 2.into(),
        affinity: Affinity { required_topology: vec!["rack".into()], ..Affinity::default() },
        ..Unit::default()
    }
}

fn on_nodes(on_nodes: &[(&str, i64)]) -> Vec<NodeResources> {
    on_nodes
        .iter()
        .map(|&(node, cpu)| NodeResources { node: node.into(), resources: [("cpu", cpu)].into() })
        .collect()
}

fn place(placements: &[(&str, &str)]) -> Place {
    let placements = placements.iter().map(|&(uid, node)| Placement { uid: uid.into(), node: node.into() });
    Place { placements: placements.collect(), ..Place::default() }
}

#[track_caller]
fn assert_outcome(outcome: Result<(), Violation>, unit: &Unit, reserve: &[NodeResources], want: &str) {
    let got = outcome.map_or_else(|violation| violation.describe(unit, reserve), |()| "passes".into());
    assert!(got.contains(want), "{got}");
}

#[track_caller]
fn assert_check(unit: &Unit, place: &Place, cluster: &mut Cluster, want: &str) {
    let outcome = unit.check(place, cluster, &mut PodCountCache::default()).map(drop);
    assert_outcome(outcome, unit, &place.reserve, want);
}

#[test]
fn each_violation_of_a_placement_is_named() {
    for (anchors, placements, want) in [
        (&[][..], &[("p", "a1"), ("q", "a1"), ("r", "a2")][..], "passes"),
        (&["a2", "deleted"], &[("p", "a1"), ("q", "a1")], "passes"),
        (&[], &[("p", "a1")], "1 pods are placed and 2 are needed"),
        (&[], &[("p", "a1"), ("p", "a2")], "pod p is placed twice"),
        (&[], &[("p", "a1"), ("z", "a2")], "pod z is not in the unit"),
        (&[], &[("p", "a1"), ("q", "nowhere")], "no such node"),
        (&[], &[("p", "a1"), ("q", "a1"), ("r", "a1")], "pod r does not fit node a1: insufficient cpu"),
        (&[], &[("p", "a1"), ("q", "b1")], "node b1 is outside"),
        (&[], &[("p", "x"), ("q", "x")], "node x is outside"),
        (&["b1"], &[("p", "a1"), ("q", "a2")], "node a1 is outside"),
    ] {
        let unit = Unit { anchors: anchors.iter().map(Name::new).collect(), ..gang() };
        assert_check(&unit, &place(placements), &mut cluster(), want);
    }
}

#[test]
fn roles_and_the_gangs_selector_hold() {
    let pair = place(&[("p", "a1"), ("q", "a1")]);
    let unit = Unit { needed: Quorum::new(2, [("r".into(), 1)]), ..gang() };
    assert_check(&unit, &pair, &mut cluster(), "too few pods of the role r");
    let mut unit = gang();
    unit.affinity.node_selector = Some(NodeSelector { terms: vec![] });
    assert_check(&unit, &pair, &mut cluster(), "node a1 does not match the group's node selector");
}

#[test]
fn exactly_the_rest_of_the_minimum_resources_is_reserved_from_free_capacity_in_the_domain() {
    let unit = Unit { min_resources: [("cpu", 7)].into(), ..gang() };
    for (reserve, want) in [
        (&[("a1", 1), ("a2", 2)][..], "passes"),
        (&[("a1", 2)], "fall short of the group's minimum resources by cpu 1m"),
        (&[("a1", 2), ("a2", 2)], "larger than the unit may have"),
        (&[("a1", 2), ("a1", 1)], "on node a1 is listed twice"),
        (&[("a1", 3)], "cannot be reserved on node a1: insufficient cpu"),
        (&[("b1", 3)], "node b1 is outside"),
    ] {
        let place = Place { reserve: on_nodes(reserve), ..place(&[("p", "a1"), ("q", "a2")]) };
        assert_check(&unit, &place, &mut cluster(), want);
    }
}

#[test]
fn only_a_starving_unit_reserves_resources_and_no_more_than_it_could_use() {
    for (is_starving, reserve, want) in [
        (true, &[("a1", 4), ("a2", 2)][..], "passes"),
        (false, &[("a1", 1)], "larger than the unit may have"),
        (true, &[("a1", 4), ("a2", 3)], "larger than the unit may have"),
        (true, &[("a1", 0)], "on node a1 has an amount of zero"),
        (true, &[("a1", 5)], "insufficient cpu"),
        (true, &[("nowhere", 1)], "no such node"),
    ] {
        let unit = Unit { is_starving, ..gang() };
        let reserve = on_nodes(reserve);
        assert_outcome(unit.check_reserve(&reserve, &cluster()), &unit, &reserve, want);
    }
}

#[test]
fn a_reservation_is_for_its_unit_and_for_those_that_go_before_it() {
    use Purpose::*;
    use ReservationAccess::*;
    for (owner, purpose, priority, precedence, want) in [
        ("group/ns/g", Starving, 0, Ordinary, "passes"),
        ("other", Starving, 0, Ordinary, "insufficient cpu"),
        ("other", LateMembers, 1, Ordinary, "passes"),
        ("other", Starving, 0, Running, "passes"),
        ("other", LateMembers, 0, Running, "insufficient cpu"),
        ("other", LateMembers, -1, PartBound, "passes"),
    ] {
        let mut cluster = cluster();
        let reserved = on_nodes(&[("a1", 4)]);
        let reservation = Reservation { unit: owner.into(), priority: 0, purpose };
        for occupant in reservation.occupants(&reserved) {
            cluster.apply(Change::Occupant(occupant));
        }
        let unit = Unit { priority, precedence, ..gang() };
        assert_check(&unit, &place(&[("p", "a1"), ("q", "a1")]), &mut cluster, want);
        let overfull = place(&[("p", "a1"), ("q", "a1"), ("r", "a1")]);
        assert_check(&unit, &overfull, &mut cluster, "insufficient cpu");
    }
}
