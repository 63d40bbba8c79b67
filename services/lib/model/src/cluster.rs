//! The state of a cluster: nodes, their reports, and the pods that take room on them.
//!
//! The state is a function of the objects, never of the order in which they came. A node's slot lives while
//! anything refers to it, because nodes, reports and pods arrive on separate watches.

mod budgets;
mod columns;
mod evictions;
mod index;
mod journal;
mod occupant;
mod terms;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::HashMap;

pub(crate) use self::index::PodVersion;
pub use self::{
    columns::Column,
    journal::{Touch, Version},
    occupant::{LifetimeClass, Occupant},
};
use self::{
    columns::Columns,
    evictions::{ByPriority, EasierToEvict},
    index::{Index, NodeOccupants},
    journal::Journal,
    occupant::{Ledger, Taken},
};
use crate::{
    Budget, FilterFailure, Gang, Labels, Name, Node, Report, Reservation, Resources, SchedulingSpec, Volume,
    numa,
};

/// A node's dense index in one [`Cluster`]. It may be reused once nothing refers to the node.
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
    /// The UID of a pod that no longer takes room.
    OccupantRemoved(Name),
    /// A namespace's labels, or `None` if it is gone.
    Namespace(Name, Option<Labels>),
    /// A PersistentVolume, or `None` if it is no longer available.
    Volume(Name, Option<Arc<Volume>>),
    /// A budget by `NAMESPACE/NAME`, or `None` if it is gone.
    Budget(Name, Option<Budget>),
    /// A gang by its unit key, or `None` if it has no member on a node.
    Gang(Name, Option<Gang>),
}

#[derive(Debug, Default)]
struct Slot {
    node: Option<Arc<Node>>,
    report: Option<Report>,
    /// The Node's and the report's allocatable together. Empty without a Node.
    offered: Resources,
    taken: Ledger,
    by_priority: ByPriority,
    tenants: NodeOccupants,
    /// The UIDs of the occupants that are reservations.
    reservations: Vec<Name>,
}

impl Slot {
    fn taken(&self, part: fn(&Taken) -> i128) -> Resources {
        let amounts =
            self.taken.iter().map(|(name, taken)| (name.clone(), part(taken).try_into().unwrap_or(i64::MAX)));
        amounts.filter(|&(_, amount)| amount > 0).collect()
    }
}

/// The state of a cluster.
#[derive(Debug, Default)]
pub struct Cluster {
    ids: HashMap<Name, NodeId>,
    slots: Vec<Slot>,
    vacant: Vec<NodeId>,
    node_count: usize,
    /// Boxed, as a table is up to half empty, and is held twice while it grows.
    occupants: HashMap<Name, Box<Occupant>>,
    /// By unit key, with the UIDs of its occupants.
    reservations: BTreeMap<Name, (Reservation, BTreeSet<Name>)>,
    columns: Columns,
    index: Index,
    /// How many nodes have zones and a policy that rejects pods.
    strict_nodes: usize,
    journal: Journal<(NodeId, Touch)>,
    /// The nodes that came, went or changed their labels or taints.
    label_journal: Journal<NodeId>,
    eviction_journal: Journal<EasierToEvict>,
}

/// For any kind of map. Says whether that made a difference.
macro_rules! set_or_remove {
    ($map:expr, $key:expr, $value:expr) => {
        match $value {
            Some(value) => $map.insert($key, value.clone()) != Some(value),
            None => $map.remove(&$key).is_some(),
        }
    };
}

impl Cluster {
    /// Applies one change, and says whether it made a difference.
    pub fn apply(&mut self, change: Change) -> bool {
        match change {
            Change::Node(node) => self.reshape(&node.name.clone(), |slot| &mut slot.node, Some(node)),
            Change::NodeRemoved(name) => self.reshape(&name, |slot| &mut slot.node, None),
            Change::Report(report) => {
                self.reshape(&report.node.clone(), |slot| &mut slot.report, Some(report))
            }
            Change::ReportRemoved(name) => self.reshape(&name, |slot| &mut slot.report, None),
            Change::Occupant(occupant) => self.occupy(occupant),
            Change::OccupantRemoved(uid) => self.remove(&uid).is_some(),
            Change::Namespace(name, labels) => {
                if self.index.namespaces.get(&name) != labels.as_ref() {
                    self.index.journal = Journal::default();
                }
                set_or_remove!(self.index.namespaces, name, labels)
            }
            Change::Volume(name, volume) => {
                let is_changed = set_or_remove!(self.index.volumes, name, volume);
                if is_changed {
                    self.index.volume_journal.record((), 0);
                }
                is_changed
            }
            Change::Budget(key, budget) => self.set_budget(&key, budget),
            Change::Gang(key, gang) => {
                let is_changed = set_or_remove!(self.index.gangs, key.clone(), gang);
                if is_changed {
                    self.ease(EasierToEvict::Gang(key));
                }
                is_changed
            }
        }
    }

