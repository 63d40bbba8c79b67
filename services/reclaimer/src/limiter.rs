//! Holds reclaimed pods to what they asked for, and to their part of the budget.
//!
//! It stores nothing. What a pod had before is what the kubelet makes of its spec, and the last grant is the sum
//! of the quotas that a new process finds.

#[cfg(test)]
mod tests;

use ullage_mesh::clip;
use ullage_model::resources::{CPU, MEMORY, RECLAIMED_MEMORY, RECLAIMED_MILLICPU};
use ullage_proto::{
    informer::{PodMeta, WatchUsageResponse},
    reclaimer::{Budget, PodLimits, Settings},
};

use crate::{
    cgroup::{Error, PodCgroup, Tree},
    cpu_quota::{self, CpuDemand},
    usage::{Usage, total},
};

/// A pod that asks for no reclaimed CPU weighs as much as one that asks for this.
const DEFAULT_WEIGHT: i64 = 100;
/// The kernel refuses a quota while a container that the informer has not yet seen has a higher one.
const TOLERATED_FAILURES: u32 = 5;

#[derive(Default)]
pub(crate) struct Limiter {
    granted: Option<i64>,
    /// Passes in a row in which some pod could not be limited.
    failures: u32,
}

#[derive(Default)]
pub(crate) struct Limits {
    pub(crate) budget: Option<Budget>,
    pub(crate) pods: Vec<PodLimits>,
    /// The UIDs of pods that had outgrown their memory limit before it was set, with that limit.
    pub(crate) over_limit: Vec<(String, i64)>,
    /// Why more reclaimed pods could not be held to their limits.
    pub(crate) error: Option<String>,
}

impl Limiter {
    pub(crate) fn limit(&mut self, sample: &WatchUsageResponse, settings: &Settings) -> Limits {
        let (usage, tree) = (Usage::cpu(sample), sample.cgroups.as_ref().map(Tree::new));
        let Some(tree) = tree else {
            let is_needed = usage.reclaimed_pods().any(|(pod, _)| pod.phase == "Running");
            let fault = "reclaimed pods are running, and the informer has not found their cgroups";
            return Limits { error: is_needed.then(|| fault.into()), ..Limits::default() };
        };
        let pods: Vec<_> = cgroups(&tree, usage).collect();
        let found = || pods.iter().map(|(.., cgroup)| cgroup.millicpu()).collect::<Option<Vec<_>>>();
        let before = self.granted.or_else(|| found().filter(|quotas| !quotas.is_empty()).map(total));
        let budget = cpu_quota::available(usage, settings, before);
        self.granted = Some(budget.granted);

        let demands: Vec<_> = pods.iter().map(|&(pod, used, _)| demand(pod, used)).collect();
        let mut limits = Limits { budget: Some(budget), ..Limits::default() };
        for ((pod, _, cgroup), millicpu) in pods.iter().zip(cpu_quota::divide(budget.granted, &demands)) {
            let memory_bytes = memory_limit(pod);
            let error = match cgroup.limit_memory(memory_bytes).and(cgroup.limit_cpu(Some(millicpu))) {
                Err(_) if cgroup.is_gone() => continue,
                Err(error @ Error::OverLimit) => {
                    limits.over_limit.extend(memory_bytes.map(|limit| (pod.uid.clone(), limit)));
                    error.to_string()
                }
                Err(error) => limits.error.insert(clip(&error.to_string())).clone(),
                Ok(()) => String::new(),
            };
            limits.pods.push(PodLimits { key: pod.key.clone(), millicpu, memory_bytes, error });
        }
        let is_lost = |pod: &PodMeta| pod.phase == "Running" && !pod.terminating && pod.cgroup_dir.is_empty();
        if let Some((pod, _)) = usage.reclaimed_pods().find(|(pod, _)| is_lost(pod)) {
            limits.error = Some(format!("{} is running, and the informer has not found its cgroup", pod.key));
        }
        self.failures = limits.error.as_ref().map_or(0, |_| self.failures.saturating_add(1));
        let lasting = limits.error.filter(|_| self.failures > TOLERATED_FAILURES);
        Limits {
            error: tree.check_writable().err().map(|error| clip(&error.to_string())).or(lasting),
            ..limits
        }
    }

    /// Gives each reclaimed pod the limits that its kubelet would.
    pub(crate) fn restore(&mut self, sample: &WatchUsageResponse) -> Limits {
        *self = Self::default();
        let (tree, mut fault) = (sample.cgroups.as_ref().map(Tree::new), None);
        for (pod, _, cgroup) in tree.iter().flat_map(|tree| cgroups(tree, Usage::cpu(sample))) {
            let [millicpu, bytes] = [CPU, MEMORY].map(|name| pod.limits.get(name).copied());
            let error = cgroup.limit_cpu(millicpu).and(cgroup.limit_memory(bytes)).err();
            fault = fault.or(error.filter(|_| !cgroup.is_gone()).map(|error| clip(&error.to_string())));
        }
        Limits { error: fault, ..Limits::default() }
    }
}

fn cgroups<'a>(
    tree: &'a Tree,
    usage: Usage<'a>,
) -> impl Iterator<Item = (&'a PodMeta, Option<i64>, PodCgroup<'a>)> {
    usage.reclaimed_pods().filter_map(|(pod, used)| Some((pod, used, tree.pod(pod).ok()?)))
}

fn demand(pod: &PodMeta, used: Option<i64>) -> CpuDemand {
    let asked = pod.requests.get(RECLAIMED_MILLICPU).copied();
    let max = asked.into_iter().chain(pod.limits.get(CPU).copied()).min().unwrap_or(i64::MAX);
    CpuDemand { max: max.max(0), weight: asked.unwrap_or(DEFAULT_WEIGHT), used }
}

/// Never below the ordinary memory that the pod was promised, nor above its ordinary limit.
fn memory_limit(pod: &PodMeta) -> Option<i64> {
    let asked =
        pod.requests.get(RECLAIMED_MEMORY).map(|&asked| asked.max(*pod.requests.get(MEMORY).unwrap_or(&0)));
    asked.into_iter().chain(pod.limits.get(MEMORY).copied()).min().map(|bytes| bytes.max(0))
}
