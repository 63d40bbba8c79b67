//! The in-tree unit plugins.

mod job_level_affinity;

use serde::Deserialize;

pub(crate) use self::job_level_affinity::JobLevelAffinity;
use crate::UnitPlugin;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NoArguments {}

/// Changes nothing.
pub(crate) struct Noop;

impl UnitPlugin for Noop {}
