//! The Grafana dashboard asks only for what the services serve.

use anyhow::Result;
use serde_json::{Value, json};
use ullage_model::resources::RECLAIMED_MILLICPU;

use crate::harness::*;

#[tokio::test]
async fn every_metric_and_label_of_the_dashboard_exists() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    let _services = (cluster.start_scheduling()?, cluster.start_node_services(&host)?);
    cluster.create(pod("batch", json!({RECLAIMED_MILLICPU: "1"}))).await?;
    cluster.events("batch", "Scheduled").await?;
    cluster
        .kubectl_apply("---\n{apiVersion: ullage.dev/v1alpha1, kind: Queue, metadata: {name: a}, spec: {guaranteed: {cpu: 1}, limit: {cpu: 2}}}")
        .await?;
    cluster.admin_shows("cache", "/metrics", r#"queue_limit{queue="a",parent="",resource="cpu"} 2"#).await?;
    let mut served = String::new();
    for service in ["cache", "scheduler", "informer", "reporter", "reclaimer"] {
        served += &cluster.admin(service, "/metrics").await?;
    }

    let dashboard: Value = serde_json::from_str(include_str!("../deploy/dashboard.json"))?;
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|panel| panel["type"] != "row")
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    // A counter by outcome is not served until it has counted.
    let rare = ["cache_evictions", "cache_repairs", "cache_late_binds", "reclaimer_evictions"];
    let sources = [
        include_str!("../services/cache/src/metrics.rs"),
        include_str!("../services/reclaimer/src/evictor.rs"),
    ]
    .concat();
    let mut checked = 0;
    for query in targets.map(|target| target["expr"].as_str().unwrap()) {
        let (name, rest) = query.split_once("ullage_").and_then(|(_, rest)| rest.split_once('{')).unwrap();
        if let Some(rare) = name.strip_suffix("_total").filter(|name| rare.contains(name)) {
            assert!(sources.contains(&format!("\"{rare}\"")) && query.contains("by (outcome)"), "{query}");
            continue;
        }
        let is_of_it = |line: &&str| line.split(['{', ' ']).next() == Some(&format!("ullage_{name}"));
        let series = String::from_iter(served.lines().filter(is_of_it));
        assert!(!series.is_empty(), "nothing serves {name}");
        let grouped =
            query.split("by (").skip(1).flat_map(|rest| rest.split(')').next().unwrap().split(", "));
        let matched = rest.split('}').next().unwrap().split(',').skip(1).flat_map(|matcher| {
            let (label, values) = matcher.split_once('=').unwrap();
            // One of the dashboard's variables stands for any value.
            let want = move |value: &str| match value.starts_with('$') {
                true => format!("{label}="),
                false => format!("{label}=\"{value}\""),
            };
            values.trim_matches(['~', '"']).split('|').map(want)
        });
        for want in grouped.map(|label| format!("{label}=")).chain(matched) {
            assert!(series.contains(&want), "{name} has no {want}");
        }
        checked += 1;
    }
    assert!(checked > 20);
    Ok(())
}
