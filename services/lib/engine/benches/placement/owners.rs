//! What the default scores cost: the CPU time to place owners' replicas with them, against the same pods without.

use std::{error::Error, sync::Arc};

use ullage_engine::{DefaultScores, Engine, Policy, Registry, Strategy};
use ullage_model::*;

use crate::resident_bytes;

const HOSTNAME: &str = "kubernetes.io/hostname";
const NODE_COUNTS: [usize; 2] = [5_000, 50_000];
/// Each case is placed this many times with the default scores and without, in turn. The fastest counts.
const ROUNDS: usize = 3;
/// Owners, the replicas of each, and what else is special.
const WORKLOADS: [(usize, usize, Kind); 10] = [
    (5_000, 4, Kind::NoOwners),
    (5_000, 4, Kind::Plain),
    (5_000, 4, Kind::Interleaved),
    (2_000, 5, Kind::OwnRequests),
    (5_000, 2, Kind::Gpus),
    (50, 400, Kind::Interleaved),
    (1, 10_000, Kind::Plain),
    (1, 10_000, Kind::InShare),
    (1, 10_000, Kind::NodesJoin),
    (1, 4_000, Kind::AntiAffinity),
];
pub(crate) const CASES: usize = 1 + NODE_COUNTS.len() * WORKLOADS.len();

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// The pods are not replicas, as with Jobs.
    NoOwners,
    /// One owner after another, with 10 scheduling specs among them.
    Plain,
    /// The owners take turns.
    Interleaved,
    /// Each owner has a scheduling spec of its own.
    OwnRequests,
    /// Every fourth owner's pods have a GPU.
    Gpus,
    /// With the default scores, the scheduler is one of two.
    InShare,
    /// A node joins after every 100 pods.
    NodesJoin,
    /// No two replicas may share a host.
    AntiAffinity,
}

/// There are three zones, and every eighth node has GPUs.
fn node(index: usize) -> Node {
    let name = Name::from(format!("node-{index}"));
    let zone = format!("zone-{}", index % 3).into();
    let labels = [(HOSTNAME.into(), name.clone()), ("topology.kubernetes.io/zone".into(), zone)].into();
    let gpus = if index.is_multiple_of(8) { 8 } else { 0 };
    let allocatable =
        [("cpu", 64_000), ("memory", 256 << 30), ("pods", 110), (Policy::GPU_RESOURCE, gpus)].into();
    Node { name, labels, allocatable, ..Node::default() }
}

/// Up to half of each node is taken, so that the emptiest nodes are those with replicas.
fn cluster(nodes: usize) -> Cluster {
    let mut cluster = Cluster::default();
    let mut rng = fastrand::Rng::with_seed(0);
    for node in (0..nodes).map(node) {
        let taken = rng.i64(0..32_000);
        let requests = [("cpu", taken), ("memory", taken << 22)].into();
        let name = node.name.clone();
        cluster.apply(Change::Node(node.into()));
        cluster.apply(Change::Occupant(Occupant {
            uid: name.clone(),
            node: name,
            requests,
            ..Occupant::default()
        }));
    }
    cluster
}

fn replica_of(owner: usize, kind: Kind) -> Member {
    let uid = format!("{owner:036}");
    let memory = (1 << 30) + if kind == Kind::OwnRequests { owner } else { owner % 10 } as i64;
    let gpus = (kind == Kind::Gpus && owner.is_multiple_of(4)).then_some((Policy::GPU_RESOURCE, 1));
    let requests = [("cpu", 250), ("memory", memory), ("pods", 1)].into_iter().chain(gpus).collect();
    let mut constraints = PodConstraints::default();
    if kind == Kind::AntiAffinity {
        let labels = Some(LabelSelector(vec![Requirement::one_of("app", [uid.as_str()])]));
        let pods = PodSelector { labels, namespaces: vec!["".into()], namespace_selector: None };
        constraints.terms.push(PodTerm { pods, topology_key: HOSTNAME.into(), bond: AffinityKind::Apart });
    }
    let keys: &[&str] = if kind == Kind::NoOwners { &["app"] } else { &["app", derived_labels::REPLICA_OF] };
    Member {
        template: SchedulingSpec { requests, presence: constraints.into(), ..SchedulingSpec::default() }
            .into(),
        labels: Arc::new(keys.iter().map(|&key| (key.into(), uid.as_str().into())).collect()),
        ..Member::default()
    }
}

