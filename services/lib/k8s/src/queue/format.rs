//! The projects whose queue objects Ullage reads.

use std::{fmt, str::FromStr};

use kube::api::{ApiResource, GroupVersionKind};
use ullage_model::Name;

/// One project's kind of queue object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum QueueFormat {
    /// Ullage's own Queue.
    #[default]
    Ullage,
    /// Volcano's Queue.
    Volcano,
    /// KAI's Queue.
    Kai,
    /// Koordinator's ElasticQuota.
    Koordinator,
    /// scheduler-plugins' ElasticQuota.
    SchedulerPlugins,
}

impl QueueFormat {
    /// Every format, each at the index of its discriminant.
    pub const ALL: &[Self] =
        &[Self::Ullage, Self::Volcano, Self::Kai, Self::Koordinator, Self::SchedulerPlugins];

    /// The format's name in `--queue-formats` and in keys.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Ullage => "ullage",
            Self::Volcano => "volcano",
            Self::Kai => "kai",
            Self::Koordinator => "koordinator",
            Self::SchedulerPlugins => "scheduler-plugins",
        }
    }

    /// The name of the format's CRD.
    pub const fn crd_name(self) -> &'static str {
        match self {
            Self::Ullage => "queues.ullage.dev",
            Self::Volcano => "queues.scheduling.volcano.sh",
            Self::Kai => "queues.scheduling.run.ai",
            Self::Koordinator => "elasticquotas.scheduling.sigs.k8s.io",
            Self::SchedulerPlugins => "elasticquotas.scheduling.x-k8s.io",
        }
    }

    /// The format's API resource.
    pub fn resource(self) -> ApiResource {
        let (group, version, kind) = match self {
            Self::Ullage => ("ullage.dev", "v1alpha1", "Queue"),
            Self::Volcano => ("scheduling.volcano.sh", "v1beta1", "Queue"),
            Self::Kai => ("scheduling.run.ai", "v2", "Queue"),
            Self::Koordinator => ("scheduling.sigs.k8s.io", "v1alpha1", "ElasticQuota"),
            Self::SchedulerPlugins => ("scheduling.x-k8s.io", "v1alpha1", "ElasticQuota"),
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
    }

    /// The name of the queue for the project's pods that name none. It needs no object.
    pub const fn default_name(self) -> Option<&'static str> {
        match self {
            Self::Ullage | Self::Volcano => Some("default"),
            Self::Kai => Some("default-queue"),
            Self::Koordinator => Some("koordinator-default-quota"),
            Self::SchedulerPlugins => None,
        }
    }

    /// The `schedulerName` that the project's own scheduler usually has. `None` for Ullage's own format.
    pub const fn scheduler_name(self) -> Option<&'static str> {
        match self {
            Self::Ullage => None,
            Self::Volcano => Some("volcano"),
            Self::Kai => Some("kai-scheduler"),
            Self::Koordinator => Some("koord-scheduler"),
            Self::SchedulerPlugins => Some("scheduler-plugins-scheduler"),
        }
    }

    /// Whether the format's objects are in namespaces.
    pub const fn is_namespaced(self) -> bool {
        matches!(self, Self::Koordinator | Self::SchedulerPlugins)
    }

    /// Whether the project's clients write the status through its subresource, and not with the object.
    pub const fn has_status_subresource(self) -> bool {
        !matches!(self, Self::Koordinator)
    }

    /// The key in the tree of this format's queue with `name`: the name for one of Ullage's own, or else `FORMAT/NAME`.
    pub fn key(self, name: &str) -> Name {
        if self == Self::Ullage { name.into() } else { format!("{self}/{name}").into() }
    }
}

impl fmt::Display for QueueFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for QueueFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.iter().copied().find(|format| format.name() == text);
        found.ok_or_else(|| {
            format!("expected one of {}", Vec::from_iter(Self::ALL.iter().map(|it| it.name())).join(", "))
        })
    }
}
