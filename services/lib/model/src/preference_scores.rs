//! Preferred inter-pod affinity and `ScheduleAnyway` topology spread, with kube-scheduler's meanings.

use std::sync::Arc;

use crate::{
    AffinityKind, Cluster, Domains, Member, Name, NodeId, PodCountCache,
    counts::{Counts, Subject},
};

/// What an existing pod's required affinity adds to the score of a pod that it selects. This is the default of
/// kube-scheduler's `hardPodAffinityWeight`.
const REQUIRED_TERM_WEIGHT: i32 = 1;

/// The raw scores of one pod's preferences about other pods, and of theirs about it. The engine normalizes them.
///
/// The scores are valid only until the cluster changes.
pub struct PreferenceScores {
    /// The pods of each affinity term, with the term's weight.
    affinity: Vec<(Arc<Counts>, i32)>,
    spread: Vec<SpreadScore>,
}

/// The state of one `ScheduleAnyway` constraint.
struct SpreadScore {
    counts: Arc<Counts>,
    weight_per_pod: f64,
    max_skew: u32,
}

impl PreferenceScores {
    /// Builds the scores for a member of a unit in `namespace`.
    pub fn new(namespace: &Name, member: &Member, cluster: &Cluster, counter: &mut PodCountCache) -> Self {
        let spec = member.spec();
        let mut affinity = Vec::new();
        for term in spec.affinity_terms() {
            if let AffinityKind::Preferred(weight) = term.kind() {
                let subject = Subject::Selected(vec![term.pods.clone()]);
                affinity.push((counter.by_key(subject, &term.topology_key, cluster), weight));
            }
        }
        for term in cluster.terms_about(namespace, &member.labels) {
            let weight = match term.kind() {
                AffinityKind::Together => REQUIRED_TERM_WEIGHT,
                AffinityKind::Preferred(weight) => weight,
                AffinityKind::Apart => continue,
            };
            affinity
                .push((counter.by_key(Subject::Having(term.clone()), &term.topology_key, cluster), weight));
        }
        affinity.retain(|(counts, _)| !counts.is_zero());

        let mut spread = Vec::new();
        for constraint in spec.spread.iter().filter(|spread| !spread.is_required) {
            let counts = counter.for_spread(constraint, spec, cluster);
            // So that a few large domains do not outweigh many small ones.
            let weight_per_pod = (counts.domains().domain_count() as f64 + 2.0).ln();
            spread.push(SpreadScore { counts, weight_per_pod, max_skew: constraint.max_skew });
        }
        Self { affinity, spread }
    }

    /// Whether every node has the same scores.
    pub fn is_empty(&self) -> bool {
        self.affinity.is_empty() && self.spread.is_empty()
    }

    /// Nodes that have the same class in each of these tables score alike, except for the
    /// [exceptions](Self::exceptions).
    pub fn domains(&self) -> Vec<Arc<Domains>> {
        Domains::distinct_with_classes(self.counts().map(|counts| counts.domains()))
    }

    /// The nodes of the small domains, such as hosts, that have counted pods. In ascending order.
    pub fn exceptions(&self) -> Vec<NodeId> {
        let fine = self.counts().filter(|counts| !counts.domains().is_coarse());
        let mut nodes = Vec::from_iter(fine.flat_map(|counts| counts.nodes_with_pods()));
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    fn counts(&self) -> impl Iterator<Item = &Arc<Counts>> {
        self.affinity.iter().map(|(counts, _)| counts).chain(self.spread.iter().map(|spread| &spread.counts))
    }

    /// The sum of the weights of the matching pods in the node's domains. Higher is better.
    pub fn affinity(&self, id: NodeId) -> i64 {
        self.affinity
            .iter()
            .map(|(counts, weight)| i64::from(counts.at(id).unwrap_or(0)) * i64::from(*weight))
            .sum()
    }

    /// The weighted number of matching pods in the node's domains. Lower is better, and `None`, for a node that
    /// lacks a topology label, is worst.
    pub fn topology_spread(&self, id: NodeId) -> Option<f64> {
        let score = |SpreadScore { counts, weight_per_pod, max_skew }: &SpreadScore| {
            Some(f64::from(counts.at(id)?) * weight_per_pod + f64::from(max_skew.saturating_sub(1)))
        };
        self.spread.iter().map(score).sum()
    }
}
