//! Ullage's own Queue and other projects' queues and quotas, read into one form.

mod crd;
mod elastic_quota;
mod format;
mod kai;
pub(crate) mod names;
mod reader;
mod spec;
mod status;
#[cfg(test)]
mod tests;
mod ullage;
mod volcano;

use std::{collections::BTreeMap, fmt, time::Duration};

use kube::api::{ApiResource, ObjectMeta};
use serde_json::Value;
use ullage_model::{Labels, Name, Resources};

pub(crate) use self::crd::crd;
pub use self::format::QueueFormat;
use crate::{Decode, Kind, Object, object::name_of};

/// The label with which a pod or a PodGroup names one of Ullage's own queues.
pub const QUEUE_LABEL: &str = "ullage.dev/queue";

/// The fields of a queue object that Ullage reads, in any format.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueObject {
    /// The project whose object this is.
    pub format: QueueFormat,
    /// The object's namespace. Empty if its kind has none.
    pub namespace: Name,
    /// The object's name.
    pub name: Name,
    /// The object's UID.
    pub uid: Name,
    /// The object's `resourceVersion`.
    pub resource_version: Name,
    /// When the object was created, in Unix seconds. Of two objects with one [key](Self::key), the older counts.
    pub created: i64,
    /// The queue's spec. If `problem` is set, this has only the fields that could be read.
    pub spec: QueueSpec,
    /// Why the queue takes no pods, with the field's name.
    pub problem: Option<String>,
    /// The object's status, as it is stored.
    pub status: Value,
    /// The annotations that hold a part of the status, by key. Only Koordinator has any.
    pub status_annotations: BTreeMap<String, String>,
}

/// A queue's spec, in one form for every format.
#[derive(Clone, Debug, PartialEq)]
pub struct QueueSpec {
    /// The name of the parent, which is of the same format. `None` at the top of the tree.
    pub parent: Option<Name>,
    /// The object only stands for the root of its project's tree, and is no queue of ours.
    pub is_root: bool,
    /// Lent while idle, and taken back by preemption.
    pub guaranteed: Resources,
    /// Never lent.
    pub reserved: Resources,
    /// A resource that is not listed has no limit. A listed zero allows none.
    pub limit: Resources,
    /// The weight for any resource that `weights` does not list. Finite, and not negative.
    pub weight: f64,
    /// The weights of single resources.
    pub weights: Vec<(Name, f64)>,
    /// A higher tier gets all that it wants of what is left over before a lower one gets any.
    pub tier: i32,
    /// Among siblings of one standing, a higher order is served first.
    pub order: i32,
    /// The only namespaces that may use the queue and those below it. Empty for all.
    pub namespaces: Vec<Name>,
    /// The namespaces whose pods are in the queue if they name none.
    pub default_for: Vec<Name>,
    /// For how long after its bind no other queue may preempt a pod. `None` is the parent's.
    pub min_runtime: Option<Duration>,
    /// The same, for preemption by priority within the queue.
    pub min_runtime_within: Option<Duration>,
    /// Its pods may be moved, unless they say otherwise. `None` is the parent's answer.
    pub movable: Option<bool>,
    /// Other queues may preempt its pods.
    pub is_reclaimable: bool,
    /// The queue and those below it start no new gang or pod.
    pub is_closed: bool,
    /// The queue's pods that opt out of preemption must together fit in its guaranteed amounts.
    pub guarantee_limits_non_preemptible: bool,
    /// Amounts on some nodes only.
    pub pools: Vec<PoolSpec>,
}

/// A queue's amounts on the nodes that have some labels.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PoolSpec {
    /// The pool's name.
    pub name: Name,
    /// The labels that its nodes have. It is not empty.
    pub node_selector: Labels,
    /// As in [`QueueSpec`].
    pub guaranteed: Resources,
    /// As in [`QueueSpec`].
    pub reserved: Resources,
    /// As in [`QueueSpec`].
    pub limit: Resources,
}

/// A queue that a pod or a PodGroup names. It is never its format's [default](QueueFormat::default_name).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueName {
    /// The format whose label, annotation or field names it.
    pub format: QueueFormat,
    /// The name, as the user wrote it.
    pub name: Name,
}

impl Default for QueueSpec {
    fn default() -> Self {
        Self {
            parent: None,
            is_root: false,
            movable: None,
            guaranteed: Resources::default(),
            reserved: Resources::default(),
            limit: Resources::default(),
            weight: 1.0,
            weights: Vec::new(),
            tier: 0,
            order: 0,
            namespaces: Vec::new(),
            default_for: Vec::new(),
            min_runtime: None,
            min_runtime_within: None,
            is_reclaimable: true,
            is_closed: false,
            guarantee_limits_non_preemptible: false,
            pools: Vec::new(),
        }
    }
}

impl QueueObject {
    /// The queue's key in the tree. scheduler-plugins has one quota for each namespace, whatever its name.
    pub fn key(&self) -> Name {
        self.format.key(if self.format == QueueFormat::SchedulerPlugins {
            &self.namespace
        } else {
            &self.name
        })
    }
}

/// As `kubectl` names it.
impl fmt::Display for QueueObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.format.crd_name(), self.name)
    }
}

/// A queue object of the format at this index in [`QueueFormat::ALL`]. Its key in a watch is `NAMESPACE/NAME`.
#[derive(Clone, Debug)]
pub struct InFormat<const INDEX: usize>(pub QueueObject);

impl<const INDEX: usize> Kind for InFormat<INDEX> {
    fn resource() -> ApiResource {
        QueueFormat::ALL[INDEX].resource()
    }
}

/// Decoding never fails. A skipped object would count as absent, and its limit would be lost.
impl<const INDEX: usize> Decode for InFormat<INDEX> {
    type Spec = Value;
    type Status = Value;

    fn key(metadata: &ObjectMeta) -> Name {
        crate::object::namespaced_key(metadata)
    }

    fn decode(object: Object<Value, Value>) -> Result<Self, String> {
        let format = QueueFormat::ALL[INDEX];
        let (spec, problem) = spec::read(format, &object);
        let Object { metadata, status, .. } = object;
        Ok(Self(QueueObject {
            format,
            namespace: name_of(&metadata.namespace),
            name: name_of(&metadata.name),
            uid: name_of(&metadata.uid),
            resource_version: name_of(&metadata.resource_version),
            created: metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second()),
            spec,
            problem,
            status,
            status_annotations: status::annotations_in(metadata.annotations.unwrap_or_default()),
        }))
    }
}
