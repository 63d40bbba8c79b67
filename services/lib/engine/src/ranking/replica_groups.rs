//! A ranking divided by how many of one owner's replicas each node has, so that placing one more does not look at every
//! node that has some.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use hashlink::LruCache;
use ullage_model::{Cluster, Name, NodeId, Version};

use super::{NodeScore, Ranking, SpecKey, classes::Partition};
use crate::replicas::Replicas;

/// Up to this many nodes with replicas are always examined one by one.
pub(super) const FEW_HOSTS: usize = 16;
/// Regrouping a changed node costs about as much as examining this many.
const REGROUPING_COST: usize = 4;
/// As many owners are remembered as have this many nodes in their groups (about 30 MiB), within the two limits below.
const MAX_NODES: usize = 1 << 20;
const MIN_OWNERS: usize = 8;
const MAX_OWNERS: usize = 64;

/// The nodes that fit a spec, grouped by their class and their number of replicas. A group's nodes have the same
/// spread score.
pub(crate) struct ReplicaGroups {
    partition: Arc<Partition>,
    /// The ranking's. When it changes, so do the scores of nodes that have not changed.
    most_preferred: u32,
    /// By node: its replicas and its score.
    nodes: Vec<(u32, NodeScore)>,
    /// By class and number of replicas.
    groups: BTreeMap<(u32, u32), BTreeSet<NodeScore>>,
    /// How many replicas each zone has.
    pub(crate) by_zone: Vec<u32>,
}

impl ReplicaGroups {
    fn new(partition: Arc<Partition>, ranking: &Ranking, replicas: &Replicas, cluster: &Cluster) -> Self {
        let mut nodes = Vec::from_iter((0..cluster.id_limit()).map(|id| (0, ranking.node_score(id))));
        for host in replicas.hosts {
            nodes[host.id()].0 = host.replicas();
        }
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for &(count, node_score) in &nodes {
            if let Some(id) = node_score.node() {
                groups.entry((partition.class_of(id), count)).or_default().push(node_score);
            }
        }
        Self {
            partition,
            most_preferred: ranking.most_preferred,
            nodes,
            groups: groups.into_iter().map(|(key, group)| (key, BTreeSet::from_iter(group))).collect(),
            by_zone: replicas.count_by_zone(),
        }
    }

    fn update(&mut self, id: NodeId, node_score: NodeScore, replicas: &Replicas) {
        let count = replicas.on_host(id);
        let (old_count, old_score) = std::mem::replace(&mut self.nodes[id], (count, node_score));
        if let Some(zone) = replicas.zone_of(id) {
            self.by_zone[zone] = self.by_zone[zone] + count - old_count;
        }
        let class = self.partition.class_of(id);
        self.remove((class, old_count), old_score);
        self.insert((class, count), node_score);
    }

    /// Moves the nodes whose class differs in `partition`. After a node has come or gone, that is seldom any other.
    fn repartition(&mut self, partition: Arc<Partition>, replicas: &Replicas, cluster: &Cluster) {
        self.by_zone = vec![0; replicas.zone_count()];
        for id in 0..self.nodes.len() {
            let (count, node_score) = self.nodes[id];
            let [old, new] = [&self.partition, &partition].map(|it| it.class_of(id));
            if old != new {
                self.remove((old, count), node_score);
                self.insert((new, count), node_score);
            }
            if count > 0
                && let Some(zone) = replicas.zone_of(id)
            {
                self.by_zone[zone] += count;
            }
        }
        self.nodes.resize(cluster.id_limit(), Default::default());
        self.partition = partition;
    }

    fn insert(&mut self, group: (u32, u32), node_score: NodeScore) {
        if node_score.node().is_some() {
            self.groups.entry(group).or_default().insert(node_score);
        }
    }

    fn remove(&mut self, group: (u32, u32), node_score: NodeScore) {
        if self.groups.get_mut(&group).is_some_and(|nodes| nodes.remove(&node_score) && nodes.is_empty()) {
            self.groups.remove(&group);
        }
    }

    /// Each group's nodes, best first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = impl Iterator<Item = (NodeId, NodeScore)>> {
        let with_id = |&node_score: &NodeScore| Some((node_score.node()?, node_score));
        self.groups.values().map(move |group| group.iter().rev().filter_map(with_id))
    }
}

/// An owner with replicas on many nodes.
#[derive(Default)]
struct LargeOwner {
    /// When its last replica was placed.
    version: Option<Version>,
    /// How many fewer nodes groups would have examined, up to what building them costs.
    savings: usize,
    groups: Option<ReplicaGroups>,
}

/// The large owners whose replicas were placed most recently.
pub(super) struct LargeOwners(LruCache<(Name, SpecKey), LargeOwner>);

impl Default for LargeOwners {
    fn default() -> Self {
        Self(LruCache::new(MAX_OWNERS))
    }
}

impl LargeOwners {
    /// The owner's groups, up to date with `ranking`. Building them takes a pass over all nodes, so they exist only
    /// once they would have saved as much, and only while keeping them is cheaper than examining the replicas' nodes.
    pub(super) fn groups(
        &mut self,
        spec: SpecKey,
        partition: Arc<Partition>,
        ranking: &Ranking,
        replicas: &Replicas,
        cluster: &Cluster,
    ) -> Option<&ReplicaGroups> {
        let nodes = cluster.id_limit();
        self.0.set_capacity((MAX_NODES / nodes.max(1)).clamp(MIN_OWNERS, MAX_OWNERS));
        let key = (replicas.owner.clone(), spec);
        if self.0.get(&key).is_none() {
            self.0.insert(key.clone(), LargeOwner::default());
        }
        let owner = self.0.get_mut(&key)?;
        let is_outdated = |groups: &ReplicaGroups| groups.most_preferred != ranking.most_preferred;
        let touched = owner.version.replace(cluster.version()).and_then(|it| cluster.touched_since(it));
        owner.savings = match &touched {
            Some(touched) if !owner.groups.as_ref().is_some_and(is_outdated) => {
                let saved = owner.savings + replicas.hosts.len();
                saved.saturating_sub(REGROUPING_COST * touched.len()).min(nodes)
            }
            _ => 0,
        };
        if owner.savings == 0 {
            owner.groups = None;
        } else if let Some(groups) = &mut owner.groups {
            if !Arc::ptr_eq(&groups.partition, &partition) {
                groups.repartition(partition, replicas, cluster);
            }
            for (id, _) in touched? {
                groups.update(id, ranking.node_score(id), replicas);
            }
        } else if owner.savings == nodes {
            owner.groups = Some(ReplicaGroups::new(partition, ranking, replicas, cluster));
        }
        owner.groups.as_ref()
    }
}
