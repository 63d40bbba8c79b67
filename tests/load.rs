//! The load driver's own workloads and measurements, in small. No speed is asserted.

use std::{path::Path, time::Duration};

use anyhow::Result;
use loadtest::*;
use serde_json::json;

use crate::harness::{PATIENCE, ULLAGE};

async fn in_small(name: &str, scale: f64, schedulers: Vec<SchedulerUnderTest>) -> Result<Report> {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../loadtest/workloads/{name}.yaml"));
    let options = Options { contenders: schedulers, rounds: 1, deadline: PATIENCE, target: None };
    // Slowly enough for some of the pods that come to go again.
    let rate = (name == "churn").then_some(2.0);
    let report = run(&Workload::read(&file, Adjustments { scale, rate })?, &options).await?;
    assert!(report.passed(), "{report}");
    Ok(report)
}

fn ullage(setup: Setup) -> Result<SchedulerUnderTest> {
    Ok(SchedulerUnderTest::Ullage(Launcher::new(ULLAGE)?, setup))
}

#[tokio::test]
async fn each_kind_of_workload_passes_the_audit() -> Result<()> {
    for (name, scale, bound, waiting) in [
        ("distinct", 0.01, 100, 0),
        ("spread", 0.024, 240, 0),
        ("gangs", 0.01, 100, 0),
        ("reclaimed", 0.01, 100, 0),
        ("arrivals", 0.01, 30, 0),
        ("scaling", 0.02, 40, 0),
        ("churn", 0.005, 10, 0),
        ("unschedulable", 0.01, 30, 100),
        ("full", 0.001, 150, 0),
    ] {
        let report = in_small(name, scale, vec![ullage(Setup::default())?]).await?;
        let audit = &report.outcomes[0].audit;
        assert_eq!((audit.bound, audit.waiting), (bound, waiting), "{report}");
    }
    Ok(())
}

#[tokio::test]
async fn the_ceiling_only_binds_and_ullage_adds_one_event() -> Result<()> {
    let several =
        Setup { strategy: Some(Strategy::Pack), more_schedulers: 3, slow_plugin: Some(2), is_traced: true };
    let report = in_small("plain", 0.01, vec![SchedulerUnderTest::Ceiling, ullage(several)?]).await?;
    let writes =
        |index: usize, kind| json!(report)["outcomes"][index]["score"]["writes_per_pod"][kind].as_f64();
    assert_eq!([writes(0, "pods/binding"), writes(0, "events")], [Some(1.0), None]);
    assert_eq!([writes(1, "pods/binding"), writes(1, "events")], [Some(1.0), Some(1.0)]);
    Ok(())
}

#[tokio::test]
async fn each_service_answers_under_load() -> Result<()> {
    let options = CallOptions { duration: Duration::from_millis(200), concurrency: 4, nodes: 8 };
    let rates = json!(time_calls(&Launcher::new(ULLAGE)?, options).await?);
    assert_eq!(
        rates.as_array().unwrap().iter().filter(|rate| rate["per_second"].as_f64() > Some(0.0)).count(),
        7
    );
    Ok(())
}

#[tokio::test]
async fn each_change_of_many_reporters_reaches_the_cache() -> Result<()> {
    let times = json!(
        time_many_reporters(&Launcher::new(ULLAGE)?, ManyReportersOptions { nodes: 4, rate: 4, changes: 4 })
            .await?
    );
    assert_eq!(times["writes_per_change"], 1.0, "{times}");
    Ok(())
}
