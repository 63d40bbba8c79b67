//! The busy workload at two sizes, one ten times the other, for the CPU that each kind of change costs.

use std::{fmt, time::Duration};

use serde::Serialize;
use ullage_sandbox::try_eprintln;
use ullage_simulator::{
    Cost, Options, Simulation, Violation,
    busy::{ARRIVAL, Busy, NODE_STEP, PREEMPTOR, Stream},
    scenario::Action,
};

use super::write_audit;
use crate::{Strategy, meter::percentiles, table::Table};

/// The backlog has been marked unschedulable by then, and its gangs have been found unable to start.
const LEAD_IN: Duration = Duration::from_secs(90);
/// The first use of each index and ranking builds it, which is not the cost of a change.
const WARM_UP: u64 = 5;
const QUIET_TIME: Duration = Duration::from_secs(3600);

/// How large a cluster to simulate.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct SimulatedBusyOptions {
    /// The larger cluster's nodes, up to 20000, in thousands. It has 30 pods for each, and 2 that wait
    #[arg(long, value_name = "COUNT", default_value_t = 5000, value_parser = thousands)]
    nodes: usize,
    /// How the scheduler chooses
    #[arg(long, default_value = "spread")]
    strategy: Strategy,
}

fn thousands(text: &str) -> Result<usize, &'static str> {
    let is_usable = |nodes: &usize| (1..=20_000).contains(nodes) && nodes.is_multiple_of(10 * NODE_STEP);
    text.parse().ok().filter(is_usable).ok_or("expected a multiple of 1000, up to 20000")
}

