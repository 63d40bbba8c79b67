//! The `ullage` command line: argument parsing and nothing else.

use std::{ffi::OsString, process::ExitCode};

use clap::{Args, Parser};
use ullage_mesh::{Fatal, Mesh, MeshArgs, Role};

/// The C library's allocator took a fifth of the cache's CPU.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Finds the unfilled room in a Kubernetes cluster, and fills it safely.
///
/// ADDR is host:port or unix:PATH. Start with `ullage demo`.
#[derive(Parser)]
#[command(name = "ullage", version)]
enum Command {
    /// Run all five services on a throwaway control plane, and show them at work
    Demo(ullage_ctl::DemoArgs),
    /// Print the CRDs as YAML
    Crds,
    /// List one node's reporter plugins, with their fields and errors
    Plugins(ullage_ctl::PluginsArgs),
    /// Know one node: its pods, cgroups, NodeSLO, topology and usage
    Informer(Service<ullage_informer::Args>),
    /// Publish what one node's plugins report
    Reporter(Service<ullage_reporter::Args>),
    /// Work out one node's idle capacity, and offer it
    Reclaimer(Service<ullage_reclaimer::Args>),
    /// Hold the cluster's state, hand units to schedulers, and bind pods
    Cache(Service<ullage_cache::Args>),
    /// Decide where pods and gangs go
    Scheduler(Service<ullage_scheduler::Args>),
}

#[derive(Args)]
struct Service<A: Args> {
    #[command(flatten)]
    own: A,
    #[command(flatten)]
    common: MeshArgs,
}

impl<A: Args> Service<A> {
    fn run(self, role: Role, start: impl AsyncFnOnce(Mesh, A) -> Result<(), Fatal>) -> ExitCode {
        ullage_mesh::run(role, self.common, async |mesh| start(mesh, self.own).await)
    }
}

/// Runs the command in `args`, whose first is the program's name.
pub fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    match Command::parse_from(args) {
        Command::Demo(args) => ullage_ctl::demo(args),
        Command::Crds => ullage_ctl::crds(),
        Command::Plugins(args) => ullage_ctl::plugins(args),
        Command::Informer(service) => service.run(Role::Informer, ullage_informer::start),
        Command::Reporter(service) => service.run(Role::Reporter, ullage_reporter::start),
        Command::Reclaimer(service) => service.run(Role::Reclaimer, ullage_reclaimer::start),
        Command::Cache(service) => service.run(Role::Cache, ullage_cache::start),
        Command::Scheduler(service) => service.run(Role::Scheduler, ullage_scheduler::start),
    }
}
