//! Writes pods' conditions, and events.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use ullage_k8s::{Condition, Reference, RequestError, record_event, within_deadline};
use ullage_model::Name;

use crate::{
    input::{Inbox, Input},
    metrics::{EventOutcome, Metrics, StatusOutcome},
    writes::{ConditionWrite, EventType, PatchOutcome, PodRef, WriteResult},
};

#[derive(Clone)]
pub(super) struct StatusWriter {
    client: Client,
    inbox: Inbox,
    metrics: Arc<Metrics>,
}

impl StatusWriter {
    pub(super) fn new(client: Client, inbox: Inbox, metrics: Arc<Metrics>) -> Self {
        Self { client, inbox, metrics }
    }

    pub(super) fn start_condition(&self, write: ConditionWrite, term: u64) {
        let writer = self.clone();
        tokio::spawn(async move {
            let outcome = writer.write_condition(&write).await;
            let _ = writer.inbox.send(Input::Written(term, WriteResult::Condition { write, outcome })).await;
        });
    }

    pub(super) fn start_scheduled_event(&self, pod: PodRef, node: Name, term: u64) {
        let writer = self.clone();
        tokio::spawn(async move {
            let message = format!("Successfully assigned {pod} to {node}");
            writer.record_event(pod.id().reference(), EventType::Normal, "Scheduled", &message).await;
            let _ = writer.inbox.send(Input::Written(term, WriteResult::ScheduledEvent)).await;
        });
    }

    /// An event that is lost is counted, and is not worth another attempt.
    pub(super) async fn record_event(
        &self,
        about: Reference<'_>,
        kind: EventType,
        reason: &str,
        message: &str,
    ) {
        match record_event(&self.client, about, kind.into(), reason, message).await {
            Ok(()) => self.metrics.events.count(EventOutcome::Written),
            Err(error) => {
                self.metrics.events.count(EventOutcome::Failed);
                let error = ullage_mesh::clip(&error.to_string());
                tracing::debug!(?about, error, "cannot write an event");
            }
        }
    }

    async fn write_condition(&self, write: &ConditionWrite) -> PatchOutcome {
        let ConditionWrite { pod, condition, .. } = write;
        match self.patch_condition(write).await {
            Ok(()) => {
                self.metrics.conditions.count(StatusOutcome::Written);
                self.record_event(
                    pod.id().reference(),
                    EventType::Warning,
                    "FailedScheduling",
                    &condition.message,
                )
                .await;
                PatchOutcome::Written
            }
            Err(error) if matches!(error.code(), Some(404 | 409)) => {
                self.metrics.conditions.count(StatusOutcome::Outdated);
                PatchOutcome::Outdated
            }
            Err(error) => {
                self.metrics.conditions.count(StatusOutcome::Failed);
                tracing::warn!(%pod, error = ullage_mesh::clip(&error.to_string()), "cannot write a pod's condition");
                if matches!(error.code(), Some(400 | 403 | 422)) {
                    PatchOutcome::Denied
                } else {
                    PatchOutcome::Failed
                }
            }
        }
    }

    async fn patch_condition(&self, write: &ConditionWrite) -> Result<(), RequestError> {
        let ConditionWrite { pod, condition, .. } = write;
        let mut scheduled = json!({"type": "PodScheduled", "status": "False", "reason": condition.reason, "message": condition.message});
        if write.is_first {
            scheduled["lastTransitionTime"] = format!("{:.0}", jiff::Timestamp::now()).into();
        }
        // Without the version, a late patch would turn a bound pod's condition false again.
        let patch = json!({"metadata": {"resourceVersion": write.resource_version}, "status": {"conditions": [scheduled], "nominatedNodeName": write.nominated}});
        self.patch_status(pod, patch).await
    }

    /// kube-scheduler gives its victims this condition too, and a Job's failure policy can match it. `None` clears it.
    pub(super) async fn set_disruption_target(
        &self,
        pod: &PodRef,
        why: Option<&Condition>,
    ) -> Result<(), RequestError> {
        let now = format!("{:.0}", jiff::Timestamp::now());
        let mark = match why {
            Some(why) => {
                json!({"type": "DisruptionTarget", "status": "True", "reason": why.reason, "message": why.message, "lastTransitionTime": now})
            }
            None => json!({"type": "DisruptionTarget", "$patch": "delete"}),
        };
        // Another pod of the same name refuses the patch, as a UID cannot be changed.
        self.patch_status(pod, json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [mark]}})).await
    }

    async fn patch_status(&self, pod: &PodRef, patch: Value) -> Result<(), RequestError> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace);
        let request = kube::core::Request::new(pods.resource_url());
        let request =
            request.patch_subresource("status", &pod.name, &PatchParams::default(), &Patch::Strategic(patch));
        within_deadline(self.client.request_text(request.map_err(kube::Error::BuildRequest)?)).await.map(drop)
    }
}
