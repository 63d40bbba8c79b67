//! Everything that is served, as one snapshot that all readers share.

mod builder;
mod messages;

use std::sync::Arc;

use tokio::sync::watch;
use ullage_proto::informer::{CgroupLayout, Kind, Node, NodeSlo, PodMeta, Topology};

pub(crate) use self::builder::maintain;
use crate::{
    health::{Health, WithHealth},
    host::Cgroups,
};

pub(crate) type Snapshots = watch::Receiver<Arc<Snapshot>>;

/// The informer's state at one moment, in the API's messages. A snapshot never changes once it is published.
#[derive(Clone, Debug)]
pub(crate) struct Snapshot {
    pub(crate) node: WithHealth<Option<Node>>,
    pub(crate) node_slo: WithHealth<NodeSlo>,
    pub(crate) pods: WithHealth<Vec<PodMeta>>,
    pub(crate) layout: WithHealth<Option<CgroupLayout>>,
    pub(crate) topology: WithHealth<Topology>,
    pub(crate) pod_resources: Health,
    pub(crate) kubelet_config: Health,
    /// `None` only in the first snapshot, which is made before anything has been read.
    pub(crate) cgroups: Option<Cgroups>,
    /// For each kind, the number of the snapshot in which it last changed. Zero until the kind has a value.
    revisions: [u64; KINDS.len()],
    number: u64,
}

const KINDS: [Kind; 4] = [Kind::NodeSloSpec, Kind::AllPods, Kind::NodeTopology, Kind::NodeMetadata];

impl Snapshot {
    pub(crate) fn empty() -> Self {
        let unread = || Health::new("");
        Self {
            node: WithHealth::new(unread()),
            node_slo: WithHealth::new(unread()),
            pods: WithHealth::new(unread()),
            layout: WithHealth::new(Health::of_kubelet("cgroups")),
            topology: WithHealth::new(unread()),
            pod_resources: unread(),
            kubelet_config: unread(),
            cgroups: None,
            revisions: Default::default(),
            number: 0,
        }
    }

    pub(crate) fn revision(&self, kind: Kind) -> u64 {
        KINDS
            .into_iter()
            .zip(self.revisions)
            .find(|&(known, _)| known == kind)
            .map_or(0, |(_, revision)| revision)
    }

    /// Whether every source of the topology is done waiting. Until then the topology would lack the kubelet's
    /// allocations.
    pub(crate) fn is_topology_done_waiting(&self) -> bool {
        [&self.topology.health, &self.pod_resources, &self.kubelet_config, &self.pods.health]
            .iter()
            .all(|part| part.is_done_waiting())
    }

    /// Whether some cgroup that is expected has not been found yet.
    fn awaits_cgroups(&self) -> bool {
        self.layout.value.is_none()
            || self.pods.value.iter().any(|pod| pod.running_or_pending && pod.cgroup_dir.is_empty())
            || self.node_slo.value.host_applications.iter().any(|it| it.cgroup_dir.is_empty())
    }

    /// Gives this snapshot the next number, and uses that as the revision of each kind that has changed.
    pub(crate) fn numbered_after(mut self, previous: &Self) -> Self {
        self.number = previous.number + 1;
        self.revisions = KINDS.map(|kind| {
            let (has_value, is_same) = self.compare(previous, kind);
            match previous.revision(kind) {
                0 if !has_value => 0,
                revision if revision > 0 && is_same => revision,
                _ => self.number,
            }
        });
        self
    }

    /// Whether this snapshot has a value for `kind`, and whether that is the same as in `other`.
    fn compare(&self, other: &Self, kind: Kind) -> (bool, bool) {
        match kind {
            Kind::NodeSloSpec => {
                (self.node_slo.health.is_synced(), self.node_slo.value == other.node_slo.value)
            }
            Kind::AllPods => (self.pods.health.is_synced(), self.pods.value == other.pods.value),
            Kind::NodeTopology => {
                // The wording of an error is no change to the machine.
                let settings = |snapshot: &Self| {
                    let mut topology = snapshot.topology.value.clone();
                    if let Some(kubelet) = &mut topology.kubelet {
                        kubelet.configz_error.clear();
                    }
                    topology
                };
                (
                    self.topology.health.is_synced() && self.is_topology_done_waiting(),
                    settings(self) == settings(other),
                )
            }
            Kind::NodeMetadata => {
                let [ours, theirs] = [self, other].map(|snapshot| {
                    snapshot.node.value.as_ref().map(|node| (&node.uid, &node.labels, &node.annotations))
                });
                (self.node.health.is_synced(), ours == theirs)
            }
            Kind::Unspecified => (false, true),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cgroup_that_may_yet_come_is_awaited() {
        let mut snapshot = Snapshot::empty();
        assert!(snapshot.awaits_cgroups());
        snapshot.layout.value = Some(CgroupLayout::default());
        for (dir, running_or_pending, want) in [("pod", true, false), ("", true, true), ("", false, false)] {
            snapshot.pods.value =
                vec![PodMeta { cgroup_dir: dir.into(), running_or_pending, ..PodMeta::default() }];
            assert_eq!(snapshot.awaits_cgroups(), want, "{dir:?} {running_or_pending}");
        }
        snapshot.node_slo.value.host_applications.push(Default::default());
        assert!(snapshot.awaits_cgroups());
    }
}
