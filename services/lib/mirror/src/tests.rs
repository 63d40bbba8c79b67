use std::{fmt::Debug, sync::Arc};

use ullage_model::*;
use ullage_proto::cache as pb;

use super::*;

fn assert_round_trip<T: Wire + PartialEq + Debug>(value: T) {
    assert_eq!(T::from_wire(value.to_wire()), Ok(value));
}

fn occupant(uid: &str, node: &str) -> Change {
    Change::Occupant(Occupant {
        uid: uid.into(),
        node: node.into(),
        requests: [("cpu", 1)].into(),
        held: true,
        ..Occupant::default()
    })
}

#[test]
fn every_change_survives_the_wire() {
    let cpu = Resources::from([("cpu", 1)]);
    let details = Details {
        properties: vec![Property {
            name: "p".into(),
            values: vec!["v".into()],
            quantity: Some("-1".into()),
        }],
        taints: vec![(
            "shared_cores".into(),
            Taint { key: "k".into(), value: "v".into(), effect: TaintEffect::NoExecute },
        )],
        topology_policy: "RestrictedPodLevel".into(),
        pins_cpus: Some(true),
        pins_memory: Some(false),
        zones: vec![Zone {
            capacity: [("cpu", 2)].into(),
            id: 2,
            socket: Some(0),
            allocatable: cpu.clone(),
            allocations: vec![("ns/p/u".into(), cpu)],
        }],
    };
    let effects = [TaintEffect::NoSchedule, TaintEffect::PreferNoSchedule, TaintEffect::NoExecute];
    let node = Node {
        name: "n".into(),
        labels: [("a".into(), "b".into())].into(),
        taints: effects.map(|effect| Taint { key: "k".into(), value: "v".into(), effect }).into(),
        unschedulable: true,
        backed_off: true,
        allocatable: [("cpu", i64::MAX), ("zero", 0)].into(),
        attach_limits: [("driver", 3)].into(),
    };
    assert_round_trip(vec![
        Change::Node(node.into()),
        Change::NodeRemoved("n".into()),
        Change::Report(Report {
            node: "n".into(),
            allocatable: [("idle", 3)].into(),
            details: details.into(),
        }),
        Change::ReportRemoved("n".into()),
        occupant("p", "n"),
        Change::OccupantRemoved("p".into()),
    ]);
    let reserved =
        |purpose| LifetimeClass::Reserved(Reservation { unit: "g".into(), priority: -1, purpose }.into());
    for class in [
        LifetimeClass::Service,
        LifetimeClass::Resident,
        reserved(Purpose::Starving),
        reserved(Purpose::LateMembers),
    ] {
        assert_round_trip(Occupant { tenure: class, ..Occupant::default() });
    }
}

fn selector() -> LabelSelector {
    LabelSelector(vec![Requirement::one_of("app", ["a"])])
}

fn pods() -> PodSelector {
    PodSelector {
        labels: Some(selector()),
        namespaces: vec!["ns".into()],
        namespace_selector: Some(Default::default()),
    }
}

fn shape() -> VolumeShape {
    VolumeShape {
        class: "c".into(),
        attributes_class: "a".into(),
        bytes: 9,
        modes: vec!["m".into()],
        is_block: true,
    }
}

fn mount() -> Mount {
    Mount { claim: "ns/c".into(), driver: "d".into(), handle: "h".into(), chosen: "pv".into() }
}

fn constraints(binding: NumaBinding) -> Arc<PodConstraints> {
    let term = |bond| PodTerm { pods: pods(), topology_key: "zone".into(), bond };
    let containers = vec![Container { requests: [("cpu", 1)].into(), is_passing: true }];
    Arc::new(PodConstraints {
        ports: vec![HostPort { ip: "::1".into(), protocol: "UDP".into(), port: 53 }],
        terms: [AffinityKind::Together, AffinityKind::Apart, AffinityKind::Preferred(-5)].map(term).into(),
        alignment: Some(Alignment {
            containers,
            is_guaranteed: true,
            binding,
            also_bound: vec!["gpu".into()],
        }),
    })
}

