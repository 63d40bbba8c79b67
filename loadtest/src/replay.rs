//! Runs a trace through each contender in turn.

use std::{
    io,
    time::{Duration, Instant},
};

use futures::future::select_all;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use ullage_sandbox::{Process, Sandbox};

use crate::{
    audit::{Audit, Finding},
    contender::Contender,
    error::Error,
    observer::{self, Tally},
    report::{Outcome, Report},
    trace::Trace,
    workload,
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Whom to run, and for how long.
#[derive(Clone, Debug)]
pub struct Options {
    /// They run one after another, in this order.
    pub contenders: Vec<Contender>,
    /// How long each has to bind every pod or mark it unschedulable. Missing it fails the audit.
    pub deadline: Duration,
}

/// Gives each contender a fresh control plane that already holds the trace's nodes and pods, lets it work
/// off that backlog, and audits the result. No pod ever starts or finishes. Progress goes to standard error.
///
/// A failed audit is not an error: see [`Report::passed`].
pub async fn replay(trace: &Trace, options: &Options) -> Result<Report, Error> {
    let mut outcomes = Vec::new();
    for contender in &options.contenders {
        outcomes.push(run(trace, contender, options.deadline).await?);
    }
    Ok(Report::new(trace.summary(), outcomes))
}

async fn run(trace: &Trace, contender: &Contender, deadline: Duration) -> Result<Outcome, Error> {
    let (name, pods) = (contender.name(), trace.pods.len());
    eprintln!("{name}: starting a control plane");
    let sandbox = Sandbox::start(ullage_sandbox::Options::default()).await?;

    eprintln!("{name}: creating {} nodes and {pods} pods", trace.nodes.len());
    let version = workload::create(&sandbox, trace, contender.scheduler_name(), &progress_bar(pods)).await?;

    eprintln!("{name}: scheduling");
    let (recorder, tally) = watch::channel(Tally::default());
    // A task of its own, so that nothing done here delays its timestamps.
    let observer =
        AbortOnDropHandle::new(tokio::spawn(observer::observe(sandbox.client(), version, recorder)));
    let mut processes = contender.start(&sandbox).await?;
    let started = processes.iter().map(Process::started).min().unwrap_or_else(Instant::now);
    tokio::select! {
        _ = timeout(deadline, until_over(&tally, pods)) => {}
        error = first_exit(&mut processes) => return Err(error),
        ended = observer => {
            let Err(error) = ended.unwrap_or_else(|panic| Err(kube::Error::ReadEvents(io::Error::other(panic))));
            return Err(Error::api("watch the pods", error));
        }
    }
    // The audit should see a cluster that nobody is changing.
    drop(processes);
    let (score, undecided) = {
        let tally = tally.borrow();
        (tally.score(started), pods.saturating_sub(tally.decided()))
    };

    eprintln!("{name}: auditing");
    let mut audit = Audit::of_cluster(&sandbox.client(), trace).await?;
    if undecided > 0 {
        audit.findings.insert(0, Finding::Undecided { pods: undecided });
    }
    Ok(Outcome::new(name, audit, score))
}

async fn until_over(tally: &watch::Receiver<Tally>, pods: usize) {
    let progress = progress_bar(pods);
    while !tally.borrow().is_over(pods, Instant::now()) {
        let decided = tally.borrow().decided();
        progress.set_position(decided as u64);
        sleep(POLL_INTERVAL).await;
    }
}

async fn first_exit(processes: &mut [Process]) -> Error {
    let exits = processes.iter_mut().map(|process| {
        Box::pin(async move {
            let status = process.exited().await;
            Error::Exited { name: process.name().to_owned(), status, log: process.log_tail() }
        })
    });
    select_all(exits).await.0
}

/// It is drawn only on a terminal, and cleared when dropped.
fn progress_bar(pods: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} pods, {elapsed}");
    ProgressBar::new(pods as u64).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests {
    use std::fs;

    use anyhow::Result;

    use super::*;
    use crate::{Launcher, Strategy};

    /// In any order `huge`, `rare` and one `picky` pod wait, and the other three are bound.
    fn trace() -> Result<Trace> {
        let dir = tempfile::tempdir()?;
        let (nodes, pods) = (dir.path().join("nodes.csv"), dir.path().join("pods.csv"));
        fs::write(&nodes, "sn,cpu_milli,memory_mib,gpu,model\na,8000,8192,1,H1\nb,8000,8192,3,H2\n")?;
        let rows = "plain,500,0,0,0,\npicky-1,100,64,1,300,H1\npicky-2,100,64,1,300,H1\npair,100,64,2,1000,\n\
                    huge,9000,64,0,0,\nrare,100,64,1,1000,H3|H4\n";
        fs::write(&pods, format!("name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n{rows}"))?;
        Ok(Trace::read(&nodes, &pods)?)
    }

    /// A shell script in the place of the ullage binary.
    fn impostor(script: &str) -> Result<Contender> {
        let launcher = Launcher::new("/bin/sh")?.arg("-c").arg(script).arg("ullage");
        Ok(Contender::Ullage { launcher, strategy: Some(Strategy::Pack) })
    }

    #[tokio::test]
    async fn kube_scheduler_passes_the_audit() -> Result<()> {
        let options = Options {
            contenders: vec![Contender::KubeScheduler(crate::Scoring::MostAllocatedGpu)],
            deadline: Duration::from_secs(120),
        };
        // Spawned, which also shows that the future is `Send`.
        let report = tokio::spawn(async move { anyhow::Ok(replay(&trace()?, &options).await?) }).await??;
        let Outcome { audit, score, .. } = &report.outcomes[0];
        assert_eq!(*audit, Audit { bound: 3, waiting: 3, gpus_allocated: 3, gpus: 4, findings: Vec::new() });
        assert!(score.is_some_and(|score| score.pods_per_second.is_some()), "{report}");
        Ok(())
    }

    #[tokio::test]
    async fn a_scheduler_that_does_nothing_has_no_score() -> Result<()> {
        let outcome = run(&trace()?, &impostor("exec sleep 600")?, Duration::from_millis(200)).await?;
        assert_eq!(outcome.score, None);
        let findings = outcome.audit.findings;
        assert_eq!(findings[0], Finding::Undecided { pods: 6 });
        assert!(
            findings.contains(&Finding::WouldFit { pod: "pair".into(), node: "b".into() }),
            "{findings:?}"
        );
        Ok(())
    }

    #[tokio::test]
    async fn a_scheduler_that_stops_is_reported_with_its_log() -> Result<()> {
        let contender = impostor(r#"test "$1" = cache && exec sleep 600; echo "$@"; exit 3"#)?;
        let error = run(&trace()?, &contender, Duration::from_secs(120)).await.unwrap_err().to_string();
        assert!(error.starts_with("ullage-scheduler stopped during the run (exit status: 3)"), "{error}");
        assert!(
            error.contains("\nscheduler --cache unix:/") && error.ends_with(" --strategy pack"),
            "{error}"
        );
        Ok(())
    }
}
