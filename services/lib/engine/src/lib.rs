//! Placement, and the unit-plugin registry.
//!
//! The [`Engine`] scores every node for every pod, yet does work only in proportion to what changed: it keeps
//! a ranking of the nodes for each recent template, and replays the cluster's journal into it. Nothing here
//! does I/O.

mod advice;
mod chain;
mod engine;
mod explain;
mod floor;
mod gang;
mod plugin;
mod plugins;
mod ranking;
mod registry;
mod remainder;
mod score;
mod search;
mod starving;
mod topology;
mod trial;

pub use advice::{Advice, NodeSet};
pub use chain::Plugins;
pub use engine::Engine;
pub use plugin::{Domain, Refusal, UnitPlugin};
pub use registry::{Registry, RegistryError};
pub use score::Strategy;
