//! Queueing hints: which classes of unschedulable units a cluster event may help, other than by freeing capacity.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use ullage_model::{Cluster, LabelIndex, Labels, Name, PodSelector, SelectorIndex, Unit, devices::PodClaims};

use super::{
    classes::{ClassId, Failure},
    demand::selectors,
    ordinals::{numbered_pod, reads_ordinal},
};
use crate::cluster_state::events::ClusterEvent;

/// A kind of event, with what it is about. [`Subscription::of`] says which classes each may help.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum EventKind {
    Label(Name),
    AnyLabel,
    Taints,
    Volume,
    Claim(Name),
    AnyClaim,
    /// With whether they are network-attached.
    DevicesFreed(bool),
    Namespace,
    Budget,
    /// Anti-affinity that may select some pods of a class, and not its example.
    Ordinal,
}

/// A unit that requests reclaimed resources waits as `InsufficientReclaimed` if some node passes its static filters,
/// and else as `Unschedulable`. Autoscalers act on the difference, so it is woken even while it cannot fit.
pub(super) fn asks_for_reclaimed(unit: &Unit) -> bool {
    unit.members.iter().any(|member| member.spec().requests.any_reclaimed())
}

/// The events that may help one class.
#[derive(Debug, Default)]
pub(super) struct Subscription {
    kinds: BTreeSet<EventKind>,
    /// The pods that its constraints select.
    selectors: Vec<PodSelector>,
    /// The class's own pods, which other pods' affinity terms may select.
    pods: Vec<(Name, Arc<Labels>)>,
}

impl Subscription {
    pub(super) fn of(unit: &Unit, failure: &Failure, cluster: &Cluster) -> Self {
        let mut subscription = Self::default();
        if failure.is_cacheable || failure.wait.wake_on_peers {
            subscription.add_inter_pod(unit, cluster);
        }
        if !failure.is_cacheable {
            if failure.wait.wake_on_topology {
                subscription.kinds.extend([EventKind::AnyLabel, EventKind::Taints]);
            }
            if failure.wait.wake_on_peers {
                subscription.kinds.insert(EventKind::Budget);
                if unit.members.iter().any(|member| !member.claims.is_empty()) {
                    subscription.kinds.extend([EventKind::Volume, EventKind::AnyClaim]);
                }
            }
        } else if !unit.anchors.is_empty() {
            // A node that joins a domain is freed capacity there. But if a node with members changes its domain,
            // the whole gang's domain changes.
            subscription.kinds.extend(unit.affinity.required_topology.iter().cloned().map(EventKind::Label));
        }
        for needs in
            unit.members.chunk_by(|a, b| a.labels == b.labels).filter_map(|it| PodClaims::of(&it[0].labels))
        {
            subscription
                .kinds
                .extend(needs.claims.into_iter().filter_map(|(_, key)| key).map(EventKind::Claim));
            // A node's own devices are freed capacity there, which helps elsewhere only through a queue's limit.
            subscription.kinds.extend([true, !failure.wait.wake_on_peers].map(EventKind::DevicesFreed));
        }
        // The same holds for a subgroup's domain.
        if unit.has_subgroup_topology() {
            subscription.kinds.insert(EventKind::AnyLabel);
        }
        if failure.is_cacheable && asks_for_reclaimed(unit) {
            subscription.kinds.insert(EventKind::Taints);
            if unit.members.iter().any(|member| member.spec().selects_nodes()) {
                subscription.kinds.insert(EventKind::AnyLabel);
            }
        }
        subscription
    }

    fn add_inter_pod(&mut self, unit: &Unit, cluster: &Cluster) {
        self.kinds.insert(EventKind::Namespace);
        if numbered_pod(unit).is_some() {
            self.kinds.insert(EventKind::Ordinal);
        }
        let mut seen = foldhash::HashSet::default();
        for member in &unit.members {
            for claim in &member.claims {
                self.kinds.insert(EventKind::Claim(claim.mount.claim.clone()));
                if claim.request().is_some() {
                    self.kinds.insert(EventKind::Volume);
                }
            }
            let spec = member.spec();
            if seen.insert((Arc::as_ptr(spec), &member.labels)) {
                self.pods.push((unit.namespace.clone(), member.labels.clone()));
                let theirs = cluster.terms_about(&unit.namespace, &member.labels).map(|term| &**term);
                for term in spec.affinity_terms().iter().chain(theirs) {
                    if term.is_required() {
                        self.kinds.insert(EventKind::Label(term.topology_key.clone()));
                    }
                }
            }
            // Which nodes count for a spread constraint may depend on any label, and on taints.
            for spread in spec.spread.iter().filter(|spread| spread.is_required) {
                self.kinds.insert(if spec.selects_nodes() {
                    EventKind::AnyLabel
                } else {
                    EventKind::Label(spread.topology_key.clone())
                });
                if spread.honours_taints {
                    self.kinds.insert(EventKind::Taints);
                }
            }
        }
        let distinct: foldhash::HashSet<_> = unit.members.iter().flat_map(selectors).collect();
        self.selectors = distinct.into_iter().cloned().collect();
    }
}

