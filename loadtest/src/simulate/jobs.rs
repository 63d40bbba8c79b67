//! A history of GPU jobs, for GPU use and waiting times by job size.

use std::{collections::BTreeMap, fmt, time::Duration};

use indicatif::ProgressBar;
use serde::Serialize;
use ullage_simulator::{Options, Violation, history::Job, table::Columns};

use super::{
    job_file::{JobOptions, gpu_seconds, span},
    write_audit,
};
use crate::{Error, meter::percentiles, table::Table};

const COLUMNS: Columns = Columns { required: &["submit_s", "duration_s", "gpus"], optional: &[] };

/// What the history came to.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct JobReport {
    jobs: usize,
    never_started: usize,
    gpus: u64,
    /// Between the first submission and the last, as shares of the cluster: what was used, and what would have been
    /// had no job waited.
    gpu_use: f64,
    gpu_demand: f64,
    evictions: u64,
    sizes: Vec<Size>,
    violations: Vec<Violation>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Size {
    gpus: u64,
    jobs: usize,
    mean_wait_seconds: f64,
    p50_wait_seconds: f64,
    p99_wait_seconds: f64,
}

/// Runs until every job has started.
pub fn simulate_jobs(options: &JobOptions) -> Result<JobReport, Error> {
    let history = options.read(&COLUMNS, |_| Ok(None))?;
    let progress = ProgressBar::new(history.jobs.len() as u64);
    let settings = Options { is_checked: true, ..options.settings() };
    let outcome = history.play(settings, |submitted| progress.set_position(submitted as u64));
    progress.finish_and_clear();

    let jobs = || history.jobs.iter().zip(&outcome.jobs);
    let waits = Vec::from_iter(jobs().map(|(job, it)| Some(it.started()? - job.submitted)));
    let end = span(&history);
    let used = jobs().map(|(job, it)| gpu_seconds(job, it.completed.iter().chain(&it.lost), end));
    let asked = |job: &Job| job.total().gpus as f64 * job.run_time.min(end - job.submitted).as_secs_f64();
    let capacity = options.gpus() as f64 * end.as_secs_f64();
    Ok(JobReport {
        jobs: history.jobs.len(),
        never_started: waits.iter().filter(|wait| wait.is_none()).count(),
        gpus: options.gpus(),
        gpu_use: used.sum::<f64>() / capacity,
        gpu_demand: history.jobs.iter().map(asked).sum::<f64>() / capacity,
        evictions: outcome.counts.evictions,
        sizes: sizes(&history.jobs, waits),
        violations: outcome.violations,
    })
}

fn sizes(jobs: &[Job], waits: Vec<Option<Duration>>) -> Vec<Size> {
    let mut by_size = BTreeMap::<u64, Vec<Duration>>::new();
    for (job, wait) in jobs.iter().zip(waits) {
        by_size.entry((job.total().gpus as u64).next_power_of_two()).or_default().extend(wait);
    }
    let size = |(gpus, waits): (u64, Vec<Duration>)| {
        let jobs = waits.len();
        let total = waits.iter().sum::<Duration>();
        let [p50_wait_seconds, p99_wait_seconds] =
            percentiles(waits).unwrap_or_default().map(|ms| ms / 1000.0);
        Size {
            gpus,
            jobs,
            mean_wait_seconds: total.as_secs_f64() / jobs.max(1) as f64,
            p50_wait_seconds,
            p99_wait_seconds,
        }
    };
    by_size.into_iter().map(size).collect()
}

impl JobReport {
    /// Every job started, and no rule was broken.
    pub fn passed(&self) -> bool {
        self.never_started == 0 && self.violations.is_empty()
    }
}

impl fmt::Display for JobReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { jobs, never_started, gpus, evictions, .. } = self;
        let [used, asked] = [self.gpu_use, self.gpu_demand].map(|share| 100.0 * share);
        writeln!(
            f,
            "Jobs: {jobs}, on {gpus} GPUs. Never started: {never_started}. Pods evicted: {evictions}."
        )?;
        writeln!(
            f,
            "Until the last submission, {used:.1}% of the GPUs were in use, and the jobs asked for {asked:.1}%.\n"
        )?;
        let mut table = Table::new(["GPUs, up to", "jobs", "mean wait, min", "p50", "p99"]);
        for size in &self.sizes {
            let waits = [size.mean_wait_seconds, size.p50_wait_seconds, size.p99_wait_seconds];
            let waits = waits.map(|seconds| format!("{:.1}", seconds / 60.0));
            table.push([size.gpus.to_string(), size.jobs.to_string()].into_iter().chain(waits));
        }
        write!(f, "{table}")?;
        write_audit(f, &self.violations)
    }
}
