//! The rules and preferences that depend on what else runs in the cluster, with kube-scheduler's meanings.

use std::sync::Arc;

use crate::{
    Bond, Cluster, Counter, Member, Misfit, Mount, Name, NodeId, PodTerm, Zones,
    counts::{Counts, Subject},
    numa,
    storage::Storage,
};

/// What a required term of a running pod adds to the score of a pod that it selects.
const REQUIRED_TERM_WEIGHT: i32 = 1;

/// One pod's rules about other pods, volumes and NUMA zones. It is right only until the cluster changes.
pub struct Needs<'a> {
    member: &'a Member,
    together: Vec<Arc<Counts>>,
    /// It must be with pods like itself, and there are none yet.
    is_first: bool,
    apart: Vec<Arc<Counts>>,
    shunned: Vec<Arc<Counts>>,
    /// With the most that a domain may have before the pod joins it.
    spread: Vec<(Arc<Counts>, i64)>,
    storage: Storage<'a>,
}

/// What a pod gets on a node, beside room.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// One for each of its claims.
    pub mounts: Vec<Mount>,
    /// Where the kubelet is expected to put it.
    pub zones: Zones,
}

/// One pod's preferences about other pods, and theirs about it.
pub struct Leanings {
    weighted: Vec<(Arc<Counts>, i32)>,
    /// With what each pod weighs, and the constraint's `max_skew`.
    spread: Vec<(Arc<Counts>, f64, u32)>,
}

/// The terms of running pods that select this one.
fn terms_about<'a>(
    namespace: &'a Name,
    member: &'a Member,
    cluster: &'a Cluster,
) -> impl Iterator<Item = &'a PodTerm> {
    cluster.terms().filter(|term| term.pods.matches(namespace, &member.labels, cluster))
}

impl<'a> Needs<'a> {
    /// For a member of a unit in `namespace`.
    pub fn new(namespace: &Name, member: &'a Member, cluster: &Cluster, counter: &mut Counter) -> Self {
        let template = &member.template;
        let own = |bond| template.presence.terms.iter().filter(move |term| term.bond == bond);
        // A pod counts for required affinity only if every term selects it.
        let all = || Subject::Selected(own(Bond::Together).map(|term| term.pods.clone()).collect());
        let together: Vec<_> =
            own(Bond::Together).map(|term| counter.get(all(), &term.topology_key, cluster)).collect();
        let is_first = together.iter().all(|counts| counts.is_zero())
            && own(Bond::Together).all(|term| term.pods.matches(namespace, &member.labels, cluster));
        let avoided =
            |term: &PodTerm| counter.get(Subject::Avoided(term.pods.clone()), &term.topology_key, cluster);
        let apart = own(Bond::Apart).map(avoided).collect();
        let shunned = terms_about(namespace, member, cluster)
            .filter(|term| term.bond == Bond::Apart)
            .map(|term| counter.get(Subject::Having(term.clone()), &term.topology_key, cluster))
            .collect();
        let spread = template.spread.iter().filter(|spread| spread.is_required).map(|spread| {
            let counts =
                counter.get(Subject::Spread(spread.clone(), template.clone()), &spread.topology_key, cluster);
            let least = if counts.domains() < spread.min_domains as usize { 0 } else { counts.least() };
            let itself = spread.pods.matches(namespace, &member.labels, cluster);
            (counts, i64::from(least) + i64::from(spread.max_skew) - i64::from(itself))
        });
        let storage = Storage::new(&member.claims, cluster);
        Self { member, together, is_first, apart, shunned, spread: spread.collect(), storage }
    }

    /// Whether no node of `cluster` could fail these.
    pub fn is_empty(&self, cluster: &Cluster) -> bool {
        let presence = &self.member.template.presence;
        [self.together.len(), self.apart.len(), self.shunned.len(), self.spread.len()] == [0; 4]
            && presence.ports.is_empty()
            && self.member.claims.is_empty()
            && presence.alignment.as_ref().is_none_or(|alignment| !numa::may_refuse(alignment, cluster))
    }

    /// Applies the rules to a node that admits the pod and has room for it.
    pub fn check(&self, id: NodeId, cluster: &Cluster) -> Result<Grant, Misfit> {
        let presence = &self.member.template.presence;
        let has_any = |counts: &Arc<Counts>| counts.at(id).is_some_and(|count| count > 0);
        if presence.ports.iter().any(|port| cluster.ports(id).iter().any(|taken| port.clashes_with(taken))) {
            return Err(Misfit::PortTaken);
        }
        let mounts = self.storage.mount(id, cluster)?;
        if !self
            .spread
            .iter()
            .all(|(counts, most)| counts.at(id).is_some_and(|count| i64::from(count) <= *most))
        {
            return Err(Misfit::Skewed);
        }
        if !self.together.iter().all(|counts| counts.at(id).is_some_and(|count| count > 0 || self.is_first)) {
            return Err(Misfit::PodAffinity);
        }
        if self.apart.iter().any(has_any) {
            return Err(Misfit::PodAntiAffinity);
        }
        if self.shunned.iter().any(has_any) {
            return Err(Misfit::Shunned);
        }
        let zones = presence.alignment.as_ref().map(|alignment| numa::predict(alignment, id, cluster));
        Ok(Grant { mounts, zones: zones.transpose()?.unwrap_or_default() })
    }
}

impl Leanings {
    /// For a member of a unit in `namespace`.
    pub fn new(namespace: &Name, member: &Member, cluster: &Cluster, counter: &mut Counter) -> Self {
        let (template, mut weighted) = (&member.template, Vec::new());
        for term in &template.presence.terms {
            if let Bond::Preferred(weight) = term.bond {
                let selected = Subject::Selected(vec![term.pods.clone()]);
                weighted.push((counter.get(selected, &term.topology_key, cluster), weight));
            }
        }
        for term in terms_about(namespace, member, cluster) {
            let weight = match term.bond {
                Bond::Together => REQUIRED_TERM_WEIGHT,
                Bond::Preferred(weight) => weight,
                Bond::Apart => continue,
            };
            weighted.push((counter.get(Subject::Having(term.clone()), &term.topology_key, cluster), weight));
        }
        weighted.retain(|(counts, _)| !counts.is_zero());
        let spread = template.spread.iter().filter(|spread| !spread.is_required).map(|spread| {
            let counts =
                counter.get(Subject::Spread(spread.clone(), template.clone()), &spread.topology_key, cluster);
            // So that a few large domains do not outweigh many small ones.
            let weight = (counts.domains() as f64 + 2.0).ln();
            (counts, weight, spread.max_skew)
        });
        Self { weighted, spread: spread.collect() }
    }

    /// Whether all nodes are alike to it.
    pub fn is_empty(&self) -> bool {
        self.weighted.is_empty() && self.spread.is_empty()
    }

    /// The sum of the weights of the pods beside the node. Higher is better.
    pub fn affinity(&self, id: NodeId) -> i64 {
        self.weighted
            .iter()
            .map(|(counts, weight)| i64::from(counts.at(id).unwrap_or(0)) * i64::from(*weight))
            .sum()
    }

    /// How crowded the node's domains are. Lower is better, and `None`, for a node that lacks a label, is worst.
    pub fn crowding(&self, id: NodeId) -> Option<f64> {
        let each = |(counts, weight, max_skew): &(Arc<Counts>, f64, u32)| {
            Some(f64::from(counts.at(id)?) * weight + f64::from(max_skew.saturating_sub(1)))
        };
        self.spread.iter().map(each).sum()
    }
}
