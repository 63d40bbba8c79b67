//! A history of GPU jobs, for GPU use and waiting times by job size.

use std::{collections::BTreeMap, fmt, path::PathBuf, time::Duration};

use indicatif::ProgressBar;
use serde::Serialize;
use ullage_simulator::{
    Options, Simulation, Violation,
    scenario::{Action, Amounts, Kind, Node, Scenario, Workload},
};

use super::write_audit;
use crate::{
    Error, Strategy,
    meter::percentiles,
    table::Table,
    trace::table::{self, Columns, Row},
};

const NODE_GPUS: u64 = 8;
const COLUMNS: Columns = Columns { required: &["submit_s", "duration_s", "gpus"], optional: &[] };
/// The run takes time for each virtual hour, so a history may span this long, and a job run this long.
const MAX_SECONDS: u64 = 400 * 86_400;
/// Unix time in seconds is within this, and in milliseconds is not.
const LATEST_SUBMISSION: u64 = 10_000_000_000;
const HOUR: Duration = Duration::from_secs(3600);

/// The history, and the cluster to put it through.
#[derive(Clone, Debug, clap::Args)]
pub struct JobOptions {
    /// CSV of at most 64 MiB, or that gzipped as FILE.gz, with the columns submit_s, duration_s and gpus
    file: PathBuf,
    /// How many nodes of 8 GPUs, up to 5000
    #[arg(long, value_name = "COUNT", default_value_t = 160, value_parser = clap::value_parser!(u16).range(1..=5000))]
    nodes: u16,
    /// How the scheduler chooses
    #[arg(long, default_value = "pack")]
    strategy: Strategy,
}

struct Job {
    line: u64,
    submitted: u64,
    seconds: u64,
    gpus: u64,
}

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

/// Runs until every job has started. A job of more than 8 GPUs is a gang of pods with 8 each.
pub fn simulate_jobs(options: &JobOptions) -> Result<JobReport, Error> {
    let gpus = NODE_GPUS * u64::from(options.nodes);
    let mut jobs = table::read(&options.file, &COLUMNS, |row| job(row, gpus))?;
    jobs.sort_by_key(|job| job.submitted);
    let [first, last] = [jobs.first(), jobs.last()].map(|job| job.map_or(0, |job| job.submitted));
    if let Some(&Job { line, submitted, .. }) = jobs.iter().find(|job| job.submitted - first > MAX_SECONDS) {
        let cause = format!(
            "submit_s is {submitted}, which is over {MAX_SECONDS} seconds after the {first} on line {}",
            jobs[0].line
        );
        return Err(Error::Input { path: options.file.clone(), line, cause });
    }
    // Ticks only time backoffs and status writes, and at the usual rate they would be most of the run.
    let settings =
        Options { strategy: options.strategy.into(), tick: Duration::from_secs(2), ..Options::default() };
    let span = settings.lead_in + Duration::from_secs(last - first + 1);
    let mut now = Duration::ZERO;
    let mut simulation = Simulation::new(scenario(&jobs, options.nodes), settings);

    let pods = jobs.iter().map(|job| job.gpus.div_ceil(NODE_GPUS)).sum();
    let longest = jobs.iter().map(|job| job.seconds).max().unwrap_or(0);
    let progress = ProgressBar::new(pods);
    let mut gpu_seconds = 0.0;
    let report = loop {
        now = if now < span { span.min(now + HOUR) } else { now + HOUR };
        let report = simulation.run_until(now);
        if now == span {
            gpu_seconds = report.gpu_seconds;
        }
        progress.set_position(report.started.len() as u64);
        // By then every job that had started has ended, so one that still waits always will.
        let last_start = report.started.last().map_or(span, |pod| pod.bound.max(span));
        if now >= span
            && (report.started.len() as u64 >= pods || now > last_start + Duration::from_secs(longest) + HOUR)
        {
            break report;
        }
    };
    progress.finish_and_clear();

    let mut waits = vec![None; jobs.len()];
    for pod in &report.started {
        if let Some(wait) = pod.workload.parse().ok().and_then(|index: usize| waits.get_mut(index)) {
            *wait = Some(pod.bound - pod.created);
        }
    }
    let taken =
        |job: &Job| if job.gpus > NODE_GPUS { job.gpus.next_multiple_of(NODE_GPUS) } else { job.gpus };
    let asked =
        jobs.iter().map(|job| (taken(job) * job.seconds.min(last + 1 - job.submitted)) as f64).sum::<f64>();
    let capacity = (gpus * (last - first + 1)) as f64;
    Ok(JobReport {
        jobs: jobs.len(),
        never_started: waits.iter().filter(|wait| wait.is_none()).count(),
        gpus,
        gpu_use: gpu_seconds / capacity,
        gpu_demand: asked / capacity,
        evictions: report.counts.evictions,
        sizes: sizes(&jobs, waits),
        violations: report.violations.clone(),
    })
}

fn job(row: &Row, cluster_gpus: u64) -> Result<Job, String> {
    let job = Job {
        line: row.line,
        submitted: row.number_up_to("submit_s", LATEST_SUBMISSION)?,
        seconds: row.number("duration_s")?,
        gpus: row.number("gpus")?,
    };
    if !(1..=cluster_gpus).contains(&job.gpus) {
        return Err(format!("gpus is {}; a job has from 1 to the cluster's {cluster_gpus}", job.gpus));
    }
    if job.seconds > MAX_SECONDS {
        return Err(format!("duration_s is {}, which is over {MAX_SECONDS}", job.seconds));
    }
    Ok(job)
}

/// Each job's name is its index.
fn scenario(jobs: &[Job], nodes: u16) -> Scenario {
    let with_gpus = |gpus: u64| Amounts { gpus: gpus as i64, ..Amounts::of_cpu(4000 * gpus as i64) };
    let node =
        |index| Node { name: format!("node-{index}"), allocatable: with_gpus(NODE_GPUS), ..Node::default() };
    let step = |(index, job): (usize, &Job)| {
        let replicas = job.gpus.div_ceil(NODE_GPUS) as usize;
        let workload = Workload {
            name: index.to_string(),
            kind: if replicas > 1 { Kind::Gang { min_member: replicas, one_rack: false } } else { Kind::Job },
            replicas,
            requests: with_gpus(job.gpus.min(NODE_GPUS)),
            run_time: Some(Duration::from_secs(job.seconds)),
            ..Workload::default()
        };
        (Duration::from_secs(job.submitted - jobs[0].submitted), Action::Create(workload))
    };
    let steps = jobs.iter().enumerate().map(step).collect();
    Scenario { nodes: (0..nodes).map(node).collect(), workloads: Vec::new(), steps }
}

fn sizes(jobs: &[Job], waits: Vec<Option<Duration>>) -> Vec<Size> {
    let mut by_size = BTreeMap::<u64, Vec<Duration>>::new();
    for (job, wait) in jobs.iter().zip(waits) {
        by_size.entry(job.gpus.next_power_of_two()).or_default().extend(wait);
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
