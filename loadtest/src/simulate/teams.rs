//! A history of several teams' GPU jobs, with no queues and with one for each team.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    fmt, thread,
    time::Duration,
};

use indicatif::ProgressBar;
use serde::Serialize;
use ullage_simulator::{
    Options, QueuePreemption, Violation,
    history::{History, Job, Outcome},
    scenario::{Queue, Quota, Resource},
    table::Columns,
};

use super::{
    job_file::{JobOptions, gpu_seconds, span, with_gpus},
    write_audit,
};
use crate::{Error, table::Table};

const COLUMNS: Columns = Columns { required: &["team", "submit_s", "duration_s", "gpus"], optional: &[] };
const MAX_TEAMS: usize = 1000;
/// Kubernetes' default.
const GRACE: Duration = Duration::from_secs(30);

/// The history, the cluster and the queues.
#[derive(Clone, Debug, clap::Args)]
pub struct TeamOptions {
    #[command(flatten)]
    history: JobOptions,
    /// Play only the jobs of the first days [default: all]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    days: Option<u16>,
    /// The cache's settings to compare with no queues
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "off,guaranteed,share")]
    queue_preemption: Vec<Preemption>,
    /// The queues' minimum run times to compare, each up to 24h
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "0s,10m", value_parser = parse_min_runtime)]
    min_runtime: Vec<Duration>,
    /// Check the simulator's rules in every run, which is several times slower
    #[arg(long)]
    audit: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
enum Preemption {
    Off,
    Guaranteed,
    Share,
}

/// What the history came to in each run.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TeamReport {
    jobs: usize,
    gpus: u64,
    days: f64,
    /// By team, in GPUs.
    guarantees: BTreeMap<String, u64>,
    runs: Vec<Run>,
    /// `None` without an audit.
    violations: Option<Vec<Violation>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Run {
    name: String,
    unfinished: usize,
    /// Between the first submission and the last, as shares of the cluster: what pods had, and what those had that were
    /// not evicted.
    allocated: f64,
    useful: f64,
    evicted_jobs: usize,
    lost_gpu_hours: f64,
    /// The jobs that were within their team's guarantee when they were submitted in this run, and the others.
    within: Waits,
    others: Waits,
    /// The jobs that would have been within it had no job waited. They are the same in every run.
    within_if_none_waited: Waits,
}

/// From a job's submission until its first start.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Waits {
    jobs: usize,
    mean_seconds: f64,
    p95_seconds: f64,
    /// Until the start of the run that was not evicted.
    p95_last_start_seconds: f64,
}

fn parse_min_runtime(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if time.as_secs() > 86_400 || time.subsec_nanos() > 0 {
        return Err("expected whole seconds, up to 24h".into());
    }
    Ok(time)
}

/// How the queues of one run preempt, with their minimum run time. `None` for no queues.
type Queues = Option<(QueuePreemption, Duration)>;

impl TeamOptions {
    /// Each run, with its name.
    fn variants(&self) -> Vec<(String, Queues)> {
        let mut variants = vec![("no queues".to_string(), None)];
        for preemption in BTreeSet::from_iter(&self.queue_preemption) {
            let (name, mode) = match preemption {
                Preemption::Off => {
                    variants.push(("off".into(), Some((QueuePreemption::Off, Duration::ZERO))));
                    continue;
                }
                Preemption::Guaranteed => ("guaranteed", QueuePreemption::Guaranteed),
                Preemption::Share => ("share", QueuePreemption::Share),
            };
            for &time in BTreeSet::from_iter(&self.min_runtime) {
                let suffix = if time.is_zero() {
                    String::new()
                } else {
                    format!(", {}", humantime::format_duration(time))
                };
                variants.push((format!("{name}{suffix}"), Some((mode, time))));
            }
        }
        variants
    }
}

