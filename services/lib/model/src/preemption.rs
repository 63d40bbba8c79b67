//! Who may be evicted for whom.

use foldhash::{HashMap, HashSet};

use crate::{Cluster, LabelSelector, LifetimeClass, Name, Occupant, PodInfo, Quorum, Unit, Violation};

/// Whether a unit may have others evicted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Preemption {
    /// Its policy forbids it, or its victims are still leaving.
    #[default]
    Never,
    /// Pods of a lower priority.
    Allowed,
    /// The same, but not counting on those that are being deleted: it has waited for such in vain.
    OfStaying,
}

/// A PodDisruptionBudget.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Budget {
    /// The pods in its namespace that it covers.
    pub selector: LabelSelector,
    /// How many of them may be evicted now.
    pub allowed: u32,
}

/// A gang that has members on nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gang {
    /// How many of those it cannot do without.
    pub quorum: Quorum,
    /// No member counts as having a lower one.
    pub priority: i32,
}

impl Unit {
    /// The priority that `occupant` counts as having, if it is one that this unit may evict or wait for.
    ///
    /// A gang that the cluster has no terms for is another scheduler's, and might be cut below its minimum.
    pub fn victim_priority(&self, occupant: &Occupant, cluster: &Cluster) -> Option<i32> {
        let pod =
            occupant.pod.as_ref().filter(|_| !occupant.held && occupant.tenure != LifetimeClass::Resident)?;
        let priority = match (self.preemption, pod.is_terminating()) {
            (Preemption::Never, _) | (Preemption::OfStaying, true) => return None,
            (_, false) if self.spared.contains(&occupant.uid) => return None,
            _ if pod.is_terminating() || pod.gang.is_empty() => pod.priority,
            _ if pod.gang == self.key => return None,
            _ => pod.priority.max(cluster.gang(&pod.gang)?.priority),
        };
        (priority < self.priority).then_some(priority)
    }

    /// Checks priorities, gangs and budgets. `evicting` are the UIDs of earlier victims.
    pub fn check_victims<'a>(
        &self,
        victims: &'a [Name],
        evicting: impl Iterator<Item = &'a Name>,
        cluster: &Cluster,
    ) -> Result<(), Violation> {
        let bad = |uid: &Name, why| Violation::BadVictim { uid: uid.clone(), why };
        let mut going = HashSet::default();
        for uid in victims {
            if cluster.occupant(uid).and_then(|victim| self.victim_priority(victim, cluster)).is_none()
                || !going.insert(uid)
            {
                return Err(bad(uid, "it is named twice, or is no bound pod that this unit outranks"));
            }
        }
        let staying = |uid: &Name| cluster.occupant(uid)?.pod.as_deref().filter(|pod| !pod.is_terminating());
        for uid in evicting {
            if !going.insert(uid) && staying(uid).is_some() {
                return Err(bad(uid, "it is about to be evicted for another unit"));
            }
        }
        let mut spent = HashMap::<_, u32>::default();
        for budget in going.iter().filter_map(|uid| staying(uid)).flat_map(|pod| cluster.budgets_of(pod)) {
            *spent.entry(budget.0).or_default() += 1;
        }
        let mut gangs = HashSet::default();
        for (uid, pod) in victims.iter().filter_map(|uid| Some((uid, staying(uid)?))) {
            // The Eviction API refuses a pod that has two budgets.
            let mut budgets = cluster.budgets_of(pod);
            if budgets.next().is_some_and(|(key, budget)| spent[key] > budget.allowed)
                || budgets.next().is_some()
            {
                return Err(bad(uid, "its disruption budget does not allow it"));
            }
            if gangs.insert(&pod.gang) && !cluster.can_lose(&pod.gang, |uid| going.contains(uid)) {
                return Err(bad(uid, "its gang would be left running without its minimum or its head"));
            }
        }
        Ok(())
    }
}

impl Cluster {
    /// Whether the gang is whole, or else gone altogether, without the members that `is_going` accepts.
    pub fn can_lose(&self, key: &str, is_going: impl Fn(&Name) -> bool) -> bool {
        let Some(gang) = self.gang(key) else { return true };
        let (going, staying): (Vec<_>, Vec<_>) =
            self.gang_members(key).partition(|(member, _)| is_going(&member.uid));
        let is_head = |(_, pod): &(&Occupant, &PodInfo)| pod.is_head;
        staying.is_empty()
            || !going.iter().any(is_head)
                && gang.quorum.less(staying.iter().map(|(_, pod)| &pod.role)).is_met()
    }
}
