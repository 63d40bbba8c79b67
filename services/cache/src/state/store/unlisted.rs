//! What waits while some kind of object cannot be listed.

use std::collections::BTreeMap;

use ullage_k8s::{Condition, Pod, group::Dialect};
use ullage_model::NumaBinding;

use super::{UnitPods, condition};

/// What cannot be done safely without a kind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NeededBy {
    Everything,
    /// Pods that have claims.
    Claims,
    /// Pods that name a PodGroup of this dialect.
    Groups(Dialect),
    /// Gangs whose PodGroup names a PriorityClass.
    GroupPriorities,
    Preemption,
    /// Pods that ask for reclaimed resources.
    Reclaimed,
    /// Pods that ask for a NUMA binding.
    Zones,
    /// Both of the last two.
    Reports,
}

/// By name: the kinds that the cache goes on without.
#[derive(Default)]
pub(super) struct Unlisted(BTreeMap<&'static str, NeededBy>);

impl Unlisted {
    pub(super) fn set(&mut self, kind: &'static str, needed_by: Option<NeededBy>) {
        match needed_by {
            Some(needed_by) => self.0.insert(kind, needed_by),
            None => self.0.remove(kind),
        };
    }

    /// The kind without which nobody may be preempted.
    pub(super) fn for_preemption(&self) -> Option<&'static str> {
        self.0.iter().find(|(_, needed_by)| **needed_by == NeededBy::Preemption).map(|(&kind, _)| kind)
    }

    /// Whether all that a gang's member says about its gang can be looked up.
    pub(super) fn knows_group(&self, member: &Pod, census: &UnitPods) -> bool {
        let mut about_groups =
            self.0.values().filter(|it| matches!(it, NeededBy::Groups(_) | NeededBy::GroupPriorities));
        !about_groups.any(|needed_by| needed_by.includes(member, census))
    }

    /// Fails if a waiting pod needs such a kind.
    pub(super) fn check(&self, census: &UnitPods) -> Result<(), Condition> {
        match self
            .0
            .iter()
            .find(|(_, needed_by)| census.waiting.iter().any(|pod| needed_by.includes(pod, census)))
        {
            Some((kind, _)) => Err(condition(
                "KindUnavailable",
                &format!("the cache cannot list {kind}, which this pod needs; `ullage doctor` says why"),
            )),
            None => Ok(()),
        }
    }
}

impl NeededBy {
    fn includes(self, pod: &Pod, census: &UnitPods) -> bool {
        let is_reclaimed = pod.template.requests.any_reclaimed();
        let has_binding =
            pod.template.presence.alignment.as_ref().is_some_and(|it| it.binding != NumaBinding::None);
        match self {
            Self::Everything => true,
            Self::Claims => !pod.claims.is_empty(),
            Self::Groups(dialect) => pod.gang_terms.as_ref().is_some_and(|it| it.dialect == Some(dialect)),
            Self::GroupPriorities => census.group.is_some_and(|it| it.terms.priority_class.is_some()),
            Self::Preemption => false,
            Self::Reclaimed => is_reclaimed,
            Self::Zones => has_binding,
            Self::Reports => is_reclaimed || has_binding,
        }
    }
}
