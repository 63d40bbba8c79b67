//! PodDisruptionBudgets.

use kube::api::{ApiResource, ObjectMeta};
use serde::Deserialize;
use ullage_model::Name;

use crate::{
    Decode, Kind, Object,
    object::namespaced_key,
    raw::{RawLabelSelector, fields},
};

/// A PodDisruptionBudget.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Budget {
    /// `NAMESPACE/NAME`.
    pub key: Name,
    /// `None` if the budget has no selector, and so covers no pod.
    pub model: Option<ullage_model::Budget>,
}

fields! {
    pub struct Spec {
        selector: Option<RawLabelSelector>,
    }
    pub struct Status {
        observed_generation: i64,
        disruptions_allowed: u32,
    }
}

impl Kind for Budget {
    fn resource() -> ApiResource {
        ApiResource::erase::<k8s_openapi::api::policy::v1::PodDisruptionBudget>(&())
    }
}

impl Decode for Budget {
    type Spec = Spec;
    type Status = Status;

    fn key(metadata: &ObjectMeta) -> Name {
        namespaced_key(metadata)
    }

    fn decode(Object { metadata, spec, status }: Object<Spec, Status>) -> Result<Self, String> {
        // The Eviction API allows nothing until the status is for the present spec.
        let is_current = status.observed_generation >= metadata.generation.unwrap_or(0);
        let allowed = if is_current { status.disruptions_allowed } else { 0 };
        let model =
            spec.selector.map(|selector| ullage_model::Budget { selector: selector.model(), allowed });
        Ok(Self { key: Self::key(&metadata), model })
    }
}
