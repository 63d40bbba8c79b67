//! The tree of queues, and the use that the cluster's occupants charge to it.
//!
//! The use follows the occupants, also through a dry run, so it cannot drift from them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::HashMap;

use super::{
    Occupant, OccupantKind, Version,
    account::{Account, AccountId, QueueUse, ROOT, Row, narrow, path},
    journal::Journal,
};
use crate::{MAX_QUEUE_DEPTH, Name, Node, NodePool, Purpose, Queue, QueueChange, Resources, derived_labels};

/// The taints of a node that is not ready.
const NOT_READY: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

/// The queues of a cluster, with their shares and their use.
#[derive(Debug, Default)]
pub struct Queues {
    queues: BTreeMap<Name, Arc<Queue>>,
    shares: BTreeMap<Name, Resources>,
    /// By unit key.
    reservations: BTreeMap<Name, Name>,
    ids: HashMap<Name, AccountId>,
    /// Shared, so that a search for victims can keep them as they were when it began. Empty if there is no queue.
    pub(crate) accounts: Vec<Arc<Account>>,
    pub(crate) pools: Vec<Pool>,
    pub(crate) is_any_pool_reserved: bool,
    pub(crate) capacity: HashMap<Name, i128>,
    /// By unit key: the reservations of starving gangs. They count against limits, and are not use.
    pub(crate) starving: BTreeMap<Name, (AccountId, BTreeMap<Name, i128>)>,
    /// In Unix seconds: the date that was last set, or that of a later bind.
    pub(crate) date: i64,
    /// The accounts whose own use has changed. It is restarted when the tree or a share changes.
    journal: Journal<AccountId>,
}

/// A node pool that some queue has amounts on.
#[derive(Debug)]
pub(crate) struct Pool {
    pub(crate) nodes: NodePool,
    /// Each resource that has an amount on the pool, with that amount's name.
    pub(crate) names: BTreeMap<Name, Name>,
}

impl Pool {
    /// `requests` as amounts on this pool.
    pub(crate) fn charge<'a>(&'a self, requests: &'a Resources) -> impl Iterator<Item = (&'a Name, i64)> {
        self.names.iter().filter_map(|(resource, name)| Some((name, requests.get(resource)?)))
    }
}

/// Reading.
impl Queues {
    /// Whether there is no queue.
    pub fn is_empty(&self) -> bool {
        self.accounts.is_empty()
    }

    /// The queue with this key.
    pub fn get(&self, key: &str) -> Option<&Arc<Queue>> {
        self.queues.get(key)
    }

    /// Every queue, by key.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Name, &Arc<Queue>)> {
        self.queues.iter()
    }

    /// The keys of a queue and of those above it.
    pub fn path(&self, key: &str) -> impl Iterator<Item = &Name> + use<'_> {
        self.id(key).into_iter().flat_map(|id| path(&self.accounts, id)).map(|id| &self.accounts[id].key)
    }

    /// The queue's share of the resources of which it gets less than it asks for.
    pub fn share(&self, key: &str) -> Resources {
        self.shares.get(key).cloned().unwrap_or_default()
    }

    /// What the queue and those below it use.
    pub fn usage(&self, key: &str) -> QueueUse {
        self.id(key).map(|id| self.accounts[id].to_use()).unwrap_or_default()
    }

    /// What the queues share: what ready, uncordoned nodes offer beside pods in no queue, and their own use elsewhere.
    pub fn capacity(&self) -> Resources {
        self.capacity
            .iter()
            .map(|(name, &amount)| (name.clone(), narrow(amount)))
            .filter(|it| it.1 > 0)
            .collect()
    }

    /// The key of the queue that the reservation of the unit with this key is charged to.
    pub fn of_reservation(&self, unit: &str) -> Option<&Name> {
        self.reservations.get(unit)
    }

    /// What `requests` on `node` count as: themselves, and the same on each of the node's pools.
    pub fn charge(&self, requests: &Resources, node: Option<&Node>) -> Resources {
        let on_pools =
            Vec::from_iter(self.on_pools(requests, node).map(|(name, amount)| (name.clone(), amount)));
        if on_pools.is_empty() { requests.clone() } else { requests.plus(&on_pools.into_iter().collect()) }
    }

    /// Whether a unit of this queue could find a pod below `priority` to preempt by priority alone.
    pub fn has_pods_below(&self, key: &str, priority: i32) -> bool {
        self.id(key).into_iter().chain([ROOT]).any(|id| self.has_own_pods_below(id, priority))
    }

    /// It changes with the tree, the shares and the use.
    pub fn version(&self) -> Version {
        self.journal.version()
    }

    /// The keys of the queues whose own pods or reservations have changed, with repeats. After `None`, all may have.
    pub fn changed_since(&self, version: Version) -> Option<impl Iterator<Item = &Name>> {
        Some(self.journal.since(version)?.filter(|&&id| id != ROOT).map(|&id| &self.accounts[id].key))
    }

    /// The changes that build this state from nothing, but for the use.
    pub fn snapshot(&self) -> Vec<QueueChange> {
        let queues = self.queues.iter().map(|(key, it)| QueueChange::Queue(key.clone(), Some(it.clone())));
        let shares = self.shares.iter().map(|(key, it)| QueueChange::Share(key.clone(), it.clone()));
        let reservations = self
            .reservations
            .iter()
            .map(|(unit, it)| QueueChange::Reservation(unit.clone(), Some(it.clone())));
        queues.chain(shares).chain(reservations).collect()
    }

    pub(crate) fn id(&self, key: &str) -> Option<AccountId> {
        self.ids.get(key).copied()
    }

    pub(crate) fn has_own_pods_below(&self, id: AccountId, priority: i32) -> bool {
        let lowest = self.accounts.get(id).and_then(|account| account.priorities.keys().next());
        lowest.is_some_and(|&lowest| lowest < priority)
    }

    fn on_pools<'a>(
        &'a self,
        requests: &'a Resources,
        node: Option<&'a Node>,
    ) -> impl Iterator<Item = (&'a Name, i64)> {
        let pools = self.pools.iter().filter(move |pool| node.is_some_and(|node| pool.nodes.contains(node)));
        pools.flat_map(|pool| pool.charge(requests))
    }
}

