//! Short ways to write clusters and units.

use std::sync::Arc;

use ullage_engine::*;
use ullage_model::*;

pub(crate) const ZONE: &str = "topology.kubernetes.io/zone";

pub(crate) fn names(names: &[&str]) -> Vec<Name> {
    names.iter().map(Name::new).collect()
}

/// `labels` are written `zone=z,rack=a`.
pub(crate) fn node(name: &str, labels: &str, allocatable: impl Into<Resources>) -> Node {
    let labels = labels.split(',').filter_map(|pair| pair.split_once('='));
    let labels = labels.map(|(key, value)| (key.into(), value.into())).collect();
    Node { name: name.into(), labels, allocatable: allocatable.into(), ..Node::default() }
}

pub(crate) fn cluster_of(changes: impl IntoIterator<Item = Change>) -> Cluster {
    let mut cluster = Cluster::default();
    for change in changes {
        cluster.apply(change);
    }
    cluster
}

pub(crate) fn cluster(nodes: impl IntoIterator<Item = Node>) -> Cluster {
    cluster_of(nodes.into_iter().map(|node| Change::Node(node.into())))
}

/// Rack a of three nodes and rack b of two, with 8 of `gpu` on each.
pub(crate) fn racks() -> Cluster {
    cluster(
        ["a1", "a2", "a3", "b1", "b2"]
            .map(|name| node(name, &format!("rack={},host={name}", &name[..1]), [("gpu", 8)])),
    )
}

pub(crate) fn occupy(
    cluster: &mut Cluster,
    node: &str,
    requests: impl Into<Resources>,
    class: LifetimeClass,
) {
    let uid = format!("on-{node}-{}", cluster.occupants().count()).into();
    let requests = requests.into();
    cluster.apply(Change::Occupant(Occupant {
        uid,
        node: node.into(),
        requests,
        tenure: class,
        ..Occupant::default()
    }));
}

/// A running pod of the namespace with no name, which requests `gpus` of the resource `gpu`.
pub(crate) fn run(cluster: &mut Cluster, uid: &str, node: &str, gpus: i64, pod_info: PodInfo) {
    let requests = [("gpu", gpus)].into();
    let pod = Some(pod_info.into());
    cluster.apply(Change::Occupant(Occupant {
        uid: uid.into(),
        node: node.into(),
        requests,
        pod,
        ..Occupant::default()
    }));
}

pub(crate) fn app(name: &str) -> Arc<Labels> {
    Arc::new([("app".into(), name.into())].into())
}

/// The labels of a pod of this app, whose owner has the app's name as its UID.
pub(crate) fn replica_labels(name: &str) -> Arc<Labels> {
    Arc::new(["app", derived_labels::REPLICA_OF].map(|key| (key.into(), name.into())).into())
}

pub(crate) fn pods_of(app: &str) -> PodSelector {
    let labels = Some(LabelSelector(vec![Requirement::one_of("app", [app])]));
    PodSelector { labels, namespaces: vec!["".into()], namespace_selector: None }
}

pub(crate) fn with_term(app: &str, topology_key: &str, kind: AffinityKind) -> Arc<PodConstraints> {
    let terms = vec![PodTerm { pods: pods_of(app), topology_key: topology_key.into(), bond: kind }];
    Arc::new(PodConstraints { terms, ..PodConstraints::default() })
}

pub(crate) fn spread(app: &str, key: &str, is_required: bool) -> Spread {
    let pods = pods_of(app);
    let topology_key = key.into();
    Spread {
        pods,
        topology_key,
        max_skew: 1,
        min_domains: 1,
        is_required,
        honours_affinity: true,
        honours_taints: false,
    }
}

pub(crate) fn within(keys: &[&str]) -> Affinity {
    Affinity { required_topology: names(keys), ..Affinity::default() }
}

