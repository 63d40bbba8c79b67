//! The writes that allocate ResourceClaims and reserve them for assumed pods, and those that take that back.
//!
//! The API server checks nothing about devices, so the leader must know who has each. A claim's devices are held from the
//! commit until its write has an outcome, and from then on by the claim as that write left it. One write for each claim is
//! under way at a time, and the pods that come meanwhile share the next.

mod allocation;
mod requests;

use std::{collections::VecDeque, sync::Arc};

use foldhash::{HashMap, HashSet};
use ullage_k8s::Pod;
use ullage_model::{
    Name, PodDevices,
    devices::{AllocatedClaim, ClaimAllocation},
    with_fields,
};

pub(crate) use self::requests::{Progress, Request, Step, Target};
use crate::{
    context::Context,
    key::{CommitId, UnitKey},
    writes::{ClaimOperation, ClaimResult, ClaimUser, ClaimWrite, PodRef, Write},
};

/// Claims are keyed by `NAMESPACE/NAME`, and pods by UID.
#[derive(Debug, Default)]
pub(crate) struct ClaimUpdater {
    claims: HashMap<Name, Operations>,
    /// The claims that have an operation to start.
    due: Vec<Name>,
    /// The claims that have an operation for each pod, once for each operation.
    of_pod: HashMap<Name, Vec<Name>>,
    /// How many writes that allocate or reserve are under way.
    reserving: usize,
    /// The claims of finished pods for which a write has been queued.
    unused: HashSet<Name>,
}

#[derive(Debug, Default)]
struct Operations {
    queue: VecDeque<Arc<ClaimOperation>>,
    /// The first has been started.
    is_started: bool,
}

/// What came of one operation.
pub(crate) struct Finished {
    pub(crate) users: Vec<ClaimUser>,
    /// Why the claim is not reserved for them, if it was to be.
    pub(crate) error: Option<String>,
}

impl ClaimUpdater {
    /// Holds the devices for a pod that is about to be assumed on `node`, and queues the writes. Returns its claims' keys.
    pub(crate) fn reserve(
        &mut self,
        pod: &Pod,
        node: &Name,
        given: PodDevices,
        commit: CommitId,
        cx: &mut Context,
    ) -> Vec<Name> {
        if given.claims.is_empty() {
            return Vec::new();
        }
        let user = user_of(pod, Some(commit));
        let mut own_keys = pod.devices.iter().flat_map(|it| it.claim_keys());
        let mut keys = Vec::new();
        for ClaimAllocation { devices, .. } in given.claims {
            let node_selector = cx.cluster.devices().node_selector(&devices, node);
            let mut decided = with_fields!(AllocatedClaim { devices, node_selector });
            let users = vec![user.clone()];
            let (key, operation) = match own_keys.next() {
                Some(key) if let Some(allocated) = cx.cluster.devices().claim(key) => {
                    decided.node_selector.clone_from(&allocated.node_selector);
                    (key.clone(), ClaimOperation::Reserve { users, decided, allocation: None })
                }
                Some(key) => {
                    let allocation =
                        cx.store.devices().claim(key).map(|claim| allocation::of(claim, &decided, cx));
                    (key.clone(), ClaimOperation::Reserve { users, decided, allocation })
                }
                None => allocation::for_extended_resources(pod, user.clone(), decided, cx),
            };
            self.add(&key, operation, cx);
            keys.push(key);
        }
        keys
    }

    /// Takes a pod that is not assumed out of its claims, and clears those that are left with no user. If
    /// `clears_unreserved`, that includes the claims which had none and tie the pod to some nodes.
    pub(crate) fn release(&mut self, pod: &Pod, clears_unreserved: bool, cx: &mut Context) {
        let Some(needs) = &pod.devices else { return };
        let user = user_of(pod, None);
        for key in needs.claim_keys() {
            let is_held = cx.cluster.devices().claim(key).is_some_and(|it| {
                it.users.contains(&pod.uid)
                    || clears_unreserved && it.users.is_empty() && it.node_selector.is_some()
            });
            if is_held && !self.is_releasing_from(key, &pod.uid) {
                self.add(key, ClaimOperation::Release { users: vec![user.clone()] }, cx);
            }
        }
        self.delete_extended_claims(pod, cx);
    }

    /// Deletes the claims that were made for the extended resources of a pod that is not assumed.
    pub(crate) fn delete_extended_claims(&mut self, pod: &Pod, cx: &mut Context) {
        let Some(needs) = pod.devices.as_ref().filter(|it| !it.extended.is_empty()) else { return };
        let being_made = self
            .of_pod
            .get(&pod.uid)
            .into_iter()
            .flatten()
            .filter(|key| !needs.claim_keys().any(|own| own == *key));
        let stored = cx.store.devices().extended_claims_of(&pod.uid);
        let alive = stored.filter(|key| {
            cx.store.devices().claim(key).is_some_and(|it| !it.is_terminating || it.allocation.is_some())
        });
        for key in Vec::from_iter(being_made.chain(alive).chain(&needs.extended_claim).cloned()) {
            if !self.is_releasing_from(&key, &pod.uid) {
                self.add(&key, ClaimOperation::Delete { user: user_of(pod, None) }, cx);
            }
        }
    }

