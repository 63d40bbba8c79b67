//! How long a plugin's change takes to reach the API server, alone and beside plugins that misbehave.

use std::{fmt, time::Duration};

use anyhow::{Context, Result};
use kube::{Api, ResourceExt, api::DynamicObject};
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};
use ullage_k8s::{Kind, cnr};
use ullage_sandbox::{Sandbox, SimulatedNode};

use crate::{
    Launcher,
    plugin::{Conduct, Plugin, field},
};

const NODE: &str = "node";
const CHANGES: usize = 40;
/// Under a plugin's own limit of two changes a second.
const GAP_MILLIS: std::ops::Range<u64> = 500..700;
const POLL: Duration = Duration::from_millis(5);
const DEADLINE: Duration = Duration::from_secs(60);

/// The result of [`time_reports`].
#[derive(Debug, Serialize)]
pub struct ReportTimes {
    alone: Latency,
    beside_bad_plugins: Latency,
}

#[derive(Debug, Serialize)]
struct Latency {
    changes: usize,
    median_ms: f64,
    max_ms: f64,
}

/// Times one plugin's changes, and then again beside one that hangs, one that sends garbage and one that floods.
pub async fn time_reports(launcher: &Launcher) -> Result<ReportTimes> {
    let sandbox = Sandbox::start(Default::default()).await?;
    sandbox.install_crds(&ullage_k8s::crds()?).await?;
    sandbox.create_nodes(&[SimulatedNode::new(NODE)]).await?;
    let dir = sandbox.dir().join("plugins");
    let mut reporter = launcher.command("reporter");
    reporter
        .args(["--node-name", NODE, "--plugin-dir"])
        .arg(&dir)
        .arg("--state-dir")
        .arg(sandbox.dir().join("state"));
    let reporter = sandbox.spawn("reporter", reporter)?;
    let cnrs = Api::all_with(sandbox.client(), &cnr::Observed::resource());
    let good = Plugin::start(&dir, "good", Conduct::Prompt)?;
    let measure = async |phase| time_changes(&good, &cnrs, phase).await.with_context(|| reporter.log_tail());

    let alone = measure("alone").await?;
    let _others =
        [Plugin::start(&dir, "hung", Conduct::Hung)?, Plugin::start(&dir, "flood", Conduct::Flooding)?];
    let garbage = Plugin::start(&dir, "garbage", Conduct::Prompt)?;
    garbage
        .report_cnr([field("Status.Resources", "{not json"), field("Metadata.Labels", json!({"a": "b c"}))]);
    Ok(ReportTimes { alone, beside_bad_plugins: measure("beside").await? })
}

async fn time_changes(plugin: &Plugin, cnrs: &Api<DynamicObject>, phase: &str) -> Result<Latency> {
    let mut times = Vec::new();
    let mut rng = fastrand::Rng::with_seed(1);
    for change in 0..=CHANGES {
        let value = format!("{phase}-{change}");
        let start = Instant::now();
        plugin.report_cnr([field("Metadata.Labels", json!({"good": value}))]);
        let written = async {
            while cnrs.get_opt(NODE).await?.is_none_or(|cnr| cnr.labels().get("good") != Some(&value)) {
                sleep(POLL).await;
            }
            anyhow::Ok(start.elapsed())
        };
        times.push(timeout(DEADLINE, written).await.context("a change never reached the API server")??);
        sleep(Duration::from_millis(rng.u64(GAP_MILLIS))).await;
    }
    // The first one waits for start-up.
    times.remove(0);
    times.sort();
    let millis = |index: usize| times[index].as_secs_f64() * 1000.0;
    Ok(Latency { changes: CHANGES, median_ms: millis(CHANGES / 2), max_ms: millis(CHANGES - 1) })
}

impl fmt::Display for ReportTimes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "From a plugin's change to the API server  Changes   Median      Max")?;
        for (label, latency) in
            [("Alone", &self.alone), ("Beside hung, garbage and flooding plugins", &self.beside_bad_plugins)]
        {
            let Latency { changes, median_ms, max_ms } = latency;
            writeln!(f, "{label:41} {changes:7} {median_ms:5.0} ms {max_ms:5.0} ms")?;
        }
        writeln!(
            f,
            "\nThe ratio of the longest times is {:.1}.",
            self.beside_bad_plugins.max_ms / self.alone.max_ms
        )
    }
}
