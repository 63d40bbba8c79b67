//! Finds the pods to evict for a unit that has no room.
//!
//! A plan costs its highest victim's priority, and then its number of victims. Each member in turn takes the node
//! that costs least. A gang then goes again knowing that priority, so that all victims up to it cost alike. If that
//! finds nothing, a domain is cleared priority by priority and tried like free room. Last, every victim that the
//! plan can do without is put back.

mod node;
mod sparing;
mod victims;

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
};

use ullage_model::{Cluster, Grant, Member, Misfit, Name, NodeId, Preemption, Resources, Unit};

use self::{
    node::Choice,
    victims::{Cost, Victims},
};
use crate::{
    Domain,
    gang::{self, Seat},
    trial::{Attempt, Trial},
};

/// For each member, its rules about other pods are tried out on so many nodes at most, and on fewer once one will do.
const MAX_TRIED_NODES: usize = 1000;
const TRIED_AFTER_SUCCESS: usize = 100;
/// A domain is cleared up to so many different priorities at most.
const MAX_CLEARINGS: usize = 8;

struct Plan {
    attempt: Attempt,
    victims: Vec<Name>,
    cost: Cost,
}

pub(crate) fn has_candidates(unit: &Unit, cluster: &Cluster) -> bool {
    unit.preemption != Preemption::Never && cluster.priorities().any(|(priority, _)| priority < unit.priority)
}

/// The seats and the victims. `cluster` is left as it was.
pub(crate) fn plan(
    trial: &mut Trial,
    domains: &[Domain],
    cluster: &mut Cluster,
) -> Option<(Attempt, Vec<Name>)> {
    let (unit, mut best) = (trial.unit, None::<(Plan, &Domain)>);
    let least = Cost::least(unit, cluster);
    for domain in domains {
        if unit.members.len() > 1 && !could_hold(unit, domain, cluster) {
            continue;
        }
        let first = greedy(trial, domain, None, false, cluster);
        let floor = first.as_ref().and_then(|plan| plan.cost.priority).filter(|_| unit.needed.members > 1);
        let second = floor.and_then(|floor| greedy(trial, domain, Some(floor), false, cluster));
        let found = first.into_iter().chain(second).min_by_key(|plan| plan.cost);
        let is_simple = trial.runs.len() == 1 && unit.min_resources.is_empty();
        if let Some(plan) = found.or_else(|| (!is_simple).then(|| by_clearing(trial, domain, cluster))?) {
            best = best.filter(|(best, _)| best.cost <= plan.cost).or(Some((plan, domain)));
        }
        if best.as_ref().is_some_and(|(plan, _)| plan.cost <= least) {
            break;
        }
    }
    let (plan, domain) = best?;
    // The members past the quorum would each preempt next, and wait for its own victims in turn.
    let is_elastic = plan.attempt.seats.len() < unit.members.len();
    let larger = is_elastic.then(|| greedy(trial, domain, plan.cost.priority, true, cluster)).flatten();
    let plan = larger.filter(|larger| larger.attempt.seats.len() > plan.attempt.seats.len()).unwrap_or(plan);
    Some((plan.attempt, plan.victims))
}

/// Whether the free room and every candidate's add up to the least that the unit needs.
fn could_hold(unit: &Unit, domain: &Domain, cluster: &Cluster) -> bool {
    let (need, ids) = (gang::least_need(unit), domain.ids(cluster));
    let candidates =
        ids.iter().flat_map(|&id| cluster.occupants_on(id)).filter(|it| unit.outranks(it, cluster).is_some());
    need.minus(&Resources::total(candidates.map(|it| &it.requests))).iter().all(|(name, amount)| {
        ids.iter().map(|&id| cluster.column(name).free(id)).fold(0, i64::saturating_add) >= amount
    })
}

/// Seats a quorum, or with `takes_all` as many as it can. No priority costs less than `floor`.
fn greedy(
    trial: &mut Trial,
    domain: &Domain,
    floor: Option<i32>,
    takes_all: bool,
    cluster: &mut Cluster,
) -> Option<Plan> {
    let (mut victims, mut seats) = (Victims::new(trial.unit, floor), Vec::new());
    let (mut missing, mut seated) = (trial.unit.needed.clone(), vec![0; trial.runs.len()]);
    for is_surplus in [false, true].into_iter().filter(|&is_surplus| takes_all || !is_surplus) {
        for (run, seated) in seated.iter_mut().enumerate() {
            let (role, mut nodes) = (trial.runs[run].role, Candidates::new(domain, cluster));
            while let Some(&pod) = trial.runs[run].members.get(*seated)
                && (is_surplus || missing.clone().count(role))
                && let Some((node, grant)) = nodes.clear_one(pod, trial, &mut victims, cluster)
            {
                trial.take(Seat { run, member: *seated, node }, grant, &mut seats, cluster);
                missing.count(role);
                *seated += 1;
            }
        }
    }
    let attempt = trial.complete(seats, domain, cluster);
    finish(trial, attempt, victims, domain, cluster)
}

