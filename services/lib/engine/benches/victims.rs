//! The time for one pod to find its victims on 1,000 full nodes, with and without budgets.

use std::{
    error::Error,
    sync::Arc,
    time::{Duration, Instant},
};

use ullage_engine::{Engine, Registry, Strategy};
use ullage_model::{
    Budget, Change, Cluster, LabelSelector, Labels, Member, Name, Node, Occupant, PodInfo, Preemption,
    Requirement, SchedulingSpec, Unit,
};

const NODES: usize = 1_000;
const PODS_PER_NODE: usize = 20;
const ROUNDS: usize = 21;

/// Pods of one CPU fill every node. There are as many apps as nodes, each on 20 of them.
fn cluster(has_budgets: bool) -> Cluster {
    let mut cluster = Cluster::default();
    let app = |index: usize| Name::from(format!("app-{}", index % NODES));
    for index in 0..NODES {
        let name = Name::from(format!("node-{index}"));
        let allocatable = [("cpu", 1000 * PODS_PER_NODE as i64)].into();
        cluster.apply(Change::Node(Node { name: name.clone(), allocatable, ..Node::default() }.into()));
        for pod in 0..PODS_PER_NODE {
            let labels = Arc::new(Labels::from([("app".into(), app(index + pod))]));
            cluster.apply(Change::Occupant(Occupant {
                uid: format!("{name}-{pod}").into(),
                node: name.clone(),
                requests: [("cpu", 1000)].into(),
                pod: Some(PodInfo { labels, ..PodInfo::default() }.into()),
                ..Occupant::default()
            }));
        }
        if has_budgets {
            let selector = LabelSelector(vec![Requirement::one_of("app", [app(index)])]);
            cluster.apply(Change::Budget(
                format!("/{}", app(index)).into(),
                Some(Budget { selector, allowed: 1 }),
            ));
        }
    }
    cluster
}

/// From a cold engine, which has to look at every node.
fn search(cluster: &mut Cluster) -> Result<Duration, Box<dyn Error>> {
    let spec = SchedulingSpec { requests: [("cpu", 4000)].into(), ..SchedulingSpec::default() }.into();
    let unit = Unit {
        members: vec![Member { template: spec, ..Member::default() }],
        needed: 1.into(),
        priority: 10,
        preemption: Preemption::Allowed,
        ..Unit::default()
    };
    let mut engine = Engine::new(Strategy::Spread, Registry::in_tree().enable_all()?);
    let start = Instant::now();
    match engine.place(&unit, Vec::new(), cluster) {
        Ok(place) if place.victims.len() == 4 => Ok(start.elapsed()),
        outcome => Err(format!("the wrong outcome: {outcome:?}").into()),
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut cases = [false, true].map(|has_budgets| (cluster(has_budgets), Vec::new()));
    for _ in 0..ROUNDS {
        for (cluster, times) in &mut cases {
            times.push(search(cluster)?);
        }
    }
    let [without, with] = cases.map(|(_, mut times)| *times.select_nth_unstable(ROUNDS / 2).1);
    let ratio = with.div_duration_f64(without);
    println!("median: {without:.1?} with no budgets, {with:.1?} with {NODES}: {ratio:.2} times");
    Ok(())
}