/// A gang that needs all of its members.
pub(crate) fn unit(specs: impl IntoIterator<Item = SchedulingSpec>) -> Unit {
    let member = |(index, spec): (usize, _)| Member {
        uid: index.to_string().into(),
        template: Arc::new(spec),
        ..Member::default()
    };
    let members: Vec<_> = specs.into_iter().enumerate().map(member).collect();
    Unit { key: "group/ns/g".into(), needed: members.len().into(), members, ..Unit::default() }
}

pub(crate) fn asking(requests: impl Into<Resources>) -> SchedulingSpec {
    SchedulingSpec { requests: requests.into(), ..SchedulingSpec::default() }
}

pub(crate) fn gang(pods: usize, request: (&str, i64), topology: &[&str]) -> Unit {
    Unit { affinity: within(topology), ..unit(vec![asking([request]); pods]) }
}

/// The labels of a pod in one subgroup of an `entry`, which has a name and a minimum of subgroups. The gang needs
/// `entries` such entries, and the subgroup `size` pods that share the `required` keys.
pub(crate) fn in_subgroup(
    entries: usize,
    entry: (&str, usize),
    index: usize,
    size: usize,
    required: &[&str],
) -> Arc<Labels> {
    let mut own = Subgroup::new(format!("{}[{index}]", entry.0), size);
    own.required = names(required);
    Labels::from_iter(Subgroup::label(&[Subgroup::new("", entries), Subgroup::new(entry.0, entry.1), own]))
        .into()
}

pub(crate) fn selector(key: &str, value: &str) -> NodeSelector {
    let requirement = Requirement { key: key.into(), operator: Operator::In, values: names(&[value]) };
    let term = match key {
        "metadata.name" => NodeSelectorTerm { fields: vec![requirement], labels: vec![] },
        _ => NodeSelectorTerm { labels: vec![requirement], fields: vec![] },
    };
    NodeSelector { terms: vec![term] }
}

pub(crate) fn in_tree() -> Plugins {
    Registry::in_tree().enable_all().unwrap()
}

pub(crate) fn all_default_scores() -> DefaultScores {
    DefaultScores::for_strategy(Strategy::Spread)
}

/// The engine of a scheduler that has no configuration.
pub(crate) fn with_defaults() -> Engine {
    Engine::new(Strategy::Spread, in_tree()).with_default_scores(all_default_scores())
}

/// The engine's decision, which the cache's own check must accept.
pub(crate) fn decide(
    plugins: Plugins,
    unit: &Unit,
    advice: Vec<Advice>,
    cluster: &Cluster,
) -> Result<Place, Wait> {
    decide_by(Engine::new(Strategy::Spread, plugins), unit, advice, cluster)
}

pub(crate) fn copy(cluster: &Cluster) -> Cluster {
    cluster_of(cluster.snapshot())
}

pub(crate) fn decide_by(
    mut engine: Engine,
    unit: &Unit,
    advice: Vec<Advice>,
    cluster: &Cluster,
) -> Result<Place, Wait> {
    let mut mirror = copy(cluster);
    let outcome = engine.place(unit, advice, &mut mirror);
    let (checked, assumed) = match &outcome {
        Ok(place) => (
            (unit.check_victims(&place.victims, std::iter::empty(), cluster))
                .and(unit.check(place, &mut copy(cluster), &mut PodCountCache::default()).map(drop)),
            if place.victims.is_empty() { place.placements.len() } else { 0 },
        ),
        Err(wait) if wait.reserve.is_empty() => (Ok(()), 0),
        Err(wait) => (unit.check_reserve(&wait.reserve, cluster), 0),
    };
    assert_eq!(checked, Ok(()), "{outcome:?}");
    assert_eq!(mirror.occupants().count(), cluster.occupants().count() + assumed);
    outcome
}

/// The nodes, in order of name.
pub(crate) fn nodes_of(place: Place) -> Vec<Name> {
    let mut nodes: Vec<_> = place.placements.into_iter().map(|placement| placement.node).collect();
    nodes.sort();
    nodes
}

pub(crate) fn place(unit: &Unit, cluster: &Cluster) -> Result<Vec<Name>, Wait> {
    decide(in_tree(), unit, vec![], cluster).map(nodes_of)
}
