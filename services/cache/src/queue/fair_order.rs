//! An order over waiting units that follows their queues' use.
//!
//! From the root down, the next unit is below the child with the best rank, and then the oldest. Within a queue, units
//! go by priority and age. Each queue keeps its best unit, so a change costs one pass up the tree.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use ullage_model::{Name, QueueRank, QueueRequest, Queues, Resources, Version};

use crate::{key::QueueOrder, queues::tally::Tally};

/// `T` tells apart the items that have one [`QueueOrder`].
#[derive(Debug)]
pub(crate) struct FairOrder<T> {
    /// Partially bound gangs and the units in no queue, which go first.
    unqueued: BTreeSet<(QueueOrder, T)>,
    /// By queue, with what each asks for.
    leaves: HashMap<Name, BTreeMap<(QueueOrder, T), Resources>>,
    /// By queue, for those that have an item in or below them.
    heads: HashMap<Name, Head>,
    /// By parent, with the empty key for the root.
    children: HashMap<Name, BTreeSet<(Turn, Name)>>,
    /// The queues whose items or use have changed.
    stale: BTreeSet<Name>,
    version: Option<Version>,
}

/// A queue's rank for its best item, and that item's creation time.
type Turn = (QueueRank, i64);

#[derive(Clone, Debug)]
struct Head {
    turn: Turn,
    leaf: Name,
    amounts: Resources,
}

impl<T> Default for FairOrder<T> {
    fn default() -> Self {
        let (leaves, heads, children) = Default::default();
        Self { unqueued: BTreeSet::new(), leaves, heads, children, stale: BTreeSet::new(), version: None }
    }
}

impl<T: Ord> FairOrder<T> {
    pub(crate) fn insert(&mut self, item: (QueueOrder, T), request: Option<&QueueRequest>) {
        let Some(request) = request.filter(|_| !item.0.is_partially_bound()) else {
            self.unqueued.insert(item);
            return;
        };
        self.leaves.entry(request.queue.clone()).or_default().insert(item, request.amounts.clone());
        self.stale.insert(request.queue.clone());
    }

    /// `request` is the one that it was inserted with.
    pub(super) fn remove(&mut self, item: &(QueueOrder, T), request: Option<&QueueRequest>) {
        if !self.unqueued.remove(item)
            && let Some(QueueRequest { queue, .. }) = request
        {
            self.remove_from(queue, item);
        }
    }

    /// More or less is about to be charged to this queue.
    pub(super) fn reconsider(&mut self, queue: Name) {
        if !self.leaves.is_empty() {
            self.stale.insert(queue);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unqueued.is_empty() && self.leaves.is_empty()
    }

    pub(super) fn has_partially_bound(&self) -> bool {
        self.unqueued.first().is_some_and(|(order, _)| order.is_partially_bound())
    }

    /// `promised` counts as used.
    pub(super) fn first(&mut self, queues: &Queues, promised: &Tally) -> Option<&(QueueOrder, T)> {
        if !self.unqueued.is_empty() {
            return self.unqueued.first();
        }
        let leaf = self.first_leaf(queues, promised)?;
        self.leaves.get(&leaf)?.keys().next()
    }

    pub(crate) fn pop(&mut self, queues: &Queues, promised: &Tally) -> Option<(QueueOrder, T)>
    where
        T: Clone,
    {
        if let Some(item) = self.unqueued.pop_first() {
            return Some(item);
        }
        let leaf = self.first_leaf(queues, promised)?;
        let item = self.leaves.get(&leaf)?.keys().next()?.clone();
        self.remove_from(&leaf, &item);
        Some(item)
    }

    fn remove_from(&mut self, queue: &Name, item: &(QueueOrder, T)) {
        if self.leaves.get_mut(queue).is_some_and(|items| items.remove(item).is_some() && items.is_empty()) {
            self.leaves.remove(queue);
        }
        self.stale.insert(queue.clone());
        if self.leaves.is_empty() {
            (self.heads, self.children, self.stale, self.version) = Default::default();
        }
    }

    fn first_leaf(&mut self, queues: &Queues, promised: &Tally) -> Option<Name> {
        // One queue has no other to be compared with, and may no longer be in the tree.
        if self.leaves.len() <= 1 {
            (self.stale, self.version) = Default::default();
            return self.leaves.keys().next().cloned();
        }
        match self.version.replace(queues.version()).and_then(|version| queues.changed_since(version)) {
            Some(changed) => self.stale.extend(changed.cloned()),
            None => {
                (self.heads, self.children) = Default::default();
                self.stale = self.leaves.keys().cloned().collect();
            }
        }
        for leaf in std::mem::take(&mut self.stale) {
            let mut path = queues.path(&leaf).peekable();
            while let Some(key) = path.next() {
                self.update(key, path.peek().map_or("", |parent| parent), queues, promised);
            }
        }
        Some(self.best_below("")?.leaf.clone())
    }

    fn best_below(&self, parent: &str) -> Option<&Head> {
        self.heads.get(&self.children.get(parent)?.first()?.1)
    }

    fn update(&mut self, key: &Name, parent: &str, queues: &Queues, promised: &Tally) {
        let own = self.leaves.get(key).and_then(|items| items.first_key_value());
        let best = match own {
            Some(((order, _), amounts)) => Some((key, amounts, order.created())),
            None => self.best_below(key).map(|head| (&head.leaf, &head.amounts, head.turn.1)),
        };
        let head = best.map(|(leaf, amounts, created)| Head {
            turn: (queues.rank(key, amounts, |name| promised.get(key, name)), created),
            leaf: leaf.clone(),
            amounts: amounts.clone(),
        });
        let siblings = self.children.entry(parent.into()).or_default();
        if let Some(old) = self.heads.remove(key) {
            siblings.remove(&(old.turn, key.clone()));
        }
        if let Some(head) = head {
            siblings.insert((head.turn, key.clone()));
            self.heads.insert(key.clone(), head);
        }
    }
}
