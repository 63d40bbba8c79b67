//! Chooses one member's node, applying the constraints and preferences that a ranking leaves out.

use std::sync::Arc;

use ullage_model::{
    Allocation, Cluster, Domains, FilterState, Member, NodeId, PodCountCache, PreferenceScores, Unit,
};

use crate::{
    effort::StepCounter,
    ranking::{NodeScore, Rankings},
    replicas::Replicas,
    scoring::Scoring,
};

/// The default spread gives up on a class after this many of its nodes have failed the filters. A volume may rule out a
/// whole zone, and finding that out would take a scan.
const MAX_FAILURES: usize = 64;

/// One member's filter state and preference scores. Valid only until the cluster changes.
pub(super) struct Picker<'a> {
    member: &'a Member,
    filters: FilterState<'a>,
    preferences: PreferenceScores,
    /// The replicas that the member is spread from by default.
    replicas: Option<Replicas<'a>>,
    /// Only the nodes that have a class in this table may be chosen.
    share: Option<Arc<Domains>>,
    policy: &'a Scoring,
    cluster: &'a Cluster,
}

impl<'a> Picker<'a> {
    pub(super) fn new(
        unit: &Unit,
        member: &'a Member,
        policy: &'a Scoring,
        cluster: &'a Cluster,
        counter: &mut PodCountCache,
    ) -> Self {
        let filters = FilterState::new(&unit.namespace, member, cluster, counter);
        let preferences = PreferenceScores::new(&unit.namespace, member, cluster, counter);
        let replicas = policy.spread_from(unit, member).and_then(|it| Replicas::new(it, cluster, counter));
        Self { member, filters, preferences, replicas, share: None, policy, cluster }
    }

    pub(super) fn within(self, share: Option<Arc<Domains>>) -> Self {
        Self { share, ..self }
    }

    /// The best of `all`. `best` is the greatest of them, and for most pods the only one that is examined.
    pub(super) fn pick(
        &self,
        best: NodeScore,
        all: impl Iterator<Item = NodeScore>,
    ) -> Option<(NodeId, Allocation)> {
        best.node()?;
        if self.has_scores() {
            return self.best_of(self.feasible(all), &self.replicas_by_zone());
        }
        self.filter(best).or_else(|| {
            let better = |best, next| if next > best && self.filter(next).is_some() { next } else { best };
            self.filter(all.fold(NodeScore::default(), better))
        })
    }

    /// What [`pick`](Self::pick) would choose among all nodes.
    ///
    /// Nodes of one class, such as a zone, have the same preference scores unless they are among the few exceptions.
    /// So the exceptions and the best other node of each class include the winner, and both ends of each score's range.
    pub(super) fn pick_in_cluster(&self, rankings: &mut Rankings) -> Option<(NodeId, Allocation)> {
        let spec = self.member.spec();
        let ranking = rankings.get(spec, self.policy, self.cluster);
        ranking.best().node()?;
        if !self.has_scores()
            && let Some(found) = self.filter(ranking.best())
        {
            return Some(found);
        }
        if let Some(nodes) = self.filters.only_nodes() {
            let feasible = self.feasible(nodes.iter().map(|&id| ranking.node_score(id)));
            return self.best_of(feasible, &self.replicas_by_zone());
        }
        let exceptions = self.preferences.exceptions();
        let feasible = self.feasible(exceptions.iter().map(|&id| ranking.node_score(id)));
        if self.replicas.is_some()
            && self.preferences.is_empty()
            && let Some(found) = self.pick_by_class(rankings, &[], Vec::new(), MAX_FAILURES)
        {
            return Some(found);
        }
        self.pick_by_class(rankings, &exceptions, feasible, usize::MAX)
    }

    /// Whether the member has ResourceClaims, so that [`pick_with_devices`](Self::pick_with_devices) must choose.
    pub(super) fn has_claims(&self) -> bool {
        self.filters.devices().is_some_and(|it| !it.needs().claims.is_empty())
    }

    /// The best of `nodes` (`None` is all) by the devices that the member would get there.
    pub(super) fn pick_with_devices(
        &self,
        nodes: Option<&[NodeId]>,
        rankings: &mut Rankings,
        effort: &StepCounter,
    ) -> Option<(NodeId, Allocation)> {
        let table = rankings.devices.table(self.member, self.policy, effort, self.cluster);
        match nodes {
            Some(nodes) => {
                let all = nodes.iter().map(|&id| table.node_score(id));
                self.pick(all.clone().max()?, all)
            }
            None if self.has_scores() => self.pick(table.best_first().next()?, table.best_first()),
            None => table.best_first().find_map(|node_score| self.filter(node_score)),
        }
    }

