//! The state of a cluster: nodes, their reports, and what takes up resources on them.
//!
//! The state is a function of the objects, never of the order in which they came. A node's slot lives while
//! anything refers to it, because nodes, reports and pods arrive on separate watches.

pub(crate) mod account;
mod budgets;
mod columns;
mod device_changes;
mod evictions;
mod journal;
mod node_occupants;
mod occupant;
mod occupant_index;
mod queue_changes;
mod queues;
mod replica_hosts;
mod requested;
mod selection;
mod terms;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
};

use foldhash::HashMap;

pub use self::{
    account::QueueUse,
    budgets::Budget,
    columns::Column,
    journal::{Touch, Version},
    occupant::{LifetimeClass, Occupant, OccupantKind},
    queues::Queues,
    replica_hosts::ReplicaHost,
};
use self::{
    budgets::Budgets,
    columns::Columns,
    evictions::{EasierToEvict, EvictionJournal},
    journal::Journal,
    node_occupants::{AttachedVolume, NodeOccupants},
    occupant_index::OccupantIndex,
    replica_hosts::ReplicaHosts,
    requested::{ByLifetime, ByPriority, Requested},
};
use crate::{
    Details, FilterFailure, Gang, HostPort, Labels, Name, Node, PodInfo, PodSelector, PodTerm, Purpose,
    Report, Reservation, Resources, SchedulingSpec, Volume, batch, devices::Devices, numa,
};

/// Pod counts that have missed more arrivals and departures than this are rebuilt.
const POD_JOURNAL_LEN: usize = 16_384;

/// A node's dense index in one [`Cluster`]. The index may be reused once nothing refers to the node.
pub type NodeId = usize;

/// Creates, replaces or removes one object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// A node, by name.
    Node(Arc<Node>),
    /// The name of a node that is gone.
    NodeRemoved(Name),
    /// A report, by node name.
    Report(Report),
    /// The name of a node whose report is gone.
    ReportRemoved(Name),
    /// An occupant, by UID.
    Occupant(Occupant),
    /// The UID of an occupant that is gone.
    OccupantRemoved(Name),
    /// A namespace's labels, or `None` if the namespace is gone.
    Namespace(Name, Option<Labels>),
    /// A PersistentVolume, or `None` if it is no longer available.
    Volume(Name, Option<Arc<Volume>>),
    /// A PodDisruptionBudget by `NAMESPACE/NAME`, or `None` if it is gone.
    Budget(Name, Option<Budget>),
    /// A gang by its unit key, or `None` if it has no member on a node.
    Gang(Name, Option<Gang>),
}

/// Everything that is known under one node name.
#[derive(Debug, Default)]
struct Slot {
    node: Option<Arc<Node>>,
    report: Option<Report>,
    /// The allocatable of the Node, its report and its devices together. Empty without a Node.
    allocatable: Resources,
    requested: ByLifetime,
    preemptible: ByPriority,
    occupants: NodeOccupants,
}

/// The state of a cluster, as far as scheduling reads it. The cache and each scheduler keep one.
///
/// [`apply`](Self::apply) keeps the indexes up to date and writes journals, from which derived state such as the
/// engine's rankings catches up without a scan.
#[derive(Debug, Default)]
pub struct Cluster {
    ids: HashMap<Name, NodeId>,
    slots: Vec<Slot>,
    vacant: Vec<NodeId>,
    /// Boxed, because a hash table is up to half empty, and exists twice while it grows.
    occupants: HashMap<Name, Box<Occupant>>,
    namespaces: HashMap<Name, Labels>,
    volumes: BTreeMap<Name, Arc<Volume>>,
    budgets: Budgets,
    gangs: HashMap<Name, Gang>,
    /// By the key of a starving unit: the date until which others may use its reservation.
    backfill_dates: BTreeMap<Name, i64>,
    queues: Queues,
    devices: Devices,

