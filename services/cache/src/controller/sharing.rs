//! What the leader works out for the queues as a whole: their past use, their shares and their status.

use ullage_model::Name;
use ullage_proto::cache::QueueStatus;

use crate::{
    context::Context,
    queues::{
        backlog::Backlog,
        samples::{self, Sampler},
        shares::Shares,
        statuses,
    },
    status::QueueStatusUpdater,
    usage::{self, UsageKeeper},
    writes::{PatchOutcome, UsageResult, Write},
};

#[derive(Debug, Default)]
pub(super) struct Sharing {
    shares: Shares,
    status: QueueStatusUpdater,
    status_sampler: Sampler,
    /// With `--usage-half-life`, from when there first is a queue.
    usage: Option<UsageKeeper>,
    usage_sampler: Sampler,
}

impl Sharing {
    /// Does what is due.
    pub(super) fn reconcile(&mut self, backlog: &Backlog, cx: &mut Context) {
        self.update_usage(cx);
        if self.shares.is_due(cx.now) {
            self.update_shares(backlog, cx);
        }
        if self.status_sampler.take(backlog.version(), cx) {
            let statuses = self.statuses(backlog, cx);
            cx.metrics.queues.set(statuses.clone());
            self.status.set_all(samples::by_object(cx.store.queues(), statuses));
        }
    }

    /// Makes the shares in the cluster state exact, however recently they were worked out.
    pub(super) fn update_shares(&mut self, backlog: &Backlog, cx: &mut Context) {
        let past_use = usage::past_use(self.usage.as_ref());
        self.shares.update(cx.store.queues().tree(), backlog, &past_use, cx.cluster, cx.now);
    }

    /// No unit should be assigned yet, because shares do not count past use so far.
    pub(super) fn awaits_usage_history(&self) -> bool {
        self.usage.as_ref().is_some_and(UsageKeeper::awaits_first_read)
    }

    /// How each queue is doing, by key. This reads every queue.
    pub(super) fn statuses(&self, backlog: &Backlog, cx: &Context) -> Vec<QueueStatus> {
        let waiting = backlog.by_queue(cx.cluster, cx.cluster.events().capacity_changes());
        let past_use = usage::past_use(self.usage.as_ref());
        let mut all = statuses::all(cx.store.queues().tree(), cx.cluster.queues(), &waiting, &past_use);
        for status in &mut all {
            let averages = self.usage.as_ref().and_then(|usage| usage.averages_of(&status.key));
            status
                .past_usage
                .extend(averages.into_iter().flatten().map(|(name, it)| (name.to_string(), *it)));
        }
        all
    }

    /// Adds the writes to start now.
    pub(super) fn add_due(&mut self, writes: &mut Vec<Write>, is_binding: bool, cx: &Context) {
        self.status.add_due(writes, is_binding, cx);
        if let Some(usage) = &mut self.usage {
            usage.add_due(writes, cx);
        }
    }

    pub(super) fn finish_status(
        &mut self,
        uid: &Name,
        version: Name,
        status: Option<PatchOutcome>,
        cx: &Context,
    ) {
        self.status.finish(uid, version, status, cx.now);
    }

    pub(super) fn finish_usage(&mut self, result: UsageResult, cx: &Context) {
        if let Some(usage) = &mut self.usage {
            usage.finish(result, cx);
        }
    }

    fn update_usage(&mut self, cx: &Context) {
        let Some(half_life) = cx.store.queues().settings().usage_half_life else { return };
        if self.usage_sampler.take(0, cx) {
            let usage = self.usage.get_or_insert_with(|| UsageKeeper::new(half_life, cx.date));
            usage.set_use(&samples::fractions(cx.cluster.queues()), cx.date);
        }
        if self.usage.as_mut().is_some_and(|usage| usage.step(cx)) {
            self.shares.invalidate();
            self.status_sampler.invalidate();
        }
    }
}