fn by_clearing(trial: &mut Trial, domain: &Domain, cluster: &mut Cluster) -> Option<Plan> {
    let (unit, ids) = (trial.unit, domain.ids(cluster));
    if !could_hold(unit, domain, cluster) {
        return None;
    }
    let pods = || ids.iter().flat_map(|&id| cluster.occupants_on(id));
    let levels = Vec::from_iter(BTreeSet::from_iter(pods().filter_map(|pod| unit.outranks(pod, cluster))));
    let stride = levels.len().div_ceil(MAX_CLEARINGS).max(1);
    let levels: Vec<_> = levels.chunks(stride).filter_map(|chunk| chunk.last().copied()).collect();
    levels.into_iter().flat_map(|level| [(level, false), (level, true)]).find_map(|(level, takes_gangs)| {
        let mut victims = Victims::new(unit, None);
        for &id in ids.iter() {
            let all = victims.lawful_on(id, Some(level), takes_gangs, |_| 0.0, cluster);
            victims.evict(&all, cluster);
        }
        let attempt = trial.attempt(domain, cluster);
        finish(trial, attempt, victims, domain, cluster)
    })
}

/// Takes the holds of `attempt` out of the cluster, and puts the victims back.
fn finish(
    trial: &mut Trial,
    mut attempt: Attempt,
    mut victims: Victims,
    domain: &Domain,
    cluster: &mut Cluster,
) -> Option<Plan> {
    let is_viable = attempt.is_viable();
    if is_viable {
        sparing::spare(trial, &attempt.seats, &mut victims, domain, cluster);
        attempt = trial.complete(attempt.seats, domain, cluster);
    }
    trial.release(&attempt.seats, cluster);
    let (victims, cost) = victims.restore(cluster);
    (is_viable && attempt.is_viable()).then_some(Plan { attempt, victims, cost })
}

/// The nodes for one run, by the least that each could cost as far as resources go.
struct Candidates {
    unseen: Vec<NodeId>,
    by_cost: BinaryHeap<Reverse<(Cost, NodeId)>>,
}

impl Candidates {
    fn new(domain: &Domain, cluster: &Cluster) -> Self {
        Self { unseen: domain.ids(cluster).iter().rev().copied().collect(), by_cost: BinaryHeap::new() }
    }

    /// Evicts what the cheapest node for `pod` needs.
    fn clear_one<'a>(
        &mut self,
        pod: &'a Member,
        trial: &mut Trial<'a>,
        victims: &mut Victims,
        cluster: &mut Cluster,
    ) -> Option<(NodeId, Grant)> {
        let needs = trial.needs(pod, cluster);
        let (is_plain, least) = (needs.is_empty(cluster), Cost::least(trial.unit, cluster));
        // No eviction from a node cures these.
        let is_hopeless =
            |misfit| matches!(misfit, Misfit::VolumeElsewhere | Misfit::NoVolume | Misfit::PodAffinity);
        while let Some(id) = self.unseen.pop() {
            if trial.tools.policy.admits(&pod.template, id, cluster).is_ok()
                && (is_plain || !needs.check(id, cluster).is_err_and(is_hopeless))
                && let Some(choice) = node::by_resources(pod, id, victims, cluster)
            {
                self.by_cost.push(Reverse((choice.cost, id)));
                // A lone pod has been tried on free room, so it can do no better.
                if is_plain && trial.unit.members.len() == 1 && choice.cost <= least {
                    break;
                }
            }
        }
        drop(needs);

        let (mut best, mut tried, mut limit) = (None::<(Choice, NodeId)>, Vec::new(), MAX_TRIED_NODES);
        while tried.len() < limit
            && self
                .by_cost
                .peek()
                .is_some_and(|next| best.as_ref().is_none_or(|(best, _)| next.0.0 < best.cost))
            && let Some(Reverse((bound, id))) = self.by_cost.pop()
        {
            let Some(rough) = node::by_resources(pod, id, victims, cluster) else { continue };
            if rough.cost > bound {
                self.by_cost.push(Reverse((rough.cost, id)));
                continue;
            }
            let exact =
                if is_plain { Some(rough) } else { node::by_all_rules(pod, id, trial, victims, cluster) };
            tried.push(Reverse((exact.as_ref().map_or(Cost::HIGHEST, |_| bound), id)));
            if let Some(choice) =
                exact.filter(|choice| best.as_ref().is_none_or(|(best, _)| choice.cost < best.cost))
            {
                (best, limit) = (Some((choice, id)), limit.min(tried.len() + TRIED_AFTER_SUCCESS));
            }
        }
        self.by_cost.extend(tried);
        let (choice, id) = best?;
        // These nodes may now cost the next member less.
        self.unseen.extend(victims.evict(&choice.items, cluster));
        Some((id, trial.needs(pod, cluster).check(id, cluster).ok()?))
    }
}
