//! Required inter-pod affinity and anti-affinity: the pod's own, and that of existing pods.

use std::sync::Arc;

use super::{Allocation, Constraint};
use crate::{
    Cluster, Domains, FilterFailure, Member, Name, NodeId, PodCountCache, PodInfo,
    counts::{Counts, Subject},
};

pub(super) struct InterPodAffinity<'a> {
    namespace: Name,
    member: &'a Member,
    /// For each of the pod's affinity terms, the pods that satisfy it.
    affinity: Vec<Arc<Counts>>,
    /// The pod's affinity selects the pod itself and no existing pod, so any domain will do.
    is_first_of_its_kind: bool,
    /// For each of the pod's anti-affinity terms, the pods that it selects.
    anti_affinity: Vec<Arc<Counts>>,
    /// For each anti-affinity term of existing pods that selects the pod, the pods that have the term.
    existing_anti_affinity: Vec<Arc<Counts>>,
}

impl InterPodAffinity<'_> {
    /// Applies the terms whose counts `is_applied` accepts.
    fn check(&self, id: NodeId, is_applied: impl Fn(&Counts) -> bool) -> Result<(), FilterFailure> {
        let is_unmet = |counts: &Arc<Counts>| {
            is_applied(counts) && !counts.at(id).is_some_and(|count| count > 0 || self.is_first_of_its_kind)
        };
        let has_any =
            |counts: &Arc<Counts>| is_applied(counts) && counts.at(id).is_some_and(|count| count > 0);
        if self.affinity.iter().any(is_unmet) {
            Err(FilterFailure::PodAffinity)
        } else if self.anti_affinity.iter().any(has_any) {
            Err(FilterFailure::PodAntiAffinity)
        } else if self.existing_anti_affinity.iter().any(has_any) {
            Err(FilterFailure::Shunned)
        } else {
            Ok(())
        }
    }

    fn counts(&self) -> impl Iterator<Item = &Arc<Counts>> {
        self.affinity.iter().chain(&self.anti_affinity).chain(&self.existing_anti_affinity)
    }
}

impl<'a> Constraint<'a> for InterPodAffinity<'a> {
    fn pre_filter(
        namespace: &Name,
        member: &'a Member,
        cluster: &Cluster,
        counter: &mut PodCountCache,
    ) -> Self {
        let terms = member.spec().affinity_terms();
        let affinity_terms = || terms.iter().filter(|term| term.is_required_affinity());
        let mut affinity = Vec::new();
        for term in affinity_terms() {
            // A pod counts for required affinity only if every term selects it.
            let subject = Subject::Selected(affinity_terms().map(|term| term.pods.clone()).collect());
            affinity.push(counter.by_key(subject, &term.topology_key, cluster));
        }
        let is_first_of_its_kind = affinity.iter().all(|counts| counts.is_zero())
            && affinity_terms().all(|term| term.pods.matches(namespace, &member.labels, cluster));

        let mut anti_affinity = Vec::new();
        for term in terms.iter().filter(|term| term.is_required_anti_affinity()) {
            let subject = Subject::SelectedOrNominated(term.pods.clone());
            anti_affinity.push(counter.by_key(subject, &term.topology_key, cluster));
        }

        let mut existing_anti_affinity = Vec::new();
        for term in cluster.terms_about(namespace, &member.labels) {
            if term.is_required_anti_affinity() {
                let subject = Subject::Having(term.clone());
                existing_anti_affinity.push(counter.by_key(subject, &term.topology_key, cluster));
            }
        }
        let namespace = namespace.clone();
        Self { namespace, member, affinity, is_first_of_its_kind, anti_affinity, existing_anti_affinity }
    }

    fn can_fail(&self, _: &Cluster) -> bool {
        self.counts().next().is_some()
    }

    fn filter(&self, id: NodeId, _: &Cluster, _: &mut Allocation) -> Result<(), FilterFailure> {
        self.check(id, |_| true)
    }

    fn could_eviction_help(&self, failure: &FilterFailure, victim: &PodInfo, cluster: &Cluster) -> bool {
        match failure {
            FilterFailure::PodAntiAffinity => self.member.spec().has_required_rule_about(victim, cluster),
            FilterFailure::Shunned => {
                let mut terms = victim.affinity_terms().iter();
                terms.any(|term| term.pods.matches(&self.namespace, &self.member.labels, cluster))
            }
            _ => true,
        }
    }

    fn has_peer_rules(member: &Member) -> bool {
        !member.spec().affinity_terms().is_empty()
    }

    fn is_one_per_node(namespace: &Name, member: &Member, cluster: &Cluster) -> bool {
        let mut terms = member.spec().affinity_terms().iter().filter(|term| term.is_required_anti_affinity());
        terms.any(|term| term.pods.matches(namespace, &member.labels, cluster))
    }

    fn restricts_others(pod: &PodInfo) -> bool {
        !pod.affinity_terms().is_empty()
    }

    fn domains(&self) -> impl Iterator<Item = &Arc<Domains>> {
        self.counts().map(|counts| counts.domains())
    }

    fn rules_out_class_of(&self, id: NodeId) -> bool {
        self.check(id, |counts| counts.is_same_in_class_of(id)).is_err()
    }

    fn only_nodes(&self) -> Option<Vec<NodeId>> {
        if self.is_first_of_its_kind {
            return None;
        }
        let counts = self.affinity.iter().find(|counts| !counts.domains().is_coarse())?;
        Some(counts.nodes_with_pods().collect())
    }
}
