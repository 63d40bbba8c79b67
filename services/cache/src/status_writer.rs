//! Tells pods what is happening to them: their `PodScheduled` condition, and events.

mod groups;

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use ullage_k8s::{Condition, Reference, RequestError, record_event, within_deadline};

use crate::{
    actor::{Inbox, Input},
    metrics::Metrics,
    state::{ConditionWrite, NoticeResult, PatchOutcome, PodRef, ScheduledEvent},
};

#[derive(Clone)]
pub(crate) struct StatusWriter {
    client: Client,
    inbox: Inbox,
    metrics: Arc<Metrics>,
}

impl StatusWriter {
    pub(crate) fn new(client: Client, inbox: Inbox, metrics: Arc<Metrics>) -> Self {
        Self { client, inbox, metrics }
    }

    pub(crate) fn start(&self, notice: ConditionWrite) {
        let status_writer = self.clone();
        tokio::spawn(async move {
            let outcome = status_writer.tell(&notice).await;
            let _ = status_writer.inbox.send(Input::Noticed(NoticeResult { notice, outcome })).await;
        });
    }

    pub(crate) fn announce(&self, ScheduledEvent { pod, node, term }: ScheduledEvent) {
        let status_writer = self.clone();
        tokio::spawn(async move {
            status_writer
                .record(&pod, "Normal", "Scheduled", &format!("Successfully assigned {pod} to {node}"))
                .await;
            let _ = status_writer.inbox.send(Input::Announced { term }).await;
        });
    }

    pub(crate) async fn record(&self, pod: &PodRef, kind: &str, reason: &str, message: &str) {
        self.record_about(pod.id().reference(), kind, reason, message).await;
    }

    /// An event that is lost is counted, and is not worth another attempt.
    async fn record_about(&self, about: Reference<'_>, kind: &str, reason: &str, message: &str) {
        match record_event(&self.client, about, kind, reason, message).await {
            Ok(()) => self.metrics.events.count("written"),
            Err(error) => {
                self.metrics.events.count("failed");
                tracing::debug!(
                    ?about,
                    error = ullage_mesh::clip(&error.to_string()),
                    "cannot write an event"
                );
            }
        }
    }

    async fn tell(&self, notice: &ConditionWrite) -> PatchOutcome {
        match self.patch_condition(notice).await {
            Ok(()) => {
                self.metrics.notices.count("written");
                self.record(&notice.pod, "Warning", "FailedScheduling", &notice.condition.message).await;
                PatchOutcome::Written
            }
            Err(error) if matches!(error.code(), Some(404 | 409)) => {
                self.metrics.notices.count("overtaken");
                PatchOutcome::Outdated
            }
            Err(error) => {
                self.metrics.notices.count("failed");
                tracing::warn!(pod = %notice.pod, error = ullage_mesh::clip(&error.to_string()), "cannot write a pod's condition");
                if matches!(error.code(), Some(400 | 403 | 422)) {
                    PatchOutcome::Denied
                } else {
                    PatchOutcome::Failed
                }
            }
        }
    }

    async fn patch_condition(&self, notice: &ConditionWrite) -> Result<(), RequestError> {
        let ConditionWrite { pod, condition, .. } = notice;
        let mut scheduled = json!({"type": "PodScheduled", "status": "False", "reason": condition.reason, "message": condition.message});
        if notice.is_first {
            scheduled["lastTransitionTime"] = format!("{:.0}", jiff::Timestamp::now()).into();
        }
        // Without the version, a late patch would turn a bound pod's condition false again.
        let patch = json!({"metadata": {"resourceVersion": notice.resource_version}, "status": {"conditions": [scheduled], "nominatedNodeName": notice.nominated}});
        self.patch_status(pod, patch).await
    }

    /// With the condition that kube-scheduler gives its victims, which a Job's failure policy can match. `None` clears it.
    pub(crate) async fn mark_for_eviction(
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
        // A namesake refuses the patch, as a UID cannot be changed.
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
