//! What it would cost to make room for one more pod on each node, kept from one unit to the next.
//!
//! A cost is worked out when it is needed, and forgotten when its node changes or a pod there becomes easier to evict.
//! So it may be too low, which is found out when the node is tried, but never too high.

use std::{collections::BTreeSet, ops::Bound};

use hashlink::LruCache;
use ullage_model::{Cluster, Member, NodeId, Preemption, Unit, Version};

use super::{
    node,
    victims::{Cost, Victims},
};
use crate::{Policy, effort::Effort, ranking::SpecKey};

/// How many tables are kept.
const MAX_TABLES: usize = 32;

/// The costs for pods of one template and priority.
#[derive(Default)]
pub(super) struct NodeCosts {
    /// Of the cluster's nodes, and of its evictions.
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

    /// Works out the costs that are unknown, or only as many as it takes to know one that is `enough` or less.
    pub(super) fn fill_in(
        &mut self,
        enough: Option<Cost>,
        (unit, pod): (&Unit, &Member),
        policy: &Policy,
        effort: &Effort,
        cluster: &Cluster,
    ) {
        self.catch_up(cluster);
        let mut victims = Victims::new(unit, None, effort);
        while self.cheapest.first().zip(enough).is_none_or(|(first, enough)| first.0 > enough)
            && !self.is_complete()
            && effort.may_prepare()
            && let Some(id) = self.unknown.pop_first()
        {
            if policy.check_static_filters(pod.spec(), id, cluster).is_ok()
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

/// What a table is for.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct CostKey(SpecKey, i32, bool);

impl CostKey {
    pub(super) fn new(unit: &Unit, pod: &Member) -> Self {
        Self(SpecKey(pod.spec().clone()), unit.priority, unit.preemption == Preemption::OfStaying)
    }
}

/// The tables that were used lately.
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
