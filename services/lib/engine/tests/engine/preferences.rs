//! Preferred pod affinity, `ScheduleAnyway` spread and the default spread, against an oracle that scores every node from scratch.
//!
//! The oracle follows kube-scheduler's `InterPodAffinity` and `PodTopologySpread` plugins, and shares no index, count
//! or ranking with the engine. Like the engine, it differs from them in two ways: scores are not rounded to integers,
//! and a spread constraint's weight follows the number of eligible domains, not of those with a feasible node.
//! For the default spread, nodes without a zone are one more zone, and a lone zone is left out.

use std::{cell::Cell, collections::BTreeMap, sync::Arc};

use fastrand::Rng;
use proptest::collection::vec;
use ullage_engine::{Policy, Strategy};
use ullage_model::*;

use crate::{fixtures::*, histories::*, oracle::Oracle};

/// The points for a normalized score of 1, at the default weight of both preferences.
const FULL_POINTS: f64 = 2e6;
/// The engine rounds each of the two scores to a whole point.
const ROUNDING: f64 = 2.0;

/// The objects of a cluster, and nothing derived from them.
#[derive(Default)]
struct Objects {
    /// Has the nodes, and scores their resources.
    resources: Oracle,
    pods: BTreeMap<Name, Occupant>,
    namespaces: BTreeMap<Name, Labels>,
}

impl Objects {
    fn new() -> Self {
        let mut objects = Self::default();
        objects.resources.defaults = all_default_scores();
        objects
    }

    fn apply(&mut self, change: Change) {
        match &change {
            Change::Occupant(pod) => {
                self.resources.apply(Change::OccupantRemoved(pod.uid.clone()));
                self.pods.insert(pod.uid.clone(), pod.clone());
            }
            Change::OccupantRemoved(uid) => {
                self.pods.remove(uid);
            }
            Change::Namespace(name, labels) => {
                self.namespaces.insert(name.clone(), labels.clone().unwrap_or_default());
            }
            _ => {}
        }
        self.resources.apply(change);
    }

    fn selects(&self, selector: &PodSelector, pod: &PodInfo) -> bool {
        let by_labels = self.namespaces.get(&pod.namespace).zip(selector.namespace_selector.as_ref());
        (selector.namespaces.contains(&pod.namespace)
            || by_labels.is_some_and(|(labels, it)| it.matches(labels)))
            && selector.labels.as_ref().is_some_and(|it| it.matches(&pod.labels))
    }
}

/// One incoming pod and the cluster that it is to be placed in.
struct Scoring<'a> {
    objects: &'a Objects,
    spec: &'a SchedulingSpec,
    pod: PodInfo,
    /// The pods whose Node exists.
    existing: Vec<(&'a PodInfo, &'a Node)>,
    /// For each spread constraint, the matching pods in each eligible domain.
    spread: Vec<(&'a Spread, BTreeMap<&'a Name, u32>)>,
    /// If the default spread applies, the nodes of the owner's replicas.
    replicas: Option<Vec<&'a Node>>,
    /// Those replicas in each zone.
    zones: BTreeMap<Option<&'a Name>, usize>,
}

fn share_domain(a: &Node, b: &Node, key: &str) -> bool {
    a.labels.get(key).is_some_and(|value| b.labels.get(key) == Some(value))
}

