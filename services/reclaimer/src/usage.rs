//! One sample, read for one resource.

use ullage_model::resources::{CPU, MEMORY};
use ullage_proto::informer::{Amounts, HostApplication, PodMeta, WatchUsageResponse};

/// One resource's figures in a sample, in millicores or in bytes. No figure is below zero.
#[derive(Clone, Copy)]
pub(crate) struct Usage<'a> {
    sample: &'a WatchUsageResponse,
    pub(crate) resource: &'static str,
}

pub(crate) fn total(amounts: impl IntoIterator<Item = i64>) -> i64 {
    amounts.into_iter().fold(0, i64::saturating_add)
}

impl<'a> Usage<'a> {
    pub(crate) fn cpu(sample: &'a WatchUsageResponse) -> Self {
        Self { sample, resource: CPU }
    }

    pub(crate) fn memory(sample: &'a WatchUsageResponse) -> Self {
        Self { sample, resource: MEMORY }
    }

    fn amount(self, amounts: Option<Amounts>) -> Option<i64> {
        amounts.map(|it| if self.resource == CPU { it.millicpu } else { it.memory_bytes }.max(0))
    }

    pub(crate) fn capacity(self) -> i64 {
        self.amount(self.sample.capacity).unwrap_or(0)
    }

    /// A node that was not measured counts as full.
    pub(crate) fn used(self) -> i64 {
        self.amount(self.sample.used).unwrap_or(self.capacity())
    }

    pub(crate) fn reserved(self) -> i64 {
        let by_kubelet = self.amount(self.sample.allocatable).map_or(0, |it| self.capacity() - it);
        by_kubelet.max(self.amount(self.sample.reservation).unwrap_or(0))
    }

    /// Each pod with its usage, if that has been measured.
    pub(crate) fn pods(self) -> impl Iterator<Item = (&'a PodMeta, Option<i64>)> + Clone {
        self.sample.pods.iter().filter_map(move |it| Some((it.pod.as_ref()?, self.amount(it.used))))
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
