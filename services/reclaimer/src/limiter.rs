//! Sets reclaimed pods' memory limits, their CPU weights and, where they have any, their CPU quotas.
//!
//! Nothing is saved over a restart. A pod's original limits follow from its spec, and a new process takes the
//! previous total from the quotas that it finds.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use ullage_mesh::clip;
use ullage_model::resources::{BATCH_CPU, BATCH_MEMORY, CPU, MEMORY, RECLAIMED_MEMORY, RECLAIMED_MILLICPU};
use ullage_proto::{
    informer::{PodMeta, WatchUsageResponse},
    reclaimer::{Budget, CpuPolicy, PodLimits, Settings},
};

use crate::{
    burstable::BurstableWeight,
    cgroup::{Error, PodCgroup, Tree},
    cpu_quota::{self, CpuDemand},
    usage::{Usage, total},
};

/// A pod that asks for no reclaimed CPU weighs as much as one that asks for this.
const DEFAULT_WEIGHT: i64 = 100;
/// A terminating pod keeps this much under the weight policy, since it frees nothing until it has exited.
const TERMINATING_MILLICPU: i64 = 250;
/// The kernel refuses a quota while a container that the informer has not yet seen has a higher one.
const TOLERATED_FAILURES: u32 = 5;

#[derive(Default)]
pub(crate) struct Limiter {
    granted: Option<i64>,
    /// Samples in a row for which some pod could not be limited.
    failures: u32,
    /// By UID: the pods that were limited in the last sample, and whether they were left without a quota.
    limited: BTreeMap<String, bool>,
    burstable: BurstableWeight,
}

/// CPU quotas beyond those that the settings call for, in millicores.
#[derive(Default)]
pub(crate) struct Quotas {
    /// For all reclaimed pods together.
    pub(crate) total: Option<i64>,
    /// By UID.
    pub(crate) by_pod: BTreeMap<String, i64>,
    /// The UIDs of pods that get no quota, because a killed process needs CPU to free its memory.
    pub(crate) killed: BTreeSet<String>,
}

