//! What the `busy` workload measured, as text and as JSON.

use std::{collections::BTreeMap, fmt, iter, time::Duration};

use serde::Serialize;
use ullage_simulator::scenario::Scenario;

use super::audit::understands_gangs;
use crate::{
    Audit, Finding, SchedulerUnderTest,
    meter::percentiles,
    report::{DEBUG_WARNING, FINDINGS_SHOWN},
    table::Table,
};

/// The outcomes of decisions that Ullage's cache did not take.
const REFUSALS: [&str; 3] = ["conflict", "stale", "invalid"];

/// How each scheduler did on an empty cluster and on a busy one.
#[derive(Clone, Debug, Serialize)]
pub struct BusyReport {
    nodes: usize,
    running_pods: usize,
    backlog_pods: usize,
    arrival_seconds: u64,
    quiet_seconds: u64,
    pub(super) outcomes: Vec<Outcome>,
    debug_build: bool,
}

/// One scheduler's figures. A part is `None` if the run failed before it was measured.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Outcome {
    pub(super) scheduler: String,
    gangs_audited: bool,
    pub(super) empty: Option<Steps>,
    pub(super) idle: Option<Idle>,
    pub(super) busy: Option<Steps>,
    pub(super) failure: Option<Finding>,
}

/// The scheduler of a full cluster in which nothing changes.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Idle {
    pub(super) millicores_without_backlog: f64,
    pub(super) millicores_with_backlog: f64,
    /// From the start of its creation until all of it was marked unschedulable, or the wait ended.
    pub(super) backlog_seconds: f64,
    pub(super) backlog_unmarked: usize,
    pub(super) writes_stopped: bool,
}

/// What was measured while a scenario's steps were played.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Steps {
    pub(super) seconds: f64,
    pub(super) arrivals: Latency,
    /// The first part of the arrivals' wait: until a watch showed them.
    pub(super) creations: Latency,
    pub(super) preemptors: Latency,
    /// The others found free capacity, as on a node that was drained.
    pub(super) preemptors_nominated: usize,
    pub(super) gang_members: Latency,
    pub(super) victims: usize,
    pub(super) drained: usize,
    pub(super) replacements_waiting: usize,
    pub(super) cpu_seconds: f64,
    /// With the wait for the last pods, in which a scheduler that fell behind does the rest of its work.
    pub(super) cpu_seconds_until_settled: f64,
    pub(super) peak_mib: f64,
    pub(super) decisions: BTreeMap<String, u64>,
    pub(super) refused_share: Option<f64>,
    pub(super) api_server_cpu_seconds: f64,
    /// How far the driver fell behind the scenario.
    pub(super) greatest_lag_ms: f64,
    pub(super) audit: Audit,
}

/// From creation to bind. Pods that were never bound rank last, and a percentile that falls on one is `None`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(super) struct Latency {
    pods: usize,
    never_bound: usize,
    p50_ms: Option<f64>,
    p99_ms: Option<f64>,
}

impl Latency {
    pub(super) fn of(waits: &[Option<Duration>]) -> Self {
        let times = percentiles(waits.iter().map(|wait| wait.unwrap_or(Duration::MAX)).collect());
        let [p50_ms, p99_ms] = match times {
            Some(times) => times.map(|ms| (ms < Duration::MAX.as_secs_f64()).then_some(ms)),
            None => [None; 2],
        };
        let never_bound = waits.iter().filter(|wait| wait.is_none()).count();
        Self { pods: waits.len(), never_bound, p50_ms, p99_ms }
    }

    fn times(&self) -> String {
        let show = |ms: Option<f64>| ms.map_or("never".into(), |ms| format!("{ms:.1}"));
        format!("{} / {}", show(self.p50_ms), show(self.p99_ms))
    }

    fn unbound(&self) -> String {
        format!("{} of {}", self.never_bound, self.pods)
    }
}

impl Steps {
    pub(super) fn refused_share(decisions: &BTreeMap<String, u64>) -> Option<f64> {
        let refused: u64 = REFUSALS.iter().filter_map(|&outcome| decisions.get(outcome)).sum();
        let all: u64 = decisions.values().sum();
        (all > 0).then(|| refused as f64 / all as f64)
    }