    /// Takes these occupants out while `act` runs. It must leave the cluster as it found it.
    pub fn without<T>(&mut self, uids: &[Name], act: impl FnOnce(&mut Self) -> T) -> T {
        let absent: Vec<_> = uids.iter().filter_map(|uid| self.take(uid)).collect();
        let result = act(self);
        absent.into_iter().for_each(|occupant| _ = self.occupy(occupant));
        result
    }

    /// Takes an occupant out for a plan. A bound pod must be put back, and until then its NUMA zones are free
    /// whatever its node's report says.
    pub fn take(&mut self, uid: &str) -> Option<Occupant> {
        let occupant = self.remove(uid)?;
        if let Some(id) = self.id(&occupant.node).filter(|_| !occupant.held && occupant.alignment().is_some())
        {
            self.slots[id].tenants.set_aside.push(occupant.clone());
        }
        Some(occupant)
    }

    fn remove(&mut self, uid: &str) -> Option<Occupant> {
        self.occupants.remove(uid).map(|occupant| *occupant).inspect(|occupant| self.charge(occupant, -1))
    }

    /// The changes that build this state from nothing, nodes first.
    pub fn snapshot(&self) -> Vec<Change> {
        let nodes = self.slots.iter().filter_map(|slot| slot.node.clone()).map(Change::Node);
        let reports = self.slots.iter().filter_map(|slot| slot.report.clone()).map(Change::Report);
        let mut changes: Vec<_> = nodes.chain(reports).collect();
        let Index { namespaces, volumes, budgets, gangs, .. } = &self.index;
        changes.extend(namespaces.iter().map(|(name, it)| Change::Namespace(name.clone(), Some(it.clone()))));
        changes.extend(volumes.iter().map(|(name, it)| Change::Volume(name.clone(), Some(it.clone()))));
        changes.extend(budgets.iter().map(|(key, it)| Change::Budget(key.clone(), Some(it.clone()))));
        changes.extend(gangs.iter().map(|(key, it)| Change::Gang(key.clone(), Some(it.clone()))));
        let occupants = (0..self.slots.len()).flat_map(|id| self.occupants_on(id));
        changes.extend(occupants.cloned().map(Change::Occupant));
        changes
    }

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

    /// As [`node`](Self::node), for those who keep it.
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

    /// The occupant with this UID.
    pub fn occupant(&self, uid: &str) -> Option<&Occupant> {
        self.occupants.get(uid).map(|occupant| &**occupant)
    }

    /// Every occupant, in no order.
    pub fn occupants(&self) -> impl Iterator<Item = &Occupant> {
        self.occupants.values().map(|occupant| &**occupant)
    }

    /// Each unit's reservation, by its key.
    pub fn reservations(&self) -> impl ExactSizeIterator<Item = &Reservation> {
        self.reservations.values().map(|(reservation, _)| reservation)
    }

