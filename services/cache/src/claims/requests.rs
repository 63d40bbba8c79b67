//! The next request of a write to a claim, given the claim as it was last read.
//!
//! Every patch of a claim has its resource version. So a request may be repeated, and once a later version has been read,
//! an attempt that got no answer can no longer take effect.

use std::collections::BTreeSet;

use http::Method;
use serde_json::{Value, json};
use ullage_k8s::devices::{FINALIZER, ResourceClaim};
use ullage_model::devices::AllocatedClaim;

use crate::{
    store::MAX_CLAIM_USERS,
    writes::{ClaimOperation, ClaimResult, ClaimUser, ClaimWrite},
};

/// How far a write has got.
pub(crate) struct Progress {
    /// As it was last read.
    pub(crate) claim: Option<ResourceClaim>,
    /// It has been found not to exist since.
    pub(crate) is_gone: bool,
    /// Once the pod has been patched or read: the name of the claim that its status has for extended resources.
    pub(crate) named_by_pod: Option<Option<String>>,
}

pub(crate) enum Step {
    Send(Request),
    Done,
    /// The text follows the claim's name.
    Failed(String),
}

/// A patch is a JSON merge patch.
pub(crate) struct Request {
    pub(crate) method: Method,
    pub(crate) path: String,
    pub(crate) body: Value,
    pub(crate) target: Target,
}

/// What the answer to a request is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    Claim,
    /// The claim is gone, or is terminating.
    DeletedClaim,
    Pod,
}

impl ClaimWrite {
    pub(crate) fn start(&mut self) -> Progress {
        Progress { claim: self.known.take(), is_gone: false, named_by_pod: None }
    }

    pub(crate) fn result(&self, progress: Progress, error: Option<String>) -> ClaimResult {
        ClaimResult { key: self.key.clone(), claim: progress.claim.map(Box::new), error }
    }

    /// Whether a failure may end the write. One that frees devices is repeated until it succeeds.
    pub(crate) fn may_fail(&self) -> bool {
        self.operation.decided().is_some()
    }

    /// The request that reads the claim.
    pub(crate) fn get(&self) -> Request {
        Request { method: Method::GET, path: self.path(), body: Value::Null, target: Target::Claim }
    }

    /// `uid` is that of the claim when the write began.
    pub(crate) fn next(
        &self,
        Progress { claim, is_gone, named_by_pod }: &Progress,
        uid: Option<&str>,
    ) -> Step {
        let (_, name) = self.key.split_once('/').unwrap_or_default();
        let claim = claim.as_ref().filter(|it| !is_gone && uid.is_none_or(|uid| it.uid == uid));
        match (&*self.operation, claim) {
            (ClaimOperation::Reserve { .. }, None) => Step::Failed("has been deleted".into()),
            (ClaimOperation::Reserve { users, decided, allocation }, Some(claim)) => {
                self.reserve(claim, users, decided, allocation.as_ref())
            }
            (ClaimOperation::Release { .. }, None) => Step::Done,
            (ClaimOperation::Release { users }, Some(claim)) => self.release(claim, users),
            (ClaimOperation::Create { claim: body, .. }, None) => {
                let path = self.path().rsplit_once('/').unwrap_or_default().0.into();
                Step::Send(Request { method: Method::POST, path, body: body.clone(), target: Target::Claim })
            }
            (ClaimOperation::Create { user, decided, allocation, pod_status, .. }, Some(claim)) => {
                match (self.reserve(claim, std::slice::from_ref(user), decided, Some(allocation)), named_by_pod) {
                    (Step::Done, None) => patch_pod(user, pod_status.clone()),
                    (Step::Done, Some(named)) if named.as_deref() != Some(name) => Step::Failed(
                        "cannot be named in its pod's status: the pod is gone, or the feature gate DRAExtendedResource is off".into(),
                    ),
                    (step, _) => step,
                }
            }
            (ClaimOperation::Delete { user }, _) if named_by_pod.is_none() => patch_pod(user, Value::Null),
            (ClaimOperation::Delete { .. }, None) => Step::Done,
            (ClaimOperation::Delete { user }, Some(claim)) => {
                match self.release(claim, std::slice::from_ref(user)) {
                    Step::Done => self.delete(claim),
                    step => step,
                }
            }
        }
    }