    node_count: usize,
    /// How many nodes have NUMA zones and a topology policy that rejects pods.
    strict_numa_nodes: usize,
    columns: Columns,
    index: OccupantIndex,
    /// Built when it is first read, so that the cache, which scores no node, pays nothing.
    replica_hosts: OnceLock<ReplicaHosts>,

    node_journal: Journal<(NodeId, Touch)>,
    /// The nodes that came, went or changed their labels or taints.
    label_journal: Journal<NodeId>,
    /// Each pod that came (1) or went (-1). Restarted when a namespace changes, since selectors read its labels.
    pod_journal: Journal<(NodeId, Arc<PodInfo>, i8)>,
    /// Only the version is read, which changes with the volumes.
    volume_journal: Journal<()>,
    eviction_journal: EvictionJournal,
}

/// Sets or removes an entry of any kind of map, and says whether that made a difference.
macro_rules! set_or_remove {
    ($map:expr, $key:expr, $value:expr) => {
        match $value {
            Some(value) => $map.insert($key, value.clone()) != Some(value),
            None => $map.remove(&$key).is_some(),
        }
    };
}

/// Changes.
impl Cluster {
    /// Applies one change, and says whether it made a difference.
    pub fn apply(&mut self, change: Change) -> bool {
        match change {
            Change::Node(node) => self.set_in_slot(&node.name.clone(), |slot| &mut slot.node, Some(node)),
            Change::NodeRemoved(name) => self.set_in_slot(&name, |slot| &mut slot.node, None),
            Change::Report(report) => {
                self.set_in_slot(&report.node.clone(), |slot| &mut slot.report, Some(report))
            }
            Change::ReportRemoved(name) => self.set_in_slot(&name, |slot| &mut slot.report, None),
            Change::Occupant(occupant) => self.set_occupant(occupant),
            Change::OccupantRemoved(uid) => self.remove_occupant(&uid).is_some(),
            Change::Namespace(name, labels) => {
                let is_changed = set_or_remove!(self.namespaces, name, labels);
                if is_changed {
                    self.pod_journal = Journal::default();
                }
                is_changed
            }
            Change::Volume(name, volume) => {
                let is_changed = set_or_remove!(self.volumes, name, volume);
                if is_changed {
                    self.volume_journal.record((), 0);
                }
                is_changed
            }
            Change::Budget(key, budget) => self.set_budget(&key, budget),
            Change::Gang(key, gang) => {
                let is_changed = set_or_remove!(self.gangs, key.clone(), gang);
                if is_changed {
                    self.eviction_journal.record(EasierToEvict::Gang(key));
                }
                is_changed
            }
        }
    }

    /// Lets units that end by `date` use what is reserved for the starving unit with this key. Says whether that made a
    /// difference.
    pub fn set_backfill_date(&mut self, unit: Name, date: Option<i64>) -> bool {
        set_or_remove!(self.backfill_dates, unit, date)
    }

    /// Removes an occupant for a dry run. A bound pod must be put back, and until then its NUMA zones count as free
    /// whatever its node's report says.
    pub fn take(&mut self, uid: &str) -> Option<Occupant> {
        self.remove_for_dry_run(uid).map(|occupant| *occupant)
    }

    /// The changes that build this state from nothing, nodes first. [Queues](Queues::snapshot),
    /// [devices](Devices::snapshot) and [backfill dates](Self::backfill_dates) have their own.
    pub fn snapshot(&self) -> Vec<Change> {
        let nodes = self.slots.iter().filter_map(|slot| slot.node.clone()).map(Change::Node);
        let reports = self.slots.iter().filter_map(|slot| slot.report.clone()).map(Change::Report);
        let mut changes: Vec<_> = nodes.chain(reports).collect();
        let Self { namespaces, volumes, budgets, gangs, .. } = self;
        changes.extend(namespaces.iter().map(|(name, it)| Change::Namespace(name.clone(), Some(it.clone()))));
        changes.extend(volumes.iter().map(|(name, it)| Change::Volume(name.clone(), Some(it.clone()))));
        changes.extend(budgets.iter().map(|(key, it)| Change::Budget(key.clone(), Some(it.clone()))));
        changes.extend(gangs.iter().map(|(key, it)| Change::Gang(key.clone(), Some(it.clone()))));
        let occupants = (0..self.slots.len()).flat_map(|id| self.occupants_on(id));
        changes.extend(occupants.cloned().map(Change::Occupant));
        changes
    }

