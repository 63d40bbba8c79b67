//! Plays a history of jobs, and says what became of each.
//!
//! The clock jumps from one submission or completion to the next, with a few ticks after each, so weeks take little time.

use std::{ops::Range, time::Duration};

use crate::{
    Counts, Options, Simulation, Started, Violation,
    scenario::{Action, Amounts, Kind, Node, Queue, Scenario, Workload},
};

/// Longer than the pods that move together take to stop.
const MOVE_TIME: Duration = Duration::from_secs(60);
const STRIDE: Duration = Duration::from_secs(3600);

/// A cluster, and the jobs that are submitted to it.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct History {
    pub nodes: Vec<Node>,
    pub queues: Vec<Queue>,
    pub jobs: Vec<Job>,
}

/// Pods that start together. A job that is evicted loses all its work, and is submitted again at once.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// When it is first submitted.
    pub submitted: Duration,
    /// How long it must run without a break.
    pub run_time: Duration,
    /// How long it says that it runs.
    pub estimate: Option<Duration>,
    /// It has opted in to being moved.
    pub is_movable: bool,
    /// More than one are a gang.
    pub pods: usize,
    /// What each pod asks for.
    pub requests: Amounts,
    /// Its pods' priority.
    pub priority: i32,
    /// The queue that its pods name.
    pub queue: Option<String>,
}

/// What a history came to.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// In the order of the history's jobs.
    pub jobs: Vec<JobOutcome>,
    /// How many pods were moved.
    pub moves: usize,
    /// Those of them whose replacement, or another pod on whose node, did not start soon.
    pub moves_in_vain: usize,
    /// What Ullage did.
    pub counts: Counts,
    /// Empty if the run was not checked.
    pub violations: Vec<Violation>,
}

/// When a job's pods were on nodes, by the same clock as [`Job::submitted`].
#[derive(Clone, Debug, Default)]
pub struct JobOutcome {
    /// For each pod that ran to its end.
    pub completed: Vec<Range<Duration>>,
    /// For each pod that was evicted.
    pub lost: Vec<Range<Duration>>,
    /// The first start that it was told before its first run.
    pub told: Option<Duration>,
}

impl History {
    /// Options under which idle time costs little. The cache's timers may then be up to 15 s late.
    pub fn options() -> Options {
        Options {
            tick: Duration::from_millis(500),
            idle_tick: Duration::from_secs(15),
            is_checked: false,
            ..Options::default()
        }
    }

    /// Plays until no job waits or is still to come, or until those that wait never will start. `progress` is called
    /// for each virtual hour with how many jobs have been submitted.
    pub fn play(&self, options: Options, mut progress: impl FnMut(usize)) -> Outcome {
        let lead_in = options.lead_in;
        let longest = self.jobs.iter().map(|job| job.run_time).max().unwrap_or_default();
        let scenario = self.scenario();
        let submissions = Vec::from_iter(scenario.steps.iter().map(|(at, _)| lead_in + *at));
        let last_submission = submissions.last().copied().unwrap_or_default();
        let mut simulation = Simulation::new(scenario, options);
        let mut now = Duration::ZERO;
        loop {
            now += STRIDE;
            let last_bind = simulation.run_until(now).started.last().map_or(Duration::ZERO, |pod| pod.bound);
            progress(submissions.partition_point(|&at| at <= now));
            // By then every job that had started has ended, so one that still waits always will.
            let is_stuck = now > last_bind.max(last_submission) + longest + STRIDE;
            if is_stuck || now > last_submission && simulation.waiting().is_empty() {
                break;
            }
        }

        let report = simulation.run_until(now);
        let mut jobs = vec![JobOutcome::default(); self.jobs.len()];
        for pod in &report.started {
            let Ok(index) = pod.workload.parse::<usize>() else { continue };
            // Nothing is left that could preempt a pod which still runs.
            let end = pod.ended.unwrap_or(pod.bound + self.jobs[index].run_time);
            let run = pod.bound - lead_in..end - lead_in;
            if jobs[index].started().is_none() {
                jobs[index].told = pod.told.map(|start| start.saturating_sub(lead_in));
            }
            if pod.has_succeeded || pod.ended.is_none() {
                jobs[index].completed.push(run);
            } else {
                jobs[index].lost.push(run);
            }
        }
        let moved = || report.started.iter().filter(|pod| pod.was_moved);
        let moves_in_vain = moved().filter(|pod| !has_helped(pod, &report.started)).count();
        Outcome {
            jobs,
            moves: moved().count(),
            moves_in_vain,
            counts: report.counts,
            violations: report.violations.clone(),
        }
    }

    /// Each job's name is its index.
    fn scenario(&self) -> Scenario {
        let mut steps = Vec::new();
        for (index, job) in self.jobs.iter().enumerate() {
            let gang = Kind::Gang { min_member: job.pods, one_rack: false };
            let workload = Workload {
                name: index.to_string(),
                kind: if job.pods > 1 { gang } else { Kind::Job },
                replicas: job.pods,
                requests: job.requests,
                queue: job.queue.clone(),
                priority: job.priority,
                run_time: Some(job.run_time),
                estimate: job.estimate,
                is_movable: job.is_movable,
                ..Workload::default()
            };
            steps.push((job.submitted, Action::Create(workload)));
        }
        steps.sort_by_key(|(at, _)| *at);
        Scenario { nodes: self.nodes.clone(), queues: self.queues.clone(), workloads: Vec::new(), steps }
    }
}

/// Whether, around when the pod left, its replacement started and another workload's pod took its node.
fn has_helped(moved: &Started, all: &[Started]) -> bool {
    let left = moved.ended.unwrap_or_default();
    let [from, to] = [left.saturating_sub(MOVE_TIME), left + MOVE_TIME]
        .map(|at| all.partition_point(|pod| pod.bound < at));
    all[from..to].iter().any(|pod| pod.workload == moved.workload && pod.created > moved.bound)
        && all[from..to]
            .iter()
            .any(|pod| pod.workload != moved.workload && pod.node == moved.node && pod.bound >= left)
}

impl Job {
    /// What all of its pods ask for.
    pub fn total(&self) -> Amounts {
        self.requests.times(self.pods as i64)
    }
}

impl JobOutcome {
    /// When the job first started.
    pub fn started(&self) -> Option<Duration> {
        self.completed.iter().chain(&self.lost).map(|run| run.start).min()
    }

    /// When the job finished, if it had this many pods and all did.
    pub fn finished(&self, pods: usize) -> Option<Duration> {
        self.completed.iter().map(|run| run.end).max().filter(|_| self.completed.len() >= pods)
    }
}
