//! The kinds of PodGroup.

use kube::api::{ApiResource, GroupVersionKind};

use crate::queue::QueueFormat;

/// The project whose PodGroup API an object belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum GroupKind {
    /// Gödel.
    Godel,
    /// The coscheduling plugin of scheduler-plugins.
    Coscheduling,
    /// Volcano.
    Volcano,
    /// Coscheduling's former API group, which Koordinator uses.
    OldCoscheduling,
    /// KAI.
    Kai,
}

impl GroupKind {
    /// Every kind, each at the index that it casts to.
    pub const ALL: &[Self] =
        &[Self::Godel, Self::Coscheduling, Self::Volcano, Self::OldCoscheduling, Self::Kai];

    /// The name of the kind's CRD.
    pub const fn crd_name(self) -> &'static str {
        match self {
            Self::Godel => "podgroups.scheduling.godel.kubewharf.io",
            Self::Coscheduling => "podgroups.scheduling.x-k8s.io",
            Self::Volcano => "podgroups.scheduling.volcano.sh",
            Self::OldCoscheduling => "podgroups.scheduling.sigs.k8s.io",
            Self::Kai => "podgroups.scheduling.run.ai",
        }
    }

    /// The `schedulerName` that the project's own scheduler usually has.
    pub const fn scheduler_name(self) -> &'static str {
        match self {
            Self::Godel => "godel-scheduler",
            Self::Coscheduling => "scheduler-plugins-scheduler",
            Self::Volcano => "volcano",
            Self::OldCoscheduling => "koord-scheduler",
            Self::Kai => "kai-scheduler",
        }
    }

    /// The API resource of the kind's PodGroups.
    pub fn resource(self) -> ApiResource {
        let group = self.crd_name().trim_start_matches("podgroups.");
        let version = match self {
            Self::Godel | Self::Coscheduling | Self::OldCoscheduling => "v1alpha1",
            Self::Volcano => "v1beta1",
            Self::Kai => "v2alpha2",
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, "PodGroup"))
    }

    /// Whether the project's clients write the status through its subresource, and not with the object.
    pub fn has_status_subresource(self) -> bool {
        !matches!(self, Self::Volcano | Self::OldCoscheduling)
    }

    /// The format of the queue that the PodGroup's `spec.queue` names, if the kind has that field.
    pub fn queue_format(self) -> Option<QueueFormat> {
        match self {
            Self::Volcano => Some(QueueFormat::Volcano),
            Self::Kai => Some(QueueFormat::Kai),
            Self::Godel | Self::Coscheduling | Self::OldCoscheduling => None,
        }
    }

    /// The dialect that is most like this kind.
    pub fn nearest_dialect(self) -> Dialect {
        match self {
            Self::Godel => Dialect::Godel,
            Self::Coscheduling | Self::OldCoscheduling | Self::Kai => Dialect::Coscheduling,
            Self::Volcano => Dialect::Volcano,
        }
    }
}

/// The first three kinds of PodGroup. [`GroupKind`] has them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Dialect {
    /// Gödel.
    Godel,
    /// The coscheduling plugin of scheduler-plugins.
    Coscheduling,
    /// Volcano.
    Volcano,
}

impl Dialect {
    /// Every dialect, each at the index that it casts to.
    pub const ALL: [Self; 3] = [Self::Godel, Self::Coscheduling, Self::Volcano];

    /// The name of the dialect's CRD.
    pub const fn crd_name(self) -> &'static str {
        GroupKind::ALL[self as usize].crd_name()
    }

    /// The `schedulerName` that the project's own scheduler usually has.
    pub fn scheduler_name(self) -> &'static str {
        GroupKind::from(self).scheduler_name()
    }

    /// The API resource of the dialect's PodGroups.
    pub fn resource(self) -> ApiResource {
        GroupKind::from(self).resource()
    }
}

impl From<Dialect> for GroupKind {
    fn from(dialect: Dialect) -> Self {
        Self::ALL[dialect as usize]
    }
}
