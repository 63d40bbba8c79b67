//! A scheduler's engine for dry runs, such as `ullage simulate` and `ullage explain`.

use std::path::Path;

use ullage_engine::{Engine, Policy, Strategy};
use ullage_mesh::Fatal;
use ullage_proto::cache::SchedulerSettings;

use crate::config;

/// An engine that is set up as a scheduler's would be.
pub struct Offline {
    /// The engine. Call it with no advice.
    pub engine: Engine,
    /// The names of the configured remote plugins, which a dry run does not call.
    pub unasked: Vec<String>,
}

impl Offline {
    /// Uses the configuration in `file` if there is one, and otherwise `settings`. A `strategy` overrides both.
    pub fn new(
        settings: SchedulerSettings,
        file: Option<&Path>,
        strategy: Option<Strategy>,
    ) -> Result<Self, Fatal> {
        let (config, running) = match file {
            Some(_) => (config::load(file)?, None),
            None => (config::parse(&settings.config)?, settings.strategy.parse().ok()),
        };
        let strategy = strategy.or(running).unwrap_or(config.policy.strategy);
        let defaults = config.default_scores(strategy);
        let policy = Policy { strategy, ..config.policy };
        let unasked = config.remotes.into_iter().map(|remote| remote.name).collect();
        let engine = Engine::new(policy, config.plugins).with_default_scores(defaults);
        Ok(Self { engine: engine.with_load_aware(config.load_aware), unasked })
    }
}
