//! The runs side by side, as tables and as JSON.

use std::{collections::BTreeSet, fmt, time::Duration};

use serde::Serialize;
use ullage_simulator::history::Outcome;

use super::{
    measures::{Measures, Waits},
    records::Record,
    settings::Run,
};
use crate::{
    output::{Table, counted},
    shortage::write_notes,
};

pub(super) const RUN_HEADS: [&str; 9] = [
    "RUN",
    "GPUS",
    "IN USE",
    "IDLE GPU-HOURS",
    "LOST GPU-HOURS",
    "JOBS EVICTED",
    "MOVES",
    "LATER THAN TOLD",
    "NOT RUN",
];
pub(super) const IDLE_MEANING: &str = "All runs are measured over that time. GPUs count as idle only while a job waits. An evicted or moved job loses its work.";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Report {
    pub(super) jobs: usize,
    /// From the first submission to the last start in any run.
    pub(super) period_seconds: u64,
    pub(super) runs: Vec<Measures>,
    pub(super) notes: Vec<String>,
}

/// A way to group the waits: its name, and each run's groups.
pub(super) type Grouping = (&'static str, fn(&Measures) -> &[Waits]);
pub(super) const GROUPINGS: [Grouping; 2] =
    [("SIZE", |run| &run.waits_by_size), ("TEAM", |run| &run.waits_by_team)];

impl Report {
    pub(super) fn new(records: &[Record], runs: &[Run], outcomes: &[Outcome], notes: Vec<String>) -> Self {
        let runs_of_pods = || outcomes.iter().flat_map(|it| &it.jobs).flat_map(|it| &it.completed);
        // The few jobs that run on for weeks would make every cluster look idle. If all start at once, they are all there is.
        let last_start = runs_of_pods().map(|run| run.start).max().filter(|at| at.as_secs() >= 60);
        let period = last_start
            .or_else(|| runs_of_pods().map(|run| run.end).max())
            .unwrap_or_default()
            .max(Duration::from_secs(1));
        let runs = runs
            .iter()
            .zip(outcomes)
            .map(|(run, outcome)| Measures::new(run, outcome, records, period))
            .collect();
        Self { jobs: records.len(), period_seconds: period.as_secs(), runs, notes }
    }

    pub(super) fn title(&self) -> String {
        format!("{} in {}", counted(self.jobs, "job"), time(self.period_seconds))
    }

    pub(super) fn run_rows(&self) -> impl Iterator<Item = [String; 9]> {
        self.runs.iter().map(|run| {
            [
                run.name.clone(),
                run.gpus.to_string(),
                format!("{:.1}%", 100.0 * run.gpu_use),
                format!("{:.0}", run.idle_gpu_hours_while_waiting),
                format!("{:.0}", run.lost_gpu_hours),
                run.evicted_jobs.to_string(),
                run.moves.to_string(),
                format!("{} of {}", run.jobs_later_than_told, run.jobs_told_a_start),
                run.jobs_not_run.to_string(),
            ]
        })
    }

    /// Each group's name, with its waits in each run.
    pub(super) fn groups(&self, (_, of): Grouping) -> Vec<(&str, Vec<Option<&Waits>>)> {
        let mut seen = BTreeSet::new();
        let names =
            self.runs.iter().flat_map(of).map(|it| it.name.as_str()).filter(|name| seen.insert(*name));
        names
            .map(|name| {
                (name, self.runs.iter().map(|run| of(run).iter().find(|it| it.name == name)).collect())
            })
            .collect()
    }

    pub(super) fn wait_rows(&self, grouping: Grouping) -> ([&'static str; 7], Vec<[String; 7]>) {
        let mut rows = Vec::new();
        for (name, each) in self.groups(grouping) {
            for (run, waits) in self.runs.iter().zip(each).filter_map(|(run, waits)| Some((run, waits?))) {
                let [mean, p50, p95, max] =
                    [waits.mean_seconds, waits.p50_seconds, waits.p95_seconds, waits.max_seconds].map(time);
                rows.push([name.into(), run.name.clone(), waits.jobs.to_string(), mean, p50, p95, max]);
            }
        }
        ([grouping.0, "RUN", "JOBS", "MEAN WAIT", "P50", "P95", "MAX"], rows)
    }
}

pub(super) fn time(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..259_200 => format!("{:.1}h", seconds as f64 / 3600.0),
        _ => format!("{:.1}d", seconds as f64 / 86_400.0),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}. {IDLE_MEANING}\n", self.title())?;
        write!(f, "{}", Table::new(RUN_HEADS, self.run_rows()))?;
        for (heads, rows) in
            GROUPINGS.map(|it| self.wait_rows(it)).into_iter().filter(|(_, rows)| !rows.is_empty())
        {
            write!(f, "\n{}", Table::new(heads, rows))?;
        }
        write_notes(f, &self.notes)
    }
}
