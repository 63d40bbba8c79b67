//! The result of a workload, as text and as JSON.

mod page;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, fmt, iter, slice};

use serde::Serialize;

pub use self::page::page;
use crate::{
    audit::{Audit, Finding},
    scheduler::SchedulerUnderTest,
    table::Table,
    trace::Summary,
};

pub(crate) const FINDINGS_SHOWN: usize = 10;
/// Ends the name of the fastest of several ceilings.
pub(crate) const BEST: &str = "/best";
pub(crate) const DEBUG_WARNING: &str =
    "This is a debug build: use --release, for Ullage too, before quoting its speed.";

/// How each scheduler did on the same workload.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// What was run.
    pub workload: Summary,
    /// In the order in which they ran.
    pub outcomes: Vec<Outcome>,
    /// Schedulers that cannot schedule this workload, and were not run.
    pub left_out: Vec<String>,
    /// Whether the driver was built without optimization, as an Ullage built with it then is too.
    pub debug_build: bool,
}

/// One scheduler's result.
#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    /// The scheduler's name, with any setting that is not its default.
    pub scheduler: String,
    /// The check of the objects that the scheduler left behind.
    pub audit: Audit,
    /// `None` if it failed the audit.
    pub score: Option<Score>,
    /// The score of each of its runs, in order. Empty if it failed an audit.
    pub rounds: Vec<Score>,
}

/// A figure is `None` if it could not be measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Score {
    /// How fast it was.
    #[serde(flatten)]
    pub speed: Speed,
    /// What that took.
    #[serde(flatten)]
    pub cost: Cost,
}

/// Of the arrivals if there are any, and else of the backlog. Each time is when a watch saw the change.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Speed {
    /// The binds after the first, over the time from the first to the last.
    pub pods_per_second: Option<f64>,
    /// From creation to bind. For a backlog, from the scheduler's start.
    pub p50_ms: Option<f64>,
    /// The same, at the 99th percentile.
    pub p99_ms: Option<f64>,
    /// From the scheduler's start until every pod was bound or marked unschedulable.
    pub last_decision_seconds: Option<f64>,
    /// Pods whose lifetime ended while they waited. No latency counts them.
    pub deleted_unbound: usize,
    /// Seconds from the scheduler's start, and how many pods were bound by then.
    pub curve: Vec<(f64, usize)>,
}

impl Speed {
    fn is_brief(&self) -> bool {
        matches!(self.curve[..], [(first, _), .., (last, _)] if last - first < 1.0)
    }
}

/// From the scheduler's start until its last write, for each pod that it decided.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Cost {
    /// Of all its processes.
    pub cpu_ms_per_pod: Option<f64>,
    /// The sum of each process's peak resident memory.
    pub peak_mib: Option<f64>,
    /// What the API server spent, on the driver too.
    pub api_server_cpu_ms_per_pod: Option<f64>,
    /// By resource, Leases aside.
    pub writes_per_pod: Option<BTreeMap<String, f64>>,
    /// The share of Ullage's placements that lost a race, from 0 to 1.
    pub conflict_share: Option<f64>,
}

/// A figure that is both a column and a plot.
struct Figure {
    name: &'static str,
    decimals: usize,
    of: fn(&Score) -> Option<f64>,
}

const FIGURES: [Figure; 7] = [
    Figure { name: "Pods/s", decimals: 0, of: |it| it.speed.pods_per_second },
    Figure { name: "p50 ms", decimals: 1, of: |it| it.speed.p50_ms },
    Figure { name: "p99 ms", decimals: 1, of: |it| it.speed.p99_ms },
    Figure { name: "CPU ms/pod", decimals: 2, of: |it| it.cost.cpu_ms_per_pod },
    Figure { name: "Peak MiB", decimals: 0, of: |it| it.cost.peak_mib },
    Figure {
        name: "Writes/pod",
        decimals: 2,
        // An empty `sum` is a negative zero.
        of: |it| Some(it.cost.writes_per_pod.as_ref()?.values().fold(0.0, |sum, each| sum + each)),
    },
    Figure { name: "Refused %", decimals: 1, of: |it| Some(it.cost.conflict_share? * 100.0) },
];

