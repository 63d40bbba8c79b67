//! Times a scheduler from outside, by one watch of its pods, so that every contender is measured alike.
//!
//! A pod is undecided until it is seen bound or marked unschedulable, and a marked pod may still be bound.
//! The watch shares the machine with what it measures, so it decodes only the fields that it needs.

use std::{
    collections::HashMap,
    convert::Infallible,
    pin::pin,
    time::{Duration, Instant},
};

use futures::TryStreamExt;
use kube::{
    Client,
    api::{WatchEvent, WatchParams},
    core::Request,
};
use serde::Deserialize;
use tokio::sync::watch;

use crate::{report::Score, workload::PODS_URL};

/// How long nothing must change for a run to be over.
const QUIET_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct SlimPod {
    metadata: Metadata,
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: String,
    resource_version: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    node_name: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Status {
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
    pub(crate) fn into_version(self) -> String {
        self.metadata.resource_version
    }

    fn decision(&self) -> Option<Decision> {
        if self.spec.node_name.is_some() {
            return Some(Decision::Bound);
        }
        let scheduled = self.status.conditions.iter().find(|condition| condition.r#type == "PodScheduled")?;
        let refused = scheduled.status == "False" && scheduled.reason.as_deref() == Some("Unschedulable");
        refused.then_some(Decision::Unschedulable)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Decision {
    Bound,
    Unschedulable,
}

/// The decisions seen so far, and when.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    decisions: HashMap<String, Decision>,
    binds: Vec<Instant>,
    last_decision: Option<Instant>,
}

impl Tally {
    fn record(&mut self, pod: &SlimPod, now: Instant) {
        let Some(decision) = pod.decision() else { return };
        if self.decisions.insert(pod.metadata.name.clone(), decision) != Some(decision) {
            self.last_decision = Some(now);
            if decision == Decision::Bound {
                self.binds.push(now);
            }
        }
    }

    pub(crate) fn decided(&self) -> usize {
        self.decisions.len()
    }

    pub(crate) fn is_over(&self, pods: usize, now: Instant) -> bool {
        self.decided() >= pods && self.last_decision.is_some_and(|last| now - last >= QUIET_TIME)
    }

    pub(crate) fn score(&self, started: Instant) -> Score {
        let since_start = |time: &Instant| (*time - started).as_secs_f64();
        let (first, last) = (self.binds.first(), self.binds.last());
        let window = first.zip(last).map(|(first, last)| *last - *first).filter(|window| !window.is_zero());
        Score {
            pods_per_second: window.map(|window| (self.binds.len() - 1) as f64 / window.as_secs_f64()),
            first_bind_seconds: first.map(since_start),
            last_bind_seconds: last.map(since_start),
            last_decision_seconds: self.last_decision.as_ref().map(since_start),
        }
    }
}

/// Records every change after `version`, for as long as the API server can tell of them.
pub(crate) async fn observe(
    client: Client,
    mut version: String,
    tally: watch::Sender<Tally>,
) -> kube::Result<Infallible> {
    // The server ends a watch after a few minutes, or when its reader falls behind.
    loop {
        let request = Request::new(PODS_URL).watch(&WatchParams::default(), &version);
        let mut events =
            pin!(client.request_events::<SlimPod>(request.map_err(kube::Error::BuildRequest)?).await?);
        while let Some(event) = events.try_next().await? {
            version = match event {
                WatchEvent::Added(pod) | WatchEvent::Modified(pod) | WatchEvent::Deleted(pod) => {
                    tally.send_modify(|tally| tally.record(&pod, Instant::now()));
                    pod.into_version()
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
    fn times_each_decision_once() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut tally = Tally::default();
        tally.record(&pod("a", None, "Unschedulable"), at(1));
        tally.record(&pod("b", Some("n"), ""), at(2));
        assert_eq!(tally.score(start).pods_per_second, None, "one bind has no rate");

        tally.record(&pod("a", Some("n"), ""), at(3));
        tally.record(&pod("c", Some("n"), ""), at(6));
        tally.record(&pod("b", Some("n"), ""), at(7));
        tally.record(&pod("d", None, "SchedulerError"), at(7));
        assert!(!tally.is_over(4, at(60)), "an error is not a decision");

        tally.record(&pod("d", None, "Unschedulable"), at(8));
        tally.record(&pod("d", None, "Unschedulable"), at(9));
        assert!(!tally.is_over(4, at(9)));
        assert!(tally.is_over(4, at(10)));
        let want = Score {
            pods_per_second: Some(0.5),
            first_bind_seconds: Some(2.0),
            last_bind_seconds: Some(6.0),
            last_decision_seconds: Some(8.0),
        };
        assert_eq!(tally.score(start), want);
    }
}
