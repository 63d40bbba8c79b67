//! Finds the pods to evict for a unit that does not fit.
//!
//! A plan's [cost](Cost) is first its highest victim's priority. Each member in turn takes the
//! cheapest node. A gang then gets a second pass, which treats all priorities up to the first plan's as equal. If
//! that finds nothing, all pods up to some priority are removed and the domain is tried like free capacity. Last, every victim
//! that the plan can do without is reprieved.

mod candidates;
mod costs;
mod limits;
mod node;
mod obstacles;
mod reprieve;
mod victims;

use std::collections::BTreeSet;

use ullage_model::{Cluster, Name, NodeId, Preemption, Resources, Transaction, Unit};

use self::{
    candidates::Candidates,
    costs::{CostKey, NodeCosts},
    victims::{Cost, Loss, Victims},
};
pub(crate) use self::{
    costs::RecentCosts,
    limits::with_victims_for_limits,
    obstacles::{describe_lenders, describe_obstacles},
};
use crate::{
    Domain, claims,
    cycle::{Attempt, Cycle},
    gang::{self, Assignment},
};

/// A domain is cleared up to at most this many different priorities.
const MAX_REMOVAL_LEVELS: usize = 8;
/// Up to this many nodes are examined directly, which is cheaper than bringing a table of all nodes up to date.
const FEW_NODES: usize = 4;
/// The same holds for a subgroup's domain, if the cluster is at least this many times as large.
const SMALL_DOMAINS: usize = 4;
/// At most this many of a unit's scheduling specs get a table of costs.
const MAX_TABLES: usize = 8;

/// Nodes for a unit's members, and the pods that must be evicted first.
pub(crate) struct Plan {
    pub(crate) attempt: Attempt,
    /// UIDs, in the order in which to evict them.
    pub(crate) victims: Vec<Name>,
    cost: Cost,
}

/// Whether any pod has a priority that `unit` may preempt.
pub(crate) fn has_candidates(unit: &Unit, cluster: &Cluster) -> bool {
    let threshold = unit.victims_below();
    unit.preemption != Preemption::Never
        && match unit.queue().filter(|_| !cluster.queues().is_empty()) {
            Some(queue) => cluster.queues().has_pods_below(queue, threshold),
            None => cluster.priorities().any(|(priority, _)| priority < threshold),
        }
}

/// The tables of costs for a unit's pod classes.
#[derive(Default)]
struct CostTables {
    /// Each table, with the first class that uses it.
    all: Vec<(CostKey, usize, NodeCosts)>,
    /// By class: an index into `all`.
    of_class: Vec<Option<usize>>,
}

impl CostTables {
    /// `table_for` is called once for each distinct key.
    fn new(cycle: &Cycle, mut table_for: impl FnMut(&CostKey) -> NodeCosts) -> Self {
        let mut tables = Self::default();
        for (index, class) in cycle.classes.iter().enumerate() {
            let key = CostKey::new(cycle.preemptor(), class.members[0]);
            let mut at = tables.all.iter().position(|(other, ..)| *other == key);
            if at.is_none() && tables.all.len() < MAX_TABLES {
                at = Some(tables.all.len());
                let costs = table_for(&key);
                tables.all.push((key, index, costs));
            }
            tables.of_class.push(at);
        }
        tables
    }

    fn of(&self, class: usize) -> Option<&NodeCosts> {
        Some(&self.all[(*self.of_class.get(class)?)?].2)
    }

    fn fill_in(&mut self, target_cost: Option<Cost>, cycle: &Cycle, cluster: &Cluster) {
        for (_, class, costs) in &mut self.all {
            costs.fill_in(target_cost, cycle.classes[*class].members[0], cycle, cluster);
        }
    }
}

/// The cheapest plan that is found in any of `domains`. `cluster` is left as it was.
pub(crate) fn plan(
    cycle: &mut Cycle,
    recent: &mut RecentCosts,
    domains: &[Domain],
    cluster: &mut Transaction,
) -> Option<Plan> {
    let unit = cycle.unit;
    // Such a unit may not evict some pods that others of its priority may, so it cannot share their tables.
    let has_own_costs =
        !unit.excluded_victims().is_empty() || cluster.gang_members(&unit.key).next().is_some();
    let nodes: usize = domains.iter().map(|domain| domain.node_count(cluster)).sum();
    let mut tables = if nodes > FEW_NODES {
        CostTables::new(cycle, |key| if has_own_costs { NodeCosts::default() } else { recent.take(key) })
    } else {
        CostTables::default()
    };
    // For a lone pod, any node that has the lowest possible cost will do.
    let target_cost = (unit.members.len() == 1).then(|| Cost::least(cycle.preemptor(), cluster));
    tables.fill_in(target_cost, cycle, cluster);
    let mut best = cheapest_plan(cycle, domains, &tables, cluster);
    if target_cost.is_some_and(|target_cost| best.as_ref().is_none_or(|plan| !plan.cost.reaches(target_cost)))
        && tables.all.iter().any(|(.., costs)| !costs.is_complete())
    {
        tables.fill_in(None, cycle, cluster);
        best = cheapest_plan(cycle, domains, &tables, cluster).or(best);
    }
    if !has_own_costs {
        for (key, _, costs) in tables.all {
            recent.keep(key, costs);
        }
    }
    if best.is_none() && unit.may_break_budgets() {
        cycle.breaks_budgets = true;
        best = cheapest_plan(cycle, domains, &CostTables::default(), cluster);
    }
    best
}

