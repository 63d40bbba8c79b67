//! Rules about other pods within a gang, and counts that catch up from the journal. What each rule means for a lone pod
//! is checked against the real kube-scheduler, in the end-to-end tests.

use std::{cell::RefCell, collections::BTreeSet, sync::Arc};

use proptest::collection::vec;
use ullage_model::*;

use crate::{fixtures::*, histories::*};

fn replicas(count: usize, spec: SchedulingSpec) -> Unit {
    let mut unit = unit(vec![SchedulingSpec { requests: [("gpu", 1)].into(), ..spec }; count]);
    for member in &mut unit.members {
        member.labels = app("web");
    }
    unit
}

#[test]
fn members_keep_to_their_rules_about_each_other() {
    let port = HostPort { ip: "".into(), protocol: "TCP".into(), port: 80 };
    for presence in [
        with_term("web", "host", AffinityKind::Apart),
        Arc::new(PodConstraints { ports: vec![port], ..PodConstraints::default() }),
    ] {
        let apart = |count| {
            place(
                &replicas(count, SchedulingSpec { presence: presence.clone(), ..SchedulingSpec::default() }),
                &racks(),
            )
        };
        assert_eq!(apart(5).unwrap(), ["a1", "a2", "a3", "b1", "b2"]);
        assert!(apart(6).unwrap_err().message.contains("fits 5 of the 6"));
    }
    for is_required in [true, false] {
        let even = replicas(
            6,
            SchedulingSpec { spread: vec![spread("web", "rack", is_required)], ..SchedulingSpec::default() },
        );
        assert_eq!(place(&even, &racks()).unwrap().iter().filter(|node| node.starts_with('a')).count(), 3);
    }
}

#[test]
fn a_worker_that_must_be_with_its_launcher_is_placed_after_it() {
    let worker = SchedulingSpec {
        presence: with_term("launcher", "host", AffinityKind::Together),
        ..asking([("gpu", 4)])
    };
    let mut unit = unit([worker, asking([("gpu", 1)])]);
    unit.members[1].labels = app("launcher");
    assert_eq!(place(&unit, &racks()).unwrap(), ["a1", "a1"]);
}

/// A leader, and workers that must be in its rack. Each needs one GPU.
fn leader_and_workers(name: &str, workers: usize) -> Vec<Member> {
    let leader = SchedulingSpec { requests: [("cpu", 1), ("gpu", 1)].into(), ..SchedulingSpec::default() };
    let worker =
        SchedulingSpec { presence: with_term(name, "rack", AffinityKind::Together), ..leader.clone() };
    let mut members = unit([vec![leader], vec![worker; workers]].concat()).members;
    members[0].labels = app(name);
    for member in &mut members {
        member.uid = format!("{name}-{}", member.uid).into();
    }
    members
}

/// Rack a is one large node with one GPU, which is any pod's best node. The other nodes have one GPU too.
fn one_large_node_and(others: &[&str]) -> Cluster {
    let node = |name: &str, cpu| node(name, &format!("rack={}", &name[..1]), [("cpu", cpu), ("gpu", 1)]);
    cluster([node("a1", 64)].into_iter().chain(others.iter().map(|name| node(name, 2))))
}

#[test]
fn a_leader_goes_where_the_workers_that_must_join_it_fit_too() {
    let gang = |members: Vec<Member>, needed: usize| Unit { members, needed: needed.into(), ..unit([]) };
    let cluster = one_large_node_and(&["b1", "b2", "b3"]);
    for (workers, needed) in [(2, 3), (2, 1), (5, 2)] {
        assert_eq!(
            place(&gang(leader_and_workers("x", workers), needed), &cluster).unwrap(),
            ["b1", "b2", "b3"]
        );
    }
    let two = gang([leader_and_workers("x", 1), leader_and_workers("y", 2)].concat(), 5);
    let cluster = one_large_node_and(&["b1", "b2", "b3", "c1", "c2"]);
    assert_eq!(place(&two, &cluster).unwrap(), ["b1", "b2", "b3", "c1", "c2"]);
}

#[test]
fn a_leader_and_its_workers_reserve_and_preempt_only_in_a_rack_that_could_fit_them() {
    let gang = |workers| {
        let members = leader_and_workers("x", workers);
        Unit { needed: members.len().into(), members, is_starving: true, ..unit([]) }
    };
    let mut cluster = one_large_node_and(&["b1", "b2", "b3"]);
    assert_eq!(place(&gang(3), &cluster).unwrap_err().reserve, []);
    run(&mut cluster, "low", "b2", 1, PodInfo::default());
    let reserve = place(&gang(2), &cluster).unwrap_err().reserve;
    assert_eq!(Vec::from_iter(reserve.iter().map(|it| it.node.as_str())), ["b1", "b2", "b3"]);
    let urgent = Unit { priority: 1, preemption: Preemption::Allowed, ..gang(2) };
    assert_eq!(decide(in_tree(), &urgent, vec![], &cluster).unwrap().victims, ["low"]);
}

