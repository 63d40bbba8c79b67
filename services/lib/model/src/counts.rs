//! How many pods of some kind each topology domain has.
//!
//! Counts are built from the cluster's indexes, in time proportional to the pods counted. They are cached, and catch up
//! by replaying the pods that came and went, as long as that is less work than rebuilding.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use hashlink::LruCache;

use crate::{
    ClaimRequest, Cluster, Domains, Name, NodeId, PodInfo, PodSelector, PodTerm, SchedulingSpec, Share,
    Spread, Version,
    domains::{RecentDomains, Scope},
    matching_volumes::{MatchingVolumes, RecentVolumes},
};

/// How many counts are cached.
const MAX_COUNTS: usize = 1024;
/// Rebuilding counts costs about as much as replaying this many pods, beyond the pods that it looks at.
const SETUP_COST: usize = 16;

/// A cache of what the filters and scores derive from a cluster: pod counts by topology domain, and the volumes that
/// match a claim. One counter may be used with any cluster.
pub struct PodCountCache {
    counts: LruCache<(Subject, Scope), Arc<Counts>>,
    domains: RecentDomains,
    volumes: RecentVolumes,
}

/// Which pods are counted.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    /// The pods that all of these select, without nominated pods.
    Selected(Vec<PodSelector>),
    /// The pods that this selects, nominated ones too.
    SelectedOrNominated(PodSelector),
    /// The pods that have this term.
    Having(Arc<PodTerm>),
    /// The pods that count for a spread constraint with this selector.
    Spread(PodSelector),
}

/// How many pods of one [`Subject`] each topology domain has.
#[derive(Clone)]
pub(crate) struct Counts {
    version: Version,
    domains: Arc<Domains>,
    /// By domain, for the domains that have any.
    pods: HashMap<u32, u32>,
    /// How many domains have each count, so that the minimum is known.
    histogram: BTreeMap<u32, usize>,
    /// About how many pods a rebuild would look at.
    cost: usize,
}

impl Default for PodCountCache {
    fn default() -> Self {
        Self { counts: LruCache::new(MAX_COUNTS), domains: Default::default(), volumes: Default::default() }
    }
}

impl PodCountCache {
    /// The nodes by `topology.kubernetes.io/zone`. Each zone is a [class](Domains::class_of), and the nodes without the
    /// label are one more.
    pub fn zones(&mut self, cluster: &Cluster) -> Arc<Domains> {
        self.domains.get(&Scope::of_zones(), cluster)
    }

    /// A table in which only the nodes of `share` have a [class](Domains::class_of).
    pub fn nodes_of_share(&mut self, share: Share, cluster: &Cluster) -> Arc<Domains> {
        self.domains.get(&Scope::of_share(share), cluster)
    }

    /// Counts the pods of `subject` in each domain of the node label `key`.
    pub(crate) fn by_key(&mut self, subject: Subject, key: &Name, cluster: &Cluster) -> Arc<Counts> {
        self.get(subject, Scope::of_key(key), cluster)
    }

    /// Counts the pods for one of the spread constraints of `spec`.
    pub(crate) fn for_spread(
        &mut self,
        spread: &Spread,
        spec: &SchedulingSpec,
        cluster: &Cluster,
    ) -> Arc<Counts> {
        self.get(Subject::Spread(spread.pods.clone()), Scope::of_spread(spread, spec), cluster)
    }

    pub(crate) fn matching_volumes(
        &mut self,
        request: &ClaimRequest,
        cluster: &Cluster,
    ) -> Arc<MatchingVolumes> {
        self.volumes.get(request, cluster)
    }

