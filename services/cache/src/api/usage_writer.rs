//! Reads and writes the ConfigMap that has the queues' usage history.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use ullage_k8s::{Reference, RequestError, within_deadline};
use ullage_mesh::clip;
use ullage_model::Name;

use super::status_writer::StatusWriter;
use crate::{
    input::{Inbox, Input},
    writes::{EventType, UsageRequest, UsageResult, WriteResult},
};

/// The chart's rights name it too.
const NAME: &str = "ullage-queue-usage";
const KEY: &str = "usage.json";

#[derive(Clone)]
pub(super) struct UsageWriter {
    client: Client,
    inbox: Inbox,
    events: StatusWriter,
}

impl UsageWriter {
    pub(super) fn new(client: Client, inbox: Inbox, events: StatusWriter) -> Self {
        Self { client, inbox, events }
    }

    pub(super) fn start(&self, request: UsageRequest, term: u64) {
        let writer = self.clone();
        tokio::spawn(async move {
            let result = match request {
                UsageRequest::Read => writer.read().await,
                UsageRequest::Save { text, version } => writer.save(text, version).await,
                UsageRequest::Warn { uid, message } => return writer.warn(&uid, &message).await,
            };
            let result = result.unwrap_or_else(|error| {
                let error = clip(&error.to_string());
                tracing::warn!(config_map = NAME, error, "cannot read or save the queues' usage history");
                UsageResult::Failed
            });
            let _ = writer.inbox.send(Input::Written(term, WriteResult::Usage(result))).await;
        });
    }

    fn api(&self) -> Api<ConfigMap> {
        Api::default_namespaced(self.client.clone())
    }

    async fn read(&self) -> Result<UsageResult, RequestError> {
        let Some(found) = within_deadline(self.api().get_opt(NAME)).await? else {
            return Ok(UsageResult::Absent);
        };
        Ok(UsageResult::Found {
            uid: found.metadata.uid.unwrap_or_default().into(),
            version: found.metadata.resource_version.unwrap_or_default().into(),
            text: found.data.and_then(|mut data| data.remove(KEY)).unwrap_or_default(),
        })
    }

    /// The version keeps a leader that has frozen from writing over its successor.
    async fn save(&self, text: String, version: Option<Name>) -> Result<UsageResult, RequestError> {
        let metadata = ObjectMeta {
            name: Some(NAME.into()),
            resource_version: version.as_ref().map(Name::to_string),
            ..ObjectMeta::default()
        };
        let object = ConfigMap { metadata, data: Some([(KEY.into(), text)].into()), ..ConfigMap::default() };
        let (api, params) = (self.api(), PostParams::default());
        let saved = match version {
            Some(_) => within_deadline(api.replace(NAME, &params, &object)).await,
            None => within_deadline(api.create(&params, &object)).await,
        };
        match saved {
            Ok(saved) => Ok(UsageResult::Saved(saved.metadata.resource_version.unwrap_or_default().into())),
            Err(error) if matches!(error.code(), Some(404 | 409)) => Ok(UsageResult::Outdated),
            Err(error) => Err(error),
        }
    }

    async fn warn(&self, uid: &str, message: &str) {
        tracing::warn!(config_map = NAME, "{message}");
        let namespace = self.client.default_namespace();
        let about = Reference { api_version: "v1", kind: "ConfigMap", namespace, name: NAME, uid };
        self.events.record_event(about, EventType::Warning, "InvalidUsageHistory", message).await;
    }
}
