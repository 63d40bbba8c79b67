//! `ullage doctor`: looks for what commonly goes wrong.

mod findings;
mod migrate;
mod node_slos;
mod pending;
mod queues;
mod rights;
mod workloads;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use k8s_openapi::apimachinery::pkg::version::Info;
use kube::{Client, api::ApiResource};

use ullage_k8s::{
    HyperNode, Kind, RequestError, cnr,
    group::{GroupKind, KaiTopology},
    nrt,
    queue::QueueFormat,
    slo, within_deadline,
};

use self::{findings::Findings, migrate::Migration};
use crate::{
    output::{Output, counted, some_of},
    target::{Cache, Target, is_held},
};

const NEWEST_MINOR: u32 = 38;
const OLDEST_MINOR: u32 = 33;

/// The flags of `ullage doctor`.
#[derive(Clone, Debug, clap::Args)]
pub struct DoctorArgs {
    /// Report a pending pod that no scheduler has given a PodScheduled condition for this long
    #[arg(long, env = "ULLAGE_PATIENCE", value_name = "TIME", default_value = "30s")]
    #[arg(value_parser = humantime::parse_duration)]
    patience: Duration,
    /// Instead, say which running workloads use something that Ullage lacks or treats differently. Ullage need not be installed
    #[arg(long, env = "ULLAGE_MIGRATE")]
    migrate: bool,
    /// With --migrate: read the output of `kubectl get pods,... -A -o yaml` or `-o json`. May be repeated
    #[arg(long, env = "ULLAGE_CLUSTER", value_name = "FILE")]
    cluster: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub(crate) async fn run(DoctorArgs { patience, migrate, cluster, output, target }: DoctorArgs) -> Result<()> {
    let mut all = Findings::default();
    if migrate && !cluster.is_empty() {
        Migration::of_files(&cluster)?.check(&mut all);
        return report(&all, output);
    }
    // Not an error, since ULLAGE_CLUSTER may be set for `simulate`.
    if !cluster.is_empty() {
        try_eprintln!("--cluster is read only with --migrate, so this is about the live cluster.");
    }
    let client = target.kubernetes().await?.context("with --cache, also give --kubeconfig or --context")?;
    if !check_server(&mut all, &client).await {
        return report(&all, output);
    }
    if migrate {
        Migration::of_cluster(&client).await?.check(&mut all);
    } else {
        check_crds(&mut all, &client).await;
        node_slos::check(&mut all, &client).await;
        workloads::check(&mut all, &client, target.system_namespace.as_deref()).await;
        let mut cache = check_leader(&mut all, &target, &client).await;
        let queues = match &mut cache {
            Some(cache) if cache.status.term.is_some() => Some(cache.queues().await),
            _ => None,
        };
        let keeps_usage = matches!(&queues, Some(Ok(list)) if list.usage_half_life_seconds > 0);
        rights::check(&mut all, &client, target.system_namespace.as_deref(), cache.as_ref(), keeps_usage)
            .await;
        if let Some(cache) = &mut cache {
            check_schedulers(&mut all, cache);
            check_reports(&mut all, cache).await;
            queues::check_unread(&mut all, &client, &cache.status).await;
            match queues {
                Some(Ok(list)) => {
                    queues::check_problems(&mut all, &list);
                    if !list.queues.is_empty() {
                        queues::check_kueue(&mut all, &client, &cache.status).await;
                    }
                }
                Some(Err(error)) => all.warn("queues", format!("not checked: {error:#}"), "Run this again."),
                None => {}
            }
        }
        let names = cache.map(|cache| cache.status.scheduler_names).unwrap_or_default();
        pending::check(&mut all, &client, &names, patience).await;
    }
    report(&all, output)
}

fn report(all: &Findings, output: Output) -> Result<()> {
    output.print(all)?;
    let errors = all.error_count();
    ensure!(errors == 0, "found {}", counted(errors, "error"));
    Ok(())
}

/// Returns whether the API server answers.
async fn check_server(findings: &mut Findings, client: &Client) -> bool {
    match within_deadline(client.apiserver_version()).await {
        Ok(version) => check_version(findings, version),
        Err(error) => {
            findings.error("kubernetes", error.to_string(), "Check --kubeconfig and --context.");
            return false;
        }
    }
    true
}

fn check_version(findings: &mut Findings, version: Info) {
    match version.minor.trim_end_matches('+').parse::<u32>() {
        Ok(..OLDEST_MINOR) => {
            findings.error("kubernetes", version.git_version, "Upgrade to Kubernetes 1.33 or later.")
        }
        Ok(minor) if minor > NEWEST_MINOR => findings.warn(
            "kubernetes",
            format!(
                "{} is newer than 1.{NEWEST_MINOR}, so Ullage may overlook its new fields",
                version.git_version
            ),
            "Upgrade Ullage before pods use them.",
        ),
        _ => findings.ok("kubernetes", version.git_version),
    }
}

async fn check_crds(findings: &mut Findings, client: &Client) {
    let name = |it: &ApiResource| format!("{}.{}", it.plural, it.group);
    let report = cnr::Observed::resource();
    let others = [nrt::Observed::resource(), slo::Observed::resource(), HyperNode::resource()]
        .into_iter()
        .chain(GroupKind::ALL.iter().filter(|kind| !kind.is_built_in()).map(|kind| kind.resource()))
        .chain([KaiTopology::resource()])
        .chain(QueueFormat::ALL.iter().map(|format| format.resource()));
    let (mut served, mut absent) = (Vec::new(), Vec::new());
    for resource in [report.clone()].into_iter().chain(others) {
        match within_deadline(client.list_api_group_resources(&resource.api_version)).await {
            Ok(list) if list.resources.iter().any(|it| it.name == resource.plural) => {
                served.push(name(&resource))
            }
            Err(error) if error.code() != Some(404) => return findings.unchecked("crds", error),
            _ => absent.push(name(&resource)),
        }
    }
    if !served.contains(&name(&report)) {
        let remedy = "Set crds.customNodeResource in the chart, or run: ullage crds | kubectl create -f -";
        findings.warn(
            "crds",
            format!("{} is missing, so no node can report reclaimed capacity", name(&report)),
            remedy,
        );
    } else if absent.is_empty() {
        findings.ok("crds", format!("all {} are served", served.len()));
    } else {
        findings.ok("crds", format!("these optional ones are absent: {}", absent.join(", ")));
    }
}

async fn check_leader(findings: &mut Findings, target: &Target, client: &Client) -> Option<Cache> {
    const START: &str = "Start a cache. If one runs, its log and /readyz say what it waits for.";
    let error = match target.lease(client).await {
        _ if target.cache.is_some() => None,
        Err(error) if error.downcast_ref().and_then(RequestError::code) == Some(403) => {
            findings.unchecked("leader", error);
            return None;
        }
        Ok(None) => Some("there is no Lease, so no cache has ever led"),
        Ok(Some(lease)) if !is_held(&lease) => Some("the last leader has left, and no cache has taken over"),
        _ => None,
    };
    if let Some(error) = error {
        findings.error("leader", error.into(), START);
        return None;
    }
    let remedy = "Check that the cache runs, and that you may read its Lease and forward ports to its pod.";
    let cache = match target.connect(Some(client)).await {
        Ok(cache) => cache,
        Err(error) => {
            findings.error("leader", format!("{error:#}"), remedy);
            return None;
        }
    };
    match (cache.status.term, cache.status.leader.as_str()) {
        (Some(term), _) => findings
            .ok("leader", format!("{}, version {}, in term {term}", cache.location, cache.status.version)),
        (None, "") => {
            findings.error("leader", format!("{} does not lead, and follows nobody", cache.location), START)
        }
        (None, leader) => {
            findings.warn("leader", format!("{} follows {leader}", cache.location), "Ask the leader.")
        }
    }
    Some(cache)
}

fn check_schedulers(findings: &mut Findings, Cache { status, .. }: &Cache) {
    let remedy = "Start one. If one runs, its log says what is wrong: its --cache, its certificate, or a NetworkPolicy.";
    match (status.term, status.schedulers.len()) {
        (None, _) => {}
        (_, 0) => findings.error("schedulers", "none is connected, so nothing is placed".into(), remedy),
        (_, count) => {
            findings.ok("schedulers", format!("{count} connected, for {}", status.scheduler_names.join(", ")))
        }
    }
}

async fn check_reports(findings: &mut Findings, cache: &mut Cache) {
    let nodes = match cache.nodes().await {
        Ok(nodes) => nodes,
        Err(error) => return findings.unchecked("nodes", error),
    };
    let stale = Vec::from_iter(nodes.iter().filter(|node| node.report_stale).map(|node| &node.name));
    let reporting = nodes.iter().filter(|node| node.report_age_seconds.is_some()).count();
    if stale.is_empty() && reporting == 0 {
        let remedy = "If Ullage is meant to run on the nodes, see the log of a reporter.";
        return findings.warn("nodes", "none has a report, so none has reclaimed capacity".into(), remedy);
    }
    if stale.is_empty() {
        return findings
            .ok("nodes", format!("{reporting} of {} have a report, and none is stale", nodes.len()));
    }
    let remedy = "Restart the reporter there, in the cache's namespace. If it is gone for good, delete the node's CustomNodeResource.";
    findings.error(
        "nodes",
        format!("stale reports, whose reclaimed capacity is not used: {}", some_of(&stale)),
        remedy,
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_kubernetes_is_an_error_and_a_newer_one_a_warning() {
        for (minor, want) in
            [("32", "ERROR"), ("33+", "ok"), ("38", "ok"), ("39", "warning"), ("40+", "warning")]
        {
            let mut findings = Findings::default();
            check_version(&mut findings, Info { minor: minor.into(), ..Info::default() });
            assert!(findings.to_string().starts_with(want), "1.{minor}: {findings}");
        }
    }
}