/// Like [`plan`], for one of the many small domains that a gang's subgroups are tried in.
pub(crate) fn plan_in(
    cycle: &mut Cycle,
    recent: &mut RecentCosts,
    domain: &Domain,
    cluster: &mut Transaction,
) -> Option<Plan> {
    let domains = std::slice::from_ref(domain);
    if domain.node_count(cluster) * SMALL_DOMAINS <= cluster.node_count() {
        return cheapest_plan(cycle, domains, &CostTables::default(), cluster);
    }
    plan(cycle, recent, domains, cluster)
}

fn cheapest_plan(
    cycle: &mut Cycle,
    domains: &[Domain],
    tables: &CostTables,
    cluster: &mut Transaction,
) -> Option<Plan> {
    let unit = cycle.unit;
    let least_cost = Cost::least(cycle.preemptor(), cluster);
    let least_requests = gang::least_requests(unit);
    let is_simple = cycle.classes.len() == 1
        && unit.min_resources.is_empty()
        && claims::sharing_a_new_claim(unit, cluster).is_none();
    // If the first class must be placed, no plan costs less than the cheapest node for one of its members.
    let needs_first_class = cycle.classes.len() == 1 || unit.needed.members == unit.members.len();
    let lower_bounds = if needs_first_class { tables.of(0) } else { None };
    let mut best: Option<(Plan, &Domain)> = None;
    for domain in domains {
        if !cycle.effort.may_continue() {
            break;
        }
        if let (Some((best, _)), Some(costs), Some(nodes)) = (&best, lower_bounds, &domain.nodes)
            && nodes.iter().filter_map(|&id| costs.of(id)).all(|cost| cost >= best.cost)
        {
            continue;
        }
        if (unit.members.len() > 1 || !is_simple) && !could_fit(cycle, &least_requests, domain, cluster) {
            continue;
        }
        let mut found = greedy_for_quorum(cycle, domain, tables, cluster);
        if found.is_none() && !is_simple {
            found = by_removing_all(cycle, domain, cluster);
        }
        if let Some(plan) = found
            && best.as_ref().is_none_or(|(best, _)| plan.cost < best.cost)
        {
            best = Some((plan, domain));
        }
        if best.as_ref().is_some_and(|(plan, _)| plan.cost <= least_cost) {
            break;
        }
    }
    let (plan, domain) = best?;
    // Otherwise the members past the quorum would preempt one after another, each waiting for its own victims.
    if plan.attempt.assignments.len() < unit.members.len()
        && cycle.movable.is_none()
        && let Some(larger) = greedy(
            cycle,
            domain,
            tables,
            Pass { base_priority: plan.cost.priority, takes_all: true, ..Pass::default() },
            cluster,
        )
        && larger.attempt.assignments.len() > plan.attempt.assignments.len()
    {
        return Some(larger);
    }
    Some(plan)
}

/// Whether what is free and what the pods of a lower priority request add up to `requests`.
fn could_fit(cycle: &Cycle, requests: &Resources, domain: &Domain, cluster: &Cluster) -> bool {
    let ids = domain.ids(cluster);
    let threshold = cycle.preemptor().victims_below();
    cycle.effort.spend(ids.len());
    requests.iter().all(|(name, amount)| {
        let column = cluster.column(name);
        let at_most =
            |&id: &NodeId| i128::from(column.free(id)) + cluster.requested_below(id, name, threshold);
        ids.iter().map(at_most).sum::<i128>() >= amount.into()
    })
}

