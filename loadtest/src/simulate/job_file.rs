//! Reads a history of GPU jobs, and gives it a cluster.

use std::{ops::Range, path::PathBuf, time::Duration};

use ullage_simulator::{
    Options,
    history::{History, Job},
    scenario::{Amounts, Node},
    table::{self, Columns, Row},
};

use crate::{Error, Strategy};

const NODE_GPUS: u64 = 8;
/// The run takes time for each virtual hour, so a history may span this long, and a job run this long.
const MAX_SECONDS: u64 = 400 * 86_400;
/// Unix time in seconds is within this, and in milliseconds is not.
const LATEST_SUBMISSION: u64 = 10_000_000_000;

/// The history, and the cluster to put it through.
#[derive(Clone, Debug, clap::Args)]
pub struct JobOptions {
    /// CSV of at most 64 MiB, or that gzipped as FILE.gz, with the columns submit_s, duration_s and gpus
    pub(super) file: PathBuf,
    /// How many nodes of 8 GPUs, up to 5000
    #[arg(long, value_name = "COUNT", default_value_t = 160, value_parser = clap::value_parser!(u16).range(1..=5000))]
    nodes: u16,
    /// How the scheduler chooses
    #[arg(long, default_value = "pack")]
    strategy: Strategy,
}

/// CPU and memory are in proportion to GPUs, for nodes and pods alike.
pub(super) fn with_gpus(gpus: u64) -> Amounts {
    Amounts { gpus: gpus as i64, ..Amounts::of_cpu(4000 * gpus as i64) }
}

/// The GPU-seconds until `end` of some runs of the job's pods.
pub(super) fn gpu_seconds<'a>(
    job: &Job,
    runs: impl IntoIterator<Item = &'a Range<Duration>>,
    end: Duration,
) -> f64 {
    let time: Duration = runs.into_iter().map(|run| run.end.min(end).saturating_sub(run.start)).sum();
    job.requests.gpus as f64 * time.as_secs_f64()
}

/// From the first submission to just after the last.
pub(super) fn span(history: &History) -> Duration {
    history.jobs.last().map_or(Duration::ZERO, |job| job.submitted) + Duration::from_secs(1)
}

impl JobOptions {
    pub(super) fn gpus(&self) -> u64 {
        NODE_GPUS * u64::from(self.nodes)
    }

    pub(super) fn settings(&self) -> Options {
        Options { strategy: self.strategy.into(), ..History::options() }
    }

    /// The jobs are in order, and the first is submitted at zero. `queue_of` reads each one's queue.
    pub(super) fn read(
        &self,
        columns: &Columns,
        mut queue_of: impl FnMut(&Row) -> Result<Option<String>, String>,
    ) -> Result<History, Error> {
        let mut jobs = table::read(&self.file, columns, |row| {
            Ok((row.line, Job { queue: queue_of(row)?, ..self.job(row)? }))
        })?;
        jobs.sort_by_key(|(_, job)| job.submitted);
        let (first_line, first) = jobs.first().map(|(line, job)| (*line, job.submitted)).unwrap_or_default();
        if let Some((line, job)) =
            jobs.iter().find(|(_, job)| (job.submitted - first).as_secs() > MAX_SECONDS)
        {
            let (submitted, first) = (job.submitted.as_secs(), first.as_secs());
            let cause = format!(
                "submit_s is {submitted}, which is over {MAX_SECONDS} seconds after the {first} on line {first_line}"
            );
            return Err(Error::Input { path: self.file.clone(), line: *line, cause });
        }
        let node = |index| Node {
            name: format!("node-{index}"),
            allocatable: with_gpus(NODE_GPUS),
            ..Node::default()
        };
        Ok(History {
            nodes: (0..self.nodes).map(node).collect(),
            queues: Vec::new(),
            jobs: jobs.into_iter().map(|(_, job)| Job { submitted: job.submitted - first, ..job }).collect(),
        })
    }

    /// A job of more than 8 GPUs is a gang of pods with 8 each.
    fn job(&self, row: &Row) -> Result<Job, String> {
        let submitted = row.number_up_to("submit_s", LATEST_SUBMISSION)?;
        let (seconds, gpus) = (row.number("duration_s")?, row.number("gpus")?);
        if !(1..=self.gpus()).contains(&gpus) {
            return Err(format!("gpus is {gpus}; a job has from 1 to the cluster's {}", self.gpus()));
        }
        if seconds > MAX_SECONDS {
            return Err(format!("duration_s is {seconds}, which is over {MAX_SECONDS}"));
        }
        Ok(Job {
            submitted: Duration::from_secs(submitted),
            run_time: Duration::from_secs(seconds),
            pods: gpus.div_ceil(NODE_GPUS) as usize,
            requests: with_gpus(gpus.min(NODE_GPUS)),
            ..Job::default()
        })
    }
}
