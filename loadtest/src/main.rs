//! The load driver's command line.

use std::{
    env,
    ffi::OsString,
    fmt::Display,
    io::{self, Write},
    iter,
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::{Args, Parser, ValueEnum};
use loadtest::{
    ChaosOptions, ConformOptions, Contender, Launcher, Options, Scoring, Strategy, Trace,
    colocate::{self, ColocateOptions, Colocation},
};
use serde::Serialize;
use ullage_sandbox::real_node;

/// Measures Ullage on a real Kubernetes control plane, started on this machine.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Schedule a cluster's pods as one backlog, audit the result, and compare speeds
    ///
    /// Both files are CSV of at most 64 MiB, in the layout of Alibaba's cluster-trace-gpu-v2023. Other
    /// columns are ignored. The exit status is not zero if an audit fails.
    Replay(Replay),
    /// Time a plugin's changes through the reporter, alone and beside plugins that misbehave
    Reports(Common),
    /// Kill, freeze and mislead two caches and three schedulers while they bind, and audit the result
    ///
    /// The exit status is not zero if the audit fails, or a failover takes 5 s more than the Lease's duration.
    Chaos {
        #[command(flatten)]
        options: ChaosOptions,
        #[command(flatten)]
        common: Common,
    },
    /// Check that Ullage and kube-scheduler allow random pods on the same nodes of random clusters
    ///
    /// The exit status is not zero if they differ for any pod, or if some rule never ruled out a node.
    Conform {
        #[command(flatten)]
        options: ConformOptions,
        #[command(flatten)]
        common: Common,
    },
    /// Sample the cache's and the scheduler's memory while pods and gangs come and go
    Churn {
        /// How long to go on, up to a day
        #[arg(long, value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
        duration: Duration,
        #[command(flatten)]
        common: Common,
    },
    /// Time a service alone, beside unmanaged batch pods and beside reclaimed ones, on a real kubelet
    ///
    /// It needs root, cgroup v1 and an idle machine. The exit status is not zero if a goal is missed.
    Colocate {
        #[command(flatten)]
        options: ColocateOptions,
        #[command(flatten)]
        common: Common,
    },
    /// The service that `colocate` times
    #[command(hide = true)]
    ColocatedService,
    /// The `ullage` command itself, so that a replay runs the code that this driver was built with
    #[command(hide = true, disable_help_flag = true)]
    Ullage {
        #[arg(allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
}

#[derive(Args)]
struct Replay {
    /// The nodes: sn, cpu_milli, memory_mib, gpu, and optionally model
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// The pods: name, cpu_milli, memory_mib, num_gpu, and optionally gpu_milli (a share, rounded up to a
    /// whole GPU) and gpu_spec (the models allowed, separated by |)
    #[arg(long, value_name = "FILE")]
    pods: PathBuf,
    /// How Ullage chooses among the nodes that fit [default: the scheduler's own]
    #[arg(long)]
    strategy: Option<Strategy>,
    /// How kube-scheduler scores resources. Give several to run it once with each
    #[arg(long, value_name = "SCORING", value_delimiter = ',', default_value = "default")]
    kube_scoring: Vec<Scoring>,
    /// Shuffle the pods with this seed
    #[arg(long, value_name = "SEED")]
    shuffle: Option<u64>,
    /// Run one scheduler instead of both
    #[arg(long, value_name = "SCHEDULER")]
    only: Option<Scheduler>,
    /// How long each scheduler has to decide on every pod
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    deadline: Duration,
    /// Read the files, print a summary of them, and start nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
struct Common {
    /// The ullage binary to run [default: the one built into this driver]
    #[arg(long, value_name = "PATH")]
    ullage: Option<PathBuf>,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Scheduler {
    Ullage,
    KubeScheduler,
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Replay(replay) => replay.run(),
        Command::Reports(common) => {
            common.run(async |launcher| loadtest::time_reports(launcher).await, |_| true)
        }
        Command::Chaos { options, common } => common.run(
            async |launcher| loadtest::chaos(launcher, &options).await,
            |run| run.audit.passed() && run.failed_over_in_time(),
        ),
        Command::Conform { options, common } => common
            .run(async |launcher| loadtest::conform(launcher, &options).await, loadtest::Conformance::passed),
        Command::Churn { duration, common } => {
            common.run(async |launcher| loadtest::churn(launcher, duration).await, loadtest::Churn::is_flat)
        }
        Command::Colocate { options, common } => {
            options.check().and_then(|()| match real_node::is_isolated() {
                true => common
                    .run(async |launcher| colocate::colocate(launcher, options).await, Colocation::met_goals),
                false => run_isolated(),
            })
        }
        Command::ColocatedService => {
            colocate::service::serve().map(|()| ExitCode::SUCCESS).map_err(Into::into)
        }
        Command::Ullage { args } => Ok(ullage::main(iter::once("ullage".into()).chain(args))),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

/// Runs this command line again, on a machine of its own.
fn run_isolated() -> Result<ExitCode> {
    let mut command = std::process::Command::new(env::current_exe().context("cannot find this program")?);
    let status =
        tokio::runtime::Runtime::new()?.block_on(real_node::isolate(command.args(env::args_os().skip(1))))?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Replay {
    fn run(self) -> Result<ExitCode> {
        let trace = self.shuffle.into_iter().fold(Trace::read(&self.nodes, &self.pods)?, Trace::shuffled);
        if self.dry_run {
            self.common.print(&trace.summary())?;
            return Ok(ExitCode::SUCCESS);
        }
        let options = Options { contenders: self.contenders()?, deadline: self.deadline };
        let report = tokio::runtime::Runtime::new()?.block_on(loadtest::replay(&trace, &options))?;
        self.common.print(&report)?;
        Ok(if report.passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn contenders(&self) -> Result<Vec<Contender>> {
        let mut contenders = Vec::new();
        if self.only != Some(Scheduler::KubeScheduler) {
            contenders.push(Contender::Ullage { launcher: self.common.launcher()?, strategy: self.strategy });
        }
        if self.only != Some(Scheduler::Ullage) {
            contenders.extend(self.kube_scoring.iter().copied().map(Contender::KubeScheduler));
        }
        Ok(contenders)
    }
}

impl Common {
    fn run<T: Display + Serialize>(
        &self,
        measure: impl AsyncFnOnce(&Launcher) -> Result<T>,
        has_passed: fn(&T) -> bool,
    ) -> Result<ExitCode> {
        let result = tokio::runtime::Runtime::new()?.block_on(measure(&self.launcher()?))?;
        self.print(&result)?;
        Ok(if has_passed(&result) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn launcher(&self) -> Result<Launcher> {
        Ok(match &self.ullage {
            Some(path) => Launcher::new(path)?,
            None => Launcher::new(env::current_exe().context("cannot find this program")?)?.arg("ullage"),
        })
    }

    fn print(&self, result: &(impl Display + Serialize)) -> Result<()> {
        let text = if self.json { serde_json::to_string_pretty(result)? } else { result.to_string() };
        writeln!(io::stdout(), "{}", text.trim_end()).context("cannot write to standard output")
    }
}