#[test]
fn pods_and_the_objects_about_them_survive_the_wire() {
    let labels = Labels::from([("a".into(), "b".into())]);
    let pod_info = PodInfo {
        is_nominated: true,
        namespace: "ns".into(),
        name: "p".into(),
        labels: labels.clone().into(),
        priority: -2,
        created: 7,
        is_leaving: true,
        gang: "group/ns/g".into(),
        role: "worker".into(),
        is_head: false,
        presence: constraints(NumaBinding::Exclusive),
    };
    let pod = Some(pod_info.into());
    let zones = vec![(3, [("cpu", 1)].into())];
    assert_round_trip(vec![
        Change::Occupant(Occupant { pod, mounts: vec![mount()], zones, ..Occupant::default() }),
        Change::Namespace("ns".into(), Some(Labels::new())),
        Change::Namespace("ns".into(), None),
        Change::Volume("pv".into(), Some(Volume { shape: shape(), labels, nodes: None }.into())),
        Change::Budget("ns/b".into(), Some(Budget { selector: selector(), allowed: 2 })),
        Change::Gang("g".into(), Some(Gang { quorum: Quorum::new(3, [("r".into(), 1)]), priority: 4 })),
        Change::Gang("g".into(), None),
    ]);
    assert_round_trip(Place { placements: vec![], reserve: on_nodes(1), victims: vec!["v".into()] });
}

#[test]
fn a_unit_survives_the_wire_with_each_spec_sent_once() {
    use Operator::*;
    let requirement = |operator| Requirement { key: "k".into(), operator, values: vec!["1".into()] };
    let labels = [In, NotIn, Exists, DoesNotExist, Gt, Lt, Unknown].map(requirement).into();
    let selective = SchedulingSpec {
        requests: [("cpu", 1)].into(),
        node_selector: [("a".into(), "b".into())].into(),
        node_affinity: Some(NodeSelector {
            terms: vec![NodeSelectorTerm { labels, fields: vec![requirement(In)] }],
        }),
        tolerations: vec![
            Toleration { key: "".into(), value: None, effect: None },
            Toleration { key: "k".into(), value: Some("".into()), effect: Some(TaintEffect::NoExecute) },
        ],
        qos_level: "shared_cores".into(),
        preferred_nodes: vec![(7, NodeSelectorTerm::default())],
        spread: vec![Spread {
            pods: pods(),
            topology_key: "zone".into(),
            max_skew: 2,
            min_domains: 3,
            is_required: true,
            honours_affinity: false,
            honours_taints: true,
        }],
        presence: constraints(NumaBinding::Bound),
    };
    let request = ClaimRequest { shape: shape(), selector: selector(), provision_on: Some(vec![]) };
    let claim = Claim {
        mount: mount(),
        is_exclusive: true,
        nodes: vec![NodeSelector { terms: vec![] }],
        wanted: Some(request.into()),
    };
    let member = |(uid, spec): (&str, SchedulingSpec)| Member {
        uid: uid.into(),
        template: Arc::new(spec),
        role: "worker".into(),
        is_daemon: true,
        labels: Arc::new([("a".into(), "b".into()), ("own".into(), uid.into())].into()),
        claims: vec![claim.clone()],
    };
    let rule = |resource| SortRule { resource, dimension: Dimension::Available, descending: true };
    let unit = Unit {
        spared: vec!["s".into()],
        key: "group/ns/g".into(),
        namespace: "ns".into(),
        name: "g".into(),
        labels: selective.node_selector.clone().into(),
        priority: -3,
        precedence: ReservationAccess::Running,
        affinity: Affinity {
            required_topology: vec!["zone".into()],
            preferred_topology: vec!["rack".into()],
            node_selector: selective.node_affinity.clone(),
            sort_rules: [SortResource::Cpu, SortResource::Memory, SortResource::Gpu].map(rule).into(),
        },
        members: [("p", selective.clone()), ("q", SchedulingSpec::default()), ("r", selective)]
            .map(member)
            .into(),
        needed: Quorum::new(2, [("worker".into(), 1)]),
        min_resources: [("cpu", 9)].into(),
        anchors: vec!["n".into()],
        is_starving: true,
        preemption: Preemption::OfStaying,
    };
    assert_eq!(unit.to_wire().templates.len(), 2);
    assert!(Unit::from_wire(pb::Unit { templates: vec![], ..unit.to_wire() }).is_err());
    assert_round_trip(unit);
}

