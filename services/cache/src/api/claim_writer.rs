//! Sends the requests of one write to a ResourceClaim, until its outcome is known.

use std::time::Duration;

use http::{Method, header::CONTENT_TYPE};
use serde_json::Value;
use tokio::time::{Instant, sleep_until};
use ullage_k8s::{Decode, RequestError, devices::ResourceClaim};
use ullage_mesh::Retry;

use crate::{
    claims::{Progress, Request, Step, Target},
    writes::{ClaimResult, ClaimWrite},
};

/// Below the client's deadline, so that the server gives up on a request before it is repeated.
pub(crate) const SERVER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// So many conflicts are retried at once. A shared claim changes whenever one of its pods ends.
const QUICK_RETRIES: usize = 4;

/// `send` gives the API server's answer, or `None` once the term has ended. Then this does too.
pub(crate) async fn write<F: Future<Output = Option<Result<String, RequestError>>>>(
    mut write: ClaimWrite,
    send: impl Fn(Request) -> F,
) -> Option<ClaimResult> {
    let mut progress = write.start();
    let uid = progress.claim.as_ref().map(|claim| claim.uid.clone());
    let mut retry: Option<Retry> = None;
    let (mut in_doubt_until, mut conflicts) = (None, 0);
    // A claim that is to be freed may have changed in a way that nothing here would show by a conflict.
    let mut must_read = !write.may_fail();
    loop {
        let request = match (must_read, write.next(&progress, uid.as_deref())) {
            (true, _) => write.get(),
            (false, Step::Send(request)) => request,
            (false, Step::Done) => return Some(write.result(progress, None)),
            (false, Step::Failed(why)) => return Some(write.result(progress, Some(why))),
        };
        let (target, is_read, is_creation) = (request.target, must_read, request.method == Method::POST);
        let sent = Instant::now();
        let error = match send(request).await?.and_then(|answer| read(&answer, target, &mut progress)) {
            Ok(()) => {
                must_read = target == Target::DeletedClaim;
                continue;
            }
            Err(error) => error,
        };
        must_read = true;
        match (error.code(), target) {
            (Some(404), Target::Claim) if !is_creation => (progress.is_gone, must_read) = (true, false),
            (Some(404), Target::DeletedClaim) => {}
            (Some(404 | 409 | 422), Target::Pod) if is_about_uid(&error) => {
                progress.named_by_pod = Some(None)
            }
            (Some(409), _) if conflicts < QUICK_RETRIES => conflicts += 1,
            (code, _) => {
                let is_denial = code
                    .is_some_and(|code| matches!(code, 400..500) && !matches!(code, 401 | 408 | 409 | 429))
                    || error.to_string().contains("failed calling webhook");
                if is_denial && !is_read && write.may_fail() {
                    // Admission runs before the claim is read from etcd, so this does not show that an earlier attempt failed.
                    match in_doubt_until.take() {
                        Some(until) => sleep_until(until).await,
                        None => {
                            return Some(write.result(progress, Some(format!("cannot be written: {error}"))));
                        }
                    }
                } else if !is_read && code.is_none_or(|code| code == 408 || code >= 500) {
                    in_doubt_until = Some(sent + SERVER_TIMEOUT);
                }
                let retry = retry.get_or_insert_with(|| {
                    Retry::new(format!("writing the ResourceClaim {}", write.key), MAX_BACKOFF)
                });
                retry.failed(&error.to_string()).await;
            }
        }
    }
}

/// The HTTP request. The chart's admission policy reads the term from the field manager.
pub(super) fn encode(
    request: &Request,
    term: u64,
    timeout: Duration,
) -> Result<http::Request<Vec<u8>>, RequestError> {
    let Request { method, path, body, .. } = request;
    let manager = if matches!(*method, Method::PATCH | Method::POST) {
        format!("&fieldManager=ullage-term-{term}")
    } else {
        String::new()
    };
    let kind = if *method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
    let uri = format!("{path}?timeout={}ms{manager}", timeout.as_millis().max(1));
    let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
    let request = http::Request::builder().method(method).uri(uri).header(CONTENT_TYPE, kind).body(body);
    request.map_err(|error| kube::Error::HttpError(error).into())
}

fn read(answer: &str, target: Target, progress: &mut Progress) -> Result<(), RequestError> {
    match target {
        Target::Claim => {
            let object = serde_json::from_str(answer).map_err(RequestError::Undecodable)?;
            progress.claim = Some(ResourceClaim::decode(object).map_err(RequestError::Unanswered)?);
            progress.is_gone = false;
        }
        Target::Pod => {
            let pod: Value = serde_json::from_str(answer).map_err(RequestError::Undecodable)?;
            let name = pod["status"]["extendedResourceClaimStatus"]["resourceClaimName"].as_str();
            progress.named_by_pod = Some(name.map(Into::into));
        }
        Target::DeletedClaim => {}
    }
    Ok(())
}

/// Whether the pod is gone, or its name is another's by now.
fn is_about_uid(error: &RequestError) -> bool {
    error.is_object_gone() || error.to_string().contains("metadata.uid")
}
