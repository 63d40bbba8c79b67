//! Pods.

mod affinity;
mod gang;
mod numa;
mod raw;
#[cfg(test)]
mod tests;
mod unsupported;

use std::sync::Arc;

use kube::api::{ApiResource, ObjectMeta};
use serde::Deserialize;
use ullage_model::{Labels, LifetimeClass, Name, SchedulingSpec, Shared, Zones};

pub use self::{gang::GangTerms, numa::zones_annotation};
use crate::{
    Decode, Kind, Object, annotations,
    object::{labels_of, name_of},
};

type Raw = Object<raw::Spec, raw::Status>;

/// A Pod.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    /// Its UID, which is its key: a name may be used again.
    pub uid: Name,
    /// Its namespace.
    pub namespace: Name,
    /// Its name.
    pub name: Name,
    /// The object's version.
    pub resource_version: Name,
    /// When it was created, in Unix seconds.
    pub created: i64,
    /// Its priority.
    pub priority: i32,
    /// The scheduler that it asks for.
    pub scheduler_name: Name,
    /// The node that it is bound to.
    pub node: Option<Name>,
    /// Its phase.
    pub phase: Phase,
    /// It is being deleted.
    pub terminating: bool,
    /// It has scheduling gates.
    pub gated: bool,
    /// Its labels.
    pub labels: Arc<Labels>,
    /// Its `preemptionPolicy` is not `Never`.
    pub may_preempt: bool,
    /// It is a driver or a head.
    pub is_head: bool,
    /// Its `nominatedNodeName`.
    pub nominated: Option<Name>,
    /// Its PersistentVolumeClaims.
    pub claims: Vec<ClaimRef>,
    /// The NUMA zones that the leader which bound it predicted.
    pub zones: Zones,
    /// A DaemonSet owns it.
    pub is_daemon: bool,
    /// How long it will stay on its node.
    pub tenure: LifetimeClass,
    /// Its class, which decides where its cgroup is.
    pub qos_class: QosClass,
    /// For a mirror pod, the UID that the kubelet knows the static pod by.
    pub static_uid: Option<Name>,
    /// What it needs of a node.
    pub template: Arc<SchedulingSpec>,
    /// Its group's name.
    pub group: Option<Name>,
    /// What it says about its group, if it has one and says it properly.
    pub gang_terms: Option<Box<GangTerms>>,
    /// Why it cannot be scheduled whatever the cluster's state.
    pub obstacle: Option<Obstacle>,
    /// Its `PodScheduled` condition, while that is false.
    pub unscheduled: Option<Condition>,
    /// The term of the leader that bound it.
    pub term: Option<u64>,
    /// The UID of the next pod in the commit that bound it.
    pub next_in_commit: Option<Name>,
    /// Its `DisruptionTarget` condition, while that is true.
    pub disruption: Option<Condition>,
    /// Its kubelet refused to run it.
    pub rejected: bool,
}

/// A claim that a pod names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimRef {
    /// `NAMESPACE/NAME`.
    pub key: Name,
    /// It is made for this pod, and must be owned by it.
    pub is_ephemeral: bool,
}

/// A pod's phase.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[allow(missing_docs)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    #[serde(other)]
    Unknown,
}

impl Phase {
    /// The pod has finished, and takes no room.
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

/// Kubernetes' quality-of-service class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[allow(missing_docs)]
pub enum QosClass {
    Guaranteed,
    Burstable,
    #[default]
    #[serde(other)]
    BestEffort,
}

/// Why a pod or a group cannot be scheduled whatever the cluster's state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// It has this hard constraint, which Ullage does not implement and must not ignore.
    Unsupported(Name),
    /// What it says about its gang is wrong in this way.
    InvalidGroup(String),
}

/// The reason and message of a pod condition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    /// One word, for programs.
    pub reason: Name,
    /// For people.
    pub message: Name,
}

impl Condition {
    /// Whether the two differ in nothing but their numbers.
    pub fn is_like(&self, other: &Self) -> bool {
        fn words(condition: &Condition) -> impl Iterator<Item = char> {
            condition.message.chars().filter(|c| !c.is_ascii_digit())
        }
        self.reason == other.reason && words(self).eq(words(other))
    }
}

