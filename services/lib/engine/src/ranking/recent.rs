//! The cache of rankings.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, Hash, Hasher},
    sync::Arc,
};

use foldhash::HashSet;
use hashlink::LruCache;
use ullage_model::{Cluster, Domains, SchedulingSpec};

use super::{
    Ranking, Scorer,
    classes::{BestFirst, ClassTrees, Partition},
    devices::DeviceRankings,
    replica_groups::{FEW_HOSTS, LargeOwners, ReplicaGroups},
};
use crate::{
    replicas::Replicas,
    scoring::{Scoring, prefers_some_nodes},
};

/// Rankings are dropped, least recently used first, past this many tree entries (40 MiB) or specs.
const MAX_ENTRIES: usize = 4 << 20;
const MAX_SPECS: usize = 256;
/// This many are kept however large the cluster is.
const MIN_SPECS: usize = 16;
/// A new spec looks among this many recent ones for static results to reuse.
const MAX_COMPARED: usize = 16 + MAX_ON_PROBATION;
/// Specs that are ranked for the first time share this many rankings, which stay in the processor's cache. A spec gets
/// a lasting ranking if it comes back later, or if it had no static results to reuse.
const MAX_ON_PROBATION: usize = 4;
const MAX_SEEN: usize = 4 * MAX_SPECS;
/// This many partitions of the nodes are cached, and each ranking has class trees for a few of them.
const MAX_PARTITIONS: usize = 16;
const MAX_PARTITIONS_EACH: usize = 3;

/// A scheduling spec as a key. It ignores the rules about other pods, since a ranking depends only on whether some
/// are preferred affinity.
#[derive(Clone)]
pub(crate) struct SpecKey(pub(crate) Arc<SchedulingSpec>);

impl SpecKey {
    fn parts(&self) -> impl Eq + Hash {
        (&self.0.requests, self.0.static_key(), prefers_some_nodes(&self.0))
    }
}

impl PartialEq for SpecKey {
    fn eq(&self, other: &Self) -> bool {
        self.parts() == other.parts()
    }
}

impl Eq for SpecKey {}

impl Hash for SpecKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.parts().hash(state);
    }
}

/// The rankings of the specs used most recently.
pub(crate) struct Rankings {
    /// Bounded by [`evict_for`](Self::evict_for), which reuses an evicted ranking's memory.
    by_spec: LruCache<SpecKey, Ranking>,
    on_probation: VecDeque<SpecKey>,
    /// The hashes of the specs that have been ranked recently.
    seen: HashSet<u64>,
    partitions: VecDeque<Arc<Partition>>,
    large_owners: LargeOwners,
    pub(crate) devices: DeviceRankings,
}

impl Default for Rankings {
    fn default() -> Self {
        Self {
            by_spec: LruCache::new_unbounded(),
            on_probation: VecDeque::new(),
            seen: HashSet::default(),
            partitions: VecDeque::new(),
            large_owners: LargeOwners::default(),
            devices: DeviceRankings::default(),
        }
    }
}

impl Rankings {
    /// The spec's ranking, up to date with `cluster`.
    pub(crate) fn get(
        &mut self,
        spec: &Arc<SchedulingSpec>,
        policy: &Scoring,
        cluster: &Cluster,
    ) -> &Ranking {
        self.get_mut(spec, policy, cluster)
    }

    /// Drops every ranking, because the scores have changed.
    pub(crate) fn clear(&mut self) {
        *self = Self { devices: std::mem::take(&mut self.devices), ..Self::default() };
    }

