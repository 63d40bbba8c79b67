//! A journal of the changes that may let preemption free more on some nodes.

use std::collections::BTreeSet;

use foldhash::HashSet;

use super::{Cluster, NodeId, Version, journal::Journal};
use crate::{Name, PodSelector};

/// A reader that has missed more changes than this looks at every node again.
const JOURNAL_LEN: usize = 16_384;

/// Some pods that may have become easier to evict.
#[derive(Debug, PartialEq)]
pub(super) enum EasierToEvict {
    /// A pod on this node was bound, or changed.
    Node(Name),
    /// The gang with this key changed its quorum, priority or members.
    Gang(Name),
    /// A budget that covered these pods no longer restricts them as much.
    Covered(Box<PodSelector>),
}

#[derive(Debug, Default)]
pub(super) struct EvictionJournal(Journal<EasierToEvict>);

impl EvictionJournal {
    pub(super) fn version(&self) -> Version {
        self.0.version()
    }

    pub(super) fn record(&mut self, pods: EasierToEvict) {
        self.0.record_once(pods, JOURNAL_LEN);
    }

    /// The nodes of the pods that have been recorded since `version`. `None` if that is too long ago.
    pub(super) fn nodes_since(&self, version: Version, cluster: &Cluster) -> Option<BTreeSet<NodeId>> {
        let mut nodes = BTreeSet::new();
        let mut gangs = BTreeSet::new();
        let mut selectors = HashSet::default();
        for pods in self.0.since(version)? {
            match pods {
                EasierToEvict::Node(name) => nodes.extend(cluster.id(name)),
                EasierToEvict::Gang(key) => {
                    gangs.insert(key);
                }
                EasierToEvict::Covered(selector) if selectors.insert(selector) => {
                    for occupant in cluster.candidates_for(selector) {
                        nodes.extend(cluster.id(&occupant.node));
                        // A gang may be evicted whole, so one member's budget affects the nodes of the others.
                        gangs.extend(occupant.pod_info().map(|pod| &pod.gang));
                    }
                }
                EasierToEvict::Covered(_) => {}
            }
        }
        let members = gangs.into_iter().flat_map(|key| cluster.gang_members(key));
        nodes.extend(members.filter_map(|(member, _)| cluster.id(&member.node)));
        Some(nodes)
    }
}
