//! DeviceClasses, what ResourceClaims ask for, and what they are given.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde::{Deserialize, Serialize};

use super::{Device, DeviceSelector};
use crate::{Name, NodeSelector, Resources, Toleration, shared::pooled};

/// Stands for the users of a claim once they have all gone, until Kubernetes clears its allocation.
pub const DEPARTED_USERS: &str = "departed";

/// A DeviceClass.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceClass {
    /// A device must match all of these.
    pub selectors: Vec<DeviceSelector>,
    /// `extendedResourceName`. Empty if it has none.
    pub extended_resource: Name,
    /// When the class was created, in Unix seconds. The newest class of an extended resource serves it.
    pub created: i64,
}

impl DeviceClass {
    /// Whether every selector matches. One that fails on the device does not.
    pub fn matches(&self, device: &Device) -> bool {
        self.selectors.iter().all(|selector| selector.matches(device) == Ok(true))
    }
}

/// What a ResourceClaim asks for, without its configuration.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ClaimSpec {
    /// The requests in order. The alternatives of one follow each other, and are named `REQUEST/ALTERNATIVE`.
    pub requests: Vec<DeviceRequest>,
    /// The constraints across requests.
    pub constraints: Vec<DeviceConstraint>,
}

pooled!(ClaimSpec);

/// An exact request, or one alternative of `firstAvailable`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DeviceRequest {
    /// The name that an allocation has for it.
    pub name: Name,
    /// The DeviceClass.
    pub class: Name,
    /// A device must match all of these, after the class's.
    pub selectors: Vec<DeviceSelector>,
    /// How many devices. Zero is the mode `All`.
    pub count: u32,
    /// `adminAccess`.
    pub is_admin: bool,
    /// The device taints that it tolerates.
    pub tolerations: Vec<Toleration>,
    /// `capacity.requests`, in thousandths.
    pub capacity: Resources,
}

/// A `matchAttribute` or a `distinctAttribute`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DeviceConstraint {
    /// The requests that it covers. Empty is all.
    pub requests: Vec<Name>,
    /// The attribute's name.
    pub attribute: Name,
    /// The devices' values must all differ, instead of being the same.
    pub is_distinct: bool,
}

/// A ResourceClaim that has devices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AllocatedClaim {
    /// The allocation's results.
    pub devices: Vec<AllocatedDevice>,
    /// The nodes that can use the devices. `None` is all nodes.
    pub node_selector: Option<NodeSelector>,
    /// The UIDs in `reservedFor`, or [`DEPARTED_USERS`]. The first is charged for the devices.
    pub users: Vec<Name>,
}

/// One result of an allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AllocatedDevice {
    /// The [request's name](DeviceRequest::name).
    pub request: Name,
    /// The request's DeviceClass.
    pub class: Name,
    /// The [device's id](Device::id).
    pub device: Name,
    /// With `adminAccess` the device stays free for others.
    pub is_admin: bool,
    /// For a share: what it takes of each capacity, in thousandths.
    #[serde(with = "amounts")]
    pub consumed: Option<Resources>,
}

impl ClaimSpec {
    /// Names the spec in [`PodClaims`](super::PodClaims). Equal specs have the same id.
    pub fn id(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(self)
    }

    /// Each request's alternatives. An exact request has one.
    pub fn alternatives(&self) -> impl Iterator<Item = &[DeviceRequest]> {
        self.requests.chunk_by(|a, b| a.parent() == b.parent())
    }
}

impl DeviceRequest {
    /// The name of the request that stands for a pod's extended resource. A slash would make it an alternative.
    pub fn name_for(extended_resource: &str) -> Name {
        extended_resource.replace('/', ":").into()
    }

    /// The name of the request that this is an alternative of, or else its own.
    pub fn parent(&self) -> &str {
        self.name.split_once('/').map_or(&self.name, |(parent, _)| parent)
    }
}

impl DeviceConstraint {
    pub(super) fn covers(&self, request: &DeviceRequest) -> bool {
        self.requests.is_empty()
            || self.requests.iter().any(|it| *it == request.name || it == request.parent())
    }
}

mod amounts {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::{Name, Resources};

    pub(super) fn serialize<S: Serializer>(amounts: &Option<Resources>, to: S) -> Result<S::Ok, S::Error> {
        amounts.as_ref().map(|it| Vec::from_iter(it.iter())).serialize(to)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Resources>, D::Error> {
        Ok(Option::<Vec<(Name, i64)>>::deserialize(from)?.map(Resources::from_iter))
    }
}