impl Kind for Pod {
    fn resource() -> ApiResource {
        ApiResource::erase::<k8s_openapi::api::core::v1::Pod>(&())
    }
}

impl Decode for Pod {
    type Spec = raw::Spec;
    type Status = raw::Status;

    fn key(metadata: &ObjectMeta) -> Name {
        name_of(&metadata.uid)
    }

    fn decode(pod: Raw) -> Result<Self, String> {
        let Object { metadata, spec, status } = &pod;
        let (gang_terms, obstacle) = match gang::terms(&pod) {
            Ok(terms) => (terms.map(Box::new), unsupported::first_in(&pod).map(Obstacle::Unsupported)),
            Err(why) => (None, Some(Obstacle::InvalidGroup(why))),
        };
        let condition = |kind: &str, state: &str| {
            let found = status.conditions.iter().find(|c| c.r#type == kind && c.status == state);
            found.map(|c| Condition { reason: c.reason.clone(), message: c.message.clone() })
        };
        let is_daemon = metadata.owner_references.iter().flatten().any(|owner| owner.kind == "DaemonSet");
        let static_uid = pod.annotation("kubernetes.io/config.mirror").map(Name::from);
        let tenure = match spec.restart_policy.as_str() {
            _ if is_daemon || static_uid.is_some() => LifetimeClass::Resident,
            "Never" | "OnFailure" => LifetimeClass::Batch,
            _ => LifetimeClass::Service,
        };
        let labels = labels_of(metadata);
        Ok(Self {
            template: Arc::new(raw::scheduling_spec(&pod, &labels)).shared(),
            labels: Arc::new(labels).shared(),
            may_preempt: spec.preemption_policy != "Never",
            is_head: gang::is_head(&pod),
            nominated: Some(status.nominated_node_name.clone()).filter(|name| !name.is_empty()),
            claims: claims(&pod),
            zones: if spec.node_name.is_empty() { Zones::new() } else { numa::zones(&pod) },
            is_daemon,
            tenure,
            uid: name_of(&metadata.uid),
            namespace: name_of(&metadata.namespace),
            name: name_of(&metadata.name),
            resource_version: name_of(&metadata.resource_version),
            created: metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second()),
            priority: spec.priority,
            scheduler_name: spec.scheduler_name.clone(),
            node: Some(spec.node_name.clone()).filter(|name| !name.is_empty()),
            phase: status.phase,
            terminating: metadata.deletion_timestamp.is_some(),
            gated: !spec.scheduling_gates.is_empty(),
            qos_class: status.qos_class,
            static_uid,
            group: gang::name(&pod),
            gang_terms,
            obstacle,
            term: pod.annotation(annotations::TERM).and_then(|term| term.parse().ok()),
            next_in_commit: pod.annotation(annotations::COMMIT_NEXT).map(Name::from),
            rejected: status.is_rejection(),
            unscheduled: condition("PodScheduled", "False"),
            disruption: condition("DisruptionTarget", "True"),
        })
    }
}

fn claims(pod: &Raw) -> Vec<ClaimRef> {
    let [namespace, name] = [&pod.metadata.namespace, &pod.metadata.name].map(name_of);
    let claim = |volume: &raw::Volume| {
        let key = match (&volume.persistent_volume_claim, volume.ephemeral) {
            (Some(claim), _) => format!("{namespace}/{}", claim.claim_name),
            (None, ephemeral) => ephemeral.map(|_| format!("{namespace}/{name}-{}", volume.name))?,
        };
        Some(ClaimRef { key: key.into(), is_ephemeral: volume.ephemeral.is_some() })
    };
    // The order stays, as it decides which of two claims of one size gets a volume that both could use.
    let mut seen = std::collections::BTreeSet::new();
    pod.spec
        .volumes
        .iter()
        .filter_map(claim)
        .filter(|it| seen.insert((it.key.clone(), it.is_ephemeral)))
        .collect()
}
