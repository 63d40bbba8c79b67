use std::sync::Arc;

use crate::*;

/// The labels of a pod whose UID starts with its subgroup's name. The gang needs one subgroup, of two pods in one rack.
fn labels(uid: &str) -> Arc<Labels> {
    let mut own = Subgroup::new(&uid[..1], 2);
    own.required = vec!["rack".into()];
    let path = if uid == "loose" { vec![] } else { vec![Subgroup::new("", 1), own] };
    Arc::new(Subgroup::label(&path).into_iter().collect())
}

fn uids(text: &str) -> Vec<Name> {
    text.split_whitespace().map(Name::new).collect()
}

#[test]
fn a_placement_leaves_no_subgroup_incomplete_or_split() {
    let mut cluster = Cluster::default();
    for name in ["x", "y"] {
        let labels = [("rack".into(), name.into())].into();
        cluster.apply(Change::Node(Node { name: name.into(), labels, ..Node::default() }.into()));
    }
    let member = |uid: Name| Member { labels: labels(&uid), uid, ..Member::default() };
    let members = uids("a1 a2 a3 b1 b2 loose").into_iter().map(member).collect();
    let unit = Unit { members, needed: 1.into(), ..Unit::default() };
    for (on_x, on_y, want) in [
        ("a1 a3", "loose", ""),
        ("a1 a2 a3", "b1 b2", ""),
        ("loose", "", "too few subgroups are complete"),
        ("a1 a2", "b1", "the subgroup b is left incomplete"),
        ("a1 a2", "a3", "node y is outside the group's required topology domain"),
    ] {
        let on = |text, node: &'static str| {
            uids(text).into_iter().map(move |uid| Placement { uid, node: node.into() })
        };
        let place = Place { placements: on(on_x, "x").chain(on(on_y, "y")).collect(), ..Place::default() };
        let violation = unit.check(&place, &mut cluster, &mut PodCountCache::default()).err();
        assert_eq!(violation.map(|it| it.describe(&unit, &[])).unwrap_or_default(), want);
    }
}

#[test]
fn a_victims_subgroup_stays_complete_or_goes_whole() {
    let mut cluster = Cluster::default();
    cluster.apply(Change::Gang("g".into(), Some(Gang { quorum: 1.into(), priority: 0 })));
    for uid in uids("a1 a2 a3 b1 b2 c1 loose") {
        let pod = Some(PodInfo { labels: labels(&uid), gang: "g".into(), ..PodInfo::default() }.into());
        cluster.apply(Change::Occupant(Occupant { uid, node: "x".into(), pod, ..Occupant::default() }));
    }
    let unit = Unit { priority: 1, preemption: Preemption::Allowed, ..Unit::default() };
    for (victims, want) in [
        ("a1 loose c1", ""),
        ("a1 b1 b2", ""),
        ("a1 a2 a3 b1 b2 c1 loose", ""),
        ("b1", "a subgroup of its gang would be left running incomplete"),
        ("a1 a2", "a subgroup of its gang would be left running incomplete"),
        ("a1 a2 a3 b1 b2", "its gang would be left running with too few complete subgroups"),
    ] {
        let why = match unit.check_victims(&uids(victims), std::iter::empty(), &cluster) {
            Err(Violation::BadVictim { why, .. }) => why,
            other => other.map(|()| "").unwrap(),
        };
        assert_eq!(why, want, "{victims}");
    }
}
