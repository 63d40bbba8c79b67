//! What it would cost to make one more pod fit on each node, cached from one unit to the next.
//!
//! A cost is computed when it is needed, and dropped when its node changes or a pod there becomes easier to evict.
//! So a cached cost is never too high. It may be too low, which shows when the node is tried.

use std::{collections::BTreeSet, ops::Bound, sync::Arc};

use hashlink::LruCache;
use ullage_model::{Cluster, Labels, Member, Name, NodeId, Preemption, Preemptor, TakeBack, Version};

use super::{
    node,
    victims::{Cost, Victims},
};
use crate::{cycle::Cycle, ranking::SpecKey};

/// How many tables are kept.
const MAX_TABLES: usize = 32;
/// A lone pod that takes capacity back looks at this many more nodes for young victims, even if the first would do.
const COMPARED_FOR_LOST_WORK: usize = 256;

/// The costs for pods of one scheduling spec and priority.
#[derive(Default)]
pub(super) struct NodeCosts {
    /// The positions in the cluster's node journal and eviction journal.
    versions: Option<(Version, Version)>,
    /// The ground that the costs were last computed on. Queues' use changes costs without a change on the node.
    take_back: Option<Arc<TakeBack>>,
    unknown: BTreeSet<NodeId>,
    /// `None` where no eviction helps, or the cost is unknown.
    of_node: Vec<Option<Cost>>,
    cheapest: BTreeSet<(Cost, NodeId)>,
}

impl NodeCosts {
    pub(super) fn of(&self, id: NodeId) -> Option<Cost> {
        self.of_node.get(id).copied().flatten()
    }

    /// The cheapest node that comes after `last`.
    pub(super) fn after(&self, last: Option<(Cost, NodeId)>) -> Option<(Cost, NodeId)> {
        self.cheapest
            .range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
            .next()
            .copied()
    }

    pub(super) fn is_complete(&self) -> bool {
        self.unknown.is_empty()
    }

    /// Computes the costs that are unknown, or only as many as it takes to know one that is `target_cost` or less.
    pub(super) fn fill_in(
        &mut self,
        target_cost: Option<Cost>,
        pod: &Member,
        cycle: &Cycle,
        cluster: &Cluster,
    ) {
        let earlier = std::mem::replace(&mut self.take_back, cycle.take_back.clone());
        if self.take_back.as_ref().zip(earlier).is_some_and(|(now, earlier)| !now.is_no_easier_than(&earlier))
        {
            self.versions = None;
        }
        self.catch_up(cluster);
        let mut victims = Victims::new(cycle, None);
        let mut to_compare = if self.take_back.is_some() { COMPARED_FOR_LOST_WORK } else { 0 };
        while (to_compare > 0
            || self.cheapest.first().zip(target_cost).is_none_or(|(first, target)| !first.0.reaches(target)))
            && !self.is_complete()
            && cycle.effort.may_prepare()
            && let Some(id) = self.unknown.pop_first()
        {
            to_compare = to_compare.saturating_sub(1);
            if cycle.policy.check_static_filters(pod.spec(), id, cluster).is_ok()
                && let Some(choice) = node::by_resources(pod, id, &mut victims, cluster)
            {
                self.of_node[id] = Some(choice.cost);
                self.cheapest.insert((choice.cost, id));
            }
        }
    }

    fn catch_up(&mut self, cluster: &Cluster) {
        let changed = self.versions.and_then(|(nodes, evictions)| {
            Some((cluster.touched_since(nodes)?, cluster.easier_to_preempt_since(evictions)?))
        });
        if let Some((touched, easier)) = changed {
            self.of_node.resize(cluster.id_limit(), None);
            for id in touched.map(|(id, _)| id).chain(easier) {
                self.unknown.insert(id);
                if let Some(cost) = self.of_node[id].take() {
                    self.cheapest.remove(&(cost, id));
                }
            }
        } else {
            let nodes = cluster.id_limit();
            (self.unknown, self.of_node) = ((0..nodes).collect(), vec![None; nodes]);
            self.cheapest.clear();
        }
        self.versions = Some((cluster.version(), cluster.eviction_version()));
    }
}

/// What is equal for pods that share a table.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct CostKey {
    spec: SpecKey,
    priority: i32,
    ignores_terminating: bool,
    queue: Option<Name>,
    /// If other queues' pods are victims too: the selector of the nodes where they are.
    takes_back_on: Option<Labels>,
}

impl CostKey {
    pub(super) fn new(preemptor: Preemptor, pod: &Member) -> Self {
        let unit = preemptor.unit();
        let nodes = |it: &TakeBack| it.pool().map(|pool| pool.node_selector.clone()).unwrap_or_default();
        Self {
            spec: SpecKey(pod.spec().clone()),
            priority: unit.priority,
            ignores_terminating: unit.preemption == Preemption::OfStaying,
            queue: unit.queue().cloned(),
            takes_back_on: preemptor.take_back().map(nodes),
        }
    }
}

/// The tables that were used recently.
pub(crate) struct RecentCosts(LruCache<CostKey, NodeCosts>);

impl Default for RecentCosts {
    fn default() -> Self {
        Self(LruCache::new(MAX_TABLES))
    }
}

impl RecentCosts {
    pub(super) fn take(&mut self, key: &CostKey) -> NodeCosts {
        self.0.remove(key).unwrap_or_default()
    }

    pub(super) fn keep(&mut self, key: CostKey, costs: NodeCosts) {
        self.0.insert(key, costs);
    }
}
