//! Seeded runs in which the cluster keeps changing, and each decision is compared with the oracle's.

use std::{collections::BTreeSet, sync::Arc};

use fastrand::Rng;
use ullage_engine::{Engine, Registry, Strategy};
use ullage_model::{resources::*, *};

use crate::{fixtures::within, oracle::Oracle};

const GPU: &str = "nvidia.com/gpu";

struct World {
    rng: Rng,
    strategy: Strategy,
    engine: Engine,
    cluster: Cluster,
    oracle: Oracle,
    node_names: usize,
    pods: Vec<Name>,
    next_uid: usize,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let strategy = if rng.bool() { Strategy::Spread } else { Strategy::Pack };
        let (cluster, mut oracle) = <(Cluster, Oracle)>::default();
        oracle.defaults.pack_gpus = seed & 1 != 0;
        oracle.defaults.avoid_gpu_nodes = seed & 2 != 0;
        let engine = Engine::new(strategy, Registry::in_tree().enable_all().unwrap())
            .with_default_scores(oracle.defaults);
        let node_names = rng.usize(1..24);
        Self { rng, strategy, engine, cluster, oracle, node_names, pods: vec![], next_uid: 0 }
    }

    fn apply(&mut self, change: Change) {
        self.cluster.apply(change.clone());
        self.oracle.apply(change);
    }

    fn uid(&mut self) -> Name {
        self.next_uid += 1;
        format!("p{}", self.next_uid).into()
    }

    fn node_name(&mut self) -> Name {
        format!("n{}", self.rng.usize(..self.node_names)).into()
    }

    fn node(&mut self) -> Node {
        let name = self.node_name();
        let rng = &mut self.rng;
        let taint = Taint { key: "special".into(), value: "".into(), effect: TaintEffect::NoSchedule };
        let rack = (rng.u8(..8) > 0).then(|| ("rack".into(), format!("r{}", rng.u8(..4)).into()));
        Node {
            name,
            labels: rack.into_iter().collect(),
            taints: (rng.u8(..6) == 0).then_some(taint).into_iter().collect(),
            unschedulable: rng.u8(..10) == 0,
            backed_off: rng.u8(..12) == 0,
            allocatable: [(CPU, rng.i64(0..32)), (MEMORY, rng.i64(8..64)), (PODS, 6), (GPU, rng.i64(0..5))]
                .into(),
            ..Node::default()
        }
    }

    /// Mostly from a small set, so that rankings are reused, and sometimes new, so that they are evicted.
    fn spec(&mut self) -> Arc<SchedulingSpec> {
        let mut rng = Rng::with_seed(if self.rng.bool() { self.rng.u64(..6) } else { self.rng.u64(..) });
        let cpu = if rng.u8(..4) == 0 { RECLAIMED_MILLICPU } else { CPU };
        let requests = [(cpu, rng.i64(0..8)), (MEMORY, rng.i64(0..16)), (PODS, 1), (GPU, rng.i64(-3..3))];
        let rack = (rng.u8(..5) == 0).then(|| ("rack".into(), "r1".into()));
        let toleration = rng.bool().then(|| Toleration { key: "special".into(), value: None, effect: None });
        Arc::new(SchedulingSpec {
            requests: Resources::from(requests).filter(|_, amount| amount > 0),
            node_selector: rack.into_iter().collect(),
            tolerations: toleration.into_iter().collect(),
            ..SchedulingSpec::default()
        })
    }

    /// A few changes, and now and then more than the journal keeps, or a new snapshot.
    fn churn(&mut self) {
        for _ in 0..if self.rng.u8(..30) == 0 { 150 } else { self.rng.usize(..4) } {
            let change = match self.rng.u8(..12) {
                0..=2 => Change::Node(self.node().into()),
                3 => Change::NodeRemoved(self.node_name()),
                4 | 5 => {
                    let allocatable = [(RECLAIMED_MILLICPU, self.rng.i64(0..16)), (GPU, 9)].into();
                    Change::Report(Report {
                        node: self.node_name(),
                        allocatable,
                        details: Default::default(),
                    })
                }
                6 => Change::ReportRemoved(self.node_name()),
                7 => {
                    let uid = self.uid();
                    let node = self.node_name();
                    let requests = self.spec().requests.clone();
                    self.pods.push(uid.clone());
                    Change::Occupant(Occupant { uid, node, requests, ..Occupant::default() })
                }
                _ if self.pods.is_empty() => continue,
                _ => Change::OccupantRemoved(self.pods.swap_remove(self.rng.usize(..self.pods.len()))),
            };
            self.apply(change);
        }
        if self.rng.u8(..100) == 0 {
            let mut snapshot = std::mem::take(&mut self.cluster).snapshot();
            self.rng.shuffle(&mut snapshot);
            for change in snapshot {
                self.cluster.apply(change);
            }
        }
    }

    fn unit(&mut self, specs: Vec<Arc<SchedulingSpec>>) -> Unit {
        let members: Vec<_> = specs
            .into_iter()
            .map(|spec| Member { uid: self.uid(), template: spec, ..Member::default() })
            .collect();
        Unit { needed: self.rng.usize(1..=members.len()).into(), members, ..Unit::default() }
    }

    fn place(&mut self, unit: &Unit) -> Result<Vec<Placement>, Wait> {
        self.engine.place(unit, vec![], &mut self.cluster).map(|place| place.placements)
    }

    /// Replays placements on the oracle: each must fit, within the rack if the unit needs one. Members that are
    /// alike must each get a best node.
    fn confirm(&mut self, unit: &Unit, placements: &[Placement]) {
        let rack_of = |oracle: &Oracle, name: &Name| oracle.nodes[name].labels.get("rack").cloned();
        let are_alike = unit.members.iter().all(|member| member.spec() == unit.members[0].spec());
        let rack = rack_of(&self.oracle, &placements[0].node);
        assert!(
            placements.len() >= unit.needed.members
                && (rack.is_some() || unit.affinity.required_topology.is_empty())
        );
        for Placement { uid, node } in placements {
            let spec = &unit.members.iter().find(|member| member.uid == *uid).unwrap().spec();
            let allowed = |node: &Node| {
                unit.affinity.required_topology.is_empty() || node.labels.get("rack") == rack.as_ref()
            };
            let best = self.oracle.best(spec, self.strategy, allowed).expect("the oracle finds no node");
            assert!(allowed(&self.oracle.nodes[node]));
            let score = self.oracle.score(&self.oracle.nodes[node], spec, self.strategy).unwrap();
            assert!(score == best.0 || !are_alike);
            self.oracle.assume(uid, node, spec);
            self.pods.push(uid.clone());
        }
    }

    /// How many identical pods, up to `count`, the emptiest rack fits.
    fn most_in_one_rack(&self, spec: &SchedulingSpec, count: usize) -> usize {
        let racks: BTreeSet<_> =
            self.oracle.nodes.values().filter_map(|node| node.labels.get("rack")).collect();
        let fitting = |rack| {
            let mut oracle = self.oracle.clone();
            let mut assume_one = || {
                let (_, node) =
                    oracle.best(spec, self.strategy, |node| node.labels.get("rack") == Some(rack))?;
                oracle.assume("dry-run", &node, spec);
                Some(())
            };
            (0..count).map_while(|_| assume_one()).count()
        };
        racks.into_iter().map(fitting).max().unwrap_or(0)
    }
}

