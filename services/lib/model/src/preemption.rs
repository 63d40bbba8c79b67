//! Who may displace whom: priorities, protections, PodDisruptionBudgets, and what a gang may lose.
//!
//! The engine searches for victims by these rules, and the cache checks a decision by the same ones.

mod facts;
mod preemptor;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use self::preemptor::Preemptor;
use crate::{
    Budget, Change, Cluster, Gang, Name, Occupant, OccupantKind, PodInfo, Preemption, Reservation, Unit,
    Violation, subgroups::SubgroupSurplus,
};

/// The value of the PriorityClass `system-cluster-critical`, which is above any that users can create.
pub const SYSTEM_CLUSTER_CRITICAL: i32 = 2_000_000_000;
const SYSTEM_NODE_CRITICAL: i32 = 2_000_001_000;

impl Preemption {
    /// The priority below which a unit of this `priority` may preempt. `i32::MIN` if it may not preempt.
    pub fn threshold(self, priority: i32) -> i32 {
        match self {
            Self::Never => i32::MIN,
            Self::Allowed | Self::OfStaying => priority,
        }
    }
}

impl Budget {
    /// The budget once one more of its pods has been evicted.
    fn after_eviction(&self) -> Self {
        Self { allowed: self.allowed.saturating_sub(1), ..self.clone() }
    }

    /// The budget once an eviction that was counted against it has been called off.
    pub fn after_cancelled_eviction(&self) -> Self {
        Self { allowed: self.allowed.saturating_add(1), ..self.clone() }
    }
}

impl Occupant {
    /// The pod if some unit could preempt it, or else why none can.
    pub(crate) fn as_preemptible(&self) -> Result<&PodInfo, &'static str> {
        match self.kind() {
            OccupantKind::BoundPod(_) if self.is_daemon_or_static() => Err("it is a DaemonSet or static pod"),
            OccupantKind::BoundPod(pod) => Ok(pod),
            OccupantKind::AssumedPod(_) | OccupantKind::NominatedPod(..) => Err("it is not bound yet"),
            OccupantKind::Reservation(_) | OccupantKind::VolumeAttachment => Err("it is not a pod"),
        }
    }
}

impl Unit {
    /// The priority below which this unit may preempt. `i32::MIN` if it may not preempt.
    pub fn preempts_below(&self) -> i32 {
        self.preemption.threshold(self.priority)
    }

    /// Whether this unit's priority and preemption policy let it displace a pod of `priority`.
    pub fn may_preempt(&self, priority: i32) -> bool {
        priority < self.preempts_below()
    }

    /// No victim of this unit has this priority or a higher one.
    pub fn victims_below(&self) -> i32 {
        self.preemption.threshold(if self.displaces_surplus() { i32::MAX } else { self.priority })
    }

    /// Whether this unit may have pods deleted that their disruption budgets do not let go. Only a
    /// `system-node-critical` DaemonSet pod may: its node does not work without it, and it can go to no other.
    pub fn may_break_budgets(&self) -> bool {
        self.priority >= SYSTEM_NODE_CRITICAL && self.members.iter().all(|member| member.is_daemon)
    }

    /// Whether the gang with this key and these `members` may go whole, if each of them may be a victim.
    pub fn may_evict_whole(&self, key: &str, members: &[(&Occupant, &PodInfo)]) -> bool {
        let is_minimum_protected = || members.iter().any(|(_, pod)| pod.minimum_protected_by().is_some());
        key != self.key && (self.priority >= SYSTEM_CLUSTER_CRITICAL || !is_minimum_protected())
    }

    /// What this unit must leave of the gang with this key. A head counts towards the minimum of its own gang.
    pub fn gang_to_leave(&self, key: &str, cluster: &Cluster) -> Option<Gang> {
        let mut gang = cluster.gang(key)?.clone();
        if key == self.key
            && let Some(head) = self.members.first()
        {
            gang.quorum.consume(&head.role);
        }
        Some(gang)
    }

