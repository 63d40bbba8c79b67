//! Which pods one unit may preempt: by priority within its queue, and by standing in others.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::BudgetUse;
use crate::{
    Cluster, Losses, Name, Occupant, Place, PodInfo, Preemption, TakeBack, Unit, Violation, derived_labels,
};

/// A unit, with the ground on which it takes capacity back from other queues if it does.
#[derive(Clone, Copy, Debug)]
pub struct Preemptor<'a> {
    unit: &'a Unit,
    take_back: Option<&'a TakeBack>,
    named: Option<&'a BTreeSet<Name>>,
}

impl<'a> Preemptor<'a> {
    /// Without `take_back`, the unit preempts only by priority.
    pub fn new(unit: &'a Unit, take_back: Option<&'a TakeBack>) -> Self {
        Self { unit, take_back, named: None }
    }

    /// With `named`, the pods with those UIDs are the unit's only victims, whatever their priorities and queues. That is
    /// for pods that have agreed to it. Protections, minimum run times, budgets and gangs still hold.
    #[must_use]
    pub fn of_only(self, named: Option<&'a BTreeSet<Name>>) -> Self {
        Self { named, ..self }
    }

    /// Whether its victims are [named](Self::of_only).
    pub fn has_named_victims(self) -> bool {
        self.named.is_some()
    }

    /// The unit.
    pub fn unit(self) -> &'a Unit {
        self.unit
    }

    /// The ground on which it preempts other queues' pods.
    pub fn take_back(self) -> Option<&'a TakeBack> {
        self.take_back
    }

    /// No victim has this priority or a higher one.
    pub fn victims_below(self) -> i32 {
        if self.take_back.is_some() || self.named.is_some() { i32::MAX } else { self.unit.victims_below() }
    }

    /// The priority that `occupant` counts as having, if the unit may evict it or wait for it to terminate. Otherwise
    /// the reason. A queue may still be unable to [lose](TakeBack::try_add) it.
    pub fn victim_priority(self, occupant: &Occupant, cluster: &Cluster) -> Result<i32, &'static str> {
        let (unit, pod) = (self.unit, occupant.as_preemptible()?);
        if let Some(named) = self.named {
            return self.check_named(named.contains(&occupant.uid), occupant, pod, cluster).map(|()| 0);
        }
        if unit.preemption == Preemption::Never {
            return Err("this unit may not preempt");
        }
        let is_own = !pod.gang.is_empty() && pod.gang == unit.key;
        let is_displaced = is_own && unit.displaces_surplus();
        let queues = if cluster.queues().is_empty() {
            None
        } else {
            unit.queue().zip(derived_labels::queue_of(&pod.labels))
        };
        let other_queue = queues.filter(|(ours, theirs)| ours != theirs).map(|(_, theirs)| theirs);
        let is_outranked = other_queue.is_none() && (is_displaced || unit.may_preempt(pod.priority));
        let take_back = self.take_back.filter(|_| queues.is_some());
        if pod.is_terminating() && (is_outranked || take_back.is_some()) {
            return self.check_terminating(pod);
        }
        let by_standing = match (other_queue, take_back) {
            (Some(queue), Some(take_back)) => Some(take_back.cost_of(queue, pod, cluster)?),
            (Some(_), None) => return Err("it is in another queue"),
            (None, _) if is_outranked => None,
            (None, _) => return Err("its priority is not below this unit's"),
        };
        if unit.excluded_victims().contains(&occupant.uid) {
            return Err("its eviction was refused recently");
        }
        if is_own && !is_displaced {
            return Err("it is a member of this unit's own gang");
        }
        let is_by_priority_in_queue = queues.is_some() && other_queue.is_none() && !is_displaced;
        if is_by_priority_in_queue && pod.labels.contains_key(derived_labels::MIN_RUNTIME_WITHIN_ENDS) {
            return Err("it has not had its queue's minimum run time");
        }
        // A protected pod counts as having a higher priority, so that the units which may evict it try others first.
        let priority = match pod.protection().filter(|_| !is_displaced) {
            Some((below, _)) if unit.priority < below => return Err("it is protected from preemption"),
            Some((below, _)) => pod.priority.max(below.saturating_sub(1)),
            None => by_standing.unwrap_or(pod.priority),
        };
        if pod.gang.is_empty() {
            return Ok(priority);
        }
        // Such a gang is another scheduler's, and might be cut below its minimum.
        let gang = cluster.gang(&pod.gang).ok_or("its gang's minimum is not known")?;
        if by_standing.is_some() {
            return Ok(priority);
        }
        if !is_displaced && !unit.may_preempt(gang.priority) {
            return Err("its gang's priority is not below this unit's");
        }
        Ok(priority.max(gang.priority))
    }

    fn check_named(
        self,
        is_named: bool,
        occupant: &Occupant,
        pod: &PodInfo,
        cluster: &Cluster,
    ) -> Result<(), &'static str> {
        let has_min_runtime = || {
            [derived_labels::MIN_RUNTIME_ENDS, derived_labels::MIN_RUNTIME_WITHIN_ENDS]
                .iter()
                .any(|key| pod.labels.contains_key(key))
        };
        if pod.is_terminating() {
            self.check_terminating(pod).map(drop)
        } else if !is_named {
            Err("it has not opted in")
        } else if self.unit.excluded_victims().contains(&occupant.uid) {
            Err("its eviction was refused recently")
        } else if pod.protection().is_some_and(|(below, _)| self.unit.priority < below) {
            Err("it is protected from preemption")
        } else if has_min_runtime() {
            Err("it has not had its queue's minimum run time")
        } else if !pod.gang.is_empty() && (pod.gang == self.unit.key || cluster.gang(&pod.gang).is_none()) {
            Err("its gang is this unit's own, or has no known minimum")
        } else {
            Ok(())
        }
    }

    fn check_terminating(self, pod: &PodInfo) -> Result<i32, &'static str> {
        if self.unit.preemption == Preemption::OfStaying {
            return Err("it is terminating, and this unit no longer waits for terminating pods");
        }
        if pod.is_stuck() { Err("it is stuck terminating") } else { Ok(pod.priority) }
    }

    /// Checks priorities, standings, budgets and gangs. `evicting` are the UIDs of other units' victims.
    pub fn check_victims<'v>(
        self,
        victims: &'v [Name],
        evicting: impl Iterator<Item = &'v Name>,
        cluster: &Cluster,
    ) -> Result<(), Violation> {
        let bad = |uid: &Name, why| Violation::BadVictim { uid: uid.clone(), why };
        let mut evicted = HashSet::default();
        for uid in victims {
            let victim = cluster.occupant(uid).ok_or_else(|| bad(uid, "it is not on any node"))?;
            self.victim_priority(victim, cluster).map_err(|why| bad(uid, why))?;
            if !evicted.insert(uid) {
                return Err(bad(uid, "it is named twice"));
            }
        }
        let running = |uid: &Name| cluster.occupant(uid)?.pod_info().filter(|pod| !pod.is_terminating());
        for uid in evicting {
            if !evicted.insert(uid) && running(uid).is_some() {
                return Err(bad(uid, "it is about to be evicted for another unit"));
            }
        }
        let mut total = BudgetUse::default();
        for pod in evicted.iter().filter_map(|uid| running(uid)) {
            total.add(&BudgetUse::of_every_budget(pod, cluster));
        }
        let mut gangs = HashSet::default();
        for uid in victims {
            let Some(pod) = running(uid) else { continue };
            if !self.unit.may_break_budgets() {
                let own = BudgetUse::of(pod, cluster)
                    .ok_or_else(|| bad(uid, "it has more than one disruption budget"))?;
                if own.0.iter().any(|(key, own)| total.evictions(key) > own.allowed) {
                    return Err(bad(uid, "its disruption budget does not allow it"));
                }
            }
            if gangs.insert(&pod.gang) {
                cluster
                    .check_gang_loss(&pod.gang, self.unit, |uid| evicted.contains(uid))
                    .map_err(|why| bad(uid, why))?;
            }
        }
        let Some(take_back) = self.take_back else { return Ok(()) };
        let mut losses = Losses::default();
        for batch in cluster.eviction_batches(victims) {
            take_back
                .try_add(&mut losses, batch.iter().copied(), cluster)
                .map_err(|why| bad(&batch[0].uid, why))?;
        }
        Ok(())
    }
}

