//! Nodes whose kubelets have rejected our pods. A rejected pod frees its resources, so without a backoff such a
//! node would look the emptiest and get one pod after another.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;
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
}

#[derive(Default)]
pub(crate) struct Rejections(HashMap<Name, NodeBackoff>);

impl Rejections {
    pub(crate) fn is_backed_off(&self, node: &str) -> bool {
        self.0.get(node).is_some_and(|backoff| !backoff.is_over)
    }

    pub(crate) fn backed_off(&self) -> usize {
        self.0.values().filter(|backoff| !backoff.is_over).count()
    }

    /// Pods that were bound together and are rejected one by one make one backoff.
    pub(crate) fn add(&mut self, node: &Name, cluster: &mut ClusterState, now: Instant) {
        if !self.is_backed_off(node) {
            let earlier = self.0.get(node).map_or(0, |last| last.earlier.saturating_add(1));
            let length = BACKOFF.delay(earlier);
            tracing::warn!(
                node = node.as_str(),
                "its kubelet rejected a pod, so this node gets none for {length:?}"
            );
            self.0.insert(node.clone(), NodeBackoff { earlier, until: now + length, is_over: false });
            mark(node, true, cluster);
        }
    }

    pub(crate) fn forget(&mut self, node: &str) {
        self.0.remove(node);
    }

    pub(crate) fn expire(&mut self, cluster: &mut ClusterState, now: Instant) {
        self.0.retain(|node, backoff| {
            if backoff.until <= now && !std::mem::replace(&mut backoff.is_over, true) {
                mark(node, false, cluster);
            }
            now < backoff.until + RESET_AFTER
        });
    }
}

fn mark(name: &str, backed_off: bool, cluster: &mut ClusterState) {
    if let Some(node) = cluster.node_named(name) {
        cluster.apply(Change::Node(Node { backed_off, ..node.clone() }.into()));
    }
}