    /// Whether this unit may use the resources of `reservation`. That evicts nothing, so its preemption policy does
    /// not matter. Among queues, ask [`usable_reservations`](Self::usable_reservations).
    pub fn may_take(&self, reservation: &Reservation) -> bool {
        reservation.unit == self.key
            || reservation.priority < self.priority
            || self.precedence.allows(reservation.purpose)
    }

    /// The priority that `occupant` counts as having, if this unit may evict it by priority or wait for it to terminate.
    pub fn victim_priority(&self, occupant: &Occupant, cluster: &Cluster) -> Option<i32> {
        Preemptor::new(self, None).victim_priority(occupant, cluster).ok()
    }

    /// Checks priorities, budgets and gangs. `evicting` are the UIDs of other units' victims.
    pub fn check_victims<'a>(
        &self,
        victims: &'a [Name],
        evicting: impl Iterator<Item = &'a Name>,
        cluster: &Cluster,
    ) -> Result<(), Violation> {
        Preemptor::new(self, None).check_victims(victims, evicting, cluster)
    }
}

impl Cluster {
    /// Whether the gang either keeps its quorum and its head, or has no member left, without the members that
    /// `is_evicted` accepts.
    pub fn can_lose(&self, key: &str, is_evicted: impl Fn(&Name) -> bool) -> bool {
        self.check_gang_loss(key, &Unit::default(), is_evicted).is_ok()
    }

    fn check_gang_loss(
        &self,
        key: &str,
        unit: &Unit,
        is_evicted: impl Fn(&Name) -> bool,
    ) -> Result<(), &'static str> {
        let Some(gang) = &unit.gang_to_leave(key, self) else { return Ok(()) };
        let members = Vec::from_iter(self.gang_members(key));
        let evicted = members.iter().filter(|(member, _)| is_evicted(&member.uid)).map(|&(_, pod)| pod);
        let evicted = Vec::from_iter(evicted);
        if evicted.len() == members.len() && unit.may_evict_whole(key, &members) {
            return Ok(());
        }
        GangSurplus::new(gang, &members).check(evicted.iter().copied())
    }

    /// The budgets that evicting the pod would use. A terminating pod needs none, nor do some that are not Ready.
    pub fn budgets_used_by<'a>(&'a self, pod: &'a PodInfo) -> impl Iterator<Item = (&'a Name, &'a Budget)> {
        self.budgets_of(pod).filter(move |_| !pod.is_exempt_from_budgets())
    }

    /// Whether the Eviction API would refuse the pod: its budget allows no eviction at all, or it has several.
    pub fn is_protected_by_budget(&self, pod: &PodInfo) -> bool {
        let mut budgets = self.budgets_used_by(pod);
        budgets.next().is_some_and(|(_, budget)| budget.allowed == 0) || budgets.next().is_some()
    }

    /// The changes that evicting this pod will bring: the pod terminates, and its budgets allow one eviction fewer.
    /// There are none if the pod is terminating already.
    pub fn changes_of_evicting(&self, uid: &str) -> Vec<Change> {
        let mut changes = Vec::new();
        if let Some(victim) = self.occupant(uid)
            && let Some(pod) = victim.pod_info()
            && !pod.is_terminating()
        {
            for (key, budget) in self.budgets_used_by(pod).filter(|(_, budget)| budget.allowed > 0) {
                changes.push(Change::Budget(key.clone(), Some(budget.after_eviction())));
            }
            changes.push(Change::Occupant(self.as_evicted(victim)));
        }
        changes
    }

    /// The victim as a terminating pod. It gets its gang's priority, so that only a unit which could have evicted it
    /// counts on its resources.
    pub fn as_evicted(&self, victim: &Occupant) -> Occupant {
        let evicted = |pod: &PodInfo| {
            let priority = self.gang(&pod.gang).map_or(pod.priority, |gang| gang.priority.max(pod.priority));
            PodInfo { is_leaving: true, priority, ..pod.clone() }.into()
        };
        Occupant { pod: victim.pod_info().map(evicted), ..victim.clone() }
    }
}

/// What evicting some pods would use of their PodDisruptionBudgets.
#[derive(Clone, Debug, Default)]
pub struct BudgetUse(BTreeMap<Name, Disruptions>);

