//! The first three tests have the inputs and the results of Katalyst's own.

use std::sync::Arc;

use super::*;
use crate::{
    Change, Container, Details,
    NumaBinding::{self, *},
    Occupant, PodConstraints, PodInfo, Report, Resources, Transaction, Zone,
    resources::{CPU, MEMORY},
};

const SC: &str = "SingleNUMANodeContainerLevel";
const SP: &str = "SingleNUMANodePodLevel";
const NC: &str = "NumericContainerLevel";

/// CPUs, GiB and GPUs.
fn amounts((cpu, memory, gpus): (f64, i64, i64)) -> Resources {
    Resources::from([(CPU, (cpu * 1000.0) as i64), (MEMORY, memory), ("Gpu", gpus)])
        .filter(|_, amount| amount > 0)
}

fn pod(containers: &[(f64, i64, i64)], binding: NumaBinding) -> Alignment {
    let container = |&sizes| Container { requests: amounts(sizes), is_passing: false };
    Alignment {
        containers: containers.iter().map(container).collect(),
        is_guaranteed: true,
        binding,
        also_bound: vec![],
    }
}

/// Two zones to a socket. `used` are the zones in which `consumer` has `taken`.
fn details(
    policy: &str,
    count: u32,
    each: (f64, i64, i64),
    used: &[u32],
    taken: (&str, (f64, i64, i64)),
) -> Details {
    let zone = |id| Zone {
        id,
        socket: Some(id / 2),
        allocatable: amounts(each),
        allocations: Vec::from_iter(used.contains(&id).then(|| (taken.0.into(), amounts(taken.1)))),
        ..Zone::default()
    };
    Details { topology_policy: policy.into(), zones: (0..count).map(zone).collect(), ..Details::default() }
}

fn empty(policy: &str, each: (f64, i64, i64)) -> Details {
    details(policy, 2, each, &[], ("", each))
}

fn report(cluster: &mut Cluster, details: Details) {
    cluster.apply(Change::Report(Report { node: "n".into(), details: details.into(), ..Report::default() }));
}

fn node(details: Details) -> Cluster {
    let mut cluster = Cluster::default();
    report(&mut cluster, details);
    cluster
}

/// Which of Katalyst's five nodes take the pod.
fn passing(policy: &str, pod: &Alignment) -> String {
    let nodes = [
        ('A', 2, (4.0, 8, 4), &[][..]),
        ('B', 2, (2.0, 4, 2), &[]),
        ('C', 2, (4.0, 8, 4), &[1]),
        ('D', 4, (2.0, 4, 0), &[1, 2]),
        ('E', 4, (2.0, 4, 0), &[2, 3]),
    ];
    let takes = |&(_, count, each, used): &(char, u32, (f64, i64, i64), &[u32])| {
        let taken = ("ns/other/other", (1.0, 2, each.2.min(2)));
        predict(pod, 0, &node(details(policy, count, each, used, taken))).is_ok()
    };
    nodes.iter().filter(|node| takes(node)).map(|node| node.0).collect()
}

/// Binds the pod where it is predicted to go, and returns those zones.
fn admit(cluster: &mut Cluster, uid: &str, alignment: &Alignment) -> Option<Vec<u32>> {
    let zones = predict(alignment, 0, cluster).ok()?;
    let ids = zones.iter().map(|(id, _)| *id).collect();
    let presence =
        Arc::new(PodConstraints { alignment: Some(alignment.clone()), ..PodConstraints::default() });
    let pod = Some(Arc::new(PodInfo { presence, ..PodInfo::default() }));
    cluster.apply(Change::Occupant(Occupant {
        uid: uid.into(),
        node: "n".into(),
        pod,
        zones,
        ..Occupant::default()
    }));
    Some(ids)
}