impl<'a> Scoring<'a> {
    fn new(objects: &'a Objects, member: &'a Member) -> Self {
        let spec = &**member.spec();
        let nodes = &objects.resources.nodes;
        let existing: Vec<_> =
            objects.pods.values().filter_map(|it| Some((it.pod_info()?, nodes.get(&it.node)?))).collect();
        let mut spread = Vec::new();
        for constraint in &spec.spread {
            let mut counts = BTreeMap::new();
            for node in nodes.values() {
                let mut same_kind =
                    spec.spread.iter().filter(|other| other.is_required == constraint.is_required);
                if same_kind.all(|other| node.labels.contains_key(&other.topology_key))
                    && (!constraint.honours_affinity || spec.check_node(node).is_ok())
                {
                    let counted = existing.iter().filter(|(pod, on)| {
                        on.name == node.name
                            && !pod.is_terminating()
                            && objects.selects(&constraint.pods, pod)
                    });
                    let domain = node.labels.get(&constraint.topology_key).unwrap();
                    *counts.entry(domain).or_default() += counted.count() as u32;
                }
            }
            spread.push((constraint, counts));
        }
        let pod = PodInfo { labels: member.labels.clone(), ..PodInfo::default() };
        let has_gpus = spec.requests.get(Policy::GPU_RESOURCE).is_some();
        let owner = derived_labels::replica_of(&member.labels).filter(|_| spread.is_empty() && !has_gpus);
        let is_replica =
            |pod: &PodInfo| !pod.is_terminating() && derived_labels::replica_of(&pod.labels) == owner;
        let replicas =
            owner.map(|_| Vec::from_iter(existing.iter().filter(|it| is_replica(it.0)).map(|it| it.1)));
        let mut zones = BTreeMap::from_iter(nodes.values().map(|node| (node.labels.get(ZONE), 0)));
        for node in replicas.iter().flatten() {
            *zones.entry(node.labels.get(ZONE)).or_default() += 1;
        }
        Self { objects, spec, pod, existing, spread, replicas, zones }
    }

    /// The incoming pod's terms that select an existing pod in the node's domain, and that pod's terms that select the
    /// incoming one. A term comes once for each such pod.
    fn matched_terms(&self, node: &Node) -> (Vec<&PodTerm>, Vec<&PodTerm>) {
        let mut own = Vec::new();
        let mut others = Vec::new();
        for (existing, on) in &self.existing {
            let matches = |term: &PodTerm, pod| {
                share_domain(node, on, &term.topology_key) && self.objects.selects(&term.pods, pod)
            };
            own.extend(self.spec.affinity_terms().iter().filter(|term| matches(term, existing)));
            others.extend(existing.affinity_terms().iter().filter(|term| matches(term, &self.pod)));
        }
        (own, others)
    }

    fn passes_required_affinity(&self, node: &Node) -> bool {
        let terms =
            Vec::from_iter(self.spec.affinity_terms().iter().filter(|term| term.is_required_affinity()));
        let all_select = |pod| terms.iter().all(|term| self.objects.selects(&term.pods, pod));
        let peers = || self.existing.iter().filter(|(pod, _)| all_select(pod)).map(|(_, on)| on);
        let is_first = all_select(&self.pod)
            && !peers().any(|on| terms.iter().any(|term| on.labels.contains_key(&term.topology_key)));
        terms.iter().all(|PodTerm { topology_key, .. }| {
            node.labels.contains_key(topology_key)
                && (is_first || peers().any(|on| share_domain(node, on, topology_key)))
        })
    }

    fn passes_required_spread(&self, node: &Node) -> bool {
        self.spread.iter().filter(|(constraint, _)| constraint.is_required).all(|(constraint, counts)| {
            let itself = u32::from(self.objects.selects(&constraint.pods, &self.pod));
            let here = node.labels.get(&constraint.topology_key).and_then(|domain| counts.get(domain));
            here.is_some_and(|here| here + itself - counts.values().min().unwrap() <= constraint.max_skew)
        })
    }

    /// `None` if the node lacks one of the topology keys.
    fn raw_spread(&self, node: &Node) -> Option<f64> {
        let mut sum = 0.0;
        if let Some(replicas) = &self.replicas {
            let here = replicas.iter().filter(|on| on.name == node.name).count();
            sum += here as f64 * (self.objects.resources.nodes.len() as f64 + 2.0).ln() + 2.0;
            if self.zones.len() > 1 {
                sum += self.zones[&node.labels.get(ZONE)] as f64 * (self.zones.len() as f64 + 2.0).ln() + 4.0;
            }
        }
        for (constraint, counts) in self.spread.iter().filter(|(constraint, _)| !constraint.is_required) {
            let here = counts.get(node.labels.get(&constraint.topology_key)?)?;
            sum += f64::from(*here) * (counts.len() as f64 + 2.0).ln() + f64::from(constraint.max_skew - 1);
        }
        Some(sum)
    }

