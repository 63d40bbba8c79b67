//! Two published policies, and the audit. They share no code with the engine.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{Placement, Pod, WHOLE, engine::MAX_GPUS};
use crate::trace::Node;

pub(super) enum Policy<'a> {
    /// The node with the least left, and its fullest GPU.
    BestFit,
    /// Fragmentation gradient descent as its authors run it: with the commonest shapes known beforehand, each with its
    /// frequency, with scores rounded down to 100 levels, and with ties going to the first node.
    Fgd(Vec<(Pod<'a>, f64)>),
}

/// What a node has free.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Free<'a> {
    cpu: u64,
    memory: u64,
    gpus: Vec<u64>,
    model: Option<&'a String>,
}

impl<'a> Policy<'a> {
    pub(super) fn fgd(pods: &[Pod<'a>]) -> Self {
        let mut counts = BTreeMap::<Pod, usize>::new();
        for pod in pods {
            *counts.entry(Pod { memory: 0, ..*pod }).or_default() += 1;
        }
        let mut commonest = Vec::from_iter(counts);
        commonest.sort_by_key(|&(_, count)| Reverse(count));
        let mut covered = 0;
        commonest.retain(|(_, count)| {
            let is_needed = 100 * covered < 95 * pods.len();
            covered += if is_needed { *count } else { 0 };
            is_needed
        });
        Self::Fgd(
            commonest.into_iter().map(|(shape, count)| (shape, count as f64 / covered as f64)).collect(),
        )
    }

    /// The node's score and the pod's GPUs there, if it fits. A higher score is better.
    fn best_on(&self, free: &Free, pod: &Pod) -> Option<(i64, Vec<usize>)> {
        let large_enough = Vec::from_iter((0..free.gpus.len()).filter(|&gpu| free.gpus[gpu] >= pod.each));
        let choices = large_enough.chunks_exact(pod.gpus.max(1) as usize).map(<[_]>::to_vec);
        let choices = if pod.gpus == 0 { vec![Vec::new()] } else { choices.collect() };
        let scored = choices.into_iter().filter_map(|gpus| {
            let after = free.after(pod, &gpus).ok()?;
            let score = match self {
                // As its authors weigh them: 128 CPUs count as much as 8 GPUs.
                Self::BestFit => {
                    let left = (after.cpu + 16 * after.gpus.iter().sum::<u64>()) * WHOLE;
                    -((left + gpus.first().map_or(0, |&gpu| after.gpus[gpu])) as i64)
                }
                Self::Fgd(mix) => {
                    let added = after.fragmentation(mix) - free.fragmentation(mix);
                    (100.0 / (1.0 + (added / WHOLE as f64).exp())) as i64
                }
            };
            Some((score, gpus))
        });
        scored.min_by_key(|(score, _)| Reverse(*score))
    }
}

impl<'a> Free<'a> {
    fn of(node: &'a Node) -> Self {
        let gpus = vec![WHOLE; node.size.gpus.min(MAX_GPUS) as usize];
        Self { cpu: node.size.cpu_milli, memory: node.size.memory_mib, gpus, model: node.model.as_ref() }
    }

    fn has_model_for(&self, pod: &Pod) -> bool {
        pod.models.is_empty() || self.model.is_some_and(|model| pod.models.contains(model))
    }

    fn after(&self, pod: &Pod, gpus: &[usize]) -> Result<Self, &'static str> {
        if !self.has_model_for(pod) || gpus.len() as u64 != pod.gpus {
            return Err("has other GPUs than it asks for");
        }
        let cpu = self.cpu.checked_sub(pod.cpu).ok_or("takes more CPU than there is")?;
        let memory = self.memory.checked_sub(pod.memory).ok_or("takes more memory than there is")?;
        let mut after = Self { cpu, memory, ..self.clone() };
        for &gpu in gpus {
            let free = after.gpus.get_mut(gpu).ok_or("has a GPU that does not exist")?;
            *free = free.checked_sub(pod.each).ok_or("takes more of a GPU than there is")?;
        }
        Ok(after)
    }

