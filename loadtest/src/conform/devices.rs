//! Compares the nodes that Ullage and kube-scheduler allow a pod with resource claims.
//!
//! Neither says which feature settled a node. A [`reference`](mod@reference) allocator does, by answering again without
//! each one, and it must agree with kube-scheduler too.
//!
//! What kube-scheduler 1.34.3 gets wrong is left out by construction: see [`slices`] and [`claims`].

mod claims;
mod cluster;
mod inventory;
mod reference;
mod selectors;
mod slices;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use anyhow::{Context, Result};
use clap::ValueEnum;
use fastrand::Rng;
use serde::Serialize;
use serde_json::Value;
use ullage_sandbox::{DEVICE_GATES, try_eprintln};

use self::{claims::Case, cluster::Cluster, inventory::Inventory, reference::Feature};
use super::{ConformOptions, filter, objects::NODES};
use crate::{
    Launcher, audit,
    json::{items, text},
    table::Table,
    test_cluster::TestCluster,
};

/// Each takes a screen.
const DIFFERENCES_SHOWN: usize = 3;

/// What the comparison found.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct DeviceConformance {
    /// How many pods were compared.
    pub pods: u64,
    /// How many of them kube-scheduler allowed on some nodes, and not on all.
    pub discerning: u64,
    /// How much each feature was in play.
    pub features: BTreeMap<String, FeatureCounts>,
    /// Each pod for which Ullage and kube-scheduler differ, with the objects of the first node on which they do.
    pub differences: Vec<String>,
    /// The same for the driver's reference allocator and kube-scheduler. One of those two is at fault.
    pub reference_differences: Vec<String>,
}

/// Counts the pairs of a pod and a node that involve a feature, by kube-scheduler's answer.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct FeatureCounts {
    /// The node was allowed.
    pub passed: u64,
    /// The node was not.
    pub ruled_out: u64,
    /// A scheduler that ignored the feature would have given the other answer.
    pub decided: u64,
}

/// Like [`conform`](super::conform), for pods with resource claims on clusters whose devices are partly allocated.
pub async fn conform_devices(launcher: &Launcher, options: &ConformOptions) -> Result<DeviceConformance> {
    let mut result = DeviceConformance::new();
    let mut rng = Rng::with_seed(options.seed);
    for number in 1..=options.clusters {
        try_eprintln!("cluster {number} of {}", options.clusters);
        let cluster = Cluster::random(&mut rng);
        let cases = Vec::from_iter((0..options.pods).map(|index| Case::random(index, &cluster, &mut rng)));
        compare(launcher, &cluster, &cases, &mut result).await?;
    }
    Ok(result)
}

async fn compare(
    launcher: &Launcher,
    cluster: &Cluster,
    cases: &[Case],
    result: &mut DeviceConformance,
) -> Result<()> {
    let test_cluster = TestCluster::with_gates(&DEVICE_GATES).await?;
    let sandbox = test_cluster.sandbox.as_ref().context("there is no sandbox")?;
    // A pod and its twin share their claims, which neither scheduler allocates.
    cluster.create(&test_cluster, cases.iter().flat_map(|case| &case.claims)).await?;
    let results =
        filter(sandbox, launcher, &Vec::from_iter(cases.iter().map(|case| case.pod.clone()))).await?;
    let pods: Vec<Value> = audit::list(&test_cluster.client, "/api/v1/pods", "").await?;

    let inventory = Inventory::new(cluster);
    for (index, case) in cases.iter().enumerate() {
        let [theirs, ours] = results.allowed_for(index);
        let reference = result.count(&inventory, case, &theirs);
        let difference = |name: &str, allowed: &BTreeSet<String>| {
            let node = theirs.symmetric_difference(allowed).next()?;
            let objects = inventory.describe(case, node);
            Some((
                node.clone(),
                format!("kube-scheduler allows {theirs:?} and {name} {allowed:?}.\n{objects}"),
            ))
        };
        result.reference_differences.extend(difference("the reference", &reference).map(|(_, shown)| shown));
        if let Some((node, shown)) = difference("Ullage", &ours) {
            // The cache may refuse a pod before any node is tried.
            let name = format!("ullage-{index}");
            let pod = pods.iter().find(|pod| pod["metadata"]["name"] == name).unwrap_or(&Value::Null);
            let condition = items(&pod["status"]["conditions"]).first().map_or("", |it| text(&it["message"]));
            let why = results.messages.get(&(name, node.clone())).map_or(condition, String::as_str);
            let answer = if ours.contains(&node) { "it fits" } else { why };
            result.differences.push(format!("{shown}Ullage on {node}: {answer}"));
        }
    }
    Ok(())
}

fn name(feature: Feature) -> String {
    feature.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

impl DeviceConformance {
    fn new() -> Self {
        let features = Feature::value_variants().iter().map(|&it| (name(it), FeatureCounts::default()));
        Self { features: features.collect(), ..Self::default() }
    }

    /// Counts a pod that kube-scheduler allows on `theirs`. Returns the nodes that the reference allows.
    fn count(&mut self, inventory: &Inventory, case: &Case, theirs: &BTreeSet<String>) -> BTreeSet<String> {
        self.pods += 1;
        self.discerning += u64::from((1..NODES).contains(&theirs.len()));
        let mut allowed = BTreeSet::new();
        for node in 0..NODES {
            let answer = reference::allocate(inventory, case, node, None);
            let (fits, node_name) = (answer.picks.is_some(), format!("n{node}"));
            for feature in answer.involved {
                let counts = self.features.entry(name(feature)).or_default();
                *(if theirs.contains(&node_name) { &mut counts.passed } else { &mut counts.ruled_out }) += 1;
                let without = reference::allocate(inventory, case, node, Some(feature));
                counts.decided += u64::from(without.picks.is_some() != fits);
            }
            allowed.extend(fits.then_some(node_name));
        }
        allowed
    }

    fn idle_features(&self) -> Vec<&str> {
        let is_idle = |it: &FeatureCounts| [it.passed, it.ruled_out, it.decided].contains(&0);
        self.features.iter().filter(|(_, counts)| is_idle(counts)).map(|(name, _)| name.as_str()).collect()
    }

    /// All agreed on every pod, and every feature let a node pass, ruled one out, and decided an answer.
    pub fn passed(&self) -> bool {
        self.differences.is_empty()
            && self.reference_differences.is_empty()
            && self.idle_features().is_empty()
    }
}

impl fmt::Display for DeviceConformance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pods, discerning, features, differences, reference_differences } = self;
        writeln!(f, "{pods} pods, of which {discerning} fit some nodes and not all.")?;
        let (ours, reference) = (differences.len(), reference_differences.len());
        writeln!(f, "Ullage differs from kube-scheduler on {ours}, and the reference on {reference}.\n")?;
        let mut table = Table::new(["Feature", "Passed", "Ruled out", "Decided"]);
        for (name, it) in features {
            let counts = [it.passed, it.ruled_out, it.decided].map(|count| count.to_string());
            table.push([name.clone()].into_iter().chain(counts));
        }
        write!(f, "{table}")?;
        let idle = self.idle_features().join(", ");
        if !idle.is_empty() {
            writeln!(f, "\nThese were not fully in play, so give more --pods or --clusters: {idle}")?;
        }
        for difference in reference_differences.iter().chain(differences).take(DIFFERENCES_SHOWN) {
            writeln!(f, "\n{difference}")?;
        }
        if ours + reference > DIFFERENCES_SHOWN {
            writeln!(f, "\n--json lists the other differences.")?;
        }
        Ok(())
    }
}
