//! Sends the requests that evict pods. The leader decides their order.

use std::sync::Arc;

use kube::Client;
use tokio::sync::watch;
use ullage_k8s::RequestError;

use crate::{
    actor::{Inbox, Input},
    election::LeaseStatus,
    metrics::Metrics,
    state::{Eviction, EvictionOutcome, EvictionResult, Step},
    status_writer::StatusWriter,
};

#[derive(Clone)]
pub(crate) struct Evictor {
    pub(crate) client: Client,
    pub(crate) lease_status: watch::Receiver<LeaseStatus>,
    pub(crate) inbox: Inbox,
    pub(crate) status_writer: StatusWriter,
    pub(crate) metrics: Arc<Metrics>,
}

impl Evictor {
    pub(crate) fn start(&self, eviction: Eviction) {
        let evictor = self.clone();
        tokio::spawn(async move {
            let Eviction { attempt, step, ref pod, ref why, term } = eviction;
            if evictor.lease_status.borrow().term() != Some(term) {
                return;
            }
            let result = evictor.send(&eviction).await;
            let is_evicted = step == Step::Evict && result.is_ok();
            let outcome = evictor.outcome(&eviction, result);
            let _ = evictor.inbox.send(Input::Evicted(EvictionResult { attempt, term, outcome })).await;
            if is_evicted {
                tracing::warn!(%pod, why = why.message.as_str(), "evicted a pod");
                evictor.status_writer.record(pod, "Warning", &why.reason, &why.message).await;
            }
        });
    }

    async fn send(&self, Eviction { step, pod, why, .. }: &Eviction) -> Result<(), RequestError> {
        match step {
            Step::DryRun => pod.id().evict(&self.client, true).await,
            Step::Mark => self.status_writer.mark_for_eviction(pod, Some(why)).await,
            Step::Evict => pod.id().evict(&self.client, false).await,
            Step::Unmark => self.status_writer.mark_for_eviction(pod, None).await,
        }
    }

    fn outcome(
        &self,
        Eviction { step, pod, .. }: &Eviction,
        result: Result<(), RequestError>,
    ) -> EvictionOutcome {
        let (label, outcome) = match result {
            Ok(()) => ("evicted", EvictionOutcome::Done),
            // It is gone already, or the name is another pod's by now.
            Err(error)
                if matches!(
                    (error.code(), step),
                    (Some(404 | 409), _) | (Some(422), Step::Mark | Step::Unmark)
                ) =>
            {
                ("overtaken", EvictionOutcome::Done)
            }
            Err(error) => {
                let what = match step {
                    Step::DryRun => "cannot preempt a pod",
                    Step::Mark => "cannot mark a pod for eviction",
                    Step::Evict => "cannot evict a pod",
                    Step::Unmark => "cannot clear a pod's DisruptionTarget",
                };
                let words = ullage_mesh::clip(&error.to_string());
                tracing::warn!(%pod, error = words, "{what}");
                (
                    "failed",
                    error.code().map_or(EvictionOutcome::Unanswered, |_| EvictionOutcome::Refused(words)),
                )
            }
        };
        if *step == Step::Evict {
            self.metrics.evictions.count(label);
        }
        outcome
    }
}
