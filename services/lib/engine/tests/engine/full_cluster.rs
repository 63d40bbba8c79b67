//! The work that a full cluster takes, counted in the engine's own steps.

use std::{cell::Cell, sync::Arc};

use fastrand::Rng;
use proptest::collection::vec;
use ullage_engine::{Advice, Engine, NodeSet, Strategy};
use ullage_model::*;

use crate::{fixtures::*, histories::for_all};

fn engine() -> Engine {
    Engine::new(Strategy::Spread, in_tree())
}

/// Each node has 8 GPUs, taken by pods of this size and of priority 0.
fn full(nodes: usize, gpus: i64, pod_info: PodInfo) -> Cluster {
    let mut cluster =
        cluster((0..nodes).map(|n| node(&format!("n{n}"), &format!("host=n{n}"), [("gpu", 8)])));
    for (n, index) in (0..nodes).flat_map(|n| (0..8 / gpus).map(move |index| (n, index))) {
        run(&mut cluster, &format!("v{n}-{index}"), &format!("n{n}"), gpus, pod_info.clone());
    }
    cluster
}

fn urgent(unit: Unit) -> Unit {
    Unit { priority: 10, preemption: Preemption::Allowed, ..unit }
}

fn with_claims(mut unit: Unit) -> Unit {
    for member in &mut unit.members {
        let request = ClaimRequest { provision_on: Some(Vec::new()), ..ClaimRequest::default() };
        let mount = Mount { claim: member.uid.clone(), ..Mount::default() };
        member.claims = vec![Claim { mount, wanted: Some(request.into()), ..Claim::default() }];
    }
    unit
}

#[test]
fn a_second_search_for_victims_looks_only_at_what_has_changed() {
    let mut cluster = full(300, 1, PodInfo { labels: app("v"), ..PodInfo::default() });
    let mut engine = engine();
    let pod = urgent(gang(1, ("gpu", 2), &[]));
    let mut search =
        |cluster: &mut Cluster| (engine.place(&pod, vec![], cluster).is_ok(), engine.last_work().steps);
    let (_, first) = search(&mut cluster);
    let (is_found, second) = search(&mut cluster);
    assert!(is_found && second < first / 30, "{first} and then {second}");

    for (allowed, is_found) in [(1, false), (2, true)] {
        let budget = Budget { selector: pods_of("v").labels.unwrap(), allowed };
        cluster.apply(Change::Budget("/all".into(), Some(budget)));
        assert_eq!(search(&mut cluster).0, is_found, "{allowed} allowed");
    }
}

