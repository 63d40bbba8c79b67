//! The pods that are ours to schedule, the PodGroups that they may name, and the units that they form.

mod census;
mod need;
mod terms;
mod unlisted;

use std::{collections::BTreeSet, fmt::Display, sync::Arc};

use foldhash::HashMap;
use ullage_k8s::{
    Condition, Obstacle, Pod,
    group::{Dialect, PodGroup},
};
use ullage_model::{Allocation, Name, Occupant, PodInfo};

pub(crate) use self::unlisted::NeededBy;
use self::unlisted::Unlisted;
pub(super) use self::{
    census::{UnitPods, role_of},
    need::{MISSING_MEMBERS, PreEnqueue, Rank},
};
use super::volumes::Volumes;

/// The reasons for which a leader evicts.
pub(super) const PART_BOUND: &str = "PartBound";
pub(super) const LATE_BIND: &str = "LateBind";
pub(crate) const PREEMPTED: &str = "Preempted";

/// A PodGroup's kind, and the key of the unit that has its name.
pub(crate) type GroupKey = (Dialect, Name);

#[derive(Default)]
pub(super) struct PodStore {
    scheduler_names: Vec<Name>,
    /// By UID: our pending pods, and all members of our groups.
    pods: HashMap<Name, Box<Pod>>,
    /// By unit key: the name and UID of each pod, in order. Most units have one, which a tree would waste memory on.
    units: HashMap<Name, Vec<(Name, Name)>>,
    /// All of them, as none says whose it is.
    groups: HashMap<GroupKey, Arc<PodGroup>>,
    /// By class.
    priorities: HashMap<Name, i32>,
    pub(super) volumes: Volumes,
    /// By claim: the UIDs of the pods without a node that name it.
    claimants: HashMap<Name, BTreeSet<Name>>,
    unlisted: Unlisted,
}

impl PodStore {
    pub(super) fn new(scheduler_names: Vec<Name>) -> Self {
        Self { scheduler_names, ..Self::default() }
    }

    pub(super) fn pod(&self, uid: &str) -> Option<&Pod> {
        self.pods.get(uid).map(|pod| &**pod)
    }

    /// One that is being deleted is taken only if its name has not been used again.
    pub(super) fn pod_named(&self, namespace: &str, name: &str) -> Option<&Pod> {
        let named = self.pods.values().filter(|pod| pod.name == name && pod.namespace == namespace);
        named.map(|pod| &**pod).min_by_key(|pod| pod.terminating)
    }

    pub(super) fn scheduler_names(&self) -> &[Name] {
        &self.scheduler_names
    }

    pub(super) fn answers_to(&self, scheduler_name: &str) -> bool {
        self.scheduler_names.iter().any(|name| name == scheduler_name)
    }

