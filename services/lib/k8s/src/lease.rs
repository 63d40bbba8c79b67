//! Leases.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1 as coordination;
use kube::api::ApiResource;
use serde::de::IgnoredAny;
use ullage_model::Name;

use crate::{Decode, Kind, Object, object::name_of};

/// The fields of a Lease that Ullage reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    /// The Lease's name.
    pub name: Name,
    /// When the Lease was last renewed, by its holder's clock.
    pub renewed: Option<Timestamp>,
    /// How long a renewal lasts.
    pub duration: Duration,
}

impl Lease {
    /// The name of the Lease by which caches elect their leader.
    pub const OF_CACHES: &str = "ullage-cache";
}

impl Kind for Lease {
    fn resource() -> ApiResource {
        ApiResource::erase::<coordination::Lease>(&())
    }
}

impl Decode for Lease {
    type Spec = coordination::LeaseSpec;
    type Status = IgnoredAny;

    fn decode(Object { metadata, spec, .. }: Object<Self::Spec, IgnoredAny>) -> Result<Self, String> {
        let seconds = spec.lease_duration_seconds.and_then(|seconds| seconds.try_into().ok()).unwrap_or(0);
        Ok(Self {
            name: name_of(&metadata.name),
            renewed: spec.renew_time.map(|time| time.0),
            duration: Duration::from_secs(seconds),
        })
    }
}
