//! Reservations by known ends, backfill, moves and expected starts. The date is zero.

use ullage_engine::{consolidate, forecast, forecast_all};
use ullage_model::{derived_labels::*, *};

use crate::fixtures::*;

fn labels(key: &str, number: i64) -> std::sync::Arc<Labels> {
    Labels::from([(key.into(), number.to_string().into())]).into()
}

/// Nodes of 8 GPUs. Each pod has a name that begins with its node's, its GPUs, and its end or 0.
fn running(nodes: &[&str], pods: &[(&str, i64, i64)]) -> Cluster {
    let mut cluster = cluster(nodes.iter().map(|name| node(name, &format!("host={name}"), [("gpu", 8)])));
    for &(name, gpus, end) in pods {
        let labels = if end > 0 { labels(ENDS, end) } else { app(name) };
        run(
            &mut cluster,
            name,
            &name[..1],
            gpus,
            PodInfo { name: name.into(), labels, ..PodInfo::default() },
        );
    }
    cluster
}

/// A lone pod that runs for so many seconds, or does not say.
fn lone(name: &str, gpus: i64, seconds: i64) -> Unit {
    let mut unit =
        Unit { key: format!("pod/{name}").into(), name: name.into(), ..gang(1, ("gpu", gpus), &[]) };
    unit.members[0].uid = name.into();
    if seconds > 0 {
        unit.members[0].labels = labels(RUN_TIME, seconds);
    }
    unit
}

/// Reserves for the unit as a cache would, and returns the nodes.
fn starve(unit: &Unit, cluster: &mut Cluster) -> Vec<Name> {
    let reserve =
        decide(in_tree(), &Unit { is_starving: true, ..unit.clone() }, vec![], cluster).unwrap_err().reserve;
    for occupant in unit.reservation(Purpose::Starving).occupants(&reserve) {
        cluster.apply(Change::Occupant(occupant));
    }
    cluster.set_backfill_date(unit.key.clone(), cluster.start_of(&unit.key).map(|start| start.date));
    reserve.into_iter().map(|it| it.node).collect()
}

#[test]
fn each_unit_reserves_what_is_free_soonest_and_no_other_has() {
    let cluster =
        &mut running(&["a", "b", "c", "d"], &[("a1", 1, 0), ("b1", 1, 900), ("c1", 8, 300), ("d1", 7, 600)]);
    assert_eq!(starve(&gang(2, ("gpu", 8), &[]), cluster), ["c", "d"]);
    assert_eq!(["x", "y"].map(|name| starve(&lone(name, 8, 0), cluster)), [["b"], ["a"]]);
    assert_eq!(starve(&lone("z", 8, 0), cluster), ["c"], "only a plan on others' nodes is left");
}

#[test]
fn a_unit_uses_a_reservation_only_if_it_ends_before_the_start() {
    let cluster = &mut running(&["a"], &[("a1", 1, 600)]);
    starve(&lone("large", 8, 0), cluster);
    for (seconds, fits) in [(595, true), (596, false), (0, false)] {
        let unit = lone("short", 4, seconds);
        let place = Place {
            placements: vec![Placement { uid: "short".into(), node: "a".into() }],
            ..Place::default()
        };
        assert_eq!(unit.check(&place, cluster, &mut PodCountCache::default()).is_ok(), fits);
        assert_eq!(with_defaults().place(&unit, vec![], cluster).is_ok(), fits);
        cluster.take("short");
        assert_eq!(cluster.reservations().len(), 1);
    }
}

/// `POD>NODE` for each move. Only the pod called `picky` has a node selector, which is its own node.
fn moves(unit: &Unit, cluster: &mut Cluster, picky: &str) -> Vec<String> {
    let movable = |it: &Occupant| {
        let node_selector = Labels::from_iter((it.uid == picky).then(|| ("host".into(), it.node.clone())));
        Movable::new(it, SchedulingSpec { node_selector, ..asking(it.requests.clone()) }.into(), vec![])
    };
    let movable = Vec::from_iter(cluster.occupants().filter_map(movable));
    let count = cluster.occupants().count();
    let plan = consolidate(&mut with_defaults(), (unit, &[]), &movable, cluster);
    assert_eq!(cluster.occupants().count(), count);
    let mut moves =
        Vec::from_iter(plan.iter().flat_map(|it| &it.moves).map(|it| format!("{}>{}", it.uid, it.node)));
    moves.sort();
    moves
}

