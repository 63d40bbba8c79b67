//! Tests against real processes. A control plane takes seconds to start, so each serves several checks.

mod cluster;
mod lifetime;

use std::{process::Command, time::Duration};

use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};

/// Only a failing test waits this long.
const TIMEOUT: Duration = Duration::from_secs(120);

async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let poll = async {
        while !holds().await? {
            sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    };
    timeout(TIMEOUT, poll).await.with_context(|| format!("gave up waiting until {what}"))?
}

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}
