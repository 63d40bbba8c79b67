//! Times a scheduler from outside, by one watch of its pods, so that every scheduler is measured alike.
//!
//! A pod is undecided until it is seen bound or marked unschedulable, and a marked pod may still be bound.
//! The watch shares the machine with what it measures, so it decodes only the fields that it needs.

use std::{collections::HashMap, convert::Infallible, pin::pin, time::Instant};

use futures::TryStreamExt;
use kube::{
    Client,
    api::{WatchEvent, WatchParams},
    core::Request,
};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::sync::watch;

use crate::{meter::percentiles, report::Speed};

/// The curve of binds over time has about so many points.
const CURVE_POINTS: usize = 100;
/// The name of a pod that only shows that the scheduler is at work.
pub(crate) const WARM_UP: &str = "warm-up";

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct SlimPod {
    pub(crate) metadata: Metadata,
    pub(crate) spec: Spec,
    #[serde(default)]
    pub(crate) status: Status,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Metadata {
    pub(crate) name: String,
    pub(crate) resource_version: String,
    pub(crate) deletion_timestamp: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Spec {
    pub(crate) node_name: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Status {
    #[serde(default)]
    pub(crate) phase: String,
    pub(crate) nominated_node_name: Option<String>,
    #[serde(default)]
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Deserialize)]
struct Condition {
    r#type: String,
    status: String,
    reason: Option<String>,
}

impl SlimPod {
    pub(crate) fn is_unschedulable(&self) -> bool {
        self.decision() == Some(Decision::Unschedulable)
    }

    fn decision(&self) -> Option<Decision> {
        if self.spec.node_name.is_some() {
            return Some(Decision::Bound);
        }
        let scheduled = self.status.conditions.iter().find(|condition| condition.r#type == "PodScheduled")?;
        let refused = scheduled.status == "False"
            && matches!(scheduled.reason.as_deref(), Some("Unschedulable" | "InsufficientReclaimed"));
        refused.then_some(Decision::Unschedulable)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Decision {
    Bound,
    /// Or deleted before it was bound.
    Unschedulable,
}

/// The decisions seen so far, and when.
#[derive(Debug, Default)]
pub(crate) struct DecisionLog {
    decisions: HashMap<String, Decision>,
    /// When each arrival was due to be created.
    arrivals: HashMap<String, Instant>,
    binds: Vec<(Instant, Option<Instant>)>,
    deleted_unbound: usize,
    pub(crate) last_decision: Option<Instant>,
    pub(crate) is_warm: bool,
}

impl DecisionLog {
    pub(crate) fn expect(&mut self, name: &str, due: Instant) {
        self.arrivals.insert(name.into(), due);
    }

    pub(crate) fn record(&mut self, pod: &SlimPod, is_deleted: bool, now: Instant) {
        let Some(decision) = pod.decision().or(is_deleted.then_some(Decision::Unschedulable)) else { return };
        if pod.metadata.name == WARM_UP {
            self.is_warm = true;
            return;
        }
        self.deleted_unbound += usize::from(is_deleted && decision != Decision::Bound);
        if self.decisions.insert(pod.metadata.name.clone(), decision) != Some(decision) {
            self.last_decision = Some(now);
            if decision == Decision::Bound {
                self.binds.push((now, self.arrivals.get(&pod.metadata.name).copied()));
            }
        }
    }

    pub(crate) fn decided(&self) -> usize {
        self.decisions.len()
    }

    /// Of the arrivals if there are any, and else of the backlog, whose pods count as created when it `started`.
    pub(crate) fn speed(&self, started: Instant) -> Speed {
        let counted = self.binds.iter().filter(|(_, due)| due.is_some() || self.arrivals.is_empty());
        let (binds, waits): (Vec<_>, Vec<_>) =
            counted.map(|&(at, due)| (at - started, at - due.unwrap_or(started))).unzip();
        let (first, last) = (binds.first(), binds.last());
        let window = first.zip(last).map(|(first, last)| *last - *first).filter(|window| !window.is_zero());
        let latency = percentiles(waits);
        let step = binds.len().div_ceil(CURVE_POINTS).max(1);
        let points =
            binds.iter().zip(1..).filter(|&(_, count)| (count - 1) % step == 0 || count == binds.len());
        Speed {
            pods_per_second: window.map(|window| (binds.len() - 1) as f64 / window.as_secs_f64()),
            p50_ms: latency.map(|[p50, _]| p50),
            p99_ms: latency.map(|[_, p99]| p99),
            last_decision_seconds: self.last_decision.map(|last| (last - started).as_secs_f64()),
            deleted_unbound: self.deleted_unbound,
            curve: points.map(|(at, count)| (at.as_secs_f64(), count)).collect(),
        }
    }
}

/// Records every change after `version`, for as long as the API server can send them.
pub(crate) async fn observe(
    client: Client,
    url: String,
    version: String,
    decision_log: watch::Sender<DecisionLog>,
) -> kube::Result<Infallible> {
    let record = |pod: SlimPod, is_deleted| {
        decision_log.send_modify(|decision_log| decision_log.record(&pod, is_deleted, Instant::now()));
        pod.metadata.resource_version
    };
    follow(client, url, version, record).await
}

/// Calls `on_change` with each object that changes after `version`, and whether it was deleted. That returns the
/// object's version.
pub(crate) async fn follow<T: Clone + DeserializeOwned>(
    client: Client,
    url: String,
    mut version: String,
    mut on_change: impl FnMut(T, bool) -> String,
) -> kube::Result<Infallible> {
    // The server ends a watch after a few minutes, or when its reader falls behind.
    loop {
        let request = Request::new(&url).watch(&WatchParams::default(), &version);
        let mut events = pin!(client.request_events::<T>(request.map_err(kube::Error::BuildRequest)?).await?);
        while let Some(event) = events.try_next().await? {
            let is_deleted = matches!(event, WatchEvent::Deleted(_));
            version = match event {
                WatchEvent::Added(object) | WatchEvent::Modified(object) | WatchEvent::Deleted(object) => {
                    on_change(object, is_deleted)
                }
                WatchEvent::Bookmark(bookmark) => bookmark.metadata.resource_version,
                WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(name: &str, node: Option<&str>, reason: &str) -> SlimPod {
        let pod = json!({
            "metadata": { "name": name, "resourceVersion": "1" },
            "spec": { "nodeName": node },
            "status": { "conditions": [{ "type": "PodScheduled", "status": "False", "reason": reason }] },
        });
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn times_each_decision_once_and_arrivals_from_when_they_were_due() {
        let start = Instant::now();
        let at = |seconds| start + std::time::Duration::from_secs(seconds);
        let mut decision_log = DecisionLog::default();
        decision_log.record(&pod("a", None, "Unschedulable"), false, at(1));
        decision_log.record(&pod("b", Some("n"), ""), false, at(2));
        assert_eq!(decision_log.speed(start).pods_per_second, None, "one bind has no rate");

        for (name, second) in [("a", 3), ("c", 6), ("b", 7)] {
            decision_log.record(&pod(name, Some("n"), ""), false, at(second));
        }
        decision_log.record(&pod("d", None, "SchedulerError"), false, at(7));
        assert_eq!(decision_log.decided(), 3, "an error is not a decision");
        decision_log.record(&pod("d", None, "SchedulerError"), true, at(8));
        let want = Speed {
            pods_per_second: Some(0.5),
            p50_ms: Some(3000.0),
            p99_ms: Some(6000.0),
            last_decision_seconds: Some(8.0),
            deleted_unbound: 1,
            curve: vec![(2.0, 1), (3.0, 2), (6.0, 3)],
        };
        assert_eq!(decision_log.speed(start), want);

        decision_log.expect("e", at(10));
        decision_log.record(&pod("e", Some("n"), ""), false, at(11));
        assert_eq!(
            (decision_log.speed(start).p50_ms, decision_log.speed(start).p99_ms),
            (Some(1000.0), Some(1000.0))
        );
    }
}
