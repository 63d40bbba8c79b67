//! Decides which conditions, events and PodGroup statuses are written, and when.
//!
//! These writes are paced and give way to binds. What an object already shows is not written again, so a new leader
//! repeats nothing.

mod groups;
mod pods;
mod progress;

pub(crate) use self::{groups::GroupStatusUpdater, pods::PodStatusUpdater};