    fn get(&mut self, subject: Subject, scope: Scope, cluster: &Cluster) -> Arc<Counts> {
        let domains = self.domains.get(&scope, cluster);
        let key = (subject, scope);
        if let Some(counts) = self.counts.get_mut(&key)
            && Arc::ptr_eq(&counts.domains, &domains)
            && let Some(missed) = cluster.pods_since(counts.version)
            && missed.len() <= counts.cost
        {
            if missed.len() > 0 {
                let counts = Arc::make_mut(counts);
                counts.version = cluster.pod_version();
                for (id, _, step) in missed.filter(|(_, pod, _)| key.0.counts(pod, cluster)) {
                    counts.add(id, step);
                    counts.cost = counts.cost.saturating_add_signed(step.into());
                }
            }
            return counts.clone();
        }
        let counts = Arc::new(Counts::new(&key.0, domains, cluster));
        self.counts.insert(key, counts.clone());
        counts
    }
}

impl Subject {
    fn counts(&self, pod: &PodInfo, cluster: &Cluster) -> bool {
        let selects = |selector: &PodSelector| selector.matches(&pod.namespace, &pod.labels, cluster);
        match self {
            Self::SelectedOrNominated(selector) => selects(selector),
            Self::Having(term) => pod.affinity_terms().contains(term),
            _ if pod.is_nominated => false,
            Self::Selected(selectors) => selectors.iter().all(selects),
            // In kube-scheduler an empty selector counts no pod here, although it matches them all.
            Self::Spread(pods) => {
                !pod.is_terminating()
                    && pods.labels.as_ref().is_some_and(|labels| !labels.0.is_empty())
                    && selects(pods)
            }
        }
    }
}

impl Counts {
    fn new(subject: &Subject, domains: Arc<Domains>, cluster: &Cluster) -> Self {
        let candidates = match subject {
            Subject::Having(term) => cluster.pods_having(term),
            Subject::SelectedOrNominated(selector) | Subject::Spread(selector) => {
                cluster.candidates_for(selector)
            }
            Subject::Selected(selectors) => {
                selectors.first().map(|it| cluster.candidates_for(it)).unwrap_or_default()
            }
        };
        let mut counts = Self {
            version: cluster.pod_version(),
            pods: HashMap::default(),
            histogram: [(0, domains.domain_count())].into(),
            cost: SETUP_COST + candidates.len(),
            domains,
        };
        for occupant in candidates {
            if occupant.pod_info().is_some_and(|pod| subject.counts(pod, cluster))
                && let Some(id) = cluster.id(&occupant.node)
            {
                counts.add(id, 1);
            }
        }
        counts
    }

    fn add(&mut self, id: NodeId, step: i8) {
        let Some(domain) = self.domains.of(id) else { return };
        let before = self.pods.remove(&domain).unwrap_or(0);
        let after = before.saturating_add_signed(step.into());
        if after > 0 {
            self.pods.insert(domain, after);
        }
        *self.histogram.entry(after).or_default() += 1;
        match self.histogram.get_mut(&before) {
            Some(1) => {
                self.histogram.remove(&before);
            }
            Some(domains) => *domains -= 1,
            None => {}
        }
    }

    /// The count in the node's domain. `None` if the node is in no domain.
    #[inline]
    pub(crate) fn at(&self, id: NodeId) -> Option<u32> {
        Some(self.pods.get(&self.domains.of(id)?).copied().unwrap_or(0))
    }

    /// Whether [`at`](Self::at) is the same for every node of this node's [class](Domains::class_of).
    pub(crate) fn is_same_in_class_of(&self, id: NodeId) -> bool {
        self.domains.is_coarse() || self.domains.of(id).is_none()
    }

    pub(crate) fn domains(&self) -> &Arc<Domains> {
        &self.domains
    }

    /// The nodes of the domains that have any pod, in no order.
    pub(crate) fn nodes_with_pods(&self) -> impl Iterator<Item = NodeId> {
        self.pods.keys().flat_map(|&domain| self.domains.nodes_in(domain)).copied()
    }

    pub(crate) fn least(&self) -> u32 {
        self.histogram.keys().next().copied().unwrap_or(0)
    }

    pub(crate) fn is_zero(&self) -> bool {
        self.pods.is_empty()
    }
}
