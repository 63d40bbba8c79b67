//! Batch Jobs. A Job remembers its pods' successes after the pods have been deleted, and says when it has ended.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ApiResource, ObjectMeta};
use serde::{Deserialize, de::IgnoredAny};
use ullage_model::Name;

use crate::{Decode, Kind, Object, Owner, object::name_of, raw::fields, times, workload::asks_for_gang};

/// The fields of a Job that Ullage reads.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Job {
    /// The Job's UID, which is its key.
    pub uid: Name,
    /// The UID of the Job's own owner, such as a CronJob or a JobSet.
    pub owner: Option<Name>,
    /// How many pods the Job runs at a time.
    pub parallelism: u32,
    /// How many of the Job's pods have succeeded, including those that have been deleted since.
    pub succeeded: u32,
    /// The Job creates no more pods: it has completed or failed, or is suspended or being deleted.
    pub is_stopped: bool,
    /// The Job asks Volcano's controller for a minimum above 1.
    pub is_gang: bool,
    /// When the Job's `activeDeadlineSeconds` run out, in Unix seconds.
    pub deadline: Option<i64>,
    /// The run time that the Job's annotation estimates for each pod, or why that cannot be read.
    pub expected_seconds: Option<Result<i64, Name>>,
}

fields! {
    pub struct Spec {
        parallelism: Option<u32>,
        suspend: bool,
        active_deadline_seconds: Option<i64>,
    }
    pub struct Status {
        succeeded: u32,
        start_time: Option<Time>,
        uncounted_terminated_pods: Uncounted,
        conditions: Vec<RawCondition>,
    }
    pub(crate) struct Uncounted {
        succeeded: Vec<IgnoredAny>,
    }
    pub(crate) struct RawCondition {
        r#type: Name,
        status: Name,
    }
}

impl Kind for Job {
    fn resource() -> ApiResource {
        ApiResource::erase::<k8s_openapi::api::batch::v1::Job>(&())
    }
}

impl Decode for Job {
    type Spec = Spec;
    type Status = Status;

    fn key(metadata: &ObjectMeta) -> Name {
        name_of(&metadata.uid)
    }

    fn decode(job: Object<Spec, Status>) -> Result<Self, String> {
        let expected_seconds = times::expected_seconds(&job).map_err(Name::from).transpose();
        let Object { metadata, spec, status } = job;
        const ENDED: [&str; 4] = ["SuccessCriteriaMet", "Complete", "FailureTarget", "Failed"];
        let has_ended =
            status.conditions.iter().any(|it| it.status == "True" && ENDED.contains(&it.r#type.as_str()));
        let uncounted = status.uncounted_terminated_pods.succeeded.len();
        Ok(Self {
            uid: Self::key(&metadata),
            owner: Owner::of(&metadata).map(|owner| owner.uid),
            parallelism: spec.parallelism.unwrap_or(1),
            succeeded: status.succeeded.saturating_add(uncounted as u32),
            deadline: status
                .start_time
                .zip(spec.active_deadline_seconds)
                .map(|(start, seconds)| start.0.as_second().saturating_add(seconds)),
            expected_seconds,
            is_gang: asks_for_gang(&metadata),
            is_stopped: has_ended || spec.suspend || metadata.deletion_timestamp.is_some(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_job_counts_successes_that_its_controller_has_not_added_up_and_knows_when_it_has_stopped() {
        let ended = |kind, status| json!({"conditions": [{"type": kind, "status": status}]});
        for (spec, status, want) in [
            (json!({}), json!({"succeeded": 2, "uncountedTerminatedPods": {"succeeded": ["u"]}}), (3, false)),
            (json!({"suspend": true}), json!({}), (0, true)),
            (json!({}), ended("FailureTarget", "True"), (0, true)),
            (json!({}), ended("Suspended", "False"), (0, false)),
        ] {
            let job: Job = crate::decode(&json!({"metadata": {}, "spec": spec, "status": status})).unwrap();
            assert_eq!((job.succeeded, job.is_stopped), want, "{spec} {status}");
        }
    }
}
