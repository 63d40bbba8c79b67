//! The load driver's `busy` workload at its smallest. No speed is asserted.

use std::time::Duration;

use anyhow::Result;
use loadtest::{BusyOptions, Launcher, busy};
use serde_json::json;

use crate::harness::ULLAGE;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "tier busy: takes minutes"]
async fn both_schedulers_pass_the_audit_of_a_busy_cluster() -> Result<()> {
    let report = busy(&Launcher::new(ULLAGE)?, &BusyOptions::new(100, Duration::from_secs(3))).await?;
    assert!(report.passed(), "{report}");
    for outcome in [0, 1].map(|index| json!(report)["outcomes"][index].clone()) {
        let idle = &outcome["idle"];
        let steps = &outcome["busy"];
        assert_eq!([&outcome["empty"]["arrivals"]["pods"], &steps["arrivals"]["pods"]], [60, 60], "{report}");
        assert_eq!([&idle["backlog_unmarked"], &steps["preemptors"]["never_bound"]], [0, 0], "{report}");
        for figure in [&steps["victims"], &steps["drained"], &steps["cpu_seconds"]] {
            assert!(figure.as_f64() > Some(0.0), "{report}");
        }
    }
    Ok(())
}
