//! Required anti-affinity and spread, where each rule selects just the pods that have its own pod's labels.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{Finding, NodeUsage};
use crate::error::Error;

type Labels = BTreeMap<String, String>;

/// The rules of each family, by its labels.
pub(super) struct Peers<'a>(BTreeMap<&'a Labels, Vec<Rule<'a>>>);

struct Rule<'a> {
    first_pod: String,
    key: &'a str,
    /// Without one, it is an anti-affinity.
    max_skew: Option<usize>,
    /// By domain. For a spread, empty ones are listed too.
    counts: BTreeMap<String, usize>,
}

impl<'a> Peers<'a> {
    pub(super) fn new(usages: &BTreeMap<String, NodeUsage>, pods: &'a [Pod]) -> Result<Self, Error> {
        let mut families = BTreeMap::new();
        for pod in pods {
            if !families.contains_key(pod.labels()) {
                families.insert(pod.labels(), rules(pod, usages)?);
            }
            let usage = pod.spec.as_ref().and_then(|spec| usages.get(spec.node_name.as_ref()?));
            for (usage, rules) in usage.into_iter().zip(families.get_mut(pod.labels())) {
                for rule in rules {
                    usage
                        .labels
                        .get(rule.key)
                        .into_iter()
                        .for_each(|it| *rule.counts.entry(it.clone()).or_default() += 1);
                }
            }
        }
        Ok(Self(families))
    }

    pub(super) fn findings(&self) -> impl Iterator<Item = Finding> {
        self.0.values().flatten().filter_map(|rule| {
            let ((domain, &most), pod) =
                (rule.counts.iter().max_by_key(|(_, count)| **count)?, rule.first_pod.clone());
            let skew = most - rule.least();
            match rule.max_skew {
                None => (most > 1).then(|| Finding::Together { pod, domain: domain.clone(), pods: most }),
                Some(max_skew) => {
                    (skew > max_skew).then(|| Finding::Skewed { pod, key: rule.key.into(), skew })
                }
            }
        })
    }

    /// Whether one more such pod could go there.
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
            let (object, cause) =
                (format!("pod {}", pod.name_any()), "it has a rule about unlike pods".into());
            return Err(Error::Unauditable { object, cause });
        }
        let domains =
            usages.values().filter(|_| max_skew.is_some()).filter_map(|usage| usage.labels.get(key));
        let counts = BTreeSet::from_iter(domains).into_iter().map(|domain| (domain.clone(), 0)).collect();
        Ok(Rule { first_pod: pod.name_any(), key, max_skew, counts })
    })
    .collect()
}
