//! Writes the CustomNodeResource, by server-side apply, so that other writers' fields survive.

use kube::{
    Api, Client,
    api::{DynamicObject, Patch, PatchParams},
};
use serde_json::{Value, json};
use ullage_k8s::{Kind, RequestError, annotations, cnr, within_deadline};
use ullage_mesh::Span;
use ullage_model::Name;

use super::FIELD_MANAGER;
use crate::fields::Fields;

pub(super) struct CnrWriter {
    api: Api<DynamicObject>,
    name: Name,
    lease: Name,
    /// What the object is known to hold. The API server takes the status in a request of its own.
    spec: Option<(cnr::Spec, Vec<Value>)>,
    status: Option<cnr::Status>,
    /// The version after our last write. The watch's events up to there say nothing new.
    written_version: u64,
}

impl CnrWriter {
    pub(super) fn new(client: &Client, name: Name, lease: Name) -> Self {
        let api = Api::all_with(client.clone(), &cnr::Observed::resource());
        Self { api, name, lease, spec: None, status: None, written_version: 0 }
    }

    /// Notes what someone else has changed or deleted, so that the next write puts it back.
    pub(super) fn observe(&mut self, cnr: Option<&cnr::Observed>) {
        if cnr.is_some_and(|cnr| {
            cnr.resource_version.parse().is_ok_and(|version: u64| version <= self.written_version)
        }) {
            return;
        }
        self.spec.take_if(|(spec, _)| {
            cnr.is_none_or(|cnr| cnr.spec != *spec || cnr.lease.as_ref() != Some(&self.lease))
        });
        self.status.take_if(|status| cnr.is_none_or(|cnr| cnr.status != *status));
    }

    /// Writes the parts that differ, as part of the trace `cause`. Says whether there were any.
    pub(super) async fn write(
        &mut self,
        fields: &Fields,
        owners: &[Value],
        cause: &Span,
    ) -> Result<bool, RequestError> {
        let spec = Some((cnr::Spec { node_resource_properties: fields.properties.clone() }, owners.to_vec()));
        let status = Some(cnr::Status { resources: fields.offer() });
        if (&spec, &status) == (&self.spec, &self.status) {
            return Ok(false);
        }
        let span = cause.child("reporter.write");
        span.set("k8s.node.name", || self.name.to_string());
        let writing = async {
            // A write that fails may have landed, so until one succeeds nothing is known.
            if self.spec != spec {
                self.spec = None;
                let metadata =
                    json!({"annotations": {annotations::LEASE: self.lease}, "ownerReferences": owners});
                self.apply(None, json!({"metadata": metadata, "spec": spec.as_ref().map(|spec| &spec.0)}))
                    .await?;
                self.spec = spec;
            }
            if self.status != status {
                self.status = None;
                self.apply(Some("status"), json!({"status": status})).await?;
                self.status = status;
            }
            tracing::debug!("wrote the report");
            // A status write cannot carry an annotation, so a trace costs one more. Only a sampled one pays.
            if span.is_sampled() {
                let note =
                    json!({"metadata": {"annotations": {annotations::TRACEPARENT: span.traceparent()}}});
                within_deadline(self.api.patch(&self.name, &PatchParams::default(), &Patch::Merge(note)))
                    .await?;
            }
            Ok(true)
        };
        span.around(writing).await.inspect_err(|error: &RequestError| {
            span.fail(&error.to_string());
            if error.code() == Some(404) {
                self.observe(None);
            }
        })
    }

    async fn apply(&mut self, subresource: Option<&str>, mut object: Value) -> Result<(), RequestError> {
        let resource = cnr::Observed::resource();
        (object["apiVersion"], object["kind"]) = (resource.api_version.into(), resource.kind.into());
        object["metadata"]["name"] = self.name.as_str().into();
        // Emptying a part that had fields is refused with 422. Leaving it out removes them.
        if let Some(parts) = object.as_object_mut() {
            parts.retain(|_, part| *part != json!({}));
        }
        let (params, patch) = (PatchParams::apply(FIELD_MANAGER).force(), Patch::Apply(object));
        let written = match subresource {
            Some(subresource) => {
                within_deadline(self.api.patch_subresource(subresource, &self.name, &params, &patch)).await?
            }
            None => within_deadline(self.api.patch(&self.name, &params, &patch)).await?,
        };
        self.written_version =
            written.metadata.resource_version.and_then(|version| version.parse().ok()).unwrap_or(0);
        Ok(())
    }
}
