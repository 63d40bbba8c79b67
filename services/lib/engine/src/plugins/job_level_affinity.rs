//! Keeps a gang to its node selector and inside one required domain, and as close together as it prefers.

use std::{cmp::Ordering, ops::Range, sync::Arc};

use hashlink::LruCache;
use serde::Deserialize;
use ullage_model::{
    Cluster, Dimension, NodeId, SortResource, Unit,
    resources::{CPU, MEMORY, RECLAIMED_MEMORY, RECLAIMED_MILLICPU},
};

use crate::{
    Domain, Key, Policy, Refusal, UnitPlugin,
    domain::named,
    gang,
    topology::{Keys, Topology},
};

/// How many distinct lists of topology keys have their topology cached.
const MAX_TOPOLOGIES: usize = 16;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Arguments {
    /// What a sort rule means by `GPU`.
    gpu_resource: Key,
}

impl Default for Arguments {
    fn default() -> Self {
        Self { gpu_resource: Key(Policy::GPU_RESOURCE.into()) }
    }
}

pub(crate) struct JobLevelAffinity {
    arguments: Arguments,
    topologies: LruCache<Keys, Topology>,
}

impl JobLevelAffinity {
    pub(crate) fn new(arguments: Arguments) -> Self {
        Self { arguments, topologies: LruCache::new(MAX_TOPOLOGIES) }
    }
}

impl UnitPlugin for JobLevelAffinity {
    fn locate(&mut self, unit: &Unit, cluster: &Cluster, located: Domain) -> Result<Domain, Refusal> {
        let Some(selector) = &unit.affinity.node_selector else { return Ok(located) };
        let selected = located.filtered(cluster, |node| selector.matches(node));
        if selected.is_empty() {
            return Err(Refusal::NoFit("no node matches the group's node selector".into()));
        }
        Ok(selected)
    }

    /// Offers the deepest level of domains first, and the required ones last.
    fn group(&mut self, unit: &Unit, cluster: &Cluster, within: Domain) -> Result<Vec<Domain>, Refusal> {
        if !unit.affinity.has_topology() {
            return Ok(vec![within]);
        }
        let keys = (unit.affinity.required_topology.clone(), unit.affinity.preferred_topology.clone());

        let whole = self.topologies.entry(keys.clone()).or_insert_with(Topology::default);
        whole.catch_up(&keys, cluster);
        let mut narrowed = within.nodes.as_ref().map(|nodes| whole.narrowed_to(nodes));
        domains_for(
            unit,
            narrowed.as_mut().unwrap_or(whole),
            &within,
            &self.arguments.gpu_resource.0,
            cluster,
        )
    }
}

/// The parts of `topology`, which has the unit's keys and the nodes of `within`, in the order to try them.
pub(crate) fn domains_for(
    unit: &Unit,
    topology: &mut Topology,
    within: &Domain,
    gpu_resource: &str,
    cluster: &Cluster,
) -> Result<Vec<Domain>, Refusal> {
    let view = UnitTopology::new(topology, unit, gpu_resource, cluster);
    let required = &unit.affinity.required_topology;
    if view.placed_nodes > 0 && !view.topology.roots().any(|root| view.has_every_placed_member(root)) {
        return Err(Refusal::not_in_one_domain(required));
    }
    let domain = |index: usize| {
        let part = &view.topology.parts()[index];
        let load = view.summaries[index].load;
        let mut subdomains = Vec::new();
        if load <= 1.0 && !part.children.is_empty() {
            view.add_subdomains(index, &mut subdomains);
        }
        Domain {
            name: within.name_of_part(&part.name),
            nodes: Some(part.nodes.clone()),
            circles: subdomains,
            load,
        }
    };
    let domains: Vec<_> = view.levels().into_iter().rev().flatten().map(domain).collect();
    if !domains.is_empty() {
        return Ok(domains);
    }
    Err(if view.placed_nodes > 0 {
        Refusal::NoFit("no node that the group may use is in its domain".into())
    } else if required.is_empty() {
        Refusal::NoFit("there are no nodes".into())
    } else {
        Refusal::no_domain(required)
    })
}

/// A topology as one unit sees it.
struct UnitTopology<'a> {
    topology: &'a Topology,
    /// By part.
    summaries: Vec<PartSummary>,
    /// How many nodes already have members of the gang.
    placed_nodes: usize,
    has_sort_rules: bool,
}

