//! What it would cost to make one more pod fit on each node, cached from one unit to the next.
//!
//! A cost is computed when it is needed, and dropped when its node changes or a pod there becomes easier to evict.
//! So a cached cost is never too high. It may be too low, which shows when the node is tried.

use std::{collections::BTreeSet, ops::Bound};

use hashlink::LruCache;
use ullage_model::{Cluster, Member, NodeId, Preemption, Unit, Version};

use super::{
    node,
    victims::{Cost, Victims},
};
use crate::{cycle::Cycle, ranking::SpecKey};

/// How many tables are kept.
const MAX_TABLES: usize = 32;

/// The costs for pods of one scheduling spec and priority.
#[derive(Default)]
pub(super) struct NodeCosts {
    /// The positions in the cluster's node journal and eviction journal.
    versions: Option<(Version, Version)>,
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
        self.catch_up(cluster);
        let mut victims = Victims::new(cycle, None);
        while self.cheapest.first().zip(target_cost).is_none_or(|(first, target_cost)| first.0 > target_cost)
            && !self.is_complete()
            && cycle.effort.may_prepare()
            && let Some(id) = self.unknown.pop_first()
        {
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
            *self = Self { unknown: (0..nodes).collect(), of_node: vec![None; nodes], ..Self::default() };
        }
        self.versions = Some((cluster.version(), cluster.eviction_version()));
    }
}

/// The scheduling spec, the priority, and whether terminating pods are ignored.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct CostKey(SpecKey, i32, bool);

impl CostKey {
    pub(super) fn new(unit: &Unit, pod: &Member) -> Self {
        Self(SpecKey(pod.spec().clone()), unit.priority, unit.preemption == Preemption::OfStaying)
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
