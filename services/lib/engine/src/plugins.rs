//! The in-tree unit plugins.

mod daemon_set;
mod job_level_affinity;
mod virtual_kubelet;

use serde::Deserialize;

pub(crate) use self::{
    daemon_set::DaemonSet,
    job_level_affinity::{JobLevelAffinity, domains_for},
    virtual_kubelet::VirtualKubelet,
};
use crate::UnitPlugin;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NoArguments {}

/// Changes nothing.
pub(crate) struct Noop;

impl UnitPlugin for Noop {}