    /// Replaces the Node or the report in a slot.
    fn set_in_slot<T: PartialEq>(
        &mut self,
        name: &Name,
        part: fn(&mut Slot) -> &mut Option<T>,
        new: Option<T>,
    ) -> bool {
        if new.is_none() && self.id(name).is_none() {
            return false;
        }
        let id = self.id_or_insert(name);
        let slot = &mut self.slots[id];
        if *part(slot) == new {
            return false;
        }
        let old_node = slot.node.clone();
        let old_details = slot.report.as_ref().map(|report| report.details.clone());
        self.charge_node(id, -1);
        *part(&mut self.slots[id]) = new;
        self.update_allocatable(id);
        self.charge_node(id, 1);

        let slot = &self.slots[id];
        self.node_count =
            self.node_count + usize::from(slot.node.is_some()) - usize::from(old_node.is_some());
        let details = [old_details.as_deref(), slot.report.as_ref().map(|report| &*report.details)];
        let [was_strict, is_strict] =
            details.map(|details| usize::from(details.is_some_and(numa::is_strict)));
        self.strict_numa_nodes = self.strict_numa_nodes + is_strict - was_strict;

        let [old_labels, labels] =
            [&old_node, &slot.node].map(|node| node.as_ref().map(|node| (&node.labels, &node.taints)));
        if labels != old_labels {
            self.label_journal.record(id, self.slots.len());
        }
        let [old_filtered, filtered] =
            details.map(|details| details.map(|Details { taints, properties, .. }| (taints, properties)));
        let touch = if slot.node != old_node {
            Touch::Node
        } else if filtered != old_filtered {
            Touch::Report
        } else {
            Touch::Room
        };
        self.record_touch(name, id, touch);
        true
    }

    fn update_allocatable(&mut self, id: NodeId) {
        let slot = &mut self.slots[id];
        for (resource, _) in slot.allocatable.iter() {
            self.columns.remove(resource, id);
        }
        slot.allocatable = match (&slot.node, &slot.report) {
            (Some(node), Some(report)) => node.allocatable.or(&report.allocatable),
            (Some(node), None) => node.allocatable.clone(),
            (None, _) => Resources::default(),
        };
        slot.allocatable = batch::with_both_names(&slot.allocatable);
        if let Some(node) = slot.node.as_ref().filter(|_| !self.devices.is_empty()) {
            let own = slot.allocatable.filter(|_, amount| amount > 0);
            slot.allocatable = own.or(&self.devices.allocatable(node)).or(&slot.allocatable);
        }
        for (resource, amount) in slot.allocatable.iter() {
            self.columns.insert(resource, id, amount, slot.requested.get(resource).total());
        }
    }

    fn set_budget(&mut self, key: &Name, budget: Option<Budget>) -> bool {
        if self.budget(key) == budget.as_ref() {
            return false;
        }
        if let Some(old) = self.budgets.set(key, budget)
            && self.budget(key).is_none_or(|new| new.allowed > old.allowed || new.selector != old.selector)
        {
            self.eviction_journal.record(EasierToEvict::Covered(budgets::selector_of(key, &old).into()));
        }
        true
    }

