//! Units of scheduling.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    Affinity, Allocation, Claim, Labels, Name, Occupant, PodInfo, Preemption, Purpose, Reservation,
    Resources, SchedulingSpec,
};

/// What is placed in one decision: a lone pod, or the waiting pods of a group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unit {
    /// `pod/UID` or `group/NAMESPACE/NAME`.
    pub key: Name,
    /// The namespace of the unit's pods.
    pub namespace: Name,
    /// The name of the pod or the group.
    pub name: Name,
    /// The labels that all members share.
    pub labels: Arc<Labels>,
    /// The group's priority, or else its members' highest.
    pub priority: i32,
    /// Which other units' reservations this unit may use, beyond what its priority allows.
    pub precedence: ReservationAccess,
    /// Whether the unit may have other pods evicted.
    pub preemption: Preemption,
    /// The excluded victims. See [`excluded_victims`](Self::excluded_victims).
    pub spared: Vec<Name>,
    /// The pods to place.
    pub members: Vec<Member>,
    /// Which members a placement must cover.
    pub needed: Quorum,
    /// What the placed members and the resources reserved with them must add up to.
    pub min_resources: Resources,
    /// The gang's topology and node selector.
    pub affinity: Affinity,
    /// The nodes that already have members of the group.
    pub anchors: Vec<Name>,
    /// The gang has waited so long that resources may be reserved for it.
    pub is_starving: bool,
}

/// One pod of a unit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Member {
    /// The pod's UID.
    pub uid: Name,
    /// The pod's scheduling spec. See [`spec`](Self::spec).
    pub template: Arc<SchedulingSpec>,
    /// All of the pod's labels.
    pub labels: Arc<Labels>,
    /// The pod's PersistentVolumeClaims.
    pub claims: Vec<Claim>,
    /// The pod's role in the gang, if that role has a minimum.
    pub role: Name,
    /// A DaemonSet owns the pod.
    pub is_daemon: bool,
}

impl Member {
    /// The part of the pod's spec that decides where it can go.
    pub fn spec(&self) -> &Arc<SchedulingSpec> {
        &self.template
    }
}

/// How far a unit's gang has got, which decides whose reservations it may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum ReservationAccess {
    /// The unit may use only what its priority allows.
    #[default]
    Ordinary,
    /// The gang runs and lacks these members. It may use a starving gang's reservation, because without them it would
    /// never finish and free its own resources.
    Running,
    /// The gang is partially bound, and may use any reservation except a preemptor's.
    PartBound,
}

/// How many members are needed, in all and in each role.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quorum {
    /// The total, of any role. Never below the sum of the roles.
    pub members: usize,
    /// The minimum of each role. No role is listed with zero.
    pub roles: BTreeMap<Name, usize>,
}

impl Quorum {
    /// At least `members`, and at least the given number of each role.
    pub fn new(members: usize, roles: impl IntoIterator<Item = (Name, usize)>) -> Self {
        let roles: BTreeMap<_, _> = roles.into_iter().filter(|&(_, count)| count > 0).collect();
        Self { members: members.max(roles.values().copied().fold(0, usize::saturating_add)), roles }
    }

    /// Whether nothing is needed.
    pub fn is_met(&self) -> bool {
        self.members == 0
    }

    /// Subtracts one member of this role, and says whether the quorum needed it.
    pub fn consume(&mut self, role: &str) -> bool {
        let helps = match self.roles.get_mut(role) {
            Some(1) => self.roles.remove(role).is_some(),
            Some(count) => {
                *count -= 1;
                true
            }
            None => self.members > self.roles.values().sum(),
        };
        self.members -= usize::from(helps);
        helps
    }

    /// What is still needed once members with these roles are counted.
    pub fn remaining_after<'a>(&self, roles: impl IntoIterator<Item = &'a Name>) -> Self {
        let mut rest = self.clone();
        for role in roles {
            rest.consume(role);
        }
        rest
    }
}

impl From<usize> for Quorum {
    fn from(members: usize) -> Self {
        Self { members, roles: BTreeMap::new() }
    }
}

impl Unit {
    /// The UIDs of the pods that this unit may not preempt, because their eviction was refused recently.
    pub fn excluded_victims(&self) -> &[Name] {
        &self.spared
    }

    /// A member as an assumed pod on `node`. Its pod info has only what other pods' constraints read.
    pub fn assumed_pod(
        &self,
        member: &Member,
        node: Name,
        Allocation { mounts, zones }: Allocation,
    ) -> Occupant {
        let pod_info = PodInfo {
            namespace: self.namespace.clone(),
            name: Name::default(),
            labels: member.labels.clone(),
            priority: self.priority,
            created: i64::MAX,
            is_leaving: false,
            gang: Name::default(),
            role: Name::default(),
            is_head: false,
            is_nominated: false,
            presence: member.spec().constraints().clone(),
        };
        Occupant {
            uid: member.uid.clone(),
            node,
            requests: member.spec().requests.clone(),
            held: true,
            tenure: Default::default(),
            pod: Some(pod_info.into()),
            mounts,
            zones,
        }
    }

    /// A reservation for this unit.
    pub fn reservation(&self, purpose: Purpose) -> Reservation {
        Reservation { unit: self.key.clone(), priority: self.priority, purpose }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_surplus_in_one_role_makes_up_for_no_other() {
        let quorum = Quorum::new(4, [("master".into(), 1), ("worker".into(), 2), ("none".into(), 0)]);
        let missing =
            |roles: &[&str]| quorum.remaining_after(&Vec::from_iter(roles.iter().map(Name::new))).members;
        assert_eq!(missing(&["worker"; 9]), 1);
        assert_eq!(missing(&["", "", "master"]), 2);
        assert_eq!(missing(&["worker", "master", "worker"]), 1);
        assert_eq!(missing(&["master", "master", "worker", "worker"]), 0);
        assert_eq!(Quorum::new(1, [("a".into(), 2), ("b".into(), 3)]).members, 5);
    }
}
