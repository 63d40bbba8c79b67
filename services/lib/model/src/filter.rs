//! The rules and preferences that depend on what else runs in the cluster, with kube-scheduler's meanings.

use std::sync::Arc;

use crate::{
    AffinityKind, Cluster, Counter, Domains, FilterFailure, Member, Mount, Name, NodeId, PodTerm, Zones,
    counts::{Counts, Subject},
    domains::Scope,
    numa,
    storage::Storage,
};

/// What a required term of a running pod adds to the score of a pod that it selects.
const REQUIRED_TERM_WEIGHT: i32 = 1;

/// One pod's rules about other pods, volumes and NUMA zones. It is right only until the cluster changes.
pub struct FilterState<'a> {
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
pub struct Allocation {
    /// One for each of its claims.
    pub mounts: Vec<Mount>,
    /// Where the kubelet is expected to put it.
    pub zones: Zones,
}

/// One pod's preferences about other pods, and theirs about it.
pub struct PreferenceScores {
    weighted: Vec<(Arc<Counts>, i32)>,
    /// With what each pod weighs, and the constraint's `max_skew`.
    spread: Vec<(Arc<Counts>, f64, u32)>,
}

/// Those of the tables that tell some nodes from others, each once.
fn with_classes<'a>(counts: impl Iterator<Item = &'a Arc<Counts>>) -> Vec<Arc<Domains>> {
    let mut tables = Vec::<Arc<Domains>>::new();
    for domains in counts.map(|counts| counts.domains()) {
        if domains.has_classes() && !tables.iter().any(|known| Arc::ptr_eq(known, domains)) {
            tables.push(domains.clone());
        }
    }
    tables
}

impl<'a> FilterState<'a> {
    /// For a member of a unit in `namespace`.
    pub fn new(namespace: &Name, member: &'a Member, cluster: &Cluster, counter: &mut Counter) -> Self {
        let spec = member.spec();
        let own = |bond| spec.affinity_terms().iter().filter(move |term| term.bond == bond);
        // A pod counts for required affinity only if every term selects it.
        let all = || Subject::Selected(own(AffinityKind::Together).map(|term| term.pods.clone()).collect());
        let together: Vec<_> = own(AffinityKind::Together)
            .map(|term| counter.get(all(), Scope::of_key(&term.topology_key), cluster))
            .collect();
        let is_first = together.iter().all(|counts| counts.is_zero())
            && own(AffinityKind::Together).all(|term| term.pods.matches(namespace, &member.labels, cluster));
        let avoided = |term: &PodTerm| {
            counter.get(Subject::Avoided(term.pods.clone()), Scope::of_key(&term.topology_key), cluster)
        };
        let apart = own(AffinityKind::Apart).map(avoided).collect();
        let shunned = cluster
            .terms_about(namespace, &member.labels)
            .filter(|term| term.bond == AffinityKind::Apart)
            .map(|term| {
                counter.get(Subject::Having(term.clone()), Scope::of_key(&term.topology_key), cluster)
            })
            .collect();
        let spread = spec.spread.iter().filter(|spread| spread.is_required).map(|spread| {
            let counts =
                counter.get(Subject::Spread(spread.pods.clone()), Scope::of_spread(spread, spec), cluster);
            let least = if counts.domains().len() < spread.min_domains as usize { 0 } else { counts.least() };
            let itself = spread.pods.matches(namespace, &member.labels, cluster);
            (counts, i64::from(least) + i64::from(spread.max_skew) - i64::from(itself))
        });
        let spread = spread.collect();
        let storage = Storage::new(&member.claims, cluster, &mut counter.volumes);
        Self { member, together, is_first, apart, shunned, spread, storage }
    }

    /// Whether no node of `cluster` could fail these.
    pub fn is_empty(&self, cluster: &Cluster) -> bool {
        let presence = &self.member.spec().presence;
        [self.together.len(), self.apart.len(), self.shunned.len(), self.spread.len()] == [0; 4]
            && presence.ports.is_empty()
            && self.member.claims.is_empty()
            && presence.alignment.as_ref().is_none_or(|alignment| !numa::may_refuse(alignment, cluster))
    }

    /// Applies the rules to a node that admits the pod and has room for it.
    pub fn check(&self, id: NodeId, cluster: &Cluster) -> Result<Allocation, FilterFailure> {
        let presence = &self.member.spec().presence;
        if presence.ports.iter().any(|port| cluster.ports(id).iter().any(|taken| port.clashes_with(taken))) {
            return Err(FilterFailure::PortTaken);
        }
        let mounts = self.storage.mount(id, cluster)?;
        self.check_counts(id, |_| true)?;
        let zones = presence.alignment.as_ref().map(|alignment| numa::predict(alignment, id, cluster));
        Ok(Allocation { mounts, zones: zones.transpose()?.unwrap_or_default() })
    }

