//! What the three node services cost a full node, on a real kubelet.

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::Result;
use serde::Serialize;
use tokio::time::sleep;
use ullage_sandbox::try_eprintln;

use crate::{Launcher, colocate::node::Node, meter, table::Table, workload::PODS_PER_NODE};

const SETTLING_TIME: Duration = Duration::from_secs(10);
const DURATION: Duration = Duration::from_secs(60);

/// The result of [`footprint`].
#[derive(Debug, Serialize)]
pub struct Footprint(Vec<Share>);

#[derive(Debug, Serialize)]
struct Share {
    service: String,
    pss_mib: f64,
    percent_of_a_core: f64,
}

/// Measures the node services. The caller must run under [`isolate`](ullage_sandbox::real_node::isolate). Progress goes
/// to standard error.
pub async fn footprint(launcher: &Launcher) -> Result<Footprint> {
    try_eprintln!("starting a node with {PODS_PER_NODE} pods");
    let mut node = Node::start(launcher).await?;
    node.start_sleepers(PODS_PER_NODE).await?;
    // They would share the binary's pages, which a real node's services have to themselves.
    node.scheduling.clear();
    sleep(SETTLING_TIME).await;
    try_eprintln!("measuring for {DURATION:?}");
    let cpu = || node.services.each_ref().map(|service| meter::cpu_time([service.process.id()]));
    let (start, before) = (Instant::now(), cpu());
    sleep(DURATION).await;
    let after = cpu();
    let mut shares = Vec::new();
    for (index, service) in node.services.iter().enumerate() {
        shares.push(Share {
            service: service.process.name().into(),
            pss_mib: meter::mib(service.process.id(), "smaps_rollup", "Pss:")?,
            percent_of_a_core: 100.0
                * after[index].saturating_sub(before[index]).div_duration_f64(start.elapsed()),
        });
    }
    let (pss_mib, percent_of_a_core) =
        shares.iter().fold((0.0, 0.0), |sum, it| (sum.0 + it.pss_mib, sum.1 + it.percent_of_a_core));
    shares.push(Share { service: "together".into(), pss_mib, percent_of_a_core });
    Ok(Footprint(shares))
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(["Service", "PSS MiB", "% of a core"]);
        for Share { service, pss_mib, percent_of_a_core } in &self.0 {
            table.push([service.clone(), format!("{pss_mib:.1}"), format!("{percent_of_a_core:.2}")]);
        }
        table.fmt(f)
    }
}