#[test]
fn the_kubelets_policy_holds_for_guaranteed_pods_with_whole_cpus() {
    let (big, small) = ((4.0, 8, 0), (2.0, 4, 0));
    for (policy, containers, want) in [
        (SC, &[big][..], "AC"),
        (SC, &[small, small], "ABCDE"),
        (SP, &[small, small], "AC"),
        (NC, &[big], "ABCDE"),
        (SC, &[(0.35, 8, 0)], "ABCDE"),
    ] {
        assert_eq!(passing(policy, &pod(containers, None)), want, "{policy} {containers:?}");
    }
    let mut extended = pod(&[big], None);
    extended.containers[0].requests = amounts(big).plus(&[("a/b", 200)].into());
    assert_eq!(passing(SC, &extended), "AC");
    assert_eq!(passing(SC, &Alignment { is_guaranteed: false, ..pod(&[big], None) }), "ABCDE");
}

#[test]
fn a_bound_pod_keeps_each_container_in_one_zone() {
    for (policy, containers, binds_gpus, want) in [
        (SC, &[(4.0, 8, 0)][..], false, "AC"),
        (NC, &[(4.0, 8, 6)], false, "AC"),
        (NC, &[(4.0, 8, 6)], true, ""),
        (NC, &[(2.0, 4, 3); 2], false, "ABCDE"),
        // Katalyst also passes C, by checking only the first container. The second would find 2 GPUs there.
        (NC, &[(2.0, 4, 3); 2], true, "ADE"),
    ] {
        let also_bound = Vec::from_iter(binds_gpus.then(|| "Gpu".into()));
        assert_eq!(
            passing(policy, &Alignment { also_bound, ..pod(containers, Bound) }),
            want,
            "{containers:?}"
        );
    }
    assert_eq!(predict(&pod(&[(1.0, 1, 0)], Bound), 0, &node(Details::default())), Err(FilterFailure::Numa));
}

#[test]
fn an_exclusive_pod_takes_whole_zones_in_one_socket_and_no_others() {
    let exclusive = pod(&[(2.0, 4, 0)], Exclusive);
    assert_eq!(passing(SC, &exclusive), "ABCDE");
    assert_eq!(passing(NC, &pod(&[(4.0, 8, 0)], Exclusive)), "ABCE");

    let mut a = node(empty(SC, (4.0, 8, 4)));
    assert_eq!(
        ["p", "q", "r"].map(|uid| admit(&mut a, uid, &exclusive)),
        [Some(vec![0]), Some(vec![1]), Option::None]
    );
    a.apply(Change::OccupantRemoved("q".into()));
    // The kubelet turns out to have put it in the other zone, and reports only what it asked for.
    report(&mut a, details(SC, 2, (4.0, 8, 4), &[1], ("ns/p/p", (2.0, 0, 0))));
    assert_eq!(
        ["s", "t"].map(|uid| admit(&mut a, uid, &pod(&[(4.0, 1, 0)], Bound)).is_some()),
        [true, false]
    );
    assert_eq!(admit(&mut a, "u", &pod(&[(1.0, 1, 0)], Bound)), Option::None);
}

#[test]
fn pods_count_before_the_report_covers_them_and_not_twice_afterwards() {
    let gpus = |count| Alignment { is_guaranteed: false, ..pod(&[(0.0, 0, count)], None) };
    for consumer in ["ns/p/p", ""] {
        let mut cluster = node(empty(SC, (4.0, 8, 4)));
        let admitted =
            [("p", 3), ("q", 3), ("r", 2)].map(|(uid, count)| admit(&mut cluster, uid, &gpus(count)));
        assert_eq!(admitted, [Some(vec![0]), Some(vec![1]), Option::None]);
        report(&mut cluster, details(SC, 2, (4.0, 8, 4), &[0], (consumer, (0.0, 0, 3))));
        let admitted = [("r", 2), ("s", 1), ("t", 1), ("u", 1)]
            .map(|(uid, n)| admit(&mut cluster, uid, &gpus(n)).is_some());
        assert_eq!(admitted, [false, true, true, false], "{consumer:?}");
    }
}

