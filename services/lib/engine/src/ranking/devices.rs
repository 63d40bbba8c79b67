//! Scores nodes for pods that have ResourceClaims, and chooses their devices.
//!
//! As with a [ranking](super::Ranking), pods that ask for the same share one table, in which only the nodes that have
//! changed are searched again.

mod mix;
mod packing;

use std::collections::BTreeSet;

use hashlink::LruCache;
use ullage_model::{
    Cluster, DeviceAllocator, Member, Name, NodeId, PodDevices, Unit, Version, devices::PodClaims,
    resources::device_class_resource,
};

use self::{mix::Mix, packing::Packing};
use super::{NodeScore, Scorer, SpecKey};
use crate::{effort::StepCounter, scoring::Scoring, weight::Weight};

/// How many tables are kept.
const MAX_TABLES: usize = 128;
/// What a pod loses on a node for each alternative that it must pass over there, as in kube-scheduler.
const ALTERNATIVES: Weight = Weight(2);
const MAX_ALTERNATIVES: usize = 8;

/// The mix of the pods seen so far, and the tables of those seen lately.
pub(crate) struct DeviceRankings {
    mix: Mix,
    tables: LruCache<(SpecKey, PodClaims), Table>,
}

/// Every node's score for pods of one scheduling spec and one set of claims.
#[derive(Default)]
pub(crate) struct Table {
    /// The position in the cluster's journal, and the version of its network-attached devices if they matter.
    version: Option<(Version, Option<u64>)>,
    most_preferred: u32,
    /// By node. The default is a node that does not fit.
    scores: Vec<NodeScore>,
    fitting: BTreeSet<NodeScore>,
}

impl Default for DeviceRankings {
    fn default() -> Self {
        Self { mix: Mix::default(), tables: LruCache::new(MAX_TABLES) }
    }
}

impl DeviceRankings {
    /// Learns the shapes of the unit's members. Says whether the mix has changed.
    pub(crate) fn observe(&mut self, unit: &Unit) -> bool {
        let changes = unit.members.iter().filter(|member| self.mix.observe(&member.spec().requests)).count();
        if changes > 0 {
            self.tables.clear();
        }
        changes > 0
    }

    /// The resource that counts the devices which the most pods ask for.
    pub(crate) fn commonest_resource(&self) -> Option<Name> {
        self.mix.commonest_class().map(|class| device_class_resource(class))
    }

    /// The devices for a member that passes the filters on the node.
    pub(crate) fn choose(&self, member: &Member, id: NodeId, cluster: &Cluster) -> Option<PodDevices> {
        let allocator = DeviceAllocator::of(member, cluster)?;
        Packing::new(&self.mix, &member.spec().requests, id, cluster).allocate(&allocator).ok()
    }

    /// The member's table, up to date with `cluster`. It leaves out claims that are allocated or shared, whose nodes
    /// can change with no change on a node.
    pub(crate) fn table(
        &mut self,
        member: &Member,
        policy: &Scoring,
        effort: &StepCounter,
        cluster: &Cluster,
    ) -> &Table {
        let mut needs = PodClaims::of(&member.labels).unwrap_or_default();
        needs.claims.retain(|(_, key)| key.is_none());
        let allocator = DeviceAllocator::for_needs(member, needs.clone(), cluster);
        let key = (SpecKey(member.spec().clone()), needs);
        let table = self.tables.remove(&key).unwrap_or_default();
        if self.tables.len() == MAX_TABLES {
            self.tables.remove_lru();
        }
        let table = self.tables.entry(key).or_insert(table);
        let scorer = Scorer::new(cluster, member.spec(), policy);
        let score = |id, most_preferred| {
            let (plain, static_score) = scorer.node_score(id, most_preferred);
            plain.node()?;
            let packing = Packing::new(&self.mix, &member.spec().requests, id, cluster);
            let given = packing.allocate(&allocator).ok()?;
            let preferred = 1.0 - given.passed_over.min(MAX_ALTERNATIVES) as f64 / MAX_ALTERNATIVES as f64;
            let packed = || {
                NodeScore::fitting(id, static_score)
                    .plus(policy.weights.allocation.points(packing.score(&given)))
            };
            // One alternative outweighs any difference in load.
            let points = ALTERNATIVES.points(preferred) * MAX_ALTERNATIVES as u32;
            Some(if policy.packs_devices() { packed() } else { plain }.plus(points))
        };
        let devices = cluster.devices();
        let extended =
            allocator.needs().extended.iter().filter_map(|(resource, _)| devices.class_serving(resource));
        let mut classes = allocator.requests().map(|it| &it.class).chain(extended);
        let network =
            classes.any(|class| devices.has_network_attached(class)).then(|| devices.network_version());
        table.catch_up(&scorer, network, score, cluster);
        effort.spend(allocator.steps());
        // A search that was cut off is no answer to keep, and nor is one for a claim that the mirror has lost.
        if allocator.is_incomplete() {
            table.version = None;
            effort.cut_off();
        }
        table
    }
}

impl Table {
    pub(crate) fn node_score(&self, id: NodeId) -> NodeScore {
        self.scores.get(id).copied().unwrap_or_default()
    }

    pub(crate) fn best_first(&self) -> impl Iterator<Item = NodeScore> {
        self.fitting.iter().rev().copied()
    }

    fn catch_up(
        &mut self,
        scorer: &Scorer,
        network: Option<u64>,
        score: impl Fn(NodeId, u32) -> Option<NodeScore>,
        cluster: &Cluster,
    ) {
        let since =
            self.version.filter(|&(_, known)| known == network).and_then(|(it, _)| cluster.touched_since(it));
        let touched = since.map(|all| BTreeSet::from_iter(all.map(|(id, _)| id)));
        let most_preferred = scorer.most_preferred(0..cluster.id_limit());
        let touched = touched.filter(|_| most_preferred == self.most_preferred).unwrap_or_else(|| {
            *self = Self { most_preferred, ..Self::default() };
            (0..cluster.id_limit()).collect()
        });
        self.scores.resize(cluster.id_limit(), NodeScore::default());
        for id in touched {
            let new = score(id, most_preferred);
            self.fitting.remove(&std::mem::replace(&mut self.scores[id], new.unwrap_or_default()));
            self.fitting.extend(new);
        }
        self.version = Some((cluster.version(), network));
    }
}
