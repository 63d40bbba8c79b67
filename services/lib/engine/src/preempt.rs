//! Finds the pods to evict for a unit that has no room.
//!
//! A plan costs its highest victim's priority, and then its number of victims. Each member in turn takes the node
//! that costs least. A gang then goes again knowing that priority, so that all victims up to it cost alike. If that
//! finds nothing, a domain is cleared priority by priority and tried like free room. Last, every victim that the
//! plan can do without is put back.

mod candidates;
mod costs;
mod node;
mod reprieve;
mod victims;

use std::collections::BTreeSet;

use ullage_model::{Cluster, Name, NodeId, Preemption, Resources, Unit};

pub(crate) use self::costs::RecentCosts;
use self::{
    candidates::Candidates,
    costs::{CostKey, NodeCosts},
    victims::{Cost, Victims},
};
use crate::{
    Domain,
    cycle::{Attempt, Cycle},
    gang::{self, Assignment},
};

/// A domain is cleared up to so many different priorities at most.
const MAX_CLEARINGS: usize = 8;
/// So few nodes are looked at afresh, which is cheaper than bringing a table of them all up to date.
const FEW_NODES: usize = 4;
/// So many of a unit's templates get a table.
const MAX_TABLES: usize = 8;

struct Plan {
    attempt: Attempt,
    victims: Vec<Name>,
    cost: Cost,
}

pub(crate) fn has_candidates(unit: &Unit, cluster: &Cluster) -> bool {
    unit.preemption != Preemption::Never && cluster.priorities().any(|(priority, _)| priority < unit.priority)
}

/// The tables of costs for a unit's runs.
#[derive(Default)]
struct Tables {
    /// Each with the first run that it is for.
    all: Vec<(CostKey, usize, NodeCosts)>,
    /// By run: an index into `all`.
    of_class: Vec<Option<usize>>,
}

impl Tables {
    fn of(&self, class: usize) -> Option<&NodeCosts> {
        Some(&self.all[(*self.of_class.get(class)?)?].2)
    }

    fn fill_in(&mut self, enough: Option<Cost>, cycle: &Cycle, cluster: &Cluster) {
        for (_, class, costs) in &mut self.all {
            let pod = (cycle.unit, cycle.classes[*class].members[0]);
            costs.fill_in(enough, pod, &cycle.state.policy, &cycle.effort, cluster);
        }
    }
}

/// The seats and the victims. `cluster` is left as it was.
pub(crate) fn plan(
    cycle: &mut Cycle,
    domains: &[Domain],
    cluster: &mut Cluster,
) -> Option<(Attempt, Vec<Name>)> {
    let (unit, mut tables) = (cycle.unit, Tables::default());
    // Such a unit may not evict some pods that others of its priority may.
    let has_own_costs = !unit.spared.is_empty() || cluster.gang_members(&unit.key).next().is_some();
    let nodes = domains.iter().map(|it| it.nodes.as_ref().map_or(cluster.node_count(), |ids| ids.len()));
    if nodes.sum::<usize>() > FEW_NODES {
        for (index, class) in cycle.classes.iter().enumerate() {
            let key = CostKey::new(unit, class.members[0]);
            let at = tables.all.iter().position(|(other, ..)| *other == key).unwrap_or(tables.all.len());
            if at == tables.all.len() && at < MAX_TABLES {
                let costs = if has_own_costs { NodeCosts::default() } else { cycle.state.costs.take(&key) };
                tables.all.push((key, index, costs));
            }
            tables.of_class.push((at < MAX_TABLES).then_some(at));
        }
    }
    // For a lone pod, any node that costs the least there is will do.
    let enough = (unit.members.len() == 1).then(|| Cost::least(unit, cluster));
    tables.fill_in(enough, cycle, cluster);
    let mut best = cheapest_plan(cycle, domains, &tables, cluster);
    if enough.is_some_and(|enough| best.as_ref().is_none_or(|plan| plan.cost > enough))
        && tables.all.iter().any(|(.., costs)| !costs.is_complete())
    {
        tables.fill_in(None, cycle, cluster);
        best = cheapest_plan(cycle, domains, &tables, cluster).or(best);
    }
    if !has_own_costs {
        for (key, _, costs) in tables.all {
            cycle.state.costs.keep(key, costs);
        }
    }
    best.map(|plan| (plan.attempt, plan.victims))
}

