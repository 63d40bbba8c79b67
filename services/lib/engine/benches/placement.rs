//! Placements a second on one core, beside the tests' oracle, which scans every node for each pod.

#[path = "../tests/engine/oracle.rs"]
mod oracle;

use std::{error::Error, sync::Arc, time::Instant};

use ullage_engine::{Engine, Registry, Strategy};
use ullage_model::{Change, Cluster, Member, Node, Template, Unit};

fn nodes(count: usize) -> impl Iterator<Item = Change> {
    (0..count).map(|index| {
        let allocatable = [("cpu", 64_000), ("memory", 256 << 30), ("pods", 110)].into();
        Change::Node(Node { name: format!("node-{index}").into(), allocatable, ..Node::default() }.into())
    })
}

fn units(count: usize, templates: usize) -> Vec<Unit> {
    let unit = |index: usize| {
        let requests = [("cpu", 500), ("memory", (1 << 30) + (index % templates) as i64), ("pods", 1)].into();
        let template = Arc::new(Template { requests, ..Template::default() });
        Unit {
            members: vec![Member { uid: format!("pod-{index}").into(), template, ..Member::default() }],
            needed: 1.into(),
            ..Unit::default()
        }
    };
    (0..count).map(unit).collect()
}

fn engine_rate(node_count: usize, units: &[Unit]) -> Result<f64, Box<dyn Error>> {
    let mut cluster = Cluster::default();
    nodes(node_count).for_each(|node| _ = cluster.apply(node));
    let mut engine = Engine::new(Strategy::Spread, Registry::in_tree().enable_all()?);
    let start = Instant::now();
    for unit in units {
        engine.place(unit, Vec::new(), &mut cluster).map_err(|wait| wait.message)?;
    }
    Ok(units.len() as f64 / start.elapsed().as_secs_f64())
}

fn scan_rate(node_count: usize, units: &[Unit]) -> Result<f64, Box<dyn Error>> {
    let mut oracle = oracle::Oracle::default();
    nodes(node_count).for_each(|node| oracle.apply(node));
    let start = Instant::now();
    for member in units.iter().flat_map(|unit| &unit.members) {
        let (_, node) = oracle.best(&member.template, Strategy::Spread, |_| true).ok_or("no room")?;
        oracle.hold(&member.uid, &node, &member.template);
    }
    Ok(units.len() as f64 / start.elapsed().as_secs_f64())
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("{:>7} {:>10} {:>10} {:>8} {:>8}", "nodes", "templates", "engine/s", "scan/s", "ratio");
    for (node_count, pods, templates) in
        [(5_000, 200_000, 10), (50_000, 200_000, 10), (5_000, 20_000, 20_000)]
    {
        let units = units(pods, templates);
        let (engine, scan) = (engine_rate(node_count, &units)?, scan_rate(node_count, &units[..100])?);
        println!("{node_count:>7} {templates:>10} {engine:>10.0} {scan:>8.0} {:>8.0}", engine / scan);
    }
    Ok(())
}
