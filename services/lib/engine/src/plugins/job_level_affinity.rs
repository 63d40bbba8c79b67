//! Keeps a gang to its node selector and inside one required domain, and as close together as it prefers.

use std::{cmp::Ordering, ops::Range, sync::Arc};

use hashlink::LinkedHashMap;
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

/// How many distinct lists of topology keys are kept ready.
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
    /// Least recently used first.
    topologies: LinkedHashMap<Keys, Topology>,
}

impl JobLevelAffinity {
    pub(crate) fn new(arguments: Arguments) -> Self {
        Self { arguments, topologies: LinkedHashMap::new() }
    }
}

impl UnitPlugin for JobLevelAffinity {
    fn locate(&mut self, unit: &Unit, cluster: &Cluster, located: Domain) -> Result<Domain, Refusal> {
        let Some(selector) = &unit.affinity.node_selector else { return Ok(located) };
        Some(located.filtered(cluster, |node| selector.matches(node)))
            .filter(|selected| !selected.is_empty())
            .ok_or_else(|| Refusal::NoFit("no node matches the group's node selector".into()))
    }

    /// Offers the deepest level of domains first, and the required ones last.
    fn group(&mut self, unit: &Unit, cluster: &Cluster, within: Domain) -> Result<Vec<Domain>, Refusal> {
        if !unit.affinity.has_topology() {
            return Ok(vec![within]);
        }
        let keys = (unit.affinity.required_topology.clone(), unit.affinity.preferred_topology.clone());
        if self.topologies.to_back(&keys).is_none() && self.topologies.len() >= MAX_TOPOLOGIES {
            self.topologies.pop_front();
        }
        let whole = self.topologies.entry(keys.clone()).or_insert_with(Topology::default);
        whole.catch_up(&keys, cluster);
        let mut narrowed = within.nodes.as_ref().map(|nodes| whole.narrowed_to(nodes));
        let view = UnitTopology::new(narrowed.as_mut().unwrap_or(whole), unit, &self.arguments, cluster);

        let required = keys.0.join(", ");
        if view.anchors > 0 && !view.topology.roots().any(|root| view.holds_every_anchor(root)) {
            return Err(Refusal::Refused(format!(
                "the members already placed are not in one domain of {required}"
            )));
        }
        let domain = |index: usize| {
            let (part, load) = (&view.topology.parts()[index], view.summaries[index].load);
            let mut circles = Vec::new();
            if load <= 1.0 && !part.children.is_empty() {
                view.add_subdomains(index, &mut circles);
            }
            Domain { name: within.name_of_part(&part.name), nodes: Some(part.nodes.clone()), circles, load }
        };
        let domains: Vec<_> = view.levels().into_iter().rev().flatten().map(domain).collect();
        match (domains.is_empty(), view.anchors) {
            (false, _) => Ok(domains),
            (true, 0) if required.is_empty() => Err(Refusal::NoFit("there are no nodes".into())),
            (true, 0) => Err(Refusal::NoFit(format!("no node has the labels {required}"))),
            (true, _) => Err(Refusal::NoFit("no node that the group may use is in its domain".into())),
        }
    }
}

/// A topology as one unit sees it.
struct UnitTopology<'a> {
    topology: &'a Topology,
    /// By part.
    summaries: Vec<PartSummary>,
    anchors: usize,
    has_rules: bool,
}

struct PartSummary {
    anchors: usize,
    /// For each sort rule. The least comes first.
    sums: Vec<i64>,
    /// The share of its scarcest resource that the gang would take.
    load: f64,
}

impl<'a> UnitTopology<'a> {
    fn new(topology: &'a mut Topology, unit: &Unit, arguments: &Arguments, cluster: &Cluster) -> Self {
        let (need, rules) = (gang::least_requests(unit), &unit.affinity.sort_rules);
        let is_reclaimed = unit.members.iter().all(|member| member.spec().requests.any_reclaimed());
        let name_of = |resource| match (resource, is_reclaimed) {
            (SortResource::Cpu, false) => CPU,
            (SortResource::Cpu, true) => RECLAIMED_MILLICPU,
            (SortResource::Memory, false) => MEMORY,
            (SortResource::Memory, true) => RECLAIMED_MEMORY,
            (SortResource::Gpu, _) => &arguments.gpu_resource.0,
        };
        let parts = 0..topology.parts().len();
        let summary = |index| {
            let mut sum = |name: &str, dimension| topology.sum(index, name, dimension, cluster);
            let shares =
                need.iter().map(|(name, amount)| amount as f64 / sum(name, Dimension::Available) as f64);
            let load = shares.fold(0.0, f64::max);
            let sums = rules.iter().map(|rule| {
                sum(name_of(rule.resource), rule.dimension) * if rule.descending { -1 } else { 1 }
            });
            PartSummary { anchors: 0, sums: sums.collect(), load }
        };
        let mut summaries: Vec<_> = parts.map(summary).collect();
        let anchors = named(unit.anchors.iter(), cluster);
        anchors.iter().flat_map(|&id| topology.path(id)).for_each(|index| summaries[index].anchors += 1);
        Self { topology, summaries, anchors: anchors.len(), has_rules: !rules.is_empty() }
    }

    fn holds_every_anchor(&self, index: usize) -> bool {
        self.summaries[index].anchors == self.anchors
    }

    /// The parts to try, from the roots down. Sort rules order siblings, and without any the tightest is first.
    fn levels(&self) -> Vec<Vec<usize>> {
        let tightest = |a: &PartSummary, b: &PartSummary| a.sums.cmp(&b.sums).then(b.load.total_cmp(&a.load));
        let candidates =
            |siblings| self.sorted(siblings, tightest).filter(|&part| self.holds_every_anchor(part));
        let (mut levels, mut level) = (Vec::new(), Vec::from_iter(candidates(self.topology.roots())));
        while !level.is_empty() {
            let below =
                level.iter().flat_map(|&parent| candidates(self.topology.parts()[parent].children.clone()));
            let mut below = Vec::from_iter(below);
            if !self.has_rules {
                below.sort_by(|&a, &b| tightest(&self.summaries[a], &self.summaries[b]));
            }
            levels.push(std::mem::replace(&mut level, below));
        }
        levels
    }

    /// A gang that spans children starts beside its members, or else in the roomiest, so that it spans few.
    fn add_subdomains(&self, index: usize, circles: &mut Vec<Arc<[NodeId]>>) {
        let parts = self.topology.parts();
        let part = &parts[index];
        if parts[part.children.clone()].iter().map(|child| child.nodes.len()).sum::<usize>()
            < part.nodes.len()
        {
            return circles.push(part.nodes.clone());
        }
        let order = |a: &PartSummary, b: &PartSummary| {
            b.anchors.cmp(&a.anchors).then_with(|| a.sums.cmp(&b.sums)).then(a.load.total_cmp(&b.load))
        };
        self.sorted(part.children.clone(), order).for_each(|child| self.add_subdomains(child, circles));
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
