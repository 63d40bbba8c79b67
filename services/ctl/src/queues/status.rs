//! A queue's status, as `-o json` has it.

use std::collections::BTreeMap;

use serde::Serialize;
use ullage_proto::cache::{NodePool, QueuePreemption, QueueStatus};

use crate::output::{Amounts, amounts};

/// Amounts and counts include the queues below.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Queue {
    /// The queue's key.
    pub(super) name: String,
    pub(super) parent: Option<String>,
    /// `open`, `closed` or `invalid`.
    pub(super) state: &'static str,
    pub(super) implicit: bool,
    pub(super) used: Amounts,
    pub(super) non_preemptible: Amounts,
    pub(super) guaranteed: Amounts,
    pub(super) reserved: Amounts,
    pub(super) share: Amounts,
    pub(super) limit: Amounts,
    pub(super) backlog: Amounts,
    pub(super) running_pods: u32,
    pub(super) waiting_pods: u32,
    pub(super) waiting_units: u32,
    pub(super) weight: f64,
    pub(super) order: i32,
    pub(super) namespaces: Vec<String>,
    pub(super) pools: Vec<Pool>,
    /// The value of `--queue-preemption`.
    pub(super) preemption: &'static str,
    pub(super) reclaimable: bool,
    pub(super) min_runtime_seconds: u64,
    pub(super) past_usage: BTreeMap<String, f64>,
    pub(super) problem: Option<String>,
    pub(super) warnings: Vec<String>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Pool {
    pub(super) name: String,
    pub(super) node_selector: BTreeMap<String, String>,
}

impl From<QueueStatus> for Queue {
    fn from(status: QueueStatus) -> Self {
        let given = status.queue.unwrap_or_default();
        let pool =
            |it: NodePool| Pool { name: it.name, node_selector: it.node_selector.into_iter().collect() };
        Self {
            name: status.key,
            state: match (status.problem.is_empty(), status.closed) {
                (false, _) => "invalid",
                (true, true) => "closed",
                (true, false) => "open",
            },
            implicit: status.implicit,
            used: amounts(&status.used),
            non_preemptible: amounts(&status.non_preemptible),
            guaranteed: amounts(&given.guaranteed),
            reserved: amounts(&given.reserved),
            share: amounts(&status.share),
            limit: amounts(&given.limit),
            backlog: amounts(&status.waiting),
            running_pods: status.running_pods,
            waiting_pods: status.waiting_pods,
            waiting_units: status.waiting_units,
            weight: status.weight,
            order: given.order,
            namespaces: status.namespaces,
            preemption: match given.preemption() {
                QueuePreemption::Unspecified => "off",
                QueuePreemption::Guaranteed => "guaranteed",
                QueuePreemption::Share => "share",
            },
            reclaimable: !given.unreclaimable,
            parent: Some(given.parent).filter(|parent| !parent.is_empty()),
            pools: given.pools.into_iter().map(pool).collect(),
            min_runtime_seconds: status.min_runtime_seconds,
            past_usage: status.past_usage.into_iter().collect(),
            problem: Some(status.problem).filter(|problem| !problem.is_empty()),
            warnings: status.warnings,
        }
    }
}

impl Queue {
    /// The resources that the queue has a guaranteed, reserved or limit amount of. Names may repeat.
    pub(super) fn named_resources(&self) -> impl Iterator<Item = &String> {
        self.guaranteed.keys().chain(self.reserved.keys()).chain(self.limit.keys())
    }

    /// Those, and the ones that it uses or waits for.
    pub(super) fn resources(&self) -> impl Iterator<Item = &String> {
        let wanted = self.used.iter().chain(&self.backlog).filter(|&(_, &amount)| amount > 0);
        self.named_resources().chain(wanted.map(|(name, _)| name))
    }
}
