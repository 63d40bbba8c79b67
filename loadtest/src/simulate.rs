//! Runs in the simulator, which needs no control plane.

mod busy;
mod job_file;
mod jobs;
mod scaling;
mod seeds;
mod shares;
mod teams;

use std::fmt;

pub use self::{
    busy::{SimulatedBusy, SimulatedBusyOptions, simulate_busy},
    job_file::JobOptions,
    jobs::{JobReport, simulate_jobs},
    scaling::{SimulatedScaling, SimulatedScalingOptions, simulate_scaling},
    seeds::{SeedOptions, SeedReport, simulate_seeds},
    shares::{ShareOptions, ShareReport, simulate_shares},
    teams::{TeamOptions, TeamReport, simulate_teams},
};
use crate::Strategy;

impl From<Strategy> for ullage_simulator::Strategy {
    fn from(strategy: Strategy) -> Self {
        match strategy {
            Strategy::Spread => Self::Spread,
            Strategy::Pack => Self::Pack,
        }
    }
}

/// A report's last lines.
fn write_audit(f: &mut fmt::Formatter<'_>, violations: &[impl fmt::Display]) -> fmt::Result {
    writeln!(f, "\nThe audit {}.", if violations.is_empty() { "passed" } else { "failed" })?;
    for violation in violations {
        writeln!(f, "{violation}")?;
    }
    Ok(())
}