#[derive(Debug, Default)]
pub(super) struct Hints {
    of_class: HashMap<ClassId, Subscription>,
    by_kind: HashMap<EventKind, BTreeSet<ClassId>>,
    by_selector: SelectorIndex<ClassId>,
    by_label: LabelIndex<ClassId>,
}

impl Hints {
    /// Replaces the class's subscription.
    pub(super) fn set(&mut self, class: ClassId, subscription: Subscription) {
        self.remove(class);
        for kind in &subscription.kinds {
            self.by_kind.entry(kind.clone()).or_default().insert(class);
        }
        for selector in &subscription.selectors {
            self.by_selector.insert(selector, &class);
        }
        for (namespace, labels) in &subscription.pods {
            self.by_label.insert(namespace, labels, &class);
        }
        self.of_class.insert(class, subscription);
    }

    pub(super) fn remove(&mut self, class: ClassId) {
        let Some(subscription) = self.of_class.remove(&class) else { return };
        for kind in &subscription.kinds {
            if self.by_kind.get_mut(kind).is_some_and(|all| all.remove(&class) && all.is_empty()) {
                self.by_kind.remove(kind);
            }
        }
        for selector in &subscription.selectors {
            self.by_selector.remove(selector, &class);
        }
        for (namespace, labels) in &subscription.pods {
            self.by_label.remove(namespace, labels, &class);
        }
    }

    /// The classes that the event may help, with repeats.
    pub(super) fn in_event(&self, event: &ClusterEvent, cluster: &Cluster) -> Vec<ClassId> {
        let kinds = match event {
            ClusterEvent::Label(key) => vec![EventKind::Label(key.clone()), EventKind::AnyLabel],
            ClusterEvent::Claim(key) => vec![EventKind::Claim(key.clone()), EventKind::AnyClaim],
            ClusterEvent::DevicesFreed { is_network_attached } => {
                vec![EventKind::DevicesFreed(*is_network_attached)]
            }
            ClusterEvent::Taints => vec![EventKind::Taints],
            ClusterEvent::Volume => vec![EventKind::Volume],
            ClusterEvent::Namespace => vec![EventKind::Namespace],
            ClusterEvent::Budget => vec![EventKind::Budget],
            ClusterEvent::Pod(_, pod) => return self.in_pod(pod, cluster),
            ClusterEvent::Freed(_)
            | ClusterEvent::AllocatableIncreased
            | ClusterEvent::Preemptible(_)
            | ClusterEvent::Shares
            | ClusterEvent::Queues
            | ClusterEvent::NodeChanged(_) => Vec::new(),
        };
        kinds.iter().filter_map(|kind| self.by_kind.get(kind)).flatten().copied().collect()
    }

    fn in_pod(&self, pod: &ullage_model::PodInfo, cluster: &Cluster) -> Vec<ClassId> {
        let mut classes = Vec::new();
        for class in self.by_selector.candidates(&pod.namespace, &pod.labels) {
            let mut selectors = self.of_class.get(class).into_iter().flat_map(|it| &it.selectors);
            if selectors.any(|it| it.matches(&pod.namespace, &pod.labels, cluster)) {
                classes.push(*class);
            }
        }
        for term in pod.affinity_terms().iter().filter(|term| term.is_required_anti_affinity()) {
            if reads_ordinal(&term.pods) {
                classes.extend(self.by_kind.get(&EventKind::Ordinal).into_iter().flatten());
            }
            for class in self.by_label.candidates(&term.pods) {
                let mut pods = self.of_class.get(class).into_iter().flat_map(|it| &it.pods);
                if pods.any(|(namespace, labels)| term.pods.matches(namespace, labels, cluster)) {
                    classes.push(*class);
                }
            }
        }
        classes
    }
}
