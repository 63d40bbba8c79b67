//! Binds pods: one API write each, repeated until its outcome is known.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::task::TaskTracker;
use ullage_k8s::{RequestError, annotations, within_deadline, zones_annotation};
use ullage_mesh::{Retry, Span};
use ullage_model::Resources;

use super::{
    claim_writer::{self, SERVER_TIMEOUT},
    lease_status::LeaseStatus,
    volume_binder,
};
use crate::{
    input::{Inbox, Input},
    metrics::{BindOutcome, ClaimOutcome, Metrics},
    writes::{Bind, ClaimWrite, VolumeWrite, WriteResult},
};

/// Each request in flight takes a connection of its own.
const MAX_IN_FLIGHT: usize = 256;
/// The concurrency limit for first attempts, and that for retries. More would not be answered any sooner.
const CONCURRENCY: usize = 32;
/// A request that takes longer stops counting against its limit, so that pods behind a hung webhook do not hold up
/// the rest.
const SLOW: Duration = Duration::from_secs(1);
/// A pod gets a condition once its bind's outcome has been unknown for this long.
const STALLED: Duration = Duration::from_secs(5);
/// A kubelet has this long to see a change to its Node.
const KUBELET_WATCH_TIME: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// A request's attempts that got no clear answer.
struct Failures {
    retry: Retry,
    /// When the first was sent, until the pod has a condition about it.
    unreported_since: Option<Instant>,
}

/// The bind requests that have been sent and not answered.
#[derive(Clone)]
pub(crate) struct InFlight(Arc<Semaphore>);

impl InFlight {
    /// Completes once those that are in flight now have been answered or given up.
    pub(crate) async fn answered(&self) {
        let _ = self.0.acquire_many(MAX_IN_FLIGHT as u32).await;
    }
}

/// Sends binds, within concurrency limits, for as long as their term lasts.
#[derive(Clone)]
pub(crate) struct Binder {
    client: Client,
    lease_status: watch::Receiver<LeaseStatus>,
    inbox: Inbox,
    metrics: Arc<Metrics>,
    in_flight: InFlight,
    first_attempts: Arc<Semaphore>,
    retries: Arc<Semaphore>,
    tasks: TaskTracker,
}

impl Binder {
    pub(super) fn new(
        client: Client,
        lease_status: watch::Receiver<LeaseStatus>,
        inbox: Inbox,
        metrics: Arc<Metrics>,
    ) -> Self {
        let in_flight = InFlight(Arc::new(Semaphore::new(MAX_IN_FLIGHT)));
        let [first_attempts, retries] = [(); 2].map(|()| Arc::new(Semaphore::new(CONCURRENCY)));
        Self {
            client,
            lease_status,
            inbox,
            metrics,
            in_flight,
            first_attempts,
            retries,
            tasks: TaskTracker::new(),
        }
    }

    pub(super) fn start(&self, bind: Bind) {
        let binder = self.clone();
        self.tasks.spawn(async move {
            let span = bind.commit_span.child("cache.bind");
            span.set("k8s.pod.name", || bind.pod.name.to_string());
            span.set("k8s.node.name", || bind.node.to_string());
            let denial = span.around(binder.bind(&bind, &span)).await;
            let _ = binder.inbox.send(Input::Written(bind.commit.term, bind.result(denial))).await;
        });
    }

    /// Volume writes count against the same concurrency limit as binds.
    pub(super) fn start_volume(&self, write: VolumeWrite) {
        let binder = self.clone();
        tokio::spawn(async move {
            let commit = write.commit;
            let permit = binder.first_attempts.acquire().await;
            if binder.lease_status.borrow().time_left_in(commit.term).is_none() {
                return;
            }
            let result = volume_binder::patch(&binder.client, &write).await;
            drop(permit);
            if let Err(error) = result {
                let error = format!("cannot bind the claim {}: {error}", write.claim.key);
                let _ = binder
                    .inbox
                    .send(Input::Written(
                        commit.term,
                        WriteResult::PreBindFailed { unit: write.unit, commit, error },
                    ))
                    .await;
            }
        });
    }