    fn reserve(
        &self,
        claim: &ResourceClaim,
        users: &[ClaimUser],
        decided: &AllocatedClaim,
        allocation: Option<&Value>,
    ) -> Step {
        let devices = |it: &AllocatedClaim| {
            BTreeSet::from_iter(it.devices.iter().map(|it| (it.request.clone(), it.device.clone())))
        };
        let is_new = |user: &&ClaimUser| claim.reserved_for.iter().all(|it| it.uid != user.pod.uid);
        let new = Vec::from_iter(users.iter().filter(is_new).map(|it| &it.pod));
        let mut status = match (&claim.allocation, allocation) {
            _ if claim.is_terminating => return Step::Failed("is being deleted".into()),
            (Some(stored), _)
                if devices(stored) != devices(decided) || stored.node_selector != decided.node_selector =>
            {
                return Step::Failed("has been allocated by someone else".into());
            }
            (Some(_), _) if new.is_empty() => return Step::Done,
            (Some(_), _) => json!({}),
            (None, None) => return Step::Failed("has lost its allocation".into()),
            (None, Some(allocation)) => json!({"allocation": allocation}),
        };
        if claim.reserved_for.len() + new.len() > MAX_CLAIM_USERS {
            return Step::Failed(format!("cannot have more than {MAX_CLAIM_USERS} users"));
        }
        if !claim.finalizers.iter().any(|it| it == FINALIZER) {
            return self
                .set_finalizers(claim, claim.finalizers.iter().map(String::as_str).chain([FINALIZER]));
        }
        let new = new.iter().map(|pod| json!({"resource": "pods", "name": pod.name, "uid": pod.uid}));
        status["reservedFor"] = claim.reserved_for.iter().map(|it| json!(it)).chain(new).collect();
        self.patch_status(claim, status)
    }

    /// An allocation with no user would never be cleared, so the last user takes it along.
    fn release(&self, claim: &ResourceClaim, users: &[ClaimUser]) -> Step {
        let left = Vec::from_iter(
            claim.reserved_for.iter().filter(|it| users.iter().all(|user| user.pod.uid != it.uid)),
        );
        match left.len() {
            0 if claim.allocation.is_some() => {
                self.patch_status(claim, json!({"allocation": null, "reservedFor": null, "devices": null}))
            }
            count if count < claim.reserved_for.len() => {
                self.patch_status(claim, json!({"reservedFor": left}))
            }
            _ => Step::Done,
        }
    }

    fn delete(&self, claim: &ResourceClaim) -> Step {
        if claim.allocation.is_none() && claim.finalizers.iter().any(|it| it == FINALIZER) {
            return self.set_finalizers(
                claim,
                claim.finalizers.iter().map(String::as_str).filter(|it| *it != FINALIZER),
            );
        }
        if claim.is_terminating {
            return Step::Done;
        }
        let body = json!({"preconditions": {"uid": claim.uid}});
        Step::Send(Request { method: Method::DELETE, path: self.path(), body, target: Target::DeletedClaim })
    }

    fn set_finalizers<'a>(&self, claim: &ResourceClaim, finalizers: impl Iterator<Item = &'a str>) -> Step {
        let body = json!({"metadata": {"resourceVersion": claim.resource_version, "finalizers": Vec::from_iter(finalizers)}});
        Step::Send(Request { method: Method::PATCH, path: self.path(), body, target: Target::Claim })
    }

    fn patch_status(&self, claim: &ResourceClaim, status: Value) -> Step {
        let body = json!({"metadata": {"resourceVersion": claim.resource_version}, "status": status});
        Step::Send(Request {
            method: Method::PATCH,
            path: format!("{}/status", self.path()),
            body,
            target: Target::Claim,
        })
    }

    fn path(&self) -> String {
        let (namespace, name) = self.key.split_once('/').unwrap_or_default();
        format!("/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims/{name}")
    }
}

fn patch_pod(ClaimUser { pod, .. }: &ClaimUser, status: Value) -> Step {
    Step::Send(Request {
        method: Method::PATCH,
        path: format!("/api/v1/namespaces/{}/pods/{}/status", pod.namespace, pod.name),
        body: json!({"metadata": {"uid": pod.uid}, "status": {"extendedResourceClaimStatus": status}}),
        target: Target::Pod,
    })
}
