//! Keeps a gang inside one domain of its required topology.

use hashlink::LinkedHashMap;
use ullage_model::{Cluster, Name, Unit};

use crate::{Domain, Refusal, UnitPlugin, gang, topology::Topology};

/// How many distinct lists of topology keys are kept ready.
const MAX_TOPOLOGIES: usize = 16;

#[derive(Default)]
pub(crate) struct JobLevelAffinity {
    /// Least recently used first.
    topologies: LinkedHashMap<Vec<Name>, Topology>,
}

impl UnitPlugin for JobLevelAffinity {
    /// Offers the domains whose free sums could hold the gang, tightest first.
    fn group(&mut self, unit: &Unit, cluster: &Cluster, within: Domain) -> Result<Vec<Domain>, Refusal> {
        let keys = &unit.required_topology;
        if keys.is_empty() {
            return Ok(vec![within]);
        }
        if self.topologies.to_back(keys).is_none() && self.topologies.len() >= MAX_TOPOLOGIES {
            self.topologies.pop_front();
        }
        let topology = self.topologies.entry(keys.clone()).or_insert_with(|| Topology::new(keys.clone()));
        topology.catch_up(cluster);

        let candidates = match anchored_domain(unit, cluster, topology)? {
            Some(index) => index..index + 1,
            None => 0..topology.len(),
        };
        let need = gang::least_need(unit);
        // The share of a domain's scarcest resource that the gang would take. Above 1 it cannot fit.
        let mut tightness = |index| {
            let shares =
                need.iter().map(|(name, amount)| amount as f64 / topology.free(index, name, cluster) as f64);
            shares.fold(0.0, f64::max)
        };
        let mut ranked: Vec<(f64, usize)> = candidates.map(|index| (tightness(index), index)).collect();
        let Some(&nearest) = ranked.iter().min_by(|a, b| a.0.total_cmp(&b.0)) else {
            return Err(Refusal::NoFit(format!("no node has the labels {}", keys.join(", "))));
        };
        ranked.retain(|&(tightness, _)| tightness <= 1.0);
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        if ranked.is_empty() {
            // Trying it fails, and so tells the user how near the gang came.
            ranked.push(nearest);
        }
        let domain = |(_, index)| {
            let (name, nodes) = topology.domain(index);
            Domain { name: name.clone(), ..within.narrowed_to(nodes) }
        };
        Ok(ranked.into_iter().map(domain).collect())
    }
}

/// The domain that already holds members of the gang.
fn anchored_domain(unit: &Unit, cluster: &Cluster, topology: &Topology) -> Result<Option<usize>, Refusal> {
    let anchors =
        unit.anchors.iter().filter_map(|name| cluster.id(name)).filter(|&id| cluster.node(id).is_some());
    let mut domains = anchors.map(|id| topology.domain_of(id));
    match domains.next() {
        None => Ok(None),
        Some(Some(first)) if domains.all(|domain| domain == Some(first)) => Ok(Some(first)),
        Some(_) => Err(Refusal::Refused(format!(
            "the members already placed are not in one domain of {}",
            unit.required_topology.join(", ")
        ))),
    }
}
