//! Quantities, pod requests, cluster state and fit rules.
//!
//! The cache and every scheduler share these types, so a commit is checked by the rules it was decided with.
//! Nothing here does I/O.

mod affinity;
mod cluster;
mod decision;
mod node;
mod quantity;
mod report;
mod request;
mod reservation;
pub mod resources;
mod selector;
mod template;
mod unit;

pub use affinity::{Affinity, Dimension, SortResource, SortRule};
pub use cluster::{Change, Cluster, Column, NodeId, Occupant, Tenure, Touch, Version};
pub use decision::{Place, Placement, Violation, Wait, WaitReason};
pub use node::{Labels, Node, Taint, TaintEffect, parse_node_name};
pub use quantity::{Quantity, QuantityError};
pub use report::{Details, Property, Report, Zone};
pub use request::{InitContainer, PodRequests};
pub use reservation::{Purpose, Reservation, Room};
pub use resources::Resources;
pub use selector::{NodeSelector, NodeSelectorTerm, Operator, Requirement};
pub use template::{Misfit, Template, Toleration};
pub use unit::{Member, Precedence, Quorum, Unit};

/// A name, key or UID. Cloning one never allocates.
pub type Name = smol_str::SmolStr;
