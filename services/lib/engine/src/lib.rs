//! Placement, and the unit-plugin registry.
//!
//! The [`Engine`] scores every node for every pod, yet does work only in proportion to what changed: it keeps
//! a ranking of the nodes for each recent scheduling spec, and replays the cluster's journal into it. Nothing here
//! does I/O.

mod advice;
mod capacity_matrix;
mod chain;
mod claims;
mod consolidate;
mod cycle;
mod domain;
mod effort;
mod engine;
mod explain;
mod forecast;
mod gang;
mod load;
mod nearest;
mod plugin;
mod plugins;
mod policy;
mod preempt;
mod property;
mod queued;
mod ranking;
mod registry;
mod remainder;
mod replicas;
mod reservations;
mod scoring;
mod search;
mod share;
mod starving;
mod subgroups;
mod topology;
mod weight;

pub use advice::{Advice, NodeSet};
pub use chain::Plugins;
pub use consolidate::{Consolidation, consolidate};
pub use domain::Domain;
pub use effort::Work;
pub use engine::Engine;
pub use explain::Shortage;
pub use forecast::{Ending, Forecast, forecast, forecast_all};
pub use load::LoadAware;
pub use plugin::{Key, Refusal, RegistryError, UnitPlugin};
pub use policy::{Load, Policy, Strategy, Weights};
pub use property::{PropertyFilter, PropertyScore};
pub use registry::Registry;
pub use scoring::DefaultScores;
pub use weight::Weight;
