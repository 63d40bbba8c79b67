//! Required anti-affinity and spread, where each rule selects just the pods that have its own pod's labels.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{Finding, NodeUsage};
use crate::error::Error;

type Labels = BTreeMap<String, String>;

/// The rules of each set of pods that have the same labels, by those labels.
pub(super) struct Peers<'a>(BTreeMap<&'a Labels, Vec<Rule<'a>>>);

struct Rule<'a> {
    first_pod: String,
    key: &'a str,
    /// `None` for an anti-affinity.
    max_skew: Option<usize>,
    /// The number of pods in each domain. For a spread, empty domains are listed too.
    counts: BTreeMap<String, usize>,
}

impl<'a> Peers<'a> {
    pub(super) fn new(usages: &BTreeMap<String, NodeUsage>, pods: &'a [Pod]) -> Result<Self, Error> {
        let mut by_labels = BTreeMap::new();
        for pod in pods {
            if !by_labels.contains_key(pod.labels()) {
                by_labels.insert(pod.labels(), rules(pod, usages)?);
            }
            let usage = pod.spec.as_ref().and_then(|spec| usages.get(spec.node_name.as_ref()?));
            let (Some(usage), Some(rules)) = (usage, by_labels.get_mut(pod.labels())) else { continue };
            for rule in rules {
                if let Some(domain) = usage.labels.get(rule.key) {
                    *rule.counts.entry(domain.clone()).or_default() += 1;
                }
            }
        }
        Ok(Self(by_labels))
    }

    pub(super) fn findings(&self) -> impl Iterator<Item = Finding> {
        self.0.values().flatten().filter_map(|rule| {
            let (domain, &most) = rule.counts.iter().max_by_key(|(_, count)| **count)?;
            let pod = rule.first_pod.clone();
            let skew = most - rule.least();
            match rule.max_skew {
                None => (most > 1).then(|| Finding::Together { pod, domain: domain.clone(), pods: most }),
                Some(max_skew) => {
                    (skew > max_skew).then(|| Finding::Skewed { pod, key: rule.key.into(), skew })
                }
            }
        })
    }

    /// Whether the rules allow one more such pod on the node.
    pub(super) fn allow(&self, pod: &Pod, usage: &NodeUsage) -> bool {
        self.0.get(pod.labels()).into_iter().flatten().all(|rule| {
            let count = usage.labels.get(rule.key).and_then(|domain| rule.counts.get(domain));
            rule.max_skew.map_or(count.is_none(), |max_skew| {
                count.is_some_and(|count| count - rule.least() < max_skew)
            })
        })
    }
}

impl Rule<'_> {
    fn least(&self) -> usize {
        self.counts.values().copied().min().unwrap_or(0)
    }
}

fn rules<'a>(pod: &'a Pod, usages: &BTreeMap<String, NodeUsage>) -> Result<Vec<Rule<'a>>, Error> {
    let Some(spec) = &pod.spec else { return Ok(Vec::new()) };
    let anti_affinity = spec.affinity.iter().flat_map(|it| &it.pod_anti_affinity);
    let anti_affinity =
        anti_affinity.flat_map(|it| &it.required_during_scheduling_ignored_during_execution).flatten();
    let spread = spec
        .topology_spread_constraints
        .iter()
        .flatten()
        .filter(|it| it.when_unsatisfiable == "DoNotSchedule");
    let anti_affinity = anti_affinity.map(|it| (&it.label_selector, &it.topology_key, None));
    let all = anti_affinity
        .chain(spread.map(|it| (&it.label_selector, &it.topology_key, usize::try_from(it.max_skew).ok())));
    all.map(|(selector, key, max_skew)| {
        if selector.as_ref().and_then(|it| it.match_labels.as_ref()) != Some(pod.labels()) {
            let cause = "it has a rule about pods with other labels".into();
            return Err(Error::Unauditable { object: format!("pod {}", pod.name_any()), cause });
        }
        let mut counts = BTreeMap::new();
        if max_skew.is_some() {
            for domain in usages.values().filter_map(|usage| usage.labels.get(key)) {
                counts.insert(domain.clone(), 0);
            }
        }
        Ok(Rule { first_pod: pod.name_any(), key, max_skew, counts })
    })
    .collect()
}
