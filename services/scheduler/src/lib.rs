//! The scheduler: decides where units go.
//!
//! A scheduler keeps a mirror of the leading cache and decides each unit that it is assigned, calling only its remote
//! plugins. It has no state that must survive a restart. Decisions are made on a thread of their own, so that streams,
//! probes and signals are served however long a unit takes.

mod config;
mod connection;
mod offline;
mod remote;
mod state;
mod streams;
mod worker;

use std::path::PathBuf;

use ullage_engine::{Engine, Policy, Strategy};
use ullage_mesh::{Addr, Fatal, Mesh, Role, Services};
use ullage_proto::cache::SchedulerSettings;

pub use crate::offline::Offline;
#[doc(hidden)]
pub use crate::state::SchedulerState;
use crate::{remote::Remotes, worker::Worker};

/// The scheduler's flags.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The caches, separated by commas. A standby redirects the scheduler to the leader
    #[arg(long, env = "ULLAGE_CACHE", value_name = "ADDR", required = true, value_delimiter = ',')]
    cache: Vec<Addr>,
    /// Serve gRPC health and reflection on this address
    #[arg(long, env = "ULLAGE_LISTEN", value_name = "ADDR")]
    listen: Option<Addr>,
    /// Prefer the emptiest node (spread) or the fullest (pack) [default: the file's, else spread]
    #[arg(long, env = "ULLAGE_STRATEGY", value_name = "spread|pack")]
    strategy: Option<Strategy>,
    /// A YAML file with the strategy, the scores and the unit plugins
    #[arg(long, env = "ULLAGE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

/// Starts the scheduler.
pub async fn start(mesh: Mesh, args: Args) -> Result<(), Fatal> {
    let config = config::load(args.config.as_deref())?;
    let strategy = args.strategy.unwrap_or(config.policy.strategy);
    let defaults = config.default_scores(strategy);
    if config.omits_default_scores(strategy) {
        tracing::info!(
            "replicas are not spread and GPUs are not packed; to have that, add `defaultScores: {{}}` to the configuration"
        );
    }
    let flag = args.strategy.map(|strategy| strategy.name().into()).unwrap_or_default();
    if let Some(settings) = config.load_aware {
        tracing::info!(?settings, "placement is load-aware");
    }
    let settings = SchedulerSettings { strategy: flag, config: config.text };
    let engine = Engine::new(Policy { strategy, ..config.policy }, config.plugins)
        .with_default_scores(defaults)
        .with_load_aware(config.load_aware);
    let remotes = Remotes::new(&mesh, config.remotes)?;
    // Report an address that can never work now, instead of retrying it for ever.
    for addr in &args.cache {
        mesh.channel(addr, Role::Cache)?;
    }
    if let Some(addr) = &args.listen {
        mesh.serve(addr, Services::default()).await?;
    }
    let worker = Worker::new(&mesh, engine, remotes);
    mesh.spawn_thread("scheduling", connection::run(mesh.clone(), args.cache, settings, worker))?;
    Ok(())
}