const COMPARED: [&Figure; 4] = [&FIGURES[0], &FIGURES[2], &FIGURES[3], &FIGURES[4]];

impl Figure {
    fn series(&self, rounds: &[Score]) -> Option<String> {
        let values = rounds.iter().map(|score| Some(format!("{:.*}", self.decimals, (self.of)(score)?)));
        Some(format!("{} {}", self.name, values.collect::<Option<Vec<_>>>()?.join(", ")))
    }

    fn value(&self, outcome: &Outcome) -> Option<f64> {
        outcome.score.as_ref().and_then(self.of)
    }

    /// The median of each round's ratio. Runs of one round are close in time, so a drift in speed cancels out.
    fn ratio(&self, ours: &Outcome, other: &Outcome) -> Option<f64> {
        let ratio = |(ours, other)| Some((self.of)(ours)? / (self.of)(other)?);
        let mut ratios: Vec<f64> =
            iter::zip(&ours.rounds, &other.rounds).map(ratio).collect::<Option<_>>()?;
        ratios.sort_by(f64::total_cmp);
        Some(f64::midpoint(ratios[ratios.len().checked_sub(1)? / 2], ratios[ratios.len() / 2]))
    }

    fn text(&self, outcome: &Outcome) -> String {
        self.value(outcome).map_or("-".into(), |value| format!("{value:.*}", self.decimals))
    }
}

impl Outcome {
    pub(crate) fn new(scheduler: String, audit: Audit, score: Score) -> Self {
        let score = audit.passed().then_some(score);
        Self { scheduler, audit, rounds: Vec::from_iter(score.clone()), score }
    }

    pub(crate) fn unfinished(scheduler: String, error: &anyhow::Error) -> Self {
        let findings = vec![Finding::Unfinished { error: format!("{error:#}") }];
        Self::new(scheduler, Audit { findings, ..Audit::default() }, Score::default())
    }

    /// Its pods/s over the other's.
    pub(crate) fn speed_over(&self, other: &Self) -> Option<f64> {
        FIGURES[0].ratio(self, other)
    }

    /// Its CPU per pod over the other's.
    pub(crate) fn cpu_over(&self, other: &Self) -> Option<f64> {
        FIGURES[3].ratio(self, other)
    }

    /// One run's main figures, on one line.
    pub(crate) fn brief(&self) -> String {
        let Some(score) = &self.score else {
            return format!(
                "failed the audit: {}",
                String::from_iter(self.audit.findings.first().map(ToString::to_string))
            );
        };
        let figures = COMPARED.iter().filter_map(|figure| figure.series(slice::from_ref(score)));
        Vec::from_iter(iter::once("passed the audit".into()).chain(figures)).join("; ")
    }

    /// The median by pods/s, or the slower of two in the middle. If a run failed its audit, that one.
    pub(crate) fn median(mut runs: Vec<Self>) -> Option<Self> {
        let Some(rounds) = runs.iter().map(|run| run.score.clone()).collect() else {
            return runs.into_iter().find(|run| run.score.is_none());
        };
        let rate = |run: &Self| run.score.as_ref().and_then(|it| it.speed.pods_per_second).unwrap_or(0.0);
        runs.sort_by(|a, b| rate(a).total_cmp(&rate(b)));
        let middle = runs.len().checked_sub(1)? / 2;
        Some(Self { rounds, ..runs.swap_remove(middle) })
    }
}

impl Report {
    pub(crate) fn new(workload: Summary, outcomes: Vec<Outcome>, left_out: Vec<String>) -> Self {
        Self { workload, outcomes, left_out, debug_build: cfg!(debug_assertions) }
    }

    /// Whether every scheduler passed its audit.
    pub fn passed(&self) -> bool {
        self.outcomes.iter().all(|outcome| outcome.audit.passed())
    }