    fn set_occupant(&mut self, occupant: Occupant) -> bool {
        if let Some(known) = self.occupants.get_mut(&occupant.uid) {
            if **known == occupant {
                return false;
            }
            // Every bind ends like this, and only preemption can tell an assumed pod from a bound one.
            if occupant.is_bind_of(known) {
                (known.held, known.pod) = (false, occupant.pod.clone());
                self.queues.note_bind(&occupant);
                if let Some(id) = self.id(&occupant.node) {
                    self.update_preemptible(&occupant, id, 1);
                    self.eviction_journal.record(EasierToEvict::Node(occupant.node));
                }
                return true;
            }
        }
        self.insert_occupant(occupant.into());
        true
    }

    /// Returns the occupant that had the same UID.
    pub(crate) fn insert_occupant(&mut self, occupant: Box<Occupant>) -> Option<Box<Occupant>> {
        let replaced = self.remove_occupant(&occupant.uid);
        if replaced.is_some() {
            self.eviction_journal.record(EasierToEvict::Node(occupant.node.clone()));
        }
        self.update_indexes(&occupant, 1);
        self.occupants.insert(occupant.uid.clone(), occupant);
        replaced
    }

    pub(crate) fn remove_occupant(&mut self, uid: &str) -> Option<Box<Occupant>> {
        let occupant = self.occupants.remove(uid)?;
        self.update_indexes(&occupant, -1);
        Some(occupant)
    }

    /// See [`take`](Self::take).
    pub(crate) fn remove_for_dry_run(&mut self, uid: &str) -> Option<Box<Occupant>> {
        let occupant = self.remove_occupant(uid)?;
        if let Some(id) = self.id(&occupant.node) {
            self.slots[id].occupants.note_dry_run_removal(&occupant);
        }
        self.set_claim_user_removed(uid, true);
        Some(occupant)
    }

    /// Adds (`sign` 1) or removes (`sign` -1) an occupant in every sum, index and journal.
    fn update_indexes(&mut self, occupant: &Occupant, sign: i8) {
        let id = self.id_or_insert(&occupant.node);
        let slot = &mut self.slots[id];
        slot.occupants.update(occupant, sign);
        self.index.update(occupant, sign);
        self.queues.count_occupant(occupant, slot.node.as_deref(), sign);
        for (resource, amount) in occupant.requests.iter() {
            let amount = i128::from(sign) * i128::from(amount);
            let total = slot.requested.add(resource, occupant.lifetime_class(), amount);
            self.columns.set_requested(resource, id, total);
        }
        if let Some(pod) = &occupant.pod {
            self.pod_journal.record((id, pod.clone(), sign), POD_JOURNAL_LEN);
            if let Some(replica_hosts) = self.replica_hosts.get_mut() {
                replica_hosts.update(pod, id, sign);
            }
        }
        self.update_preemptible(occupant, id, sign);
        self.update_holders(occupant, sign);
        self.record_touch(&occupant.node, id, Touch::Room);
    }

    /// Adds (`sign` 1) or removes (`sign` -1) an occupant in what preemption reads.
    fn update_preemptible(&mut self, occupant: &Occupant, id: NodeId, sign: i8) {
        if let Some(pod) = occupant.pod_info()
            && !pod.gang.is_empty()
        {
            self.eviction_journal.record(EasierToEvict::Gang(pod.gang.clone()));
        }
        if let Ok(pod) = occupant.as_preemptible() {
            for (resource, amount) in occupant.requests.iter() {
                self.slots[id].preemptible.add(pod.priority, resource, i128::from(sign) * i128::from(amount));
            }
        }
    }

    fn id_or_insert(&mut self, name: &Name) -> NodeId {
        if let Some(id) = self.id(name) {
            return id;
        }
        let id = self.vacant.pop().unwrap_or(self.slots.len());
        if id == self.slots.len() {
            self.slots.push(Slot::default());
        }
        self.ids.insert(name.clone(), id);
        id
    }

