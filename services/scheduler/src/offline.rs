//! A scheduler's engine, for commands that only work out what it would do.

use std::path::Path;

use ullage_engine::{Engine, Policy, Strategy};
use ullage_mesh::Fatal;
use ullage_proto::cache::SchedulerSettings;

use crate::config;

/// An engine that is set up as a scheduler's would be.
pub struct Offline {
    /// It must be given no advice.
    pub engine: Engine,
    /// The names of the remote plugins, which it does not ask.
    pub unasked: Vec<String>,
}

impl Offline {
    /// With a scheduler's `settings`, unless there is a `file`. A `strategy` overrides both.
    pub fn new(
        settings: SchedulerSettings,
        file: Option<&Path>,
        strategy: Option<Strategy>,
    ) -> Result<Self, Fatal> {
        let (config, theirs) = match file {
            Some(_) => (config::load(file)?, None),
            None => (config::parse(&settings.config)?, settings.strategy.parse().ok()),
        };
        let policy =
            Policy { strategy: strategy.or(theirs).unwrap_or(config.policy.strategy), ..config.policy };
        let unasked = config.remotes.into_iter().map(|remote| remote.name).collect();
        Ok(Self { engine: Engine::new(policy, config.plugins), unasked })
    }
}
