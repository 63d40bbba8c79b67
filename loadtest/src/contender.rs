//! The schedulers that can be compared, and how each is started.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use ullage_sandbox::{Process, Sandbox, free_port};

use crate::{error::Error, workload::GPU};

/// A scheduler to put a workload through.
#[derive(Clone, Debug)]
pub enum Contender {
    /// One cache and one scheduler, as separate processes.
    Ullage {
        /// How to start them.
        launcher: Launcher,
        /// `None` leaves the scheduler its default.
        strategy: Option<Strategy>,
    },
    /// The real kube-scheduler, with no rate limit.
    KubeScheduler(Scoring),
}

/// How kube-scheduler scores resources.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Scoring {
    /// Its default profile
    Default,
    /// MostAllocated, on CPU and memory
    MostAllocated,
    /// MostAllocated, with GPUs weighing 5
    MostAllocatedGpu,
    /// LeastAllocated, with GPUs weighing 5
    LeastAllocatedGpu,
}

impl Scoring {
    fn profiles(self) -> Option<Value> {
        let (kind, gpus) = match self {
            Self::Default => return None,
            Self::MostAllocated => ("MostAllocated", None),
            Self::MostAllocatedGpu => ("MostAllocated", Some((GPU, 5))),
            Self::LeastAllocatedGpu => ("LeastAllocated", Some((GPU, 5))),
        };
        let resources = [("cpu", 1), ("memory", 1)].into_iter().chain(gpus);
        let resources: Value =
            resources.map(|(name, weight)| json!({"name": name, "weight": weight})).collect();
        let fit = json!({"name": "NodeResourcesFit", "args": {"scoringStrategy": {"type": kind, "resources": resources}}});
        Some(json!([{"schedulerName": "default-scheduler", "pluginConfig": [fit]}]))
    }
}

/// How Ullage chooses among the nodes that fit.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Strategy {
    /// Prefer the emptiest node
    Spread,
    /// Prefer the fullest node
    Pack,
}

/// The start of every `ullage` command line.
#[derive(Clone, Debug)]
pub struct Launcher {
    program: PathBuf,
    args: Vec<OsString>,
}

impl Launcher {
    /// Runs this binary. A wrong path is reported now, rather than after a backlog has been built.
    pub fn new(program: impl AsRef<Path>) -> Result<Self, Error> {
        let given = program.as_ref();
        let program = std::path::absolute(given).ok().filter(|path| path.is_file());
        Ok(Self { program: program.ok_or_else(|| Error::NoUllage(given.to_owned()))?, args: Vec::new() })
    }

    /// Adds an argument before the service's name, for a binary that has `ullage` as a subcommand.
    #[must_use]
    pub fn arg(mut self, arg: impl Into<OsString>) -> Self {
        self.args.push(arg.into());
        self
    }

    pub(crate) fn command(&self, service: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.args).arg(service);
        command
    }
}

impl Contender {
    pub(crate) const ULLAGE: &str = "ullage";
    pub(crate) const KUBE_SCHEDULER: &str = "kube-scheduler";

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Ullage { .. } => Self::ULLAGE,
            Self::KubeScheduler(Scoring::Default) => Self::KUBE_SCHEDULER,
            Self::KubeScheduler(Scoring::MostAllocated) => "kube-scheduler/most-allocated",
            Self::KubeScheduler(Scoring::MostAllocatedGpu) => "kube-scheduler/most-allocated-gpu",
            Self::KubeScheduler(Scoring::LeastAllocatedGpu) => "kube-scheduler/least-allocated-gpu",
        }
    }

    /// The `schedulerName` of the pods that it claims.
    pub(crate) fn scheduler_name(&self) -> &'static str {
        match self {
            Self::Ullage { .. } => "ullage",
            Self::KubeScheduler(_) => "default-scheduler",
        }
    }

    /// Its processes, of which there is at least one.
    pub(crate) async fn start(&self, sandbox: &Sandbox) -> Result<Vec<Process>, Error> {
        let (launcher, strategy) = match self {
            Self::Ullage { launcher, strategy } => (launcher, strategy),
            Self::KubeScheduler(scoring) => {
                let more = Vec::from_iter(scoring.profiles().map(|profiles| ("profiles", profiles)));
                return Ok(vec![sandbox.start_kube_scheduler(&more).await?]);
            }
        };
        let socket = format!("unix:{}", sandbox.dir().join("cache.sock").display());
        let mut cache = launcher.command("cache");
        cache.args(["--listen", &socket, "--admin", &format!("127.0.0.1:{}", free_port()?)]);
        let mut scheduler = launcher.command("scheduler");
        scheduler.args(["--cache", &socket]);
        if let Some(strategy) = strategy.as_ref().and_then(clap::ValueEnum::to_possible_value) {
            scheduler.args(["--strategy", strategy.get_name()]);
        }
        Ok(vec![sandbox.spawn("ullage-cache", cache)?, sandbox.spawn("ullage-scheduler", scheduler)?])
    }
}
