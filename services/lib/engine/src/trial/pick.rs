//! Chooses one member's node, with the rules and preferences that a ranking cannot hold.

use ullage_model::{Cluster, Counter, Grant, Leanings, Member, Needs, NodeId, Unit};

use crate::{Policy, ranking::Standing};

pub(super) struct Picker<'a> {
    needs: Needs<'a>,
    leanings: Leanings,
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
        let needs = Needs::new(&unit.namespace, member, cluster, counter);
        Self { needs, leanings: Leanings::new(&unit.namespace, member, cluster, counter), policy, cluster }
    }

    /// `best` is the greatest of `all`, and for most pods the only one that is looked at.
    pub(super) fn pick(
        &self,
        best: Standing,
        all: impl Iterator<Item = Standing>,
    ) -> Option<(NodeId, Grant)> {
        let granted = |standing: Standing| {
            let id = standing.node()?;
            Some((id, self.needs.check(id, self.cluster).ok()?))
        };
        best.node()?;
        if !self.leanings.is_empty() {
            return granted(
                self.with_leanings(all.filter(|&standing| granted(standing).is_some()).collect())?,
            );
        }
        granted(best).or_else(|| {
            let better = |best, next| if next > best && granted(next).is_some() { next } else { best };
            granted(all.fold(Standing::default(), better))
        })
    }

    /// Both preferences are scaled between the best and the worst of the nodes that fit, as kube-scheduler does.
    fn with_leanings(&self, feasible: Vec<Standing>) -> Option<Standing> {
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
        raw.into_iter().map(total).max()
    }
}
