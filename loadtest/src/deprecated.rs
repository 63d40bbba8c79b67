//! The names that items had in release 1.
//!
//! An enum's old name is a re-export, because variants cannot be imported through a type alias.

#![allow(missing_docs)]

use crate::{Launcher, ManyReportersOptions, ManyReportersTimes, time_many_reporters};

#[deprecated = "renamed to `SchedulerUnderTest`"]
pub use crate::SchedulerUnderTest as Contender;

#[deprecated = "renamed to `ManyReportersOptions`"]
pub type FleetOptions = ManyReportersOptions;
#[deprecated = "renamed to `ManyReportersTimes`"]
pub type FleetTimes = ManyReportersTimes;

#[deprecated = "renamed to `time_many_reporters`"]
pub async fn time_fleet(
    launcher: &Launcher,
    options: ManyReportersOptions,
) -> anyhow::Result<ManyReportersTimes> {
    time_many_reporters(launcher, options).await
}
