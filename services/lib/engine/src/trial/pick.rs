//! Chooses one member's node, with the rules and preferences that a ranking cannot hold.

use std::sync::Arc;

use ullage_model::{Allocation, Cluster, Counter, FilterState, Member, NodeId, PreferenceScores, Unit};

use crate::{
    Policy,
    ranking::{Rankings, Standing},
};

pub(super) struct Picker<'a> {
    member: &'a Member,
    needs: FilterState<'a>,
    leanings: PreferenceScores,
    policy: &'a Policy,
    cluster: &'a Cluster,
}

impl<'a> Picker<'a> {
    pub(super) fn new(
        unit: &Unit,
        member: &'a Member,
        policy: &'a Policy,
        cluster: &'a Cluster,
        counter: &mut Counter,
    ) -> Self {
        let needs = FilterState::new(&unit.namespace, member, cluster, counter);
        let leanings = PreferenceScores::new(&unit.namespace, member, cluster, counter);
        Self { member, needs, leanings, policy, cluster }
    }

    /// The best of `all`. `best` is the greatest of them, and for most pods the only one that is looked at.
    pub(super) fn pick(
        &self,
        best: Standing,
        all: impl Iterator<Item = Standing>,
    ) -> Option<(NodeId, Allocation)> {
        best.node()?;
        if !self.leanings.is_empty() {
            return self.best_of(all.filter(|&standing| self.granted(standing).is_some()).collect());
        }
        self.granted(best).or_else(|| {
            let better = |best, next| if next > best && self.granted(next).is_some() { next } else { best };
            self.granted(all.fold(Standing::default(), better))
        })
    }

    /// What [`pick`](Self::pick) would choose among all nodes.
    ///
    /// Nodes of one class, such as a zone, have the same preference scores unless they are among the few exceptions.
    /// So the exceptions and the best other node of each class include the winner, and both ends of each score's range.
    pub(super) fn pick_in_cluster(&self, rankings: &mut Rankings) -> Option<(NodeId, Allocation)> {
        let template = &self.member.template;
        let ranking = rankings.get(template, self.policy, self.cluster);
        ranking.best().node()?;
        if self.leanings.is_empty()
            && let Some(found) = self.granted(ranking.best())
        {
            return Some(found);
        }
        let only_nodes = self.needs.only_nodes();
        let is_narrowed = only_nodes.is_some();
        let exceptions = only_nodes.unwrap_or_else(|| self.leanings.exceptions());
        let mut feasible = Vec::from_iter(exceptions.iter().map(|&id| ranking.standing(id)));
        feasible.retain(|&standing| self.granted(standing).is_some());
        if is_narrowed {
            return self.best_of(feasible);
        }
        let mut domains = self.needs.domains();
        for table in self.leanings.domains() {
            if !domains.iter().any(|known| Arc::ptr_eq(known, &table)) {
                domains.push(table);
            }
        }
        for class in rankings.by_class(template, &domains, self.policy, self.cluster) {
            for (id, standing) in class.filter(|(id, _)| exceptions.binary_search(id).is_err()) {
                if self.granted(standing).is_some() {
                    feasible.push(standing);
                    break;
                }
                if self.needs.rules_out_class_of(id) {
                    break;
                }
            }
        }
        self.best_of(feasible)
    }

    fn granted(&self, standing: Standing) -> Option<(NodeId, Allocation)> {
        let id = standing.node()?;
        Some((id, self.needs.check(id, self.cluster).ok()?))
    }

    /// Both preferences are scaled between the best and the worst of the nodes that fit, as kube-scheduler does.
    fn best_of(&self, feasible: Vec<Standing>) -> Option<(NodeId, Allocation)> {
        let raw = |standing: Standing| {
            standing
                .node()
                .map(|id| (standing, self.leanings.affinity(id) as f64, self.leanings.crowding(id)))
        };
        let raw: Vec<_> = feasible.into_iter().filter_map(raw).collect();
        let range = |(least, most): (f64, f64), value: f64| (least.min(value), most.max(value));
        let (least_liked, most_liked) = raw.iter().map(|it| it.1).fold((f64::MAX, f64::MIN), range);
        let (emptiest, fullest) = raw.iter().filter_map(|it| it.2).fold((f64::MAX, 0.0), range);
        let weights = &self.policy.weights;
        let total = |(standing, affinity, crowding): (Standing, f64, Option<f64>)| {
            let liked = if most_liked > least_liked {
                (affinity - least_liked) / (most_liked - least_liked)
            } else {
                0.0
            };
            let spread = crowding
                .map_or(0.0, |it| if fullest > 0.0 { (fullest + emptiest - it) / fullest } else { 1.0 });
            standing.plus(weights.pod_affinity.points(liked) + weights.topology_spread.points(spread))
        };
        self.granted(raw.into_iter().map(total).max()?)
    }
}