/// What one part of the topology means for the unit.
struct PartSummary {
    /// How many of its nodes already have members of the gang.
    placed_nodes: usize,
    /// One sum for each sort rule, signed so that the least comes first.
    sums: Vec<i64>,
    /// The share of the part's scarcest resource that the gang would take.
    load: f64,
}

impl<'a> UnitTopology<'a> {
    fn new(topology: &'a mut Topology, unit: &Unit, gpu_resource: &str, cluster: &Cluster) -> Self {
        let requests = gang::least_requests(unit);
        let rules = &unit.affinity.sort_rules;
        let is_reclaimed = unit.members.iter().all(|member| member.spec().requests.any_reclaimed());
        let name_of = |resource| match (resource, is_reclaimed) {
            (SortResource::Cpu, false) => CPU,
            (SortResource::Cpu, true) => RECLAIMED_MILLICPU,
            (SortResource::Memory, false) => MEMORY,
            (SortResource::Memory, true) => RECLAIMED_MEMORY,
            (SortResource::Gpu, _) => gpu_resource,
        };
        let parts = 0..topology.parts().len();
        let summary = |index| {
            let mut sum = |name: &str, dimension| topology.sum(index, name, dimension, cluster);
            let shares =
                requests.iter().map(|(name, amount)| amount as f64 / sum(name, Dimension::Available) as f64);
            let load = shares.fold(0.0, f64::max);
            let sums = rules.iter().map(|rule| {
                sum(name_of(rule.resource), rule.dimension) * if rule.descending { -1 } else { 1 }
            });
            PartSummary { placed_nodes: 0, sums: sums.collect(), load }
        };
        let mut summaries: Vec<_> = parts.map(summary).collect();
        let placed_nodes = named(unit.anchors.iter(), cluster);
        for index in placed_nodes.iter().flat_map(|&id| topology.path(id)) {
            summaries[index].placed_nodes += 1;
        }
        Self { topology, summaries, placed_nodes: placed_nodes.len(), has_sort_rules: !rules.is_empty() }
    }

    fn has_every_placed_member(&self, index: usize) -> bool {
        self.summaries[index].placed_nodes == self.placed_nodes
    }

    /// The parts to try, from the roots down. Sort rules order siblings, and without any the fullest comes first.
    fn levels(&self) -> Vec<Vec<usize>> {
        let fullest_first =
            |a: &PartSummary, b: &PartSummary| a.sums.cmp(&b.sums).then(b.load.total_cmp(&a.load));
        let candidates = |siblings| {
            self.sorted(siblings, fullest_first).filter(|&part| self.has_every_placed_member(part))
        };
        let mut levels = Vec::new();
        let mut level = Vec::from_iter(candidates(self.topology.roots()));
        while !level.is_empty() {
            let below =
                level.iter().flat_map(|&parent| candidates(self.topology.parts()[parent].children.clone()));
            let mut below = Vec::from_iter(below);
            if !self.has_sort_rules {
                below.sort_by(|&a, &b| fullest_first(&self.summaries[a], &self.summaries[b]));
            }
            levels.push(std::mem::replace(&mut level, below));
        }
        levels
    }

    /// A gang that spans children starts where its members are, or else in the emptiest child, so that it spans few.
    fn add_subdomains(&self, index: usize, subdomains: &mut Vec<Arc<[NodeId]>>) {
        let parts = self.topology.parts();
        let part = &parts[index];
        if parts[part.children.clone()].iter().map(|child| child.nodes.len()).sum::<usize>()
            < part.nodes.len()
        {
            subdomains.push(part.nodes.clone());
            return;
        }
        let order = |a: &PartSummary, b: &PartSummary| {
            b.placed_nodes
                .cmp(&a.placed_nodes)
                .then_with(|| a.sums.cmp(&b.sums))
                .then(a.load.total_cmp(&b.load))
        };
        for child in self.sorted(part.children.clone(), order) {
            self.add_subdomains(child, subdomains);
        }
    }

    /// Those of `siblings` that have nodes.
    fn sorted(
        &self,
        siblings: Range<usize>,
        order: fn(&PartSummary, &PartSummary) -> Ordering,
    ) -> std::vec::IntoIter<usize> {
        let mut parts: Vec<_> =
            siblings.filter(|&index| !self.topology.parts()[index].nodes.is_empty()).collect();
        parts.sort_by(|&a, &b| order(&self.summaries[a], &self.summaries[b]));
        parts.into_iter()
    }
}
