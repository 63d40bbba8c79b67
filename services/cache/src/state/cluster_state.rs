//! The cluster as the cache sees it, with a sequence number for each change.
//!
//! Beside what the watches have shown, it has what the leader has set in motion: its holds and reservations, and its
//! victims, which count as terminating from the moment that their eviction is decided.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_model::{
    Allocation, Budget, Change, Cluster, Counter, Name, Occupant, Place, PodInfo, Unit, Version, Violation,
};
use ullage_proto::cache::Cursor;

use super::events::{ClusterEvent, EventLog};
use crate::feed::{Feed, Snapshot};

/// A budget or a gang may have pods on every node, so their changes are gathered for this long.
const PREEMPTIBLE_PERIOD: Duration = Duration::from_millis(500);

pub(super) struct ClusterState {
    cluster: Cluster,
    feed: Feed,
    sequence: u64,
    unpublished: Vec<Change>,
    counter: Counter,
    events: EventLog,
    /// Up to where `Preemptible` events have been logged, and when the last was.
    preemptible: (Version, Option<Instant>),
    /// By UID: victims that the watch has not yet shown as terminating.
    victims: HashMap<Name, Victim>,
    /// By key: the budgets that cover such victims.
    spent: HashMap<Name, Spent>,
}

struct Victim {
    /// As the watch last showed it.
    priority: i32,
    budgets: Vec<Name>,
}

struct Spent {
    /// As the watch last showed it.
    allowed: u32,
    victims: u32,
}

impl ClusterState {
    pub(super) fn new(feed: Feed) -> Self {
        let cluster = Cluster::default();
        Self {
            preemptible: (cluster.eviction_version(), None),
            cluster,
            feed,
            sequence: 0,
            unpublished: Vec::new(),
            counter: Counter::default(),
            events: EventLog::default(),
            victims: HashMap::default(),
            spent: HashMap::default(),
        }
    }

    pub(super) fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// No watcher hears of what is done through this.
    pub(super) fn scratch(&mut self) -> &mut Cluster {
        &mut self.cluster
    }

    /// For applying a pod's rules about other pods.
    pub(super) fn with_counter(&mut self) -> (&Cluster, &mut Counter) {
        (&self.cluster, &mut self.counter)
    }

    pub(super) fn cursor(&self) -> Cursor {
        self.feed.cursor(self.sequence)
    }

    pub(super) fn events(&self) -> &EventLog {
        &self.events
    }

    pub(super) fn apply(&mut self, mut change: Change) {
        match &mut change {
            Change::Occupant(occupant) => {
                if let Some(victim) = self.victims.get_mut(&occupant.uid)
                    && let Some(pod) = occupant.pod_info().filter(|pod| !pod.is_leaving)
                {
                    victim.priority = pod.priority;
                    *occupant = self.cluster.as_evicted(occupant);
                }
            }
            Change::OccupantRemoved(uid) => self.confirm_eviction(&uid.clone()),
            Change::Budget(key, Some(budget)) => {
                if let Some(spent) = self.spent.get_mut(key) {
                    spent.allowed = budget.allowed;
                    budget.allowed = budget.allowed.saturating_sub(spent.victims);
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
            self.unpublished.push(change);
            self.events.extend(events);
        }
    }

    /// Takes the pod for terminating, so that other preemptors count on it and not on its budget.
    pub(super) fn assume_evicted(&mut self, uid: &Name) {
        let pod = self.cluster.occupant(uid).and_then(Occupant::pod_info);
        let Some(pod) = pod.filter(|pod| !pod.is_leaving) else { return };
        let mut victim = Victim { priority: pod.priority, budgets: Vec::new() };
        for (key, budget) in self.cluster.budgets_of(pod) {
            self.spent.entry(key.clone()).or_insert(Spent { allowed: budget.allowed, victims: 0 }).victims +=
                1;
            victim.budgets.push(key.clone());
        }
        self.victims.insert(uid.clone(), victim);
        for change in self.cluster.changes_of_evicting(uid) {
            self.record(change);
        }
    }

    pub(super) fn is_assumed_evicted(&self, uid: &str) -> bool {
        self.victims.contains_key(uid)
    }

    /// The watch shows the pod terminating or gone. Its budgets' own status says so from now on.
    pub(super) fn confirm_eviction(&mut self, uid: &str) {
        for key in self.victims.remove(uid).map(|victim| victim.budgets).unwrap_or_default() {
            let Some(spent) = self.spent.get_mut(&key) else { continue };
            spent.victims -= 1;
            let allowed = spent.allowed.saturating_sub(spent.victims);
            if spent.victims == 0 {
                self.spent.remove(&key);
            }
            if let Some(budget) = self.cluster.budget(&key) {
                let budget = Budget { allowed, ..budget.clone() };
                self.record(Change::Budget(key, Some(budget)));
            }
        }
    }

    /// The pod stays after all.
    pub(super) fn cancel_eviction(&mut self, uid: &str) {
        let Some(priority) = self.victims.get(uid).map(|victim| victim.priority) else { return };
        self.confirm_eviction(uid);
        if let Some(occupant) = self.cluster.occupant(uid) {
            let pod =
                occupant.pod_info().map(|pod| PodInfo { is_leaving: false, priority, ..pod.clone() }.into());
            self.record(Change::Occupant(Occupant { pod, ..occupant.clone() }));
        }
    }

    pub(super) fn cancel_all_evictions(&mut self) {
        let mut uids = Vec::from_iter(self.victims.keys().cloned());
        uids.sort_unstable();
        for uid in uids {
            self.cancel_eviction(&uid);
        }
    }

    /// Logs the nodes whose pods may have become easier to evict.
    pub(super) fn log_preemptible(&mut self, now: Instant) {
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

    /// Nothing is changed.
    pub(super) fn check(&mut self, unit: &Unit, place: &Place) -> Result<Vec<Allocation>, Violation> {
        unit.check(place, &mut self.cluster, &mut self.counter)
    }

    pub(super) fn publish(&mut self) {
        self.feed.publish(&mut self.unpublished);
    }

    pub(super) fn trim_events(&mut self) {
        self.events.trim();
    }

    pub(super) fn snapshot(&mut self) -> Snapshot {
        self.publish();
        Snapshot { changes: self.cluster.snapshot(), cursor: self.cursor() }
    }
}
