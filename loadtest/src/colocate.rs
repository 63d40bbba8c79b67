//! What batch work costs a latency-sensitive service, on a real kubelet.

mod memory;
pub(crate) mod node;
mod report;
pub mod service;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::{task::spawn_blocking, time::sleep};
use ullage_sandbox::try_eprintln;

pub use self::report::Colocation;
use self::{
    node::Node,
    report::Turns,
    service::{Class, Load},
};
use crate::Launcher;

const ALONE_SHARE: f64 = 0.2;
/// A control plane is busy for a while after it starts.
const SETTLING_TIME: Duration = Duration::from_secs(15);
/// The phases take turns of about this length, so that a change in the machine's speed falls on all of them.
const TURN: Duration = Duration::from_secs(25);
/// For up to 5 s after its weight is lowered, a pod still delays the service as it did before.
const WARM_UP: Duration = Duration::from_secs(7);
const BURSTS: u32 = 3;
const BURST: Duration = Duration::from_secs(3);
const QUOTA: &[&str] = &["--cpu-policy", "quota"];

/// The settings of [`colocate`].
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct ColocateOptions {
    /// How long each of the four phases lasts in all, from 5s to 1h
    #[arg(long, value_name = "TIME", default_value = "100s", value_parser = humantime::parse_duration)]
    pub duration: Duration,
    /// The CPU time that one request takes on an idle machine, from 100us to 100ms
    #[arg(long, value_name = "TIME", default_value = "5ms", value_parser = humantime::parse_duration)]
    pub work: Duration,
}

/// Further settings, for [`colocate_with`].
#[derive(Clone, Copy, Debug, Default, clap::Args)]
#[non_exhaustive]
pub struct Scenario {
    /// The QoS class of the service's pod
    #[arg(long, value_name = "CLASS", default_value = "burstable")]
    service: Classes,
    /// Leave out the batch pods that fill the machine's memory and page cache
    #[arg(long)]
    cpu_only: bool,
}

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
enum Classes {
    #[default]
    Burstable,
    Guaranteed,
    /// One pod of each class, with half of the requests each
    Both,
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
    colocate_with(launcher, options, Scenario::default()).await
}

/// Like [`colocate`], for another scenario.
pub async fn colocate_with(
    launcher: &Launcher,
    options: ColocateOptions,
    scenario: Scenario,
) -> Result<Colocation> {
    let cpus = std::thread::available_parallelism()?.get();
    let rounds = service::rounds_for(options.work);
    let classes: &[Class] = match scenario.service {
        Classes::Burstable => &[Class::Burstable],
        Classes::Guaranteed => &[Class::Guaranteed],
        Classes::Both => &[Class::Burstable, Class::Guaranteed],
    };
    try_eprintln!("starting a node");
    let mut node = Node::start(launcher).await?;
    node.start_services(classes, cpus).await?;
    sleep(SETTLING_TIME).await;
    let idle = cpu_use(sleep(Duration::from_secs(5))).await?.0;
    ensure!(idle < ALONE_SHARE, "this machine already uses {:.0}% of its CPU", idle * 100.0);
    let load = |share: f64, duration, seed| Load {
        classes,
        rounds,
        per_second: share * cpus as f64 / options.work.as_secs_f64(),
        duration,
        seed,
    };
    // A new reclaimer offers what is idle now, without waiting for its growth window.
    node.restart_reclaimer(&[]).await?;
    node.start_batch(cpus).await?;

    let turns = options.duration.div_duration_f64(TURN).ceil() as u32;
    let mut phases = <[Turns; 4]>::default();
    let settings = [(false, &[][..]), (true, &["--enable", "false"]), (true, QUOTA), (true, &[])];
    for turn in 0..turns {
        try_eprintln!("turn {} of {turns}: alone, unmanaged, quota and weight", turn + 1);
        for (phase, (has_batch, flags)) in phases.iter_mut().zip(settings) {
            node.run_batch(false)?;
            // A new reclaimer's first sample must have nothing of the last phase.
            sleep(Duration::from_secs(2)).await;
            node.restart_reclaimer(flags).await?;
            let steady = load(ALONE_SHARE - idle, options.duration / turns, turn.into());
            node.run_batch(has_batch)?;
            spawn_blocking(move || Load { duration: WARM_UP, ..steady }.send()).await??;
            let (cpu_use, latencies) = cpu_use(spawn_blocking(move || steady.send())).await?;
            phase.add(
                latencies??,
                cpu_use,
                node.metric(r#"steps_total{reason="ReclaimedPodsThrottled"}"#).await?,
            );
        }
    }
    node.restart_reclaimer(QUOTA).await?;
    let bursts = bursts(&node, load(0.8, BURST, 0)).await?;
    node.delete_batch().await?;

    let mut thrashing = Vec::new();
    if !scenario.cpu_only {
        thrashing = memory::measure(&mut node).await?;
    }
    spawn_blocking(move || check_answers(classes, rounds)).await??;
    Colocation::new(phases, bursts, thrashing, node.service_restarts().await?)
}

/// Fails unless the service still answers.
fn check_answers(classes: &'static [Class], rounds: u64) -> Result<()> {
    Load { classes, rounds, per_second: 10.0, duration: Duration::from_secs(1), seed: 0 }.send().map(drop)
}

/// For each burst in the service: the seconds until the batch pods' quota had halved, and from its end until it was back.
async fn bursts(node: &Node, burst: Load) -> Result<(Vec<f64>, Vec<f64>)> {
    try_eprintln!("measuring bursts under quota");
    let (mut cut_seconds, mut restored_seconds) = (Vec::new(), Vec::new());
    for index in 0..BURSTS {
        // So that the bursts begin at different points between two samples.
        sleep(Duration::from_secs(3) + Duration::from_secs(1) * index / BURSTS).await;
        let before = node.batch_millicpu().await?;
        let start = Instant::now();
        let flood = spawn_blocking(move || burst.send());
        node.batch_millicpu_until(|millicpu| millicpu <= before / 2.0).await?;
        cut_seconds.push(start.elapsed().as_secs_f64());
        flood.await??;
        let end = Instant::now();
        node.batch_millicpu_until(|millicpu| millicpu >= before * 0.9).await?;
        restored_seconds.push(end.elapsed().as_secs_f64());
    }
    Ok((cut_seconds, restored_seconds))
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
