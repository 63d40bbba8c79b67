//! Runs a workload through one scheduler after another.

mod driver;
mod events;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use ullage_sandbox::try_eprintln;

use self::driver::Driver;
pub use self::events::ReportWithEvents;
use crate::{
    audit::{Audit, Finding},
    meter::{self, ApiCounts},
    observer::{self, DecisionLog},
    report::{Cost, Outcome, Report, Score},
    scheduler::{Running, SchedulerUnderTest},
    test_cluster::{Target, TestCluster},
    workload::{Entry, Workload},
};

/// A scheduler has finished when the API server has had no write from it for this long.
const QUIET_TIME: Duration = Duration::from_millis(1500);
/// One that never stops writing is measured up to this long after its last decision.
const MAX_WAIT_FOR_WRITES: Duration = Duration::from_secs(60);

/// Which schedulers to run, where, and for how long.
#[derive(Clone, Debug)]
pub struct Options {
    /// The schedulers under test. They run one after another, in this order and then in reverse.
    pub contenders: Vec<SchedulerUnderTest>,
    /// How many times each scheduler runs. Its median run is reported.
    pub rounds: usize,
    /// How long each has for the backlog, and again after the last arrival. Missing it fails the audit.
    pub deadline: Duration,
    /// Without one, each scheduler gets a fresh control plane.
    pub target: Option<Target>,
}

/// Gives each scheduler the workload, and audits the result. No pod ever starts. Progress goes to standard error.
///
/// A scheduler that fails, or fails the audit, is not an error: see [`Report::passed`].
pub async fn run(workload: &Workload, options: &Options) -> Result<Report> {
    Ok(run_with_events(workload, options).await?.report)
}

/// The same as [`run`], with each backlog's rate until its last event is written.
pub async fn run_with_events(workload: &Workload, options: &Options) -> Result<ReportWithEvents> {
    let mut pods_per_second_with_events = BTreeMap::<_, Vec<_>>::new();
    let (left_out, schedulers): (Vec<_>, Vec<_>) = options.contenders.iter().partition(|scheduler| {
        matches!(scheduler, SchedulerUnderTest::KubeScheduler(_)) && workload.is_beyond_kube_scheduler()
    });
    let mut outcomes_by_scheduler = vec![Vec::new(); schedulers.len()];
    for (position, index) in order(options.rounds, schedulers.len()).enumerate() {
        if options.rounds > 1 && position % schedulers.len() == 0 {
            try_eprintln!(
                "{}: round {} of {}",
                workload.name,
                position / schedulers.len() + 1,
                options.rounds
            );
        }
        if outcomes_by_scheduler[index].iter().any(|earlier: &Outcome| earlier.score.is_none()) {
            continue;
        }
        let scheduler = schedulers[index];
        let test_cluster = TestCluster::open(options.target.as_ref()).await?;
        let failed = |error| (Outcome::unfinished(scheduler.name(), &error), None);
        let outcome = tokio::select! {
            outcome = run_one(workload, scheduler, options.deadline, &test_cluster) => Ok(outcome.unwrap_or_else(failed)),
            error = test_cluster.keep_alive(&workload.nodes) => Ok(failed(error)),
            error = interruption(), if test_cluster.sandbox.is_none() => Err(error),
        };
        if test_cluster.sandbox.is_none() {
            try_eprintln!("cleaning up");
            let cleaned = tokio::select! { done = test_cluster.clean_up() => done, error = interruption() => Err(error) };
            cleaned.with_context(|| test_cluster.remedy())?;
        }
        let (outcome, with_events) = outcome?;
        if let Some(rate) = with_events.filter(|_| outcome.score.is_some()) {
            pods_per_second_with_events.entry(scheduler.name()).or_default().push(rate);
        }
        // Print the figures now, in case a long run is interrupted.
        try_eprintln!("{}, {}: {}", workload.name, outcome.scheduler, outcome.brief());
        outcomes_by_scheduler[index].push(outcome);
    }
    let outcomes = outcomes_by_scheduler.into_iter().filter_map(Outcome::median).collect();
    let left_out = left_out.into_iter().map(SchedulerUnderTest::name).collect();
    Ok(ReportWithEvents {
        report: Report::new(workload.summary(), outcomes, left_out),
        pods_per_second_with_events,
    })
}

/// The index of the scheduler for each run. Every second round goes backwards, so that a steady drift in the machine's
/// speed favours none.
pub(crate) fn order(rounds: usize, schedulers: usize) -> impl Iterator<Item = usize> {
    (0..rounds).flat_map(move |round| {
        (0..schedulers).map(move |place| if round % 2 == 0 { place } else { schedulers - 1 - place })
    })
}

/// A sandbox goes by itself, but a user's cluster must be cleaned up.
async fn interruption() -> anyhow::Error {
    let listen = async {
        let [interrupt, terminate, hangup] =
            [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
        let mut interrupt = interrupt?;
        let mut terminate = terminate?;
        let mut hangup = hangup?;
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {}, _ = hangup.recv() => {} }
        anyhow::Ok(anyhow!("interrupted"))
    };
    listen.await.unwrap_or_else(|error| error)
}

