//! Writes PodGroups' status and events.

use kube::{
    Api,
    api::{DynamicObject, Patch, PatchParams},
};
use serde_json::json;
use ullage_k8s::{
    Reference, RequestError,
    group::{Dialect, PodGroup, Progress},
    within_deadline,
};

use super::StatusWriter;
use crate::{
    actor::Input,
    state::{GroupResult, GroupWrite, PatchOutcome},
};

impl StatusWriter {
    pub(crate) fn write_group(&self, GroupWrite { key, group, progress, events, term }: GroupWrite) {
        let status_writer = self.clone();
        tokio::spawn(async move {
            let status = match &progress {
                Some(progress) => Some(status_writer.write_status(&group, progress).await),
                None => None,
            };
            let api_version = group.dialect.resource().api_version;
            let PodGroup { namespace, name, uid, .. } = &*group;
            let about = Reference { api_version: &api_version, kind: "PodGroup", namespace, name, uid };
            for (kind, event) in events {
                status_writer.record_about(about, kind, &event.reason, &event.message).await;
            }
            let result = GroupResult { key, version: group.resource_version.clone(), status, term };
            let _ = status_writer.inbox.send(Input::GroupWritten(result)).await;
        });
    }

    async fn write_status(&self, group: &PodGroup, progress: &Progress) -> PatchOutcome {
        let (label, outcome) = match self.patch_group(group, progress).await {
            Ok(()) => ("written", PatchOutcome::Written),
            Err(error) if matches!(error.code(), Some(404 | 409)) => ("overtaken", PatchOutcome::Outdated),
            Err(error) => {
                let (namespace, error) = (group.namespace.as_str(), ullage_mesh::clip(&error.to_string()));
                tracing::warn!(namespace, %group, error, "cannot write a group's status");
                ("failed", PatchOutcome::Failed)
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
            &group.dialect.resource(),
        );
        let status = group.status_for(progress, jiff::Timestamp::now());
        // The version keeps a leader that has frozen from writing over its successor.
        let patch =
            Patch::Merge(json!({"metadata": {"resourceVersion": group.resource_version}, "status": status}));
        let params = PatchParams::default();
        let on_object = || within_deadline(api.patch(&group.name, &params, &patch));
        let on_status = || within_deadline(api.patch_status(&group.name, &params, &patch));
        if group.dialect == Dialect::Volcano {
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