    /// For each feasible node of `share`, its points for resources and its points in all.
    fn scores(&self, share: Option<Share>) -> BTreeMap<&'a Name, (f64, f64)> {
        let mut raw = Vec::new();
        for node in
            self.objects.resources.nodes.values().filter(|node| share.is_none_or(|it| it.has(&node.name)))
        {
            let Some(resources) = self.objects.resources.score(node, self.spec, Strategy::Spread) else {
                continue;
            };
            let (own, others) = self.matched_terms(node);
            if own.iter().chain(&others).any(|term| term.is_required_anti_affinity())
                || !self.passes_required_affinity(node)
                || !self.passes_required_spread(node)
            {
                continue;
            }
            let mut affinity = others.iter().filter(|term| term.is_required_affinity()).count() as f64;
            for term in own.iter().chain(&others) {
                if let AffinityKind::Preferred(weight) = term.kind() {
                    affinity += f64::from(weight);
                }
            }
            raw.push((&node.name, f64::from(resources), affinity, self.raw_spread(node)));
        }
        let (min_affinity, max_affinity) = range(raw.iter().map(|it| it.2));
        let (min_spread, max_spread) = range(raw.iter().filter_map(|it| it.3));
        let mut scores = BTreeMap::new();
        for (name, resources, affinity, spread) in raw {
            let affinity = if max_affinity > min_affinity {
                (affinity - min_affinity) / (max_affinity - min_affinity)
            } else {
                0.0
            };
            let spread = match spread {
                None => 0.0,
                Some(_) if max_spread == 0.0 => 1.0,
                Some(spread) => (max_spread + min_spread - spread) / max_spread,
            };
            scores.insert(name, (resources, resources + FULL_POINTS * (affinity + spread)));
        }
        scores
    }
}

/// The least and the greatest.
fn range(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::INFINITY, f64::NEG_INFINITY), |(min, max), value| (min.min(value), max.max(value)))
}

/// The pods of `web` are replicas of one owner, and those of other apps have none.
fn labels_of(name: &str) -> Arc<Labels> {
    if name == "web" { replica_labels(name) } else { app(name) }
}

/// Adds the labels that the default spread reads.
fn with_owner_and_zone(mut change: Change) -> Change {
    match &mut change {
        Change::Node(node) => {
            let zone = node.labels.get("zone").map(|zone| (ZONE.into(), zone.clone()));
            Arc::make_mut(node).labels.extend(zone);
        }
        Change::Occupant(Occupant { pod: Some(pod), .. }) => {
            Arc::make_mut(pod).labels = labels_of(pod.labels.get("app").unwrap());
        }
        _ => {}
    }
    change
}

#[test]
fn each_pod_gets_the_node_that_scores_best_from_scratch() {
    // A few specs come back again and again, so that their rankings and counts catch up and are not rebuilt.
    let workloads = vec((any_spec(), any_app()), 3);
    let steps = vec((vec(any_change(), 0..4), 0..3_usize, 1..3_usize), 0..30);
    let [placed, decided_by_preferences, unschedulable] = [0; 3].map(Cell::new);
    for_all(64, (any_nodes(), workloads, steps), |(nodes, workloads, steps)| {
        let mut engine = with_defaults();
        let mut cluster = Cluster::default();
        let mut objects = Objects::new();
        let mut changes = nodes;
        for (step, (more, workload, replicas)) in steps.into_iter().enumerate() {
            for change in changes.drain(..).chain(more).map(with_owner_and_zone) {
                cluster.apply(change.clone());
                objects.apply(change);
            }
            let (spec, name) = &workloads[workload];
            let mut unit = Unit { needed: 1.into(), ..unit(vec![spec.clone(); replicas]) };
            for member in &mut unit.members {
                member.uid = format!("{step}-{}", member.uid).into();
                member.labels = labels_of(name);
            }
            let placements = engine.place(&unit, vec![], &mut cluster).unwrap_or_default().placements;
            for (index, member) in unit.members.iter().enumerate() {
                let scores = Scoring::new(&objects, member).scores(None);
                let Some(Placement { node, .. }) = placements.get(index) else {
                    assert!(scores.is_empty(), "step {step}: these nodes fit: {scores:?}");
                    unschedulable.update(|count| count + 1);
                    break;
                };
                let Some(&(resources, total)) = scores.get(node) else {
                    panic!("step {step}: {node} does not fit")
                };
                assert!(
                    scores.values().all(|it| it.1 <= total + ROUNDING),
                    "step {step}: {node} of {scores:?}"
                );
                placed.update(|count| count + 1);
                decided_by_preferences
                    .update(|count| count + usize::from(scores.values().any(|it| it.0 > resources)));
                objects.apply(Change::Occupant(unit.assumed_pod(
                    member,
                    node.clone(),
                    Allocation::default(),
                )));
            }
        }
    });
    let counts = [placed, decided_by_preferences, unschedulable].map(Cell::into_inner);

    assert!(counts[0] > 800 && counts[1] > 400 && counts[2] > 40, "{counts:?}");
}

