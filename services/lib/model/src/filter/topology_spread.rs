//! Topology spread constraints with `DoNotSchedule`.

use std::sync::Arc;

use super::{Allocation, Constraint};
use crate::{
    Cluster, Domains, FilterFailure, Member, Name, NodeId, PodCountCache, PodInfo, SchedulingSpec,
    counts::Counts,
};

pub(super) struct TopologySpread<'a> {
    spec: &'a SchedulingSpec,
    limits: Vec<Limit>,
}

/// The state of one spread constraint.
struct Limit {
    counts: Arc<Counts>,
    /// The most pods that a domain may have before the pod joins it.
    max_pods: i64,
}

impl Limit {
    fn allows(&self, id: NodeId) -> bool {
        self.counts.at(id).is_some_and(|count| i64::from(count) <= self.max_pods)
    }
}

impl<'a> Constraint<'a> for TopologySpread<'a> {
    fn pre_filter(
        namespace: &Name,
        member: &'a Member,
        cluster: &Cluster,
        counter: &mut PodCountCache,
    ) -> Self {
        let spec = member.spec();
        let mut limits = Vec::new();
        for spread in spec.spread.iter().filter(|spread| spread.is_required) {
            let counts = counter.for_spread(spread, spec, cluster);
            let least = if counts.domains().domain_count() < spread.min_domains as usize {
                0
            } else {
                counts.least()
            };
            let selects_itself = spread.pods.matches(namespace, &member.labels, cluster);
            let max_pods = i64::from(least) + i64::from(spread.max_skew) - i64::from(selects_itself);
            limits.push(Limit { counts, max_pods });
        }
        Self { spec, limits }
    }

    fn can_fail(&self, _: &Cluster) -> bool {
        !self.limits.is_empty()
    }

    fn filter(&self, id: NodeId, _: &Cluster, _: &mut Allocation) -> Result<(), FilterFailure> {
        if self.limits.iter().all(|limit| limit.allows(id)) { Ok(()) } else { Err(FilterFailure::Skewed) }
    }

    fn could_eviction_help(&self, failure: &FilterFailure, victim: &PodInfo, cluster: &Cluster) -> bool {
        *failure != FilterFailure::Skewed || self.spec.has_required_rule_about(victim, cluster)
    }

    fn has_peer_rules(member: &Member) -> bool {
        !member.spec().spread.is_empty()
    }

    fn domains(&self) -> impl Iterator<Item = &Arc<Domains>> {
        self.limits.iter().map(|limit| limit.counts.domains())
    }

    fn rules_out_class_of(&self, id: NodeId) -> bool {
        self.limits.iter().any(|limit| limit.counts.is_same_in_class_of(id) && !limit.allows(id))
    }
}