/// The smaller cluster's figures, and the larger's.
#[derive(Serialize)]
pub struct SimulatedBusy {
    sizes: [Size; 2],
    violations: Vec<Violation>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Size {
    nodes: usize,
    pods: usize,
    waiting: usize,
    /// Of the cache and the scheduler together, in microseconds for each change.
    cpu_us_per_arrival: f64,
    cpu_us_per_completion: f64,
    cpu_us_per_preemptor: f64,
    /// The same for each second, with all streams, with none, and with none and no backlog.
    cpu_us_per_second: f64,
    quiet_cpu_us_per_second: f64,
    quiet_cpu_us_per_second_without_backlog: f64,
    quiet_decisions: u64,
    /// The median and the 99th percentile.
    arrivals_ms: [f64; 2],
    arrivals_ms_when_empty: [f64; 2],
    preemptors_ms: [f64; 2],
    refused_share: f64,
}

/// What happened while one run was measured.
struct Run {
    cpu_us: f64,
    changes: usize,
    decisions: u64,
    refused: u64,
    arrivals_ms: [f64; 2],
    preemptors_ms: [f64; 2],
}

/// Runs each stream of changes alone, and then all together. Progress goes to standard error.
pub fn simulate_busy(options: SimulatedBusyOptions) -> SimulatedBusy {
    let mut violations = Vec::new();
    let sizes = [options.nodes / 10, options.nodes].map(|nodes| {
        // As long as the smaller cluster has Jobs to complete.
        let seconds = (options.nodes as u64 / 25).min(120);
        let whole = Busy::new(nodes, WARM_UP + seconds);
        let time = Duration::from_secs(seconds);
        let mut run = |what: &str, busy: Busy, time| {
            try_eprintln!("{nodes} nodes: {what}");
            measure(&busy, options.strategy, time, &mut violations)
        };
        let only = |streams: &[Stream]| Busy { streams: streams.into(), ..whole.clone() };
        let each = |run: Run| run.cpu_us / run.changes.max(1) as f64;
        let quiet = run("no change", only(&[]), QUIET_TIME);
        let calm = run("no change and no backlog", Busy { has_backlog: false, ..only(&[]) }, QUIET_TIME);
        let all = run("everything", whole.clone(), time);
        let empty = run("empty", whole.emptied(), time);
        let workloads = only(&[]).scenario().workloads;
        let pods = workloads.iter().map(|it| it.running_on.len()).sum();
        Size {
            nodes,
            pods,
            waiting: workloads.iter().map(|it| it.replicas).sum::<usize>() - pods,
            // Alone, arrivals would soon fill the smaller cluster.
            cpu_us_per_arrival: each(run("arrivals", only(&[Stream::Arrivals]), time / 4)),
            cpu_us_per_completion: each(run("completions", only(&[Stream::Completions]), time)),
            cpu_us_per_preemptor: each(run("preemptors", only(&[Stream::Preemptors]), time)),
            cpu_us_per_second: all.cpu_us / time.as_secs_f64(),
            quiet_cpu_us_per_second: quiet.cpu_us / QUIET_TIME.as_secs_f64(),
            quiet_cpu_us_per_second_without_backlog: calm.cpu_us / QUIET_TIME.as_secs_f64(),
            quiet_decisions: quiet.decisions,
            arrivals_ms: all.arrivals_ms,
            arrivals_ms_when_empty: empty.arrivals_ms,
            preemptors_ms: all.preemptors_ms,
            refused_share: all.refused as f64 / all.decisions.max(1) as f64,
        }
    });
    SimulatedBusy { sizes, violations }
}

fn measure(busy: &Busy, strategy: Strategy, time: Duration, violations: &mut Vec<Violation>) -> Run {
    let mut scenario = busy.scenario();
    let warm = Duration::from_secs(WARM_UP);
    scenario.steps.retain(|(at, _)| *at < warm + time);
    let count = |action: &Action| match action {
        Action::Create(workload) => workload.replicas,
        Action::Complete(name) => usize::from(!name.starts_with(PREEMPTOR)),
        _ => 0,
    };
    let changes = scenario.steps.iter().filter(|(at, _)| *at >= warm).map(|(_, action)| count(action)).sum();
    let options =
        Options { strategy: strategy.into(), cost: Cost::Measured, lead_in: LEAD_IN, ..Options::default() };
    let mut simulation = Simulation::new(scenario, options);
    let start = LEAD_IN + warm;
    let before = simulation.run_until(start).clone();
    let after = simulation.run_until(start + time).clone();
    // Until the checker has seen the cluster at rest, and so that a pod which is bound late is counted.
    let end = simulation.run_until(start + time + Duration::from_secs(150));
    violations.extend(end.violations.iter().cloned());
    let waits = |prefix| {
        let pods = end.started.iter().filter(|pod| pod.created >= start && pod.workload.starts_with(prefix));
        percentiles(pods.map(|pod| pod.bound - pod.created).collect()).unwrap_or_default()
    };
    Run {
        cpu_us: (after.cpu() - before.cpu()).as_secs_f64() * 1e6,
        changes,
        decisions: after.counts.decisions - before.counts.decisions,
        refused: after.counts.refused - before.counts.refused,
        arrivals_ms: waits(ARRIVAL),
        preemptors_ms: waits(PREEMPTOR),
    }
}

impl SimulatedBusy {
    /// No run broke a rule.
    pub fn passed(&self) -> bool {
        self.violations.is_empty()
    }
}

impl fmt::Display for SimulatedBusy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(["", "smaller", "larger", "ratio"]);
        let mut row = |name: &str, decimals: usize, figure: fn(&Size) -> f64| {
            let [small, large] = self.sizes.each_ref().map(figure);
            let ratio = if small > 0.0 { format!("{:.2}", large / small) } else { "-".into() };
            table.push([name.into(), format!("{small:.decimals$}"), format!("{large:.decimals$}"), ratio]);
        };
        row("Nodes", 0, |it| it.nodes as f64);
        row("Pods that run", 0, |it| it.pods as f64);
        row("Pods that wait", 0, |it| it.waiting as f64);
        row("CPU for an arrival, us", 1, |it| it.cpu_us_per_arrival);
        row("CPU for a completion, us", 1, |it| it.cpu_us_per_completion);
        row("CPU for a preemptor, us", 1, |it| it.cpu_us_per_preemptor);
        row("CPU with every change, us/s", 0, |it| it.cpu_us_per_second);
        row("CPU with no change, us/s", 1, |it| it.quiet_cpu_us_per_second);
        row("The same with no backlog", 1, |it| it.quiet_cpu_us_per_second_without_backlog);
        row("Decisions in an hour with no change", 0, |it| it.quiet_decisions as f64);
        row("Arrivals' p50, ms", 1, |it| it.arrivals_ms[0]);
        row("Arrivals' p99, ms", 1, |it| it.arrivals_ms[1]);
        row("The same on empty nodes", 1, |it| it.arrivals_ms_when_empty[1]);
        row("Preemptors' p99, ms", 0, |it| it.preemptors_ms[1]);
        row("Decisions refused, %", 2, |it| 100.0 * it.refused_share);
        write!(f, "{table}")?;
        write_audit(f, &self.violations)
    }
}