    /// Records a change to a slot, and frees the slot if nothing refers to it any more.
    fn record_touch(&mut self, name: &Name, id: NodeId, touch: Touch) {
        self.node_journal.record_once((id, touch), self.slots.len());
        let slot = &self.slots[id];
        if slot.node.is_none() && slot.report.is_none() && slot.occupants.uids().is_empty() {
            self.ids.remove(name);
            self.vacant.push(id);
        }
    }
}

/// Nodes and their resources.
impl Cluster {
    /// Every [`NodeId`] is below this.
    pub fn id_limit(&self) -> usize {
        self.slots.len()
    }

    /// How many Nodes there are.
    pub fn node_count(&self) -> usize {
        self.node_count
    }

    /// The index of the node called `name`.
    pub fn id(&self, name: &str) -> Option<NodeId> {
        self.ids.get(name).copied()
    }

    /// The Node at `id`, if there is one.
    pub fn node(&self, id: NodeId) -> Option<&Node> {
        self.slots.get(id)?.node.as_deref()
    }

    /// Like [`node`](Self::node), for a caller that keeps the Node.
    pub fn shared_node(&self, id: NodeId) -> Option<&Arc<Node>> {
        self.slots.get(id)?.node.as_ref()
    }

    /// The Node called `name`, if there is one.
    pub fn node_named(&self, name: &str) -> Option<&Node> {
        self.node(self.id(name)?)
    }

    /// Every Node, by index.
    pub fn nodes(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.slots.iter().enumerate().filter_map(|(id, slot)| Some((id, slot.node.as_deref()?)))
    }

    /// The report of the node at `id`.
    pub fn report(&self, id: NodeId) -> Option<&Report> {
        self.slots.get(id)?.report.as_ref()
    }

    /// The allocatable of the node at `id`, its report and its devices together.
    pub fn allocatable(&self, id: NodeId) -> Resources {
        self.slots.get(id).map(|slot| slot.allocatable.clone()).unwrap_or_default()
    }

    /// What the pods on the node at `id` request, which may be more than is allocatable.
    pub fn requested(&self, id: NodeId) -> Resources {
        self.slots.get(id).map(|slot| slot.requested.to_resources(Requested::by_pods)).unwrap_or_default()
    }

    /// What is reserved on the node at `id`, whether it is free yet or not.
    pub fn reserved(&self, id: NodeId) -> Resources {
        self.slots
            .get(id)
            .map(|slot| slot.requested.to_resources(Requested::by_reservations))
            .unwrap_or_default()
    }

    /// What the bound pods below `priority` request of `resource` at `id`, without DaemonSet and static pods. No
    /// preemption there frees more.
    pub fn requested_below(&self, id: NodeId, resource: &str, priority: i32) -> i128 {
        self.slots.get(id).map_or(0, |slot| slot.preemptible.below(priority, resource))
    }

    /// What would be free of `resource` at `id` with only DaemonSet and static pods left, and services if they stay.
    pub fn drained(&self, id: NodeId, resource: &str, services_stay: bool) -> i64 {
        self.allocatable_minus(id, resource, |requested| requested.after_drain(services_stay))
    }

    /// What is free of `resource` at `id`. Negative if the node is overcommitted.
    pub fn signed_free(&self, id: NodeId, resource: &str) -> i128 {
        let Some(slot) = self.slots.get(id) else { return 0 };
        i128::from(slot.allocatable.get(resource).unwrap_or(0)) - slot.requested.get(resource).total()
    }

    /// Like [`signed_free`](Self::signed_free), were nothing reserved on the node.
    pub fn free_without_reservations(&self, id: NodeId, resource: &str) -> i128 {
        let Some(slot) = self.slots.get(id) else { return 0 };
        i128::from(slot.allocatable.get(resource).unwrap_or(0)) - slot.requested.get(resource).by_pods()
    }

    fn allocatable_minus(&self, id: NodeId, resource: &str, part: impl Fn(Requested) -> i128) -> i64 {
        let Some(slot) = self.slots.get(id) else { return 0 };
        let allocatable = i128::from(slot.allocatable.get(resource).unwrap_or(0));
        (allocatable - part(slot.requested.get(resource))).clamp(0, allocatable) as i64
    }