    /// The best of `feasible`, and of each class's best node that is not among `exceptions`.
    fn pick_by_class(
        &self,
        rankings: &mut Rankings,
        exceptions: &[NodeId],
        mut feasible: Vec<NodeScore>,
        max_failures: usize,
    ) -> Option<(NodeId, Allocation)> {
        let Self { policy, cluster, .. } = *self;
        let spec = self.member.spec();
        let domains = self.domains();
        let is_ordinary = |id| exceptions.binary_search(&id).is_err();
        if let Some(replicas) = &self.replicas {
            if let Some(groups) = rankings.by_replicas(spec, &domains, replicas, policy, cluster) {
                for group in groups.iter() {
                    feasible
                        .extend(self.best_in_class(group.filter(|&(id, _)| is_ordinary(id)), max_failures));
                }
                return self.best_of(feasible, &groups.by_zone);
            }
            let ranking = rankings.get(spec, policy, cluster);
            let hosts = replicas.hosts.iter().map(|host| ranking.node_score(host.id()));
            feasible.extend(hosts.filter(|&node_score| self.filter(node_score).is_some()));
        }
        let has_no_replica = |id| self.replicas.as_ref().is_none_or(|replicas| replicas.on_host(id) == 0);
        for class in rankings.by_class(spec, &domains, policy, cluster) {
            let others = class.filter(|&(id, _)| is_ordinary(id) && has_no_replica(id));
            feasible.extend(self.best_in_class(others, max_failures));
        }
        self.best_of(feasible, &self.replicas_by_zone())
    }

    /// The first of `best_first` that passes the filters.
    fn best_in_class(
        &self,
        best_first: impl Iterator<Item = (NodeId, NodeScore)>,
        max_failures: usize,
    ) -> Option<NodeScore> {
        for (id, node_score) in best_first.take(max_failures) {
            if self.filter(node_score).is_some() {
                return Some(node_score);
            }
            if !self.is_in_share(id) || self.filters.rules_out_class_of(id) {
                break;
            }
        }
        None
    }

    /// The tables that divide the nodes into classes.
    fn domains(&self) -> Vec<Arc<Domains>> {
        let zones = self.replicas.as_ref().and_then(|replicas| replicas.zones.clone());
        let mut domains = self.filters.domains();
        for table in self.preferences.domains().into_iter().chain(zones).chain(self.share.clone()) {
            if !domains.iter().any(|known| Arc::ptr_eq(known, &table)) {
                domains.push(table);
            }
        }
        domains
    }

    /// Whether some scores are not in the ranking.
    fn has_scores(&self) -> bool {
        !self.preferences.is_empty() || self.replicas.is_some()
    }

    fn replicas_by_zone(&self) -> Vec<u32> {
        self.replicas.as_ref().map(Replicas::count_by_zone).unwrap_or_default()
    }

    fn is_in_share(&self, id: NodeId) -> bool {
        self.share.as_ref().is_none_or(|share| share.class_of(id).is_some())
    }

    /// The node and what the member would get there, if it passes the filters.
    fn filter(&self, node_score: NodeScore) -> Option<(NodeId, Allocation)> {
        let id = node_score.node().filter(|&id| self.is_in_share(id))?;
        Some((id, self.filters.check(id, self.cluster).ok()?))
    }

    fn feasible(&self, nodes: impl Iterator<Item = NodeScore>) -> Vec<NodeScore> {
        nodes.filter(|&node_score| self.filter(node_score).is_some()).collect()
    }

    /// Adds the preference scores, normalized over `feasible` as kube-scheduler does, and picks the best node.
    fn best_of(&self, feasible: Vec<NodeScore>, replicas_by_zone: &[u32]) -> Option<(NodeId, Allocation)> {
        let spread = |id| match &self.replicas {
            Some(replicas) => Some(replicas.topology_spread(id, replicas_by_zone)),
            None => self.preferences.topology_spread(id),
        };
        let raw = |node_score: NodeScore| {
            node_score.node().map(|id| (node_score, self.preferences.affinity(id) as f64, spread(id)))
        };
        let raw: Vec<_> = feasible.into_iter().filter_map(raw).collect();
        let range = |(least, most): (f64, f64), value: f64| (least.min(value), most.max(value));
        let (min_affinity, max_affinity) = raw.iter().map(|it| it.1).fold((f64::MAX, f64::MIN), range);
        let (min_spread, max_spread) = raw.iter().filter_map(|it| it.2).fold((f64::MAX, 0.0), range);
        let weights = &self.policy.weights;
        let total = |(node_score, affinity, spread): (NodeScore, f64, Option<f64>)| {
            let affinity = if max_affinity > min_affinity {
                (affinity - min_affinity) / (max_affinity - min_affinity)
            } else {
                0.0
            };
            let spread = spread.map_or(0.0, |it| {
                if max_spread > 0.0 { (max_spread + min_spread - it) / max_spread } else { 1.0 }
            });
            node_score.plus(weights.pod_affinity.points(affinity) + weights.topology_spread.points(spread))
        };
        self.filter(raw.into_iter().map(total).max()?)
    }
}