/// With replicas on this many nodes the engine keeps the nodes in groups, which must follow every kind of change.
#[test]
fn each_replica_of_a_large_owner_gets_the_node_that_scores_best_from_scratch() {
    let near_db = with_term("db", "zone", AffinityKind::Preferred(1));
    let cases = [
        (3, Arc::default(), None),
        (1, Arc::default(), None),
        (9, near_db, None),
        (3, Arc::default(), Share::new(0, 2)),
    ];
    for (seed, (zones, presence, share)) in (0..).zip(cases) {
        let rng = &mut Rng::with_seed(seed);
        let node_count = if share.is_some() { 48 } else { 32 };
        let any_node = |index: usize, rng: &mut Rng| {
            let gpus = i64::from(share.is_none() && rng.u8(..10) == 0);
            let allocatable = [("cpu", rng.i64(20..40)), ("memory", 100), (Policy::GPU_RESOURCE, gpus)];
            let zone = rng.u8(..zones);
            let labels = if zone == 2 { String::new() } else { format!("zone={zone}") };
            Change::Node(node(&format!("n{index}"), &labels, allocatable).into())
        };
        let mut engine = with_defaults();
        engine.set_share(share);
        let (mut cluster, mut objects) = (Cluster::default(), Objects::new());
        let mut changes = Vec::from_iter((0..node_count).map(|index| any_node(index, rng)));
        let mut unit = unit([SchedulingSpec { presence, ..asking([("cpu", 1)]) }]);
        unit.members[0].labels = labels_of("web");
        for step in 0..120 {
            changes.push(match rng.u8(..30) {
                0 => any_node(rng.usize(..node_count + 2), rng),
                1 => Change::NodeRemoved(format!("n{}", rng.usize(..node_count)).into()),
                2..10 => Change::OccupantRemoved(format!("web-{}", rng.usize(..=step)).into()),
                _ => {
                    let labels = app(if rng.u8(..3) == 0 { "web" } else { "db" });
                    Change::Occupant(Occupant {
                        uid: format!("other-{}", rng.u8(..12)).into(),
                        node: format!("n{}", rng.usize(..node_count)).into(),
                        requests: [("cpu", rng.i64(0..25))].into(),
                        pod: Some(
                            PodInfo { labels, is_leaving: rng.u8(..4) == 0, ..PodInfo::default() }.into(),
                        ),
                        ..Occupant::default()
                    })
                }
            });
            for change in changes.drain(..).map(with_owner_and_zone) {
                cluster.apply(change.clone());
                objects.apply(change);
            }
            unit.members[0].uid = format!("web-{step}").into();
            let node = nodes_of(engine.place(&unit, vec![], &mut cluster).unwrap()).remove(0);
            let scores = Scoring::new(&objects, &unit.members[0]).scores(share);
            let is_best = scores.values().all(|it| it.1 <= scores[&node].1 + ROUNDING);
            assert!(is_best, "seed {seed}, step {step}: {node} of {scores:?}");
            objects.apply(Change::Occupant(unit.assumed_pod(&unit.members[0], node, Allocation::default())));
        }
        assert!(cluster.replica_hosts("web").len() > 20, "seed {seed}");
    }
}