/// A gang gets further passes. Once one victim of some priority is needed, more of that priority may mean fewer victims
/// in all. And a gang that goes whole for one member may free nodes for those that were assigned before.
fn greedy_for_quorum(
    cycle: &mut Cycle,
    domain: &Domain,
    tables: &CostTables,
    cluster: &mut Transaction,
) -> Option<Plan> {
    let mut best = greedy(cycle, domain, tables, Pass::default(), cluster)?;
    if cycle.unit.needed.members == 1 || best.cost.priority.is_none() {
        return Some(best);
    }
    let pass = Pass { base_priority: best.cost.priority, ..Pass::default() };
    best = greedy(cycle, domain, tables, pass, cluster).filter(|plan| plan.cost < best.cost).unwrap_or(best);
    let batches = cluster.eviction_batches(&best.victims);
    if batches.len() > 1
        && let Some(largest) = batches.iter().max_by_key(|batch| batch.len()).filter(|batch| batch.len() > 1)
        && cluster.gang_members(&largest[0].pod_info()?.gang).count() == largest.len()
    {
        let evicted_first = Vec::from_iter(largest.iter().map(|victim| victim.uid.clone()));
        let pass =
            Pass { base_priority: best.cost.priority, evicted_first: &evicted_first, ..Pass::default() };
        best =
            greedy(cycle, domain, tables, pass, cluster).filter(|plan| plan.cost < best.cost).unwrap_or(best);
    }
    Some(best)
}

/// How one greedy pass differs from the first.
#[derive(Default)]
struct Pass<'a> {
    /// All priorities up to this one cost the same.
    base_priority: Option<i32>,
    /// The UIDs of the victims that it begins with.
    evicted_first: &'a [Name],
    /// It assigns as many members past the quorum as fit.
    takes_all: bool,
}

/// Gives each member of a quorum in turn its cheapest node.
fn greedy(
    cycle: &mut Cycle,
    domain: &Domain,
    tables: &CostTables,
    Pass { base_priority, evicted_first, takes_all }: Pass,
    cluster: &mut Transaction,
) -> Option<Plan> {
    let mut cluster = cluster.nested();
    let mut victims = Victims::new(cycle, base_priority);
    victims.remove_all(evicted_first, &mut cluster);
    let mut assignments = Vec::new();
    let mut missing = cycle.unit.needed.clone();
    let mut assigned = vec![0; cycle.classes.len()];
    let passes: &[bool] = if takes_all { &[false, true] } else { &[false] };
    for &is_past_quorum in passes {
        for (class, member) in assigned.iter_mut().enumerate() {
            if !cycle.effort.may_continue() {
                break;
            }
            let role = cycle.classes[class].role;
            let mut nodes = Candidates::new(domain, tables.of(class), &victims, &cluster);
            while let Some(&pod) = cycle.classes[class].members.get(*member)
                // Past the quorum a member has only its own priority, and its victims could preempt it in turn.
                && (if is_past_quorum { !pod.has_lower_priority() } else { missing.clone().consume(role) })
                && let Some((node, allocation)) = nodes.select_victims(pod, cycle, &mut victims, &mut cluster)
            {
                let assignment = Assignment { class, member: *member, node };
                cycle.assume(&assignment, allocation, &mut cluster);
                assignments.push(assignment);
                missing.consume(role);
                *member += 1;
            }
        }
    }
    let attempt = cycle.complete(assignments, domain, &cluster);
    finish(cycle, attempt, victims, domain, cluster)
}

/// Evicts everything up to some priority and tries the unit as on free capacity, from the lowest priority up.
fn by_removing_all(cycle: &mut Cycle, domain: &Domain, cluster: &mut Transaction) -> Option<Plan> {
    let ids = domain.ids(cluster);
    let pods = ids.iter().flat_map(|&id| cluster.occupants_on(id));
    let priorities = Vec::from_iter(BTreeSet::from_iter(
        pods.filter_map(|pod| cycle.preemptor().victim_priority(pod, cluster).ok()),
    ));
    let losses = Loss::kinds_for(ids.iter().flat_map(|&id| cluster.occupants_on(id)));
    let stride = priorities.len().div_ceil(MAX_REMOVAL_LEVELS).max(1);
    for max_priority in priorities.chunks(stride).map(|chunk| chunk.last().copied()) {
        for &loss in losses {
            if !cycle.effort.may_continue() {
                return None;
            }
            let mut cluster = cluster.nested();
            let mut victims = Victims::new(cycle, None);
            for &id in ids.iter() {
                let all = victims.evictable_on(id, max_priority, loss, |_| 0.0, &cluster);
                victims.remove(&all, &mut cluster);
            }
            let attempt = cycle.attempt(domain, &mut cluster);
            if let Some(plan) = finish(cycle, attempt, victims, domain, cluster) {
                return Some(plan);
            }
        }
    }
    None
}

/// Reprieves the victims that `attempt` can do without, and ends the transaction that assumed it and removed them.
fn finish(
    cycle: &mut Cycle,
    attempt: Attempt,
    mut victims: Victims,
    domain: &Domain,
    mut cluster: Transaction,
) -> Option<Plan> {
    if !attempt.is_viable() {
        return None;
    }
    reprieve::reprieve_victims(cycle, &attempt.assignments, &mut victims, domain, &mut cluster);
    let attempt = cycle.complete(attempt.assignments, domain, &cluster);
    let (victims, cost) = victims.into_eviction_order();
    attempt.is_viable().then_some(Plan { attempt, victims, cost })
}
