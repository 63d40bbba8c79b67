//! Whether memory and the number of metric series stay flat while pods and gangs come and go.

use std::{collections::VecDeque, fmt, time::Duration};

use anyhow::Result;
use indicatif::ProgressBar;
use serde::Serialize;
use tokio::time::{Instant, interval};
use ullage_sandbox::Sandbox;

use crate::{
    Launcher,
    generator::{self, UNIT_LABEL, Units},
    service::{Service, address},
};

const NODES: usize = 16;
const PODS_PER_SECOND: usize = 60;
/// Each wave lives this many seconds, which is more pods than fit, so some pods only ever wait.
const WAVES_ALIVE: usize = 2;
const SAMPLES: u32 = 10;
const MAX_GROWTH: f64 = 1.1;

/// The result of [`churn`].
#[derive(Debug, Serialize)]
pub struct Churn {
    samples: Vec<Sample>,
}

#[derive(Debug, Serialize)]
struct Sample {
    seconds: u64,
    pods: usize,
    bound: f64,
    cache_mib: f64,
    scheduler_mib: f64,
    series: usize,
}

/// Creates and deletes pods and gangs, each with a new name, for `duration`.
pub async fn churn(launcher: &Launcher, duration: Duration) -> Result<Churn> {
    anyhow::ensure!((10..=86_400).contains(&duration.as_secs()), "the duration must be from 10 s to a day");
    let sandbox = Sandbox::start(Default::default()).await?;
    sandbox.create_nodes(&generator::nodes(NODES)).await?;
    let client = sandbox.client();
    let socket = address(&sandbox, "cache");
    let mut cache = Service::start(&sandbox, launcher, "cache", &["cache", "--listen", &socket])?;
    let mut scheduler = Service::start(&sandbox, launcher, "scheduler", &["scheduler", "--cache", &socket])?;

    let mut units = Units::new(1);
    let mut alive = VecDeque::new();
    let mut pods = 0;
    let mut samples = Vec::new();
    let start = Instant::now();
    let mut ticks = interval(Duration::from_secs(1));
    let progress = ProgressBar::new(duration.as_secs());
    for sample in 1..=SAMPLES {
        // Counted in waves and not by the clock, so that a slow machine does the same work between samples.
        for _ in (duration * (sample - 1) / SAMPLES).as_secs()..(duration * sample / SAMPLES).as_secs() {
            ticks.tick().await;
            let wave = units.take(PODS_PER_SECOND);
            generator::create(&client, &wave).await?;
            pods += wave.len();
            let mut names: Vec<_> = wave
                .iter()
                .filter_map(|pod| Some(pod["metadata"]["labels"][UNIT_LABEL].as_str()?.to_owned()))
                .collect();
            names.dedup();
            alive.push_back(names);
            if alive.len() > WAVES_ALIVE {
                generator::delete(&client, &alive.pop_front().unwrap_or_default()).await?;
            }
            progress.inc(1);
        }
        cache.check_running()?;
        scheduler.check_running()?;
        let metrics = cache.metrics().await?;
        samples.push(Sample {
            seconds: start.elapsed().as_secs(),
            pods,
            bound: metrics.get("ullage_cache_binds_total{outcome=\"bound\"}").copied().unwrap_or(0.0),
            cache_mib: cache.resident_mib()?,
            scheduler_mib: scheduler.resident_mib()?,
            series: metrics.len() + scheduler.metrics().await?.len(),
        });
    }
    progress.finish_and_clear();
    Ok(Churn { samples })
}

impl Churn {
    /// The first half fills the bounded logs and caches, so it does not count.
    fn growth(&self) -> f64 {
        let resident = |index: u32| {
            self.samples
                .get(index as usize - 1)
                .map_or(f64::NAN, |sample| sample.cache_mib + sample.scheduler_mib)
        };
        resident(SAMPLES) / resident(SAMPLES / 2)
    }

    /// Whether memory stayed flat in the second half.
    pub fn is_flat(&self) -> bool {
        self.growth() <= MAX_GROWTH
    }
}

impl fmt::Display for Churn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  Time  Pods made    Bound      Cache  Scheduler  Metric series")?;
        for Sample { seconds, pods, bound, cache_mib, scheduler_mib, series } in &self.samples {
            writeln!(
                f,
                "{seconds:4} s {pods:10} {bound:8} {cache_mib:6.1} MiB {scheduler_mib:6.1} MiB {series:14}"
            )?;
        }
        writeln!(
            f,
            "\nResident memory at the end is {:.3} times that at half time. The limit is {MAX_GROWTH}.",
            self.growth()
        )
    }
}
