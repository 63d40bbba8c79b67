//! What batch work costs a latency-sensitive service, on a real kubelet.

pub(crate) mod node;
pub mod service;

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tokio::{task::spawn_blocking, time::sleep};
use ullage_sandbox::try_eprintln;

use self::{node::Node, service::Load};
use crate::{Launcher, meter::percentiles};

const ALONE_SHARE: f64 = 0.2;
const GOAL_SHARE: f64 = 0.6;
const GOAL_RATIO: f64 = 1.1;
const GOAL_CUT: Duration = Duration::from_secs(2);
/// A control plane is busy for a while after it starts.
const SETTLING_TIME: Duration = Duration::from_secs(15);
const BURSTS: u32 = 5;
const BURST: Duration = Duration::from_secs(3);

/// The settings of [`colocate`].
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct ColocateOptions {
    /// How long each of the three phases lasts, from 5s to 1h
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    pub duration: Duration,
    /// The CPU time that one request takes on an idle machine, from 100us to 100ms
    #[arg(long, value_name = "TIME", default_value = "5ms", value_parser = humantime::parse_duration)]
    pub work: Duration,
}

/// The result of [`colocate`].
#[derive(Debug, Serialize)]
pub struct Colocation {
    alone: Phase,
    unmanaged: Phase,
    managed: Phase,
    /// For each burst: until the batch pods had at most half of their CPU.
    cut_seconds: Vec<f64>,
    /// And from its end until they had nine tenths of it again.
    restored_seconds: Vec<f64>,
}

#[derive(Debug, Serialize)]
struct Phase {
    requests: usize,
    p50_ms: f64,
    p99_ms: f64,
    /// Of the whole node, from 0 to 1.
    cpu_use: f64,
}

impl ColocateOptions {
    /// Refuses settings that are out of range.
    pub fn check(&self) -> Result<()> {
        ensure!((5..=3600).contains(&self.duration.as_secs()), "--duration must be from 5s to 1h");
        ensure!((100..=100_000).contains(&self.work.as_micros()), "--work must be from 100us to 100ms");
        Ok(())
    }
}

/// Measures the service alone and beside batch pods. The caller must run under
/// [`isolate`](ullage_sandbox::real_node::isolate). Progress goes to standard error.
pub async fn colocate(launcher: &Launcher, options: ColocateOptions) -> Result<Colocation> {
    let cpus = std::thread::available_parallelism()?.get();
    let rounds = service::rounds_for(options.work);
    try_eprintln!("starting a node");
    // Pods are limited to their requests, so with the default threshold the node would stay just under 60%.
    let node =
        Node::start(launcher, &["--cpu-reclaim-threshold-percent", "65", "--growth-window", "2s"]).await?;
    node.start_service(cpus).await?;
    sleep(SETTLING_TIME).await;
    let idle = cpu_use(sleep(Duration::from_secs(5))).await?.0;
    ensure!(idle < ALONE_SHARE, "this machine already uses {:.0}% of its CPU", idle * 100.0);
    let load = |share: f64, duration| Load {
        rounds,
        per_second: share * cpus as f64 / options.work.as_secs_f64(),
        duration,
    };
    let steady = load(ALONE_SHARE - idle, options.duration);

    let alone = phase("alone", steady).await?;
    node.start_batch(cpus).await?;
    let managed = phase("beside managed batch pods", steady).await?;
    let mut cut_seconds = Vec::new();
    let mut restored_seconds = Vec::new();
    for burst in 0..BURSTS {
        // So that the bursts begin at different points between two samples.
        sleep(Duration::from_secs(3) + Duration::from_secs(1) * burst / BURSTS).await;
        let before = node.batch_millicpu().await?;
        let start = Instant::now();
        let flood = load(0.8, BURST);
        let flood = spawn_blocking(move || flood.send());
        node.batch_millicpu_until(|millicpu| millicpu <= before / 2.0).await?;
        cut_seconds.push(start.elapsed().as_secs_f64());
        flood.await??;
        let end = Instant::now();
        node.batch_millicpu_until(|millicpu| millicpu >= before * 0.9).await?;
        restored_seconds.push(end.elapsed().as_secs_f64());
    }
    node.turn_reclaim_off().await?;
    let unmanaged = phase("beside unmanaged batch pods", steady).await?;
    Ok(Colocation { alone, unmanaged, managed, cut_seconds, restored_seconds })
}

async fn phase(name: &str, load: Load) -> Result<Phase> {
    try_eprintln!("measuring the service {name}");
    spawn_blocking(move || Load { duration: Duration::from_secs(4), ..load }.send()).await??;
    let (cpu_use, latencies) = cpu_use(spawn_blocking(move || load.send())).await?;
    let latencies = latencies??;
    let requests = latencies.len();
    let [p50_ms, p99_ms] = percentiles(latencies).context("no request was due: give a longer --duration")?;
    Ok(Phase { requests, p50_ms, p99_ms, cpu_use })
}

/// The share of the machine's time in which it was not idle while `work` ran. What a hypervisor stole is left out.
async fn cpu_use<T>(work: impl Future<Output = T>) -> Result<(f64, T)> {
    let ticks = || -> Result<(f64, f64)> {
        let stat = std::fs::read_to_string("/proc/stat")?;
        let ticks =
            stat.split_whitespace().skip(1).take(8).map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        Ok((ticks.iter().skip(3).take(2).sum(), ticks.iter().sum()))
    };
    let before = ticks()?;
    let output = work.await;
    let after = ticks()?;
    Ok((1.0 - (after.0 - before.0) / (after.1 - before.1), output))
}

impl Colocation {
    fn goals(&self) -> [(String, bool); 3] {
        let slowest = self.cut_seconds.iter().copied().fold(0.0, f64::max);
        [
            (format!("CPU use of {}% or more", GOAL_SHARE * 100.0), self.managed.cpu_use >= GOAL_SHARE),
            (
                format!("p99 at most {GOAL_RATIO} times alone"),
                self.managed.p99_ms <= GOAL_RATIO * self.alone.p99_ms,
            ),
            (format!("Cut within {GOAL_CUT:?}"), slowest <= GOAL_CUT.as_secs_f64()),
        ]
    }

    /// Whether the managed phase met every goal.
    pub fn met_goals(&self) -> bool {
        self.goals().iter().all(|(_, is_met)| *is_met)
    }
}

impl fmt::Display for Colocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Batch pods  Requests        p50        p99  Against alone  CPU use")?;
        for (name, phase) in
            [("none", &self.alone), ("unmanaged", &self.unmanaged), ("managed", &self.managed)]
        {
            let Phase { requests, p50_ms, p99_ms, cpu_use } = phase;
            let ratio = p99_ms / self.alone.p99_ms;
            let percent = cpu_use * 100.0;
            writeln!(
                f,
                "{name:10} {requests:9} {p50_ms:7.2} ms {p99_ms:7.2} ms {ratio:14.2} {percent:7.1}%"
            )?;
        }
        writeln!(f, "\nSeconds until a burst had halved the batch pods' CPU: {:.1?}", self.cut_seconds)?;
        writeln!(f, "Seconds from its end until they had it back: {:.1?}\n", self.restored_seconds)?;
        for (goal, is_met) in self.goals() {
            writeln!(f, "{goal}: {}", if is_met { "met" } else { "missed" })?;
        }
        Ok(())
    }
}