    /// The occupants that keep room for the unit with this key.
    pub fn reserved_for(&self, unit: &str) -> impl Iterator<Item = &Occupant> + use<'_> {
        self.reservations
            .get(unit)
            .into_iter()
            .flat_map(|(_, uids)| uids)
            .filter_map(|uid| self.occupant(uid))
    }

    /// The occupants that keep room on the node at `id`.
    pub fn reserved_on(&self, id: NodeId) -> impl Iterator<Item = &Occupant> {
        self.slots
            .get(id)
            .into_iter()
            .flat_map(|slot| &slot.reservations)
            .filter_map(|uid| self.occupant(uid))
    }

    /// The report of the node at `id`.
    pub fn report(&self, id: NodeId) -> Option<&Report> {
        self.slots.get(id)?.report.as_ref()
    }

    /// What the node at `id` and its report offer together.
    pub fn allocatable(&self, id: NodeId) -> Resources {
        self.slots.get(id).map(|slot| slot.offered.clone()).unwrap_or_default()
    }

    /// What the pods on the node at `id` take, which may be more than it offers.
    pub fn requested(&self, id: NodeId) -> Resources {
        self.slots.get(id).map(|slot| slot.taken(Taken::by_pods)).unwrap_or_default()
    }

    /// What reservations keep on the node at `id`, whether it is free yet or not.
    pub fn reserved(&self, id: NodeId) -> Resources {
        self.slots.get(id).map(|slot| slot.taken(|taken| taken.reserved)).unwrap_or_default()
    }

    /// What would be free of `resource` at `id` with only its residents left, and its services if they stay.
    pub fn drained(&self, id: NodeId, resource: &str, services_stay: bool) -> i64 {
        let staying = |taken: &Taken| taken.residents + if services_stay { taken.services } else { 0 };
        self.left_by(id, resource, staying)
    }

    /// What is free of `resource` at `id`, or below zero by how much the node is overcommitted.
    pub fn slack(&self, id: NodeId, resource: &str) -> i128 {
        let slack = |slot: &Slot| {
            i128::from(slot.offered.get(resource).unwrap_or(0))
                - slot.taken.get(resource).map_or(0, Taken::total)
        };
        self.slots.get(id).map_or(0, slack)
    }

    fn left_by(&self, id: NodeId, resource: &str, part: impl Fn(&Taken) -> i128) -> i64 {
        let Some(slot) = self.slots.get(id) else { return 0 };
        let offered = i128::from(slot.offered.get(resource).unwrap_or(0));
        (offered - slot.taken.get(resource).map_or(0, part)).clamp(0, offered) as i64
    }

    /// Every node's capacity and free amount of `resource`. All zero if no node offers it.
    pub fn column(&self, resource: &str) -> &Column {
        self.columns.get(resource)
    }

    /// Whether the node at `id` can take one more pod of `spec`, with the reserved room that it `may_take`.
    pub fn fit(
        &self,
        spec: &SchedulingSpec,
        id: NodeId,
        may_take: impl Fn(&Reservation) -> bool,
    ) -> Result<(), FilterFailure> {
        self.check_static_filters(spec, id)?;
        self.check_free(id, &spec.requests, may_take)
    }

    /// Applies the rules of the Node and of its report that do not depend on what runs there.
    pub fn check_static_filters(&self, spec: &SchedulingSpec, id: NodeId) -> Result<(), FilterFailure> {
        spec.check_node(self.node(id).ok_or(FilterFailure::Absent)?)?;
        let is_tolerated = |report: &Report| spec.tolerates_all(spec.reported_taints(&report.details));
        self.report(id).is_none_or(is_tolerated).then_some(()).ok_or(FilterFailure::Tainted)
    }

    pub(crate) fn has_strict_zones(&self) -> bool {
        self.strict_nodes > 0
    }

    /// Whether `wanted` is free on the node at `id`, with the reserved room that one `may_take`.
    pub fn check_free(
        &self,
        id: NodeId,
        wanted: &Resources,
        may_take: impl Fn(&Reservation) -> bool,
    ) -> Result<(), FilterFailure> {
        let usable: Vec<_> =
            self.reserved_on(id).filter(|occupant| occupant.reservation().is_some_and(&may_take)).collect();
        let free = |name: &str| {
            if usable.is_empty() {
                return self.column(name).free(id);
            }
            let usable: i128 = usable.iter().filter_map(|kept| kept.requests.get(name)).map(i128::from).sum();
            self.left_by(id, name, |taken| taken.total() - usable)
        };
        let lacks = |&(name, amount): &(&Name, i64)| amount > free(name);
        wanted.iter().find(lacks).map_or(Ok(()), |(name, _)| Err(FilterFailure::Insufficient(name.clone())))
    }

    /// The current position in this cluster's history.
    pub fn version(&self) -> Version {
        self.journal.version()
    }

    /// The nodes touched since `version`, with repeats. `None` if that is so long ago, or so foreign, that
    /// looking at every node is the better way.
    pub fn touched_since(&self, version: Version) -> Option<impl ExactSizeIterator<Item = (NodeId, Touch)>> {
        Some(self.journal.since(version)?.copied())
    }

    pub(crate) fn label_version(&self) -> Version {
        self.label_journal.version()
    }

    pub(crate) fn relabelled_since(&self, version: Version) -> Option<impl Iterator<Item = NodeId>> {
        Some(self.label_journal.since(version)?.copied())
    }

    /// Replaces the Node or the report in a slot.
    fn reshape<T: PartialEq>(
        &mut self,
        name: &Name,
        part: fn(&mut Slot) -> &mut Option<T>,
        new: Option<T>,
    ) -> bool {
        let id = match (self.id(name), &new) {
            (None, None) => return false,
            _ => self.claim(name),
        };
        let slot = &mut self.slots[id];
        if *part(slot) == new {
            return false;
        }
        let (node_before, details_before) =
            (slot.node.clone(), slot.report.as_ref().map(|it| it.details.clone()));
        *part(slot) = new;
        let offered = match (&slot.node, &slot.report) {
            (Some(node), Some(report)) => node.allocatable.or(&report.allocatable),
            (Some(node), None) => node.allocatable.clone(),
            (None, _) => Resources::default(),
        };
        for (resource, _) in slot.offered.iter() {
            self.columns.withdraw(resource, id);
        }
        for (resource, amount) in offered.iter() {
            self.columns.offer(resource, id, amount, slot.taken.get(resource).map_or(0, Taken::total));
        }
        slot.offered = offered;
        self.node_count =
            self.node_count + usize::from(slot.node.is_some()) - usize::from(node_before.is_some());
        let details = [details_before.as_deref(), slot.report.as_ref().map(|report| &*report.details)];
        let [was_strict, is_strict] =
            details.map(|details| usize::from(details.is_some_and(numa::is_strict)));
        self.strict_nodes = self.strict_nodes + is_strict - was_strict;
        let [marks_before, marks] = details.map(|details| details.map(|it| (&it.taints, &it.properties)));
        let [domains_before, domains] =
            [&node_before, &slot.node].map(|it| it.as_ref().map(|it| (&it.labels, &it.taints)));
        let is_relabelled = domains != domains_before;
        let touch = match (slot.node == node_before, marks == marks_before) {
            (true, true) => Touch::Room,
            (true, false) => Touch::Report,
            (false, _) => Touch::Node,
        };
        if is_relabelled {
            self.label_journal.record(id, self.slots.len());
        }
        self.touched(name, id, touch);
        true
    }

    fn occupy(&mut self, occupant: Occupant) -> bool {
        if let Some(known) = self.occupants.get_mut(&occupant.uid) {
            let was_held = std::mem::replace(&mut known.held, occupant.held);
            let is_same = **known == occupant;
            known.held = was_held;
            if is_same && was_held == occupant.held {
                return false;
            }
            // Every bind ends like this, and nothing but preemption can tell the difference.
            if is_same && was_held {
                known.held = false;
                self.confirm(&occupant);
                return true;
            }
        }
        if self.remove(&occupant.uid).is_some() {
            self.ease(EasierToEvict::Node(occupant.node.clone()));
        }
        self.charge(&occupant, 1);
        self.occupants.insert(occupant.uid.clone(), occupant.into());
        true
    }

    /// Adds (`sign` 1) or removes (`sign` -1) an occupant's requests.
    fn charge(&mut self, occupant: &Occupant, sign: i8) {
        let id = self.claim(&occupant.node);
        let slot = &mut self.slots[id];
        slot.tenants.set_aside.retain(|aside| aside.uid != occupant.uid);
        self.index.charge(occupant, id, &mut slot.tenants, sign);
        for (resource, amount) in occupant.requests.iter() {
            let total = slot.taken.add(resource, &occupant.tenure, i128::from(sign) * i128::from(amount));
            self.columns.set_requested(resource, id, total);
        }
        if let Some(reservation @ Reservation { unit, .. }) = occupant.reservation() {
            let (latest, uids) = self
                .reservations
                .entry(unit.clone())
                .or_insert_with(|| (reservation.clone(), BTreeSet::new()));
            if sign > 0 {
                *latest = reservation.clone();
                uids.insert(occupant.uid.clone());
                slot.reservations.push(occupant.uid.clone());
            } else {
                slot.reservations.retain(|uid| *uid != occupant.uid);
                if uids.remove(&occupant.uid) && uids.is_empty() {
                    self.reservations.remove(unit);
                }
            }
        }
        self.charge_by_priority(occupant, id, sign);
        self.touched(&occupant.node, id, Touch::Room);
    }

    fn claim(&mut self, name: &Name) -> NodeId {
        self.id(name).unwrap_or_else(|| {
            let id = self.vacant.pop().unwrap_or_else(|| {
                self.slots.push(Slot::default());
                self.slots.len() - 1
            });
            self.ids.insert(name.clone(), id);
            id
        })
    }

    /// Records a change to a slot, and frees the slot if nothing refers to it any more.
    fn touched(&mut self, name: &Name, id: NodeId, touch: Touch) {
        self.journal.record_once((id, touch), self.slots.len());
        let slot = &self.slots[id];
        if slot.node.is_none() && slot.report.is_none() && slot.tenants.uids.is_empty() {
            self.ids.remove(name);
            self.vacant.push(id);
        }
    }
}
