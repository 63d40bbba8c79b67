//! Tells a pod why it waits: its `PodScheduled` condition, and an event.

use k8s_openapi::api::core::v1::{Event, Pod};
use kube::{
    Api, Client,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;
use ullage_k8s::{RequestError, within_deadline};

use crate::{
    actor::{Inbox, Input},
    metrics::Metrics,
    state::{Notice, NoticeOutcome, NoticeResult},
};

const COMPONENT: &str = "ullage";

#[derive(Clone)]
pub(crate) struct Notifier {
    client: Client,
    inbox: Inbox,
    metrics: Metrics,
}

impl Notifier {
    pub(crate) fn new(client: Client, inbox: Inbox, metrics: Metrics) -> Self {
        Self { client, inbox, metrics }
    }

    pub(crate) fn start(&self, notice: Notice) {
        let notifier = self.clone();
        tokio::spawn(async move {
            let outcome = notifier.tell(&notice).await;
            let _ = notifier.inbox.send(Input::Noticed(NoticeResult { notice, outcome })).await;
        });
    }

    async fn tell(&self, notice: &Notice) -> NoticeOutcome {
        let warn = |what, error: &RequestError| {
            self.metrics.notices.count("failed");
            tracing::warn!(pod = %notice.pod, error = ullage_mesh::clip(&error.to_string()), "cannot write {what}");
        };
        match self.patch_condition(notice).await {
            Ok(()) => {
                self.metrics.notices.count("written");
                // The condition is the record. A lost event is not worth another attempt.
                let _ = self.create_event(notice).await.inspect_err(|error| warn("an event", error));
                NoticeOutcome::Written
            }
            Err(error) if matches!(error.code(), Some(404 | 409)) => {
                self.metrics.notices.count("overtaken");
                NoticeOutcome::Overtaken
            }
            Err(error) => {
                warn("a pod's condition", &error);
                NoticeOutcome::Failed
            }
        }
    }

    async fn patch_condition(&self, notice: &Notice) -> Result<(), RequestError> {
        let Notice { pod, condition, .. } = notice;
        let mut scheduled = json!({"type": "PodScheduled", "status": "False", "reason": condition.reason, "message": condition.message});
        if notice.is_first {
            scheduled["lastTransitionTime"] = format!("{:.0}", jiff::Timestamp::now()).into();
        }
        // Without the version, a late patch would turn a bound pod's condition false again.
        let patch = json!({"metadata": {"resourceVersion": notice.resource_version}, "status": {"conditions": [scheduled]}});
        let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace);
        let request = kube::core::Request::new(pods.resource_url());
        let request =
            request.patch_subresource("status", &pod.name, &PatchParams::default(), &Patch::Strategic(patch));
        within_deadline(self.client.request_text(request.map_err(kube::Error::BuildRequest)?)).await.map(drop)
    }

    async fn create_event(&self, Notice { pod, condition, .. }: &Notice) -> Result<(), RequestError> {
        let now = format!("{:.0}", jiff::Timestamp::now());
        let event = json!({
            "metadata": {"name": format!("{}.{:016x}", pod.uid, fastrand::u64(..))},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid},
            "type": "Warning",
            "reason": "FailedScheduling",
            "message": condition.message,
            "source": {"component": COMPONENT},
            "reportingComponent": COMPONENT,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        let events = Api::<Event>::namespaced(self.client.clone(), &pod.namespace);
        let request = kube::core::Request::new(events.resource_url());
        let request = request.create(&PostParams::default(), event.to_string().into_bytes());
        within_deadline(self.client.request_text(request.map_err(kube::Error::BuildRequest)?)).await.map(drop)
    }
}
