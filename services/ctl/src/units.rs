//! A unit's status, as people and programs are shown it.

use serde::Serialize;
use ullage_proto::cache::{UnitStage, UnitStatus};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Unit {
    pub(crate) kind: &'static str,
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) priority: i32,
    pub(crate) stage: &'static str,
    pub(crate) waiting: u32,
    pub(crate) placed: u32,
    pub(crate) waiting_seconds: Option<u64>,
    pub(crate) reason: String,
    pub(crate) message: String,
}

impl From<UnitStatus> for Unit {
    fn from(status: UnitStatus) -> Self {
        let waited =
            |since: i64| jiff::Timestamp::now().as_second().saturating_sub(since).max(0).unsigned_abs();
        Self {
            kind: kind_of(&status.key),
            stage: words_for(status.stage()).0,
            waiting_seconds: Some(status.waiting_since).filter(|&since| since > 0).map(waited),
            namespace: status.namespace,
            name: status.name,
            priority: status.priority,
            waiting: status.waiting,
            placed: status.placed,
            reason: status.reason,
            message: status.message,
        }
    }
}

impl Unit {
    pub(crate) fn title(&self) -> String {
        ullage_mesh::clip(&format!("{} {}/{}", self.kind, self.namespace, self.name))
    }
}

pub(crate) fn kind_of(key: &str) -> &'static str {
    if key.starts_with("group/") { "group" } else { "pod" }
}

/// Its name, and what it means.
pub(crate) fn words_for(stage: UnitStage) -> (&'static str, &'static str) {
    match stage {
        UnitStage::Gated => ("gated", "it has scheduling gates, which their owner must remove"),
        UnitStage::Blocked => ("blocked", "no node would help"),
        UnitStage::Queued => ("queued", "it waits for a scheduler"),
        UnitStage::Deciding => ("deciding", "a scheduler has it"),
        UnitStage::Parked => ("parked", "it is tried again after a change that could help"),
        UnitStage::BackingOff => ("backing-off", "it was refused, and is tried again within 60 s"),
        UnitStage::Binding => ("binding", "its room is held while volumes are made or binds are confirmed"),
        UnitStage::Settled => ("settled", "none of its pods waits"),
        UnitStage::Unspecified => ("unknown", "the cache is newer than this command"),
    }
}