/// Plays the history once with no queues, and once for each way of taking capacity back.
pub fn simulate_teams(options: &TeamOptions) -> Result<TeamReport, Error> {
    // A team's name need not be one that a Queue may have.
    let mut queues = BTreeMap::<String, String>::new();
    let mut history = options.history.read(&COLUMNS, |row| {
        let (team, count) = (row.text("team"), queues.len());
        if team.is_empty() {
            return Err("team is empty; every job needs one".into());
        }
        if count == MAX_TEAMS && !queues.contains_key(team) {
            return Err(format!("there are over {MAX_TEAMS} teams"));
        }
        Ok(Some(queues.entry(team.into()).or_insert(format!("team-{count}")).clone()))
    })?;
    history
        .jobs
        .retain(|job| options.days.is_none_or(|days| job.submitted.as_secs() < u64::from(days) * 86_400));
    let gpus = options.history.gpus();
    let guarantees = guarantees(&history.jobs, gpus);

    let variants = options.variants();
    let progress = ProgressBar::new((variants.len() * history.jobs.len()) as u64);
    let play = |queues: Queues| {
        let mut settings = Options { grace: GRACE, is_checked: options.audit, ..options.history.settings() };
        let mut history = history.clone();
        if let Some((mode, min_runtime)) = queues {
            settings.queue_preemption = mode;
            history.queues = guarantees.iter().map(|(name, &gpus)| queue(name, gpus, min_runtime)).collect();
        }
        let mut last = 0;
        history.play(settings, |submitted| {
            progress.inc((submitted - std::mem::replace(&mut last, submitted)) as u64)
        })
    };
    let outcomes: Vec<Outcome> = thread::scope(|scope| {
        let threads = Vec::from_iter(variants.iter().map(|&(_, queues)| scope.spawn(move || play(queues))));
        threads
            .into_iter()
            .map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    progress.finish_and_clear();

    let (mut runs, mut violations) = (Vec::new(), Vec::new());
    for ((name, _), outcome) in variants.into_iter().zip(outcomes) {
        let named =
            |it: &Violation| Violation { message: format!("{}, in the run \"{name}\"", it.message), ..*it };
        violations.extend(outcome.violations.iter().map(named));
        runs.push(Run::new(name, &history, &outcome, &guarantees, gpus));
    }
    Ok(TeamReport {
        jobs: history.jobs.len(),
        gpus,
        days: span(&history).as_secs_f64() / 86_400.0,
        guarantees: queues
            .into_iter()
            .filter_map(|(team, queue)| Some((team, *guarantees.get(&queue)?)))
            .collect(),
        runs,
        violations: options.audit.then_some(violations),
    })
}

/// By queue: the cluster's GPUs in proportion to the jobs' GPU-seconds, rounded by largest remainder.
fn guarantees(jobs: &[Job], gpus: u64) -> BTreeMap<String, u64> {
    let mut demands = BTreeMap::<String, u128>::new();
    for job in jobs {
        let demand = job.total().gpus as u128 * u128::from(job.run_time.as_secs().max(1));
        *demands.entry(job.queue.clone().unwrap_or_default()).or_default() += demand * u128::from(gpus);
    }
    let total = demands.values().sum::<u128>() / u128::from(gpus);
    let left = u128::from(gpus) - demands.values().map(|demand| demand / total).sum::<u128>();
    let mut demands = Vec::from_iter(demands);
    demands.sort_by_key(|(_, demand)| Reverse(demand % total));
    let ranked = demands.into_iter().zip(0..);
    ranked.map(|((queue, demand), rank)| (queue, (demand / total) as u64 + u64::from(rank < left))).collect()
}

fn queue(name: &str, gpus: u64, min_runtime: Duration) -> Queue {
    let guaranteed = Resource::ALL.map(|resource| (resource, with_gpus(gpus).of(resource))).into();
    Queue {
        name: name.into(),
        quota: Quota { guaranteed, ..Quota::default() },
        min_runtime: Some(min_runtime),
        ..Queue::default()
    }
}

/// For each job: whether it and its team's earlier jobs that had not finished, running or not, fitted the guarantee
/// when it was submitted. `finishes` has a time for each job.
fn are_within(
    jobs: &[Job],
    finishes: impl Iterator<Item = Duration>,
    guarantees: &BTreeMap<String, u64>,
) -> Vec<bool> {
    let mut unfinished = BinaryHeap::new();
    let mut asked = BTreeMap::<&str, u64>::new();
    let mut answers = Vec::new();
    for (job, finish) in jobs.iter().zip(finishes) {
        while let Some(&(Reverse(at), queue, gpus)) = unfinished.peek()
            && at <= job.submitted
        {
            *asked.entry(queue).or_default() -= gpus;
            unfinished.pop();
        }
        let (queue, gpus) = (job.queue.as_deref().unwrap_or_default(), job.total().gpus as u64);
        unfinished.push((Reverse(finish), queue, gpus));
        *asked.entry(queue).or_default() += gpus;
        answers.push(asked[queue] <= guarantees[queue]);
    }
    answers
}

impl Run {
    fn new(
        name: String,
        history: &History,
        outcome: &Outcome,
        guarantees: &BTreeMap<String, u64>,
        gpus: u64,
    ) -> Self {
        let jobs = || history.jobs.iter().zip(&outcome.jobs);
        let finishes = jobs().map(|(job, it)| it.finished(job.pods).unwrap_or(Duration::MAX));
        let within = are_within(&history.jobs, finishes, guarantees);
        let at_once = history.jobs.iter().map(|job| job.submitted + job.run_time);
        let within_at_once = are_within(&history.jobs, at_once, guarantees);
        let waits = |answers: &[bool], wanted: bool| {
            let chosen = jobs().zip(answers).filter(|(_, answer)| **answer == wanted);
            Waits::new(chosen.filter_map(|((job, it), _)| {
                let last_start = it.completed.iter().map(|run| run.start).max()?;
                Some((it.started()? - job.submitted, last_start - job.submitted))
            }))
        };
        let end = span(history);
        let capacity = gpus as f64 * end.as_secs_f64();
        let useful = jobs().map(|(job, it)| gpu_seconds(job, &it.completed, end)).sum::<f64>() / capacity;
        let lost_until = |end| jobs().map(|(job, it)| gpu_seconds(job, &it.lost, end)).sum::<f64>();
        Self {
            name,
            unfinished: jobs().filter(|(job, it)| it.finished(job.pods).is_none()).count(),
            allocated: useful + lost_until(end) / capacity,
            useful,
            evicted_jobs: outcome.jobs.iter().filter(|it| !it.lost.is_empty()).count(),
            lost_gpu_hours: lost_until(Duration::MAX) / 3600.0,
            within: waits(&within, true),
            others: waits(&within, false),
            within_if_none_waited: waits(&within_at_once, true),
        }
    }
}

impl Waits {
    /// Takes each job's time until its first start, and until its last.
    fn new(times: impl Iterator<Item = (Duration, Duration)>) -> Self {
        let (first, last): (Vec<_>, Vec<_>) = times.unzip();
        let p95 = |mut times: Vec<Duration>| {
            times.sort_unstable();
            times.get((times.len().saturating_sub(1) * 95).div_ceil(100)).map_or(0.0, Duration::as_secs_f64)
        };
        Self {
            jobs: first.len(),
            mean_seconds: first.iter().sum::<Duration>().as_secs_f64() / first.len().max(1) as f64,
            p95_seconds: p95(first),
            p95_last_start_seconds: p95(last),
        }
    }
}

impl TeamReport {
    /// Every job finished in every run, and no rule was broken.
    pub fn passed(&self) -> bool {
        self.runs.iter().all(|run| run.unfinished == 0) && self.violations.as_ref().is_none_or(Vec::is_empty)
    }

    fn write_waits(&self, f: &mut fmt::Formatter<'_>, title: &str, of: fn(&Run) -> &Waits) -> fmt::Result {
        let mut table = Table::new(["run", "jobs", "mean wait, min", "p95", "p95 until the last start"]);
        for run in &self.runs {
            let waits = of(run);
            let times = [waits.mean_seconds, waits.p95_seconds, waits.p95_last_start_seconds];
            let times = times.map(|seconds| format!("{:.1}", seconds / 60.0));
            table.push([run.name.clone(), waits.jobs.to_string()].into_iter().chain(times));
        }
        write!(f, "\n{title}:\n{table}")
    }
}

impl fmt::Display for TeamReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { jobs, gpus, days, guarantees, .. } = self;
        writeln!(f, "Jobs: {jobs} in {days:.1} days, on {gpus} GPUs.")?;
        let each = guarantees.iter().map(|(team, gpus)| format!("{} {gpus}", team.escape_debug()));
        writeln!(f, "Guarantees: {}.\n", Vec::from_iter(each).join(", "))?;
        let mut table = Table::new([
            "run",
            "GPUs allocated",
            "useful",
            "jobs evicted",
            "GPU-hours lost",
            "never finished",
        ]);
        for run in &self.runs {
            table.push([
                run.name.clone(),
                format!("{:.1}%", 100.0 * run.allocated),
                format!("{:.1}%", 100.0 * run.useful),
                run.evicted_jobs.to_string(),
                format!("{:.0}", run.lost_gpu_hours),
                run.unfinished.to_string(),
            ]);
        }
        write!(f, "{table}")?;
        self.write_waits(f, "Jobs within their team's guarantee when submitted", |run| &run.within)?;
        self.write_waits(f, "The other jobs", |run| &run.others)?;
        self.write_waits(f, "Jobs that would have been within it had none waited", |run| {
            &run.within_if_none_waited
        })?;
        self.violations.as_ref().map_or(Ok(()), |violations| write_audit(f, violations))
    }
}