    pub(super) fn members(&self, key: &str) -> impl Iterator<Item = &Pod> + use<'_> {
        self.units.get(key).into_iter().flatten().filter_map(|(_, uid)| self.pod(uid))
    }

    pub(super) fn count_members(&self, key: &str) -> usize {
        self.units.get(key).map_or(0, Vec::len)
    }

    /// `None` once the kind has been listed.
    pub(super) fn set_unlisted(&mut self, kind: &'static str, needed_by: Option<NeededBy>) {
        self.unlisted.set(kind, needed_by);
    }

    /// Adds to the reason for which a unit waits, if nobody may be preempted.
    pub(super) fn explain_preemption(&self, message: &mut String) {
        if let Some(kind) = self.unlisted.for_preemption() {
            *message += &format!("; nobody is preempted while the cache cannot list {kind}");
        }
    }

    pub(super) fn has_unit(&self, key: &str) -> bool {
        self.units.contains_key(key)
    }

    pub(super) fn unit_keys(&self) -> impl Iterator<Item = &Name> {
        self.units.keys()
    }

    /// Returns the keys of the units that the pod left or is in.
    pub(super) fn set(&mut self, pod: Pod) -> impl Iterator<Item = Name> + use<> {
        let left = self.remove(&pod.uid);
        let matters = pod.group.is_some() || pod.node.is_none();
        let joined = (matters && self.answers_to(&pod.scheduler_name)).then(|| {
            let key = unit_key(&pod);
            let (members, member) = (
                self.units.entry(key.clone()).or_insert_with(|| Vec::with_capacity(1)),
                (pod.name.clone(), pod.uid.clone()),
            );
            members.insert(members.partition_point(|other| *other < member), member);
            for claim in pod.claims.iter().filter(|_| pod.node.is_none()) {
                self.claimants.entry(claim.key.clone()).or_default().insert(pod.uid.clone());
            }
            self.pods.insert(pod.uid.clone(), pod.into());
            key
        });
        left.into_iter().chain(joined)
    }

    /// Returns the key of the unit that the pod left.
    pub(super) fn remove(&mut self, uid: &str) -> Option<Name> {
        let pod = self.pods.remove(uid)?;
        for claim in &pod.claims {
            if self.claimants.get_mut(&claim.key).is_some_and(|uids| uids.remove(uid) && uids.is_empty()) {
                self.claimants.remove(&claim.key);
            }
        }
        let key = unit_key(&pod);
        let members = self.units.get_mut(&key)?;
        members.remove(members.binary_search(&(pod.name, pod.uid)).ok()?);
        if members.is_empty() {
            self.units.remove(&key);
        }
        Some(key)
    }

    /// The keys of the units that have a pod without a node which names the claim.
    pub(super) fn claimants_of(&self, claim: &str) -> impl Iterator<Item = Name> + use<'_> {
        self.claimants.get(claim).into_iter().flatten().filter_map(|uid| self.pod(uid)).map(unit_key)
    }

    pub(super) fn all_claimants(&self) -> Vec<Name> {
        self.claimants.keys().flat_map(|claim| self.claimants_of(claim)).collect()
    }

    pub(super) fn group(&self, key: &GroupKey) -> Option<&Arc<PodGroup>> {
        self.groups.get(key)
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = (&GroupKey, &Arc<PodGroup>)> {
        self.groups.iter()
    }

    pub(super) fn set_group(&mut self, key: GroupKey, group: Option<PodGroup>) {
        let _ = match group {
            Some(group) => self.groups.insert(key, group.into()),
            None => self.groups.remove(&key),
        };
    }

    pub(super) fn priority_of(&self, class: &str) -> Option<i32> {
        self.priorities.get(class).copied()
    }

    /// Returns the keys of the units whose groups name the class.
    pub(super) fn set_priority(&mut self, class: Name, value: Option<i32>) -> Vec<Name> {
        let naming =
            self.groups.iter().filter(|(_, group)| group.terms.priority_class.as_ref() == Some(&class));
        let units = naming.map(|((_, unit), _)| unit.clone()).collect();
        let _ = match value {
            Some(value) => self.priorities.insert(class, value),
            None => self.priorities.remove(&class),
        };
        units
    }
}

pub(super) fn unit_key(pod: &Pod) -> Name {
    match &pod.group {
        Some(group) => group_key(format_args!("{}/{group}", pod.namespace)),
        None => format!("pod/{}", pod.uid).into(),
    }
}

/// The pod on `node`. It is a hold until the pod has a node itself.
pub(super) fn occupant(pod: &Pod, node: Name, Allocation { mounts, zones }: Allocation) -> Occupant {
    let profile = PodInfo {
        namespace: pod.namespace.clone(),
        name: pod.name.clone(),
        labels: pod.labels.clone(),
        priority: pod.priority,
        created: pod.created,
        is_leaving: pod.terminating,
        gang: if pod.group.is_some() { unit_key(pod) } else { Name::default() },
        role: role_of(pod).clone(),
        is_head: pod.is_head,
        is_nominated: false,
        presence: pod.template.presence.clone(),
    };
    Occupant {
        uid: pod.uid.clone(),
        node,
        requests: pod.template.requests.clone(),
        held: pod.node.is_none(),
        tenure: pod.tenure.clone(),
        pod: Some(profile.into()),
        mounts,
        zones,
    }
}

/// `id` is `NAMESPACE/NAME`.
pub(super) fn group_key(id: impl Display) -> Name {
    format!("group/{id}").into()
}

pub(super) fn is_group(key: &str) -> bool {
    key.starts_with("group/")
}

/// A condition with a message that is safe to store and show.
pub(super) fn condition(reason: &'static str, message: &str) -> Condition {
    Condition { reason: Name::new_static(reason), message: ullage_mesh::clip(message).into() }
}

/// `who` is a pod or a PodGroup.
pub(super) fn obstructed(who: &str, obstacle: &Obstacle) -> Condition {
    match obstacle {
        Obstacle::InvalidGroup(why) => condition("InvalidGroup", &format!("{who}: {why}")),
        Obstacle::Unsupported(field) => condition(
            "Unsupported",
            &format!("{who} uses {field}, which Ullage does not implement; use another scheduler for it"),
        ),
    }
}
