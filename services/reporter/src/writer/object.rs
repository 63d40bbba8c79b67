//! One object in the API server. Every write is a merge patch on the version that was read, so nothing that
//! another writer has done in between is lost.

use std::{collections::VecDeque, sync::Arc};

use kube::{
    Client, Resource,
    api::{DynamicObject, GetParams, Patch, PatchParams, PostParams},
    core::Request,
};
use serde_json::{Value, json};
use ullage_k8s::{RequestError, annotations, within_deadline};
use ullage_mesh::Span;
use ullage_model::Name;

use crate::{
    FIELD_MANAGER,
    desired::{self, Ownership},
    json::{merge_patch, set},
    owner::Owner,
    registry::{Merged, Reporter},
};

/// More than the writes of one round, whose events the watch has yet to deliver.
const VERSIONS_KEPT: usize = 16;

/// Reads and writes one object, and caches its last known content.
pub(super) struct Object {
    client: Client,
    request: Request,
    reporter: Arc<Reporter>,
    name: Name,
    /// The object in the API server, or `null` if there is none. `None` when it has to be read again.
    stored: Option<Value>,
    /// The versions that `stored` has had.
    versions: VecDeque<String>,
    /// The ownership as of the last write, in case someone removes the annotation from the object.
    owned: Ownership,
}

/// The two requests that make up a write.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Main,
    Status,
}

impl Object {
    pub(super) fn new(client: Client, reporter: Arc<Reporter>, name: Name) -> Self {
        let request = Request::new(DynamicObject::url_path(&reporter.resource, None));
        Self {
            client,
            request,
            reporter,
            name,
            stored: None,
            versions: VecDeque::new(),
            owned: Ownership::default(),
        }
    }

    /// Whether this version is one that has been read or written here.
    pub(super) fn has_seen(&self, version: &str) -> bool {
        self.versions.iter().any(|seen| seen == version)
    }

    pub(super) fn invalidate(&mut self) {
        self.stored = None;
    }

    /// Applies `merged` to the object. Returns whether that needed a write.
    pub(super) async fn write(
        &mut self,
        merged: &Merged,
        owner: &Owner,
        parent_span: &Span,
    ) -> Result<bool, RequestError> {
        let stored = self.read().await?;
        let Some((mut desired, interim)) = self.plan(&stored, merged, owner) else { return Ok(false) };
        if [Part::Main, Part::Status].into_iter().all(|part| patch_for(part, &stored, &desired).is_none()) {
            self.owned = Ownership::of(&desired);
            return Ok(false);
        }
        let span = parent_span.child("reporter.write");
        span.set("k8s.node.name", || self.name.to_string());
        span.set("ullage.kind", || self.reporter.resource.kind.clone());
        let writing = async {
            self.put(Part::Main, &interim).await?;
            self.put(Part::Status, &desired).await?;
            // A status write cannot carry an annotation, so a trace costs one more write. Only sampled traces get it.
            let ownership = Ownership::of(&desired);
            desired = self.read().await?;
            ownership.annotate(&mut desired);
            if span.is_sampled() && self.reporter.is_read_by_cache {
                set(
                    &mut desired,
                    &["metadata", "annotations", annotations::TRACEPARENT],
                    span.traceparent().into(),
                );
            }
            self.put(Part::Main, &desired).await?;
            tracing::debug!(kind = self.reporter.resource.kind, "wrote the report");
            Ok(true)
        };
        span.around(writing).await.inspect_err(|error: &RequestError| span.fail(&error.to_string()))
    }

    /// Asks whether the API server would accept `merged`, and changes nothing.
    pub(super) async fn dry_run(&mut self, merged: &Merged, owner: &Owner) -> Result<(), RequestError> {
        let stored = self.read().await?;
        let Some((desired, interim)) = self.plan(&stored, merged, owner) else { return Ok(()) };
        self.send(Part::Main, &stored, &interim, true).await?;
        if !stored.is_null() {
            self.send(Part::Status, &stored, &desired, true).await?;
        }
        Ok(())
    }

    /// The desired object, and an interim one to write first, which still owns the status fields that are about to be
    /// cleared. `None` if the reporter has no reason to write the object.
    fn plan(&self, stored: &Value, merged: &Merged, owner: &Owner) -> Option<(Value, Value)> {
        let owned =
            if stored.is_null() { Ownership::default() } else { Ownership::of(stored).union(&self.owned) };
        if merged.is_empty() && owned.is_empty() && !self.reporter.is_read_by_cache {
            return None;
        }
        let resource = &self.reporter.resource;
        let blank = json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": {"name": self.name}});
        let desired = desired::object(
            &self.reporter,
            if stored.is_null() { &blank } else { stored },
            merged,
            &owned,
            owner,
        );
        let mut interim = desired.clone();
        Ownership::of(&desired).union(&owned.in_status()).annotate(&mut interim);
        Some((desired, interim))
    }

    async fn read(&mut self) -> Result<Value, RequestError> {
        if let Some(stored) = &self.stored {
            return Ok(stored.clone());
        }
        let stored = match self.call(self.request.get(&self.name, &GetParams::default())).await {
            Err(error) if error.code() == Some(404) => Value::Null,
            other => other?,
        };
        Ok(self.keep(stored).clone())
    }

    fn keep(&mut self, mut stored: Value) -> &Value {
        let version =
            stored["metadata"]["resourceVersion"].as_str().filter(|version| !self.has_seen(version));
        self.versions.extend(version.map(String::from));
        self.versions.drain(..self.versions.len().saturating_sub(VERSIONS_KEPT));
        set(&mut stored, &["metadata", "managedFields"], Value::Null);
        self.stored.insert(stored)
    }

    async fn put(&mut self, part: Part, desired: &Value) -> Result<(), RequestError> {
        let stored = self.read().await?;
        // A write that fails may still have been applied.
        self.invalidate();
        let written = self.send(part, &stored, desired, false).await?.unwrap_or(stored);
        self.owned = Ownership::of(&written);
        self.keep(written);
        Ok(())
    }

    /// The object afterwards, or `None` if there was nothing to send.
    async fn send(
        &self,
        part: Part,
        stored: &Value,
        desired: &Value,
        dry_run: bool,
    ) -> Result<Option<Value>, RequestError> {
        let Some(mut body) = patch_for(part, stored, desired) else { return Ok(None) };
        let field_manager = Some(FIELD_MANAGER.into());
        let request = if stored.is_null() {
            self.request.create(&PostParams { dry_run, field_manager }, body.to_string().into())
        } else {
            set(&mut body, &["metadata", "resourceVersion"], stored["metadata"]["resourceVersion"].clone());
            let params = PatchParams { dry_run, field_manager, ..Default::default() };
            let patch = Patch::Merge(body);
            match part {
                Part::Main => self.request.patch(&self.name, &params, &patch),
                Part::Status => self.request.patch_subresource("status", &self.name, &params, &patch),
            }
        };
        self.call(request).await.map(Some)
    }

    async fn call(
        &self,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<Value, RequestError> {
        within_deadline(async { self.client.request(request.map_err(kube::Error::BuildRequest)?).await })
            .await
    }
}

fn patch_for(part: Part, stored: &Value, desired: &Value) -> Option<Value> {
    let [stored, desired] = [stored, desired].map(|object| match part {
        Part::Status => json!({"status": object["status"]}),
        Part::Main => {
            let mut rest = object.clone();
            set(&mut rest, &["status"], Value::Null);
            rest
        }
    });
    merge_patch(&stored, &desired)
}
