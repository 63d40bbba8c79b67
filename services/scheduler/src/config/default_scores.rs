//! The configuration's `defaultScores`.

use serde::Deserialize;
use ullage_engine::{DefaultScores, Strategy};

/// A switch that is left out follows the strategy.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Switches {
    spread_replicas: Option<bool>,
    pack_gpus: Option<bool>,
    avoid_gpu_nodes: Option<bool>,
}

impl Switches {
    pub(super) fn under(self, strategy: Strategy) -> DefaultScores {
        let mut scores = DefaultScores::for_strategy(strategy);
        scores.spread_replicas = self.spread_replicas.unwrap_or(scores.spread_replicas);
        scores.pack_gpus = self.pack_gpus.unwrap_or(scores.pack_gpus);
        scores.avoid_gpu_nodes = self.avoid_gpu_nodes.unwrap_or(scores.avoid_gpu_nodes);
        scores
    }
}
