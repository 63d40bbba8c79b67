//! Runs the cache and schedulers against a model of Kubernetes, in one process and on a virtual clock.

pub mod busy;
pub mod manifest;
pub mod scenario;
