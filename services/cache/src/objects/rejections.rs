//! Nodes whose kubelets have rejected our pods. A rejected pod frees its resources, so without a backoff such a
//! node would look the emptiest and get one pod after another.
//!
//! A backoff closes the node to everyone, so one tenant must not be able to cause many. If the reason could be the pod
//! as well as the node, each owner causes at most one backoff, which ends as soon as another node rejects that owner too.

use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;
use ullage_k8s::{Phase, Pod, RejectionCause};
use ullage_mesh::Backoff;
use ullage_model::{Change, Name, Node};

use crate::cluster_state::ClusterState;

const BACKOFF: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(300));
/// After a backoff, this long without a rejection starts the doubling over.
const RESET_AFTER: Duration = Duration::from_secs(600);

struct NodeBackoff {
    /// How many the node has had in a row before this one.
    earlier: u32,
    until: Instant,
    is_over: bool,
    /// The owner whose pod caused the backoff, unless something else speaks against the node too.
    caused_by: Option<Name>,
}

/// An owner's rejections that could be the node's fault or the pod's.
struct Suspicion {
    /// The node that rejected the owner first.
    node: Name,
    last: Instant,
}

#[derive(Default)]
pub(crate) struct Rejections {
    nodes: HashMap<Name, NodeBackoff>,
    /// By the owner's UID. The pods without an owner count as one for each namespace.
    owners: HashMap<Name, Suspicion>,
    /// The UIDs of our pods that are bound and have not started.
    starting: HashSet<Name>,
}

impl Rejections {
    pub(crate) fn is_backed_off(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|backoff| !backoff.is_over)
    }

    pub(crate) fn backed_off(&self) -> usize {
        self.nodes.values().filter(|backoff| !backoff.is_over).count()
    }

    /// Notes the phase of one of our pods. Says whether the pod was bound and had not started.
    ///
    /// A kubelet that restarts admits its pods again. Rejecting one that had run says nothing about new pods.
    pub(crate) fn observe(&mut self, pod: &Pod) -> bool {
        if pod.node.is_some() && pod.phase == Phase::Pending {
            !self.starting.insert(pod.uid.clone())
        } else {
            self.starting.remove(&pod.uid)
        }
    }

    pub(crate) fn forget_pod(&mut self, uid: &str) {
        self.starting.remove(uid);
    }

    /// The kubelet of `node` has rejected `pod`, which never ran.
    pub(crate) fn add(&mut self, pod: &Pod, node: &Name, cluster: &mut ClusterState, now: Instant) {
        let owner = pod.owner.as_ref().map_or(&pod.namespace, |owner| &owner.uid);
        match pod.rejection_cause {
            RejectionCause::Node => self.back_off(node, None, cluster, now),
            RejectionCause::NodeOrPod => match self.owners.get_mut(owner) {
                None => {
                    self.owners.insert(owner.clone(), Suspicion { node: node.clone(), last: now });
                    self.back_off(node, Some(owner), cluster, now);
                }
                Some(suspicion) => {
                    suspicion.last = now;
                    let first = &suspicion.node;
                    if first != node
                        && self.nodes.get(first).is_some_and(|it| it.caused_by.as_ref() == Some(owner))
                    {
                        self.nodes.remove(first);
                        mark(first, false, cluster);
                    }
                }
            },
            _ => {}
        }
    }

    /// Pods that were bound together and are rejected one by one make one backoff.
    fn back_off(&mut self, node: &Name, owner: Option<&Name>, cluster: &mut ClusterState, now: Instant) {
        let last = self.nodes.get_mut(node);
        let earlier = match last {
            Some(last) if !last.is_over => return last.caused_by = None,
            Some(last) => last.earlier.saturating_add(1),
            None => 0,
        };
        let length = BACKOFF.delay(earlier);
        tracing::warn!(
            node = node.as_str(),
            "its kubelet rejected a pod, so this node gets none for {length:?}"
        );
        let backoff = NodeBackoff { earlier, until: now + length, is_over: false, caused_by: owner.cloned() };
        self.nodes.insert(node.clone(), backoff);
        mark(node, true, cluster);
    }

    pub(crate) fn forget(&mut self, node: &str) {
        self.nodes.remove(node);
    }

    pub(crate) fn expire(&mut self, cluster: &mut ClusterState, now: Instant) {
        self.nodes.retain(|node, backoff| {
            if backoff.until <= now && !std::mem::replace(&mut backoff.is_over, true) {
                mark(node, false, cluster);
            }
            now < backoff.until + RESET_AFTER
        });
        self.owners.retain(|_, suspicion| now < suspicion.last + RESET_AFTER);
    }
}

fn mark(name: &str, backed_off: bool, cluster: &mut ClusterState) {
    if let Some(node) = cluster.node_named(name) {
        cluster.apply(Change::Node(Node { backed_off, ..node.clone() }.into()));
    }
}
