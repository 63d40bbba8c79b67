//! How many gRPC calls each service answers, with nothing else going on.

mod scheduler;

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde::Serialize;
use tokio::time::{sleep, timeout};
use tonic::Status;
use ullage_mesh::{Mesh, Role};
use ullage_proto::{
    cache::{self, cache_service_client::CacheServiceClient},
    informer::{self, informer_service_client::InformerServiceClient},
    reclaimer::{GetOfferRequest, reclaimer_service_client::ReclaimerServiceClient},
    reporter::{ListPluginsRequest, reporter_service_client::ReporterServiceClient},
};

use crate::{
    Launcher, generator,
    meter::{self, percentiles},
    service::{Service, address},
    table::Table,
    workload::PODS_PER_NODE,
};

const NODE: &str = "n0";
const TIMEOUT: Duration = Duration::from_secs(120);

/// The settings of [`time_calls`].
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct CallOptions {
    /// How long each call is made for, up to 1m
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = humantime::parse_duration)]
    pub duration: Duration,
    /// How many calls are in flight
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u8).range(1..))]
    pub concurrency: u8,
    /// How many nodes the cache and the scheduler know. One of them has 110 pods
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub nodes: u32,
}

/// The result of [`time_calls`].
#[derive(Debug, Serialize)]
pub struct CallRates(Vec<Rate>);

#[derive(Debug, Serialize)]
struct Rate {
    call: &'static str,
    per_second: f64,
    p50_ms: f64,
    p99_ms: f64,
    /// The service's CPU time for each call.
    cpu_us_per_call: f64,
}

impl Rate {
    async fn of(
        call: &'static str,
        service: &Service,
        load: impl Future<Output = Result<Vec<Duration>>>,
    ) -> Result<Self> {
        let start = Instant::now();
        let cpu = meter::cpu_time([service.process.id()]);
        let times = load.await.with_context(|| format!("{call} failed: {}", service.process.log_tail()))?;
        let count = times.len() as f64;
        let seconds = start.elapsed().as_secs_f64();
        let cpu_us_per_call =
            (meter::cpu_time([service.process.id()]).saturating_sub(cpu)).as_secs_f64() * 1e6 / count;
        let [p50_ms, p99_ms] = percentiles(times).context("no call was made: give a longer --duration")?;
        Ok(Self { call, per_second: count / seconds, p50_ms, p99_ms, cpu_us_per_call })
    }
}

impl CallOptions {
    /// In a closed loop, once the service has answered a first time.
    async fn repeat<T>(
        &self,
        name: &'static str,
        service: &Service,
        call: impl AsyncFn() -> Result<T, Status>,
    ) -> Result<Rate> {
        let ready = async {
            while call().await.is_err() {
                sleep(Duration::from_millis(100)).await;
            }
        };
        timeout(TIMEOUT, ready)
            .await
            .with_context(|| format!("{name} never answered: {}", service.process.log_tail()))?;
        let start = Instant::now();
        let caller = async |_| {
            let mut times = Vec::new();
            while start.elapsed() < self.duration {
                let sent = Instant::now();
                call().await?;
                times.push(sent.elapsed());
            }
            anyhow::Ok(times)
        };
        Rate::of(name, service, async { Ok(try_join_all((0..self.concurrency).map(caller)).await?.concat()) })
            .await
    }
}

/// Over Unix sockets, on a real control plane. The scheduler works for a cache that is the driver itself.
pub async fn time_calls(launcher: &Launcher, options: CallOptions) -> Result<CallRates> {
    ensure!(options.duration.as_secs() <= 60, "--duration must be at most 1m");
    let sandbox = ullage_sandbox::Sandbox::start(Default::default()).await?;
    sandbox.install_crds(&ullage_k8s::crds()?).await?;
    sandbox.create_nodes(&generator::nodes(options.nodes as usize)).await?;
    let mut pods = generator::Units::new(1).take(PODS_PER_NODE);
    for pod in &mut pods {
        pod["spec"]["nodeName"] = NODE.into();
    }
    generator::create(&sandbox.client(), &pods).await?;

    let mesh = Mesh::for_calls(None)?;
    let informer_socket = address(&sandbox, "informer");
    let [plugins, state] = ["plugins", "state"].map(|name| sandbox.dir().join(name).display().to_string());
    let start = |role, args: &[&[&str]]| {
        let name = args[0][0];
        let socket = address(&sandbox, args[0][0]);
        let service =
            Service::start(&sandbox, launcher, name, &[&args.concat()[..], &["--listen", &socket]].concat())?;
        anyhow::Ok((service, mesh.channel(&socket.parse().map_err(anyhow::Error::msg)?, role)?))
    };
    let beside_informer: &[&str] =
        &["--node-name", NODE, "--informer", &informer_socket, "--plugin-dir", &plugins];
    let mut rates = Vec::new();

    let (informer, channel) = start(Role::Informer, &[&["informer", "--node-name", NODE]])?;
    let client = || InformerServiceClient::new(channel.clone());
    rates.push(
        options
            .repeat("informer GetNode", &informer, async || {
                client().get_node(informer::GetNodeRequest {}).await
            })
            .await?,
    );
    rates.push(
        options
            .repeat("informer GetAllPods", &informer, async || {
                client().get_all_pods(informer::GetAllPodsRequest {}).await
            })
            .await?,
    );

    let (reclaimer, channel) =
        start(Role::Reclaimer, &[&["reclaimer", "--mode", "unenforced"], beside_informer])?;
    let call = async || ReclaimerServiceClient::new(channel.clone()).get_offer(GetOfferRequest {}).await;
    rates.push(options.repeat("reclaimer GetOffer", &reclaimer, call).await?);

    let (reporter, channel) =
        start(Role::Reporter, &[&["reporter", "--state-dir", &state], beside_informer])?;
    let call = async || ReporterServiceClient::new(channel.clone()).list_plugins(ListPluginsRequest {}).await;
    rates.push(options.repeat("reporter ListPlugins", &reporter, call).await?);
    drop((informer, reclaimer, reporter));

    let (cache, channel) = start(Role::Cache, &[&["cache"]])?;
    let client = || CacheServiceClient::new(channel.clone());
    let call = async || client().get_node(cache::GetNodeRequest { name: NODE.into() }).await;
    rates.push(options.repeat("cache GetNode", &cache, call).await?);
    let snapshot = async || {
        let mut chunks = client().watch(cache::WatchRequest::default()).await?.into_inner();
        while chunks.message().await?.ok_or_else(|| Status::aborted("the watch ended"))?.cursor.is_none() {}
        Ok(())
    };
    rates.push(options.repeat("cache Watch, one snapshot", &cache, snapshot).await?);
    drop(cache);

    rates.push(scheduler::rate(&sandbox, launcher, options).await?);
    Ok(CallRates(rates))
}

impl fmt::Display for CallRates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(["Call", "Calls/s", "p50 ms", "p99 ms", "CPU us/call"]);
        for Rate { call, per_second, p50_ms, p99_ms, cpu_us_per_call: cpu } in &self.0 {
            table.push([
                (*call).into(),
                format!("{per_second:.0}"),
                format!("{p50_ms:.2}"),
                format!("{p99_ms:.2}"),
                format!("{cpu:.0}"),
            ]);
        }
        table.fmt(f)
    }
}
