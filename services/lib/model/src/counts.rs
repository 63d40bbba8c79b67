//! How many pods of some kind each topology domain has, kept up to date by replaying the cluster's journal.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use hashlink::LinkedHashMap;

use crate::{
    Cluster, Name, Node, NodeId, PodSelector, PodTerm, Profile, Spread, Template, cluster::PodVersion,
};

/// Counts are dropped, least recently used first, past this many entries for nodes or this many kinds.
const MAX_ENTRIES: usize = 4 << 20;
const MAX_KINDS: usize = 1024;
/// New counts look for their domains among so many recent ones.
const MAX_COMPARED: usize = 16;
const NOWHERE: u32 = u32::MAX;

/// Remembers the counts that were asked for lately. It may be used with any cluster.
#[derive(Default)]
pub struct Counter(LinkedHashMap<(Subject, Name), Arc<Counts>>);

/// Which pods are counted, and on which nodes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    /// Those that all of these select.
    Selected(Vec<PodSelector>),
    /// Those that this selects, nominated ones too.
    Avoided(PodSelector),
    /// Those that have this term.
    Having(PodTerm),
    /// Those that count for this constraint of this template.
    Spread(Spread, Arc<Template>),
}

#[derive(Clone)]
pub(crate) struct Counts {
    version: PodVersion,
    /// By node. Most counts for one topology key share theirs.
    domain_of: Arc<[u32]>,
    domains: usize,
    /// By domain, for those that have any.
    pods: HashMap<u32, u32>,
    /// How many domains have each count, so that the least is known.
    tally: BTreeMap<u32, usize>,
}

impl Counter {
    pub(crate) fn get(&mut self, subject: Subject, topology_key: &Name, cluster: &Cluster) -> Arc<Counts> {
        let key = (subject, topology_key.clone());
        let caught_up = self.0.remove(&key).and_then(|mut counts| {
            for (id, pod, step) in cluster.pods_since(counts.version)? {
                if key.0.counts(pod, cluster) {
                    Arc::make_mut(&mut counts).add(id, step);
                }
            }
            if counts.version != cluster.pod_version() {
                Arc::make_mut(&mut counts).version = cluster.pod_version();
            }
            Some(counts)
        });
        let counts = caught_up.unwrap_or_else(|| {
            let mut counts = Counts::new(&key.0, topology_key, cluster);
            let mut recent = self.0.values().rev().take(MAX_COMPARED);
            if let Some(alike) = recent.find(|other| other.domain_of == counts.domain_of) {
                counts.domain_of = alike.domain_of.clone();
            }
            counts.into()
        });
        while self.0.len() >= (MAX_ENTRIES / (cluster.id_limit() + 1)).clamp(16, MAX_KINDS) {
            self.0.pop_front();
        }
        self.0.insert(key, counts.clone());
        counts
    }
}

impl Subject {
    fn counts(&self, pod: &Profile, cluster: &Cluster) -> bool {
        let selects = |selector: &PodSelector| selector.matches(&pod.namespace, &pod.labels, cluster);
        match self {
            Self::Avoided(selector) => selects(selector),
            Self::Having(term) => pod.presence.terms.contains(term),
            _ if pod.is_nominated => false,
            Self::Selected(selectors) => selectors.iter().all(selects),
            // To kube-scheduler an empty selector counts no pod here, although it matches them all.
            Self::Spread(Spread { pods, .. }, _) => {
                !pod.is_leaving
                    && pods.labels.as_ref().is_some_and(|labels| !labels.0.is_empty())
                    && selects(pods)
            }
        }
    }

    fn includes(&self, node: &Node) -> bool {
        let Self::Spread(spread, template) = self else { return true };
        let mut alike = template.spread.iter().filter(|other| other.is_required == spread.is_required);
        alike.all(|other| node.labels.contains_key(&other.topology_key))
            && (!spread.honours_affinity || template.selects(node))
            && (!spread.honours_taints || template.tolerates_all(node.taints.iter()))
    }
}

impl Counts {
    fn new(subject: &Subject, topology_key: &Name, cluster: &Cluster) -> Self {
        let (mut domain_of, mut domains) = (vec![NOWHERE; cluster.id_limit()], HashMap::default());
        for (id, node) in cluster.nodes().filter(|(_, node)| subject.includes(node)) {
            if let Some(value) = node.labels.get(topology_key) {
                let next = domains.len() as u32;
                domain_of[id] = *domains.entry(value).or_insert(next);
            }
        }
        let mut counts = Self {
            version: cluster.pod_version(),
            domain_of: domain_of.into(),
            domains: domains.len(),
            pods: HashMap::default(),
            tally: [(0, domains.len())].into(),
        };
        let counted =
            cluster.occupants().filter(|it| it.pod.as_ref().is_some_and(|pod| subject.counts(pod, cluster)));
        counted.filter_map(|occupant| cluster.id(&occupant.node)).for_each(|id| counts.add(id, 1));
        counts
    }

    fn add(&mut self, id: NodeId, step: i8) {
        let Some(domain) = self.domain(id) else { return };
        let before = self.pods.remove(&domain).unwrap_or(0);
        let after = before.saturating_add_signed(step.into());
        self.pods.extend((after > 0).then_some((domain, after)));
        *self.tally.entry(after).or_default() += 1;
        match self.tally.get_mut(&before) {
            Some(1) => _ = self.tally.remove(&before),
            Some(domains) => *domains -= 1,
            None => {}
        }
    }

    #[inline]
    fn domain(&self, id: NodeId) -> Option<u32> {
        self.domain_of.get(id).copied().filter(|&domain| domain != NOWHERE)
    }

    /// In the node's domain. `None` if it is in none.
    #[inline]
    pub(crate) fn at(&self, id: NodeId) -> Option<u32> {
        Some(self.pods.get(&self.domain(id)?).copied().unwrap_or(0))
    }

    pub(crate) fn domains(&self) -> usize {
        self.domains
    }

    pub(crate) fn least(&self) -> u32 {
        self.tally.keys().next().copied().unwrap_or(0)
    }

    pub(crate) fn is_zero(&self) -> bool {
        self.pods.is_empty()
    }
}
