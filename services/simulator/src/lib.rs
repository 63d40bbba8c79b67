//! Runs the cache and schedulers against a model of Kubernetes, in one process and on a virtual clock.
//!
//! The cache's state, the mirrors and the engines are the real ones. The API server, kubelets, controllers, the
//! election and the streams are modelled. A [`Simulation`] plays a [`Scenario`](scenario::Scenario), and a checker
//! that shares no code with the scheduler watches it for [`Violation`]s. The same seed gives the same run.

pub mod busy;
mod check;
mod clock;
mod event;
pub mod history;
mod kubernetes;
pub mod manifest;
mod objects;
mod options;
mod other_scheduler;
pub mod random;
mod report;
pub mod scenario;
mod simulation;
pub mod table;
mod translate;
mod ullage;
mod world;

pub use check::{Rule, Violation};
pub use options::{Cost, Fault, Options, QueuePreemption};
pub use report::{Counts, Report, Started};
pub use simulation::Simulation;
pub use ullage_cache::{BackfillFlags, MoveFlags};
pub use ullage_engine::Strategy;
