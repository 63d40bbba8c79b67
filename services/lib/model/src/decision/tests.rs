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
fn assert_outcome<T>(outcome: Result<T, Violation>, want: &str) {
    let got = outcome.map_or_else(|violation| violation.to_string(), |_| "passes".into());
    assert!(got.contains(want), "{got}");
}

#[test]
fn each_violation_of_a_placement_is_named() {
    for (anchors, placements, want) in [
        (&[][..], &[("p", "a1"), ("q", "a1"), ("r", "a2")][..], "passes"),
        (&["a2", "deleted"], &[("p", "a1"), ("q", "a1")], "passes"),
        (&[], &[("p", "a1")], "1 pods are placed and 2 are needed"),
        (&[], &[("p", "a1"), ("p", "a2")], "pod p is placed twice"),
        (&[], &[("p", "a1"), ("z", "a2")], "pod z is placed twice or is not in the unit"),
        (&[], &[("p", "a1"), ("q", "nowhere")], "no such node"),
        (&[], &[("p", "a1"), ("q", "a1"), ("r", "a1")], "pod r does not fit node a1: insufficient cpu"),
        (&[], &[("p", "a1"), ("q", "b1")], "node b1 is outside"),
        (&[], &[("p", "x"), ("q", "x")], "node x is outside"),
        (&["b1"], &[("p", "a1"), ("q", "a2")], "node a1 is outside"),
    ] {
        let unit = Unit { anchors: anchors.iter().map(Name::new).collect(), ..gang() };
        assert_outcome(unit.check(&place(placements), &mut cluster(), &mut Counter::default()), want);
    }
}

#[test]
fn roles_and_the_gangs_selector_hold() {
    let pair = place(&[("p", "a1"), ("q", "a1")]);
    let unit = Unit { needed: Quorum::new(2, [("r".into(), 1)]), ..gang() };
    assert_outcome(unit.check(&pair, &mut cluster(), &mut Counter::default()), "too few pods of the role r");
    let mut unit = gang();
    unit.affinity.node_selector = Some(NodeSelector { terms: vec![] });
    assert_outcome(
        unit.check(&pair, &mut cluster(), &mut Counter::default()),
        "node a1 does not match the group's node selector",
    );
}

#[test]
fn exactly_the_rest_of_the_minimum_resources_is_reserved_from_free_room_in_the_domain() {
    let unit = Unit { min_resources: [("cpu", 7)].into(), ..gang() };
    for (reserve, want) in [
        (&[("a1", 1), ("a2", 2)][..], "passes"),
        (&[("a1", 2)], "fall short of the group's minimum resources by cpu 1m"),
        (&[("a1", 2), ("a2", 2)], "more than the unit may keep"),
        (&[("a1", 2), ("a1", 1)], "repeated"),
        (&[("a1", 3)], "cannot be reserved on node a1: insufficient cpu"),
        (&[("b1", 3)], "node b1 is outside"),
    ] {
        let place = Place { reserve: on_nodes(reserve), ..place(&[("p", "a1"), ("q", "a2")]) };
        assert_outcome(unit.check(&place, &mut cluster(), &mut Counter::default()), want);
    }
}

#[test]
fn only_a_starving_unit_keeps_room_and_no_more_than_it_could_use() {
    for (is_starving, reserve, want) in [
        (true, &[("a1", 4), ("a2", 2)][..], "passes"),
        (false, &[("a1", 1)], "more than the unit may keep"),
        (true, &[("a1", 4), ("a2", 3)], "more than the unit may keep"),
        (true, &[("a1", 0)], "empty"),
        (true, &[("a1", 5)], "insufficient cpu"),
        (true, &[("nowhere", 1)], "no such node"),
    ] {
        assert_outcome(Unit { is_starving, ..gang() }.check_reserve(&on_nodes(reserve), &cluster()), want);
    }
}

#[test]
fn reserved_room_is_for_its_unit_and_for_those_that_go_before_it() {
    use Precedence::*;
    use Purpose::*;
    for (owner, purpose, priority, precedence, want) in [
        ("group/ns/g", Starving, 0, Ordinary, "passes"),
        ("other", Starving, 0, Ordinary, "insufficient cpu"),
        ("other", LateMembers, 1, Ordinary, "passes"),
        ("other", Starving, 0, Running, "passes"),
        ("other", LateMembers, 0, Running, "insufficient cpu"),
        ("other", LateMembers, -1, PartBound, "passes"),
    ] {
        let (mut cluster, kept) = (cluster(), on_nodes(&[("a1", 4)]));
        let reservation = Reservation { unit: owner.into(), priority: 0, purpose };
        reservation.occupants(&kept).for_each(|occupant| _ = cluster.apply(Change::Occupant(occupant)));
        let unit = Unit { priority, precedence, ..gang() };
        assert_outcome(
            unit.check(&place(&[("p", "a1"), ("q", "a1")]), &mut cluster, &mut Counter::default()),
            want,
        );
        let overfull = place(&[("p", "a1"), ("q", "a1"), ("r", "a1")]);
        assert_outcome(unit.check(&overfull, &mut cluster, &mut Counter::default()), "insufficient cpu");
    }
}
