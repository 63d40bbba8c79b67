//! Binds pods: one API write each, repeated until its outcome is known.

mod volumes;

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::{Api, Client};
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, sleep_until, timeout},
};
use tokio_util::task::TaskTracker;
use ullage_k8s::{RequestError, annotations, within_deadline, zones_annotation};
use ullage_mesh::{Retry, Span};

use crate::{
    actor::{Inbox, Input},
    election::LeaseStatus,
    metrics::Metrics,
    state::{Bind, BindResult},
};

/// Each request in flight takes a connection of its own.
const MAX_IN_FLIGHT: usize = 256;
/// First attempts, and repeats, each start so many at a time. More would not be answered any sooner.
const CONCURRENCY: usize = 32;
/// A request that takes longer leaves its lane, so that pods behind a hung webhook do not hold up the rest.
const SLOW: Duration = Duration::from_secs(1);
/// A pod is told once its bind has gone unsettled for this long.
const STALLED: Duration = Duration::from_secs(5);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// Below our own deadline, so that the server gives up before a retry is sent.
const SERVER_TIMEOUT: Duration = Duration::from_secs(10);

/// The bind requests that have been sent and not answered.
#[derive(Clone)]
pub(crate) struct InFlight(Arc<Semaphore>);

impl InFlight {
    /// Completes once those that are in flight now have been answered or given up.
    pub(crate) async fn answered(&self) {
        let _ = self.0.acquire_many(MAX_IN_FLIGHT as u32).await;
    }
}

#[derive(Clone)]
pub(crate) struct Binder {
    client: Client,
    lease_status: watch::Receiver<LeaseStatus>,
    inbox: Inbox,
    metrics: Arc<Metrics>,
    in_flight: InFlight,
    first_attempts: Arc<Semaphore>,
    repeats: Arc<Semaphore>,
    tasks: TaskTracker,
}

#[derive(Debug, PartialEq, Eq)]
enum Outcome {
    Bound,
    /// The pod is gone or already has a node. The watch will show which, and the hold stands until then.
    Outdated,
    Denied,
    /// It may have landed, or may yet.
    Unknown,
}

impl Binder {
    pub(crate) fn new(
        client: Client,
        lease_status: watch::Receiver<LeaseStatus>,
        inbox: Inbox,
        metrics: Arc<Metrics>,
    ) -> Self {
        let in_flight = InFlight(Arc::new(Semaphore::new(MAX_IN_FLIGHT)));
        let [first_attempts, repeats] = [(); 2].map(|()| Arc::new(Semaphore::new(CONCURRENCY)));
        Self {
            client,
            lease_status,
            inbox,
            metrics,
            in_flight,
            first_attempts,
            repeats,
            tasks: TaskTracker::new(),
        }
    }

    pub(crate) fn start(&self, bind: Bind) {
        let binder = self.clone();
        self.tasks.spawn(async move {
            let span = bind.commit_span.child("cache.bind");
            span.set("k8s.pod.name", || bind.pod.name.to_string());
            span.set("k8s.node.name", || bind.node.to_string());
            let denial = span.around(binder.settle(&bind, &span)).await;
            let _ = binder
                .inbox
                .send(Input::Bound(BindResult {
                    uid: bind.pod.uid,
                    term: bind.term,
                    has_siblings: bind.next.is_some(),
                    denial,
                }))
                .await;
        });
    }

    pub(crate) fn in_flight(&self) -> InFlight {
        self.in_flight.clone()
    }