    /// Every node's allocatable and free amount of `resource`. All zero if no node has any.
    pub fn column(&self, resource: &str) -> &Column {
        self.columns.get(resource)
    }

    /// Whether `spec` requests more of some resource than any node has, so that no eviction or wait can help it.
    pub fn exceeds_every_node(&self, spec: &SchedulingSpec) -> bool {
        spec.requests.iter().any(|(name, amount)| !self.column(name).has_capacity_for(amount))
    }

    /// Applies the static filters to the node at `id`, and checks that the requests of `spec` are free there.
    pub fn fit(
        &self,
        spec: &SchedulingSpec,
        id: NodeId,
        may_take: impl Fn(&Reservation) -> bool,
    ) -> Result<(), FilterFailure> {
        self.check_static_filters(spec, id)?;
        self.check_free(id, &spec.requests, may_take)
    }

    /// Applies the filters on the Node and on its report, which do not depend on what runs there.
    pub fn check_static_filters(&self, spec: &SchedulingSpec, id: NodeId) -> Result<(), FilterFailure> {
        spec.check_node(self.node(id).ok_or(FilterFailure::Absent)?)?;
        if let Some(report) = self.report(id)
            && !spec.tolerates_all(spec.reported_taints(&report.details))
        {
            return Err(FilterFailure::Tainted);
        }
        Ok(())
    }

    /// Checks that `requests` are free on the node at `id`. Reservations that `may_take` accepts count as free.
    pub fn check_free(
        &self,
        id: NodeId,
        requests: &Resources,
        may_take: impl Fn(&Reservation) -> bool,
    ) -> Result<(), FilterFailure> {
        let usable: Vec<_> =
            self.reserved_on(id).filter(|occupant| occupant.reservation().is_some_and(&may_take)).collect();
        for (name, amount) in requests.iter() {
            let free = if usable.is_empty() {
                self.column(name).free(id)
            } else {
                let usable: i128 = usable.iter().filter_map(|it| it.requests.get(name)).map(i128::from).sum();
                self.allocatable_minus(id, name, |requested| requested.total() - usable)
            };
            if amount > free {
                return Err(FilterFailure::Insufficient(name.clone()));
            }
        }
        Ok(())
    }

    pub(crate) fn has_strict_numa_nodes(&self) -> bool {
        self.strict_numa_nodes > 0
    }
}

/// Occupants.
impl Cluster {
    /// The occupant with this UID.
    pub fn occupant(&self, uid: &str) -> Option<&Occupant> {
        self.occupants.get(uid).map(|occupant| &**occupant)
    }

    /// Every occupant, in no order.
    pub fn occupants(&self) -> impl Iterator<Item = &Occupant> {
        self.occupants.values().map(|occupant| &**occupant)
    }

    /// The occupants of the node at `id`, in no order.
    pub fn occupants_on(&self, id: NodeId) -> impl Iterator<Item = &Occupant> {
        let uids = self.slots.get(id).map_or(&[][..], |slot| slot.occupants.uids());
        uids.iter().filter_map(|uid| self.occupant(uid))
    }

    /// Each unit's reservation, in the order of the units' keys.
    pub fn reservations(&self) -> impl ExactSizeIterator<Item = &Reservation> {
        self.index.reservations()
    }

    /// The reservations of the unit with the key `unit` and of each priority and purpose that `is_wanted` accepts, and
    /// perhaps more. Thousands of preemptors may have one, and most often none is wanted.
    pub(crate) fn reservations_like(
        &self,
        unit: &str,
        is_wanted: impl Fn(i32, Purpose) -> bool,
    ) -> impl Iterator<Item = &Reservation> {
        let wants_others =
            self.index.reservation_kinds().any(|(priority, purpose)| is_wanted(priority, purpose));
        let all = wants_others.then(|| self.reservations()).into_iter().flatten();
        all.chain(self.index.reservation_of(unit).filter(|_| !wants_others))
    }

