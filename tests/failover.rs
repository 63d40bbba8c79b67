//! Several caches and schedulers.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use serde_json::json;
use ullage_k8s::annotations;
use ullage_sandbox::{Process, SimulatedNode};

use crate::harness::*;

fn start_cache(cluster: &Cluster, name: &str, lease_duration: &str) -> Result<Process> {
    cluster.run(name, &["cache", "--listen", &cluster.addr(name), "--lease-duration", lease_duration])
}

/// Binds a new pod, and returns the term that it was bound in.
async fn term_of_next_bind(cluster: &Cluster, name: &str) -> Result<u64> {
    cluster.create(pod(name, json!({}))).await?;
    cluster.bound(name).await?;
    Ok(cluster.pods().get(name).await?.metadata.annotations.unwrap()[annotations::TERM].parse()?)
}

#[tokio::test]
async fn a_standby_redirects_and_takes_over_when_the_leader_stops_or_dies() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    // Its Lease would outlast the test, so only releasing it lets the second cache lead.
    let mut first = start_cache(&cluster, "first", "1h")?;
    cluster.admin_shows("first", "/metrics", "ullage_cache_leading 1").await?;
    let mut second = start_cache(&cluster, "second", "6s")?;
    let caches = format!("{},{}", cluster.addr("third"), cluster.addr("second"));
    let _scheduler = cluster.run("scheduler", &["scheduler", "--cache", &caches])?;
    assert_eq!(term_of_next_bind(&cluster, "by-first").await?, 1);
    cluster.ready("second").await?;

    assert!(first.terminate(DRAIN).await?.success());
    let second_term = term_of_next_bind(&cluster, "by-second").await?;
    let _third = start_cache(&cluster, "third", "6s")?;
    second.kill();
    assert!(1 < second_term && second_term < term_of_next_bind(&cluster, "by-third").await?);
    Ok(())
}

#[tokio::test]
async fn several_schedulers_fill_the_cluster_exactly() -> Result<()> {
    let cluster = Cluster::bare().await?;
    let nodes: Vec<_> =
        (0..10).map(|index| SimulatedNode::new(format!("n{index}")).resource("cpu", "10")).collect();
    cluster.sandbox.create_nodes(&nodes).await?;
    let _cache = cluster.start("cache", &[])?;
    let start =
        |name| cluster.run(name, &["scheduler", "--cache", &cluster.addr("cache"), "--strategy", "pack"]);
    let names = ["one", "two", "three"];
    let mut schedulers = [start(names[0])?, start(names[1])?, start(names[2])?];
    cluster.admin_shows("cache", "/metrics", "ullage_cache_schedulers 3").await?;

    // The first falls behind, so all are given units, and then they all decide at once.
    schedulers.iter_mut().try_for_each(Process::freeze)?;
    for batch in 0..10 {
        let pods =
            (0..13).map(|index| cluster.create(pod(&format!("p{batch}-{index}"), json!({"cpu": "1"}))));
        futures::future::try_join_all(pods).await?;
        tokio::time::sleep(Duration::from_millis(30)).await;
    }
    schedulers.iter_mut().try_for_each(Process::thaw)?;
    cluster.admin_shows("cache", "/metrics", "ullage_cache_units 30\n").await?;
    cluster.admin_shows("cache", "/metrics", "ullage_cache_holds 0\n").await?;

    let mut per_node = BTreeMap::new();
    for pod in cluster.pods().list(&Default::default()).await? {
        *per_node.entry(node_of(&pod)).or_insert(0) += 1;
    }
    assert_eq!(per_node.remove(&None), Some(30));
    assert_eq!(per_node.into_values().collect::<Vec<_>>(), [10; 10]);
    let mut idle = 0;
    for name in names {
        idle += usize::from(cluster.admin(name, "/metrics").await?.contains("decision_seconds_count 0\n"));
    }
    assert!(idle < 2, "one scheduler decided everything");
    Ok(())
}
