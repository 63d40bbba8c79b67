//! One sample, read for one resource.

use ullage_model::resources::{CPU, MEMORY};
use ullage_proto::informer::{Amounts, HostApplication, PodMeta, PodUsage, WatchUsageResponse};

/// One resource's figures in a sample, in millicores or in bytes. No figure is below zero.
#[derive(Clone, Copy)]
pub(crate) struct Usage<'a> {
    sample: &'a WatchUsageResponse,
    pub(crate) resource: &'static str,
    /// Reclaimed pods' clean page cache counts as free.
    is_without_cache: bool,
}

/// Takes the CPUs that pods have to themselves out of a sample, which leaves the pool that reclaimed pods run in.
pub(crate) fn keep_shared_pool(sample: &mut WatchUsageResponse) {
    let take = |amounts: &mut Option<Amounts>, millicpu: i64| {
        amounts.as_mut().map_or(0, |it| {
            let taken = millicpu.min(it.millicpu).max(0);
            it.millicpu -= taken;
            taken
        })
    };
    for usage in sample.pods.iter_mut().filter(|it| it.exclusive_millicpu > 0) {
        let exclusive = usage.exclusive_millicpu;
        usage.cpu_wait_millis = None;
        take(&mut sample.capacity, exclusive);
        take(&mut sample.allocatable, exclusive);
        take(&mut sample.used, take(&mut usage.used, exclusive));
        if let Some(request) =
            usage.pod.as_mut().filter(|pod| !pod.reclaimed).and_then(|pod| pod.requests.get_mut(CPU))
        {
            *request = request.saturating_sub(exclusive).max(0);
        }
    }
}

pub(crate) fn total(amounts: impl IntoIterator<Item = i64>) -> i64 {
    amounts.into_iter().fold(0, i64::saturating_add)
}

/// All of the pod's memory, page cache included.
pub(crate) fn held_bytes(usage: &PodUsage) -> i64 {
    total([usage.used.map_or(0, |it| it.memory_bytes), usage.inactive_cache_bytes])
}

impl<'a> Usage<'a> {
    pub(crate) fn cpu(sample: &'a WatchUsageResponse) -> Self {
        Self { sample, resource: CPU, is_without_cache: false }
    }

    pub(crate) fn memory(sample: &'a WatchUsageResponse) -> Self {
        Self { sample, resource: MEMORY, is_without_cache: false }
    }

    /// The memory that only evictions can free.
    pub(crate) fn unreclaimable_memory(sample: &'a WatchUsageResponse) -> Self {
        Self { is_without_cache: true, ..Self::memory(sample) }
    }

    fn free_cache(self, usage: &PodUsage) -> i64 {
        let is_free = self.is_without_cache && usage.pod.as_ref().is_some_and(|pod| pod.reclaimed);
        if is_free { usage.active_cache_bytes.max(0) } else { 0 }
    }

    fn amount(self, amounts: Option<Amounts>) -> Option<i64> {
        amounts.map(|it| if self.resource == CPU { it.millicpu } else { it.memory_bytes }.max(0))
    }

    pub(crate) fn capacity(self) -> i64 {
        self.amount(self.sample.capacity).unwrap_or(0)
    }

    /// A node that was not measured counts as full.
    pub(crate) fn used(self) -> i64 {
        let cache = total(self.sample.pods.iter().map(|it| self.free_cache(it)));
        self.amount(self.sample.used).map_or(self.capacity(), |used| (used - cache).max(0))
    }

    /// The node's use of memory beside a threshold, for an event.
    pub(crate) fn describe_against(self, percent: u32) -> String {
        let (used, capacity) = (self.used(), self.capacity());
        let used_percent = i128::from(used) * 100 / i128::from(capacity.max(1));
        format!(
            "the node uses {} of {} MiB of memory ({used_percent}%), and its threshold is {percent}%",
            used >> 20,
            capacity >> 20
        )
    }

    pub(crate) fn reserved(self) -> i64 {
        let by_kubelet = self.amount(self.sample.allocatable).map_or(0, |it| self.capacity() - it);
        by_kubelet.max(self.amount(self.sample.reservation).unwrap_or(0))
    }

    /// Each pod with its usage, if that has been measured.
    pub(crate) fn pods(self) -> impl Iterator<Item = (&'a PodMeta, Option<i64>)> + Clone {
        let used = move |it: &PodUsage| self.amount(it.used).map(|used| (used - self.free_cache(it)).max(0));
        self.sample.pods.iter().filter_map(move |it| Some((it.pod.as_ref()?, used(it))))
    }

    /// Each reclaimed pod with all of its figures.
    pub(crate) fn reclaimed_usages(self) -> impl Iterator<Item = (&'a PodMeta, &'a PodUsage)> {
        self.sample.pods.iter().filter_map(|it| Some((it.pod.as_ref().filter(|pod| pod.reclaimed)?, it)))
    }

    pub(crate) fn reclaimed_pods(self) -> impl Iterator<Item = (&'a PodMeta, Option<i64>)> + Clone {
        self.pods().filter(|(pod, _)| pod.reclaimed)
    }

    pub(crate) fn by_pods(self, counts: impl Fn(&PodMeta) -> bool) -> i64 {
        total(self.pods().filter(|(pod, _)| counts(pod)).filter_map(|(_, used)| used))
    }

    pub(crate) fn by_applications(self, counts: impl Fn(&HostApplication) -> bool) -> i64 {
        let counted =
            self.sample.host_applications.iter().filter(|it| it.application.as_ref().is_some_and(&counts));
        total(counted.filter_map(|it| self.amount(it.used)))
    }

    /// What is used outside every measured pod, and outside the host applications that pass `is_excluded`.
    pub(crate) fn by_system(self, is_excluded: impl Fn(&HostApplication) -> bool) -> i64 {
        (self.used() - total([self.by_pods(|_| true), self.by_applications(is_excluded)])).max(0)
    }
}