    /// The tables that divide the nodes for [`rules_out_class_of`](Self::rules_out_class_of).
    pub fn domains(&self) -> Vec<Arc<Domains>> {
        let spread = self.spread.iter().map(|(counts, _)| counts);
        with_classes(spread.chain(&self.together).chain(&self.apart).chain(&self.shunned))
    }

    /// Whether it fails on every node that has this one's class in each of its [domains](Self::domains).
    pub fn rules_out_class_of(&self, id: NodeId) -> bool {
        self.check_counts(id, |counts| counts.domains().is_coarse() || counts.at(id).is_none()).is_err()
    }

    /// The only nodes that could do, if required affinity leaves few.
    pub fn only_nodes(&self) -> Option<Vec<NodeId>> {
        let narrow = self.together.iter().find(|counts| !self.is_first && !counts.domains().is_coarse());
        Some(narrow?.nodes_with_pods().collect())
    }

    /// Applies the rules about other pods whose counts `is_applied` accepts.
    fn check_counts(&self, id: NodeId, is_applied: impl Fn(&Counts) -> bool) -> Result<(), FilterFailure> {
        let fails = |counts: &Counts, holds: &dyn Fn(u32) -> bool| {
            is_applied(counts) && !counts.at(id).is_some_and(holds)
        };
        let has_any =
            |counts: &Arc<Counts>| is_applied(counts) && counts.at(id).is_some_and(|count| count > 0);
        if self.spread.iter().any(|(counts, most)| fails(counts, &|count| i64::from(count) <= *most)) {
            Err(FilterFailure::Skewed)
        } else if self.together.iter().any(|counts| fails(counts, &|count| count > 0 || self.is_first)) {
            Err(FilterFailure::PodAffinity)
        } else if self.apart.iter().any(has_any) {
            Err(FilterFailure::PodAntiAffinity)
        } else if self.shunned.iter().any(has_any) {
            Err(FilterFailure::Shunned)
        } else {
            Ok(())
        }
    }
}

impl PreferenceScores {
    /// For a member of a unit in `namespace`.
    pub fn new(namespace: &Name, member: &Member, cluster: &Cluster, counter: &mut Counter) -> Self {
        let (spec, mut weighted) = (member.spec(), Vec::new());
        for term in spec.affinity_terms() {
            if let AffinityKind::Preferred(weight) = term.bond {
                let selected = Subject::Selected(vec![term.pods.clone()]);
                weighted.push((counter.get(selected, Scope::of_key(&term.topology_key), cluster), weight));
            }
        }
        for term in cluster.terms_about(namespace, &member.labels) {
            let weight = match term.bond {
                AffinityKind::Together => REQUIRED_TERM_WEIGHT,
                AffinityKind::Preferred(weight) => weight,
                AffinityKind::Apart => continue,
            };
            weighted.push((
                counter.get(Subject::Having(term.clone()), Scope::of_key(&term.topology_key), cluster),
                weight,
            ));
        }
        weighted.retain(|(counts, _)| !counts.is_zero());
        let spread = spec.spread.iter().filter(|spread| !spread.is_required).map(|spread| {
            let counts =
                counter.get(Subject::Spread(spread.pods.clone()), Scope::of_spread(spread, spec), cluster);
            // So that a few large domains do not outweigh many small ones.
            let weight = (counts.domains().len() as f64 + 2.0).ln();
            (counts, weight, spread.max_skew)
        });
        Self { weighted, spread: spread.collect() }
    }

    /// Whether all nodes are alike to it.
    pub fn is_empty(&self) -> bool {
        self.weighted.is_empty() && self.spread.is_empty()
    }

    /// Nodes that have one class in each of these score alike, but for the [exceptions](Self::exceptions).
    pub fn domains(&self) -> Vec<Arc<Domains>> {
        with_classes(self.counts())
    }

    /// The nodes of the small domains, such as hosts, that have pods which it counts. Ascending.
    pub fn exceptions(&self) -> Vec<NodeId> {
        let fine = self.counts().filter(|counts| !counts.domains().is_coarse());
        let mut nodes = Vec::from_iter(fine.flat_map(|counts| counts.nodes_with_pods()));
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    fn counts(&self) -> impl Iterator<Item = &Arc<Counts>> {
        self.weighted.iter().map(|(counts, _)| counts).chain(self.spread.iter().map(|(counts, ..)| counts))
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
