//! What the [derived labels](crate::derived_labels) of victims and preemptors say.

use crate::{Member, Name, PodInfo, Unit, derived_labels::*};

impl PodInfo {
    /// The priority below which no unit may preempt the pod, and the label, annotation or field that says so.
    pub fn protection(&self) -> Option<(i32, &Name)> {
        Some((self.labels.get(PROTECTED_BELOW)?.parse().ok()?, self.labels.get(PROTECTED_BY)?))
    }

    /// The label or field that lets the pod's gang lose only its surplus.
    pub fn minimum_protected_by(&self) -> Option<&Name> {
        self.labels.get(MINIMUM_PROTECTED_BY)
    }

    /// Whether the pod is still terminating well after its grace period, so that no unit should wait for it.
    pub fn is_stuck(&self) -> bool {
        self.is_terminating() && self.labels.contains_key(STUCK)
    }

    pub(super) fn is_exempt_from_budgets(&self) -> bool {
        self.is_terminating() || self.labels.contains_key(EXEMPT_FROM_BUDGETS)
    }
}

impl Member {
    /// Whether the pod's own priority is below its unit's, as a worker's may be beside its head.
    pub fn has_lower_priority(&self) -> bool {
        self.labels.contains_key(LOWER_PRIORITY)
    }
}

impl Unit {
    /// Whether this unit is the head of a gang that runs without one, and so may evict that gang's surplus.
    pub fn displaces_surplus(&self) -> bool {
        self.members.first().is_some_and(|head| head.labels.contains_key(DISPLACES_SURPLUS))
    }
}
