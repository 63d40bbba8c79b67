//! Compares the nodes that Ullage and the real kube-scheduler allow a pod.
//!
//! Each random pod is created twice, once for each scheduler, in a cluster that does not change. Neither scheduler
//! binds anything. Ullage's cache is the real one, and [`filter_results`] has its engine try each node in turn.

mod devices;
mod filter_results;
pub(crate) mod objects;
mod pods;

use std::{collections::BTreeMap, fmt, time::Duration};

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::{Api, api::ListParams};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use ullage_model::FilterFailure;
use ullage_sandbox::{Sandbox, try_eprintln};

pub use self::devices::{DeviceConformance, FeatureCounts, conform_devices};
use self::filter_results::{FilterResults, SCHEDULERS, SharedResults};
use crate::{
    Launcher,
    service::{Service, address},
};

const TIMEOUT: Duration = Duration::from_secs(300);

/// How much to compare.
#[derive(Clone, Debug, clap::Args)]
pub struct ConformOptions {
    /// Fixes the clusters and the pods
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// How many clusters, up to 1000
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=1000))]
    pub clusters: u64,
    /// How many pods in each, up to 5000
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u64).range(1..=5000))]
    pub pods: u64,
}

/// What the comparison found.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Conformance {
    /// How many pods were compared.
    pub pods: u64,
    /// How many of them kube-scheduler allowed on some nodes, and not on all.
    pub discerning: u64,
    /// For each of Ullage's rules: how often it was the first to rule out a node.
    pub rules: BTreeMap<String, u64>,
    /// Each pod for which the two differ.
    pub differences: Vec<String>,
}

/// Runs the comparison. Progress goes to standard error.
pub async fn conform(launcher: &Launcher, options: &ConformOptions) -> Result<Conformance> {
    let mut result = Conformance { rules: rules().map(|rule| (rule, 0)).collect(), ..Conformance::default() };
    let mut rng = Rng::with_seed(options.seed);
    for cluster in 1..=options.clusters {
        try_eprintln!("cluster {cluster} of {}", options.clusters);
        compare(launcher, &mut rng, options.pods, &mut result).await?;
    }
    Ok(result)
}

fn rules() -> impl Iterator<Item = String> {
    use FilterFailure::*;
    let lacking = ["cpu", "memory", "pods", crate::workload::GPU].map(|name| Insufficient(name.into()));
    let by_pods = [PortTaken, PodAffinity, PodAntiAffinity, Shunned, Skewed];
    let by_volumes = [VolumeElsewhere, NoVolume, AttachLimit, ClaimInUse];
    let all = [Cordoned, Tainted, NotSelected].into_iter().chain(lacking).chain(by_pods).chain(by_volumes);
    all.map(|failure| failure.to_string())
}

async fn compare(launcher: &Launcher, rng: &mut Rng, count: u64, result: &mut Conformance) -> Result<()> {
    let sandbox = Sandbox::start(Default::default()).await?;
    let client = sandbox.client();
    objects::create_cluster(&client, rng).await?;
    let mut pods: Vec<_> = (0..count).map(|_| pods::pending(rng)).collect();
    let claims = Api::<PersistentVolumeClaim>::all(client.clone()).list(&ListParams::default()).await?;
    let claims = Vec::from_iter(claims.iter().map(|claim| json!(claim)));
    for pod in &mut pods {
        pods::keep_one_sized_claim(pod, &claims);
    }
    let results = filter(&sandbox, launcher, &pods).await?;
    for why in results.reasons.values().flatten() {
        *result.rules.entry(why.clone()).or_default() += 1;
    }
    for (index, pod) in pods.iter().enumerate() {
        let [theirs, ours] = results.allowed_for(index);
        result.pods += 1;
        result.discerning += u64::from((1..objects::NODES).contains(&theirs.len()));
        if theirs != ours {
            let reasons = results.reasons.get(&format!("ullage-{index}")).cloned().unwrap_or_default();
            result.differences.push(format!(
                "kube-scheduler allows {theirs:?} and Ullage {ours:?} for {pod}. Ullage's reasons: {reasons:?}"
            ));
        }
    }
    Ok(())
}

/// Creates each pod for both schedulers, and has them filter the nodes for it.
async fn filter(sandbox: &Sandbox, launcher: &Launcher, pods: &[Value]) -> Result<FilterResults> {
    let results = SharedResults::default();
    let (extender, _server) = filter_results::serve_extender(results.clone()).await?;
    let extenders = json!([{"urlPrefix": extender, "filterVerb": "filter", "nodeCacheCapable": true}]);
    // It starts first, so that it has indexed the cluster by the time it sees a pod.
    let mut theirs = sandbox.start_kube_scheduler(&[("extenders", extenders)]).await?;
    let client = sandbox.client();
    for (index, pod) in pods.iter().enumerate() {
        for scheduler in SCHEDULERS {
            let mut twin = pod.clone();
            twin["metadata"]["name"] = format!("{scheduler}-{index}").into();
            twin["spec"]["schedulerName"] = scheduler.into();
            objects::create(&client, "v1", "Pod", twin).await?;
        }
    }

    let cache = address(sandbox, "cache");
    let _ours = Service::start(sandbox, launcher, "cache", &["cache", "--listen", &cache])?;
    tokio::select! {
        error = filter_results::work_for(&cache, &results) => return Err(error),
        status = theirs.exited() => bail!("kube-scheduler stopped ({status}). Its log ends:\n{}", theirs.log_tail()),
        decided = timeout(TIMEOUT, all_decided(sandbox)) => decided.context("some pods were never decided")??,
    }
    Ok(results.take())
}

/// Waits until every pod has a condition. Each scheduler's filter results are recorded before it sets one.
async fn all_decided(sandbox: &Sandbox) -> Result<()> {
    let pods = Api::<Pod>::all(sandbox.client());
    let unbound = ListParams::default().fields("spec.nodeName=");
    loop {
        let listed = serde_json::to_value(pods.list(&unbound).await?.items)?;
        let conditions = listed.as_array().into_iter().flatten().map(|pod| &pod["status"]["conditions"][0]);
        if let Some(error) = conditions.clone().find(|condition| condition["reason"] == "SchedulerError") {
            bail!("kube-scheduler failed: {}", error["message"]);
        }
        if !conditions.clone().any(Value::is_null) {
            return Ok(());
        }
        sleep(Duration::from_millis(500)).await;
    }
}

impl Conformance {
    /// The two agreed on every pod, and every rule was in play.
    pub fn passed(&self) -> bool {
        self.differences.is_empty() && self.rules.values().all(|&count| count > 0)
    }
}

impl fmt::Display for Conformance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pods, discerning, rules, differences } = self;
        writeln!(
            f,
            "{pods} pods, of which {discerning} fit some nodes and not all. The two differ on {}.",
            differences.len()
        )?;
        writeln!(f, "\nNodes ruled out:")?;
        for (rule, count) in rules {
            writeln!(f, "{count:>7} {rule}")?;
        }
        for difference in differences.iter().take(10) {
            writeln!(f, "\n{difference}")?;
        }
        Ok(())
    }
}
