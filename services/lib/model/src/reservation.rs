//! Room that is kept for a unit.
//!
//! It is an [`Occupant`] on each of its nodes, so whatever knows nothing of reservations leaves it alone. On a
//! full node it takes the node past its offer, which is how room that is freed later stays free.

use std::sync::Arc;

use crate::{LifetimeClass, Mount, Name, Occupant, PodInfo, Resources};

/// For whom room is kept, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reservation {
    /// The unit's key.
    pub unit: Name,
    /// The unit's priority. A higher one may take the room.
    pub priority: i32,
    /// Why.
    pub purpose: Purpose,
}

/// Why room is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The gang has waited too long. The room may not be free yet.
    Starving,
    /// The gang has started, and this is the rest of its minimum resources.
    LateMembers,
    /// Pods are being evicted for the unit, and this is where it will go.
    Preempting,
}

/// Some room on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeResources {
    /// The node's name.
    pub node: Name,
    /// How much.
    pub resources: Resources,
}

impl Reservation {
    /// The occupants that keep `on_nodes`. A unit has one UID for each node, the same in every process.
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

    /// Keeps all that `hold` would take but resources: its ports, zones, attachments and distance from others.
    pub fn nominated_pod(self, hold: Occupant) -> Occupant {
        let attached = |Mount { driver, handle, .. }| Mount { driver, handle, ..Mount::default() };
        Occupant {
            uid: format!("{}@{}", hold.uid, hold.node).into(),
            requests: Resources::default(),
            tenure: LifetimeClass::Reserved(self.into()),
            pod: hold.pod_info().map(|pod| PodInfo { is_nominated: true, ..pod.clone() }.into()),
            mounts: hold.mounts.into_iter().map(attached).collect(),
            ..hold
        }
    }
}
