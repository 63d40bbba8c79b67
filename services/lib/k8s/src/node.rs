//! Nodes.

use kube::api::ApiResource;
use serde::Deserialize;
use ullage_model::{Name, Resources, Taint, TaintEffect};

use crate::{
    Decode, Kind, Object,
    object::{ResourceList, labels_of, name_of},
};

/// A Node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// The Node's UID.
    pub uid: Name,
    /// The Node's `status.capacity`.
    pub capacity: Resources,
    /// The fields that matter for scheduling.
    pub model: ullage_model::Node,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Spec {
    unschedulable: bool,
    taints: Vec<RawTaint>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct RawTaint {
    key: Name,
    value: Name,
    effect: Name,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Status {
    capacity: ResourceList,
    allocatable: ResourceList,
}

/// An effect from a newer Kubernetes is treated as `NoSchedule`.
pub(crate) fn taint_effect(effect: &str) -> TaintEffect {
    match effect {
        "PreferNoSchedule" => TaintEffect::PreferNoSchedule,
        "NoExecute" => TaintEffect::NoExecute,
        _ => TaintEffect::NoSchedule,
    }
}

impl Kind for Node {
    fn resource() -> ApiResource {
        ApiResource::erase::<k8s_openapi::api::core::v1::Node>(&())
    }
}

impl Decode for Node {
    type Spec = Spec;
    type Status = Status;

    fn decode(Object { metadata, spec, status }: Object<Spec, Status>) -> Result<Self, String> {
        let taint =
            |raw: RawTaint| Taint { effect: taint_effect(&raw.effect), key: raw.key, value: raw.value };
        let model = ullage_model::Node {
            name: name_of(&metadata.name),
            labels: labels_of(&metadata),
            taints: spec.taints.into_iter().map(taint).collect(),
            unschedulable: spec.unschedulable,
            backed_off: false,
            allocatable: status.allocatable.amounts().shared(),
            attach_limits: Resources::default(),
        };
        Ok(Self { uid: name_of(&metadata.uid), capacity: status.capacity.amounts(), model })
    }
}
