//! The pods that this cache schedules, grouped into units, and the objects that their specs refer to.

mod device_needs;
mod devices;
mod ends;
mod hyper_nodes;
mod jobs;
mod model_labels;
mod movable;
mod queues;
mod rejected_owners;
mod resource_quotas;
mod ungrouped;
mod unsynced_kinds;
mod volumes;

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use ullage_k8s::{
    Pod, Protection,
    group::{GroupKind, GroupSpec, KaiTopology, PodGroup},
};
use ullage_model::{Allocation, LifetimeClass, Name, Occupant, PodInfo, SYSTEM_CLUSTER_CRITICAL, Subgroup};

pub(crate) use self::{
    device_needs::MAX_CLAIM_USERS,
    devices::{DeviceStore, Source},
    ends::{End, MARGIN_SECONDS},
    jobs::Jobs,
    model_labels::{add_labels, model_labels},
    queues::{DEFAULT_QUEUE, QueueSettings, QueueStore, QueueTree, TreeNode},
    rejected_owners::RejectedOwners,
    ungrouped::{Expectation, Ungrouped},
    unsynced_kinds::{NeededBy, UnsyncedKinds},
    volumes::Volumes,
};
use self::{hyper_nodes::HyperNodes, movable::MovablePods, resource_quotas::ResourceQuotas};
use crate::{
    flags::{BackfillFlags, MoveFlags},
    key::{GroupKey, UnitKey},
};

/// Every replica of the cache keeps one, so a new leader needs nothing from the old.
#[derive(Default)]
pub(crate) struct PodStore {
    scheduler_names: Vec<Name>,
    is_preemption_off: bool,
    backfill: BackfillFlags,
    move_flags: MoveFlags,
    movable: MovablePods,
    /// By UID: our pending pods, and all members of our groups.
    pods: HashMap<Name, Box<Pod>>,
    /// The name and UID of each unit's pods, in order. Most units have one, which a tree would waste memory on.
    units: HashMap<UnitKey, Vec<(Name, Name)>>,
    /// Every PodGroup, as none says which scheduler it is for.
    groups: HashMap<GroupKey, Arc<PodGroup>>,
    kai_groups: usize,
    ungrouped: Ungrouped,
    /// By PriorityClass.
    priorities: HashMap<Name, i32>,
    jobs: Jobs,
    queues: QueueStore,
    rejected_owners: RejectedOwners,
    resource_quotas: ResourceQuotas,
    /// By name.
    kai_topologies: HashMap<Name, KaiTopology>,
    volumes: Volumes,
    devices: DeviceStore,
    hyper_nodes: HyperNodes,
    /// By claim: the UIDs of the pods without a node that use it.
    claim_users: HashMap<Name, BTreeSet<Name>>,
    unsynced_kinds: UnsyncedKinds,
}

impl PodStore {
    pub(crate) fn new(scheduler_names: Vec<Name>) -> Self {
        Self { scheduler_names, ..Self::default() }
    }

    pub(crate) fn scheduler_names(&self) -> &[Name] {
        &self.scheduler_names
    }

    pub(crate) fn is_own_scheduler_name(&self, scheduler_name: &str) -> bool {
        self.scheduler_names.iter().any(|name| name == scheduler_name)
    }

    pub(crate) fn set_preemption_off(&mut self, is_off: bool) {
        self.is_preemption_off = is_off;
    }

    pub(crate) fn is_preemption_off(&self) -> bool {
        self.is_preemption_off
    }

    pub(crate) fn set_flags(&mut self, backfill: BackfillFlags, moves: MoveFlags) {
        (self.backfill, self.move_flags) = (backfill, moves);
    }

    pub(crate) fn backfill(&self) -> &BackfillFlags {
        &self.backfill
    }

    pub(crate) fn move_flags(&self) -> &MoveFlags {
        &self.move_flags
    }

    pub(crate) fn movable(&self) -> &MovablePods {
        &self.movable
    }

    pub(crate) fn pod(&self, uid: &str) -> Option<&Pod> {
        self.pods.get(uid).map(|pod| &**pod)
    }