    pub(super) fn brief(&self) -> String {
        let times = self.arrivals.times();
        let verdict = if self.audit.passed() { "passed" } else { "failed" };
        format!("{verdict} the audit; arrivals' p50 / p99 {times} ms; CPU {:.2} s", self.cpu_seconds)
    }
}

impl Outcome {
    pub(super) fn new(scheduler: &SchedulerUnderTest) -> Self {
        Self {
            scheduler: scheduler.name(),
            gangs_audited: understands_gangs(scheduler),
            empty: None,
            idle: None,
            busy: None,
            failure: None,
        }
    }

    fn findings(&self) -> Vec<&Finding> {
        let audited = self.empty.iter().chain(&self.busy).flat_map(|steps| &steps.audit.findings);
        self.failure.iter().chain(audited).collect()
    }

    fn write_remarks(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.scheduler;
        let findings = self.findings();
        if !findings.is_empty() {
            writeln!(f, "{name} failed the audit:")?;
        }
        for finding in findings.iter().take(FINDINGS_SHOWN) {
            writeln!(f, "  {finding}")?;
        }
        if findings.len() > FINDINGS_SHOWN {
            writeln!(f, "  and {} more, which --json lists", findings.len() - FINDINGS_SHOWN)?;
        }
        if let Some(idle) = &self.idle {
            if idle.backlog_unmarked > 0 {
                let unmarked = idle.backlog_unmarked;
                writeln!(
                    f,
                    "{name} had not marked {unmarked} pods of the backlog when the wait for that ended"
                )?;
            }
            if !idle.writes_stopped {
                writeln!(f, "{name} was still writing when its CPU with the backlog was measured")?;
            }
        }
        if !self.gangs_audited {
            writeln!(f, "{name} takes a gang's members for plain pods, so its gangs are not audited")?;
        }
        Ok(())
    }
}