/// Also returns the rate with events, where that is measured.
pub(crate) async fn run_one(
    workload: &Workload,
    scheduler: &SchedulerUnderTest,
    deadline: Duration,
    test_cluster: &TestCluster,
) -> Result<(Outcome, Option<f64>)> {
    let name = scheduler.name();
    let say = |what: &str| try_eprintln!("{}, {name}: {what}", workload.name);
    let (decision_log, _receiver) = watch::channel(DecisionLog::default());
    let driver = Driver::new(workload, scheduler, test_cluster, &decision_log);
    say(&format!(
        "creating {} nodes and the backlog in the namespace {}",
        workload.nodes.len(),
        test_cluster.scope.namespace()
    ));
    test_cluster.create_nodes(&workload.nodes).await?;
    driver.create_running().await?;
    // A scheduler that is not ours to start takes the backlog as it comes.
    let is_early = scheduler.has_processes() || matches!(scheduler, SchedulerUnderTest::Ceiling);
    if is_early {
        driver.create_backlog().await?;
    }

    scheduler.prepare(test_cluster.sandbox.as_ref()).await?;
    say("scheduling");
    let version = test_cluster.version_of(&test_cluster.pods_url()).await?;
    // A task of its own, so that nothing done here delays its timestamps.
    let observer = observer::observe(
        test_cluster.client.clone(),
        test_cluster.pods_url(),
        version,
        decision_log.clone(),
    );
    let observer = AbortOnDropHandle::new(tokio::spawn(observer));
    // Another cluster has other writers, and may have several API servers.
    let before =
        if test_cluster.sandbox.is_some() { Some(ApiCounts::read(test_cluster).await?) } else { None };
    let has_arrivals = workload.pods.iter().any(|pod| matches!(pod.entry, Entry::Arrival { .. }));
    let counts_events = scheduler.has_processes() && !has_arrivals;
    let started = Instant::now();
    let mut running = scheduler.start(test_cluster.sandbox.as_ref()).await?;
    let work = async {
        if !is_early {
            driver.create_backlog().await?;
        }
        let undecided = driver.drive(deadline).await?;
        let Some(before) = before.as_ref().filter(|_| undecided == 0) else {
            return Ok((undecided, None, None));
        };
        let settled = quiet(test_cluster, &decision_log);
        let (after, last_event) = if counts_events {
            events::last_written(test_cluster, settled).await?
        } else {
            (settled.await?, None)
        };
        anyhow::Ok((undecided, Some(after.since(before)), last_event))
    };
    let (undecided, api, last_event) = tokio::select! {
        done = work => done?,
        error = running.failure() => return Err(error),
        ended = observer => match ended?.context("cannot watch the pods")? {},
    };
    let (speed, decided) = {
        let decision_log = decision_log.borrow();
        (decision_log.speed(started), decision_log.decided())
    };
    let with_events =
        events::rate(&speed, last_event.map(|at| at - started)).filter(|_| api.is_some() && counts_events);
    let cost = cost(&running, api, decided).await;
    // The audit should see a cluster that nobody is changing.
    drop(running);

    say("auditing");
    let mut audit = Audit::of_run(test_cluster, workload).await?;
    if undecided > 0 {
        audit.findings.insert(0, Finding::Undecided { pods: undecided });
    }
    Ok((Outcome::new(name, audit, Score { speed, cost }), with_events))
}

/// Waits for the events and conditions that follow the binds, so that they count too.
pub(crate) async fn quiet(
    test_cluster: &TestCluster,
    decision_log: &watch::Sender<DecisionLog>,
) -> Result<ApiCounts> {
    let mut last = ApiCounts::read(test_cluster).await?;
    let settling = async {
        loop {
            sleep(QUIET_TIME).await;
            let now = ApiCounts::read(test_cluster).await?;
            let is_settled = decision_log.borrow().last_decision.is_none_or(|at| at.elapsed() >= QUIET_TIME);
            if std::mem::replace(&mut last, now).writes == last.writes && is_settled {
                return anyhow::Ok(());
            }
        }
    };
    timeout(MAX_WAIT_FOR_WRITES, settling).await.unwrap_or(Ok(()))?;
    Ok(last)
}

pub(crate) async fn cost(running: &Running, api: Option<ApiCounts>, pods: usize) -> Cost {
    let pids = Some(running.pids()).filter(|pids| !pids.is_empty());
    let each = |total: f64| total / pods.max(1) as f64;
    Cost {
        cpu_ms_per_pod: pids.clone().map(|pids| each(meter::cpu_time(pids).as_secs_f64() * 1000.0)),
        peak_mib: pids.map(meter::peak_mib),
        api_server_cpu_ms_per_pod: api.as_ref().map(|api| each(api.cpu_seconds * 1000.0)),
        writes_per_pod: api
            .map(|api| api.writes.into_iter().map(|(kind, count)| (kind, each(count))).collect()),
        conflict_share: running.conflict_share().await,
    }
}
