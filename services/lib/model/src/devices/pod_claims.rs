//! What a member asks for, and what an assumed pod has been given. Both travel in [derived labels](derived_labels).

use serde::{Deserialize, Serialize};

use super::AllocatedDevice;
use crate::{Labels, Name, derived_labels};

/// The devices that a pending pod needs. Replicas that each have a claim of one template have equal ones.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct PodClaims {
    /// For each ResourceClaim: the [id of its spec](super::ClaimSpec::id), and its `NAMESPACE/NAME` if it is allocated or
    /// other pods have it too.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<(u64, Option<Name>)>,
    /// Each extended resource that a DeviceClass can serve, with the devices that the containers need together.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub extended: Vec<(Name, u32)>,
    /// Each request passes over this many of its alternatives, but never its last.
    #[serde(skip_serializing_if = "is_zero")]
    pub skipped_alternatives: usize,
}

/// The devices for one claim of a pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClaimAllocation {
    /// The claim's `NAMESPACE/NAME`, or a made-up key if [`PodClaims`] has none.
    pub key: Name,
    /// The devices. Those for an extended resource have [a made-up request](super::DeviceRequest::name_for).
    pub devices: Vec<AllocatedDevice>,
}

impl PodClaims {
    /// What a member with these labels needs, if it needs any device.
    pub fn of(labels: &Labels) -> Option<Self> {
        serde_json::from_str(labels.get(derived_labels::CLAIMS)?).ok()
    }

    /// The label for a member.
    pub fn to_label(&self) -> (Name, Name) {
        label(derived_labels::CLAIMS, self)
    }
}

impl ClaimAllocation {
    /// What a pod with these labels has been given in a dry run or a nomination: an allocation for each of its claims in
    /// order, and a last one if devices serve its extended resources.
    pub fn all_of(labels: &Labels) -> Vec<Self> {
        labels
            .get(derived_labels::DEVICES)
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default()
    }

    pub(crate) fn to_label(all: &[Self]) -> (Name, Name) {
        label(derived_labels::DEVICES, &all)
    }
}

fn label(key: &'static str, value: &impl Serialize) -> (Name, Name) {
    (Name::new_static(key), serde_json::to_string(value).unwrap_or_default().into())
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}
