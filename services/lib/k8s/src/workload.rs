//! The owners from which Volcano's controller takes the minimum of the PodGroup that it makes for their pods.

use k8s_openapi::api::apps::v1 as apps;
use kube::api::{ApiResource, ObjectMeta};
use serde::de::IgnoredAny;
use ullage_model::Name;

use crate::{Decode, Kind, Object, object::name_of};

/// The kinds of owner that Volcano's controller reads. The last is decoded as a [`Job`](crate::Job).
pub const WORKLOAD_KINDS: [&str; 4] = ["ReplicaSet", "StatefulSet", "DaemonSet", "Job"];
const MINIMUM: &str = "scheduling.volcano.sh/group-min-member";

/// An object of the kind at this index in [`WORKLOAD_KINDS`]. A Deployment's ReplicaSets have its annotations.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Workload<const INDEX: usize> {
    /// The workload's UID, which is its key.
    pub uid: Name,
    /// The workload asks for a minimum above 1.
    pub is_gang: bool,
}

impl<const INDEX: usize> Kind for Workload<INDEX> {
    fn resource() -> ApiResource {
        match WORKLOAD_KINDS[INDEX] {
            "ReplicaSet" => ApiResource::erase::<apps::ReplicaSet>(&()),
            "StatefulSet" => ApiResource::erase::<apps::StatefulSet>(&()),
            _ => ApiResource::erase::<apps::DaemonSet>(&()),
        }
    }
}

impl<const INDEX: usize> Decode for Workload<INDEX> {
    type Spec = IgnoredAny;
    type Status = IgnoredAny;

    fn key(metadata: &ObjectMeta) -> Name {
        name_of(&metadata.uid)
    }

    fn decode(workload: Object<IgnoredAny, IgnoredAny>) -> Result<Self, String> {
        Ok(Self { uid: Self::key(&workload.metadata), is_gang: asks_for_gang(&workload.metadata) })
    }
}

/// Volcano's controller takes any text that is no number for 1.
pub(crate) fn asks_for_gang(metadata: &ObjectMeta) -> bool {
    let minimum = metadata.annotations.as_ref().and_then(|all| all.get(MINIMUM)?.parse::<i32>().ok());
    minimum > Some(1)
}
