//! The result of a replay, as text and as JSON.

use std::fmt;

use serde::Serialize;

use crate::{audit::Audit, contender::Contender, trace::Summary};

const FINDINGS_SHOWN: usize = 10;

/// How each contender did on the same trace.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// What was replayed.
    pub trace: Summary,
    /// In the order in which they ran.
    pub outcomes: Vec<Outcome>,
    /// Ullage's pods per second over kube-scheduler's, if both have a rate.
    pub ratio: Option<f64>,
    /// Whether the driver was built without optimization, as an Ullage built with it then is too.
    pub debug_build: bool,
}

/// One contender's run.
#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    /// `ullage`, or `kube-scheduler` with its scoring if that is not the default.
    pub scheduler: &'static str,
    /// What it left behind.
    pub audit: Audit,
    /// `None` if it failed the audit.
    pub score: Option<Score>,
}

/// A contender's speed. Each time is when a watch saw the change, counted from the start of the
/// contender's first process. A figure is `None` if there were too few binds to give it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Score {
    /// The binds after the first, over the time from the first to the last.
    pub pods_per_second: Option<f64>,
    /// The time to the first bind: starting, listing the cluster, and deciding.
    pub first_bind_seconds: Option<f64>,
    /// The time to the last bind.
    pub last_bind_seconds: Option<f64>,
    /// The time until every pod was bound or marked unschedulable.
    pub last_decision_seconds: Option<f64>,
}

impl Report {
    pub(crate) fn new(trace: Summary, outcomes: Vec<Outcome>) -> Self {
        let rate = |name| outcomes.iter().find(|outcome| outcome.scheduler == name)?.score?.pods_per_second;
        let ratio =
            rate(Contender::ULLAGE).zip(rate(Contender::KUBE_SCHEDULER)).map(|(ours, theirs)| ours / theirs);
        Self { trace, outcomes, ratio, debug_build: cfg!(debug_assertions) }
    }

    /// Whether every contender passed its audit.
    pub fn passed(&self) -> bool {
        self.outcomes.iter().all(|outcome| outcome.audit.passed())
    }
}

impl Outcome {
    pub(crate) fn new(scheduler: &'static str, audit: Audit, score: Score) -> Self {
        Self { scheduler, score: audit.passed().then_some(score), audit }
    }

    fn cells(&self) -> [String; HEADINGS.len()] {
        let (audit, score) = (&self.audit, self.score.unwrap_or_default());
        let figure = |value: Option<f64>, unit| value.map_or("-".into(), |value| format!("{value:.1}{unit}"));
        let gpu_share = (audit.gpus > 0).then(|| 100.0 * audit.gpus_allocated as f64 / audit.gpus as f64);
        [
            self.scheduler.to_owned(),
            audit.bound.to_string(),
            audit.waiting.to_string(),
            figure(score.pods_per_second, ""),
            figure(score.last_bind_seconds, " s"),
            figure(score.last_decision_seconds, " s"),
            gpu_share.map_or("-".into(), |share| format!("{} ({share:.2}%)", audit.gpus_allocated)),
            if audit.passed() { "passed" } else { "FAILED" }.to_owned(),
        ]
    }
}

const HEADINGS: [&str; 8] =
    ["Scheduler", "Bound", "Waiting", "Pods/s", "Last bind", "All decided", "GPUs allocated", "Audit"];

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.trace)?;
        let mut rows = vec![HEADINGS.map(String::from)];
        rows.extend(self.outcomes.iter().map(Outcome::cells));
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or_default();
        for row in &rows {
            write!(f, "{:<1$}", row[0], width(0))?;
            for (column, cell) in row.iter().enumerate().skip(1) {
                write!(f, "  {cell:>0$}", width(column))?;
            }
            writeln!(f)?;
        }

        for Outcome { scheduler, audit, .. } in self.outcomes.iter().filter(|outcome| !outcome.audit.passed())
        {
            writeln!(f, "\n{scheduler} failed the audit, and has no score:")?;
            for finding in audit.findings.iter().take(FINDINGS_SHOWN) {
                writeln!(f, "  {finding}")?;
            }
            if audit.findings.len() > FINDINGS_SHOWN {
                writeln!(f, "  and {} more, which --json lists", audit.findings.len() - FINDINGS_SHOWN)?;
            }
        }

        writeln!(f)?;
        if let Some(ratio) = self.ratio {
            writeln!(f, "Ullage binds {ratio:.2} times as many pods per second as kube-scheduler.")?;
        }
        writeln!(f, "Pods/s runs from the first bind to the last. Times run from the scheduler's start.")?;
        if self.debug_build {
            writeln!(f, "This is a debug build: use --release, for Ullage too, before quoting its speed.")
        } else {
            writeln!(f, "This is a release build.")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Finding, Trace};

    fn report(our_findings: Vec<Finding>) -> Report {
        let outcome = |scheduler, rate, findings| {
            let audit = Audit { bound: 30, waiting: 2, gpus_allocated: 7, gpus: 8, findings };
            Outcome::new(scheduler, audit, Score { pods_per_second: Some(rate), ..Score::default() })
        };
        let outcomes =
            vec![outcome("ullage", 900.0, our_findings), outcome("kube-scheduler", 300.0, Vec::new())];
        Report::new(Trace { nodes: Vec::new(), pods: Vec::new() }.summary(), outcomes)
    }

    #[test]
    fn compares_contenders_that_pass() {
        let report = report(Vec::new());
        assert!(report.passed());
        let want = "\
Scheduler       Bound  Waiting  Pods/s  Last bind  All decided  GPUs allocated   Audit
ullage             30        2   900.0          -            -      7 (87.50%)  passed
kube-scheduler     30        2   300.0          -            -      7 (87.50%)  passed

Ullage binds 3.00 times";
        assert!(report.to_string().contains(want), "{report}");
    }

    #[test]
    fn a_failed_audit_has_no_score() {
        let report = report(vec![Finding::Undecided { pods: 2 }]);
        assert!(!report.passed());
        assert_eq!((report.outcomes[0].score, report.ratio), (None, None));
        let text = report.to_string();
        assert!(text.contains("2 pods were neither bound") && !text.contains("900"), "{text}");
    }
}
