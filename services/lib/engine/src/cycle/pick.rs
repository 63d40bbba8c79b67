//! Chooses one member's node, applying the constraints and preferences that a ranking leaves out.

use std::sync::Arc;

use ullage_model::{Allocation, Cluster, FilterState, Member, NodeId, PodCountCache, PreferenceScores, Unit};

use crate::{
    Policy,
    ranking::{NodeScore, Rankings},
};

/// One member's filter state and preference scores. Valid only until the cluster changes.
pub(super) struct Picker<'a> {
    member: &'a Member,
    filters: FilterState<'a>,
    preferences: PreferenceScores,
    policy: &'a Policy,
    cluster: &'a Cluster,
}

impl<'a> Picker<'a> {
    pub(super) fn new(
        unit: &Unit,
        member: &'a Member,
        policy: &'a Policy,
        cluster: &'a Cluster,
        counter: &mut PodCountCache,
    ) -> Self {
        let filters = FilterState::new(&unit.namespace, member, cluster, counter);
        let preferences = PreferenceScores::new(&unit.namespace, member, cluster, counter);
        Self { member, filters, preferences, policy, cluster }
    }

    /// The best of `all`. `best` is the greatest of them, and for most pods the only one that is examined.
    pub(super) fn pick(
        &self,
        best: NodeScore,
        all: impl Iterator<Item = NodeScore>,
    ) -> Option<(NodeId, Allocation)> {
        best.node()?;
        if !self.preferences.is_empty() {
            return self.best_of(all.filter(|&node_score| self.filter(node_score).is_some()).collect());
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
        if self.preferences.is_empty()
            && let Some(found) = self.filter(ranking.best())
        {
            return Some(found);
        }
        let only_nodes = self.filters.only_nodes();
        let is_narrowed = only_nodes.is_some();
        let exceptions = only_nodes.unwrap_or_else(|| self.preferences.exceptions());
        let mut feasible = Vec::from_iter(exceptions.iter().map(|&id| ranking.node_score(id)));
        feasible.retain(|&node_score| self.filter(node_score).is_some());
        if is_narrowed {
            return self.best_of(feasible);
        }
        let mut domains = self.filters.domains();
        for table in self.preferences.domains() {
            if !domains.iter().any(|known| Arc::ptr_eq(known, &table)) {
                domains.push(table);
            }
        }
        for class in rankings.by_class(spec, &domains, self.policy, self.cluster) {
            for (id, node_score) in class.filter(|(id, _)| exceptions.binary_search(id).is_err()) {
                if self.filter(node_score).is_some() {
                    feasible.push(node_score);
                    break;
                }
                if self.filters.rules_out_class_of(id) {
                    break;
                }
            }
        }
        self.best_of(feasible)
    }

    /// The node and what the member would get there, if it passes the filters.
    fn filter(&self, node_score: NodeScore) -> Option<(NodeId, Allocation)> {
        let id = node_score.node()?;
        Some((id, self.filters.check(id, self.cluster).ok()?))
    }

    /// Adds the preference scores, normalized over `feasible` as kube-scheduler does, and picks the best node.
    fn best_of(&self, feasible: Vec<NodeScore>) -> Option<(NodeId, Allocation)> {
        let raw = |node_score: NodeScore| {
            node_score.node().map(|id| {
                (node_score, self.preferences.affinity(id) as f64, self.preferences.topology_spread(id))
            })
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
