//! Many simulated nodes, each with a real reporter, and how soon their plugins' changes reach the cache.

use std::{collections::HashMap, fmt, time::Duration};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, interval, sleep, timeout};
use ullage_mesh::{Mesh, Role};
use ullage_mirror::Mirror;
use ullage_proto::cache::cache_service_client::CacheServiceClient;

use crate::{
    Launcher, generator,
    meter::{self, ApiCounts, percentiles},
    plugin::{Conduct, Plugin, field},
    service::{Service, address},
    test_cluster::TestCluster,
};

const RESOURCE: &str = "example.com/changes";
const TIMEOUT: Duration = Duration::from_secs(120);

/// The settings of [`time_many_reporters`].
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct ManyReportersOptions {
    /// How many nodes. Each takes a process
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=2000))]
    pub nodes: u32,
    /// Changes a second over all nodes, and at most one for each node
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    pub rate: u32,
    /// How many changes to time
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub changes: u32,
}

/// The result of [`time_many_reporters`]. Times run from a plugin's change until the cache's watch shows it.
#[derive(Debug, Serialize)]
pub struct ManyReportersTimes {
    nodes: u32,
    changes: u32,
    p50_ms: f64,
    p99_ms: f64,
    writes_per_change: f64,
    cache_cpu_ms_per_change: f64,
}

/// Has one node after another change a resource that it reports, and times each change.
pub async fn time_many_reporters(
    launcher: &Launcher,
    ManyReportersOptions { nodes, rate, changes }: ManyReportersOptions,
) -> Result<ManyReportersTimes> {
    ensure!(rate <= nodes, "--rate must not be above --nodes, as a reporter paces each plugin");
    let test_cluster = TestCluster::open(None).await?;
    let sandbox = test_cluster.sandbox.as_ref().context("no sandbox")?;
    sandbox.install_crds(&ullage_k8s::crds()?).await?;
    sandbox.create_nodes(&generator::nodes(nodes as usize)).await?;
    let socket = address(sandbox, "cache");
    let cache = Service::start(sandbox, launcher, "cache", &["cache", "--listen", &socket])?;
    let start = |index| {
        let name = format!("n{index}");
        let dir = format!("{}/n{index}", sandbox.dir().display());
        let plugins = format!("{dir}/plugins");
        let plugin = Plugin::start(plugins.as_ref(), "counter", Conduct::Prompt)?;
        let args = ["reporter", "--node-name", &name, "--plugin-dir", &plugins, "--state-dir", &dir];
        anyhow::Ok((plugin, Service::start(sandbox, launcher, &name, &args)?))
    };
    let reporters = (0..nodes).map(start).collect::<Result<Vec<_>>>()?;

    let mut client = CacheServiceClient::new(
        Mesh::for_calls(None)?.channel(&socket.parse().map_err(anyhow::Error::msg)?, Role::Cache)?,
    );
    let mut mirror = Mirror::default();
    let following = async {
        while mirror.follow(&mut client).await.is_err() {
            sleep(Duration::from_millis(100)).await;
        }
    };
    timeout(TIMEOUT, following)
        .await
        .with_context(|| format!("the cache does not answer: {}", cache.process.log_tail()))?;
    let mut time = async |numbers: std::ops::Range<u32>, rate: u32| {
        let mut numbers = numbers.peekable();
        let mut ticks = interval(Duration::from_secs(1) / rate);
        let mut pending = HashMap::new();
        let mut times = Vec::new();
        while numbers.peek().is_some() || !pending.is_empty() {
            tokio::select! {
                _ = ticks.tick(), if numbers.peek().is_some() => if let Some(number) = numbers.next() {
                    let resources = json!({"allocatable": {RESOURCE: (number + 1).to_string()}});
                    reporters[(number % nodes) as usize].0.report_cnr([field("Status.Resources", resources)]);
                    pending.insert(number, Instant::now());
                },
                advanced = timeout(TIMEOUT, mirror.advance()) => advanced.context("a change never reached the cache")??,
            }
            let cluster = mirror.cluster();
            let reported = |number| {
                cluster.report(cluster.id(&format!("n{}", number % nodes))?)?.allocatable.get(RESOURCE)
            };
            times.extend(
                pending
                    .extract_if(|&number, _| reported(number) > Some(number.into()))
                    .map(|(_, at)| at.elapsed()),
            );
        }
        anyhow::Ok(times)
    };
    // The first change on each node waits for its start-up.
    time(0..nodes, nodes).await?;
    sleep(Duration::from_secs(1)).await;
    let api = ApiCounts::read(&test_cluster).await?;
    let cpu = meter::cpu_time([cache.process.id()]);
    let [p50_ms, p99_ms] =
        percentiles(time(nodes..nodes + changes, rate).await?).context("no change was timed")?;
    let cpu_ms = (meter::cpu_time([cache.process.id()]) - cpu).as_secs_f64() * 1000.0;
    let writes: f64 = ApiCounts::read(&test_cluster).await?.since(&api).writes.values().sum();
    let [writes_per_change, cache_cpu_ms_per_change] =
        [writes, cpu_ms].map(|total| total / f64::from(changes));
    Ok(ManyReportersTimes { nodes, changes, p50_ms, p99_ms, writes_per_change, cache_cpu_ms_per_change })
}

impl fmt::Display for ManyReportersTimes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { nodes, changes, p50_ms, p99_ms, writes_per_change: writes, cache_cpu_ms_per_change: cpu } =
            self;
        writeln!(
            f,
            "{changes} changes on {nodes} nodes reached the cache in {p50_ms:.1} ms at p50 and {p99_ms:.1} ms at p99."
        )?;
        writeln!(f, "Each took {writes:.2} API writes and {cpu:.2} ms of the cache's CPU.")
    }
}
