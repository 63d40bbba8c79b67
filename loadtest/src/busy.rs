//! Plays the simulator's `busy` workload on a real control plane, for one scheduler after another.
//!
//! [`cluster`] decides what controllers and kubelets would write, [`driver`] sends that, and [`measurement`] measures.

mod audit;
mod cluster;
mod driver;
mod measurement;
mod report;

use std::time::Duration;

use anyhow::{Result, ensure};
use ullage_sandbox::try_eprintln;
use ullage_simulator::busy::{Busy, NODE_STEP, Stream};

pub use self::report::BusyReport;
use self::report::Outcome;
use crate::{Finding, Launcher, SchedulerUnderTest, Scoring, Setup, Strategy};

const MAX_NODES: usize = 5000;
const MAX_DURATION: Duration = Duration::from_secs(3600);
/// The cache's `--watch-period`, so that each idle figure includes one reopening of every watch.
const MAX_QUIET_PERIOD: Duration = Duration::from_secs(25);

/// How large the cluster is, and who schedules it.
#[derive(Clone, Debug, clap::Args)]
pub struct BusyOptions {
    /// How many nodes: a multiple of 100, up to 5000. Each runs 30 pods on average
    #[arg(long, value_name = "COUNT", default_value_t = 500)]
    nodes: usize,
    /// How long pods arrive, in whole seconds
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Which schedulers run, in this order
    #[arg(long, value_name = "SCHEDULER", value_delimiter = ',', default_value = "ullage,kube-scheduler")]
    only: Vec<BuiltIn>,
    /// How many of Ullage's schedulers run, up to 16
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=16))]
    schedulers: u8,
    /// How Ullage chooses among the nodes that fit [default: the scheduler's own]
    #[arg(long)]
    strategy: Option<Strategy>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum BuiltIn {
    /// One cache and its schedulers
    Ullage,
    /// With no rate limit
    KubeScheduler,
}

impl BusyOptions {
    /// Compares Ullage and kube-scheduler, each with its defaults.
    pub fn new(nodes: usize, duration: Duration) -> Self {
        let only = vec![BuiltIn::Ullage, BuiltIn::KubeScheduler];
        Self { nodes, duration, only, schedulers: 1, strategy: None }
    }

    fn workload(&self) -> Result<Busy> {
        let Self { nodes, duration, .. } = *self;
        ensure!(
            (NODE_STEP..=MAX_NODES).contains(&nodes) && nodes.is_multiple_of(NODE_STEP),
            "--nodes must be a multiple of {NODE_STEP}, from {NODE_STEP} to {MAX_NODES}"
        );
        ensure!(
            !duration.is_zero() && duration <= MAX_DURATION && duration.subsec_nanos() == 0,
            "--duration must be whole seconds, from 1s to 1h"
        );
        let busy = Busy::new(nodes, duration.as_secs());
        // Arrivals fit only for as long as completions free what they take.
        let completions = Busy { streams: vec![Stream::Completions], ..busy.clone() }.scenario().steps;
        let longest = completions.last().map_or(0, |(at, _)| at.as_secs() + 1);
        ensure!(
            busy.seconds <= longest,
            "the Jobs of {nodes} nodes have all finished after {longest}s, and later arrivals would not fit: \
             give a shorter --duration or more --nodes"
        );
        Ok(busy)
    }

    fn schedulers_under_test(&self, launcher: &Launcher) -> Result<Vec<SchedulerUnderTest>> {
        ensure!(
            self.only.contains(&BuiltIn::Ullage) || (self.schedulers == 1 && self.strategy.is_none()),
            "--schedulers and --strategy are for ullage, which --only leaves out"
        );
        let more_schedulers = usize::from(self.schedulers) - 1;
        let setup = Setup { strategy: self.strategy, more_schedulers, ..Setup::default() };
        let mut schedulers_under_test = Vec::new();
        for (index, built_in) in self.only.iter().enumerate() {
            ensure!(!self.only[..index].contains(built_in), "--only names a scheduler twice");
            schedulers_under_test.push(match built_in {
                BuiltIn::Ullage => SchedulerUnderTest::Ullage(launcher.clone(), setup),
                BuiltIn::KubeScheduler => SchedulerUnderTest::KubeScheduler(Scoring::Default),
            });
        }
        Ok(schedulers_under_test)
    }
}

/// Gives each scheduler the arrivals on an empty cluster, and then the whole workload. Progress goes to standard
/// error.
///
/// A scheduler that fails, or fails an audit, is not an error: see [`BusyReport::passed`].
pub async fn busy(launcher: &Launcher, options: &BusyOptions) -> Result<BusyReport> {
    let workload = options.workload()?;
    let schedulers_under_test = options.schedulers_under_test(launcher)?;
    let empty = workload.emptied().scenario();
    let full = workload.scenario();
    let quiet_period = options.duration.min(MAX_QUIET_PERIOD);
    let mut report = BusyReport::new(&full, options.duration, quiet_period);
    for scheduler in &schedulers_under_test {
        let mut outcome = Outcome::new(scheduler);
        let measurements = async {
            outcome.empty = Some(measurement::on_empty_cluster(scheduler, &empty).await?);
            let (idle, busy) = measurement::on_busy_cluster(scheduler, &full, quiet_period).await?;
            (outcome.idle, outcome.busy) = (Some(idle), Some(busy));
            anyhow::Ok(())
        };
        if let Err(error) = measurements.await {
            let failure = Finding::Unfinished { error: format!("{error:#}") };
            try_eprintln!("{}: {failure}", outcome.scheduler);
            outcome.failure = Some(failure);
        }
        report.outcomes.push(outcome);
    }
    Ok(report)
}