fn cheapest_plan(
    cycle: &mut Cycle,
    domains: &[Domain],
    tables: &Tables,
    cluster: &mut Cluster,
) -> Option<Plan> {
    let (unit, mut best) = (cycle.unit, None::<(Plan, &Domain)>);
    let (least, need) = (Cost::least(unit, cluster), gang::least_requests(unit));
    let is_simple = cycle.classes.len() == 1 && unit.min_resources.is_empty();
    // No plan costs less than the cheapest node for one member that it must have.
    let required =
        tables.of(0).filter(|_| cycle.classes.len() == 1 || unit.needed.members == unit.members.len());
    for domain in domains {
        if !cycle.effort.may_go_on() {
            break;
        }
        if let (Some((best, _)), Some(costs), Some(nodes)) = (&best, required, &domain.nodes)
            && nodes.iter().filter_map(|&id| costs.of(id)).all(|cost| cost >= best.cost)
        {
            continue;
        }
        if (unit.members.len() > 1 || !is_simple) && !could_hold(cycle, &need, domain, cluster) {
            continue;
        }
        let first = greedy(cycle, domain, tables, None, false, cluster);
        let base_priority =
            first.as_ref().and_then(|plan| plan.cost.priority).filter(|_| unit.needed.members > 1);
        let second = base_priority
            .and_then(|base_priority| greedy(cycle, domain, tables, Some(base_priority), false, cluster));
        let mut found = first.into_iter().chain(second).min_by_key(|plan| plan.cost);
        if found.is_none() && !is_simple {
            found = by_clearing(cycle, domain, cluster);
        }
        if let Some(plan) = found {
            best = best.filter(|(best, _)| best.cost <= plan.cost).or(Some((plan, domain)));
        }
        if best.as_ref().is_some_and(|(plan, _)| plan.cost <= least) {
            break;
        }
    }
    let (plan, domain) = best?;
    // The members past the quorum would each preempt next, and wait for its own victims in turn.
    if plan.attempt.assignments.len() < unit.members.len()
        && let Some(larger) = greedy(cycle, domain, tables, plan.cost.priority, true, cluster)
        && larger.attempt.assignments.len() > plan.attempt.assignments.len()
    {
        return Some(larger);
    }
    Some(plan)
}

/// Whether what is free and what the pods of a lower priority take add up to `need`.
fn could_hold(cycle: &Cycle, need: &Resources, domain: &Domain, cluster: &Cluster) -> bool {
    let ids = domain.ids(cluster);
    cycle.effort.spend(ids.len());
    need.iter().all(|(name, amount)| {
        let free = cluster.column(name);
        let at_most =
            |&id: &NodeId| i128::from(free.free(id)) + cluster.requested_below(id, name, cycle.unit.priority);
        ids.iter().map(at_most).sum::<i128>() >= amount.into()
    })
}

/// Seats a quorum, or with `takes_all` as many as it can. No priority costs less than `base_priority`.
fn greedy(
    cycle: &mut Cycle,
    domain: &Domain,
    tables: &Tables,
    base_priority: Option<i32>,
    takes_all: bool,
    cluster: &mut Cluster,
) -> Option<Plan> {
    let (mut victims, mut assignments) = (Victims::new(cycle.unit, base_priority, &cycle.effort), Vec::new());
    let (mut missing, mut assigned) = (cycle.unit.needed.clone(), vec![0; cycle.classes.len()]);
    for is_surplus in [false, true].into_iter().filter(|&is_surplus| takes_all || !is_surplus) {
        for (class, assigned) in assigned.iter_mut().enumerate() {
            if !cycle.effort.may_go_on() {
                break;
            }
            let role = cycle.classes[class].role;
            let mut nodes = Candidates::new(domain, tables.of(class), &victims, cluster);
            while let Some(&pod) = cycle.classes[class].members.get(*assigned)
                && (is_surplus || missing.clone().count(role))
                && let Some((node, allocation)) = nodes.clear_one(pod, cycle, &mut victims, cluster)
            {
                cycle.assume(
                    Assignment { class, member: *assigned, node },
                    allocation,
                    &mut assignments,
                    cluster,
                );
                missing.count(role);
                *assigned += 1;
            }
        }
    }
    let attempt = cycle.complete(assignments, domain, cluster);
    finish(cycle, attempt, victims, domain, cluster)
}

fn by_clearing(cycle: &mut Cycle, domain: &Domain, cluster: &mut Cluster) -> Option<Plan> {
    let (unit, ids) = (cycle.unit, domain.ids(cluster));
    let pods = || ids.iter().flat_map(|&id| cluster.occupants_on(id));
    let levels =
        Vec::from_iter(BTreeSet::from_iter(pods().filter_map(|pod| unit.victim_priority(pod, cluster))));
    let stride = levels.len().div_ceil(MAX_CLEARINGS).max(1);
    let levels: Vec<_> = levels.chunks(stride).filter_map(|chunk| chunk.last().copied()).collect();
    levels.into_iter().flat_map(|level| [(level, false), (level, true)]).find_map(|(level, takes_gangs)| {
        if !cycle.effort.may_go_on() {
            return None;
        }
        let mut victims = Victims::new(unit, None, &cycle.effort);
        for &id in ids.iter() {
            let all = victims.evictable_on(id, Some(level), takes_gangs, |_| 0.0, cluster);
            victims.evict(&all, cluster);
        }
        let attempt = cycle.attempt(domain, cluster);
        finish(cycle, attempt, victims, domain, cluster)
    })
}

/// Takes the holds of `attempt` out of the cluster, and puts the victims back.
fn finish(
    cycle: &mut Cycle,
    mut attempt: Attempt,
    mut victims: Victims,
    domain: &Domain,
    cluster: &mut Cluster,
) -> Option<Plan> {
    let is_viable = attempt.is_viable();
    if is_viable {
        reprieve::reprieve_victims(cycle, &attempt.assignments, &mut victims, domain, cluster);
        attempt = cycle.complete(attempt.assignments, domain, cluster);
    }
    cycle.forget(&attempt.assignments, cluster);
    let (victims, cost) = victims.restore(cluster);
    (is_viable && attempt.is_viable()).then_some(Plan { attempt, victims, cost })
}