fn on_nodes(cpu: i64) -> Vec<NodeResources> {
    vec![NodeResources { node: "n".into(), resources: [("cpu", cpu)].into() }]
}

#[test]
fn every_wait_survives_the_wire() {
    for (index, reason) in
        [WaitReason::NoFit, WaitReason::ReclaimedShortage, WaitReason::Refused].into_iter().enumerate()
    {
        assert_round_trip(Wait {
            reason,
            message: "m".into(),
            wake_on_room: index == 0,
            wake_on_topology: index == 1,
            wake_on_peers: index == 2,
            retry_after: (index == 2).then(|| std::time::Duration::from_secs(5)),
            reserve: on_nodes(index as i64),
        });
    }
}

fn message(reset: bool, changes: Vec<Change>, sequence: Option<u64>) -> pb::WatchResponse {
    let cursor = sequence.map(|sequence| pb::Cursor { incarnation: 7, sequence });
    pb::WatchResponse { reset, changes: changes.to_wire(), cursor }
}

#[test]
fn a_snapshot_replaces_everything_and_counts_only_when_whole() {
    let mut mirror = Mirror::default();
    let at = |incarnation, sequence| pb::Cursor { incarnation, sequence };
    mirror.apply(message(true, vec![occupant("old", "n")], Some(1))).unwrap();
    mirror.apply(message(true, vec![occupant("p", "n")], None)).unwrap();
    assert!(!mirror.has_reached(at(7, 0)));
    mirror.apply(message(false, vec![occupant("q", "n")], Some(5))).unwrap();
    assert_eq!([at(7, 5), at(7, 6), at(8, 1)].map(|cursor| mirror.has_reached(cursor)), [true, false, false]);
    assert_eq!(["old", "p", "q"].map(|uid| mirror.cluster().occupant(uid).is_some()), [false, true, true]);
}

#[test]
fn a_refusal_drops_only_what_the_cache_has_not_sent() {
    let mut mirror = Mirror::default();
    for (decision, uid) in [(1, "refused"), (1, "bound-elsewhere"), (2, "undecided")] {
        let assume = |cluster: &mut Cluster| {
            cluster.apply(occupant(uid, "ours"));
            Ok(Place {
                placements: vec![Placement { uid: uid.into(), node: "ours".into() }],
                ..Place::default()
            })
        };
        mirror.assume(decision, &Unit::default(), assume).unwrap();
    }
    mirror.apply(message(false, vec![occupant("bound-elsewhere", "theirs")], Some(1))).unwrap();
    mirror.forget(1);
    let node_of = |uid| mirror.cluster().occupant(uid).map(|occupant| occupant.node.as_str());
    assert_eq!(
        ["refused", "bound-elsewhere", "undecided"].map(node_of),
        [None, Some("theirs"), Some("ours")]
    );
}

#[test]
fn a_reservation_is_assumed_only_until_the_cache_has_one_for_the_unit() {
    let mut mirror = Mirror::default();
    let unit = Unit { key: "g".into(), ..Unit::default() };
    let reserve = |mirror: &mut Mirror, decision, cpu| {
        mirror
            .assume(decision, &unit, |_| Err(Wait { reserve: on_nodes(cpu), ..Wait::default() }))
            .unwrap_err();
    };
    let reserved = |mirror: &Mirror| {
        mirror.cluster().reserved_for("g").find_map(|reserved| reserved.requests.get("cpu"))
    };
    reserve(&mut mirror, 1, 1);
    assert_eq!(reserved(&mirror), Some(1));
    mirror.forget(1);
    assert_eq!(reserved(&mirror), None);

    let theirs = unit.reservation(Purpose::Starving).occupants(&on_nodes(2)).map(Change::Occupant).collect();
    mirror.apply(message(false, theirs, Some(1))).unwrap();
    reserve(&mut mirror, 2, 3);
    mirror.forget(2);
    assert_eq!(reserved(&mirror), Some(2));
}
