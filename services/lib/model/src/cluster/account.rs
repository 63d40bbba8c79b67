//! One queue's amounts and use, side by side for each resource.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{Name, Queue, Resources};

/// An index into the accounts of one tree.
pub(crate) type AccountId = usize;

/// The account above the top queues. It sums what they use, and has the priorities of the pods in no queue.
pub(crate) const ROOT: AccountId = 0;

/// A queue, with the use of all queues below it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Account {
    pub(crate) key: Name,
    pub(crate) parent: AccountId,
    pub(crate) is_parent: bool,
    pub(crate) queue: Arc<Queue>,
    /// There are few resources, so a list is the fastest map.
    pub(crate) rows: Vec<(Name, Row)>,
    /// The resources that the guarantee of any queue names, on the cluster or on a pool.
    pub(crate) promised: Arc<BTreeSet<Name>>,
    pub(crate) running_pods: usize,
    /// How many pods of each priority are in this queue itself.
    pub(crate) priorities: BTreeMap<i32, usize>,
}

/// One resource of one account. Sums are wide enough never to saturate, so that they can be undone.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Row {
    /// The greater of the guaranteed and the reserved amount.
    pub(crate) guaranteed: Option<i128>,
    pub(crate) reserved: i128,
    pub(crate) limit: Option<i128>,
    /// `None` while the queue is given all that it asks for.
    pub(crate) share: Option<i128>,
    /// Bound and assumed pods that are not about to go.
    pub(crate) staying: i128,
    pub(crate) terminating: i128,
    /// Reservations for preemptors and late members.
    pub(crate) awaited: i128,
    /// The part of `staying` that opts out of preemption.
    pub(crate) non_preemptible: i128,
    /// What the queues below have reserved and do not use.
    pub(crate) unused_below: i128,
}

/// What a queue and those below it use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueUse {
    /// Bound, assumed and terminating pods, and reservations for preemptors and late members.
    pub used: Resources,
    /// Bound and assumed pods that are not terminating.
    pub allocated: Resources,
    /// The part of `allocated` that opts out of preemption.
    pub non_preemptible: Resources,
    /// How many pods `allocated` is of.
    pub running_pods: usize,
}

impl Row {
    /// What the queue will use once its terminating pods have gone. Standings are judged by this.
    pub(crate) fn settled(&self) -> i128 {
        self.staying + self.awaited
    }

    /// What this queue has reserved beyond its use and its children's reserved amounts.
    pub(crate) fn unused_here(&self) -> i128 {
        (self.reserved - self.settled() - self.unused_below).max(0)
    }

    /// What this queue and those below it have reserved and do not use. Nothing is kept idle beyond the limit.
    pub(crate) fn unused(&self) -> i128 {
        let unused = self.unused_below + self.unused_here();
        self.limit.map_or(unused, |limit| unused.min(limit - self.settled()).max(0))
    }

    /// The most that the queue can use without being over.
    pub(crate) fn entitlement(&self) -> Option<i128> {
        self.share.into_iter().chain(self.limit).min()
    }
}

impl Account {
    pub(crate) fn new(key: Name, queue: Arc<Queue>) -> Self {
        let mut account = Self { key, queue: queue.clone(), ..Self::default() };
        for (name, amount) in queue.guaranteed.max(&queue.reserved).iter() {
            account.row_mut(name).guaranteed = Some(amount.into());
        }
        for (name, amount) in queue.reserved.iter() {
            account.row_mut(name).reserved = amount.into();
        }
        for (name, amount) in queue.limit.iter() {
            account.row_mut(name).limit = Some(amount.into());
        }
        account
    }

    pub(crate) fn row(&self, name: &str) -> &Row {
        static EMPTY: Row = Row {
            guaranteed: None,
            reserved: 0,
            limit: None,
            share: None,
            staying: 0,
            terminating: 0,
            awaited: 0,
            non_preemptible: 0,
            unused_below: 0,
        };
        self.rows.iter().find(|(other, _)| other == name).map_or(&EMPTY, |(_, row)| row)
    }

    pub(crate) fn row_mut(&mut self, name: &Name) -> &mut Row {
        let at = self.rows.iter().position(|(other, _)| other == name).unwrap_or_else(|| {
            self.rows.push((name.clone(), Row::default()));
            self.rows.len() - 1
        });
        &mut self.rows[at].1
    }

    pub(crate) fn set_share(&mut self, share: &Resources) {
        for (_, row) in &mut self.rows {
            row.share = None;
        }
        for (name, amount) in share.iter() {
            self.row_mut(name).share = Some(amount.into());
        }
    }

    pub(crate) fn to_use(&self) -> QueueUse {
        QueueUse {
            used: self.amounts(|row| row.settled() + row.terminating),
            allocated: self.amounts(|row| row.staying),
            non_preemptible: self.amounts(|row| row.non_preemptible),
            running_pods: self.running_pods,
        }
    }

    fn amounts(&self, part: fn(&Row) -> i128) -> Resources {
        let all = self.rows.iter().map(|(name, row)| (name.clone(), narrow(part(row))));
        all.filter(|&(_, amount)| amount > 0).collect()
    }
}

pub(crate) fn narrow(amount: i128) -> i64 {
    amount.clamp(0, i64::MAX.into()) as i64
}

/// An account and those above it, without the root.
pub(crate) fn path(accounts: &[Arc<Account>], id: AccountId) -> impl Iterator<Item = AccountId> + Clone {
    std::iter::successors(Some(id), |&id| Some(accounts[id].parent)).take_while(|&id| id != ROOT)
}