impl Quotas {
    /// The pod's quota under the weight policy, where `part` is its part of the total.
    fn of(&self, pod: &PodMeta, part: Option<i64>) -> Option<i64> {
        let quota = part.into_iter().chain(self.by_pod.get(&pod.uid).copied()).min()?;
        let least = if pod.terminating { TERMINATING_MILLICPU } else { 0 };
        (!self.killed.contains(&pod.uid)).then_some(quota.max(least))
    }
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
    pub(crate) fn limit(
        &mut self,
        sample: &WatchUsageResponse,
        settings: &Settings,
        quotas: &Quotas,
    ) -> Limits {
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
        let is_by_weight = settings.cpu_policy() == CpuPolicy::Weight;
        let (budget, parts) = self.divide(&pods, usage, settings, quotas);
        let mut limits = Limits { budget: Some(budget), ..Limits::default() };
        let before = std::mem::take(&mut self.limited);
        for ((pod, _, cgroup), part) in pods.iter().zip(parts) {
            let (quota, weight) = if is_by_weight {
                (quotas.of(pod, part), cgroup.lower_weight())
            } else {
                (part, cgroup.restore_weight())
            };
            let memory_bytes = memory_limit(pod);
            let own_limit = pod.limits.get(CPU).copied();
            let cpu = match (quota, before.get(&pod.uid)) {
                // The pod's own limits are the kubelet's to keep.
                (None, Some(true)) => Ok(()),
                _ => cgroup.limit_cpu(quota.into_iter().chain(own_limit).min()),
            };
            let first = if before.contains_key(&pod.uid) { Ok(()) } else { cgroup.end_squeeze() };
            self.limited.insert(pod.uid.clone(), quota.is_none() && cpu.is_ok());
            let error = match cgroup.limit_memory(memory_bytes).and(cpu).and(weight).and(first) {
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
            limits.pods.push(PodLimits {
                key: pod.key.clone(),
                millicpu: quota.unwrap_or(0),
                memory_bytes,
                error,
            });
        }
        if is_by_weight && let Err(error) = self.burstable.set(&tree, usage) {
            limits.error = Some(clip(&error.to_string()));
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

    /// The total quota, and each pod's part of it if there is a limit on the total.
    fn divide(
        &mut self,
        pods: &[Managed],
        usage: Usage,
        settings: &Settings,
        quotas: &Quotas,
    ) -> (Budget, Vec<Option<i64>>) {
        let is_by_weight = settings.cpu_policy() == CpuPolicy::Weight;
        let has_threshold = !is_by_weight || settings.cpu_suppress_threshold_percent < 100;
        let found = || pods.iter().map(|(.., cgroup)| cgroup.millicpu()).collect::<Option<Vec<_>>>();
        let before =
            has_threshold.then(|| self.granted.or_else(|| found().filter(|it| !it.is_empty()).map(total)));
        let mut budget = cpu_quota::available(usage, settings, before.flatten());
        self.granted = has_threshold.then_some(budget.granted);
        if !has_threshold && quotas.total.is_none() {
            return (Budget { granted: budget.ceiling, ..budget }, vec![None; pods.len()]);
        }
        budget.granted = budget.granted.min(quotas.total.unwrap_or(i64::MAX));
        let demands = Vec::from_iter(pods.iter().map(|&(pod, used, _)| demand(pod, used, is_by_weight)));
        (budget, cpu_quota::divide(budget.granted, &demands).into_iter().map(Some).collect())
    }

    /// Gives each reclaimed pod the limits and the weight that its kubelet would.
    pub(crate) fn restore(&mut self, sample: &WatchUsageResponse) -> Limits {
        let mut burstable = std::mem::take(self).burstable;
        let mut limits = Limits::default();
        let Some(tree) = sample.cgroups.as_ref().map(Tree::new) else { return limits };
        for (pod, _, cgroup) in cgroups(&tree, Usage::cpu(sample)) {
            let [millicpu, bytes] = [CPU, MEMORY].map(|name| pod.limits.get(name).copied());
            if let Err(error) = cgroup
                .limit_cpu(millicpu)
                .and(cgroup.limit_memory(bytes))
                .and(cgroup.restore_weight())
                .and(cgroup.end_squeeze())
                && !cgroup.is_gone()
            {
                limits.error.get_or_insert_with(|| clip(&error.to_string()));
            }
        }
        if let Err(error) = burstable.restore(Usage::cpu(sample)) {
            limits.error.get_or_insert_with(|| clip(&error.to_string()));
        }
        limits
    }
}

/// A reclaimed pod, its use of CPU and its cgroup.
type Managed<'a> = (&'a PodMeta, Option<i64>, PodCgroup<'a>);

fn cgroups<'a>(tree: &'a Tree, usage: Usage<'a>) -> impl Iterator<Item = Managed<'a>> {
    usage.reclaimed_pods().filter_map(|(pod, used)| Some((pod, used, tree.pod(pod).ok()?)))
}

fn demand(pod: &PodMeta, used: Option<i64>, may_exceed_request: bool) -> CpuDemand {
    let asked = pod.requests.get(RECLAIMED_MILLICPU).copied();
    let own = reclaimed_limit(pod, RECLAIMED_MILLICPU, BATCH_CPU).filter(|_| !may_exceed_request);
    let max = own.into_iter().chain(pod.limits.get(CPU).copied()).min().unwrap_or(i64::MAX);
    CpuDemand { max: max.max(0), weight: asked.unwrap_or(DEFAULT_WEIGHT), used }
}

/// The pod's request, of which the part under Koordinator's name may have a higher limit or none.
fn reclaimed_limit(pod: &PodMeta, reclaimed: &str, batch: &str) -> Option<i64> {
    let request = *pod.requests.get(reclaimed)?;
    match pod.requests.get(batch) {
        Some(part) => Some(request.saturating_sub(*part).saturating_add(*pod.batch_limits.get(batch)?)),
        None => Some(request),
    }
}

/// The pod's reclaimed memory, but never below its ordinary memory request, nor above its ordinary limit.
fn memory_limit(pod: &PodMeta) -> Option<i64> {
    let asked = reclaimed_limit(pod, RECLAIMED_MEMORY, BATCH_MEMORY)
        .map(|asked| asked.max(*pod.requests.get(MEMORY).unwrap_or(&0)));
    asked.into_iter().chain(pod.limits.get(MEMORY).copied()).min().map(|bytes| bytes.max(0))
}
