//! The writes that more than one service makes.

use kube::Client;
use serde_json::{Value, json};

use crate::{RequestError, within_deadline};

/// Names a pod to the API server. A later pod of the same name is another.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct PodId<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub uid: &'a str,
}

impl PodId<'_> {
    /// As an event's `involvedObject`.
    pub fn reference(self) -> Value {
        json!({"apiVersion": "v1", "kind": "Pod", "namespace": self.namespace, "name": self.name, "uid": self.uid})
    }

    /// Asks the Eviction API. It answers 404 or 409 if this pod has gone.
    pub async fn evict(self, client: &Client, is_dry_run: bool) -> Result<(), RequestError> {
        let Self { namespace, name, uid } = self;
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name},
            "deleteOptions": {"preconditions": {"uid": uid}},
        });
        let query = if is_dry_run { "?dryRun=All" } else { "" };
        post(client, &format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction{query}"), &eviction).await
    }
}

/// Creates an Event of `kind` Normal or Warning, `about` an object's reference.
pub async fn record_event(
    client: &Client,
    about: &Value,
    kind: &str,
    reason: &str,
    message: &str,
) -> Result<(), RequestError> {
    const COMPONENT: &str = "ullage";
    let now = format!("{:.0}", jiff::Timestamp::now());
    let [namespace, uid] = ["namespace", "uid"].map(|key| about[key].as_str().unwrap_or_default());
    let event = json!({
        "metadata": {"name": format!("{uid}.{:016x}", fastrand::u64(..))},
        "involvedObject": about,
        "type": kind,
        "reason": reason,
        "message": message,
        "source": {"component": COMPONENT},
        "reportingComponent": COMPONENT,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    post(client, &format!("/api/v1/namespaces/{namespace}/events"), &event).await
}

async fn post(client: &Client, path: &str, body: &Value) -> Result<(), RequestError> {
    let request = http::Request::post(path).header("content-type", "application/json");
    let request = request.body(body.to_string().into_bytes()).map_err(kube::Error::HttpError)?;
    within_deadline(client.request_text(request)).await.map(drop)
}
