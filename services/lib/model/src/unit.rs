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
    /// The namespace of its pods.
    pub namespace: Name,
    /// The name of the pod or the group.
    pub name: Name,
    /// The labels that all members share.
    pub labels: Arc<Labels>,
    /// The group's priority, or else its members' highest.
    pub priority: i32,
    /// Which reserved room it may take, beyond what its priority allows.
    pub precedence: Precedence,
    /// Whether it may have others evicted.
    pub preemption: Preemption,
    /// The UIDs of pods that it may not, as their eviction has just been refused.
    pub spared: Vec<Name>,
    /// The pods to place.
    pub members: Vec<Member>,
    /// Which members a placement must cover.
    pub needed: Quorum,
    /// What the placed members and the room reserved with them must add up to.
    pub min_resources: Resources,
    /// Its constraints as a whole.
    pub affinity: Affinity,
    /// Nodes that already hold members of the group.
    pub anchors: Vec<Name>,
    /// It has waited so long that room may be kept for it.
    pub is_starving: bool,
}

/// One pod of a unit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Member {
    /// The pod's UID.
    pub uid: Name,
    /// What it needs.
    pub template: Arc<SchedulingSpec>,
    /// All of its labels.
    pub labels: Arc<Labels>,
    /// Its PersistentVolumeClaims.
    pub claims: Vec<Claim>,
    /// Its role in the gang, if that role has a minimum.
    pub role: Name,
    /// A DaemonSet owns it.
    pub is_daemon: bool,
}

impl Member {
    /// The part of the pod's spec that decides where it can go.
    pub fn spec(&self) -> &Arc<SchedulingSpec> {
        &self.template
    }
}

/// How far a unit's gang has got, as that bears on reserved room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precedence {
    /// It leaves others' reservations alone.
    #[default]
    Ordinary,
    /// Its gang runs and lacks these members. It would never give up its room to a starving gang without them.
    Running,
    /// Its gang is part-bound, and goes before everything but a preemptor.
    PartBound,
}

/// How many members are needed, in all and in each role.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quorum {
    /// Of any role. Never below the sum of the roles.
    pub members: usize,
    /// None is listed with zero.
    pub roles: BTreeMap<Name, usize>,
}

impl Quorum {
    /// At least `members`, and at least so many of each role.
    pub fn new(members: usize, roles: impl IntoIterator<Item = (Name, usize)>) -> Self {
        let roles: BTreeMap<_, _> = roles.into_iter().filter(|&(_, count)| count > 0).collect();
        Self { members: members.max(roles.values().copied().fold(0, usize::saturating_add)), roles }
    }

    /// Whether nothing is needed.
    pub fn is_met(&self) -> bool {
        self.members == 0
    }

    /// Counts one member, and says whether it brought the quorum nearer.
    pub fn count(&mut self, role: &str) -> bool {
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

    /// What is still needed beside members with these roles.
    pub fn less<'a>(&self, roles: impl IntoIterator<Item = &'a Name>) -> Self {
        let mut rest = self.clone();
        roles.into_iter().for_each(|role| _ = rest.count(role));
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

    /// The hold for one of its members. It has only as much of a profile as other pods' rules read.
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
            presence: member.spec().presence.clone(),
        };
        let (uid, requests, pod) =
            (member.uid.clone(), member.spec().requests.clone(), Some(pod_info.into()));
        Occupant { uid, node, requests, held: true, tenure: Default::default(), pod, mounts, zones }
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
        let missing = |roles: &[&str]| quorum.less(&Vec::from_iter(roles.iter().map(Name::new))).members;
        assert_eq!(missing(&["worker"; 9]), 1);
        assert_eq!(missing(&["", "", "master"]), 2);
        assert_eq!(missing(&["worker", "master", "worker"]), 1);
        assert_eq!(missing(&["master", "master", "worker", "worker"]), 0);
        assert_eq!(Quorum::new(1, [("a".into(), 2), ("b".into(), 3)]).members, 5);
    }
}
