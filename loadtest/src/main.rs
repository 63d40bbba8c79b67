//! The load driver's command line.

mod compare;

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
use clap::{Args, Parser, Subcommand};
use loadtest::{
    BusyOptions, CallOptions, ChaosOptions, ConformOptions, DeviceOptions, JobOptions, Launcher,
    ManyReportersOptions, QueueTreeOptions, SeedOptions, SimulatedBusyOptions, SimulatedScalingOptions,
    TakeBackOptions, TeamOptions,
    colocate::{self, ColocateOptions, Colocation, Scenario},
};
use serde::Serialize;
use ullage_sandbox::{real_node, try_eprintln};

/// Measures Ullage on a real Kubernetes control plane, started on this machine.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Put workloads through Ullage, kube-scheduler and a client that only binds, and audit each result
    ///
    /// The exit status is not zero if an audit fails.
    Run(compare::Run),
    /// The same for a cluster's own nodes and pods, as one backlog
    ///
    /// Both files are CSV of at most 64 MiB, in the layout of Alibaba's cluster-trace-gpu-v2023. Other
    /// columns are ignored.
    Replay(compare::Replay),
    /// Put a workload through 1, 2, 4 and 8 of Ullage's schedulers, with and without a plugin that takes 20 ms
    Scaling(compare::Scaling),
    /// Compare Ullage and kube-scheduler on a full cluster with a backlog, completions, drains and preemptors
    ///
    /// The exit status is not zero if an audit fails.
    Busy {
        #[command(flatten)]
        options: BusyOptions,
        #[command(flatten)]
        common: WithChart,
    },
    /// Time a queue taking back its guarantee on a full cluster, against a client that only evicts and binds
    ///
    /// The exit status is not zero if an audit fails.
    TakeBack {
        #[command(flatten)]
        options: TakeBackOptions,
        #[command(flatten)]
        common: WithChart,
    },
    /// Time one backlog in a tree of queues, three deep, and with no queues
    ///
    /// The exit status is not zero if an audit fails.
    QueueTree {
        #[command(flatten)]
        options: QueueTreeOptions,
        #[command(flatten)]
        common: WithChart,
    },
    /// Time a backlog of pods with a GPU claim each, against kube-scheduler and a client that only makes the writes
    ///
    /// The exit status is not zero if an audit fails.
    Devices {
        #[command(flatten)]
        options: DeviceOptions,
        #[command(flatten)]
        common: WithChart,
    },
    /// Run the cache and schedulers against a model of Kubernetes, in this process and on a virtual clock
    ///
    /// The exit status is not zero if the checker finds a rule broken.
    Simulate {
        #[command(subcommand)]
        what: Simulate,
        /// Print JSON instead of text
        #[arg(long, global = true)]
        json: bool,
    },
    /// Call each service alone, as fast as it answers
    Calls {
        #[command(flatten)]
        options: CallOptions,
        #[command(flatten)]
        common: Common,
    },
    /// Time plugins' changes into the cache, from many simulated nodes with real reporters
    Fleet {
        #[command(flatten)]
        options: ManyReportersOptions,
        #[command(flatten)]
        common: Common,
    },
    /// Measure the node services' memory and CPU beside 110 pods, on a real kubelet
    ///
    /// The command needs root and cgroup v1. Give --ullage, or they share pages with this driver.
    Footprint(Common),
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
    /// Time how soon binding resumes after the leading cache is killed, on a large cluster
    ///
    /// The exit status is not zero if that ever takes over 1.2 times the Lease's duration.
    Failover {
        #[command(flatten)]
        options: loadtest::FailoverOptions,
        #[command(flatten)]
        common: WithChart,
    },
    /// Check that Ullage and kube-scheduler allow random pods on the same nodes of random clusters
    ///
    /// The exit status is not zero if they differ for any pod, or if some rule never ruled out a node.
    Conform {
        #[command(flatten)]
        options: ConformOptions,
        /// Compare pods with resource claims, on clusters of devices. Each feature must also let a node pass
        #[arg(long)]
        devices: bool,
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
    /// Time a service alone and beside batch pods, unmanaged and under each CPU policy, on a real kubelet
    ///
    /// The command needs root, cgroup v1 and an idle machine. The exit status is not zero if a goal is missed.
    Colocate {
        #[command(flatten)]
        options: ColocateOptions,
        #[command(flatten)]
        scenario: Scenario,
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

#[derive(Subcommand)]
enum Simulate {
    /// Small, crowded clusters with delays, lost replies, restarts and failovers, one for each seed
    Seeds(SeedOptions),
    /// The CPU that each change costs in the busy workload, at two sizes
    Busy(SimulatedBusyOptions),
    /// A burst on a busy cluster through 1, 2, 4 and 8 schedulers, with cheap decisions and costly ones
    Scaling(SimulatedScalingOptions),
    /// GPU use and waiting times for a history of jobs
    Jobs(JobOptions),
    /// The same history with a column team, with no queues and with one for each team
    Teams(TeamOptions),
    /// The GPUs that are allocated to a trace's pods, with shares of GPUs, beside two published policies
    Shares(loadtest::ShareOptions),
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

#[derive(Args)]
struct WithChart {
    #[command(flatten)]
    common: Common,
    /// Install this chart with helm, and run the cache as its service account, under its admission policies
    #[arg(long, value_name = "PATH")]
    chart: Option<PathBuf>,
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(run) => run.run(),
        Command::Replay(replay) => replay.run(),
        Command::Scaling(scaling) => scaling.run(),
        Command::Busy { options, common } => common
            .run(async |launcher| loadtest::busy(launcher, &options).await, loadtest::BusyReport::passed),
        Command::TakeBack { options, common } => common
            .run(async |launcher| loadtest::take_back(launcher, &options).await, loadtest::Report::passed),
        Command::QueueTree { options, common } => common
            .run(async |launcher| loadtest::queue_tree(launcher, &options).await, loadtest::Report::passed),
        Command::Devices { options, common } => common.run(
            async |launcher| loadtest::devices(launcher, &options).await,
            loadtest::DeviceReport::passed,
        ),
        Command::Simulate { what, json } => what.run(&Common { ullage: None, json }),
        Command::Calls { options, common } => {
            common.run(async |launcher| loadtest::time_calls(launcher, options).await, |_| true)
        }
        Command::Fleet { options, common } => {
            common.run(async |launcher| loadtest::time_many_reporters(launcher, options).await, |_| true)
        }
        Command::Footprint(common) if real_node::is_isolated() => common.run(loadtest::footprint, |_| true),
        Command::Footprint(_) => run_isolated(),
        Command::Reports(common) => {
            common.run(async |launcher| loadtest::time_reports(launcher).await, |_| true)
        }
        Command::Chaos { options, common } => common.run(
            async |launcher| loadtest::chaos(launcher, &options).await,
            |run| run.audit.passed() && run.failed_over_in_time(),
        ),
        Command::Conform { options, devices: true, common } => common.run(
            async |launcher| loadtest::conform_devices(launcher, &options).await,
            loadtest::DeviceConformance::passed,
        ),
        Command::Conform { options, devices: false, common } => common
            .run(async |launcher| loadtest::conform(launcher, &options).await, loadtest::Conformance::passed),
        Command::Failover { options, common } => common
            .run(async |launcher| loadtest::failover(launcher, &options).await, loadtest::Failover::passed),
        Command::Churn { duration, common } => {
            common.run(async |launcher| loadtest::churn(launcher, duration).await, loadtest::Churn::is_flat)
        }
        Command::Colocate { options, scenario, common } => options.check().and_then(|()| {
            if !real_node::is_isolated() {
                return run_isolated();
            }
            common.run(
                async |launcher| colocate::colocate_with(launcher, options, scenario).await,
                Colocation::met_goals,
            )
        }),
        Command::ColocatedService => {
            colocate::service::serve().map(|()| ExitCode::SUCCESS).map_err(Into::into)
        }
        Command::Ullage { args } => Ok(ullage::main(iter::once("ullage".into()).chain(args))),
    };
    outcome.unwrap_or_else(|error| {
        try_eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

/// Runs this command line again, in namespaces of its own.
fn run_isolated() -> Result<ExitCode> {
    let mut command = std::process::Command::new(env::current_exe().context("cannot find this program")?);
    let status =
        tokio::runtime::Runtime::new()?.block_on(real_node::isolate(command.args(env::args_os().skip(1))))?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Simulate {
    fn run(self, common: &Common) -> Result<ExitCode> {
        match self {
            Self::Seeds(options) => {
                common.end(&loadtest::simulate_seeds(options), loadtest::SeedReport::passed)
            }
            Self::Busy(options) => {
                common.end(&loadtest::simulate_busy(options), loadtest::SimulatedBusy::passed)
            }
            Self::Scaling(options) => {
                common.end(&loadtest::simulate_scaling(options), loadtest::SimulatedScaling::passed)
            }
            Self::Jobs(options) => {
                common.end(&loadtest::simulate_jobs(&options)?, loadtest::JobReport::passed)
            }
            Self::Shares(options) => {
                common.end(&loadtest::simulate_shares(&options)?, loadtest::ShareReport::passed)
            }
            Self::Teams(options) => {
                common.end(&loadtest::simulate_teams(&options)?, loadtest::TeamReport::passed)
            }
        }
    }
}

impl WithChart {
    fn run<T: Display + Serialize>(
        &self,
        measure: impl AsyncFnOnce(&Launcher) -> Result<T>,
        has_passed: fn(&T) -> bool,
    ) -> Result<ExitCode> {
        self.common.run(async |launcher| measure(&self.add_chart(launcher.clone())).await, has_passed)
    }

    fn launcher(&self) -> Result<Launcher> {
        Ok(self.add_chart(self.common.launcher()?))
    }

    fn add_chart(&self, launcher: Launcher) -> Launcher {
        self.chart.iter().fold(launcher, Launcher::with_chart)
    }
}

impl Common {
    fn run<T: Display + Serialize>(
        &self,
        measure: impl AsyncFnOnce(&Launcher) -> Result<T>,
        has_passed: fn(&T) -> bool,
    ) -> Result<ExitCode> {
        let result = tokio::runtime::Runtime::new()?.block_on(measure(&self.launcher()?))?;
        self.end(&result, has_passed)
    }

    fn end<T: Display + Serialize>(&self, result: &T, has_passed: fn(&T) -> bool) -> Result<ExitCode> {
        self.print(result)?;
        Ok(if has_passed(result) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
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
