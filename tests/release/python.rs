//! Each release's Python examples, generated from its own .proto files, against today's services.

use super::*;
use crate::clients::{self, plugins, scheduler, unit_plugin};

async fn with_each(check: impl AsyncFn(&str) -> Result<()>) -> Result<()> {
    for release in RELEASES {
        check(&release.path("proto/examples")).await.context(release.0)?;
    }
    Ok(())
}

#[tokio::test]
#[ignore = "tier release: needs Python with the examples' requirements"]
async fn the_informers_client_reads_and_watches() -> Result<()> {
    with_each(clients::reads_and_watches).await
}

#[tokio::test]
#[ignore = "tier release: needs Python with the examples' requirements"]
async fn the_reporter_plugin_reports_streams_and_heals() -> Result<()> {
    with_each(plugins::reports_streams_and_heals).await
}

#[tokio::test]
#[ignore = "tier release: needs Python with the examples' requirements"]
async fn the_scheduler_binds_and_says_why_a_pod_waits() -> Result<()> {
    with_each(scheduler::binds_and_explains).await
}

#[tokio::test]
#[ignore = "tier release: needs Python with the examples' requirements"]
async fn the_scheduler_is_refused_and_recovers() -> Result<()> {
    with_each(scheduler::is_refused_and_recovers).await
}

#[tokio::test]
#[ignore = "tier release: needs Python with the examples' requirements"]
async fn the_scheduler_follows_the_leader() -> Result<()> {
    with_each(scheduler::follows_the_leader).await
}

#[tokio::test]
#[ignore = "tier release: needs Python with the examples' requirements"]
async fn the_unit_plugin_steers_and_outlives_a_kill() -> Result<()> {
    with_each(unit_plugin::steers_and_outlives_a_kill).await
}