/// Changes, which only the cluster makes.
impl Queues {
    /// The caller must then [`reset`](Self::reset) the use.
    pub(crate) fn set_queue(&mut self, key: Name, queue: Option<Arc<Queue>>) {
        match queue {
            Some(queue) => _ = self.queues.insert(key, queue),
            None => {
                self.queues.remove(&key);
                self.shares.remove(&key);
            }
        }
    }

    pub(crate) fn set_share(&mut self, key: Name, share: Resources) {
        if let Some(id) = self.id(&key) {
            Arc::make_mut(&mut self.accounts[id]).set_share(&share);
        }
        if share.is_empty() {
            self.shares.remove(&key);
        } else {
            self.shares.insert(key, share);
        }
        self.journal = Journal::default();
    }

    /// The unit's reserved occupants must not be charged meanwhile.
    pub(crate) fn set_reservation(&mut self, unit: Name, queue: Option<Name>) {
        match queue {
            Some(queue) => self.reservations.insert(unit, queue),
            None => self.reservations.remove(&unit),
        };
    }

    /// Builds the tree again, with no nodes and no use.
    pub(crate) fn reset(&mut self) {
        (self.accounts, self.ids, self.pools) = Default::default();
        (self.capacity, self.starving, self.journal) = Default::default();
        let mut reserved = self.queues.values().flat_map(|it| it.reserved.iter());
        self.is_any_pool_reserved =
            reserved.any(|(name, amount)| amount > 0 && NodePool::is_amount_name(name));
        if self.queues.is_empty() {
            return;
        }
        let mut accounts = vec![Account::default()];
        let amounts = self.queues.values().flat_map(|it| it.guaranteed.iter().chain(it.reserved.iter()));
        let promised =
            Arc::new(BTreeSet::from_iter(amounts.map(|(name, _)| Name::from(NodePool::resource_of(name)))));
        for (key, queue) in &self.queues {
            self.ids.insert(key.clone(), accounts.len());
            let account = accounts.push_mut(Account::new(key.clone(), queue.clone()));
            account.set_share(&self.share(key));
            add_pools(&mut self.pools, account);
            account.promised = promised.clone();
        }
        // The cache sends a valid tree. But a mirror may have only a part of a change to it, and must not loop.
        let parent = |id: &AccountId| self.id(&accounts[*id].queue.parent);
        let levels = |id| std::iter::successors(Some(id), parent).take(MAX_QUEUE_DEPTH + 1).count();
        let levels = Vec::from_iter((0..accounts.len()).map(|id| (levels(id), parent(&id))));
        let mut deepest_first = Vec::from_iter(1..accounts.len());
        deepest_first.sort_by_key(|&id| std::cmp::Reverse(levels[id].0));
        for id in deepest_first {
            let parent = levels[id].1.filter(|_| levels[id].0 <= MAX_QUEUE_DEPTH).unwrap_or(ROOT);
            accounts[id].parent = parent;
            accounts[parent].is_parent = true;
            for (name, row) in accounts[id].rows.clone() {
                accounts[parent].row_mut(&name).unused_below += row.unused();
            }
        }
        self.accounts = accounts.into_iter().map(Arc::new).collect();
    }

    /// Adds (`sign` 1) or removes (`sign` -1) what a node offers.
    pub(crate) fn count_node(&mut self, node: Option<&Node>, allocatable: &Resources, sign: i8) {
        if !self.is_empty() && takes_pods(node) {
            self.add_capacity(&self.charge(allocatable, node), sign);
            self.journal.record_once(ROOT, self.journal_len());
        }
    }

