//! Quantities, pod requests, cluster state and fit rules.
//!
//! The cache and every scheduler share these types, so a commit is checked by the rules it was decided with.
//! Nothing here does I/O.

mod cluster;
mod node;
mod quantity;
mod report;
mod request;
pub mod resources;
mod selector;
mod template;
mod unit;

pub use cluster::{Change, Cluster, Column, NodeId, Occupant, Touch, Version};
pub use node::{Labels, Node, Taint, TaintEffect, parse_node_name};
pub use quantity::{Quantity, QuantityError};
pub use report::{Details, Property, Report, Zone};
pub use request::{InitContainer, PodRequests};
pub use resources::Resources;
pub use selector::{NodeSelector, NodeSelectorTerm, Operator, Requirement};
pub use template::{Misfit, Template, Toleration};
pub use unit::{Member, Placement, Unit, Violation, Wait, WaitReason};

/// A name, key or UID. Cloning one never allocates.
pub type Name = smol_str::SmolStr;
