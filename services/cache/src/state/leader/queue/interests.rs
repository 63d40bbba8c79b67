//! Which classes of unschedulable units an event may help, other than by freeing capacity.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use ullage_model::{AffinityKind, Cluster, LabelIndex, Labels, Name, PodSelector, SelectorIndex, Unit};

use super::{
    classes::{ClassId, Failure},
    demand::selectors,
    ordinals::{numbered_pod, reads_ordinal},
};
use crate::state::events::ClusterEvent;

/// A kind of event, with what it is about.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Topic {
    Label(Name),
    AnyLabel,
    Taints,
    Volume,
    Claim(Name),
    AnyClaim,
    Namespace,
    Budget,
    /// Anti-affinity that may select some pods of a class, and not its example.
    Ordinal,
}

/// Such a unit's reason says whether any node admits it. Autoscalers act on that, so it is kept right even while
/// the unit cannot fit.
pub(super) fn asks_for_reclaimed(unit: &Unit) -> bool {
    unit.members.iter().any(|member| member.template.requests.any_reclaimed())
}

/// What one class is interested in.
#[derive(Default)]
pub(super) struct Interest {
    topics: BTreeSet<Topic>,
    /// The pods that its rules are about.
    selectors: Vec<PodSelector>,
    /// Its own pods, which other pods' rules may be about.
    pods: Vec<(Name, Arc<Labels>)>,
}

impl Interest {
    pub(super) fn of(unit: &Unit, failure: &Failure, cluster: &Cluster) -> Self {
        let mut interest = Self::default();
        if failure.is_conclusive || failure.wait.wake_on_peers {
            interest.add_peers(unit, cluster);
        }
        if !failure.is_conclusive {
            if failure.wait.wake_on_topology {
                interest.topics.extend([Topic::AnyLabel, Topic::Taints]);
            }
            if failure.wait.wake_on_peers {
                interest.topics.insert(Topic::Budget);
                if unit.members.iter().any(|member| !member.claims.is_empty()) {
                    interest.topics.extend([Topic::Volume, Topic::AnyClaim]);
                }
            }
        } else if !unit.anchors.is_empty() {
            // A node that joins a domain is freed capacity there. But an anchor takes the whole gang with it.
            interest.topics.extend(unit.affinity.required_topology.iter().cloned().map(Topic::Label));
        }
        if failure.is_conclusive && asks_for_reclaimed(unit) {
            interest.topics.insert(Topic::Taints);
            if unit.members.iter().any(|member| member.template.selects_nodes()) {
                interest.topics.insert(Topic::AnyLabel);
            }
        }
        interest
    }

    fn add_peers(&mut self, unit: &Unit, cluster: &Cluster) {
        self.topics.insert(Topic::Namespace);
        self.topics.extend(numbered_pod(unit).map(|_| Topic::Ordinal));
        let mut seen = foldhash::HashSet::default();
        for member in &unit.members {
            for claim in &member.claims {
                self.topics.insert(Topic::Claim(claim.mount.claim.clone()));
                if claim.wanted.is_some() {
                    self.topics.insert(Topic::Volume);
                }
            }
            let template = &member.template;
            if seen.insert((Arc::as_ptr(template), &member.labels)) {
                self.pods.push((unit.namespace.clone(), member.labels.clone()));
                let theirs = cluster.terms_about(&unit.namespace, &member.labels).map(|term| &**term);
                for term in template.presence.terms.iter().chain(theirs) {
                    if !matches!(term.bond, AffinityKind::Preferred(_)) {
                        self.topics.insert(Topic::Label(term.topology_key.clone()));
                    }
                }
            }
            // Which nodes count for a spread constraint may depend on any label, and on taints.
            for spread in template.spread.iter().filter(|spread| spread.is_required) {
                self.topics.insert(if template.selects_nodes() {
                    Topic::AnyLabel
                } else {
                    Topic::Label(spread.topology_key.clone())
                });
                if spread.honours_taints {
                    self.topics.insert(Topic::Taints);
                }
            }
        }
        let distinct: foldhash::HashSet<_> = unit.members.iter().flat_map(selectors).collect();
        self.selectors = distinct.into_iter().cloned().collect();
    }
}

#[derive(Default)]
pub(super) struct Interests {
    of_class: HashMap<ClassId, Interest>,
    by_topic: HashMap<Topic, BTreeSet<ClassId>>,
    by_selector: SelectorIndex<ClassId>,
    by_label: LabelIndex<ClassId>,
}

impl Interests {
    /// Replaces what the class was interested in.
    pub(super) fn set(&mut self, class: ClassId, interest: Interest) {
        self.remove(class);
        for topic in &interest.topics {
            self.by_topic.entry(topic.clone()).or_default().insert(class);
        }
        for selector in &interest.selectors {
            self.by_selector.insert(selector, &class);
        }
        for (namespace, labels) in &interest.pods {
            self.by_label.insert(namespace, labels, &class);
        }
        self.of_class.insert(class, interest);
    }

    pub(super) fn remove(&mut self, class: ClassId) {
        let Some(interest) = self.of_class.remove(&class) else { return };
        for topic in &interest.topics {
            if self.by_topic.get_mut(topic).is_some_and(|all| all.remove(&class) && all.is_empty()) {
                self.by_topic.remove(topic);
            }
        }
        for selector in &interest.selectors {
            self.by_selector.remove(selector, &class);
        }
        for (namespace, labels) in &interest.pods {
            self.by_label.remove(namespace, labels, &class);
        }
    }

    /// The classes that the event may help, with repeats.
    pub(super) fn in_event(&self, event: &ClusterEvent, cluster: &Cluster) -> Vec<ClassId> {
        let topics = match event {
            ClusterEvent::Label(key) => vec![Topic::Label(key.clone()), Topic::AnyLabel],
            ClusterEvent::Claim(key) => vec![Topic::Claim(key.clone()), Topic::AnyClaim],
            ClusterEvent::Taints => vec![Topic::Taints],
            ClusterEvent::Volume => vec![Topic::Volume],
            ClusterEvent::Namespace => vec![Topic::Namespace],
            ClusterEvent::Budget => vec![Topic::Budget],
            ClusterEvent::Pod(_, pod) => return self.in_pod(pod, cluster),
            ClusterEvent::Freed(_)
            | ClusterEvent::Lasting
            | ClusterEvent::Preemptible(_)
            | ClusterEvent::NodeChanged(_) => Vec::new(),
        };
        topics.iter().filter_map(|topic| self.by_topic.get(topic)).flatten().copied().collect()
    }

    fn in_pod(&self, pod: &ullage_model::PodInfo, cluster: &Cluster) -> Vec<ClassId> {
        let mut classes = Vec::new();
        for class in self.by_selector.candidates(&pod.namespace, &pod.labels) {
            let mut selectors = self.of_class.get(class).into_iter().flat_map(|it| &it.selectors);
            if selectors.any(|it| it.matches(&pod.namespace, &pod.labels, cluster)) {
                classes.push(*class);
            }
        }
        for term in pod.presence.terms.iter().filter(|term| term.bond == AffinityKind::Apart) {
            if reads_ordinal(&term.pods) {
                classes.extend(self.by_topic.get(&Topic::Ordinal).into_iter().flatten());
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

    #[cfg(test)]
    pub(super) fn entries(&self) -> usize {
        let indexes = [self.by_selector.is_empty(), self.by_label.is_empty()];
        self.of_class.len() + self.by_topic.len() + indexes.iter().filter(|&&is_empty| !is_empty).count()
    }
}