/// A row's name, and its cell for one scheduler.
type Row = (&'static str, fn(&Outcome) -> Option<String>);

const ROWS: [Row; 24] = [
    ("Empty: arrivals' p50 / p99, ms", |it| Some(it.empty.as_ref()?.arrivals.times())),
    ("Empty: their creation alone", |it| Some(it.empty.as_ref()?.creations.times())),
    ("Empty: arrivals never bound", |it| Some(it.empty.as_ref()?.arrivals.unbound())),
    ("Idle CPU with no backlog, millicores", |it| {
        Some(format!("{:.2}", it.idle.as_ref()?.millicores_without_backlog))
    }),
    ("Idle CPU with the backlog, millicores", |it| {
        Some(format!("{:.2}", it.idle.as_ref()?.millicores_with_backlog))
    }),
    ("Backlog created and marked, s", |it| Some(format!("{:.1}", it.idle.as_ref()?.backlog_seconds))),
    ("Arrivals' p50 / p99, ms", |it| Some(it.busy.as_ref()?.arrivals.times())),
    ("Their creation alone", |it| Some(it.busy.as_ref()?.creations.times())),
    ("Arrivals' p99 over that when empty", |it| {
        Some(format!("{:.2}", it.busy.as_ref()?.arrivals.p99_ms? / it.empty.as_ref()?.arrivals.p99_ms?))
    }),
    ("Arrivals never bound", |it| Some(it.busy.as_ref()?.arrivals.unbound())),
    ("Preemptors' p50 / p99, ms", |it| Some(it.busy.as_ref()?.preemptors.times())),
    ("Preemptors nominated", |it| Some(it.busy.as_ref()?.preemptors_nominated.to_string())),
    ("Preemptors never bound", |it| Some(it.busy.as_ref()?.preemptors.unbound())),
    ("New gangs' pods never bound", |it| Some(it.busy.as_ref()?.gang_members.unbound())),
    ("Victims", |it| Some(it.busy.as_ref()?.victims.to_string())),
    ("Evicted by drains", |it| Some(it.busy.as_ref()?.drained.to_string())),
    ("Replacements never bound", |it| Some(it.busy.as_ref()?.replacements_waiting.to_string())),
    ("CPU over the steps, s", |it| Some(format!("{:.2}", it.busy.as_ref()?.cpu_seconds))),
    ("CPU until settled, s", |it| Some(format!("{:.2}", it.busy.as_ref()?.cpu_seconds_until_settled))),
    ("Peak memory, MiB", |it| Some(format!("{:.0}", it.busy.as_ref()?.peak_mib))),
    ("Decisions refused", |it| Some(format!("{:.1}%", 100.0 * it.busy.as_ref()?.refused_share?))),
    ("API server's CPU over the steps, s", |it| {
        Some(format!("{:.1}", it.busy.as_ref()?.api_server_cpu_seconds))
    }),
    ("Driver's greatest lag, ms", |it| Some(format!("{:.0}", it.busy.as_ref()?.greatest_lag_ms))),
    ("Audit", |it| Some(if it.findings().is_empty() { "passed" } else { "FAILED" }.into())),
];

impl BusyReport {
    pub(super) fn new(scenario: &Scenario, duration: Duration, quiet_period: Duration) -> Self {
        let running_pods = scenario.workloads.iter().map(|workload| workload.running_on.len()).sum();
        let all_pods: usize = scenario.workloads.iter().map(|workload| workload.replicas).sum();
        Self {
            nodes: scenario.nodes.len(),
            running_pods,
            backlog_pods: all_pods - running_pods,
            arrival_seconds: duration.as_secs(),
            quiet_seconds: quiet_period.as_secs(),
            outcomes: Vec::new(),
            debug_build: cfg!(debug_assertions),
        }
    }

    /// Whether every scheduler finished, and passed both audits.
    pub fn passed(&self) -> bool {
        self.outcomes.iter().all(|outcome| outcome.findings().is_empty())
    }

    /// Ullage's figures over kube-scheduler's, if both passed.
    fn ratios(&self) -> Option<String> {
        let (theirs, ours): (Vec<_>, Vec<_>) =
            self.outcomes.iter().partition(|outcome| outcome.scheduler == SchedulerUnderTest::KUBE_SCHEDULER);
        let ([ours], [theirs]) = (&ours[..], &theirs[..]) else { return None };
        if !self.passed() {
            return None;
        }
        let our = ours.busy.as_ref()?;
        let their = theirs.busy.as_ref()?;
        Some(format!(
            "{} over {}: arrivals' p99 {:.2}, CPU {:.3}, peak memory {:.2}",
            ours.scheduler,
            theirs.scheduler,
            our.arrivals.p99_ms? / their.arrivals.p99_ms?,
            our.cpu_seconds / their.cpu_seconds,
            our.peak_mib / their.peak_mib,
        ))
    }
}

impl fmt::Display for BusyReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { nodes, running_pods, backlog_pods, arrival_seconds, outcomes, .. } = self;
        writeln!(
            f,
            "busy: {nodes} nodes, {running_pods} running pods, a backlog of {backlog_pods}, and arrivals for \
             {arrival_seconds} s\n"
        )?;
        let mut table =
            Table::new(iter::once("Figure").chain(outcomes.iter().map(|it| it.scheduler.as_str())));
        for (name, cell) in ROWS {
            let cells = outcomes.iter().map(|outcome| cell(outcome).unwrap_or_else(|| "-".into()));
            table.push(iter::once(name.into()).chain(cells));
        }
        writeln!(f, "{table}")?;
        for outcome in outcomes {
            outcome.write_remarks(f)?;
        }
        if let Some(ratios) = self.ratios() {
            writeln!(f, "{ratios}")?;
        }
        if self.debug_build {
            writeln!(f, "{DEBUG_WARNING}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_that_were_never_bound_rank_last() {
        let mut waits = vec![Some(Duration::from_secs(1)); 9];
        waits.push(None);
        assert_eq!(
            Latency::of(&waits),
            Latency { pods: 10, never_bound: 1, p50_ms: Some(1000.0), p99_ms: None }
        );
    }
}
