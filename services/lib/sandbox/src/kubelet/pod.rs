//! A simulated pod's life, as a function of the object and the time.
//!
//! ```text
//! Pending ──▶ Running ──run time──▶ Succeeded ─┐
//!    └───────────┴─────deleted────▶ Failed ────┴─deleted─▶ removed
//! ```
//!
//! As with a real kubelet, a deleted pod ends before it is removed: the Job controller waits for that.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time};
use kube::ResourceExt;
use serde_json::{Value, json};

/// The annotation that says how long a simulated pod runs, such as `2s` or `1h 30m`.
pub const RUN_TIME_ANNOTATION: &str = "ullage.dev/simulated-run-time";

const JOB_RUN_TIME: Duration = Duration::from_secs(2);
/// A start time is stored rounded down to this, and a pod must not finish early.
const CLOCK_RESOLUTION: Duration = Duration::from_secs(1);
/// Timers have a limited range, so a long run time is waited for in parts.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
const KILLED_BY_SIGTERM: i32 = 143;

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    /// Nothing happens until the pod changes.
    Idle,
    Wait(Duration),
    /// Merge this into the pod's status.
    Report(Value),
    Remove,
}

pub(super) fn next_step(pod: &Pod, now: Timestamp) -> Step {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let deleted = pod.metadata.deletion_timestamp.is_some();
    if matches!(phase, Some("Succeeded" | "Failed")) {
        // With no grace period left, only finalizers hold the pod.
        let awaits_kubelet = deleted && pod.metadata.deletion_grace_period_seconds != Some(0);
        return if awaits_kubelet { Step::Remove } else { Step::Idle };
    }
    if deleted {
        return Step::Report(ended(pod, now, KILLED_BY_SIGTERM));
    }
    let running_since = if phase == Some("Running") { start_time(pod) } else { None };
    match (run_time(pod), running_since) {
        (Err(message), _) => {
            Step::Report(json!({ "phase": "Failed", "reason": "InvalidRunTime", "message": message }))
        }
        (Ok(_), None) => Step::Report(running(pod, now)),
        (Ok(None), Some(_)) => Step::Idle,
        (Ok(Some(run_time)), Some(start)) => {
            let elapsed = Duration::try_from(now.duration_since(start)).unwrap_or_default();
            match run_time.saturating_add(CLOCK_RESOLUTION).saturating_sub(elapsed) {
                Duration::ZERO => Step::Report(ended(pod, now, 0)),
                left => Step::Wait(left.min(LONGEST_WAIT)),
            }
        }
    }
}

/// `None` for a pod that runs until it is deleted.
fn run_time(pod: &Pod) -> Result<Option<Duration>, String> {
    let policy = pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref());
    if !matches!(policy, Some("Never" | "OnFailure")) {
        return Ok(None);
    }
    match pod.annotations().get(RUN_TIME_ANNOTATION) {
        Some(text) => humantime::parse_duration(text)
            .map(Some)
            .map_err(|_| format!("{RUN_TIME_ANNOTATION} is {text:?}; write a duration such as 2s or 5m")),
        None => Ok(pod.owner_references().iter().any(|owner| owner.kind == "Job").then_some(JOB_RUN_TIME)),
    }
}

fn start_time(pod: &Pod) -> Option<Timestamp> {
    Some(pod.status.as_ref()?.start_time.as_ref()?.0)
}

fn running(pod: &Pod, now: Timestamp) -> Value {
    status(pod, now, "Running", &json!({ "running": { "startedAt": Time(now) } }))
}

fn ended(pod: &Pod, now: Timestamp, exit_code: i32) -> Value {
    let (phase, reason) = if exit_code == 0 { ("Succeeded", "Completed") } else { ("Failed", "Error") };
    let terminated = json!({
        "exitCode": exit_code,
        "reason": reason,
        "startedAt": start_time(pod).map(Time),
        "finishedAt": Time(now),
    });
    status(pod, now, phase, &json!({ "terminated": terminated }))
}

fn status(pod: &Pod, now: Timestamp, phase: &str, container_state: &Value) -> Value {
    let ready = phase == "Running";
    let start = Time(start_time(pod).unwrap_or(now));
    let condition = |kind: &str, holds: bool, since: &Time| json!({ "type": kind, "status": if holds { "True" } else { "False" }, "lastTransitionTime": since });
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers).map(|container| {
        json!({
            "name": container.name,
            "image": container.image,
            "imageID": "",
            "ready": ready,
            "started": ready,
            "restartCount": 0,
            "state": container_state,
        })
    });
    json!({
        "phase": phase,
        "startTime": start,
        "conditions": [
            condition("Initialized", true, &start),
            condition("ContainersReady", ready, &Time(now)),
            condition("Ready", ready, &Time(now)),
        ],
        "containerStatuses": containers.collect::<Vec<_>>(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What happens, `age` seconds after its start, to a running pod with this policy and metadata.
    fn outcome(policy: &str, metadata: &Value, age: i64) -> String {
        let pod = serde_json::from_value(json!({
            "metadata": metadata,
            "spec": { "restartPolicy": policy, "containers": [] },
            "status": { "phase": "Running", "startTime": Time(Timestamp::UNIX_EPOCH) },
        }));
        match next_step(&pod.unwrap(), Timestamp::from_second(age).unwrap()) {
            Step::Report(status) => status["phase"].as_str().unwrap().to_owned(),
            step => format!("{step:?}"),
        }
    }

    #[test]
    fn run_time_decides_when_a_pod_ends() {
        let lasting = |time: &str| json!({ "annotations": { RUN_TIME_ANNOTATION: time } });
        let of_job = json!({ "ownerReferences": [{ "apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "1" }] });
        let deleted = json!({ "deletionTimestamp": Time(Timestamp::UNIX_EPOCH) });
        for (policy, metadata, age, want) in [
            ("Never", lasting("5s"), 5, "Wait(1s)"),
            ("OnFailure", lasting("5s"), 6, "Succeeded"),
            ("Never", lasting("5s"), -9, "Wait(6s)"),
            ("Never", lasting("500000000000years"), 0, "Wait(3600s)"),
            ("Never", lasting("soon"), 0, "Failed"),
            ("Always", lasting("5s"), 60, "Idle"),
            ("Never", json!({}), 60, "Idle"),
            ("Never", of_job, 3, "Succeeded"),
            ("Always", deleted, 0, "Failed"),
        ] {
            assert_eq!(outcome(policy, &metadata, age), want, "{policy} {metadata} after {age}s");
        }
    }
}
