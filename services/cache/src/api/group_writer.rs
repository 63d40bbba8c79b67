//! Writes PodGroups' status and events.

use std::sync::Arc;

use kube::{
    Api, Client,
    api::{DynamicObject, Patch, PatchParams},
};
use serde_json::json;
use ullage_k8s::{
    Reference, RequestError,
    group::{PodGroup, Progress},
    within_deadline,
};

use super::status_writer::StatusWriter;
use crate::{
    input::{Inbox, Input},
    metrics::{Metrics, StatusOutcome},
    writes::{GroupWrite, PatchOutcome, WriteResult},
};

#[derive(Clone)]
pub(super) struct GroupWriter {
    client: Client,
    inbox: Inbox,
    events: StatusWriter,
    metrics: Arc<Metrics>,
}

impl GroupWriter {
    pub(super) fn new(client: Client, inbox: Inbox, events: StatusWriter, metrics: Arc<Metrics>) -> Self {
        Self { client, inbox, events, metrics }
    }

    pub(super) fn start(&self, GroupWrite { key, group, progress, events }: GroupWrite, term: u64) {
        let writer = self.clone();
        tokio::spawn(async move {
            let status = match &progress {
                Some(progress) => Some(writer.write_status(&group, progress).await),
                None => None,
            };
            let api_version = group.kind.resource().api_version;
            let PodGroup { namespace, name, uid, .. } = &*group;
            let about = Reference { api_version: &api_version, kind: "PodGroup", namespace, name, uid };
            for (kind, event) in events {
                writer.events.record_event(about, kind, &event.reason, &event.message).await;
            }
            let result = WriteResult::Group { key, version: group.resource_version.clone(), status };
            let _ = writer.inbox.send(Input::Written(term, result)).await;
        });
    }

    async fn write_status(&self, group: &PodGroup, progress: &Progress) -> PatchOutcome {
        let (label, outcome) = match self.patch_group(group, progress).await {
            Ok(()) => (StatusOutcome::Written, PatchOutcome::Written),
            Err(error) if matches!(error.code(), Some(404 | 409)) => {
                (StatusOutcome::Outdated, PatchOutcome::Outdated)
            }
            Err(error) => {
                let (namespace, error) = (group.namespace.as_str(), ullage_mesh::clip(&error.to_string()));
                tracing::warn!(namespace, %group, error, "cannot write a group's status");
                (StatusOutcome::Failed, PatchOutcome::Failed)
            }
        };
        self.metrics.group_writes.count(label);
        outcome
    }

    /// Some releases of each CRD have a status subresource, and some have none. The usual way is tried first.
    async fn patch_group(&self, group: &PodGroup, progress: &Progress) -> Result<(), RequestError> {
        let api = Api::<DynamicObject>::namespaced_with(
            self.client.clone(),
            &group.namespace,
            &group.kind.resource(),
        );
        let status = group.status_for(progress, jiff::Timestamp::now());
        // The version keeps a leader that has frozen from writing over its successor.
        let patch =
            Patch::Merge(json!({"metadata": {"resourceVersion": group.resource_version}, "status": status}));
        let params = PatchParams::default();
        let on_object = || within_deadline(api.patch(&group.name, &params, &patch));
        let on_status = || within_deadline(api.patch_status(&group.name, &params, &patch));
        if !group.kind.has_status_subresource() {
            let is_ignored =
                on_object().await?.metadata.resource_version.as_deref() == Some(&group.resource_version);
            return if is_ignored { on_status().await.map(drop) } else { Ok(()) };
        }
        match on_status().await {
            Err(error) if error.code() == Some(404) => on_object().await.map(drop),
            result => result.map(drop),
        }
    }
}