    /// The thousandths of the free GPUs that a typical pod could not use.
    fn fragmentation(&self, mix: &[(Pod, f64)]) -> f64 {
        let unusable = |shape: &Pod| {
            let large_enough = self.gpus.iter().filter(|&&free| free >= shape.each);
            let fits =
                (1..=large_enough.clone().count() as u64).contains(&shape.gpus) && shape.cpu <= self.cpu;
            self.gpus.iter().sum::<u64>()
                - if fits && self.has_model_for(shape) { large_enough.sum() } else { 0 }
        };
        mix.iter().map(|(shape, frequency)| frequency * unusable(shape) as f64).sum()
    }
}

pub(super) fn place(nodes: &[Node], pods: &[Pod], policy: Policy) -> Vec<Placement> {
    let mut free = Vec::from_iter(nodes.iter().map(Free::of));
    // For each shape: how many changes it has seen, and its best choice on each node.
    let (mut changed, mut known) = (Vec::from_iter(0..nodes.len()), BTreeMap::new());
    let place = |pod: &Pod| {
        let (seen, choices) = known.entry(format!("{pod:?}")).or_insert_with(|| (0, vec![None; nodes.len()]));
        for &index in &changed[std::mem::replace(seen, changed.len())..] {
            choices[index] = policy.best_on(&free[index], pod);
        }
        let fitting =
            choices.iter().enumerate().filter_map(|(index, choice)| Some((index, choice.as_ref()?)));
        let (index, (_, gpus)) = fitting.min_by_key(|(_, (score, _))| Reverse(*score))?;
        free[index] = free[index].after(pod, gpus).ok()?;
        changed.push(index);
        Some((index, gpus.clone()))
    };
    pods.iter().map(place).collect()
}

/// The thousandths of GPUs that the placements take, or the first that is wrong.
pub(super) fn audit(nodes: &[Node], pods: &[Pod], placements: &[Placement]) -> Result<u64, String> {
    let (mut free, mut used) = (Vec::from_iter(nodes.iter().map(Free::of)), 0);
    for (index, (pod, placement)) in pods.iter().zip(placements).enumerate() {
        if let Some((node, gpus)) = placement {
            free[*node] = free[*node].after(pod, gpus).map_err(|why| format!("pod {index} {why}"))?;
            used += pod.thousandths();
        }
    }
    Ok(used)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Strategy, simulate::shares::engine, trace::Size};

    fn node(gpus: u64) -> Node {
        Node { name: String::new(), size: Size { cpu_milli: 8000, memory_mib: 100, gpus }, model: None }
    }

    fn share(each: u64) -> Pod<'static> {
        Pod { cpu: 1000, memory: 1, gpus: 1, each, models: &[] }
    }

    #[test]
    fn the_audit_finds_a_gpu_that_is_given_twice() {
        let (nodes, pods) = ([node(2)], [share(600), share(600)]);
        assert_eq!(audit(&nodes, &pods, &[Some((0, vec![0])), Some((0, vec![1]))]), Ok(1200));
        let twice = audit(&nodes, &pods, &[Some((0, vec![0])), Some((0, vec![0]))]);
        assert_eq!(twice.unwrap_err(), "pod 1 takes more of a GPU than there is");
    }

    #[test]
    fn every_policy_keeps_a_whole_gpu_for_the_pod_that_needs_one() {
        let (nodes, pods) = ([node(1), node(1)], [share(500), share(500), share(1000)]);
        for placements in [
            engine::place(&nodes, &pods, Strategy::Spread),
            place(&nodes, &pods, Policy::fgd(&pods)),
            place(&nodes, &pods, Policy::BestFit),
        ] {
            assert_eq!(audit(&nodes, &pods, &placements), Ok(2000));
        }
    }
}
