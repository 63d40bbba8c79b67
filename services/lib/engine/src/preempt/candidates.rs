//! The candidate nodes for the members of one pod class, cheapest first.

use std::{cmp::Reverse, collections::BinaryHeap};

use ullage_model::{Allocation, Cluster, FilterFailure, Member, NodeId, Transaction};

use super::{
    costs::NodeCosts,
    node::{self, Choice},
    victims::{Cost, Victims},
};
use crate::{Domain, cycle::Cycle};

/// A member's constraints get a dry run on at most this many nodes, and on fewer once one node has passed.
const MAX_TRIED_NODES: usize = 1000;
const TRIED_AFTER_SUCCESS: usize = 100;

/// A queue of nodes by a lower bound on their cost. A node's exact cost is computed when it reaches the front.
pub(super) struct Candidates<'a> {
    domain: &'a Domain,
    /// The nodes whose cost is not yet known. The last is examined first.
    unseen: Vec<NodeId>,
    /// The nodes with a lower bound on their cost.
    by_cost: BinaryHeap<Reverse<(Cost, NodeId)>>,
    /// For the whole cluster: the table that further nodes come from, and the last node that came from it.
    more: Option<(&'a NodeCosts, Option<(Cost, NodeId)>)>,
    base_priority: Option<i32>,
}

impl<'a> Candidates<'a> {
    /// `costs` are from before any of `victims` was evicted.
    pub(super) fn new(
        domain: &'a Domain,
        costs: Option<&'a NodeCosts>,
        victims: &Victims,
        cluster: &Cluster,
    ) -> Self {
        let unseen = victims.nodes.iter().copied().filter(|&id| domain.contains(id)).collect();
        let mut candidates = Self {
            domain,
            unseen,
            by_cost: BinaryHeap::new(),
            more: None,
            base_priority: victims.base_priority,
        };
        match (costs, &domain.nodes) {
            (None, _) => candidates.unseen = domain.ids(cluster).iter().rev().copied().collect(),
            (Some(costs), None) => candidates.more = Some((costs, None)),
            (Some(costs), Some(nodes)) => {
                let bound =
                    |&id: &NodeId| Some(Reverse((costs.of(id)?.lower_bound(victims.base_priority), id)));
                candidates.by_cost = nodes.iter().filter_map(bound).collect();
                victims.effort.spend(nodes.len() / 8);
            }
        }
        candidates
    }

    /// Pops the node with the lowest bound, if that is below `limit`.
    fn pop_below(&mut self, limit: Option<Cost>) -> Option<(Cost, NodeId)> {
        if let Some((costs, last)) = &mut self.more
            && let Some(next @ (cost, id)) = costs.after(*last)
            && let entry = Reverse((cost.lower_bound(self.base_priority), id))
            && self.by_cost.peek().is_none_or(|first| entry > *first)
        {
            *last = Some(next);
            self.by_cost.push(entry);
        }
        let &Reverse((cost, _)) = self.by_cost.peek()?;
        if limit.is_some_and(|limit| cost >= limit) { None } else { self.by_cost.pop().map(|entry| entry.0) }
    }

    /// Finds the cheapest node for `pod`, and evicts the pods that are in the way there.
    pub(super) fn select_victims<'u>(
        &mut self,
        pod: &'u Member,
        cycle: &mut Cycle<'u>,
        victims: &mut Victims,
        cluster: &mut Transaction,
    ) -> Option<(NodeId, Allocation)> {
        while let Some(id) = self.unseen.pop()
            && cycle.effort.may_continue()
        {
            if cycle.policy.check_static_filters(pod.spec(), id, cluster).is_ok()
                && let Some(choice) = node::by_resources(pod, id, victims, cluster)
            {
                self.by_cost.push(Reverse((choice.cost, id)));
            }
        }

        let filters = cycle.pre_filter(pod, cluster);
        let has_no_constraints = filters.is_empty(cluster);
        let is_hopeless = |failure: FilterFailure| !failure.remedy().eviction_can_help();
        let mut best: Option<(Choice, NodeId)> = None;
        let mut tried = Vec::new();
        let mut limit = MAX_TRIED_NODES;
        while tried.len() < limit
            && let Some((bound, id)) = self.pop_below(best.as_ref().map(|(best, _)| best.cost))
            && cycle.effort.may_continue()
        {
            cycle.effort.spend(1);
            if !has_no_constraints && filters.check(id, cluster).is_err_and(is_hopeless) {
                continue;
            }
            let Some(by_resources) = node::by_resources(pod, id, victims, cluster) else { continue };
            if by_resources.cost > bound {
                self.by_cost.push(Reverse((by_resources.cost, id)));
                continue;
            }
            let exact = if has_no_constraints {
                Some(by_resources)
            } else {
                node::by_all_filters(pod, id, cycle, victims, cluster)
            };
            tried.push(Reverse((if exact.is_some() { bound } else { Cost::HIGHEST }, id)));
            if let Some(choice) = exact
                && best.as_ref().is_none_or(|(best, _)| choice.cost < best.cost)
            {
                best = Some((choice, id));
                limit = limit.min(tried.len() + TRIED_AFTER_SUCCESS);
            }
        }
        drop(filters);
        if best.is_none() && tried.len() == limit {
            cycle.effort.cut_off();
        }
        self.by_cost.extend(tried);
        let (choice, id) = best?;
        // These nodes may now cost the next member less.
        let freed = victims.remove(&choice.evictions, cluster);
        self.unseen.extend(freed.into_iter().filter(|&id| self.domain.contains(id)));
        Some((id, cycle.pre_filter(pod, cluster).check(id, cluster).ok()?))
    }
}
