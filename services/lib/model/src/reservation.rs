//! Resources that are reserved for a unit.
//!
//! A reservation is an [`Occupant`](crate::Occupant) on each of its nodes, so code that knows nothing of reservations respects it. On a
//! full node it takes the requests above the allocatable, which is how capacity that is freed later stays free.

use crate::{Name, Resources};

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    /// The gang has waited too long. The resources may not be free yet.
    Starving,
    /// The gang has started, and this is for members that are yet to come: the rest of its minimum resources, or what
    /// a lost member has left for its replacement.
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
