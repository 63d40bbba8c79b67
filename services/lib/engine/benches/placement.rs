//! Placements a second on one core, beside the tests' oracle, which scans every node for each pod. Then what the
//! default scores cost.

#[path = "../tests/engine/oracle.rs"]
mod oracle;
#[path = "placement/owners.rs"]
mod owners;

use std::{error::Error, process::Command, sync::Arc, time::Instant};

use ullage_engine::{Engine, Registry, Strategy};
use ullage_model::{Change, Cluster, Member, Node, SchedulingSpec, Unit};

/// Nodes, pods and distinct scheduling specs.
const CASES: [(usize, usize, usize); 4] =
    [(5_000, 200_000, 10), (50_000, 200_000, 10), (1_000_000, 200_000, 10), (5_000, 20_000, 20_000)];
/// The first use of each repeated spec is not timed.
const WARM_UP: usize = 10;

fn nodes(count: usize) -> impl Iterator<Item = Change> {
    (0..count).map(|index| {
        let allocatable = [("cpu", 64_000), ("memory", 256 << 30), ("pods", 110)].into();
        Change::Node(Node { name: format!("node-{index}").into(), allocatable, ..Node::default() }.into())
    })
}

fn units(count: usize, specs: usize) -> Vec<Unit> {
    let unit = |index: usize| {
        let requests = [("cpu", 500), ("memory", (1 << 30) + (index % specs) as i64), ("pods", 1)].into();
        let spec = Arc::new(SchedulingSpec { requests, ..SchedulingSpec::default() });
        Unit {
            members: vec![Member { uid: format!("pod-{index}").into(), template: spec, ..Member::default() }],
            needed: 1.into(),
            ..Unit::default()
        }
    };
    (0..count).map(unit).collect()
}

/// With the bytes that the empty cluster and its rankings take for each node.
fn engine_rate(node_count: usize, units: &[Unit]) -> Result<(f64, f64), Box<dyn Error>> {
    let mut cluster = Cluster::default();
    let before = resident_bytes()?;
    for node in nodes(node_count) {
        cluster.apply(node);
    }
    let mut engine = Engine::new(Strategy::Spread, Registry::in_tree().enable_all()?);
    let mut place = |units: &[Unit]| {
        units.iter().try_for_each(|unit| {
            engine.place(unit, Vec::new(), &mut cluster).map(drop).map_err(|wait| wait.message)
        })
    };
    let (first, rest) = units.split_at(WARM_UP);
    place(first)?;
    let bytes = resident_bytes()? - before;
    let start = Instant::now();
    place(rest)?;
    Ok((rest.len() as f64 / start.elapsed().as_secs_f64(), bytes / node_count as f64))
}

fn resident_bytes() -> Result<f64, Box<dyn Error>> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib = status.split_whitespace().skip_while(|&word| word != "RssAnon:").nth(1).ok_or("no RssAnon")?;
    Ok(kib.parse::<f64>()? * 1024.0)
}

fn scan_rate(node_count: usize, units: &[Unit]) -> Result<f64, Box<dyn Error>> {
    let mut oracle = oracle::Oracle::default();
    for node in nodes(node_count) {
        oracle.apply(node);
    }
    let start = Instant::now();
    for member in units.iter().flat_map(|unit| &unit.members) {
        let (_, node) = oracle.best(member.spec(), Strategy::Spread, |_| true).ok_or("no node fits")?;
        oracle.assume(&member.uid, &node, member.spec());
    }
    Ok(units.len() as f64 / start.elapsed().as_secs_f64())
}

/// Each case runs in a process of its own, which is given its index, so that none reuses another's memory.
fn main() -> Result<(), Box<dyn Error>> {
    let Some(index) = std::env::args().nth(1).and_then(|index| index.parse::<usize>().ok()) else {
        println!(
            "{:>7} {:>10} {:>10} {:>8} {:>8} {:>11}",
            "nodes", "specs", "engine/s", "scan/s", "ratio", "bytes/node"
        );
        for index in 0..CASES.len() + owners::CASES {
            let status = Command::new(std::env::current_exe()?).arg(index.to_string()).status()?;
            if !status.success() {
                return Err("a case failed".into());
            }
        }
        return Ok(());
    };
    let Some(&(node_count, pods, specs)) = CASES.get(index) else { return owners::run(index - CASES.len()) };
    let units = units(pods, specs);
    let (engine, bytes) = engine_rate(node_count, &units)?;
    let scan = scan_rate(node_count, &units[..500_000 / node_count + 1])?;
    println!("{node_count:>7} {specs:>10} {engine:>10.0} {scan:>8.1} {:>8.0} {bytes:>11.0}", engine / scan);
    Ok(())
}