    /// Completes when no bind is left.
    pub(crate) async fn drained(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Returns the API server's words if it denied the bind.
    async fn settle(&self, bind: &Bind, span: &Span) -> Option<String> {
        let mut retry: Option<Retry> = None;
        // When the first attempt was sent, and until when any that got no clear answer may still land.
        let (mut first_sent, mut in_doubt_until, mut is_reported) = (None, None, false);
        loop {
            let limit = if retry.is_some() { &self.repeats } else { &self.first_attempts };
            let Some((result, sent)) = self.attempt(bind, limit, span).await else {
                span.fail("the term ended");
                return None;
            };
            let mut outcome = classify(&result);
            self.metrics.binds.count(match outcome {
                Outcome::Bound => "bound",
                Outcome::Outdated => "overtaken",
                Outcome::Denied => "denied",
                Outcome::Unknown => "unknown",
            });
            // Admission comes before storage, so a denial says nothing about an earlier attempt.
            if let (Outcome::Denied, Some(until)) = (&outcome, in_doubt_until) {
                outcome = Box::pin(self.look_up(bind, until)).await;
            }
            let error = match result {
                Err(error) if outcome != Outcome::Outdated => error,
                _ => {
                    tracing::debug!(pod = %bind.pod, node = bind.node.as_str(), ?outcome, "bind settled");
                    return None;
                }
            };
            let why = error.to_string();
            if outcome == Outcome::Denied {
                span.fail(&why);
                tracing::warn!(pod = %bind.pod, error = ullage_mesh::clip(&why), "a bind was denied");
                return Some(why);
            }
            if error.code().is_none_or(|code| code == 408 || code >= 500) {
                in_doubt_until = Some(sent + SERVER_TIMEOUT);
            }
            if first_sent.get_or_insert(sent).elapsed() >= STALLED
                && !std::mem::replace(&mut is_reported, true)
            {
                let _ = self
                    .inbox
                    .send(Input::Stalled { uid: bind.pod.uid.clone(), term: bind.term, why: why.clone() })
                    .await;
            }
            retry
                .get_or_insert_with(|| Retry::new(format!("binding {}", bind.pod), MAX_BACKOFF))
                .failed(&why)
                .await;
        }
    }

    /// The answer, and when the request was sent. `None` if the term has ended.
    async fn attempt(
        &self,
        bind: &Bind,
        limit: &Semaphore,
        span: &Span,
    ) -> Option<(Result<(), RequestError>, Instant)> {
        let place = limit.acquire().await.ok()?;
        let _connection = self.in_flight.0.acquire().await.ok()?;
        let left = self.lease_status.borrow().time_left_in(bind.term)?;
        // Boxed, so that the many binds that wait for a lane carry no room for a request.
        let (sent, mut request) = (Instant::now(), Box::pin(self.post(bind, left.min(SERVER_TIMEOUT), span)));
        if let Ok(result) = timeout(SLOW, &mut request).await {
            return Some((result, sent));
        }
        drop(place);
        Some((request.await, sent))
    }

    /// Reads the pod, once no earlier attempt can be under way.
    async fn look_up(&self, Bind { pod, .. }: &Bind, in_doubt_until: Instant) -> Outcome {
        sleep_until(in_doubt_until).await;
        let _place = self.repeats.acquire().await;
        match within_deadline(Api::<Pod>::namespaced(self.client.clone(), &pod.namespace).get_opt(&pod.name))
            .await
        {
            Ok(Some(Pod { metadata, spec: Some(PodSpec { node_name: None, .. }), .. }))
                if metadata.uid.as_deref() == Some(&pod.uid) =>
            {
                Outcome::Denied
            }
            Ok(_) => Outcome::Outdated,
            Err(_) => Outcome::Unknown,
        }
    }

    async fn post(
        &self,
        Bind { pod, node, term, commit, next, zones, .. }: &Bind,
        timeout: Duration,
        span: &Span,
    ) -> Result<(), RequestError> {
        let notes = [
            (annotations::TERM, Some(term.to_string())),
            (annotations::COMMIT, Some(commit.to_string())),
            (annotations::COMMIT_NEXT, next.as_ref().map(ToString::to_string)),
            (annotations::NUMA, (!zones.is_empty()).then(|| zones_annotation(zones))),
            (annotations::TRACEPARENT, span.is_sampled().then(|| span.traceparent())),
        ];
        let notes = notes.into_iter().filter_map(|(key, value)| Some((key.into(), value?)));
        pod.id().bind(&self.client, node, notes.collect(), timeout).await
    }
}

fn classify(result: &Result<(), RequestError>) -> Outcome {
    // The API server tells its own conflicts apart only by their text. Any other 409 is a webhook's.
    const OVERTAKEN: [&str; 3] = ["already assigned to node", "UID in precondition", "is being deleted"];
    let status = match result {
        Ok(()) => return Outcome::Bound,
        Err(RequestError::Unanswered(_) | RequestError::Undecodable(_)) => return Outcome::Unknown,
        Err(RequestError::Answered(status)) => status,
    };
    match status.code {
        404 if status.reason == "NotFound" => Outcome::Outdated,
        409 if OVERTAKEN.iter().any(|text| status.message.contains(text)) => Outcome::Outdated,
        // Admission comes before storage, whatever code a webhook or its absence gives.
        _ if status.message.contains("failed calling webhook")
            || status.message.contains("denied the request") =>
        {
            Outcome::Denied
        }
        401 | 408 | 429 => Outcome::Unknown,
        400..500 => Outcome::Denied,
        _ => Outcome::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[test]
    fn only_a_clear_refusal_gives_up_a_hold() {
        for (code, reason, message, want) in [
            (404, "NotFound", "pods \"p\" not found", Outcome::Outdated),
            (409, "Conflict", "pod p is already assigned to node \"n\"", Outcome::Outdated),
            (
                409,
                "Conflict",
                "Precondition failed: UID in precondition: a, UID in object meta: b",
                Outcome::Outdated,
            ),
            (409, "", "admission webhook \"w\" denied the request", Outcome::Denied),
            (500, "InternalError", "Internal error occurred: failed calling webhook \"w\"", Outcome::Denied),
            (500, "InternalError", "etcdserver: request timed out", Outcome::Unknown),
            (403, "Forbidden", "", Outcome::Denied),
            (422, "Invalid", "", Outcome::Denied),
            (429, "TooManyRequests", "", Outcome::Unknown),
            (504, "Timeout", "", Outcome::Unknown),
        ] {
            let status = Status::failure(message, reason).with_code(code).boxed();
            assert_eq!(classify(&Err(RequestError::Answered(status))), want, "{code} {message}");
        }
        assert_eq!(classify(&Err(RequestError::Unanswered("reset".into()))), Outcome::Unknown);
    }
}