#[derive(Clone, Copy, Debug)]
struct Disruptions {
    evictions: u32,
    allowed: u32,
}

impl BudgetUse {
    /// What evicting `pod` would use. `None` if the pod has several budgets, since the Eviction API then refuses.
    pub fn of(pod: &PodInfo, cluster: &Cluster) -> Option<Self> {
        let used = Self::of_every_budget(pod, cluster);
        (used.0.len() <= 1).then_some(used)
    }

    fn of_every_budget(pod: &PodInfo, cluster: &Cluster) -> Self {
        let mut used = Self::default();
        for (key, budget) in cluster.budgets_used_by(pod) {
            used.0.insert(key.clone(), Disruptions { evictions: 1, allowed: budget.allowed });
        }
        used
    }

    /// Adds the evictions of `other`.
    pub fn add(&mut self, other: &Self) {
        for (key, more) in &other.0 {
            self.0.entry(key.clone()).or_insert(Disruptions { evictions: 0, ..*more }).evictions +=
                more.evictions;
        }
    }

    /// Whether the budgets allow these evictions on top of the `earlier` ones.
    pub fn is_allowed_after(&self, earlier: &[&Self]) -> bool {
        self.0.iter().all(|(key, own)| {
            earlier.iter().map(|used| used.evictions(key)).sum::<u32>() + own.evictions <= own.allowed
        })
    }

    fn evictions(&self, key: &str) -> u32 {
        self.0.get(key).map_or(0, |budget| budget.evictions)
    }
}

/// How many members a gang can lose and go on running. To lose more, or its head, it must be evicted whole.
#[derive(Clone, Debug, Default)]
pub struct GangSurplus {
    /// `None` if the gang is below its quorum already.
    members: Option<usize>,
    /// For each role that has a minimum.
    roles: Vec<(Name, usize)>,
    subgroups: Option<SubgroupSurplus>,
}

impl GangSurplus {
    /// The surplus of `gang` with these `members`. An assumed pod may never be bound, so it does not count.
    pub fn new(gang: &Gang, members: &[(&Occupant, &PodInfo)]) -> Self {
        let subgroups = SubgroupSurplus::new(members);
        let bound = members.iter().filter(|(member, _)| matches!(member.kind(), OccupantKind::BoundPod(_)));
        let members = bound.map(|&(_, pod)| pod);
        let quorum = &gang.quorum;
        if !quorum.remaining_after(members.clone().map(|pod| &pod.role)).is_met() {
            return Self::default();
        }
        let surplus = |(role, minimum): (&Name, &usize)| {
            (role.clone(), members.clone().filter(|pod| pod.role == *role).count().saturating_sub(*minimum))
        };
        let roles = quorum.roles.iter().map(surplus).collect();
        Self { members: Some(members.count() - quorum.members), roles, subgroups }
    }

    /// The UIDs of the members of each subgroup that `pod` is in, innermost first.
    pub fn subgroups_around(&self, pod: &PodInfo) -> Vec<&[Name]> {
        self.subgroups.as_ref().map(|subgroups| subgroups.around(pod)).unwrap_or_default()
    }

    /// Whether the gang can go on running without the `evicted` members.
    pub fn covers<'a>(&self, evicted: impl Iterator<Item = &'a PodInfo> + Clone) -> bool {
        self.check(evicted).is_ok()
    }

    fn check<'a>(&self, evicted: impl Iterator<Item = &'a PodInfo> + Clone) -> Result<(), &'static str> {
        if evicted.clone().any(|pod| pod.is_head) {
            return Err("its gang would be left running without its head");
        }
        if self.members.is_none_or(|surplus| evicted.clone().count() > surplus) {
            return Err("its gang would be left running below its minimum");
        }
        for (role, surplus) in &self.roles {
            if evicted.clone().filter(|pod| pod.role == *role).count() > *surplus {
                return Err("its gang would be left running below the minimum of a role");
            }
        }
        self.subgroups.as_ref().map_or(Ok(()), |subgroups| subgroups.check(evicted))
    }
}