fn units(owners: usize, replicas: usize, kind: Kind) -> Vec<Unit> {
    let examples = Vec::from_iter((0..owners).map(|owner| replica_of(owner, kind)));
    let unit = |index: usize| {
        let owner = if kind == Kind::Interleaved { index % owners } else { index / replicas };
        let member = Member { uid: format!("pod-{index}").into(), ..examples[owner].clone() };
        Unit { members: vec![member], needed: 1.into(), ..Unit::default() }
    };
    (0..owners * replicas).map(unit).collect()
}

fn cpu_microseconds() -> Result<f64, Box<dyn Error>> {
    // The kernel brings the figure up to date when the thread gives up the processor.
    std::thread::yield_now();
    let statistics = std::fs::read_to_string("/proc/thread-self/schedstat")?;
    Ok(statistics.split(' ').next().unwrap_or_default().parse::<f64>()? / 1e3)
}

/// The CPU time for each pod, which includes building every ranking and index.
fn place(
    units: &[Unit],
    kind: Kind,
    defaults: DefaultScores,
    cluster: &mut Cluster,
) -> Result<f64, Box<dyn Error>> {
    let mut engine =
        Engine::new(Strategy::Spread, Registry::in_tree().enable_all()?).with_default_scores(defaults);
    if kind == Kind::InShare && defaults.spread_replicas {
        engine.set_share(Share::new(0, 2));
    }
    let start = cpu_microseconds()?;
    for (index, unit) in units.iter().enumerate() {
        if kind == Kind::NodesJoin && index.is_multiple_of(100) {
            cluster.apply(Change::Node(node(cluster.node_count()).into()));
        }
        engine.place(unit, Vec::new(), cluster).map_err(|wait| wait.message)?;
    }
    Ok((cpu_microseconds()? - start) / units.len() as f64)
}

/// The bytes for each pod of a cluster whose owners have 3 replicas each.
fn bytes_per_pod(has_owners: bool, cluster: &mut Cluster) -> Result<f64, Box<dyn Error>> {
    const OWNERS: usize = 50_000;
    let before = resident_bytes()?;
    for owner in 0..OWNERS {
        let member = replica_of(owner, if has_owners { Kind::Plain } else { Kind::NoOwners });
        for index in 3 * owner..3 * (owner + 1) {
            let member = Member { uid: format!("{index:036}").into(), ..member.clone() };
            let node = format!("node-{}", index % cluster.node_count()).into();
            cluster.apply(Change::Occupant(Unit::default().assumed_pod(
                &member,
                node,
                Allocation::default(),
            )));
        }
    }
    // The first look-up builds the index.
    cluster.replica_hosts("");
    Ok((resident_bytes()? - before) / (3 * OWNERS) as f64)
}

/// The first case is memory, and prints the heading of the rest.
pub(crate) fn run(case: usize) -> Result<(), Box<dyn Error>> {
    let Some(case) = case.checked_sub(1) else {
        let [mut plain, mut owned] = [NODE_COUNTS[0]; 2].map(cluster);
        let [without, with] = [bytes_per_pod(false, &mut plain)?, bytes_per_pod(true, &mut owned)?];
        println!("\nbytes/pod: {without:.0} without owners, {with:.0} with, ratio {:.2}\n", with / without);
        println!("  nodes  owners  replicas                µs without     µs with  ratio");
        return Ok(());
    };
    let nodes = NODE_COUNTS[case % NODE_COUNTS.len()];
    let (owners, replicas, kind) = *WORKLOADS.get(case / NODE_COUNTS.len()).ok_or("there is no such case")?;
    let units = units(owners, replicas, kind);
    let [mut without, mut with] = [f64::MAX; 2];
    for _ in 0..ROUNDS {
        without = without.min(place(&units, kind, DefaultScores::default(), &mut cluster(nodes))?);
        with = with.min(place(
            &units,
            kind,
            DefaultScores::for_strategy(Strategy::Spread),
            &mut cluster(nodes),
        )?);
    }
    let (kind, ratio) = (format!("{kind:?}"), with / without);
    println!("{nodes:>7} {owners:>7} {replicas:>9} {kind:<13} {without:>11.2} {with:>11.2} {ratio:>6.2}");
    Ok(())
}
