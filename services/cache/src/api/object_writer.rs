//! Writes the status and events of PodGroups and of queues.

use std::sync::Arc;

use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, Patch, PatchParams},
};
use serde_json::{Value, json};
use ullage_k8s::{Condition, Reference, RequestError, within_deadline};
use ullage_model::Name;

use super::status_writer::StatusWriter;
use crate::{
    input::{Inbox, Input},
    metrics::{Metrics, Outcomes, StatusOutcome},
    writes::{EventType, GroupWrite, PatchOutcome, QueueWrite, WriteResult},
};

#[derive(Clone)]
pub(super) struct ObjectWriter {
    client: Client,
    inbox: Inbox,
    events: StatusWriter,
    metrics: Arc<Metrics>,
}

/// An object as it was read.
struct Target<'a> {
    resource: ApiResource,
    has_status_subresource: bool,
    /// Empty if its kind has none.
    namespace: &'a str,
    name: &'a str,
    uid: &'a str,
    version: &'a Name,
}

impl ObjectWriter {
    pub(super) fn new(client: Client, inbox: Inbox, events: StatusWriter, metrics: Arc<Metrics>) -> Self {
        Self { client, inbox, events, metrics }
    }

    pub(super) fn start_group(&self, GroupWrite { key, group, progress, events }: GroupWrite, term: u64) {
        let writer = self.clone();
        tokio::spawn(async move {
            let target = Target {
                resource: group.kind.resource(),
                has_status_subresource: group.kind.has_status_subresource(),
                namespace: &group.namespace,
                name: &group.name,
                uid: &group.uid,
                version: &group.resource_version,
            };
            let patch = progress.map(|it| json!({"status": group.status_for(&it, jiff::Timestamp::now())}));
            let status = writer.write(&target, patch, events, &writer.metrics.group_writes).await;
            let result = WriteResult::Group { key, version: group.resource_version.clone(), status };
            let _ = writer.inbox.send(Input::Written(term, result)).await;
        });
    }

    pub(super) fn start_queue(&self, QueueWrite { queue, patch, warnings }: QueueWrite, term: u64) {
        let writer = self.clone();
        tokio::spawn(async move {
            let target = Target {
                resource: queue.format.resource(),
                has_status_subresource: queue.format.has_status_subresource(),
                namespace: &queue.namespace,
                name: &queue.name,
                uid: &queue.uid,
                version: &queue.resource_version,
            };
            let events = warnings.into_iter().map(|it| (EventType::Warning, it)).collect();
            let status = writer.write(&target, patch, events, &writer.metrics.queue_writes).await;
            let result = WriteResult::Queue {
                uid: queue.uid.clone(),
                version: queue.resource_version.clone(),
                status,
            };
            let _ = writer.inbox.send(Input::Written(term, result)).await;
        });
    }

    async fn write(
        &self,
        target: &Target<'_>,
        patch: Option<Value>,
        events: Vec<(EventType, Condition)>,
        writes: &Outcomes<StatusOutcome>,
    ) -> Option<PatchOutcome> {
        let Target { resource: ApiResource { api_version, kind, .. }, namespace, name, uid, .. } = target;
        let mut status = None;
        if let Some(patch) = patch {
            let (label, outcome) = match self.patch(target, patch).await {
                Ok(()) => (StatusOutcome::Written, PatchOutcome::Written),
                Err(error) if matches!(error.code(), Some(404 | 409)) => {
                    (StatusOutcome::Outdated, PatchOutcome::Outdated)
                }
                Err(error) => {
                    let error = ullage_mesh::clip(&error.to_string());
                    tracing::warn!(
                        api_version,
                        namespace,
                        name,
                        error,
                        "cannot write the status of this {kind}"
                    );
                    (StatusOutcome::Failed, PatchOutcome::Failed)
                }
            };
            writes.count(label);
            status = Some(outcome);
        }
        let about = Reference { api_version, kind, namespace, name, uid };
        for (kind, event) in events {
            self.events.record_event(about, kind, &event.reason, &event.message).await;
        }
        status
    }

    /// Some releases of each CRD have a status subresource, and some have none. The usual way is tried first.
    async fn patch(&self, target: &Target<'_>, mut patch: Value) -> Result<(), RequestError> {
        let api: Api<DynamicObject> = match target.namespace {
            "" => Api::all_with(self.client.clone(), &target.resource),
            namespace => Api::namespaced_with(self.client.clone(), namespace, &target.resource),
        };
        // The version keeps a leader that has frozen from writing over its successor.
        patch["metadata"]["resourceVersion"] = json!(target.version);
        let (patch, params) = (Patch::Merge(patch), PatchParams::default());
        let on_object = || within_deadline(api.patch(target.name, &params, &patch));
        let on_status = || within_deadline(api.patch_status(target.name, &params, &patch));
        if !target.has_status_subresource {
            let is_ignored = on_object().await?.metadata.resource_version.as_deref() == Some(target.version);
            return if is_ignored { on_status().await.map(drop) } else { Ok(()) };
        }
        match on_status().await {
            Err(error) if error.code() == Some(404) => on_object().await.map(drop),
            result => result.map(drop),
        }
    }
}
