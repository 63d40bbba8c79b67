//! Evicts the pods that the leader has given up on.

use std::sync::Arc;

use kube::Client;
use tokio::sync::{Semaphore, watch};
use ullage_k8s::RequestError;
use ullage_model::Name;

use crate::{
    actor::{Inbox, Input},
    election::Standing,
    metrics::Metrics,
    notifier::Notifier,
    state::{Eviction, EvictionResult, PREEMPTED, PodRef},
};

const MAX_IN_FLIGHT: usize = 8;

/// The pod's UID and the API server's words, if it answered.
type Refusal = Option<(Name, String)>;

#[derive(Clone)]
pub(crate) struct Evictor {
    client: Client,
    standing: watch::Receiver<Standing>,
    inbox: Inbox,
    notifier: Notifier,
    metrics: Arc<Metrics>,
    in_flight: Arc<Semaphore>,
}

impl Evictor {
    pub(crate) fn new(
        client: Client,
        standing: watch::Receiver<Standing>,
        inbox: Inbox,
        notifier: Notifier,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            client,
            standing,
            inbox,
            notifier,
            metrics,
            in_flight: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
        }
    }

    pub(crate) fn start(&self, eviction: Eviction) {
        let evictor = self.clone();
        tokio::spawn(async move {
            let outcome = evictor.evict_in_order(&eviction).await;
            let (is_done, refusal) = (outcome.is_ok(), outcome.err().flatten());
            let result = EvictionResult { key: eviction.key, term: eviction.term, is_done, refusal };
            let _ = evictor.inbox.send(Input::Evicted(result)).await;
        });
    }

    /// Stops at the first that fails.
    async fn evict_in_order(&self, Eviction { pods, why, term, .. }: &Eviction) -> Result<(), Refusal> {
        let _permit = self.in_flight.acquire().await;
        // Nobody is preempted for a plan of which a part would be refused.
        for pod in pods.iter().filter(|_| pods.len() > 1 && why.reason == PREEMPTED) {
            if let Err(error) = pod.id().evict(&self.client, true).await
                && !matches!(error.code(), Some(404 | 409))
            {
                return Err(failed(pod, &error, "cannot preempt a pod"));
            }
        }
        // A gang goes one pod at a time. If this term ends half way, the marks tell the next one to go on.
        for pod in pods.iter().filter(|_| pods.len() > 1) {
            if let Err(error) = self.notifier.mark_for_eviction(pod, why).await
                && !matches!(error.code(), Some(404 | 409 | 422))
            {
                return Err(failed(pod, &error, "cannot mark a pod for eviction"));
            }
        }
        for pod in pods {
            if self.standing.borrow().term() != Some(*term) {
                return Err(None);
            }
            match pod.id().evict(&self.client, false).await {
                Ok(()) => {
                    self.metrics.evictions.count("evicted");
                    tracing::warn!(%pod, why = why.message.as_str(), "evicted a pod");
                    self.notifier.record(pod, "Warning", &why.reason, &why.message).await;
                }
                // It is gone already, or the name is another pod's by now.
                Err(error) if matches!(error.code(), Some(404 | 409)) => {
                    self.metrics.evictions.count("overtaken")
                }
                Err(error) => {
                    self.metrics.evictions.count("failed");
                    return Err(failed(pod, &error, "cannot evict a pod"));
                }
            }
        }
        Ok(())
    }
}

fn failed(pod: &PodRef, error: &RequestError, what: &str) -> Refusal {
    let words = ullage_mesh::clip(&error.to_string());
    tracing::warn!(%pod, error = words, "{what}");
    error.code().map(|_| (pod.uid.clone(), words))
}
