//! The load driver's chaos run at its smallest: each fault is injected once.

use std::time::Duration;

use anyhow::Result;
use loadtest::{ChaosOptions, Launcher, chaos};

use crate::harness::ULLAGE;

#[tokio::test]
#[ignore = "tier chaos: takes over a minute"]
async fn a_short_run_of_chaos_passes_the_audit() -> Result<()> {
    let options = ChaosOptions { seed: 1, pods: 540, rounds: 1, lease_duration: Duration::from_secs(5) };
    let run = chaos(&Launcher::new(ULLAGE)?, &options).await?;
    assert!(run.audit.passed() && run.audit.bound > 0 && run.audit.waiting > 0, "{run}");
    for counter in ["binds unknown", "repairs completed"] {
        assert!(run.counters.contains_key(counter), "the faults missed:\n{run}");
    }
    Ok(())
}
