//! Binding and evicting pods, and recording events.

use std::{collections::BTreeMap, time::Duration};

use http::{HeaderValue, header::CONTENT_TYPE};
use kube::{
    Client,
    api::{DeleteParams, Preconditions},
};
use serde::Serialize;
use serde_json::json;

use crate::{RequestError, binding, within_deadline};

/// Identifies a pod to the API server. The UID tells it from a later pod of the same name.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct PodId<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub uid: &'a str,
}

/// What an event is about.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs)]
pub struct Reference<'a> {
    pub api_version: &'a str,
    pub kind: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    pub uid: &'a str,
}

// There is an event for every pod, so events are serialized from this struct, with no `Value` in between.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Event<'a> {
    metadata: Named<'a>,
    involved_object: Reference<'a>,
    r#type: &'a str,
    reason: &'a str,
    message: &'a str,
    source: Source,
    reporting_component: &'a str,
    first_timestamp: &'a str,
    last_timestamp: &'a str,
    count: u8,
}

#[derive(Serialize)]
struct Named<'a> {
    name: &'a str,
}

#[derive(Serialize)]
struct Source {
    component: &'static str,
}

impl<'a> PodId<'a> {
    /// The pod as an event's `involvedObject`.
    pub fn reference(self) -> Reference<'a> {
        let Self { namespace, name, uid } = self;
        Reference { api_version: "v1", kind: "Pod", namespace, name, uid }
    }

    /// Binds the pod, unless another pod has its name by now. An empty UID stands for any pod of that name.
    ///
    /// The API server gives up after `timeout`.
    pub async fn bind(
        self,
        client: &Client,
        node: &str,
        annotations: BTreeMap<String, String>,
        timeout: Duration,
    ) -> Result<(), RequestError> {
        let Self { namespace, name, uid } = self;
        let millis = timeout.as_millis().max(1);
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/binding?timeout={millis}ms");
        post(client, path, binding::CONTENT_TYPE, binding::encode(name, uid, node, annotations)).await
    }

    /// Evicts the pod through the Eviction API, which fails if [this pod is gone](RequestError::is_object_gone).
    pub async fn evict(self, client: &Client, is_dry_run: bool) -> Result<(), RequestError> {
        let Self { namespace, name, uid } = self;
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name},
            "deleteOptions": {"preconditions": {"uid": uid}},
        });
        let query = if is_dry_run { "?dryRun=All" } else { "" };
        post_json(client, format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction{query}"), &eviction)
            .await
    }

    /// Like [`evict`](Self::evict), but deletes the pod whatever its disruption budgets allow.
    pub async fn delete(self, client: &Client, is_dry_run: bool) -> Result<(), RequestError> {
        let Self { namespace, name, uid } = self;
        let preconditions = Some(Preconditions { uid: Some(uid.into()), resource_version: None });
        let params = DeleteParams { dry_run: is_dry_run, preconditions, ..DeleteParams::default() };
        let request = kube::core::Request::new(format!("/api/v1/namespaces/{namespace}/pods"));
        let request = request.delete(name, &params).map_err(kube::Error::BuildRequest)?;
        within_deadline(client.request_text(request)).await.map(drop)
    }
}

/// Creates an Event of `kind` Normal or Warning.
pub async fn record_event(
    client: &Client,
    about: Reference<'_>,
    kind: &str,
    reason: &str,
    message: &str,
) -> Result<(), RequestError> {
    const COMPONENT: &str = "ullage";
    let now = format!("{:.0}", jiff::Timestamp::now());
    let name = format!("{}.{:016x}", about.uid, fastrand::u64(..));
    let event = Event {
        metadata: Named { name: &name },
        involved_object: about,
        r#type: kind,
        reason,
        message,
        source: Source { component: COMPONENT },
        reporting_component: COMPONENT,
        first_timestamp: &now,
        last_timestamp: &now,
        count: 1,
    };
    // The API server wants the events of an object that is in no namespace to be in this one.
    let namespace = if about.namespace.is_empty() { "default" } else { about.namespace };
    post_json(client, format!("/api/v1/namespaces/{namespace}/events"), &event).await
}

async fn post_json(client: &Client, path: String, body: &impl Serialize) -> Result<(), RequestError> {
    let body = serde_json::to_vec(body).map_err(kube::Error::SerdeError)?;
    post(client, path, "application/json", body).await
}

/// The request has no `Accept` header, so the response is JSON whatever the content type.
async fn post(
    client: &Client,
    path: String,
    content_type: &'static str,
    body: Vec<u8>,
) -> Result<(), RequestError> {
    let request = http::Request::post(path).header(CONTENT_TYPE, HeaderValue::from_static(content_type));
    within_deadline(client.request_text(request.body(body).map_err(kube::Error::HttpError)?)).await.map(drop)
}