    /// The reserved resources and nominated pods of the unit with this key.
    pub fn reserved_for(&self, unit: &str) -> impl Iterator<Item = &Occupant> + use<'_> {
        self.index.reserved_for(unit).filter_map(|uid| self.occupant(uid))
    }

    /// The reserved resources and nominated pods on the node at `id`.
    pub fn reserved_on(&self, id: NodeId) -> impl Iterator<Item = &Occupant> {
        let uids = self.slots.get(id).map_or(&[][..], |slot| slot.occupants.reserved_uids());
        uids.iter().filter_map(|uid| self.occupant(uid))
    }

    /// The pods that use the claim `NAMESPACE/NAME`.
    pub fn users_of(&self, claim: &str) -> impl Iterator<Item = &Occupant> + use<'_> {
        self.index.users_of(claim).filter_map(|uid| self.occupant(uid))
    }

    /// The gang's bound and assumed members that are not terminating, in the order of their UIDs.
    pub fn gang_members(&self, key: &str) -> impl Iterator<Item = (&Occupant, &PodInfo)> + use<'_> {
        let members = self.index.gang_members(key).filter_map(|uid| self.occupant(uid));
        members
            .filter_map(|member| Some((member, member.pod_info()?)))
            .filter(|(_, pod)| !pod.is_terminating())
    }

    /// The nodes that have [replicas](crate::derived_labels::replica_of) of the owner with this UID, in ascending order.
    /// Terminating and nominated pods do not count.
    pub fn replica_hosts(&self, owner: &str) -> &[ReplicaHost] {
        let all = self.replica_hosts.get_or_init(|| {
            let mut all = ReplicaHosts::default();
            for id in 0..self.slots.len() {
                for pod in self.occupants_on(id).filter_map(Occupant::pod_info) {
                    all.update(pod, id, 1);
                }
            }
            all
        });
        all.of(owner)
    }

    /// Each priority that some bound or assumed pod has, and whether that pod is terminating. In no order.
    pub fn priorities(&self) -> impl Iterator<Item = (i32, bool)> {
        self.index.priorities()
    }

    /// The distinct affinity terms of existing pods that select a pod with this namespace and these labels.
    pub fn terms_about<'a>(
        &'a self,
        namespace: &'a Name,
        labels: &'a Labels,
    ) -> impl Iterator<Item = &'a Arc<PodTerm>> {
        self.index
            .candidate_terms(namespace, labels)
            .filter(|term| term.pods.matches(namespace, labels, self))
    }

    /// Every pod that the selector matches, and perhaps more.
    pub(crate) fn candidates_for(&self, selector: &PodSelector) -> Vec<&Occupant> {
        let uids = self.index.candidates_for(selector, self.occupants());
        uids.into_iter().filter_map(|uid| self.occupant(uid)).collect()
    }

    pub(crate) fn pods_having(&self, term: &PodTerm) -> Vec<&Occupant> {
        self.index.pods_having(term).filter_map(|uid| self.occupant(uid)).collect()
    }

    /// Whether a pod has chosen this available volume for one of its claims.
    pub(crate) fn is_chosen(&self, volume: &str) -> bool {
        self.index.is_chosen(volume)
    }

    pub(crate) fn ports(&self, id: NodeId) -> &[HostPort] {
        self.slots.get(id).map_or(&[], |slot| slot.occupants.ports())
    }

    pub(crate) fn attached(&self, id: NodeId) -> &[AttachedVolume] {
        self.slots.get(id).map_or(&[], |slot| slot.occupants.attached())
    }

    /// The NUMA-aligned pods that a dry run has [removed](Self::take) from the node at `id`.
    pub(crate) fn removed_for_dry_run(&self, id: NodeId) -> &[Occupant] {
        self.slots.get(id).map_or(&[], |slot| slot.occupants.removed_for_dry_run())
    }
}