#[test]
fn preferences_hold_both_ways() {
    let mut cluster = racks();
    run(&mut cluster, "db", "b2", 0, PodInfo { labels: app("db"), ..PodInfo::default() });
    let preferring = |weight| {
        replicas(
            1,
            SchedulingSpec {
                presence: with_term("db", "rack", AffinityKind::Preferred(weight)),
                ..SchedulingSpec::default()
            },
        )
    };
    assert_eq!(place(&preferring(1), &cluster).unwrap(), ["b1"]);
    run(
        &mut cluster,
        "avoiding",
        "b1",
        0,
        PodInfo { presence: with_term("web", "host", AffinityKind::Preferred(-9)), ..PodInfo::default() },
    );
    assert_eq!(place(&preferring(1), &cluster).unwrap(), ["b2"]);
    assert_eq!(place(&preferring(-1), &cluster).unwrap(), ["a1"]);
}

#[test]
fn each_member_gets_a_local_volume_of_its_own() {
    let mut cluster = racks();
    for (name, host, bytes) in
        [("small", "b1", 1), ("large", "b1", 9), ("fitting", "b1", 2), ("other", "a3", 2)]
    {
        let shape = VolumeShape { bytes, ..VolumeShape::default() };
        let nodes = Some(selector("host", host));
        cluster.apply(Change::Volume(name.into(), Some(Volume { shape, nodes, ..Volume::default() }.into())));
    }
    let claiming = |count| {
        let mut unit = gang(count, ("gpu", 1), &[]);
        for member in &mut unit.members {
            let request = ClaimRequest {
                shape: VolumeShape { bytes: 2, ..VolumeShape::default() },
                ..ClaimRequest::default()
            };
            let mount = Mount { claim: member.uid.clone(), ..Mount::default() };
            member.claims = vec![Claim { mount, wanted: Some(request.into()), ..Claim::default() }];
        }
        unit
    };
    let place = decide(in_tree(), &claiming(3), vec![], &cluster).unwrap();
    let allocations = claiming(3).check(&place, &mut cluster, &mut PodCountCache::default()).unwrap();
    assert_eq!(
        Vec::from_iter(allocations.iter().map(|allocation| allocation.mounts[0].chosen.as_str())),
        ["other", "fitting", "large"]
    );
    let wait = decide(in_tree(), &claiming(4), vec![], &cluster).unwrap_err();
    assert!(wait.message.ends_with("5 no volume to bind or provision") && wait.wake_on_peers, "{wait:?}");
}

#[test]
fn counts_that_catch_up_equal_those_that_are_rebuilt() {
    let outcomes = RefCell::new(BTreeSet::new());
    let history = vec((any_change(), 0..3_usize), 0..120);
    for_all(24, (any_nodes(), vec(any_spec(), 3), history), |(nodes, specs, history)| {
        let mut cluster = cluster_of(nodes);
        let mut cached = PodCountCache::default();
        let units = Vec::from_iter(specs.into_iter().map(|spec| replicas(1, spec)));
        for (change, index) in history {
            cluster.apply(change);
            let Unit { namespace, members, .. } = &units[index];
            let [caught_up, rebuilt] = [&mut cached, &mut PodCountCache::default()].map(|counter| {
                let filters = FilterState::new(namespace, &members[0], &cluster, counter);
                let scores = PreferenceScores::new(namespace, &members[0], &cluster, counter);
                let of_node =
                    |id| (filters.check(id, &cluster).err(), scores.affinity(id), scores.topology_spread(id));
                Vec::from_iter(cluster.nodes().map(|(id, _)| of_node(id)))
            });
            assert_eq!(caught_up, rebuilt);
            outcomes.borrow_mut().extend(rebuilt.into_iter().map(|(failure, ..)| failure));
        }
    });
    assert_eq!(outcomes.borrow().len(), 5, "{outcomes:?}");
}

#[test]
fn a_nominated_pod_counts_for_anti_affinity_but_satisfies_no_affinity() {
    let mut cluster = racks();
    let mut preemptor = replicas(
        1,
        SchedulingSpec { presence: with_term("m", "rack", AffinityKind::Apart), ..SchedulingSpec::default() },
    );
    (preemptor.key, preemptor.priority) = ("pod/p".into(), 10);
    let assume = preemptor.assumed_pod(&preemptor.members[0], "a1".into(), Allocation::default());
    cluster.apply(Change::Occupant(preemptor.reservation(Purpose::Preempting).nominated_pod(assume)));

    let mut replacements = gang(2, ("gpu", 8), &[]);
    for member in &mut replacements.members {
        member.labels = app("m");
    }
    assert_eq!(place(&replacements, &cluster).unwrap(), ["b1", "b2"]);
    let with_kind =
        |bond| unit([SchedulingSpec { presence: with_term("web", "rack", bond), ..asking([("gpu", 1)]) }]);
    assert!(place(&with_kind(AffinityKind::Apart), &cluster).unwrap()[0].starts_with('b'));
    assert!(place(&with_kind(AffinityKind::Together), &cluster).is_err());

    let mut three = gang(3, ("gpu", 8), &[]);
    for member in &mut three.members {
        member.labels = app("m");
    }
    assert!(place(&three, &cluster).is_err());
    assert!(place(&Unit { priority: 11, ..three }, &cluster).is_ok());
}
