//! The cluster as the cache sees it, holds included, with a sequence number for each change.

use std::{collections::VecDeque, sync::Arc};

use ullage_model::{
    Change, Cluster, Counter, Grant, Member, Name, NodeId, Occupant, Place, Profile, Unit, Violation,
};
use ullage_proto::cache::Cursor;

use crate::feed::{Feed, Snapshot};

const LOG_LEN: usize = 4096;

/// A change that can matter to a pod on any node.
pub(super) enum Stir {
    /// This pod came or went.
    Pod(Arc<Profile>),
    /// A volume became available, or a claim or a place to attach one became free.
    Storage,
    /// A namespace or a budget changed.
    Other,
}

/// The latest of something, each with the sequence after its change.
struct Log<T> {
    entries: VecDeque<(u64, T)>,
    /// Entries up to this sequence have been dropped.
    dropped: u64,
}

impl<T> Log<T> {
    fn new() -> Self {
        Self { entries: VecDeque::new(), dropped: 0 }
    }

    fn extend(&mut self, sequence: u64, entries: impl IntoIterator<Item = T>) {
        self.entries.extend(entries.into_iter().map(|entry| (sequence, entry)));
        while self.entries.len() > LOG_LEN {
            self.dropped = self.entries.pop_front().map_or(0, |(at, _)| at);
        }
    }

    /// `None` if `sequence` is too long ago.
    fn since(&self, sequence: u64) -> Option<impl Iterator<Item = &T>> {
        let recent = self.entries.iter().rev().take_while(move |(at, _)| *at > sequence);
        (sequence >= self.dropped).then(|| recent.map(|(_, entry)| entry))
    }
}

pub(super) struct Picture {
    cluster: Cluster,
    feed: Feed,
    sequence: u64,
    unpublished: Vec<Change>,
    counter: Counter,
    /// The nodes that may have come to fit more.
    gains: Log<Name>,
    stirs: Log<Stir>,
    /// The sequence after a node last came, went or changed its labels or taints.
    topology_changed: u64,
    /// The sequence after a Node last changed in any way.
    nodes_changed: u64,
}

impl Picture {
    pub(super) fn new(feed: Feed) -> Self {
        Self {
            cluster: Cluster::default(),
            feed,
            sequence: 0,
            unpublished: Vec::new(),
            counter: Counter::default(),
            gains: Log::new(),
            stirs: Log::new(),
            topology_changed: 0,
            nodes_changed: 0,
        }
    }

    pub(super) fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// No watcher hears of what is done through this.
    pub(super) fn scratch(&mut self) -> &mut Cluster {
        &mut self.cluster
    }

    pub(super) fn cursor(&self) -> Cursor {
        self.feed.cursor(self.sequence)
    }

    pub(super) fn apply(&mut self, change: Change) {
        let layout_of = |name| self.cluster.node_named(name).map(|node| (&node.labels, &node.taints));
        let (gainer, moves_domains) = match &change {
            Change::Node(node) => {
                (Some(&node.name), layout_of(&node.name) != Some((&node.labels, &node.taints)))
            }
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
            Change::Namespace(..) | Change::Volume(..) | Change::Budget(..) | Change::Gang(..) => {
                (None, false)
            }
        };
        let (gainer, stirs) = (gainer.cloned(), self.stirs_of(&change));
        if !self.cluster.apply(change.clone()) {
            return;
        }
        self.sequence += 1;
        if matches!(change, Change::Node(_) | Change::NodeRemoved(_)) {
            self.nodes_changed = self.sequence;
        }
        self.unpublished.push(change);
        if moves_domains {
            self.topology_changed = self.sequence;
        }
        self.gains.extend(self.sequence, gainer);
        self.stirs.extend(self.sequence, stirs);
    }

    fn stirs_of(&self, change: &Change) -> Vec<Stir> {
        let (old, new) = match change {
            Change::Occupant(new) => (self.cluster.occupant(&new.uid), Some(new)),
            Change::OccupantRemoved(uid) => (self.cluster.occupant(uid), None),
            Change::Volume(_, Some(_)) => return vec![Stir::Storage],
            Change::Namespace(..) | Change::Budget(..) => return vec![Stir::Other],
            _ => return Vec::new(),
        };
        let is_same =
            |a: &Occupant, b: &Occupant| (&a.node, &a.pod, &a.mounts) == (&b.node, &b.pod, &b.mounts);
        if old.zip(new).is_some_and(|(old, new)| is_same(old, new)) {
            return Vec::new();
        }
        let pods = old.into_iter().chain(new).filter_map(|occupant| occupant.pod.clone()).map(Stir::Pod);
        pods.chain(old.filter(|old| !old.mounts.is_empty()).map(|_| Stir::Storage)).collect()
    }

    /// Nothing is changed.
    pub(super) fn check(&mut self, unit: &Unit, place: &Place) -> Result<Vec<Grant>, Violation> {
        unit.check(place, &mut self.cluster, &mut self.counter)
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
        let mut ids: Vec<_> = self.gains.since(sequence)?.filter_map(|name| self.cluster.id(name)).collect();
        ids.sort_unstable();
        ids.dedup();
        Some(ids)
    }

    /// Whether anything after `sequence` may bear on the unit's rules about other pods and volumes.
    pub(super) fn has_stirred(&self, unit: &Unit, sequence: u64) -> bool {
        let kinds = || unit.members.chunk_by(|a, b| a.template == b.template).map(|run| &run[0]);
        let is_about = |pod: &Profile, member: &Member| {
            let (terms, spread) = (&member.template.presence.terms, &member.template.spread);
            let mut own = terms.iter().map(|term| &term.pods).chain(spread.iter().map(|spread| &spread.pods));
            own.any(|pods| pods.matches(&pod.namespace, &pod.labels, &self.cluster))
                || pod
                    .presence
                    .terms
                    .iter()
                    .any(|term| term.pods.matches(&unit.namespace, &member.labels, &self.cluster))
        };
        let has_claims = unit.members.iter().any(|member| !member.claims.is_empty());
        self.stirs.since(sequence).is_none_or(|mut stirs| {
            stirs.any(|stir| match stir {
                Stir::Pod(pod) => kinds().any(|member| is_about(pod, member)),
                Stir::Storage => has_claims,
                Stir::Other => true,
            })
        })
    }

    pub(super) fn nodes_changed_since(&self, sequence: u64) -> bool {
        self.nodes_changed > sequence
    }

    pub(super) fn topology_changed_since(&self, sequence: u64) -> bool {
        self.topology_changed > sequence
    }
}
