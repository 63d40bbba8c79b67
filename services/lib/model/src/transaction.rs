//! Changes to a cluster that undo themselves.

use std::ops::Deref;

use hashlink::LinkedHashMap;
use smallvec::SmallVec;

use crate::{Change, Cluster, Name, Occupant, devices::DEPARTED_USERS};

/// The UID of each assumed pod, with the occupant that it replaced, if any. A lone pod needs no allocation.
type Assumed = SmallVec<[(Name, Option<Box<Occupant>>); 1]>;

/// A dry run on a [`Cluster`]: pods can be assumed and occupants removed, and dropping the transaction undoes both.
///
/// [`commit`](Self::commit) keeps the assumed pods. Removed occupants always come back, since only the API server can
/// say that a pod has gone.
///
/// The changes and their undoing are written to the cluster's journals like any others. They must be: rankings and
/// pod counts catch up from the journals, also in the middle of a transaction.
pub struct Transaction<'a> {
    cluster: &'a mut Cluster,
    /// Where a nested transaction commits to.
    parent: Option<&'a mut Assumed>,
    assumed: Assumed,
    /// By UID, in the order of removal.
    removed: LinkedHashMap<Name, Box<Occupant>>,
    /// The changes that give back what evictions have used of disruption budgets, to be applied last first.
    budgets: Vec<Change>,
    has_freed_unused_claims: bool,
}

impl<'a> Transaction<'a> {
    /// Starts a transaction on `cluster`.
    pub fn new(cluster: &'a mut Cluster) -> Self {
        Self {
            cluster,
            parent: None,
            assumed: Assumed::new(),
            removed: LinkedHashMap::new(),
            budgets: Vec::new(),
            has_freed_unused_claims: false,
        }
    }

    /// Starts a transaction within this one. The pods that it commits count as assumed by this one.
    pub fn nested(&mut self) -> Transaction<'_> {
        let mut nested = Transaction::new(self.cluster);
        nested.parent = Some(&mut self.assumed);
        nested
    }

    /// For code that starts transactions of its own. This one does not undo what that leaves behind.
    pub fn cluster_mut(&mut self) -> &mut Cluster {
        self.cluster
    }

    /// Adds an [assumed pod](crate::Unit::assumed_pod).
    pub fn assume(&mut self, pod: Occupant) {
        let uid = pod.uid.clone();
        let replaced = self.cluster.insert_occupant(pod.into());
        self.assumed.push((uid, replaced));
    }

    /// Forgets the pods that this transaction has assumed.
    pub fn forget_assumed(&mut self) {
        while let Some((uid, replaced)) = self.assumed.pop() {
            self.cluster.remove_occupant(&uid);
            if let Some(replaced) = replaced {
                self.cluster.insert_occupant(replaced);
            }
        }
    }

    /// Removes an occupant, unless this transaction assumed it. A pod's NUMA zones then count as free, whatever its
    /// node's report says.
    pub fn remove(&mut self, uid: &str) {
        let is_own = !self.assumed.is_empty()
            && self.occupant(uid).is_some_and(Occupant::is_assumed)
            && self.assumed.iter().any(|(own, _)| own == uid);
        if !is_own && let Some(occupant) = self.cluster.remove_for_dry_run(uid) {
            self.removed.insert(occupant.uid.clone(), occupant);
        }
    }

    /// Removes a pod, and counts that against its disruption budgets until the transaction is undone or ends.
    pub fn evict(&mut self, uid: &str) {
        for change in self.changes_of_evicting(uid) {
            if let Change::Budget(key, _) = &change {
                let before = Change::Budget(key.clone(), self.budget(key).cloned());
                self.budgets.push(before);
                self.cluster.apply(change);
            }
        }
        self.remove(uid);
    }

    /// Frees the devices of the claims whose users have all gone, as Kubernetes is about to. Says whether there are any.
    pub fn free_unused_claims(&mut self) -> bool {
        let are_any = self.devices().claims_of(DEPARTED_USERS).next().is_some();
        self.has_freed_unused_claims |= are_any;
        self.cluster.set_claim_user_removed(DEPARTED_USERS, are_any);
        are_any
    }

    /// Undoes all that this transaction has done so far.
    pub fn undo(&mut self) {
        self.forget_assumed();
        while let Some((_, occupant)) = self.removed.pop_front() {
            self.cluster.insert_occupant(occupant);
        }
        if std::mem::take(&mut self.has_freed_unused_claims) {
            self.cluster.set_claim_user_removed(DEPARTED_USERS, false);
        }
        while let Some(change) = self.budgets.pop() {
            self.cluster.apply(change);
        }
    }

    /// Puts back an occupant, if this transaction removed it.
    pub fn put_back(&mut self, uid: &str) {
        if let Some(occupant) = self.removed.remove(uid) {
            self.cluster.insert_occupant(occupant);
        }
    }

    /// Ends the transaction, and keeps its assumed pods.
    pub fn commit(mut self) {
        match &mut self.parent {
            Some(parent) => parent.append(&mut self.assumed),
            None => self.assumed.clear(),
        }
    }
}

impl Deref for Transaction<'_> {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        self.cluster
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        self.undo();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Change;

    fn assumed(uid: &str, node: &str) -> Occupant {
        Occupant { uid: uid.into(), node: node.into(), held: true, ..Occupant::default() }
    }

    fn with_one_bound_pod() -> Cluster {
        let mut cluster = Cluster::default();
        cluster.apply(Change::Occupant(Occupant { held: false, ..assumed("bound", "a") }));
        cluster
    }

    /// `UID@NODE` for each occupant, in order.
    fn occupants(cluster: &Cluster) -> String {
        let mut all = Vec::from_iter(cluster.occupants().map(|it| format!("{}@{}", it.uid, it.node)));
        all.sort();
        all.join(" ")
    }

    #[test]
    fn only_pods_that_every_level_commits_are_kept_and_removed_ones_always_come_back() {
        for (commits_inner, commits_outer, want) in [
            (false, false, "bound@a"),
            (true, false, "bound@a"),
            (false, true, "bound@a outer@a"),
            (true, true, "bound@a inner@a outer@a"),
        ] {
            let mut cluster = with_one_bound_pod();
            let mut outer = Transaction::new(&mut cluster);
            outer.remove("bound");
            outer.assume(assumed("outer", "a"));
            let mut inner = outer.nested();
            inner.remove("outer");
            inner.assume(assumed("inner", "a"));
            inner.remove("inner");
            assert_eq!(occupants(&inner), "inner@a");
            end(inner, commits_inner);
            end(outer, commits_outer);
            assert_eq!(occupants(&cluster), want);
        }
    }

    fn end(transaction: Transaction, commits: bool) {
        if commits {
            transaction.commit();
        }
    }

    #[test]
    fn forgetting_a_pod_restores_the_occupant_that_it_replaced() {
        let mut cluster = with_one_bound_pod();
        let mut transaction = Transaction::new(&mut cluster);
        transaction.assume(assumed("bound", "b"));
        assert_eq!(occupants(&transaction), "bound@b");
        transaction.forget_assumed();
        assert_eq!(occupants(&transaction), "bound@a");
    }
}
