//! The time to decide a gang of 5,000 pods at 5,000 nodes, from a cold engine. It fails past the goal.

use std::{
    error::Error,
    sync::Arc,
    time::{Duration, Instant},
};

use ullage_engine::{Engine, Registry, Strategy};
use ullage_model::{Affinity, Change, Cluster, Member, Name, Node, Occupant, SchedulingSpec, Unit};

const SIZE: usize = 5_000;
const GOAL: Duration = Duration::from_millis(100);
const ROUNDS: usize = 9;
const GPU: &str = "nvidia.com/gpu";

/// Nodes of 8 GPUs, in racks of 20 and in 5 zones. If `is_one_full`, the first has none free.
fn cluster(is_one_full: bool) -> Cluster {
    let mut cluster = Cluster::default();
    for index in 0..SIZE {
        let name = Name::from(format!("node-{index}"));
        let labels = [("zone", index / 1000), ("rack", index / 20)];
        let labels = labels.map(|(key, value)| (key.into(), value.to_string().into())).into();
        let allocatable = [("cpu", 64_000), ("memory", 512 << 30), ("pods", 110), (GPU, 8)].into();
        cluster
            .apply(Change::Node(Node { name: name.clone(), labels, allocatable, ..Node::default() }.into()));
        if index == 0 && is_one_full {
            let uid = name.clone();
            let requests = [(GPU, 8)].into();
            cluster.apply(Change::Occupant(Occupant { uid, node: name, requests, ..Occupant::default() }));
        }
    }
    cluster
}

/// A gang whose members ask in turn for each number of `gpus`.
fn gang(gpus: &[i64], required: &[&str], preferred: &[&str]) -> Unit {
    let spec = |&gpus: &i64| {
        let requests = [("cpu", 4000), ("memory", 16 << 30), ("pods", 1), (GPU, gpus)].into();
        Arc::new(SchedulingSpec { requests, ..SchedulingSpec::default() })
    };
    let specs: Vec<_> = gpus.iter().map(spec).collect();
    let member = |(index, spec): (usize, &Arc<SchedulingSpec>)| Member {
        uid: format!("{index:036}").into(),
        template: spec.clone(),
        ..Member::default()
    };
    let [required_topology, preferred_topology] =
        [required, preferred].map(|keys| keys.iter().map(Name::new).collect());
    Unit {
        members: specs.iter().cycle().take(SIZE).enumerate().map(member).collect(),
        needed: SIZE.into(),
        affinity: Affinity { required_topology, preferred_topology, ..Affinity::default() },
        ..Unit::default()
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let starving = |unit| Unit { is_starving: true, ..unit };
    let cases = [
        ("a node each", gang(&[8], &[], &[]), false, true),
        ("a node each, preferring zone and rack", gang(&[8], &[], &["zone", "rack"]), false, true),
        ("1 GPU each, in one zone, preferring rack", gang(&[1], &["zone"], &["rack"]), false, true),
        ("four sizes", gang(&[8, 5, 3, 1], &[], &[]), false, true),
        ("a node each, one node short", gang(&[8], &[], &[]), true, false),
        ("the same, preferring zone and rack", gang(&[8], &[], &["zone", "rack"]), true, false),
        ("the same, starving", starving(gang(&[8], &[], &["zone", "rack"])), true, false),
        ("four sizes, in one zone", gang(&[8, 5, 3, 1], &["zone"], &["rack"]), false, false),
        ("three sizes that only a search rules out", gang(&[7, 7, 7, 6, 5], &[], &[]), true, false),
    ];
    println!("{:<42} {:>8} {:>10} {:>10}", "gang", "outcome", "median", "longest");
    let mut slowest = Duration::ZERO;
    for (name, unit, is_one_full, fits) in cases {
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            let mut cluster = cluster(is_one_full);
            let mut engine = Engine::new(Strategy::Spread, Registry::in_tree().enable_all()?);
            let start = Instant::now();
            let outcome = engine.place(&unit, Vec::new(), &mut cluster);
            times.push(start.elapsed());
            if outcome.is_ok() != fits {
                return Err(format!("{name}: the wrong outcome: {:?}", outcome.err()).into());
            }
        }
        times.sort();
        let median = times[ROUNDS / 2];
        let longest = times[ROUNDS - 1];
        println!(
            "{name:<42} {:>8} {median:>10.1?} {longest:>10.1?}",
            if fits { "placed" } else { "refused" }
        );
        slowest = slowest.max(longest);
    }
    if slowest >= GOAL { Err(format!("{slowest:?} misses the goal of {GOAL:?}").into()) } else { Ok(()) }
}
