//! Which nodes have each owner's replicas.

use foldhash::HashMap;

use super::NodeId;
use crate::{Name, PodInfo, derived_labels};

/// A node with some of one owner's replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicaHost {
    id: u32,
    replicas: u32,
}

impl ReplicaHost {
    /// The node.
    pub fn id(self) -> NodeId {
        self.id as NodeId
    }

    /// How many replicas the node has.
    pub fn replicas(self) -> u32 {
        self.replicas
    }
}

/// By owner, in the order of the nodes. These are lists because most owners have few replicas.
#[derive(Debug, Default)]
pub(super) struct ReplicaHosts(HashMap<Name, Vec<ReplicaHost>>);

impl ReplicaHosts {
    pub(super) fn of(&self, owner: &str) -> &[ReplicaHost] {
        self.0.get(owner).map_or(&[], Vec::as_slice)
    }

    /// Adds (`sign` 1) or removes (`sign` -1) a pod. As for a spread constraint, terminating and nominated pods do not
    /// count.
    pub(super) fn update(&mut self, pod: &PodInfo, id: NodeId, sign: i8) {
        let Some(owner) = derived_labels::replica_of(&pod.labels) else { return };
        if pod.is_terminating() || pod.is_nominated {
            return;
        }
        let hosts = self.0.entry(owner.clone()).or_default();
        match hosts.binary_search_by_key(&id, |host| host.id()) {
            Ok(at) if sign > 0 => hosts[at].replicas += 1,
            Ok(at) if hosts[at].replicas > 1 => hosts[at].replicas -= 1,
            Ok(at) => _ = hosts.remove(at),
            Err(at) if sign > 0 => hosts.insert(at, ReplicaHost { id: id as u32, replicas: 1 }),
            Err(_) => {}
        }
        if hosts.is_empty() {
            self.0.remove(owner);
        }
    }
}
