//! How good a node is for a pod that fits it. Each part scores from 0 to 1, and is weighted.

use std::str::FromStr;

use serde::Deserialize;
use ullage_model::{Cluster, FilterFailure, Name, NodeId, SchedulingSpec};

use crate::{PropertyFilter, PropertyScore, Weight};

/// Enough to separate nodes for pods that request nothing, too little to outweigh a request.
const POD_COUNT_WEIGHT: f64 = 0.01;
/// Under `pack`, stranding all of a node's GPUs loses this many times what filling the node wins.
const STRANDING_WEIGHT: f64 = 10.0;
/// When GPUs are packed, the rule of `pack` counts this much. That is less than one GPU of a node that has up to 100.
const TIE_BREAK_WEIGHT: f64 = 0.01;

/// What a scheduler is configured to look for in a node.
#[derive(Clone, Debug)]
pub struct Policy {
    /// Whether emptier or fuller nodes score higher.
    pub strategy: Strategy,
    /// How much each part counts.
    pub weights: Weights,
    /// The resource that counts as a GPU. `pack` avoids stranding it, which is leaving it free on a node without CPU or
    /// memory.
    pub gpu_resource: Name,
    /// A node must pass all of these.
    pub filters: Vec<PropertyFilter>,
    /// Further parts. With more than [`MAX_SCORES`](Self::MAX_SCORES) the sum may be cut off.
    pub scores: Vec<PropertyScore>,
}

/// What makes one node better than another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// The emptiest node, with CPU and memory in balance.
    #[default]
    Spread,
    /// The fullest node on which the free GPUs keep their share of CPU and memory.
    Pack,
}

impl Strategy {
    /// The strategy's name in flags and configuration.
    pub fn name(self) -> &'static str {
        match self {
            Self::Spread => "spread",
            Self::Pack => "pack",
        }
    }
}

/// The weight of each part of a node's score. The defaults are kube-scheduler's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[allow(missing_docs)]
pub struct Weights {
    pub allocation: Weight,
    pub balance: Weight,
    pub node_affinity: Weight,
    pub pod_affinity: Weight,
    pub topology_spread: Weight,
    pub taints: Weight,
}

/// The shares of a node, from 0 to 1, that would be used with the pod on it. A resource that it lacks counts as 1.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Load {
    pub cpu: f64,
    pub memory: f64,
    pub gpus: f64,
    pub pods: f64,
}

impl FromStr for Strategy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "spread" => Ok(Self::Spread),
            "pack" => Ok(Self::Pack),
            _ => Err("expected spread or pack"),
        }
    }
}

impl Default for Weights {
    fn default() -> Self {
        let [allocation, balance, node_affinity, pod_affinity, topology_spread, taints] =
            [1, 1, 2, 2, 2, 3].map(Weight);
        Self { allocation, balance, node_affinity, pod_affinity, topology_spread, taints }
    }
}

impl Weights {
    #[inline(always)]
    fn spreading(self, Load { cpu, memory, pods, .. }: Load) -> u32 {
        self.allocation.points(1.0 - (cpu + memory) / 2.0 + POD_COUNT_WEIGHT * (1.0 - pods))
            + self.balance.points(1.0 - (cpu - memory).abs() / 2.0)
    }

    #[inline(always)]
    fn packing(self, load: Load) -> u32 {
        self.allocation.points(load.packing_score())
    }

    /// For a pod without GPUs on a node with some. An even load there would leave free GPUs without CPU or memory.
    #[inline(always)]
    pub(crate) fn sparing_gpus(self, strategy: Strategy, load: Load) -> u32 {
        self.packing(load) + self.balance.points(if strategy == Strategy::Spread { 1.0 } else { 0.0 })
    }

    #[inline(always)]
    pub(crate) fn packing_gpus(self, load: Load) -> u32 {
        self.allocation.points((1.0 - TIE_BREAK_WEIGHT) * load.gpus + TIE_BREAK_WEIGHT * load.packing_score())
    }
}

impl Load {
    #[inline(always)]
    fn packing_score(self) -> f64 {
        let Self { cpu, memory, gpus, pods } = self;
        // Later pods can even out a node that is still mostly free, but not one that is nearly full.
        let scarcest = cpu.max(memory);
        let stranded = (scarcest - gpus).max(0.0) * scarcest * scarcest;
        let fullness = (cpu + memory + gpus) / 3.0 + POD_COUNT_WEIGHT * pods;
        (fullness + STRANDING_WEIGHT * (1.0 - stranded)) / (1.0 + STRANDING_WEIGHT)
    }
}

impl From<Strategy> for Policy {
    fn from(strategy: Strategy) -> Self {
        Self {
            strategy,
            weights: Weights::default(),
            gpu_resource: Self::GPU_RESOURCE.into(),
            filters: Vec::new(),
            scores: Vec::new(),
        }
    }
}

impl Policy {
    /// The default GPU resource.
    pub const GPU_RESOURCE: &str = "nvidia.com/gpu";
    /// This many property scores can be added to the other parts at any weight.
    pub const MAX_SCORES: usize = 8;

    /// The points for a node's load. More is better.
    pub fn score(&self, load: Load) -> u32 {
        let [score] = self.scores_of(|_| load);
        score
    }

