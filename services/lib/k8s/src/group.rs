//! The PodGroups of Gödel, scheduler-plugins and Volcano, read into one form.

mod crd;
pub(crate) mod shared_annotations;
mod spec;
mod status;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, fmt, time::Duration};

use kube::api::{ApiResource, GroupVersionKind, ObjectMeta};
use serde_json::Value;
use ullage_model::{Affinity, Name, Resources};

pub(crate) use self::crd::crd;
pub use self::status::{Progress, Stage};
use crate::{
    Decode, Kind, Object, Obstacle,
    object::{name_of, namespaced_key},
};

/// Whose PodGroup it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Dialect {
    /// Gödel's.
    Godel,
    /// That of scheduler-plugins.
    Coscheduling,
    /// Volcano's.
    Volcano,
}

impl Dialect {
    /// Each is at the index that it casts to.
    pub const ALL: [Self; 3] = [Self::Godel, Self::Coscheduling, Self::Volcano];

    /// The name of its CRD.
    pub const fn crd_name(self) -> &'static str {
        match self {
            Self::Godel => "podgroups.scheduling.godel.kubewharf.io",
            Self::Coscheduling => "podgroups.scheduling.x-k8s.io",
            Self::Volcano => "podgroups.scheduling.volcano.sh",
        }
    }

    /// The `schedulerName` that its own scheduler usually has.
    pub fn scheduler_name(self) -> &'static str {
        match self {
            Self::Godel => "godel-scheduler",
            Self::Coscheduling => "scheduler-plugins-scheduler",
            Self::Volcano => "volcano",
        }
    }

    /// Where the API server keeps them.
    pub fn resource(self) -> ApiResource {
        let group = self.crd_name().trim_start_matches("podgroups.");
        let version = if self == Self::Volcano { "v1beta1" } else { "v1alpha1" };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, "PodGroup"))
    }
}

/// A PodGroup.
#[derive(Clone, Debug, PartialEq)]
pub struct PodGroup {
    /// Its kind.
    pub dialect: Dialect,
    /// Its namespace.
    pub namespace: Name,
    /// Its name.
    pub name: Name,
    /// Its UID.
    pub uid: Name,
    /// The object's version.
    pub resource_version: Name,
    /// What it asks for. If it has an obstacle, only as much as could be read.
    pub terms: Terms,
    /// Why it cannot be scheduled whatever the cluster's state.
    pub obstacle: Option<Obstacle>,
    /// Its status, as it is stored.
    pub status: Value,
}

/// What a PodGroup asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// How many members must be placed together. Zero if it does not say.
    pub min_member: u32,
    /// How many of each role.
    pub min_roles: BTreeMap<Name, u32>,
    /// What must be free for it to start, with the members that do not exist yet.
    pub min_resources: Resources,
    /// The class that gives it a priority.
    pub priority_class: Option<Name>,
    /// Its `scheduleTimeoutSeconds`, if that is above zero.
    pub timeout: Option<Duration>,
    /// Its constraints as a whole.
    pub affinity: Affinity,
    /// Its Volcano queue, if that is not the default one.
    pub queue: Option<Name>,
}

/// As `kubectl` names it.
impl fmt::Display for PodGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.dialect.crd_name(), self.name)
    }
}

/// A PodGroup of the dialect at this index in [`Dialect::ALL`]. Its key is `NAMESPACE/NAME`.
#[derive(Clone, Debug)]
pub struct InDialect<const INDEX: usize>(pub PodGroup);

impl<const INDEX: usize> Kind for InDialect<INDEX> {
    fn resource() -> ApiResource {
        Dialect::ALL[INDEX].resource()
    }
}

/// Any object is read. One that counted as absent would tell its pods that it does not exist.
impl<const INDEX: usize> Decode for InDialect<INDEX> {
    type Spec = Value;
    type Status = Value;

    fn key(metadata: &ObjectMeta) -> Name {
        namespaced_key(metadata)
    }

    fn decode(object: Object<Value, Value>) -> Result<Self, String> {
        let (dialect, mut terms) = (Dialect::ALL[INDEX], Terms::default());
        let obstacle = spec::read(dialect, &object, &mut terms).err();
        let Object { metadata, status, .. } = object;
        Ok(Self(PodGroup {
            dialect,
            namespace: name_of(&metadata.namespace),
            name: name_of(&metadata.name),
            uid: name_of(&metadata.uid),
            resource_version: name_of(&metadata.resource_version),
            terms,
            obstacle,
            status,
        }))
    }
}
