//! Random scenarios, one for each seed.

use std::{
    fmt,
    time::{Duration, Instant},
};

use indicatif::ProgressBar;
use serde::Serialize;
use ullage_sandbox::try_eprintln;
use ullage_simulator::{Counts, Options, Simulation, Violation, random, scenario::Scenario};

/// So many failing seeds end the run.
const MAX_FAILURES: usize = 20;

/// Which seeds to run.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct SeedOptions {
    /// The first seed. To replay one, give it with --count 1
    #[arg(long, value_name = "SEED", default_value_t = 0)]
    first: u32,
    /// How many seeds [default: 1000, or with --duration no limit]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    count: Option<u32>,
    /// Stop after this much real time
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// Fill each seed's cluster, and put its workloads in a tree of queues that changes
    #[arg(long)]
    queues: bool,
    /// Print each seed's nodes, and all that happens to them, to standard error
    #[arg(long)]
    show: bool,
}

/// What the seeds came to.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SeedReport {
    first: u32,
    queues: bool,
    seeds: u64,
    binds: u64,
    counts: Counts,
    /// Each seed that failed, with its first violation.
    failures: Vec<(u64, Violation)>,
}

/// Runs the seeds in order, until 20 have failed.
pub fn simulate_seeds(options: SeedOptions) -> SeedReport {
    let count = options.count.unwrap_or(if options.duration.is_some() { u32::MAX } else { 1000 });
    let start = Instant::now();
    let mut report = SeedReport { first: options.first, queues: options.queues, ..SeedReport::default() };
    let progress = match count {
        _ if options.show => ProgressBar::hidden(),
        u32::MAX => ProgressBar::new_spinner(),
        _ => ProgressBar::new(count.into()),
    };
    for seed in (u64::from(options.first)..).take(count as usize) {
        let generate = if options.queues { random::generate_with_queues } else { random::generate };
        let (mut simulation, end) = random::simulation(generate(seed));
        if options.show {
            show(generate(seed), &mut simulation);
        }
        let run = simulation.run_until(end).clone();
        report.seeds += 1;
        report.binds += run.started.len() as u64;
        report.counts += run.counts;
        if let Some(violation) = run.violations.into_iter().next() {
            report.failures.push((seed, violation));
        }
        progress.inc(1);
        if report.failures.len() == MAX_FAILURES
            || options.duration.is_some_and(|time| start.elapsed() >= time)
        {
            break;
        }
    }
    progress.finish_and_clear();
    report
}

fn show((scenario, options): (Scenario, Options), simulation: &mut Simulation) {
    try_eprintln!("{options:?}");
    for node in &scenario.nodes {
        try_eprintln!("{node:?}");
    }
    for queue in &scenario.queues {
        try_eprintln!("{queue:?}");
    }
    simulation.log_to(|at, line| try_eprintln!("{:.3} s: {line}", at.as_secs_f64()));
}

impl SeedReport {
    /// No seed broke a rule.
    pub fn passed(&self) -> bool {
        self.failures.is_empty()
    }
}

impl fmt::Display for SeedReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, queues, seeds, binds, counts, failures } = self;
        let Counts { decisions, refused, preemptions, evictions, reservations, claims, failovers, .. } =
            counts;
        writeln!(f, "{seeds} seed(s) from {first}: {} failed.", failures.len())?;
        writeln!(
            f,
            "{decisions} decisions ({refused} refused, {preemptions} with victims), {binds} binds, {evictions} evictions, \
             {reservations} reserved nodes, {claims} claims and {failovers} failovers."
        )?;
        for (seed, violation) in failures {
            writeln!(f, "Seed {seed}: {violation}")?;
        }
        if let Some((seed, _)) = failures.first() {
            let queues = if *queues { " --queues" } else { "" };
            writeln!(f, "To see one again: loadtest simulate seeds{queues} --first {seed} --count 1 --show")?;
        }
        Ok(())
    }
}
