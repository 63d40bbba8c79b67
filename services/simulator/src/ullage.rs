//! Ullage's processes: their real state, with models of their I/O.

mod cache;
mod scheduler;

pub(crate) use self::{cache::Cache, scheduler::Scheduler};

/// Does some of Ullage's own work, and adds the real time that it takes to `total`.
fn timed<T>(total: &mut std::time::Duration, work: impl FnOnce() -> T) -> T {
    let start = std::time::Instant::now();
    let result = work();
    *total += start.elapsed();
    result
}
