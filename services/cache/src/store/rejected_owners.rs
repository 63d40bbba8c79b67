//! The owners whose pods kubelets have rejected lately.
//!
//! A controller replaces a rejected pod at once, so the replacement avoids the nodes that rejected its siblings. If it
//! is rejected too, the owner's pods wait, or the controller would create failed pods as fast as they can be bound.

use std::{collections::VecDeque, fmt::Write, sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::{Condition, Pod, RejectionCause};
use ullage_mesh::Backoff;
use ullage_model::{Name, NodeSelector, NodeSelectorTerm, Operator, Requirement, SchedulingSpec, Shared};

use crate::reason::Reason;

const PAUSE: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));
/// How long after the pause the nodes are still avoided.
const AVOIDANCE: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(300));
/// After that, this long without a rejection starts the doubling over.
const RESET_AFTER: Duration = Duration::from_secs(600);
/// Past this many, the node that rejected a pod the longest ago is tried again.
const MAX_NODES: usize = 64;
/// Lost races with another scheduler cause rejections too, so it takes this many pauses to blame the pods for those.
const PAUSES_BEFORE_BLAME: u32 = 3;

struct OwnerBackoff {
    /// The owner's next pod would probably be rejected too, so evicting others for it would be in vain.
    is_at_fault: bool,
    /// How many times the owner's pods have been paused since one last started.
    pauses: u32,
    /// `None` once the pause is over.
    paused_until: Option<Instant>,
    nodes: VecDeque<Name>,
    avoided_until: Instant,
}

/// By the owner's UID.
#[derive(Default)]
pub(crate) struct RejectedOwners(HashMap<Name, OwnerBackoff>);

impl RejectedOwners {
    /// Pods that are rejected during a pause were bound before it, and do not make it longer. Says whether the
    /// owner's pending pods are affected, which they are not while they are paused anyway.
    pub(crate) fn add(&mut self, owner: &Name, node: &Name, cause: RejectionCause, now: Instant) -> bool {
        let is_first = !self.0.contains_key(owner);
        let backoff = self.0.entry(owner.clone()).or_insert_with(|| OwnerBackoff {
            is_at_fault: false,
            pauses: 0,
            paused_until: None,
            nodes: VecDeque::new(),
            avoided_until: now + AVOIDANCE.delay(0),
        });
        let was_paused = backoff.paused_until.is_some();
        if !is_first && !was_paused {
            let until = now + PAUSE.delay(backoff.pauses);
            backoff.paused_until = Some(until);
            backoff.avoided_until = until + AVOIDANCE.delay(backoff.pauses);
            backoff.pauses = backoff.pauses.saturating_add(1);
        }
        backoff.is_at_fault |=
            backoff.pauses >= if cause == RejectionCause::Pod { 1 } else { PAUSES_BEFORE_BLAME };
        backoff.nodes.retain(|other| other != node);
        if backoff.nodes.len() == MAX_NODES {
            backoff.nodes.pop_front();
        }
        backoff.nodes.push_back(node.clone());
        !was_paused
    }

    /// One of the owner's pods has started, so some nodes do admit them. Says whether its pods may preempt again.
    pub(crate) fn note_start(&mut self, owner: &str) -> bool {
        self.0.get_mut(owner).is_some_and(|backoff| {
            backoff.pauses = 0;
            std::mem::take(&mut backoff.is_at_fault)
        })
    }

    pub(crate) fn forbid_preemption(&self, pod: &Pod) -> bool {
        pod.owner.as_ref().and_then(|owner| self.0.get(&owner.uid)).is_some_and(|backoff| backoff.is_at_fault)
    }

    /// Returns the owners whose pods may now go to more nodes.
    pub(crate) fn expire(&mut self, now: Instant) -> Vec<Name> {
        let mut changed = Vec::new();
        self.0.retain(|owner, backoff| {
            let has_resumed = backoff.paused_until.take_if(|until| *until <= now).is_some();
            let has_more_nodes =
                backoff.avoided_until <= now && !std::mem::take(&mut backoff.nodes).is_empty();
            let is_over = backoff.avoided_until + RESET_AFTER <= now;
            if has_resumed || has_more_nodes || is_over {
                changed.push(owner.clone());
            }
            !is_over
        });
        changed
    }

    /// The pod's scheduling spec without the nodes to avoid, or why the pod must wait.
    pub(crate) fn spec_for(&self, pod: &Pod) -> Result<Arc<SchedulingSpec>, Condition> {
        let (Some(owner), Some(backoff)) = (&pod.owner, self.of(pod)) else {
            return Ok(pod.template.clone());
        };
        if backoff.paused_until.is_some() {
            return Err(Reason::RejectedByKubelets.with(format!(
                "kubelets have rejected several pods of {} {}, so its pods wait before the next attempt; \
                 the status of its failed pods says why",
                owner.kind, owner.name
            )));
        }
        let values = Vec::from_iter(backoff.nodes.iter().cloned());
        let not_these = Requirement { key: "metadata.name".into(), operator: Operator::NotIn, values };
        let mut spec = SchedulingSpec::clone(&pod.template);
        match &mut spec.node_affinity {
            // A term without requirements matches no node, and must go on doing so.
            Some(selector) => {
                for term in selector.terms.iter_mut().filter(|term| **term != NodeSelectorTerm::default()) {
                    term.fields.push(not_these.clone());
                }
            }
            None => {
                let term = NodeSelectorTerm { labels: Vec::new(), fields: vec![not_these] };
                spec.node_affinity = Some(NodeSelector { terms: vec![term] });
            }
        }
        Ok(Arc::new(spec).shared())
    }

    /// Adds to the message that says why the pod waits, if it avoids any node or may not preempt.
    pub(crate) fn explain(&self, pod: &Pod, message: &mut String) {
        if let Some(backoff) = self.of(pod) {
            let count = backoff.nodes.len();
            let _ = write!(
                message,
                "; {count} node(s) count as not matched, as their kubelets have just rejected a pod of the same owner"
            );
        }
        if self.forbid_preemption(pod) {
            *message += "; it preempts nobody until a kubelet has admitted a pod of its owner";
        }
    }

    fn of(&self, pod: &Pod) -> Option<&OwnerBackoff> {
        self.0.get(&pod.owner.as_ref()?.uid).filter(|backoff| !backoff.nodes.is_empty())
    }
}