    /// Clears the claims for finished pods' extended resources, which Kubernetes 1.34 keeps until the pods are deleted.
    pub(crate) fn release_unused(&mut self, cx: &mut Context) {
        let store = cx.store.devices();
        self.unused.retain(|key| store.unused().contains(key));
        for claim in store.unused().iter().filter_map(|key| store.claim(key)) {
            if self.unused.insert(claim.key.clone()) {
                let namespace = claim.key.split_once('/').unwrap_or_default().0;
                let owner = claim.reserved_for.iter().filter(|it| Some(&it.uid) == claim.controller.as_ref());
                let users = owner.map(|it| ClaimUser {
                    pod: PodRef { namespace: namespace.into(), name: it.name.clone(), uid: it.uid.clone() },
                    unit: UnitKey::of_single_pod(&it.uid),
                    commit: None,
                });
                self.add(&claim.key, ClaimOperation::Release { users: users.collect() }, cx);
            }
        }
    }

    /// Whether a write for the pod is queued or under way.
    pub(crate) fn is_busy_with(&self, uid: &str) -> bool {
        self.of_pod.contains_key(uid)
    }

    pub(crate) fn is_releasing(&self, uid: &Name) -> bool {
        self.of_pod.get(uid).into_iter().flatten().any(|key| self.is_releasing_from(key, uid))
    }

    /// How many binds wait for a write that is under way.
    pub(crate) fn reserving(&self) -> usize {
        self.reserving
    }

    /// The result's claim must be in the store by now.
    pub(crate) fn finish(
        &mut self,
        ClaimResult { key, error, .. }: ClaimResult,
        cx: &mut Context,
    ) -> Option<Finished> {
        let operations = self.claims.get_mut(&key).filter(|it| it.is_started)?;
        let operation = operations.queue.pop_front()?;
        operations.is_started = false;
        if operations.queue.is_empty() {
            self.claims.remove(&key);
        } else {
            self.due.push(key.clone());
        }
        self.reserving -= usize::from(operation.decided().is_some());
        for PodRef { uid, .. } in operation.users().iter().map(|user| &user.pod) {
            let keys = self.of_pod.entry(uid.clone()).or_default();
            if let Some(at) = keys.iter().position(|other| *other == key) {
                keys.swap_remove(at);
            }
            if keys.is_empty() {
                self.of_pod.remove(uid);
            }
        }
        self.hold(&key, cx);
        let error = error.map(|why| format!("the ResourceClaim {key} {why}"));
        Some(Finished { users: operation.users().to_vec(), error })
    }

    pub(crate) fn add_due(&mut self, writes: &mut Vec<Write>, cx: &Context) {
        for key in std::mem::take(&mut self.due) {
            if let Some(Operations { queue, is_started: is_started @ false }) = self.claims.get_mut(&key)
                && let Some(operation) = queue.front().cloned()
            {
                *is_started = true;
                self.reserving += usize::from(operation.decided().is_some());
                let known = cx.store.devices().claim(&key).cloned();
                writes.push(Write::Claim(ClaimWrite { key, known, operation }.into()));
            }
        }
    }

    fn add(&mut self, key: &Name, operation: ClaimOperation, cx: &mut Context) {
        for user in operation.users() {
            self.of_pod.entry(user.pod.uid.clone()).or_default().push(key.clone());
        }
        let Operations { queue, is_started } = self.claims.entry(key.clone()).or_default();
        if queue.is_empty() {
            self.due.push(key.clone());
        }
        let is_last_started = *is_started && queue.len() == 1;
        match (queue.back_mut().filter(|_| !is_last_started).and_then(Arc::get_mut), operation) {
            (Some(ClaimOperation::Release { users }), ClaimOperation::Release { users: more })
            | (
                Some(ClaimOperation::Reserve { users, .. }),
                ClaimOperation::Reserve { users: more, allocation: None, .. },
            ) => {
                users.extend(more);
            }
            (_, operation) => queue.push_back(operation.into()),
        }
        self.hold(key, cx);
    }

    fn is_releasing_from(&self, key: &str, uid: &Name) -> bool {
        let mut for_pod =
            self.operations(key).filter(|it| it.users().iter().any(|user| user.pod.uid == *uid));
        for_pod.next_back().is_some_and(|last| last.decided().is_none())
    }

    fn operations(&self, key: &str) -> impl DoubleEndedIterator<Item = &Arc<ClaimOperation>> + Clone {
        self.claims.get(key).into_iter().flat_map(|it| &it.queue)
    }

    /// Has the cluster count the claim as allocated for the pods whose writes have no outcome yet.
    fn hold(&self, key: &Name, cx: &mut Context) {
        let reserving = self.operations(key).filter(|it| it.decided().is_some());
        let decided = reserving.clone().find_map(|it| it.decided()).cloned().map(|mut decided| {
            decided.users = reserving.flat_map(|it| it.users()).map(|user| user.pod.uid.clone()).collect();
            Arc::new(decided)
        });
        cx.cluster.assume_claim(key, decided, cx.store.devices().allocation(key));
    }
}

fn user_of(pod: &Pod, commit: Option<CommitId>) -> ClaimUser {
    ClaimUser { pod: pod.into(), unit: UnitKey::of_pod(pod), commit }
}
