//! What preemption could free on each node, and a journal of the changes that may let it free more.

use std::collections::BTreeSet;

use super::{Cluster, LifetimeClass, NodeId, Occupant, Version, budgets::selector_of};
use crate::{Budget, Change, Name, PodInfo, PodSelector};

/// Whoever has missed more changes than this looks at every node again.
const JOURNAL_LEN: usize = 16_384;

/// Something whose pods may have become easier to evict.
#[derive(Debug, PartialEq)]
pub(super) enum EasierToEvict {
    /// A pod on this node was bound, or changed.
    Node(Name),
    /// The gang with this key changed its terms or its members.
    Gang(Name),
    /// A budget that covered these pods allows more, covers others or is gone.
    Covered(Box<PodSelector>),
}

/// What the bound pods of one node take, by priority and resource. DaemonSet and static pods are left out.
#[derive(Debug, Default)]
pub(super) struct ByPriority(Vec<(i32, Name, i128)>);

impl ByPriority {
    fn add(&mut self, priority: i32, resource: &Name, amount: i128) {
        match self.0.iter().position(|it| it.0 == priority && it.1 == *resource) {
            Some(at) if self.0[at].2 + amount == 0 => _ = self.0.swap_remove(at),
            Some(at) => self.0[at].2 += amount,
            None if amount != 0 => {
                self.0.reserve_exact(1);
                self.0.push((priority, resource.clone(), amount));
            }
            None => {}
        }
    }
}

impl Cluster {
    /// What the bound pods below `priority` take of `resource` at `id`. No preemption there frees more.
    pub fn requested_below(&self, id: NodeId, resource: &str, priority: i32) -> i128 {
        let entries = self.slots.get(id).into_iter().flat_map(|slot| &slot.by_priority.0);
        entries.filter(|it| it.0 < priority && it.1 == resource).map(|it| it.2).sum()
    }

    /// The position that [`easier_to_preempt_since`](Self::easier_to_preempt_since) counts from.
    pub fn eviction_version(&self) -> Version {
        self.eviction_journal.version()
    }

    /// The nodes where a pod may have become easier to evict since `version`. `None` if that is too long ago.
    pub fn easier_to_preempt_since(&self, version: Version) -> Option<BTreeSet<NodeId>> {
        let (mut nodes, mut gangs) = (BTreeSet::new(), BTreeSet::new());
        let mut selectors = foldhash::HashSet::default();
        for change in self.eviction_journal.since(version)? {
            match change {
                EasierToEvict::Node(name) => nodes.extend(self.id(name)),
                EasierToEvict::Gang(key) => _ = gangs.insert(key),
                EasierToEvict::Covered(selector) if selectors.insert(selector) => {
                    for occupant in self.pods_near(selector) {
                        nodes.extend(self.id(&occupant.node));
                        // A gang may go whole, so one member's budget bears on the nodes of the others.
                        gangs.extend(occupant.pod_info().map(|pod| &pod.gang));
                    }
                }
                EasierToEvict::Covered(_) => {}
            }
        }
        let members = gangs.into_iter().flat_map(|key| self.gang_members(key));
        nodes.extend(members.filter_map(|(member, _)| self.id(&member.node)));
        Some(nodes)
    }

    /// The changes that the eviction of this pod will bring: it terminates, and its budgets allow one fewer.
    /// There are none if it is terminating already.
    pub fn changes_of_evicting(&self, uid: &str) -> Vec<Change> {
        let Some(victim) = self.occupant(uid) else { return Vec::new() };
        let Some(pod) = victim.pod_info().filter(|pod| !pod.is_terminating()) else { return Vec::new() };
        let spend = |(key, budget): (&Name, &Budget)| {
            let allowed = budget.allowed.saturating_sub(1);
            Change::Budget(key.clone(), Some(Budget { allowed, ..budget.clone() }))
        };
        let mut changes = Vec::from_iter(self.budgets_of(pod).map(spend));
        changes.push(Change::Occupant(self.as_evicted(victim)));
        changes
    }

    /// The pod as terminating. It has its gang's priority, so that only a unit which could have evicted it counts on that.
    pub fn as_evicted(&self, victim: &Occupant) -> Occupant {
        let evicted = |pod: &PodInfo| {
            let priority = self.gang(&pod.gang).map_or(pod.priority, |gang| gang.priority.max(pod.priority));
            PodInfo { is_leaving: true, priority, ..pod.clone() }.into()
        };
        Occupant { pod: victim.pod_info().map(evicted), ..victim.clone() }
    }

    pub(super) fn ease(&mut self, change: EasierToEvict) {
        self.eviction_journal.record_once(change, JOURNAL_LEN);
    }

    pub(super) fn set_budget(&mut self, key: &Name, budget: Option<Budget>) -> bool {
        if self.budget(key) == budget.as_ref() {
            return false;
        }
        if let Some(before) = self.index.budgets.set(key, budget)
            && self
                .budget(key)
                .is_none_or(|now| now.allowed > before.allowed || now.selector != before.selector)
        {
            self.ease(EasierToEvict::Covered(selector_of(key, &before).into()));
        }
        true
    }

    /// The occupant was held, and is now bound.
    pub(super) fn confirm(&mut self, occupant: &Occupant) {
        if let Some(id) = self.id(&occupant.node) {
            self.charge_by_priority(occupant, id, 1);
            self.ease(EasierToEvict::Node(occupant.node.clone()));
        }
    }

    /// Adds (`sign` 1) or removes (`sign` -1) an occupant.
    pub(super) fn charge_by_priority(&mut self, occupant: &Occupant, id: NodeId, sign: i8) {
        let Some(pod) = occupant.pod_info() else { return };
        if !pod.gang.is_empty() {
            self.ease(EasierToEvict::Gang(pod.gang.clone()));
        }
        if !occupant.held && occupant.tenure != LifetimeClass::Resident {
            for (resource, amount) in occupant.requests.iter() {
                self.slots[id].by_priority.add(pod.priority, resource, i128::from(sign) * i128::from(amount));
            }
        }
    }
}
