//! What one run came to.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use serde::Serialize;
use ullage_simulator::history::{Job, JobOutcome, Outcome};

use super::{records::Record, settings::Run};

/// The points of a plot.
const POINTS: usize = 240;
/// A job that starts this soon was only being scheduled.
const PROMPT: Duration = Duration::from_secs(2);
const SIZES: [(&str, Range<i64>); 5] = [
    ("no GPU", 0..1),
    ("1 GPU", 1..2),
    ("2 to 7 GPUs", 2..8),
    ("8 GPUs or more", 8..i64::MAX),
    ("32 GPUs or more", 32..i64::MAX),
];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Measures {
    pub(super) name: String,
    pub(super) gpus: i64,
    /// The share of the GPUs that pods had, over the report's period.
    pub(super) gpu_use: f64,
    /// While any job waited that started in the end.
    pub(super) idle_gpu_hours_while_waiting: f64,
    /// Of the pods that were evicted or moved.
    pub(super) lost_gpu_hours: f64,
    pub(super) evicted_jobs: usize,
    pub(super) backfilled_pods: u64,
    pub(super) moves: usize,
    pub(super) moves_in_vain: usize,
    /// The jobs that were told when they would start, and those of them that started later.
    pub(super) jobs_told_a_start: usize,
    pub(super) jobs_later_than_told: usize,
    /// The jobs that were left out, or never finished.
    pub(super) jobs_not_run: usize,
    pub(super) waits_by_size: Vec<Waits>,
    pub(super) waits_by_team: Vec<Waits>,
    /// The means in equal parts of the report's period.
    pub(super) gpus_in_use: Vec<f64>,
    pub(super) gpus_waiting: Vec<f64>,
}

/// From submission to the first start, in seconds.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Waits {
    pub(super) name: String,
    pub(super) jobs: usize,
    pub(super) mean_seconds: u64,
    pub(super) p50_seconds: u64,
    pub(super) p95_seconds: u64,
    pub(super) max_seconds: u64,
}

/// So many GPUs for some time.
type Span = (Range<Duration>, i64);

impl Measures {
    pub(super) fn new(run: &Run, outcome: &Outcome, records: &[Record], period: Duration) -> Self {
        let jobs = || run.history.jobs.iter().zip(&outcome.jobs);
        let spans = |of: fn(&JobOutcome) -> &Vec<Range<Duration>>| {
            Vec::from_iter(
                jobs().flat_map(|(job, it)| of(it).iter().map(|time| (time.clone(), job.requests.gpus))),
            )
        };
        let lost = spans(|it| &it.lost);
        let running = [spans(|it| &it.completed), lost.clone()].concat();
        let waiting = Vec::from_iter(jobs().flat_map(|(job, it)| waits_of(job, it)));
        let gpus = run.history.nodes.iter().map(|node| node.allocatable.gpus).sum();

        let (mut by_size, mut by_team) = (SIZES.map(|_| Vec::new()), BTreeMap::<_, Vec<_>>::new());
        for ((job, it), &record) in jobs().zip(&run.records) {
            let Some(wait) = it.started().map(|start| start.saturating_sub(job.submitted).as_secs()) else {
                continue;
            };
            by_team.entry(&records[record].team).or_default().push(wait);
            for (waits, (_, sizes)) in by_size.iter_mut().zip(&SIZES) {
                waits.extend(sizes.contains(&job.total().gpus).then_some(wait));
            }
        }
        let all = Waits::new("all", by_team.values().flatten().copied().collect());
        let gpus_in_use = means(&running, period);
        let told = || outcome.jobs.iter().filter_map(|it| it.told.zip(it.started()));
        Self {
            name: run.name.clone(),
            gpus,
            gpu_use: gpus_in_use.iter().sum::<f64>() / POINTS as f64 / i64::max(gpus, 1) as f64,
            idle_gpu_hours_while_waiting: idle_seconds(gpus, &running, &waiting) / 3600.0,
            lost_gpu_hours: lost
                .iter()
                .fold(0.0, |sum, (time, gpus)| sum + (time.end - time.start).as_secs_f64() * *gpus as f64)
                / 3600.0,
            evicted_jobs: outcome.jobs.iter().filter(|it| !it.lost.is_empty()).count(),
            backfilled_pods: outcome.counts.backfills,
            moves: outcome.moves,
            moves_in_vain: outcome.moves_in_vain,
            jobs_told_a_start: told().count(),
            jobs_later_than_told: told().filter(|(told, start)| start > told).count(),
            jobs_not_run: records.len() - jobs().filter(|(job, it)| it.finished(job.pods).is_some()).count(),
            waits_by_size: SIZES
                .iter()
                .zip(by_size)
                .filter_map(|((name, _), waits)| Waits::new(name, waits))
                .chain(all)
                .collect(),
            waits_by_team: by_team
                .into_iter()
                .filter(|(team, _)| !team.is_empty())
                .filter_map(|(team, waits)| Waits::new(team, waits))
                .collect(),
            gpus_in_use,
            gpus_waiting: means(&waiting, period),
        }
    }
}

