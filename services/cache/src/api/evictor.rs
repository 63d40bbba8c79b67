//! Sends the requests that evict pods. The leader decides their order.

use std::{sync::Arc, time::Duration};

use kube::Client;
use tokio::{
    sync::{Mutex, Semaphore, watch},
    time::{Instant, timeout_at},
};
use ullage_k8s::RequestError;

use super::{lease_status::LeaseStatus, status_writer::StatusWriter};
use crate::{
    input::{Inbox, Input},
    metrics::{EventOutcome, EvictOutcome, Metrics},
    writes::{EventType, EvictionOutcome, EvictionRequest, EvictionStep, WriteResult},
};

/// Past this many evictions' events waiting, new ones are dropped.
const MAX_UNSENT_EVENTS: usize = 10_000;
/// While this many requests are in flight, an event gives way to them for up to [`EVENT_DELAY_IN_BURST`].
const BURST: usize = 8;
const EVENT_DELAY_IN_BURST: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Evictor {
    client: Client,
    lease_status: watch::Receiver<LeaseStatus>,
    inbox: Inbox,
    status: StatusWriter,
    metrics: Arc<Metrics>,
    unsent_events: Arc<Semaphore>,
    /// Events are written one at a time, so that they take little of the API server from evictions and binds.
    event_turn: Arc<Mutex<()>>,
    /// How many requests are in flight.
    in_flight: watch::Sender<usize>,
}

impl Evictor {
    pub(super) fn new(
        client: Client,
        lease_status: watch::Receiver<LeaseStatus>,
        inbox: Inbox,
        status: StatusWriter,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (unsent_events, event_turn) = (Arc::new(Semaphore::new(MAX_UNSENT_EVENTS)), Arc::default());
        Self {
            client,
            lease_status,
            inbox,
            status,
            metrics,
            unsent_events,
            event_turn,
            in_flight: watch::Sender::new(0),
        }
    }

    pub(super) fn start(&self, eviction: EvictionRequest, term: u64) {
        let evictor = self.clone();
        tokio::spawn(async move {
            let EvictionRequest { attempt, step, breaks_budget, ref pod, ref why } = eviction;
            if evictor.lease_status.borrow().term() != Some(term) {
                return;
            }
            evictor.in_flight.send_modify(|count| *count += 1);
            let result = evictor.send(&eviction).await;
            evictor.in_flight.send_modify(|count| *count -= 1);
            let is_evicted = step == EvictionStep::Evict && result.is_ok();
            let outcome = evictor.outcome(&eviction, result);
            let _ =
                evictor.inbox.send(Input::Written(term, WriteResult::Eviction { attempt, outcome })).await;
            if is_evicted {
                tracing::warn!(%pod, why = why.message.as_str(), breaks_budget, "evicted a pod");
                evictor.record_event(&eviction).await;
            }
        });
    }

    async fn record_event(&self, EvictionRequest { pod, why, .. }: &EvictionRequest) {
        let Ok(_place) = self.unsent_events.try_acquire() else {
            return self.metrics.events.count(EventOutcome::Dropped);
        };
        let latest = Instant::now() + EVENT_DELAY_IN_BURST;
        let _turn = self.event_turn.lock().await;
        let _ = timeout_at(latest, self.in_flight.subscribe().wait_for(|&count| count < BURST)).await;
        self.status.record_event(pod.id().reference(), EventType::Warning, &why.reason, &why.message).await;
    }

    async fn send(
        &self,
        EvictionRequest { step, breaks_budget, pod, why, .. }: &EvictionRequest,
    ) -> Result<(), RequestError> {
        match step {
            EvictionStep::DryRun | EvictionStep::Evict if *breaks_budget => {
                pod.id().delete(&self.client, *step == EvictionStep::DryRun).await
            }
            EvictionStep::DryRun => pod.id().evict(&self.client, true).await,
            EvictionStep::SetDisruptionTarget => self.status.set_disruption_target(pod, Some(why)).await,
            EvictionStep::Evict => pod.id().evict(&self.client, false).await,
            EvictionStep::ClearDisruptionTarget => self.status.set_disruption_target(pod, None).await,
        }
    }

    fn outcome(
        &self,
        EvictionRequest { step, pod, .. }: &EvictionRequest,
        result: Result<(), RequestError>,
    ) -> EvictionOutcome {
        // The pod is deleted already, or its name is another pod's by now.
        let is_gone = |error: &RequestError| {
            let is_patch =
                matches!(step, EvictionStep::SetDisruptionTarget | EvictionStep::ClearDisruptionTarget);
            error.is_object_gone() || is_patch && error.code() == Some(422)
        };
        let (label, outcome) = match result {
            Ok(()) => (EvictOutcome::Evicted, EvictionOutcome::Done),
            Err(error) if is_gone(&error) => (EvictOutcome::AlreadyDeleted, EvictionOutcome::Done),
            Err(error) => {
                let what = match step {
                    EvictionStep::DryRun => "cannot preempt a pod",
                    EvictionStep::SetDisruptionTarget => "cannot mark a pod for eviction",
                    EvictionStep::Evict => "cannot evict a pod",
                    EvictionStep::ClearDisruptionTarget => "cannot clear a pod's DisruptionTarget",
                };
                let message = ullage_mesh::clip(&error.to_string());
                tracing::warn!(%pod, error = message, "{what}");
                let is_answered = error.code().is_some();
                (
                    EvictOutcome::Failed,
                    if is_answered { EvictionOutcome::Refused(message) } else { EvictionOutcome::Unanswered },
                )
            }
        };
        if *step == EvictionStep::Evict {
            self.metrics.evictions.count(label);
        }
        outcome
    }
}
