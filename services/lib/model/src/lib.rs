//! Quantities, pod requests, cluster state and fit rules.
//!
//! The cache and every scheduler share these types, so a commit is checked by the rules it was decided with.
//! Nothing here does I/O.

mod affinity;
mod cluster;
mod counts;
mod decision;
mod domains;
mod labels;
mod needs;
mod node;
mod numa;
mod peers;
mod preemption;
mod profile;
mod quantity;
mod report;
mod request;
mod reservation;
pub mod resources;
mod selector;
mod selector_index;
mod share;
mod shared;
mod storage;
mod template;
mod unit;

pub use affinity::{Affinity, Dimension, SortResource, SortRule};
pub use cluster::{Change, Cluster, Column, NodeId, Occupant, Tenure, Touch, Version};
pub use counts::Counter;
pub use decision::{Place, Placement, Violation, Wait, WaitReason};
pub use domains::Domains;
pub use labels::Labels;
pub use needs::{Grant, Leanings, Needs};
pub use node::{Node, Taint, TaintEffect, parse_node_name};
pub use numa::{Alignment, Container, NumaBinding, Zones};
pub use peers::{Bond, HostPort, PodSelector, PodTerm, Spread};
pub use preemption::{Budget, Gang, Preemption};
pub use profile::{Presence, Profile};
pub use quantity::{Quantity, QuantityError};
pub use report::{Details, Property, Report, Zone};
pub use request::{InitContainer, PodRequests};
pub use reservation::{Purpose, Reservation, Room};
pub use resources::Resources;
pub use selector::{LabelSelector, NodeSelector, NodeSelectorTerm, Operator, Requirement};
pub use selector_index::{LabelIndex, SelectorIndex};
pub use share::Share;
pub use shared::Shared;
pub use storage::{Claim, Mount, Volume, VolumeShape, Wanted};
pub use template::{Misfit, Template, Toleration};
pub use unit::{Member, Precedence, Quorum, Unit};

/// A name, key or UID. Cloning one never allocates.
pub type Name = smol_str::SmolStr;
