//! The cluster as the cache knows it, with a sequence number for each change.
//!
//! Beside what the watches have shown, it has what the leader has decided: assumed pods and claims, reservations, and
//! victims, which count as terminating from the moment that their eviction is decided.

mod assumed_claims;
pub(crate) mod events;

use std::{collections::BTreeSet, ops::Deref, sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;
use ullage_model::{
    Allocation, Budget, Change, Cluster, Gang, Name, NodeId, Occupant, Place, PodCountCache, PodDevices,
    PodInfo, QueueChange, Unit, Version, Violation,
    devices::{AllocatedClaim, DeviceChange, Proposal},
};
use ullage_proto::cache::Cursor;

use self::{
    assumed_claims::AssumedClaims,
    events::{ClusterEvent, EventLog},
};
use crate::{
    feed::{Entry, Feed, Snapshot},
    key::UnitKey,
};

/// A budget or a gang may have pods on every node, so their changes are collected for this long.
const PREEMPTIBLE_PERIOD: Duration = Duration::from_millis(500);

/// A [`Cluster`] whose every change is sent to watchers and logged as [cluster events](events).
///
/// The state dereferences to the cluster for reading.
pub(crate) struct ClusterState {
    cluster: Cluster,
    feed: Feed,
    sequence: u64,
    unpublished: Vec<Entry>,
    counter: PodCountCache,
    events: EventLog,
    /// Up to where `Preemptible` events have been logged, and when the last was.
    preemptible: (Version, Option<Instant>),
    /// By UID: victims that the watch has not yet shown as terminating.
    victims: HashMap<Name, Victim>,
    /// By key: the disruption budgets that cover such victims.
    budgets_in_use: HashMap<Name, PendingEvictions>,
    /// The gangs whose minimum is in the cluster.
    gangs: BTreeSet<UnitKey>,
    /// The UIDs of other schedulers' pending pods that have a nominated node.
    foreign_nominations: HashSet<Name>,
    claims: AssumedClaims,
}

struct Victim {
    /// As the watch last showed it.
    priority: i32,
    budgets: Vec<Name>,
}

struct PendingEvictions {
    /// As the watch last showed it.
    allowed: u32,
    victims: u32,
}

impl Deref for ClusterState {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl ClusterState {
    pub(crate) fn new(feed: Feed) -> Self {
        let cluster = Cluster::default();
        Self {
            preemptible: (cluster.eviction_version(), None),
            cluster,
            feed,
            sequence: 0,
            unpublished: Vec::new(),
            counter: PodCountCache::default(),
            events: EventLog::default(),
            victims: HashMap::default(),
            budgets_in_use: HashMap::default(),
            gangs: BTreeSet::new(),
            foreign_nominations: HashSet::default(),
            claims: AssumedClaims::default(),
        }
    }

    /// For a state that has no watchers and no leader, since neither hears of changes made through this.
    pub(crate) fn unlogged(&mut self) -> &mut Cluster {
        &mut self.cluster
    }

    /// For running a pod's inter-pod filters.
    pub(crate) fn with_counter(&mut self) -> (&Cluster, &mut PodCountCache) {
        (&self.cluster, &mut self.counter)
    }

    /// `work` must leave the cluster as it was.
    pub(crate) fn dry_run<T>(&mut self, work: impl FnOnce(&mut Cluster, &mut PodCountCache) -> T) -> T {
        work(&mut self.cluster, &mut self.counter)
    }

    pub(crate) fn set_date(&mut self, date: jiff::Timestamp) {
        self.cluster.set_date(date.into());
    }

    pub(crate) fn cursor(&self) -> Cursor {
        self.feed.cursor(self.sequence)
    }

    pub(crate) fn events(&self) -> &EventLog {
        &self.events
    }

    /// Checks that the cluster fits a placement, and changes nothing.
    pub(crate) fn check(
        &mut self,
        unit: &Unit,
        place: &Place,
        proposals: &[Vec<Proposal>],
    ) -> Result<Vec<(Allocation, PodDevices)>, Violation> {
        unit.check_with_devices(place, proposals, &mut self.cluster, &mut self.counter)
    }

    /// A victim stays terminating, and its budgets stay reduced, whatever the change says. A pod is charged for its claims.
    pub(crate) fn apply(&mut self, mut change: Change) {
        match &mut change {
            Change::Occupant(occupant) => {
                if !self.cluster.devices().is_empty() && occupant.pod.is_some() {
                    occupant.requests = self.cluster.with_device_charge(&occupant.uid, &occupant.requests);
                }
                if let Some(victim) = self.victims.get_mut(&occupant.uid)
                    && let Some(pod) = occupant.pod_info().filter(|pod| !pod.is_terminating())
                {
                    victim.priority = pod.priority;
                    *occupant = self.cluster.as_evicted(occupant);
                }
            }
            Change::OccupantRemoved(uid) => self.stop_assuming_evicted(&uid.clone()),
            Change::Budget(key, Some(budget)) => {
                if let Some(used) = self.budgets_in_use.get_mut(key) {
                    used.allowed = budget.allowed;
                    budget.allowed = budget.allowed.saturating_sub(used.victims);
                }
            }
            _ => {}
        }
        self.record(change);
    }

    fn record(&mut self, change: Change) {
        let events = ClusterEvent::of(&change, &self.cluster);
        if self.cluster.apply(change.clone()) {
            self.sequence += 1;
            self.unpublished.push(Entry::Objects(change));
            self.events.extend(events);
        }
    }

    /// Each must make a difference.
    pub(crate) fn apply_to_queues(&mut self, changes: Vec<QueueChange>) {
        self.events.extend(ClusterEvent::of_queues(&changes));
        self.sequence += changes.len() as u64;
        self.unpublished.extend(changes.iter().cloned().map(Entry::Queues));
        self.cluster.apply_to_queues(changes);
    }

    /// Returns the nodes whose devices, or their holders, have changed.
    pub(crate) fn apply_to_devices(&mut self, change: DeviceChange) -> Vec<NodeId> {
        let before = match &change {
            DeviceChange::Claim(key, _) => self.cluster.devices().claim(key).cloned(),
            _ => None,
        };
        let Some(ids) = self.cluster.apply_to_devices(change.clone()) else { return Vec::new() };
        self.events.extend(ClusterEvent::of_devices(&change, before.as_deref(), &ids, &self.cluster));
        let charged = match &change {
            DeviceChange::Claim(_, after) => {
                Vec::from_iter(before.iter().chain(after).filter_map(|it| it.users.first().cloned()))
            }
            _ => ids.iter().flat_map(|&id| self.cluster.occupants_on(id)).map(|it| it.uid.clone()).collect(),
        };
        self.sequence += 1;
        self.unpublished.push(Entry::Devices(change));
        for uid in charged {
            if let Some(pod) =
                self.cluster.occupant(&uid).filter(|it| it.pod.is_some() && it.reservation().is_none())
                && let requests = self.cluster.with_device_charge(&uid, &pod.requests)
                && requests != pod.requests
            {
                self.record(Change::Occupant(Occupant { requests, ..pod.clone() }));
            }
        }
        ids
    }

    /// Sets a claim's stored allocation. One that the leader has assumed stays.
    pub(crate) fn set_claim(&mut self, key: &Name, stored: Option<Arc<AllocatedClaim>>) {
        let allocation = self.claims.set_stored(key, stored);
        self.apply_to_devices(DeviceChange::Claim(key.clone(), allocation));
    }

    /// Counts the claim as `decided` while it has no stored allocation, and as reserved for that one's users too.
    pub(crate) fn assume_claim(
        &mut self,
        key: &Name,
        decided: Option<Arc<AllocatedClaim>>,
        stored: Option<Arc<AllocatedClaim>>,
    ) {
        let allocation = self.claims.set_decided(key, decided, stored);
        self.apply_to_devices(DeviceChange::Claim(key.clone(), allocation));
    }

    pub(crate) fn assumed_claims(&self) -> &AssumedClaims {
        &self.claims
    }

    pub(crate) fn note_claim_deleted(&mut self, key: &str) {
        self.claims.note_deleted(key);
    }

    /// Charges what is reserved for the unit with this key to `queue`, until that reservation ends.
    pub(crate) fn charge_reservation(&mut self, key: &str, queue: Option<Name>) {
        if self.cluster.queues().of_reservation(key) != queue.as_ref() {
            self.apply_to_queues(vec![QueueChange::Reservation(key.into(), queue)]);
        }
    }

    /// Makes `occupants` the unit's whole reservation. Those that stay the same cause no change.
    pub(crate) fn set_reservation(&mut self, key: &str, occupants: Vec<Occupant>) {
        let mut stale = BTreeSet::from_iter(self.cluster.reserved_for(key).map(|it| it.uid.clone()));
        let before = self.sequence;
        for occupant in occupants {
            stale.remove(&occupant.uid);
            self.apply(Change::Occupant(occupant));
        }
        for uid in stale {
            self.apply(Change::OccupantRemoved(uid));
        }
        if self.cluster.reserved_for(key).next().is_none() {
            self.charge_reservation(key, None);
        }
        // The date was for the nodes that it had.
        if self.sequence != before {
            self.set_backfill_date(key, None);
        }
    }

    /// Lets units that end by `date` use what is reserved for the starving unit with this key.
    pub(crate) fn set_backfill_date(&mut self, key: &str, date: Option<i64>) {
        let before = self.cluster.backfill_dates().get(key).copied();
        if before == date {
            return;
        }
        self.cluster.set_backfill_date(key.into(), date);
        self.sequence += 1;
        self.unpublished.push(Entry::Backfill(key.into(), date));
        if date > before {
            self.events.extend(
                self.cluster.reserved_for(key).map(|it| ClusterEvent::Freed(it.node.clone())).collect(),
            );
        }
    }

    /// Makes `occupants` all that is reserved for another scheduler's pod. That follows from the pod, so it outlasts a term.
    pub(crate) fn set_foreign_nomination(&mut self, uid: &Name, occupants: Vec<Occupant>) {
        if !occupants.is_empty() {
            self.foreign_nominations.insert(uid.clone());
        } else if !self.foreign_nominations.remove(uid) {
            return;
        }
        self.set_reservation(&UnitKey::of_single_pod(uid), occupants);
    }

    pub(crate) fn has_reservation_on(&self, node: &str) -> bool {
        self.cluster.id(node).is_some_and(|id| self.cluster.reserved_on(id).next().is_some())
    }

    /// Tells schedulers which members the gang cannot do without, should they preempt it.
    pub(crate) fn set_gang(&mut self, key: &UnitKey, gang: Option<Gang>) {
        if gang.is_some() {
            self.gangs.insert(key.clone());
        } else {
            self.gangs.remove(key);
        }
        self.apply(Change::Gang(key.to_name(), gang));
    }

    /// Counts the pod as terminating, so that other preemptors count on its resources and not on its budget.
    pub(crate) fn assume_evicted(&mut self, uid: &Name) {
        let pod = self.cluster.occupant(uid).and_then(Occupant::pod_info);
        let Some(pod) = pod.filter(|pod| !pod.is_terminating()) else { return };
        let mut victim = Victim { priority: pod.priority, budgets: Vec::new() };
        for (key, budget) in self.cluster.budgets_used_by(pod) {
            let unused = PendingEvictions { allowed: budget.allowed, victims: 0 };
            self.budgets_in_use.entry(key.clone()).or_insert(unused).victims += 1;
            victim.budgets.push(key.clone());
        }
        self.victims.insert(uid.clone(), victim);
        for change in self.cluster.changes_of_evicting(uid) {
            self.record(change);
        }
    }

    pub(crate) fn is_assumed_evicted(&self, uid: &str) -> bool {
        self.victims.contains_key(uid)
    }

    /// Stops reducing the pod's budgets. If it is terminating or gone, their own status accounts for it from now on.
    pub(crate) fn stop_assuming_evicted(&mut self, uid: &str) {
        for key in self.victims.remove(uid).map(|victim| victim.budgets).unwrap_or_default() {
            let Some(used) = self.budgets_in_use.get_mut(&key) else { continue };
            used.victims -= 1;
            let allowed = used.allowed.saturating_sub(used.victims);
            if used.victims == 0 {
                self.budgets_in_use.remove(&key);
            }
            if let Some(budget) = self.cluster.budget(&key) {
                let budget = Budget { allowed, ..budget.clone() };
                self.record(Change::Budget(key, Some(budget)));
            }
        }
    }

    /// Undoes [`assume_evicted`](Self::assume_evicted).
    pub(crate) fn cancel_eviction(&mut self, uid: &str) {
        let Some(priority) = self.victims.get(uid).map(|victim| victim.priority) else { return };
        self.stop_assuming_evicted(uid);
        if let Some(occupant) = self.cluster.occupant(uid) {
            let pod =
                occupant.pod_info().map(|pod| PodInfo { is_leaving: false, priority, ..pod.clone() }.into());
            self.record(Change::Occupant(Occupant { pod, ..occupant.clone() }));
        }
    }

    /// Takes out the leader's victims, assumed claims, reservations and gangs.
    pub(crate) fn end_term(&mut self) {
        for uid in BTreeSet::from_iter(self.victims.keys().cloned()) {
            self.cancel_eviction(&uid);
        }
        for (key, stored) in self.claims.clear() {
            self.set_claim(&key, stored);
        }
        let foreign =
            HashSet::from_iter(self.foreign_nominations.iter().map(|uid| UnitKey::of_single_pod(uid)));
        for key in Vec::from_iter(self.cluster.reservations().map(|reservation| reservation.unit.clone())) {
            if !foreign.contains(key.as_str()) {
                self.set_reservation(&key, Vec::new());
            }
        }
        for key in std::mem::take(&mut self.gangs) {
            self.set_gang(&key, None);
        }
    }

    /// Logs an event for the nodes whose pods may have become easier to evict.
    pub(crate) fn log_preemptible(&mut self, now: Instant) {
        let (version, logged) = self.preemptible;
        if version == self.cluster.eviction_version()
            || logged.is_some_and(|at| now < at + PREEMPTIBLE_PERIOD)
        {
            return;
        }
        self.preemptible = (self.cluster.eviction_version(), Some(now));
        let name = |id| Some(self.cluster.node(id)?.name.clone());
        let nodes = match self.cluster.easier_to_preempt_since(version) {
            Some(ids) => ids.into_iter().filter_map(name).collect(),
            None => (0..self.cluster.id_limit()).filter_map(name).collect(),
        };
        self.events.extend(vec![ClusterEvent::Preemptible(nodes)]);
    }

    /// Sends the changes since the last call to watchers.
    pub(crate) fn publish(&mut self) {
        self.feed.publish(&mut self.unpublished);
    }

    /// Call it only once the leader has read all events.
    pub(crate) fn trim_events(&mut self) {
        self.events.trim();
    }

    pub(crate) fn snapshot(&mut self) -> Snapshot {
        self.publish();
        let queues = self.cluster.queues().snapshot().into_iter().map(Entry::Queues);
        let devices = self.cluster.devices().snapshot().into_iter().map(Entry::Devices);
        let objects = self.cluster.snapshot().into_iter().map(Entry::Objects);
        let backfill = self
            .cluster
            .backfill_dates()
            .iter()
            .map(|(unit, &date)| Entry::Backfill(unit.clone(), Some(date)));
        let changes = queues.chain(devices).chain(objects).chain(backfill).collect();
        Snapshot { changes, cursor: self.cursor() }
    }
}
