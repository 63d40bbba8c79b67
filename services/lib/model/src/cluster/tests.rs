use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::select,
    test_runner::{Config, RngAlgorithm, RngSeed},
};

use super::*;

fn node(name: &str, allocatable: Resources) -> Change {
    Change::Node(Node { name: name.into(), allocatable, ..Node::default() }.into())
}

fn report(name: &str, allocatable: Resources) -> Change {
    Change::Report(Report { node: name.into(), allocatable, details: Default::default() })
}

fn pod(uid: &str, node: &str, requests: Resources) -> Change {
    Change::Occupant(Occupant { uid: uid.into(), node: node.into(), requests, ..Occupant::default() })
}

fn built_from(changes: impl IntoIterator<Item = Change>) -> Cluster {
    let mut cluster = Cluster::default();
    for change in changes {
        cluster.apply(change);
    }
    cluster
}

fn capacity_and_free(cluster: &Cluster, node: &str, resource: &str) -> (i64, i64) {
    let column = cluster.column(resource);
    cluster.id(node).map_or((0, 0), |id| (column.capacity(id), column.free(id)))
}

#[test]
fn pods_count_before_their_node_comes_and_after_it_goes() {
    let mut cluster = built_from([pod("p", "n", [("cpu", 3)].into()), node("n", [("cpu", 4)].into())]);
    assert_eq!(capacity_and_free(&cluster, "n", "cpu"), (4, 1));
    cluster.apply(Change::NodeRemoved("n".into()));
    cluster.apply(node("n", [("cpu", 8)].into()));
    assert_eq!(capacity_and_free(&cluster, "n", "cpu"), (8, 5));
}

#[test]
fn the_node_wins_over_its_report_even_with_a_zero() {
    let cluster = built_from([
        node("n", [("a", 1), ("b", 0)].into()),
        report("n", [("a", 9), ("b", 9), ("c", 9)].into()),
    ]);
    assert_eq!(["a", "b", "c"].map(|resource| capacity_and_free(&cluster, "n", resource).0), [1, 0, 9]);
}

#[test]
fn allocatable_may_fall_below_what_is_requested() {
    let mut cluster = built_from([
        node("n", Resources::default()),
        pod("p", "n", [("idle", 6)].into()),
        report("n", [("idle", 2)].into()),
    ]);
    assert_eq!(capacity_and_free(&cluster, "n", "idle"), (2, 0));
    cluster.apply(Change::ReportRemoved("n".into()));
    cluster.apply(report("n", [("idle", 7)].into()));
    assert_eq!(capacity_and_free(&cluster, "n", "idle"), (7, 1));
}

#[test]
fn huge_requests_leave_no_trace() {
    let huge = || Resources::from([("cpu", i64::MAX)]);
    let mut cluster =
        built_from([node("n", [("cpu", 4)].into()), pod("p", "n", huge()), pod("q", "n", huge())]);
    cluster.apply(Change::OccupantRemoved("p".into()));
    assert_eq!(capacity_and_free(&cluster, "n", "cpu"), (4, 0));
    cluster.apply(Change::OccupantRemoved("q".into()));
    assert_eq!(capacity_and_free(&cluster, "n", "cpu"), (4, 4));
}

#[test]
fn a_repeat_changes_nothing() {
    let changes =
        [node("n", [("cpu", 4)].into()), report("n", [("a", 1)].into()), pod("p", "n", [("a", 1)].into())];
    let mut cluster = built_from(changes.clone());
    let version = cluster.version();
    for change in changes.into_iter().chain([Change::NodeRemoved("other".into())]) {
        assert!(!cluster.apply(change));
    }
    assert_eq!(cluster.version(), version);
}

#[test]
fn another_clusters_version_is_never_replayed() {
    let other = Cluster::default().version();
    assert!(Cluster::default().touched_since(other).is_none());
}

const NODES: &[&str] = &["n0", "n1", "n2", "n3"];

/// A change, with the key of the object that it is about.
fn any_change() -> impl Strategy<Value = (String, Change)> {
    let amounts = (option::of(0..6_i64), option::of(0..6_i64));
    (0..7_u8, select(NODES), 0..6_u8, amounts).prop_map(|(kind, name, uid, (a, b))| {
        let amounts = [("a", a), ("b", b)].into_iter().filter_map(|(name, it)| Some((name, it?))).collect();
        let uid = format!("p{uid}");
        match kind {
            0 | 1 => (format!("node {name}"), node(name, amounts)),
            2 => (format!("node {name}"), Change::NodeRemoved(name.into())),
            3 => (format!("report {name}"), report(name, amounts)),
            4 => (format!("report {name}"), Change::ReportRemoved(name.into())),
            5 => (uid.clone(), pod(&uid, name, amounts)),
            _ => (uid.clone(), Change::OccupantRemoved(uid.into())),
        }
    })
}

proptest! {
    #![proptest_config(Config {
        cases: 200,
        failure_persistence: None,
        rng_algorithm: RngAlgorithm::XorShift,
        rng_seed: RngSeed::Fixed(0),
        ..Config::default()
    })]

    #[test]
    fn state_is_a_function_of_the_final_objects(history in vec(any_change(), 0..80), order: u64) {
        let cluster = built_from(history.iter().map(|(_, change)| change.clone()));
        let mut last = BTreeMap::new();
        last.extend(history);
        let mut objects = Vec::from_iter(last.into_values());
        fastrand::Rng::with_seed(order).shuffle(&mut objects);
        for other in [built_from(objects), built_from(cluster.snapshot())] {
            for name in NODES {
                let amounts = |cluster| ["a", "b"].map(|resource| capacity_and_free(cluster, name, resource));
                prop_assert_eq!(amounts(&cluster), amounts(&other));
                prop_assert_eq!(cluster.id(name).is_some(), other.id(name).is_some());
            }
        }
        prop_assert!(cluster.id_limit() <= NODES.len(), "slots leak");
    }
}

#[test]
fn requests_are_counted_by_lifetime_class() {
    let reservation = Reservation { unit: "g".into(), priority: 0, purpose: crate::Purpose::Starving };
    let classes = [
        LifetimeClass::Batch,
        LifetimeClass::Service,
        LifetimeClass::Resident,
        LifetimeClass::Reserved(reservation.into()),
    ];
    let occupants = classes.into_iter().zip([1, 2, 4, 16]).map(|(class, cpu)| {
        let uid = cpu.to_string().into();
        let requests = [("cpu", cpu)].into();
        Change::Occupant(Occupant { uid, node: "n".into(), requests, tenure: class, ..Occupant::default() })
    });
    let mut cluster = built_from(occupants.chain([node("n", [("cpu", 16)].into())]));
    assert_eq!((cluster.requested(0), cluster.reserved(0)), ([("cpu", 7)].into(), [("cpu", 16)].into()));
    assert_eq!([true, false].map(|services_stay| cluster.drained(0, "cpu", services_stay)), [10, 12]);
    assert_eq!((capacity_and_free(&cluster, "n", "cpu").1, cluster.reserved_for("g").count()), (0, 1));
    cluster.apply(Change::OccupantRemoved("16".into()));
    assert_eq!((capacity_and_free(&cluster, "n", "cpu").1, cluster.reservations().count()), (9, 0));
}