/// Runs `step` in changing worlds, and checks that both of its outcomes were common.
fn run(seeds: u64, steps: usize, step: impl Fn(&mut World) -> bool) {
    let mut placed = 0;
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut world = World::new(seed);
        for _ in 0..steps {
            world.churn();
            placed += usize::from(step(&mut world));
        }
    }
    let share = placed as f64 / (seeds as usize * steps) as f64;
    assert!((0.2..0.8).contains(&share), "{share} of the units were placed");
}

#[test]
fn a_lone_pod_gets_a_best_node_or_the_true_counts() {
    run(12, 800, |world| {
        let spec = world.spec();
        let unit = world.unit(vec![spec.clone()]);
        let outcome = world.place(&unit);
        match &outcome {
            Ok(placements) => world.confirm(&unit, placements),
            Err(wait) => {
                let oracle = &world.oracle;
                assert_eq!(oracle.best(&spec, world.strategy, |_| true), None);
                assert!(wait.message.starts_with(&format!("0/{} nodes", oracle.nodes.len())), "{wait:?}");
                for (resource, _) in spec.requests.iter() {
                    let feasible = oracle.nodes.values().filter(|node| spec.check_node(node).is_ok());
                    let loads = feasible.map(|node| oracle.load(node, &spec, resource));
                    let phrase =
                        match loads.filter(|(allocatable, requested)| requested > allocatable).count() {
                            0 => None,
                            short => Some(format!(" {short} insufficient {resource}")),
                        };
                    assert_eq!(wait.message.contains(&format!(" {resource}")), phrase.is_some(), "{wait:?}");
                    assert!(phrase.is_none_or(|phrase| wait.message.contains(&phrase)), "{wait:?}");
                }
            }
        }
        outcome.is_ok()
    });
}

#[test]
fn a_gang_of_identical_pods_is_placed_whenever_one_rack_fits_it() {
    run(20, 150, |world| {
        let spec = world.spec();
        let count = world.rng.usize(1..8);
        let unit = Unit { affinity: within(&["rack"]), ..world.unit(vec![spec.clone(); count]) };
        let most = world.most_in_one_rack(&spec, count);
        let outcome = world.place(&unit);
        assert_eq!(
            outcome.as_ref().ok().map(Vec::len),
            (most >= unit.needed.members).then_some(most),
            "{outcome:?}"
        );
        outcome.inspect(|placements| world.confirm(&unit, placements)).is_ok()
    });
}

#[test]
fn a_mixed_gang_is_placed_soundly_or_leaves_nothing_behind() {
    run(20, 150, |world| {
        let specs = (0..world.rng.usize(2..7)).map(|_| world.spec()).collect();
        let affinity = within(if world.rng.bool() { &["rack"] } else { &[] });
        let unit = Unit { affinity, ..world.unit(specs) };
        let outcome = world.place(&unit);
        let assumed =
            unit.members.iter().filter(|member| world.cluster.occupant(&member.uid).is_some()).count();
        assert_eq!(assumed, outcome.as_ref().map_or(0, Vec::len));
        outcome.inspect(|placements| world.confirm(&unit, placements)).is_ok()
    });
}