    /// Each request for a claim counts as a bind does, and is sent only while its term lasts.
    pub(super) fn start_claim(&self, write: ClaimWrite, term: u64) {
        let binder = self.clone();
        tokio::spawn(async move {
            let send = |request| {
                let client = &binder.client;
                let send = async move |left| {
                    within_deadline(client.request_text(claim_writer::encode(&request, term, left)?)).await
                };
                binder.attempt(term, &binder.first_attempts, send).map(|it| it.map(|(answer, _)| answer))
            };
            if let Some(result) = claim_writer::write(write, send).await {
                let outcome =
                    if result.error.is_some() { ClaimOutcome::Failed } else { ClaimOutcome::Written };
                binder.metrics.claim_writes.count(outcome);
                let _ = binder.inbox.send(Input::Written(term, WriteResult::Claim(result))).await;
            }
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

    /// Returns the API server's message if it denied the bind. Any other end is left to the watch, or to the next term.
    async fn bind(&self, bind: &Bind, span: &Span) -> Option<String> {
        if let Some(resources) = &bind.unlisted
            && let Err(why) = Box::pin(self.list_on_node(bind, resources)).await
        {
            span.fail(&why);
            return Some(why);
        }
        let mut failures = None;
        // Until when an attempt that got no clear answer may still take effect.
        let mut in_doubt_until = None;
        loop {
            let limit = if failures.is_some() { &self.retries } else { &self.first_attempts };
            let Some((result, sent)) =
                self.attempt(bind.commit.term, limit, |left| self.post(bind, left, span)).await
            else {
                span.fail("the term ended");
                return None;
            };
            let mut outcome = classify(&result);
            self.metrics.binds.count(outcome);
            // Admission runs before the pod is read from etcd, so this denial does not show that an earlier attempt failed.
            if let (BindOutcome::Denied, Some(until)) = (&outcome, in_doubt_until) {
                outcome = Box::pin(self.look_up(bind, until)).await;
            }
            let error = match result {
                Err(error) if outcome != BindOutcome::AlreadyBoundOrDeleted => error,
                _ => {
                    tracing::debug!(pod = %bind.pod, node = bind.node.as_str(), ?outcome, "bind finished");
                    return None;
                }
            };
            let why = error.to_string();
            if outcome == BindOutcome::Denied {
                span.fail(&why);
                tracing::warn!(pod = %bind.pod, error = ullage_mesh::clip(&why), "a bind was denied");
                return Some(why);
            }
            if error.code().is_none_or(|code| code == 408 || code >= 500) {
                in_doubt_until = Some(sent + SERVER_TIMEOUT);
            }
            self.back_off(bind, &mut failures, sent, why).await;
        }
    }

    /// Waits for the next attempt after one that was `sent` and got no clear answer.
    async fn back_off(&self, bind: &Bind, failures: &mut Option<Failures>, sent: Instant, why: String) {
        let failures = failures.get_or_insert_with(|| Failures {
            retry: Retry::new(format!("binding {}", bind.pod), MAX_BACKOFF),
            unreported_since: Some(sent),
        });
        if failures.unreported_since.take_if(|since| since.elapsed() >= STALLED).is_some() {
            let stalled = WriteResult::BindStalled { uid: bind.pod.uid.clone(), error: why.clone() };
            let _ = self.inbox.send(Input::Written(bind.commit.term, stalled)).await;
        }
        failures.retry.failed(&why).await;
    }

    /// A kubelet rejects a pod that asks for a resource under `kubernetes.io/` which its Node does not list.
    async fn list_on_node(&self, bind: &Bind, resources: &Resources) -> Result<(), String> {
        let amounts: Value =
            resources.iter().map(|(name, amount)| (name.as_str(), amount.to_string())).collect();
        let patch = Patch::Merge(json!({"status": {"capacity": amounts, "allocatable": amounts}}));
        let (nodes, params) = (Api::<Node>::all(self.client.clone()), PatchParams::default());
        let mut failures = None;
        let send = |_| within_deadline(nodes.patch_status(&bind.node, &params, &patch));
        while let Some((Err(error), sent)) = self.attempt(bind.commit.term, &self.first_attempts, send).await
        {
            let why = format!("cannot list {resources} in the status of the Node {}: {error}", bind.node);
            if classify(&Err(error)) != BindOutcome::Unknown {
                return Err(why);
            }
            self.back_off(bind, &mut failures, sent, why).await;
        }
        sleep(KUBELET_WATCH_TIME).await;
        Ok(())
    }

    /// Calls `send` with the time that the server may take. Returns the answer, and when the request was sent. `None` if the term has ended.
    async fn attempt<F: Future>(
        &self,
        term: u64,
        limit: &Semaphore,
        send: impl FnOnce(Duration) -> F,
    ) -> Option<(F::Output, Instant)> {
        let permit = limit.acquire().await.ok()?;
        let _connection = self.in_flight.0.acquire().await.ok()?;
        let left = self.lease_status.borrow().time_left_in(term)?;
        // Boxed, so that the many binds that wait for a permit hold no memory for a request.
        let (sent, mut request) = (Instant::now(), Box::pin(send(left.min(SERVER_TIMEOUT))));
        if let Ok(result) = timeout(SLOW, &mut request).await {
            return Some((result, sent));
        }
        drop(permit);
        Some((request.await, sent))
    }

    /// Reads the pod, once no earlier attempt can be under way.
    async fn look_up(&self, Bind { pod, .. }: &Bind, in_doubt_until: Instant) -> BindOutcome {
        sleep_until(in_doubt_until).await;
        let _permit = self.retries.acquire().await;
        match within_deadline(Api::<Pod>::namespaced(self.client.clone(), &pod.namespace).get_opt(&pod.name))
            .await
        {
            Ok(Some(Pod { metadata, spec: Some(PodSpec { node_name: None, .. }), .. }))
                if metadata.uid.as_deref() == Some(&pod.uid) =>
            {
                BindOutcome::Denied
            }
            Ok(_) => BindOutcome::AlreadyBoundOrDeleted,
            Err(_) => BindOutcome::Unknown,
        }
    }

    async fn post(
        &self,
        Bind { pod, node, commit, next, minimum, queue, zones, backfilled_for, .. }: &Bind,
        timeout: Duration,
        span: &Span,
    ) -> Result<(), RequestError> {
        let values = [
            (annotations::TERM, Some(commit.term.to_string())),
            (annotations::COMMIT, Some(commit.to_string())),
            (annotations::COMMIT_NEXT, next.as_ref().map(ToString::to_string)),
            (annotations::COMMIT_MINIMUM, minimum.map(|minimum| minimum.to_string())),
            (annotations::CHARGED_QUEUE, queue.as_ref().map(ToString::to_string)),
            (annotations::BACKFILLED_FOR, backfilled_for.as_ref().map(ToString::to_string)),
            (annotations::NUMA, (!zones.is_empty()).then(|| zones_annotation(zones))),
            (annotations::TRACEPARENT, span.is_sampled().then(|| span.traceparent())),
        ];
        let values = values.into_iter().filter_map(|(key, value)| Some((key.into(), value?)));
        pod.id().bind(&self.client, node, values.collect(), timeout).await
    }
}

fn classify(result: &Result<(), RequestError>) -> BindOutcome {
    // The API server tells its own conflicts apart only by their text. Any other 409 is a webhook's.
    const OWN_CONFLICTS: [&str; 3] = ["already assigned to node", "UID in precondition", "is being deleted"];
    let status = match result {
        Ok(()) => return BindOutcome::Bound,
        Err(RequestError::Unanswered(_) | RequestError::Undecodable(_)) => return BindOutcome::Unknown,
        Err(RequestError::Answered(status)) => status,
    };
    match status.code {
        404 if status.reason == "NotFound" => BindOutcome::AlreadyBoundOrDeleted,
        409 if OWN_CONFLICTS.iter().any(|text| status.message.contains(text)) => {
            BindOutcome::AlreadyBoundOrDeleted
        }
        // A request that fails admission never reaches etcd, whatever status code the webhook causes.
        _ if status.message.contains("failed calling webhook")
            || status.message.contains("denied the request") =>
        {
            BindOutcome::Denied
        }
        401 | 408 | 429 => BindOutcome::Unknown,
        400..500 => BindOutcome::Denied,
        _ => BindOutcome::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[test]
    fn only_a_clear_refusal_counts_as_a_denial() {
        for (code, reason, message, want) in [
            (404, "NotFound", "pods \"p\" not found", BindOutcome::AlreadyBoundOrDeleted),
            (409, "Conflict", "pod p is already assigned to node \"n\"", BindOutcome::AlreadyBoundOrDeleted),
            (
                409,
                "Conflict",
                "Precondition failed: UID in precondition: a, UID in object meta: b",
                BindOutcome::AlreadyBoundOrDeleted,
            ),
            (409, "", "admission webhook \"w\" denied the request", BindOutcome::Denied),
            (
                500,
                "InternalError",
                "Internal error occurred: failed calling webhook \"w\"",
                BindOutcome::Denied,
            ),
            (500, "InternalError", "etcdserver: request timed out", BindOutcome::Unknown),
            (403, "Forbidden", "", BindOutcome::Denied),
            (422, "Invalid", "", BindOutcome::Denied),
            (429, "TooManyRequests", "", BindOutcome::Unknown),
            (504, "Timeout", "", BindOutcome::Unknown),
        ] {
            let status = Status::failure(message, reason).with_code(code).boxed();
            assert_eq!(classify(&Err(RequestError::Answered(status))), want, "{code} {message}");
        }
        assert_eq!(classify(&Err(RequestError::Unanswered("reset".into()))), BindOutcome::Unknown);
    }
}