#[test]
fn restricted_takes_only_as_many_zones_as_an_empty_node_would() {
    let restricted =
        |used: &[u32]| node(details("RestrictedPodLevel", 2, (4.0, 0, 4), used, ("ns/o/o", (1.0, 0, 0))));
    assert_eq!(admit(&mut restricted(&[0, 1]), "p", &pod(&[(4.0, 0, 0)], None)), Option::None);
    assert_eq!(admit(&mut restricted(&[0, 1]), "p", &pod(&[(6.0, 0, 0)], None)), Some(vec![0, 1]));
    assert_eq!(admit(&mut restricted(&[]), "p", &pod(&[(6.0, 0, 1)], None)), Option::None);
}

#[test]
fn only_what_the_kubelet_pins_is_aligned() {
    for (pins_cpus, pins_memory, sizes, fits) in [
        (Some(true), Some(false), (4.0, 12, 0), true),
        (Some(false), Some(false), (6.0, 12, 0), true),
        (Some(true), Some(true), (0.5, 12, 0), false),
        (Option::None, Option::None, (4.0, 12, 0), false),
    ] {
        let cluster = node(Details { pins_cpus, pins_memory, ..empty(SC, (4.0, 8, 0)) });
        assert_eq!(predict(&pod(&[sizes], None), 0, &cluster).is_ok(), fits, "{sizes:?}");
    }
}

#[test]
fn a_container_must_follow_the_init_container_whose_cpus_it_reuses() {
    let cluster = node(details(SC, 2, (4.0, 0, 0), &[0], ("ns/o/o", (2.0, 0, 0))));
    let mut with_init = pod(&[(1.0, 0, 0), (4.0, 0, 0)], None);
    assert!(predict(&with_init, 0, &cluster).is_ok());
    with_init.containers[0].is_passing = true;
    assert_eq!(predict(&with_init, 0, &cluster), Err(FilterFailure::Numa));
}

#[test]
fn a_plan_frees_its_victims_zones_but_a_pod_that_has_gone_keeps_them_until_the_report_says_so() {
    let gpus = Alignment { is_guaranteed: false, ..pod(&[(0.0, 0, 4)], None) };
    for consumer in ["ns/q/q", ""] {
        let mut cluster = node(empty(SC, (4.0, 8, 4)));
        for uid in ["p", "q"] {
            admit(&mut cluster, uid, &gpus);
        }
        let mut full = details(SC, 2, (4.0, 8, 4), &[0, 1], (consumer, (0.0, 0, 4)));
        full.zones[0].allocations[0].0 = consumer.replace('q', "p").into();
        report(&mut cluster, full);
        let zone = |cluster: &Cluster| predict(&gpus, 0, cluster).map(|zones| zones[0].0);
        let mut dry_run = Transaction::new(&mut cluster);
        dry_run.remove("q");
        assert_eq!(zone(&dry_run), Ok(1), "{consumer:?}");
        drop(dry_run);
        assert_eq!(zone(&cluster), Err(FilterFailure::Numa));
        cluster.apply(Change::OccupantRemoved("q".into()));
        assert_eq!(zone(&cluster), Err(FilterFailure::Numa));
    }
}

#[test]
fn an_exclusive_pod_keeps_its_zone_when_the_report_names_nobody() {
    let mut cluster = node(empty(SC, (4.0, 0, 0)));
    assert_eq!(admit(&mut cluster, "p", &pod(&[(2.0, 0, 0)], Exclusive)), Some(vec![0]));
    assert_eq!(admit(&mut cluster, "q", &pod(&[(3.0, 0, 0)], None)), Some(vec![1]));
    let mut used = details(SC, 2, (4.0, 0, 0), &[0, 1], ("", (2.0, 0, 0)));
    used.zones[1].allocations[0].1 = amounts((3.0, 0, 0));
    report(&mut cluster, used);
    assert_eq!(admit(&mut cluster, "r", &pod(&[(2.0, 0, 0)], None)), Option::None);
    assert_eq!(admit(&mut cluster, "r", &pod(&[(1.0, 0, 0)], None)), Some(vec![1]));
}
