//! Resources that are reserved for a unit.
//!
//! A reservation is an [`Occupant`] on each of its nodes, so code that knows nothing of reservations respects it. On a
//! full node it takes the requests above the allocatable, which is how capacity that is freed later stays free.

use std::sync::Arc;

use crate::{LifetimeClass, Mount, Name, Occupant, PodInfo, Resources};

/// For which unit resources are reserved, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reservation {
    /// The unit's key.
    pub unit: Name,
    /// The unit's priority. A unit of a higher priority may use the resources.
    pub priority: i32,
    /// Why the resources are reserved.
    pub purpose: Purpose,
}

/// Why resources are reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The gang has waited too long. The resources may not be free yet.
    Starving,
    /// The gang has started, and this is the rest of its minimum resources.
    LateMembers,
    /// Pods are being evicted for the unit, and this is where it will go.
    Preempting,
}

/// Some resources on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeResources {
    /// The node's name.
    pub node: Name,
    /// The amounts.
    pub resources: Resources,
}

impl Reservation {
    /// The occupants that reserve `on_nodes`. A unit has one UID for each node, the same in every process.
    pub fn occupants(self, on_nodes: &[NodeResources]) -> impl Iterator<Item = Occupant> {
        let reservation = Arc::new(self);
        on_nodes.iter().map(move |on_node| Occupant {
            uid: format!("{}@{}", reservation.unit, on_node.node).into(),
            node: on_node.node.clone(),
            requests: on_node.resources.clone(),
            tenure: LifetimeClass::Reserved(reservation.clone()),
            ..Occupant::default()
        })
    }

    /// Turns an assumed pod into a nominated one, which keeps its host ports, NUMA zones, volume attachments and
    /// anti-affinity, but requests nothing.
    pub fn nominated_pod(self, assumed: Occupant) -> Occupant {
        let attached = |Mount { driver, handle, .. }| Mount { driver, handle, ..Mount::default() };
        Occupant {
            uid: format!("{}@{}", assumed.uid, assumed.node).into(),
            requests: Resources::default(),
            tenure: LifetimeClass::Reserved(self.into()),
            pod: assumed.pod_info().map(|pod| PodInfo { is_nominated: true, ..pod.clone() }.into()),
            mounts: assumed.mounts.into_iter().map(attached).collect(),
            ..assumed
        }
    }
}