    /// The points for the loads of `N` nodes. Each strategy has a loop of its own, which the compiler can vectorize.
    #[inline(always)]
    pub(crate) fn scores_of<const N: usize>(&self, load: impl Fn(usize) -> Load) -> [u32; N] {
        let weights = self.weights;
        let mut scores = [0; N];
        match self.strategy {
            Strategy::Spread => {
                for (at, score) in scores.iter_mut().enumerate() {
                    *score = weights.spreading(load(at));
                }
            }
            Strategy::Pack => {
                for (at, score) in scores.iter_mut().enumerate() {
                    *score = weights.packing(load(at));
                }
            }
        }
        scores
    }

    /// Applies every filter that does not depend on what runs on the node.
    pub(crate) fn check_node(
        &self,
        spec: &SchedulingSpec,
        id: NodeId,
        cluster: &Cluster,
    ) -> Result<(), FilterFailure> {
        cluster.check_static_filters(spec, id)?;
        if !self.filters.iter().all(|filter| filter.passes(cluster.report(id))) {
            return Err(FilterFailure::Property);
        }
        Ok(())
    }

    /// The points that do not depend on what runs on the node. A [`preference`] of `most_preferred` earns them all.
    pub(crate) fn static_score(
        &self,
        spec: &SchedulingSpec,
        id: NodeId,
        most_preferred: u32,
        cluster: &Cluster,
    ) -> u32 {
        let node = cluster.node(id);
        let report = cluster.report(id);
        let reported = report.into_iter().flat_map(|report| spec.reported_taints(&report.details));
        let taints_score = match spec
            .count_untolerated_soft_taints(node.into_iter().flat_map(|node| &node.taints).chain(reported))
        {
            0 => 1.0,
            // The first taint costs nearly everything, as it does with kube-scheduler where no node has two.
            count => 0.1 / count as f64,
        };
        let preferred = if most_preferred == 0 {
            0.0
        } else {
            f64::from(preference(spec, id, cluster).min(most_preferred)) / f64::from(most_preferred)
        };
        let properties = self.scores.iter().map(|score| score.points(report)).fold(0, u32::saturating_add);
        properties.saturating_add(
            self.weights.taints.points(taints_score) + self.weights.node_affinity.points(preferred),
        )
    }
}

/// The sum of the weights of the preferred terms that the node matches.
pub(crate) fn preference(spec: &SchedulingSpec, id: NodeId, cluster: &Cluster) -> u32 {
    let matched = spec
        .preferred_nodes
        .iter()
        .filter(|(_, term)| cluster.node(id).is_some_and(|node| term.matches(node)));
    matched.map(|&(weight, _)| weight.max(0).unsigned_abs()).fold(0, u32::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::{Strategy::*, *};

    fn score(strategy: Strategy, [cpu, memory, gpus, pods]: [f64; 4]) -> u32 {
        Policy::from(strategy).score(Load { cpu, memory, gpus, pods })
    }

    #[test]
    fn spread_prefers_empty_then_balanced_nodes() {
        assert!(score(Spread, [0.2, 0.2, 1.0, 0.9]) > score(Spread, [0.3, 0.3, 1.0, 0.1]));
        assert!(score(Spread, [0.4, 0.4, 1.0, 0.1]) > score(Spread, [0.1, 0.7, 1.0, 0.1]));
        assert!(score(Spread, [0.0, 0.0, 1.0, 0.01]) > score(Spread, [0.0, 0.0, 1.0, 0.02]));
    }

    #[test]
    fn pack_prefers_full_nodes_unless_that_strands_gpus() {
        assert!(score(Pack, [0.9, 0.5, 1.0, 0.1]) > score(Pack, [0.6, 0.6, 1.0, 0.9]));
        assert!(score(Pack, [0.0, 0.0, 1.0, 0.02]) > score(Pack, [0.0, 0.0, 1.0, 0.01]));
        assert!(score(Pack, [0.1, 0.1, 0.125, 0.1]) > score(Pack, [1.0, 0.9, 0.75, 0.1]));
    }

    #[test]
    fn pack_would_rather_unbalance_an_empty_node_than_strand_the_last_gpu_of_a_full_one() {
        assert!(score(Pack, [0.3, 0.1, 0.125, 0.1]) > score(Pack, [0.99, 0.5, 0.875, 0.1]));
    }

    /// Katalyst's case: 8000 of 9000 millicpu and 8 of 12 units of memory, weighted 30 and 70. Ullage weighs the
    /// two alike, so each is scored alone.
    #[test]
    fn allocation_is_linear_in_each_resource() {
        let points = |strategy, share: f64| {
            let weights = Weights { balance: Weight(0), ..Weights::default() };
            let at = |share| {
                let load = Load { cpu: share, memory: share, gpus: share, pods: 1.0 };
                f64::from(Policy { weights, ..Policy::from(strategy) }.score(load))
            };
            let (worst, best) = (at(0.0).min(at(1.0)), at(0.0).max(at(1.0)));
            ((at(share) - worst) / (best - worst) * 100.0) as u32
        };
        let weighted =
            |strategy| (30 * points(strategy, 8.0 / 9.0) + 70 * points(strategy, 8.0 / 12.0)) / 100;
        assert_eq!([Spread, Pack].map(weighted), [26, 72]);
    }
}