    /// A terminating pod is returned only if its name has not been used again.
    pub(crate) fn pod_named(&self, namespace: &str, name: &str) -> Option<&Pod> {
        let named = self.pods.values().filter(|pod| pod.name == name && pod.namespace == namespace);
        named.map(|pod| &**pod).min_by_key(|pod| pod.terminating)
    }

    pub(crate) fn members(&self, key: &UnitKey) -> impl Iterator<Item = &Pod> + use<'_> {
        self.units.get(key).into_iter().flatten().filter_map(|(_, uid)| self.pod(uid))
    }

    pub(crate) fn count_members(&self, key: &UnitKey) -> usize {
        self.units.get(key).map_or(0, Vec::len)
    }

    pub(crate) fn has_unit(&self, key: &UnitKey) -> bool {
        self.units.contains_key(key)
    }

    pub(crate) fn unit_keys(&self) -> impl Iterator<Item = &UnitKey> {
        self.units.keys()
    }

    /// Returns the unit that the pod was in, and the one that it is in now.
    pub(crate) fn set(&mut self, pod: Pod) -> [Option<UnitKey>; 2] {
        let before = self.remove(&pod.uid);
        if !self.is_own_scheduler_name(&pod.scheduler_name) {
            return [before, None];
        }
        self.movable.add(&pod);
        if pod.group.is_none() && pod.node.is_some() {
            return [before, None];
        }
        let key = UnitKey::of_pod(&pod);
        let members = self.units.entry(key.clone()).or_insert_with(|| Vec::with_capacity(1));
        let member = (pod.name.clone(), pod.uid.clone());
        members.insert(members.partition_point(|other| *other < member), member);
        if pod.node.is_none() {
            for claim in &pod.claims {
                self.claim_users.entry(claim.key.clone()).or_default().insert(pod.uid.clone());
            }
        }
        self.jobs.add_pod(&pod, &key);
        self.devices.add_pod(&pod);
        self.ungrouped.add_pod(&pod, &key);
        self.pods.insert(pod.uid.clone(), pod.into());
        [before, Some(key)]
    }

    /// Returns the unit that the pod was in.
    pub(crate) fn remove(&mut self, uid: &str) -> Option<UnitKey> {
        self.movable.remove(uid);
        let pod = self.pods.remove(uid)?;
        for claim in &pod.claims {
            if self.claim_users.get_mut(&claim.key).is_some_and(|uids| uids.remove(uid) && uids.is_empty()) {
                self.claim_users.remove(&claim.key);
            }
        }
        let key = UnitKey::of_pod(&pod);
        self.jobs.remove_pod(&pod, &key);
        self.devices.remove_pod(&pod);
        self.ungrouped.remove_pod(&pod, &key);
        let members = self.units.get_mut(&key)?;
        members.remove(members.binary_search(&(pod.name, pod.uid)).ok()?);
        if members.is_empty() {
            self.units.remove(&key);
        }
        Some(key)
    }

    /// The units that have a pod without a node which uses the claim.
    pub(crate) fn units_using(&self, claim: &str) -> impl Iterator<Item = UnitKey> + use<'_> {
        self.claim_users.get(claim).into_iter().flatten().filter_map(|uid| self.pod(uid)).map(UnitKey::of_pod)
    }

    pub(crate) fn units_with_claims(&self) -> Vec<UnitKey> {
        self.claim_users.keys().flat_map(|claim| self.units_using(claim)).collect()
    }

    /// The units that have a pod without a node which names the ResourceClaim.
    pub(crate) fn units_claiming(&self, key: &str) -> impl Iterator<Item = UnitKey> + use<'_> {
        self.devices.pending_users(key).filter_map(|uid| self.pod(uid)).map(UnitKey::of_pod)
    }

    /// The units that have a pod without a node which has ResourceClaims or extended resources.
    pub(crate) fn units_with_devices(&self) -> Vec<UnitKey> {
        self.pods
            .values()
            .filter(|pod| pod.node.is_none() && pod.devices.is_some())
            .map(|pod| UnitKey::of_pod(pod))
            .collect()
    }

    /// The units that have a pod without a node whose owner has one of these UIDs.
    pub(crate) fn units_pending_for(&self, owners: &[Name]) -> Vec<UnitKey> {
        let is_theirs = |pod: &&Pod| pod.owner.as_ref().is_some_and(|owner| owners.contains(&owner.uid));
        let pending = self.pods.values().map(|pod| &**pod).filter(|pod| pod.node.is_none());
        pending.filter(is_theirs).map(UnitKey::of_pod).collect()
    }

    pub(crate) fn group(&self, key: &GroupKey) -> Option<&Arc<PodGroup>> {
        self.groups.get(key)
    }

    pub(crate) fn groups(&self) -> impl Iterator<Item = (&GroupKey, &Arc<PodGroup>)> {
        self.groups.iter()
    }

    pub(crate) fn set_group(&mut self, key: GroupKey, group: Option<PodGroup>) {
        if key.0 == GroupKind::Kai {
            self.kai_groups += usize::from(group.is_some());
            self.kai_groups -= usize::from(self.groups.contains_key(&key));
        }
        match group {
            Some(group) => self.groups.insert(key, group.into()),
            None => self.groups.remove(&key),
        };
    }

    pub(crate) fn has_kai_groups(&self) -> bool {
        self.kai_groups > 0
    }

    pub(crate) fn ungrouped(&self) -> &Ungrouped {
        &self.ungrouped
    }

    pub(crate) fn ungrouped_mut(&mut self) -> &mut Ungrouped {
        &mut self.ungrouped
    }

    pub(crate) fn priority_of(&self, class: &str) -> Option<i32> {
        self.priorities.get(class).copied()
    }

    /// The PodGroup that the pod names.
    pub(crate) fn group_of(&self, pod: &Pod) -> Option<&Arc<PodGroup>> {
        pod.gang_terms.as_ref()?.kinds().find_map(|kind| self.group(&(kind, UnitKey::of_pod(pod))))
    }

    /// The value of the PriorityClass that the pod's PodGroup names.
    pub(crate) fn group_priority_of(&self, pod: &Pod) -> Option<i32> {
        self.priority_of(self.group_of(pod)?.terms.priority_class.as_ref()?)
    }

    /// Returns the units whose groups name the class.
    pub(crate) fn set_priority(&mut self, class: Name, value: Option<i32>) -> Vec<UnitKey> {
        let units = self.units_whose_group(|spec| spec.priority_class.as_ref() == Some(&class));
        match value {
            Some(value) => self.priorities.insert(class, value),
            None => self.priorities.remove(&class),
        };
        units
    }

    pub(crate) fn queues(&self) -> &QueueStore {
        &self.queues
    }

    pub(crate) fn queues_mut(&mut self) -> &mut QueueStore {
        &mut self.queues
    }

    /// Whether the pod is in a queue if there are any. Nodes and the cluster do not work without the others of ours.
    pub(crate) fn is_queued(&self, pod: &Pod) -> bool {
        self.is_own_scheduler_name(&pod.scheduler_name)
            && pod.tenure != LifetimeClass::Resident
            && pod.priority < SYSTEM_CLUSTER_CRITICAL
    }

    /// Whether the pod or its PodGroup opts out of preemption for as long as the pod runs.
    pub(crate) fn is_non_preemptible(&self, pod: &Pod) -> bool {
        let of_group = self.group_protections(pod);
        let inherited = of_group.iter().filter(|it| pod.protections.iter().all(|own| own.key != it.key));
        let mut all = pod.protections.iter().chain(inherited);
        all.any(|it| it.below >= SYSTEM_CLUSTER_CRITICAL && it.seconds.is_none() && !it.is_for_minimum)
    }

    /// What the pod's PodGroup says about preempting it.
    pub(crate) fn group_protections(&self, pod: &Pod) -> Vec<Protection> {
        // The store does not keep other schedulers' members, so a later change to their PodGroup would not reach them.
        let group = self.group_of(pod).filter(|_| self.is_own_scheduler_name(&pod.scheduler_name));
        let Some(group) = group else { return Vec::new() };
        let priority = self.group_priority_of(pod).unwrap_or(pod.priority);
        let of_field = group.terms.preemptibility.map(|it| it.protection(priority));
        group.terms.protections.iter().copied().chain(of_field).collect()
    }

    pub(crate) fn jobs(&self) -> &Jobs {
        &self.jobs
    }

    pub(crate) fn jobs_mut(&mut self) -> &mut Jobs {
        &mut self.jobs
    }

    pub(crate) fn rejected_owners(&self) -> &RejectedOwners {
        &self.rejected_owners
    }

    pub(crate) fn rejected_owners_mut(&mut self) -> &mut RejectedOwners {
        &mut self.rejected_owners
    }

    pub(crate) fn resource_quotas(&self) -> &ResourceQuotas {
        &self.resource_quotas
    }

    pub(crate) fn resource_quotas_mut(&mut self) -> &mut ResourceQuotas {
        &mut self.resource_quotas
    }

    pub(crate) fn kai_topology(&self, name: &str) -> Option<&KaiTopology> {
        self.kai_topologies.get(name)
    }

    /// Returns the units whose groups name the Topology.
    pub(crate) fn set_kai_topology(&mut self, name: Name, topology: Option<KaiTopology>) -> Vec<UnitKey> {
        let units = self.units_whose_group(|spec| spec.topology_constraints().any(|it| it.topology == name));
        match topology {
            Some(topology) => self.kai_topologies.insert(name, topology),
            None => self.kai_topologies.remove(&name),
        };
        units
    }

    fn units_whose_group(&self, matches: impl Fn(&GroupSpec) -> bool) -> Vec<UnitKey> {
        let groups = self.groups.iter().filter(|(_, group)| matches(&group.terms));
        groups.map(|((_, unit), _)| unit.clone()).collect()
    }

    pub(crate) fn volumes(&self) -> &Volumes {
        &self.volumes
    }

    pub(crate) fn volumes_mut(&mut self) -> &mut Volumes {
        &mut self.volumes
    }

    pub(crate) fn devices(&self) -> &DeviceStore {
        &self.devices
    }

    pub(crate) fn devices_mut(&mut self) -> &mut DeviceStore {
        &mut self.devices
    }

    /// The pod's path among the subgroups that its PodGroup has now.
    pub(crate) fn subgroups_of(&self, pod: &Pod) -> Vec<Subgroup> {
        match self.group_of(pod) {
            Some(group) if self.is_own_scheduler_name(&pod.scheduler_name) => {
                group.terms.subgroups.path_of(&pod.labels)
            }
            _ => Vec::new(),
        }
    }

    pub(crate) fn set_subgroups(&mut self, uid: &str, path: Vec<Subgroup>) {
        if let Some(pod) = self.pods.get_mut(uid) {
            pod.subgroups = path;
        }
    }

    pub(crate) fn hyper_nodes(&self) -> &HyperNodes {
        &self.hyper_nodes
    }

    pub(crate) fn hyper_nodes_mut(&mut self) -> &mut HyperNodes {
        &mut self.hyper_nodes
    }

    pub(crate) fn unsynced_kinds(&self) -> &UnsyncedKinds {
        &self.unsynced_kinds
    }

    pub(crate) fn unsynced_kinds_mut(&mut self) -> &mut UnsyncedKinds {
        &mut self.unsynced_kinds
    }
}

/// The pod's role in its gang. Empty if it has none.
pub(crate) fn role_of(pod: &Pod) -> &Name {
    static NONE: Name = Name::new_static("");
    pod.gang_terms.as_ref().map_or(&NONE, |terms| &terms.role)
}

/// The pod on `node`, for the cluster state. It is assumed unless the pod has a node itself.
pub(crate) fn occupant(pod: &Pod, node: Name, Allocation { mounts, zones }: Allocation) -> Occupant {
    let info = PodInfo {
        namespace: pod.namespace.clone(),
        name: pod.name.clone(),
        labels: model_labels(pod),
        priority: pod.priority,
        created: pod.created,
        is_leaving: pod.terminating,
        gang: if pod.group.is_some() { UnitKey::of_pod(pod).to_name() } else { Name::default() },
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
        pod: Some(info.into()),
        mounts,
        zones,
    }
}
