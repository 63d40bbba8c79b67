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
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Budget {
    /// `NAMESPACE/NAME`.
    pub key: Name,
    /// `None` if the budget has no selector, and so covers no pod.
    pub model: Option<ullage_model::Budget>,
    /// The Eviction API now lets a pod that is not Ready go without using this budget.
    pub exempts_unready: bool,
}

fields! {
    pub struct Spec {
        selector: Option<RawLabelSelector>,
        unhealthy_pod_eviction_policy: Option<Name>,
    }
    pub struct Status {
        observed_generation: i64,
        disruptions_allowed: u32,
        current_healthy: i32,
        desired_healthy: i32,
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
        let exempts_unready = match spec.unhealthy_pod_eviction_policy.as_deref() {
            Some("AlwaysAllow") => true,
            None | Some("IfHealthyBudget") => {
                status.desired_healthy > 0 && status.current_healthy >= status.desired_healthy
            }
            Some(_) => false,
        };
        Ok(Self { key: Self::key(&metadata), model, exempts_unready })
    }
}
