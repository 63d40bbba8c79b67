//! What waits while some kind of object cannot be listed.

use std::collections::BTreeMap;

use ullage_k8s::{
    Condition, NetworkTopology, Pod,
    group::{GroupKind, PodGroup},
    queue::QueueFormat,
};
use ullage_model::{NumaBinding, SYSTEM_CLUSTER_CRITICAL};

use crate::reason::Reason;

/// What cannot be done safely without a kind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NeededBy {
    Everything,
    /// The kind only adds to what pods show.
    Nothing,
    /// Pods that have PersistentVolumeClaims.
    Claims,
    /// Pods that have ResourceClaims, or extended resources that a DeviceClass serves.
    Devices,
    /// Pods that name a PodGroup of this kind.
    Groups(GroupKind),
    /// Gangs whose PodGroup names a PriorityClass. Preemption too, since a class may protect its pods.
    GroupPriorities,
    /// Gangs whose PodGroup names one of KAI's Topologies.
    TopologyConstraints,
    /// Pods that could be in a queue of this format. Ullage's own is read unasked, so only pods that name one wait.
    Queues(QueueFormat),
    Preemption,
    /// Pods that request reclaimed resources.
    Reclaimed,
    /// Pods that ask for a NUMA binding.
    NumaBinding,
    /// Gangs that must stay within a HyperNode, or have subgroups that must.
    HardNetworkTopology,
    ReclaimedAndNumaBinding,
}

/// By name: the kinds that the cache runs without.
#[derive(Default)]
pub(crate) struct UnsyncedKinds(BTreeMap<&'static str, NeededBy>);

impl UnsyncedKinds {
    /// `None` once the kind has been listed.
    pub(crate) fn set(&mut self, kind: &'static str, needed_by: Option<NeededBy>) {
        match needed_by {
            Some(needed_by) => self.0.insert(kind, needed_by),
            None => self.0.remove(kind),
        };
    }

    /// The kind without which no pod may be preempted.
    pub(crate) fn for_preemption(&self) -> Option<&'static str> {
        let is_needed =
            |needed_by: &NeededBy| matches!(needed_by, NeededBy::Preemption | NeededBy::GroupPriorities);
        self.0.iter().find(|(_, needed_by)| is_needed(needed_by)).map(|(&kind, _)| kind)
    }

    /// Whether the minimum and the priority of this member's gang can be looked up.
    pub(crate) fn knows_group(&self, member: &Pod, group: Option<&PodGroup>) -> bool {
        let mut about_groups =
            self.0.values().filter(|it| matches!(it, NeededBy::Groups(_) | NeededBy::GroupPriorities));
        !about_groups.any(|needed_by| needed_by.includes(member, group))
    }

    /// Fails if one of `pods`, which are in `group`, needs such a kind.
    pub(crate) fn check(&self, pods: &[&Pod], group: Option<&PodGroup>) -> Result<(), Condition> {
        for (kind, needed_by) in &self.0 {
            if pods.iter().any(|pod| needed_by.includes(pod, group)) {
                return Err(unavailable(kind));
            }
        }
        Ok(())
    }

    /// Fails if a pod that needs devices would need such a kind.
    pub(crate) fn check_devices(&self) -> Result<(), Condition> {
        self.0
            .iter()
            .find(|(_, it)| **it == NeededBy::Devices)
            .map_or(Ok(()), |(kind, _)| Err(unavailable(kind)))
    }
}

fn unavailable(kind: &str) -> Condition {
    Reason::KindUnavailable
        .with(format!("the cache cannot list {kind}, which this pod needs; `ullage doctor` says why"))
}

impl NeededBy {
    fn includes(self, pod: &Pod, group: Option<&PodGroup>) -> bool {
        let is_reclaimed = pod.template.requests.any_reclaimed();
        let has_binding = pod.template.numa_alignment().is_some_and(|it| it.binding != NumaBinding::None);
        match self {
            Self::Everything => true,
            Self::Claims => !pod.claims.is_empty(),
            // A pod's second kind matters only while the first does not have its group.
            Self::Groups(kind) => pod.gang_terms.as_ref().is_some_and(|terms| {
                terms.kind() == Some(kind) || terms.other_kind == Some(kind) && group.is_none()
            }),
            Self::TopologyConstraints => {
                group.is_some_and(|it| it.terms.topology_constraints().next().is_some())
            }
            Self::GroupPriorities => group.is_some_and(|it| it.terms.priority_class.is_some()),
            Self::Queues(QueueFormat::Ullage) => {
                let of_group = group.into_iter().flat_map(|it| &it.terms.queue_names);
                of_group.chain(&pod.queue_names).any(|it| it.format == QueueFormat::Ullage)
            }
            Self::Queues(_) => !pod.is_daemon && pod.priority < SYSTEM_CLUSTER_CRITICAL,
            Self::Nothing | Self::Preemption | Self::Devices => false,
            Self::Reclaimed => is_reclaimed,
            Self::NumaBinding => has_binding,
            Self::HardNetworkTopology => group
                .is_some_and(|it| it.terms.network_topologies().any(|it| *it != NetworkTopology::Preferred)),
            Self::ReclaimedAndNumaBinding => is_reclaimed || has_binding,
        }
    }
}