#[test]
fn the_fewest_pods_move_that_fit_elsewhere_under_their_own_constraints() {
    let pods = [("a1", 1, 0), ("a2", 1, 0), ("b1", 2, 0), ("c1", 7, 0)];
    let (cluster, large) = (&mut running(&["a", "b", "c"], &pods), &lone("large", 8, 0));
    assert_eq!(moves(large, cluster, ""), ["b1>a"]);
    assert_eq!(moves(large, cluster, "b1"), ["a1>b", "a2>b"]);
    assert_eq!(moves(&gang(2, ("gpu", 8), &[]), cluster, ""), [""; 0], "13 GPUs are free");

    let selector = LabelSelector(vec![Requirement::one_of("app", ["b1"])]);
    cluster.apply(Change::Budget("/b".into(), Some(Budget { selector, allowed: 0 })));
    assert_eq!(moves(large, cluster, ""), ["a1>b", "a2>b"]);
}

#[test]
fn two_pods_are_not_given_the_same_room() {
    let pods = [("a1", 3, 0), ("a2", 3, 0), ("b1", 4, 0), ("c1", 6, 0), ("d1", 6, 0)];
    assert_eq!(moves(&lone("large", 8, 0), &mut running(&["a", "b", "c", "d"], &pods), ""), [""; 0]);
}

fn expected(unit: &Unit, ahead: &[Unit], cluster: &Cluster) -> (Option<i64>, String) {
    let forecast = forecast(&mut with_defaults(), unit, ahead.to_vec(), copy(cluster));
    let each = forecast.after.iter().map(|it| format!("{} {:?}", it.job.replace("pod//", ""), it.end));
    (forecast.start, Vec::from_iter(each).join(", "))
}

#[test]
fn a_start_follows_from_the_ends_of_running_pods_and_of_the_units_ahead() {
    let cluster = &running(&["a", "b"], &[("a1", 4, 100), ("a2", 4, 200), ("b1", 2, 50), ("b2", 6, 0)]);
    let large = &lone("large", 8, 0);
    assert_eq!(expected(&lone("small", 4, 0), &[], cluster), (Some(100), "a1 Some(100)".into()));
    assert_eq!(expected(large, &[], cluster), (Some(200), "a1 Some(100), a2 Some(200)".into()));
    assert_eq!(expected(large, &[lone("first", 8, 300)], cluster).0, Some(500));
    let (start, after) = expected(&gang(2, ("gpu", 8), &[]), &[], cluster);
    assert_eq!((start, after.as_str()), (None, "b1 Some(50), a1 Some(100), a2 Some(200), b2 None"));
    assert_eq!(expected(&lone("huge", 9, 0), &[], cluster), (None, "".into()));
}

#[test]
fn the_units_ahead_do_not_put_off_one_that_has_a_reservation() {
    let (cluster, large) = (&mut running(&["a"], &[("a1", 4, 100), ("a2", 4, 200)]), &lone("large", 8, 0));
    starve(large, cluster);
    assert_eq!(expected(large, &[lone("older", 4, 900)], cluster).0, Some(200));
}

#[test]
fn a_reservation_puts_off_no_unit_of_a_higher_priority() {
    let (cluster, holder) = (&mut running(&["a"], &[("a1", 8, 100)]), lone("holder", 8, 300));
    starve(&holder, cluster);
    for (priority, starts) in [(holder.priority, [400, 100]), (holder.priority + 1, [100, 150])] {
        let unit = Unit { priority, preemption: Preemption::Never, ..lone("polite", 8, 50) };
        assert_eq!(expected(&unit, std::slice::from_ref(&holder), cluster).0, Some(starts[0]));
        let mut all = forecast_all(&mut with_defaults(), vec![unit, holder.clone()], copy(cluster));
        all.sort_by(|a, b| b.0.cmp(&a.0));
        assert_eq!(Vec::from_iter(all.iter().map(|it| it.1)), starts);
    }
}
