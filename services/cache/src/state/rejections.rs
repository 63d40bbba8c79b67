//! Nodes whose kubelets have rejected our pods. A rejected pod frees its room, so without a pause such a node
//! would look the emptiest and swallow one pod after another.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_model::{Change, Name, Node};

use super::ClusterState;

const FIRST_BACKOFF: Duration = Duration::from_secs(10);
const MAX_BACKOFF: Duration = Duration::from_secs(300);
/// After a backoff, this long without a rejection starts the doubling over.
const MEMORY: Duration = Duration::from_secs(600);

struct Backoff {
    length: Duration,
    until: Instant,
    is_over: bool,
}

#[derive(Default)]
pub(super) struct Rejections(HashMap<Name, Backoff>);

impl Rejections {
    pub(super) fn is_backed_off(&self, node: &str) -> bool {
        self.0.get(node).is_some_and(|backoff| !backoff.is_over)
    }

    pub(super) fn backed_off(&self) -> usize {
        self.0.values().filter(|backoff| !backoff.is_over).count()
    }

    /// Pods that were bound together and are rejected one by one make one backoff.
    pub(super) fn add(&mut self, node: &Name, cluster_state: &mut ClusterState, now: Instant) {
        if !self.is_backed_off(node) {
            let length = self.0.get(node).map_or(FIRST_BACKOFF, |last| (last.length * 2).min(MAX_BACKOFF));
            tracing::warn!(
                node = node.as_str(),
                "its kubelet rejected a pod, so this node gets none for {length:?}"
            );
            self.0.insert(node.clone(), Backoff { length, until: now + length, is_over: false });
            mark(node, true, cluster_state);
        }
    }

    pub(super) fn forget(&mut self, node: &str) {
        self.0.remove(node);
    }

    pub(super) fn settle(&mut self, now: Instant, cluster_state: &mut ClusterState) {
        self.0.retain(|node, backoff| {
            if backoff.until <= now && !std::mem::replace(&mut backoff.is_over, true) {
                mark(node, false, cluster_state);
            }
            now < backoff.until + MEMORY
        });
    }
}

fn mark(name: &str, backed_off: bool, cluster_state: &mut ClusterState) {
    if let Some(node) = cluster_state.cluster().node_named(name) {
        cluster_state.apply(Change::Node(Node { backed_off, ..node.clone() }.into()));
    }
}
