//! Namespaces, whose labels pod affinity can select.

use kube::api::ApiResource;
use serde::de::IgnoredAny;
use ullage_model::{Labels, Name};

use crate::{
    Decode, Kind, Object,
    object::{labels_of, name_of},
};

/// A Namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Namespace {
    /// The namespace's name.
    pub name: Name,
    /// The namespace's labels.
    pub labels: Labels,
}

impl Kind for Namespace {
    fn resource() -> ApiResource {
        ApiResource::erase::<k8s_openapi::api::core::v1::Namespace>(&())
    }
}

impl Decode for Namespace {
    type Spec = IgnoredAny;
    type Status = IgnoredAny;

    fn decode(Object { metadata, .. }: Object<IgnoredAny, IgnoredAny>) -> Result<Self, String> {
        Ok(Self { name: name_of(&metadata.name), labels: labels_of(&metadata) })
    }
}
