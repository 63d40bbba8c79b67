//! Limits reclaimed pods to their requests, and to their part of the total CPU quota.
//!
//! Nothing is saved over a restart. A pod's original limits follow from its spec, and a new process takes the
//! previous total from the quotas that it finds.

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
    /// Samples in a row for which some pod could not be limited.
    failures: u32,
}

/// The result of setting the limits for one sample.
#[derive(Default)]
pub(crate) struct Limits {
    pub(crate) budget: Option<Budget>,
    pub(crate) pods: Vec<PodLimits>,
    /// The UIDs of pods that used more than their memory limit before it was set, with that limit.
    pub(crate) over_limit: Vec<(String, i64)>,
    /// Why the limits cannot be relied on, so that no more reclaimed pods should come.
    pub(crate) error: Option<String>,
}

impl Limiter {
    pub(crate) fn limit(&mut self, sample: &WatchUsageResponse, settings: &Settings) -> Limits {
        let usage = Usage::cpu(sample);
        let Some(tree) = sample.cgroups.as_ref().map(Tree::new) else {
            let mut limits = Limits::default();
            if usage.reclaimed_pods().any(|(pod, _)| pod.phase == "Running") {
                limits.error =
                    Some("reclaimed pods are running, and the informer has not found their cgroups".into());
            }
            return limits;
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
                    if let Some(limit) = memory_bytes {
                        limits.over_limit.push((pod.uid.clone(), limit));
                    }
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
        self.failures = if limits.error.is_some() { self.failures.saturating_add(1) } else { 0 };
        if let Err(error) = tree.check_writable() {
            limits.error = Some(clip(&error.to_string()));
        } else if self.failures <= TOLERATED_FAILURES {
            limits.error = None;
        }
        limits
    }

    /// Gives each reclaimed pod the limits that its kubelet would.
    pub(crate) fn restore(&mut self, sample: &WatchUsageResponse) -> Limits {
        *self = Self::default();
        let mut limits = Limits::default();
        let Some(tree) = sample.cgroups.as_ref().map(Tree::new) else { return limits };
        for (pod, _, cgroup) in cgroups(&tree, Usage::cpu(sample)) {
            let [millicpu, bytes] = [CPU, MEMORY].map(|name| pod.limits.get(name).copied());
            if let Err(error) = cgroup.limit_cpu(millicpu).and(cgroup.limit_memory(bytes))
                && !cgroup.is_gone()
            {
                limits.error.get_or_insert_with(|| clip(&error.to_string()));
            }
        }
        limits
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

/// The pod's reclaimed memory, but never below its ordinary memory request, nor above its ordinary limit.
fn memory_limit(pod: &PodMeta) -> Option<i64> {
    let asked =
        pod.requests.get(RECLAIMED_MEMORY).map(|&asked| asked.max(*pod.requests.get(MEMORY).unwrap_or(&0)));
    asked.into_iter().chain(pod.limits.get(MEMORY).copied()).min().map(|bytes| bytes.max(0))
}