impl Unit {
    /// Checks the victims of `place`. Says whether they need a ground for taking capacity back from other queues.
    pub fn check_preemption(&self, place: &Place, cluster: &Cluster) -> Result<bool, Violation> {
        let check = |take_back| {
            Preemptor::new(self, take_back).check_victims(&place.victims, std::iter::empty(), cluster)
        };
        let Err(mut violation) = check(None) else { return Ok(false) };
        let request = self.queue_request_of(place.placements.iter().map(|it| &it.uid), cluster);
        let take_backs = request.map(|request| self.take_backs(&request, cluster)).unwrap_or_default();
        let covers = |it: &&TakeBack| place.placements.iter().all(|pod| it.covers(&pod.node, cluster));
        for take_back in take_backs.iter().filter(covers) {
            match check(Some(take_back)) {
                Ok(()) => return Ok(true),
                Err(other) => violation = other,
            }
        }
        Err(violation)
    }
}

impl Cluster {
    /// The victims that are not terminating yet, in order. A gang or a subgroup that goes whole is one batch, and any
    /// other pod is its own.
    pub fn eviction_batches(&self, victims: &[Name]) -> Vec<Vec<&Occupant>> {
        let all = HashSet::from_iter(victims);
        let running =
            victims.iter().filter_map(|uid| self.occupant(uid)).filter_map(|it| Some((it, it.pod_info()?)));
        let running = Vec::from_iter(running.filter(|(_, pod)| !pod.is_terminating()));
        let subgroups =
            self.subgroups_lost_with(running.iter().map(|&(_, pod)| pod), |uid| !all.contains(uid));
        let mut batches = Vec::<Vec<_>>::new();
        let mut gangs_going_whole = HashMap::default();
        // By the key of a gang or a subgroup: the index of its batch.
        let mut indices = HashMap::default();
        for ((victim, pod), subgroup) in running.into_iter().zip(subgroups) {
            let goes_whole = *gangs_going_whole.entry(&pod.gang).or_insert_with(|| {
                !pod.gang.is_empty()
                    && self.gang_members(&pod.gang).all(|(member, _)| all.contains(&member.uid))
            });
            let key = if goes_whole { Some(pod.gang.clone()) } else { subgroup };
            let index = key.map(|key| *indices.entry(key).or_insert(batches.len()));
            match index.and_then(|index| batches.get_mut(index)) {
                Some(batch) => batch.push(victim),
                None => batches.push(vec![victim]),
            }
        }
        batches
    }
}
