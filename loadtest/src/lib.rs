//! Puts the same workload through Ullage and kube-scheduler, each on a real control plane of its own.
//!
//! [`Trace::read`] loads a cluster's nodes and pods, and [`replay`] gives them to each [`Contender`] as a
//! backlog. Every run ends with an audit of the API server's objects; one that fails it has no [`Score`].
//!
//! [`time_reports`] times the reporter, with the plugins in [`plugin`]. [`chaos`] and [`churn`] try the cache,
//! the first through a faulty [`proxy`]. [`conform`] compares the nodes that the two schedulers allow a pod.
//! [`colocate`] times a service beside batch pods.

mod audit;
mod chaos;
mod churn;
pub mod colocate;
mod conform;
mod contender;
mod error;
mod fleet;
mod observer;
pub mod plugin;
pub mod proxy;
mod replay;
mod report;
mod reports;
mod service;
mod trace;
mod workload;

pub use audit::{Audit, Finding};
pub use chaos::{Chaos, ChaosOptions, chaos};
pub use churn::{Churn, churn};
pub use conform::{ConformOptions, Conformance, conform};
pub use contender::{Contender, Launcher, Scoring, Strategy};
pub use error::Error;
pub use replay::{Options, replay};
pub use report::{Outcome, Report, Score};
pub use reports::{ReportTimes, time_reports};
pub use trace::{Summary, Trace};