    /// Adds (`sign` 1) or removes (`sign` -1) an occupant of `node`.
    pub(crate) fn count_occupant(&mut self, occupant: &Occupant, node: Option<&Node>, sign: i8) {
        if self.is_empty() {
            return;
        }
        let charge = self.charge(&occupant.requests, node);
        match occupant.kind() {
            OccupantKind::BoundPod(pod) | OccupantKind::AssumedPod(pod) => {
                let id = derived_labels::queue_of(&pod.labels).and_then(|key| self.id(key));
                if id.is_some() != takes_pods(node) {
                    self.add_capacity(&charge, if id.is_some() { sign } else { -sign });
                }
                if !occupant.is_daemon_or_static() {
                    self.count_priority(id.unwrap_or(ROOT), pod.priority, sign);
                }
                let Some(id) = id else { return self.journal.record_once(ROOT, self.journal_len()) };
                self.note_bind(occupant);
                if pod.is_terminating() && !pod.is_stuck() {
                    return self.add_use(id, &charge, sign, 0, |row, amount| row.terminating += amount);
                }
                let opts_out = i128::from(pod.labels.contains_key(derived_labels::NON_PREEMPTIBLE));
                self.add_use(id, &charge, sign, sign, |row, amount| {
                    row.staying += amount;
                    row.non_preemptible += opts_out * amount;
                });
            }
            OccupantKind::Reservation(reservation) => {
                let Some(id) = self.of_reservation(&reservation.unit).and_then(|key| self.id(key)) else {
                    return;
                };
                if reservation.purpose != Purpose::Starving {
                    return self.add_use(id, &charge, sign, 0, |row, amount| row.awaited += amount);
                }
                let (_, sums) =
                    self.starving.entry(reservation.unit.clone()).or_insert((id, BTreeMap::new()));
                for (name, amount) in charge.iter() {
                    *sums.entry(name.clone()).or_default() += i128::from(sign) * i128::from(amount);
                }
                if sums.values().all(|&sum| sum == 0) {
                    self.starving.remove(&reservation.unit);
                }
                self.journal.record_once(id, self.journal_len());
            }
            OccupantKind::NominatedPod(..) | OccupantKind::VolumeAttachment => {}
        }
    }

    /// It is no earlier than any bind.
    pub(crate) fn note_bind(&mut self, occupant: &Occupant) {
        if let OccupantKind::BoundPod(pod) = occupant.kind() {
            self.date = self.date.max(pod.created);
        }
    }

    fn add_capacity(&mut self, amounts: &Resources, sign: i8) {
        for (name, amount) in amounts.iter() {
            *self.capacity.entry(name.clone()).or_default() += i128::from(sign) * i128::from(amount);
        }
    }

    fn count_priority(&mut self, id: AccountId, priority: i32, sign: i8) {
        let priorities = &mut Arc::make_mut(&mut self.accounts[id]).priorities;
        let count = priorities.entry(priority).or_default();
        *count = count.saturating_add_signed(sign.into());
        if *count == 0 {
            priorities.remove(&priority);
        }
    }

    /// Applies `add` to the account and all above it, and passes on what that does to their unused reserved amounts.
    fn add_use(
        &mut self,
        id: AccountId,
        charge: &Resources,
        sign: i8,
        pods: i8,
        add: impl Fn(&mut Row, i128),
    ) {
        self.journal.record_once(id, self.journal_len());
        let mut changes_below = smallvec::SmallVec::<[i128; 8]>::from_elem(0, charge.iter().len());
        let mut next = Some(id);
        while let Some(id) = next {
            let account = Arc::make_mut(&mut self.accounts[id]);
            account.running_pods = account.running_pods.saturating_add_signed(pods.into());
            for ((name, amount), change) in charge.iter().zip(&mut changes_below) {
                let row = account.row_mut(name);
                let before = row.unused();
                add(row, i128::from(sign) * i128::from(amount));
                row.unused_below += *change;
                *change = row.unused() - before;
            }
            next = (id != ROOT).then_some(account.parent);
        }
    }

    fn journal_len(&self) -> usize {
        self.accounts.len().max(1024)
    }
}

fn add_pools(pools: &mut Vec<Pool>, account: &Account) {
    for nodes in &account.queue.pools {
        let at = pools
            .iter()
            .position(|pool| pool.nodes.node_selector == nodes.node_selector)
            .unwrap_or_else(|| {
                pools.push(Pool { nodes: nodes.clone(), names: BTreeMap::new() });
                pools.len() - 1
            });
        for (name, _) in account.rows.iter().filter(|(name, _)| NodePool::is_amount_name(name)) {
            let resource = NodePool::resource_of(name);
            if nodes.amount_name(resource) == *name {
                pools[at].names.insert(resource.into(), name.clone());
            }
        }
    }
}

fn takes_pods(node: Option<&Node>) -> bool {
    node.is_some_and(|node| {
        !node.unschedulable && !node.taints.iter().any(|it| NOT_READY.contains(&it.key.as_str()))
    })
}
