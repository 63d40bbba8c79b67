//! The rules for gangs whose members are all alike and share one topology key, or none.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{Finding, NodeUsage, PodRequirements};
use crate::error::Error;

pub(crate) const GROUP: &str = "ullage.dev/group";

pub(super) fn findings(usages: &BTreeMap<String, NodeUsage>, pods: &[Pod]) -> Result<Vec<Finding>, Error> {
    let mut gangs = BTreeMap::<_, Vec<_>>::new();
    for pod in pods {
        if let Some(name) = pod.annotations().get(GROUP) {
            gangs.entry(name.clone()).or_default().push(pod);
        }
    }
    let mut findings = Vec::new();
    for (gang, members) in gangs {
        let annotation = |key| members[0].annotations().get(key);
        let minimum = annotation("ullage.dev/min-member").and_then(|text| text.parse::<usize>().ok());
        let minimum = minimum.ok_or_else(|| Error::Unauditable {
            object: format!("gang {gang}"),
            cause: "it has no minimum".into(),
        })?;
        let domain_of = |usage: &NodeUsage| {
            annotation("ullage.dev/required-topology")
                .map_or(Some(String::new()), |key| usage.labels.get(key).cloned())
        };
        let nodes: Vec<_> =
            members.iter().filter_map(|pod| usages.get(pod.spec.as_ref()?.node_name.as_ref()?)).collect();
        let bound = nodes.len();
        let domains = BTreeSet::from_iter(nodes.into_iter().map(domain_of));
        if (1..minimum).contains(&bound) {
            findings.push(Finding::PartBound { gang: gang.clone(), bound, minimum });
        }
        if domains.len() > 1 || domains.contains(&None) {
            findings.push(Finding::Split { gang: gang.clone() });
        }

        let needed = minimum.saturating_sub(bound).max(1);
        let requirements = PodRequirements::new(members[0])?;
        let mut fitting = BTreeMap::<_, usize>::new();
        for usage in usages.values().filter(|usage| domains.is_empty() || domains.contains(&domain_of(usage)))
        {
            if let Some(domain) = domain_of(usage) {
                *fitting.entry(domain).or_default() += usage.count_fitting(&requirements, needed);
            }
        }
        if let Some((domain, _)) =
            fitting.into_iter().find(|&(_, fitting)| fitting.min(members.len() - bound) >= needed)
        {
            findings.push(Finding::GangWouldFit { gang, domain });
        }
    }
    Ok(findings)
}