/// A change that affects what preemption costs.
#[derive(Clone, Debug)]
enum CostChange {
    /// An app's budget allows this many evictions, or is removed.
    Budget(&'static str, Option<u32>),
    /// A gang gets a quorum and a priority, or is removed.
    Gang(&'static str, Option<(usize, i32)>),
    /// A node gets two pods of an app, each with a priority and perhaps in the gang of that name.
    Pods(&'static str, usize, [(i32, bool); 2]),
}

fn any_cost_change() -> impl proptest::strategy::Strategy<Value = CostChange> {
    use proptest::{array::uniform2, bool::weighted, option, prop_oneof, sample::select, strategy::Strategy};
    let name = || select(&["a", "b", "c"][..]);
    let pods = uniform2((select(&[0, 5, 20][..]), weighted(0.3)));
    prop_oneof![
        1 => (name(), option::of(0..4_u32)).prop_map(|(name, allowed)| CostChange::Budget(name, allowed)),
        1 => (name(), option::of((1..4_usize, select(&[0, 20][..])))).prop_map(|(name, it)| CostChange::Gang(name, it)),
        4 => (name(), 0..12_usize, pods).prop_map(|(name, node, pods)| CostChange::Pods(name, node, pods)),
    ]
}

impl CostChange {
    fn apply(self, cluster: &mut Cluster) {
        match self {
            Self::Budget(name, allowed) => {
                let budget =
                    allowed.map(|allowed| Budget { selector: pods_of(name).labels.unwrap(), allowed });
                cluster.apply(Change::Budget(format!("/{name}").into(), budget));
            }
            Self::Gang(name, gang) => {
                let gang = gang.map(|(quorum, priority)| Gang { quorum: quorum.into(), priority });
                cluster.apply(Change::Gang(name.into(), gang));
            }
            Self::Pods(name, n, pods) => {
                for (index, (priority, is_member)) in pods.into_iter().enumerate() {
                    let gang = if is_member { name.into() } else { Name::default() };
                    let pod_info = PodInfo { labels: app(name), gang, priority, ..PodInfo::default() };
                    run(cluster, &format!("v{n}-{index}"), &format!("n{n}"), 4, pod_info);
                }
            }
        }
    }
}

#[test]
fn a_cached_table_of_costs_gives_as_cheap_a_plan_as_a_new_engine() {
    let plans = Cell::new(0);
    for_all(16, vec((any_cost_change(), 1..=2_i64), 0..150), |history| {
        let mut cluster = full(12, 8, PodInfo::default());
        let mut cached = engine();
        for (change, size) in history {
            change.apply(&mut cluster);
            let pod = urgent(gang(1, ("gpu", 4 * size), &[]));
            let [by_cached, by_new] = [&mut cached, &mut engine()].map(|engine| {
                let victims = engine.place(&pod, vec![], &mut cluster).ok()?.victims;
                let priority = victims
                    .iter()
                    .map(|uid| pod.victim_priority(cluster.occupant(uid).unwrap(), &cluster))
                    .max();
                Some((priority, victims.len()))
            });
            assert_eq!(by_cached, by_new);
            plans.update(|count| count + usize::from(by_new.is_some()));
        }
    });
    assert!(plans.get() > 300, "{plans:?}");
}

#[test]
fn members_with_equivalent_claims_share_a_pod_class() {
    let mut cluster = full(200, 4, PodInfo::default());
    let plain = urgent(gang(100, ("gpu", 8), &[]));
    let [without, with] = [plain.clone(), with_claims(plain)].map(|unit| {
        let mut engine = engine();
        assert_eq!(engine.place(&unit, vec![], &mut cluster).unwrap().victims.len(), 200);
        engine.last_work().steps
    });
    assert!(with < 3 * without, "{with} against {without}");

    // As pod classes of one, they would be more than a capacity matrix can hold.
    let starving = Unit { is_starving: true, ..with_claims(gang(1000, ("gpu", 8), &[])) };
    let wait = engine().place(&starving, vec![], &mut full(1100, 8, PodInfo::default())).unwrap_err();
    assert_eq!(wait.reserve.len(), 1000);
}

#[test]
fn a_large_victim_gang_is_not_tried_out_for_every_domain() {
    let mut cluster = full(500, 2, PodInfo { gang: "victim".into(), ..PodInfo::default() });
    cluster.apply(Change::Gang("victim".into(), Some(Gang { quorum: 2000.into(), priority: 0 })));
    let mut engine = engine();
    let place = engine.place(&urgent(gang(2, ("gpu", 4), &["host"])), vec![], &mut cluster).unwrap();
    let work = engine.last_work();
    assert!(place.victims.len() == 2000 && !work.is_cut_off && work.steps < 500_000, "{work:?}");
}

#[test]
fn a_search_that_is_cut_off_says_so() {
    let mut cluster = full(100, 1, PodInfo::default());
    let mut engine = engine();
    let unit = urgent(gang(50, ("gpu", 8), &[]));
    engine.set_max_steps(Some(1000));
    let wait = engine.place(&unit, vec![], &mut cluster).unwrap_err();
    assert!(
        wait.message.ends_with("the search was cut off at its limit, so a placement may exist"),
        "{wait:?}"
    );
    assert!(engine.last_work().steps < 3000 && cluster.occupants().count() == 800);
    engine.set_max_steps(None);
    assert!(engine.place(&unit, vec![], &mut cluster).is_ok() && !engine.last_work().is_cut_off);
}

#[test]
fn a_victim_gangs_other_nodes_are_no_candidates_outside_the_domain() {
    let mut cluster = racks();
    for (uid, node) in [("x", "a1"), ("y", "b1")] {
        run(&mut cluster, uid, node, 8, PodInfo { gang: "victim".into(), ..PodInfo::default() });
    }
    for node in ["a2", "a3", "b2"] {
        run(&mut cluster, node, node, 8, PodInfo { priority: 5, ..PodInfo::default() });
    }
    cluster.apply(Change::Gang("victim".into(), Some(Gang { quorum: 2.into(), priority: 0 })));
    let nodes = place(&urgent(gang(2, ("gpu", 8), &["rack"])), &cluster).unwrap();
    assert_eq!(nodes[0][..1], nodes[1][..1]);
}

#[test]
fn schedulers_with_different_shares_choose_different_nodes_until_a_share_is_full() {
    let cluster = cluster((0..8).map(|n| node(&format!("n{n}"), &format!("rack=r{}", n / 2), [("gpu", 8)])));
    let nodes = |index, unit: &Unit| {
        let mut engine = engine();
        engine.set_share(Share::new(index, 2));
        nodes_of(decide_by(engine, unit, vec![], &cluster).unwrap())
    };
    for unit in [gang(4, ("gpu", 8), &[]), gang(2, ("gpu", 8), &["rack"])] {
        let first = nodes(0, &unit);
        let second = nodes(1, &unit);
        assert!(first.iter().all(|node| !second.contains(node)), "{first:?} and {second:?}");
    }
    assert_eq!(nodes(0, &gang(8, ("gpu", 8), &[])).len(), 8);
}

/// A plugin that names every node makes the engine score each of them, which is the oracle here.
#[test]
fn rules_and_preferences_choose_the_node_that_scoring_every_node_does() {
    const KEYS: [&str; 3] = ["zone", "rack", "host"];
    let mut placed = 0;
    for seed in 0..12 {
        let rng = &mut Rng::with_seed(seed);
        let mut cluster = Cluster::default();
        let mut indexed = engine();
        let set_node = |n: usize, rng: &mut Rng, cluster: &mut Cluster| {
            let labels =
                [format!("zone={}", rng.u8(..3)), format!("rack={}", rng.u8(..15)), format!("host={n}")];
            let labels = Vec::from_iter(labels.into_iter().filter(|_| rng.u8(..20) > 0)).join(",");
            let allocatable = [("cpu", rng.i64(4..12)), ("memory", 100)];
            cluster.apply(Change::Node(node(&format!("n{n}"), &labels, allocatable).into()));
        };
        for n in 0..40 {
            set_node(n, rng, &mut cluster);
        }
        for step in 0..80 {
            match rng.u8(..10) {
                0 => set_node(rng.usize(..50), rng, &mut cluster),
                1 | 2 => {
                    cluster.take(&rng.usize(..80).to_string());
                }
                _ => {}
            }
            let apps = ["web", "db"];
            let term = |rng: &mut Rng| PodTerm {
                pods: pods_of(apps[rng.usize(..2)]),
                topology_key: KEYS[rng.usize(..3)].into(),
                bond: [
                    AffinityKind::Together,
                    AffinityKind::Apart,
                    AffinityKind::Preferred(7),
                    AffinityKind::Preferred(-3),
                ][rng.usize(..4)],
            };
            let spread = |rng: &mut Rng| Spread {
                pods: pods_of(apps[rng.usize(..2)]),
                topology_key: KEYS[rng.usize(..3)].into(),
                max_skew: rng.u32(1..3),
                min_domains: 1,
                is_required: rng.u8(..3) == 0,
                honours_affinity: true,
                honours_taints: false,
            };
            let terms = (0..rng.u8(..3) / 2).map(|_| term(rng)).collect();
            let presence = Arc::new(PodConstraints { terms, ..PodConstraints::default() });
            let spread = (0..rng.u8(..3)).map(|_| spread(rng)).collect();
            let mut pod = unit([SchedulingSpec { presence, spread, ..asking([("cpu", rng.i64(1..3))]) }]);
            (pod.members[0].uid, pod.members[0].labels) =
                (step.to_string().into(), app(apps[rng.usize(..2)]));

            let mut plugins = in_tree();
            plugins.push_advised("all").unwrap();
            let names = cluster.nodes().map(|(_, node)| node.name.clone()).collect();
            let all = Advice { located: Some(NodeSet { names, selector: None }), ..Advice::default() };
            let scanned = decide(plugins, &pod, vec![all], &cluster).ok();
            assert_eq!(indexed.place(&pod, vec![], &mut cluster).ok(), scanned, "seed {seed}, step {step}");
            placed += usize::from(scanned.is_some());
        }
    }
    assert!(placed > 500, "{placed}");
}

#[test]
fn a_label_that_no_rule_reads_leaves_the_counts_as_they_are() {
    let mut cluster = racks();
    let counter = &mut PodCountCache::default();
    let pod = unit([SchedulingSpec {
        presence: with_term("web", "rack", AffinityKind::Apart),
        ..SchedulingSpec::default()
    }]);
    let mut table = |cluster: &Cluster| {
        FilterState::new(&"".into(), &pod.members[0], cluster, counter).domains().remove(0)
    };
    let first = table(&cluster);
    for (labels, is_kept) in [("rack=a,host=a1,revision=2", true), ("rack=b,host=a1", false)] {
        cluster.apply(Change::Node(node("a1", labels, [("gpu", 8)]).into()));
        assert_eq!(Arc::ptr_eq(&first, &table(&cluster)), is_kept, "{labels}");
    }
}
