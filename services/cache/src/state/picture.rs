//! The cluster as the cache sees it, holds included, with a sequence number for each change.

use std::collections::VecDeque;

use ullage_model::{Change, Cluster, Name, NodeId};
use ullage_proto::cache::Cursor;

use crate::feed::{Feed, Snapshot};

const GAINS_LEN: usize = 4096;

pub(super) struct Picture {
    cluster: Cluster,
    feed: Feed,
    sequence: u64,
    unpublished: Vec<Change>,
    /// The nodes that may have come to fit more, each with the sequence after its change.
    gains: VecDeque<(u64, Name)>,
    /// Gains up to this sequence have been dropped.
    gains_dropped: u64,
    /// The sequence after a node last came, went or changed its labels.
    topology_changed: u64,
}

impl Picture {
    pub(super) fn new(feed: Feed) -> Self {
        Self {
            cluster: Cluster::default(),
            feed,
            sequence: 0,
            unpublished: Vec::new(),
            gains: VecDeque::new(),
            gains_dropped: 0,
            topology_changed: 0,
        }
    }

    pub(super) fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub(super) fn cursor(&self) -> Cursor {
        self.feed.cursor(self.sequence)
    }

    pub(super) fn apply(&mut self, change: Change) {
        let labels_of = |name| self.cluster.node_named(name).map(|node| &node.labels);
        let (gainer, moves_domains) = match &change {
            Change::Node(node) => (Some(&node.name), labels_of(&node.name) != Some(&node.labels)),
            Change::NodeRemoved(_) => (None, true),
            Change::Report(report) => (Some(&report.node), false),
            Change::ReportRemoved(_) => (None, false),
            Change::Occupant(new) => {
                let old = self.cluster.occupant(&new.uid);
                (
                    old.filter(|old| old.node != new.node || old.requests != new.requests)
                        .map(|old| &old.node),
                    false,
                )
            }
            Change::OccupantRemoved(uid) => (self.cluster.occupant(uid).map(|old| &old.node), false),
        };
        let gainer = gainer.cloned();
        if !self.cluster.apply(change.clone()) {
            return;
        }
        self.sequence += 1;
        self.unpublished.push(change);
        if moves_domains {
            self.topology_changed = self.sequence;
        }
        self.gains.extend(gainer.map(|node| (self.sequence, node)));
        if self.gains.len() > GAINS_LEN
            && let Some((sequence, _)) = self.gains.pop_front()
        {
            self.gains_dropped = sequence;
        }
    }

    pub(super) fn publish(&mut self) {
        self.feed.publish(&mut self.unpublished);
    }

    pub(super) fn snapshot(&mut self) -> Snapshot {
        self.publish();
        Snapshot { changes: self.cluster.snapshot(), cursor: self.cursor() }
    }

    /// The nodes that may have come to fit more after `sequence`. `None` if that is too long ago to know.
    pub(super) fn gains_since(&self, sequence: u64) -> Option<Vec<NodeId>> {
        let recent = self.gains.iter().rev().take_while(|(at, _)| *at > sequence);
        (sequence >= self.gains_dropped).then(|| {
            let mut ids: Vec<_> = recent.filter_map(|(_, name)| self.cluster.id(name)).collect();
            ids.sort_unstable();
            ids.dedup();
            ids
        })
    }

    pub(super) fn topology_changed_since(&self, sequence: u64) -> bool {
        self.topology_changed > sequence
    }
}
