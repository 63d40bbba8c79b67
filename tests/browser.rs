//! The `browser` tier: the page of `ullage ui`, in headless Chromium.

use anyhow::Result;
use serde_json::json;
use ullage_k8s::annotations::{GROUP, MIN_MEMBER};
use ullage_sandbox::SimulatedNode;

use crate::harness::*;

/// The document, once its script has polled a few times.
async fn rendered(cluster: &Cluster, address: &str) -> Result<String> {
    // Chromium's sandbox does not work as root.
    let as_root = if rustix::process::geteuid().is_root() { "--no-sandbox" } else { "" };
    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                 --disable-component-update --disable-sync --no-proxy-server --user-data-dir=chromium";
    cluster
        .call(
            "chromium",
            &format!("{flags} {as_root} --virtual-time-budget=3000 --dump-dom http://{address}/"),
        )
        .await
}

#[tokio::test]
#[ignore = "tier browser: needs chromium"]
async fn the_page_draws_5000_nodes_and_keeps_names_as_text() -> Result<()> {
    let cluster = Cluster::bare().await?;
    let node = |index: usize| {
        SimulatedNode::new(format!("n{index}"))
            .label("example.com/rack", &format!("r{}", index / 20))
            .resource("cpu", "4")
    };
    cluster.sandbox.create_nodes(&Vec::from_iter((0..5000).map(node))).await?;
    let [_scheduler, mut cache] = cluster.start_scheduling()?;
    let mut marked = pod("marked", json!({"cpu": "5"}));
    marked["metadata"]["annotations"] = json!({GROUP: "<img src=x onerror=alert(1)>", MIN_MEMBER: "1"});
    cluster.create(marked).await?;
    cluster.create(pod("busy", json!({"cpu": "3"}))).await?;
    cluster.bound("busy").await?;
    cluster.waits("marked", "Unschedulable").await?;

    let (_page, address) = cluster.start_page().await?;
    let page = rendered(&cluster, &address).await?;
    let count = |text| page.matches(text).count();
    assert_eq!(
        [count(r#"<i class="node" "#), count("<h3>"), count("var(--requested) 75%"), count("<img")],
        [5000, 250, 1, 0]
    );
    for want in
        ["5,000 nodes, by example.com/rack", "1 unit waiting", "&lt;img src=x", "5000 insufficient cpu"]
    {
        assert!(page.contains(want), "no {want:?}");
    }

    cache.terminate(DRAIN).await?;
    until("the page to say that it is out of date", async || {
        Ok(rendered(&cluster, &address).await?.contains("Not up to date: no cache leads"))
    })
    .await
}