    fn table(&self) -> Table {
        let has_gpus = self.outcomes.iter().any(|outcome| outcome.audit.gpus > 0);
        let names = FIGURES.iter().map(|figure| figure.name).chain(has_gpus.then_some("GPUs allocated"));
        let mut table =
            Table::new(["Scheduler", "Bound", "Waiting"].into_iter().chain(names).chain(["Audit"]));
        for outcome @ Outcome { scheduler, audit, .. } in &self.outcomes {
            let share = 100.0 * audit.gpus_allocated as f64 / audit.gpus as f64;
            let cells = [scheduler.clone(), audit.bound.to_string(), audit.waiting.to_string()].into_iter();
            let cells = cells.chain(FIGURES.iter().map(|figure| figure.text(outcome)));
            let cells = cells.chain(has_gpus.then(|| format!("{} ({share:.2}%)", audit.gpus_allocated)));
            table.push(cells.chain([if audit.passed() { "passed" } else { "FAILED" }.into()]));
        }
        table
    }

    /// Against the ceiling, kube-scheduler, and the same setup with one scheduler, no tracing or no queues.
    fn ratios(&self, ours: &Outcome) -> impl Iterator<Item = String> {
        let is_baseline = |other: &&Outcome| {
            [SchedulerUnderTest::CEILING, SchedulerUnderTest::KUBE_SCHEDULER]
                .contains(&other.scheduler.as_str())
                || other.scheduler.starts_with(SchedulerUnderTest::CEILING) && other.scheduler.ends_with(BEST)
                || ours.scheduler.rsplit_once('/').is_some_and(|(rest, last)| {
                    rest == other.scheduler && (last == "traced" || last == "queues" || last.starts_with('x'))
                })
        };
        self.outcomes.iter().filter(is_baseline).filter_map(|other| {
            let ratio = |it: &Figure| Some(format!("{} {:.2}", it.name, it.ratio(ours, other)?));
            let ratios = Vec::from_iter(COMPARED.into_iter().filter_map(ratio));
            (!ratios.is_empty())
                .then(|| format!("{} over {}: {}", ours.scheduler, other.scheduler, ratios.join(", ")))
        })
    }

    fn remarks(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for outcome @ Outcome { scheduler, audit, score, rounds } in &self.outcomes {
            if rounds.len() > 1 {
                let figures = Vec::from_iter(COMPARED.iter().filter_map(|figure| figure.series(rounds)));
                lines.push(format!("{scheduler} is shown by its median run, of: {}", figures.join("; ")));
            }
            if !audit.passed() {
                lines.push(format!("{scheduler} failed the audit, and has no score:"));
                lines
                    .extend(audit.findings.iter().take(FINDINGS_SHOWN).map(|finding| format!("  {finding}")));
                let more = audit.findings.len().saturating_sub(FINDINGS_SHOWN);
                if more > 0 {
                    lines.push(format!("  and {more} more, which --json lists"));
                }
            }
            let unbound = score.as_ref().map_or(0, |score| score.speed.deleted_unbound);
            if unbound > 0 {
                lines.push(format!("{scheduler} had not bound {unbound} pods when they were deleted"));
            }
            if let Some(writes) = score.as_ref().and_then(|score| score.cost.writes_per_pod.as_ref()) {
                let shown = writes
                    .iter()
                    .filter(|(_, each)| **each >= 0.005)
                    .map(|(kind, each)| format!("{each:.2} {kind}"));
                let shown = Vec::from_iter(shown).join(", ");
                if !shown.is_empty() {
                    lines.push(format!("{scheduler} wrote for each pod: {shown}"));
                }
            }
            let family = scheduler.split_once('/').map_or(&**scheduler, |(family, _)| family);
            if ![SchedulerUnderTest::CEILING, SchedulerUnderTest::KUBE_SCHEDULER].contains(&family) {
                lines.extend(self.ratios(outcome));
            }
        }
        for name in &self.left_out {
            lines.push(format!("{name} was not run: it supports neither gangs nor reclaimed capacity"));
        }
        let mut scores = self.outcomes.iter().filter_map(|outcome| outcome.score.as_ref());
        if scores.any(|score| score.speed.is_brief()) {
            lines.push("The binds took under a second, which is too short for pods/s to mean much.".into());
        }
        if self.debug_build {
            lines.push(DEBUG_WARNING.into());
        }
        lines
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n{}", self.workload, self.table())?;
        for line in self.remarks() {
            writeln!(f, "{line}")?;
        }
        Ok(())
    }
}
