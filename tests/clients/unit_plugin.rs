//! The example unit plugin, with the manual's configuration.

use ullage_sandbox::SimulatedNode;

use super::*;

#[tokio::test]
#[ignore = "tier clients: needs Python with the examples' requirements"]
async fn it_sends_units_to_the_cheapest_pool_that_fits_and_outlives_a_kill() -> Result<()> {
    steers_and_outlives_a_kill(EXAMPLES).await
}

pub(crate) async fn steers_and_outlives_a_kill(examples: &str) -> Result<()> {
    let cluster = Cluster::bare().await?;
    let node = |name: &str| {
        SimulatedNode::new(name)
            .label("example.com/pool", &name[..name.len() - 2])
            .label("rack", "r")
            .resource("cpu", "4")
    };
    cluster.sandbox.create_nodes(&["on-demand-1", "on-demand-2", "spot-1"].map(node)).await?;
    generate(&cluster, examples).await?;
    let start = || python(&cluster, examples, "unit_plugin.py", &[&cluster.addr("prices")]);
    let example = start()?;

    let manual = include_str!("../../docs/extending/unit-plugins.md").split("```yaml\n");
    let config = manual.filter_map(|block| block.split("```").next()).find(|block| block.contains("prices:"));
    let config =
        config.context("no configuration")?.replace("unix:/tmp/ullage/prices.sock", &cluster.addr("prices"));
    std::fs::write(cluster.path("config.yaml"), config)?;
    let _services = [
        cluster.start("cache", &[])?,
        cluster.start("scheduler", &["--config", &cluster.path("config.yaml")])?,
    ];

    cluster.create(pod("lone", json!({"cpu": "1"}))).await?;
    assert_eq!(cluster.bound("lone").await?, "spot-1");
    // One of them would fit on the spot node, but a domain is tried whole.
    for index in 0..2 {
        cluster.create(member("pair", index, 2, json!({"cpu": "3"}))).await?;
    }
    assert_eq!(
        [cluster.bound("pair-0").await?, cluster.bound("pair-1").await?],
        ["on-demand-1", "on-demand-2"]
    );
    assert!(example.log().contains("default/pair: pool=spot, pool=on-demand"), "{}", example.log());

    drop(example);
    let _example = start()?;
    for (name, price) in [("thrifty", "2"), ("stingy", "0.5")] {
        let mut pod = pod(name, json!({"cpu": "4"}));
        pod["metadata"]["labels"]["example.com/max-price"] = price.into();
        cluster.create(pod).await?;
    }
    let is_told =
        async || Ok(cluster.waits("stingy", "Refused").await? == "prices: no pool costs 0.5 or less");
    until("the plugin's refusal", is_told).await?;
    assert!(cluster.waits("thrifty", "Unschedulable").await?.contains("pool=spot"));
    cluster.sandbox.create_nodes(&["on-demand-3", "spot-2"].map(node)).await?;
    assert_eq!(cluster.bound("thrifty").await?, "spot-2");
    Ok(())
}