    /// The nodes that fit the spec, for each class of nodes that are alike in `domains`.
    pub(crate) fn by_class(
        &mut self,
        spec: &Arc<SchedulingSpec>,
        domains: &[Arc<Domains>],
        policy: &Scoring,
        cluster: &Cluster,
    ) -> Vec<BestFirst<'_>> {
        if domains.is_empty() {
            return vec![BestFirst::new(&self.get(spec, policy, cluster).tree)];
        }
        let partition = self.partition(domains, cluster);
        let ranking = self.get_mut(spec, policy, cluster);
        let trees = match ranking.by_class.iter().position(|it| Arc::ptr_eq(&it.partition, &partition)) {
            Some(at) => ranking.by_class.remove(at),
            None => ClassTrees::new(partition, ranking.node_scores()),
        };
        if ranking.by_class.len() == MAX_PARTITIONS_EACH {
            ranking.by_class.remove(0);
        }
        ranking.by_class.push_mut(trees).classes().collect()
    }

    /// Like [`by_class`](Self::by_class), with each class divided by its nodes' numbers of replicas. `None` if it is
    /// cheaper to examine each node that has any. `domains` must include the replicas' zones.
    pub(crate) fn by_replicas(
        &mut self,
        spec: &Arc<SchedulingSpec>,
        domains: &[Arc<Domains>],
        replicas: &Replicas,
        policy: &Scoring,
        cluster: &Cluster,
    ) -> Option<&ReplicaGroups> {
        if replicas.hosts.len() <= FEW_HOSTS {
            return None;
        }
        let partition = self.partition(domains, cluster);
        self.get(spec, policy, cluster);
        let key = SpecKey(spec.clone());
        let ranking = self.by_spec.peek(&key)?;
        self.large_owners.groups(key, partition, ranking, replicas, cluster)
    }

    fn partition(&mut self, domains: &[Arc<Domains>], cluster: &Cluster) -> Arc<Partition> {
        let known = self.partitions.iter().position(|it| it.is_for(domains, cluster.id_limit()));
        let partition = known
            .and_then(|at| self.partitions.remove(at))
            .unwrap_or_else(|| Partition::new(domains, cluster.id_limit()).into());
        self.partitions.truncate(MAX_PARTITIONS - 1);
        self.partitions.push_front(partition.clone());
        partition
    }

    fn get_mut(&mut self, spec: &Arc<SchedulingSpec>, policy: &Scoring, cluster: &Cluster) -> &mut Ranking {
        let key = SpecKey(spec.clone());
        let new =
            if self.by_spec.get(&key).is_none() { Some(self.build(&key, policy, cluster)) } else { None };
        let ranking = self.by_spec.entry(key).or_insert_with(|| new.unwrap_or_default());
        if ranking.version != Some(cluster.version()) {
            ranking.catch_up(&Scorer::new(cluster, spec, policy), None);
        }
        ranking
    }

    /// Ranks the nodes for a new spec, from the static results of a recent one if it can.
    fn build(&mut self, key: &SpecKey, policy: &Scoring, cluster: &Cluster) -> Ranking {
        let is_alike = |other: &SpecKey| other.0.static_key() == key.0.static_key();
        let has_alike = self.by_spec.iter().rev().take(MAX_COMPARED).any(|(other, _)| is_alike(other));
        let mut ranking = Ranking { version: None, ..self.evict_for(key, has_alike, cluster) };
        let mut alike = self.by_spec.iter_mut().rev().take(MAX_COMPARED).find(|(other, _)| is_alike(other));
        if let Some((other, alike)) = &mut alike {
            alike.catch_up(&Scorer::new(cluster, &other.0, policy), None);
        }
        ranking.catch_up(&Scorer::new(cluster, &key.0, policy), alike.map(|(_, alike)| &*alike));
        ranking
    }

    /// Evicts rankings so that one for `key` fits the limits. Returns a ranking whose memory can be reused.
    fn evict_for(&mut self, key: &SpecKey, has_alike: bool, cluster: &Cluster) -> Ranking {
        let mut spare = None;
        if self.seen.len() >= MAX_SEEN {
            self.seen.clear();
        }
        if has_alike && self.seen.insert(self.seen.hasher().hash_one(key)) {
            self.on_probation.push_back(key.clone());
            if self.on_probation.len() > MAX_ON_PROBATION {
                spare = self.on_probation.pop_front().and_then(|oldest| self.by_spec.remove(&oldest));
            }
        }
        let limit = (MAX_ENTRIES / (2 * cluster.id_limit() + 1)).clamp(MIN_SPECS, MAX_SPECS);
        while self.by_spec.len() >= limit {
            spare = self.by_spec.remove_lru().map(|(_, oldest)| oldest);
        }
        spare.unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use ullage_model::{
        Change, HostPort, Node, Occupant, PodConstraints, PodCountCache, PodInfo, derived_labels,
    };

    use super::*;
    use crate::Strategy;

    fn kept(specs: impl Iterator<Item = SchedulingSpec>) -> usize {
        let mut rankings = Rankings::default();
        let policy = Scoring::new(Strategy::Spread.into());
        let cluster = Cluster::default();
        for spec in specs {
            rankings.get(&spec.into(), &policy, &cluster);
        }
        rankings.by_spec.len()
    }

    fn asking(cpu: i64) -> SchedulingSpec {
        SchedulingSpec { requests: [("cpu", cpu)].into(), ..SchedulingSpec::default() }
    }

    #[test]
    fn only_specs_that_come_back_are_kept() {
        assert_eq!(kept((0..5000).map(asking)), 1 + MAX_ON_PROBATION);
        assert_eq!(kept((0..300).map(|turn| asking(turn % 100))), 100);
        assert_eq!(kept((0..1500).map(|turn| asking(turn % 500))), MAX_SPECS);
    }

    #[test]
    fn each_kind_of_selector_keeps_a_ranking_for_others_to_reuse() {
        let selecting = |turn: i64| SchedulingSpec {
            node_selector: [("pool".into(), (turn % 16).to_string().into())].into(),
            ..asking(turn)
        };
        assert_eq!(kept((0..1000).map(selecting)), 16 + MAX_ON_PROBATION);
    }

    #[test]
    fn an_owner_has_groups_only_while_they_save_work() {
        let (mut rankings, mut cluster) = (Rankings::default(), Cluster::default());
        let (policy, spec, owner) = (Scoring::new(Strategy::Spread.into()), asking(0).into(), "web".into());
        for index in 0..200 {
            cluster.apply(Change::Node(Node { name: index.to_string().into(), ..Node::default() }.into()));
        }
        let labels = Arc::new([(derived_labels::REPLICA_OF.into(), "web".into())].into());
        let pod = Some(Arc::new(PodInfo { labels, ..PodInfo::default() }));
        let mut has_groups_after = |nodes: std::ops::Range<usize>| {
            for node in nodes.map(|index| index.to_string()) {
                let (uid, node, pod) = (node.as_str().into(), node.into(), pod.clone());
                cluster.apply(Change::Occupant(Occupant { uid, node, pod, ..Occupant::default() }));
            }
            let replicas = Replicas::new(&owner, &cluster, &mut PodCountCache::default()).unwrap();
            rankings.by_replicas(&spec, &[], &replicas, &policy, &cluster).is_some()
        };
        let first = (0..40).position(|index| has_groups_after(index..index + 1));
        assert_eq!(first, Some(27));
        assert!(has_groups_after(28..39) && !has_groups_after(39..200));
    }

    #[test]
    fn rules_about_other_pods_need_no_ranking_of_their_own() {
        let listening = |port| {
            let ports = vec![HostPort { ip: "".into(), protocol: "TCP".into(), port }];
            SchedulingSpec {
                presence: PodConstraints { ports, ..PodConstraints::default() }.into(),
                ..asking(1)
            }
        };
        assert_eq!(kept((1..10).map(listening)), 1);
    }
}