impl Waits {
    fn new(name: &str, mut seconds: Vec<u64>) -> Option<Self> {
        seconds.sort_unstable();
        let (jobs, max_seconds) = (seconds.len(), *seconds.last()?);
        let [p50_seconds, p95_seconds] = [50, 95].map(|percent| seconds[(jobs * percent).div_ceil(100) - 1]);
        let mean_seconds = seconds.iter().sum::<u64>() / jobs as u64;
        Some(Self { name: name.into(), jobs, mean_seconds, p50_seconds, p95_seconds, max_seconds })
    }
}

/// The times before each of the job's runs in which none of its pods was on a node.
fn waits_of(job: &Job, outcome: &JobOutcome) -> Vec<Span> {
    let mut runs = Vec::from_iter(outcome.completed.iter().chain(&outcome.lost));
    runs.sort_by_key(|run| run.start);
    let mut since = job.submitted;
    let gaps = runs.into_iter().map(|run| {
        let gap = since..run.start;
        since = since.max(run.end);
        gap
    });
    gaps.filter(|gap| gap.end > gap.start + PROMPT).map(|gap| (gap, job.total().gpus)).collect()
}

/// The GPU-seconds that no pod had while some job waited.
fn idle_seconds(gpus: i64, running: &[Span], waiting: &[Span]) -> f64 {
    let of_running = running.iter().flat_map(|(time, gpus)| [(time.start, *gpus, 0), (time.end, -gpus, 0)]);
    let mut steps = Vec::from_iter(
        of_running.chain(waiting.iter().flat_map(|(time, _)| [(time.start, 0, 1), (time.end, 0, -1)])),
    );
    steps.sort_unstable();
    let (mut last, mut used, mut waiting, mut idle) = (Duration::ZERO, 0, 0, 0.0);
    for (at, more_used, more_waiting) in steps {
        if waiting > 0 {
            idle += (gpus - used) as f64 * (at - last).as_secs_f64();
        }
        (last, used, waiting) = (at, used + more_used, waiting + more_waiting);
    }
    idle
}

/// The mean of the spans' GPUs in each of [`POINTS`] equal parts of `period`.
fn means(spans: &[Span], period: Duration) -> Vec<f64> {
    let mut means = vec![0.0; POINTS];
    for (time, gpus) in spans {
        let [start, end] = [time.start, time.end].map(|at| at.div_duration_f64(period) * POINTS as f64);
        for (point, mean) in means.iter_mut().enumerate().take(end.ceil() as usize).skip(start as usize) {
            *mean += *gpus as f64 * (end.min(point as f64 + 1.0) - start.max(point as f64));
        }
    }
    means.into_iter().map(|mean| (mean * 100.0).round() / 100.0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_idle_only_while_a_job_waits_and_once_however_many_do() {
        let spans = |all: &[(u64, u64, i64)]| {
            Vec::from_iter(
                all.iter()
                    .map(|&(start, end, gpus)| (Duration::from_secs(start)..Duration::from_secs(end), gpus)),
            )
        };
        let running = spans(&[(0, 100, 5), (0, 30, 1)]);
        assert_eq!(idle_seconds(8, &running, &spans(&[(10, 40, 8), (20, 50, 8)])), 2.0 * 20.0 + 3.0 * 20.0);
        assert_eq!(means(&running, Duration::from_secs(40 * POINTS as u64))[..4], [5.75, 5.0, 2.5, 0.0]);
    }
}