/// Objects that belong to no node.
impl Cluster {
    /// The quorum and priority of the gang with this unit key.
    pub fn gang(&self, key: &str) -> Option<&Gang> {
        self.gangs.get(key)
    }

    /// By the key of a starving unit: the date until which others may use its reservation, in Unix seconds.
    pub fn backfill_dates(&self) -> &BTreeMap<Name, i64> {
        &self.backfill_dates
    }

    /// The PodDisruptionBudget `NAMESPACE/NAME`.
    pub fn budget(&self, key: &str) -> Option<&Budget> {
        self.budgets.get(key)
    }

    /// The PodDisruptionBudgets that cover the pod, with their keys.
    pub fn budgets_of<'a>(&'a self, pod: &'a PodInfo) -> impl Iterator<Item = (&'a Name, &'a Budget)> {
        self.budgets.of(pod)
    }

    /// Every pod that the PodDisruptionBudget `NAMESPACE/NAME` covers, and perhaps more.
    pub fn candidates_for_budget(&self, key: &str) -> Vec<&Occupant> {
        self.budget(key).map_or_else(Vec::new, |it| self.candidates_for(&budgets::selector_of(key, it)))
    }

    pub(crate) fn volume(&self, name: &str) -> Option<&Volume> {
        self.volumes.get(name).map(|volume| &**volume)
    }

    /// The available volumes, by name. Pods may have [chosen](Self::is_chosen) some.
    pub(crate) fn volumes(&self) -> impl Iterator<Item = (&Name, &Arc<Volume>)> {
        self.volumes.iter()
    }

    pub(crate) fn namespace_labels(&self, name: &str) -> &Labels {
        static NONE: Labels = Labels::new();
        self.namespaces.get(name).unwrap_or(&NONE)
    }
}

/// Journals. Each has versions of its own, and gives `None` for a version that is too old or is another journal's.
impl Cluster {
    /// The position that [`touched_since`](Self::touched_since) counts from.
    pub fn version(&self) -> Version {
        self.node_journal.version()
    }

    /// Has derived state look at the node again as if its report had changed, for a filter that is kept outside the
    /// cluster.
    pub fn touch_report(&mut self, id: NodeId) {
        if id < self.slots.len() {
            self.node_journal.record((id, Touch::Report), self.slots.len());
        }
    }

    /// The nodes that have changed since `version`, with repeats. After `None`, look at every node.
    pub fn touched_since(&self, version: Version) -> Option<impl ExactSizeIterator<Item = (NodeId, Touch)>> {
        Some(self.node_journal.since(version)?.copied())
    }

    /// The position that [`easier_to_preempt_since`](Self::easier_to_preempt_since) counts from.
    pub fn eviction_version(&self) -> Version {
        self.eviction_journal.version()
    }

    /// The nodes where a pod may have become easier to evict since `version`. After `None`, look at every node.
    pub fn easier_to_preempt_since(&self, version: Version) -> Option<BTreeSet<NodeId>> {
        self.eviction_journal.nodes_since(version, self)
    }

    pub(crate) fn label_version(&self) -> Version {
        self.label_journal.version()
    }

    pub(crate) fn relabelled_since(&self, version: Version) -> Option<impl Iterator<Item = NodeId>> {
        Some(self.label_journal.since(version)?.copied())
    }

    pub(crate) fn pod_version(&self) -> Version {
        self.pod_journal.version()
    }

    /// Each pod that came (1) or went (-1), with its node.
    pub(crate) fn pods_since(
        &self,
        version: Version,
    ) -> Option<impl ExactSizeIterator<Item = (NodeId, &PodInfo, i8)>> {
        Some(self.pod_journal.since(version)?.map(|(id, pod, sign)| (*id, &**pod, *sign)))
    }

    pub(crate) fn volume_version(&self) -> Version {
        self.volume_journal.version()
    }
}
