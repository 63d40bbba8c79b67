//! `ullage doctor`: looks for what commonly goes wrong.

mod rights;
mod workloads;

use std::{collections::BTreeMap, fmt, time::Duration};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, ListParams},
};
use serde::Serialize;
use ullage_k8s::{Kind, RequestError, cnr, group::Dialect, nrt, slo, within_deadline};
use ullage_mesh::clip;

use crate::{
    output::{Output, counted, some_of},
    target::{Cache, Target, is_held},
};

const OLDEST_MINOR: u32 = 33;
const PAGE_LEN: u32 = 500;

/// The flags of `ullage doctor`.
#[derive(Clone, Debug, clap::Args)]
pub struct DoctorArgs {
    /// A pod is unclaimed if no scheduler has said anything of it for this long
    #[arg(long, env = "ULLAGE_PATIENCE", value_name = "TIME", default_value = "30s")]
    #[arg(value_parser = humantime::parse_duration)]
    patience: Duration,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// It may be meant, or could not be checked.
    Warning,
    Fault,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    detail: String,
    remedy: Option<String>,
}

#[derive(Default, Serialize)]
struct Findings {
    findings: Vec<Finding>,
}

pub(crate) async fn run(DoctorArgs { patience, output, target }: DoctorArgs) -> Result<()> {
    let client = target.kubernetes().await?.context("with --cache, also give --kubeconfig or --context")?;
    let mut all = Findings::default();
    if all.check_server(&client).await {
        all.check_crds(&client).await;
        workloads::check(&mut all, &client, target.system_namespace.as_deref()).await;
        let mut cache = all.check_leader(&target, &client).await;
        rights::check(&mut all, &client, target.system_namespace.as_deref(), cache.as_ref()).await;
        if let Some(cache) = &mut cache {
            all.check_schedulers(cache);
            all.check_reports(cache).await;
        }
        let names = cache.map(|cache| cache.status.scheduler_names).unwrap_or_default();
        all.check_pending(&client, &names, patience).await;
    }
    output.print(&all)?;
    let errors = all.findings.iter().filter(|it| it.verdict == Verdict::Fault).count();
    ensure!(errors == 0, "found {}", counted(errors, "fault"));
    Ok(())
}

impl Findings {
    fn ok(&mut self, check: &'static str, detail: String) {
        self.findings.push(Finding { check, verdict: Verdict::Ok, detail, remedy: None });
    }

    fn warn(&mut self, check: &'static str, detail: String, remedy: &str) {
        self.findings.push(Finding { check, verdict: Verdict::Warning, detail, remedy: Some(remedy.into()) });
    }

    fn error(&mut self, check: &'static str, detail: String, remedy: &str) {
        self.findings.push(Finding { check, verdict: Verdict::Fault, detail, remedy: Some(remedy.into()) });
    }

    fn unchecked(&mut self, check: &'static str, why: impl fmt::Display) {
        self.warn(check, format!("not checked: {why:#}"), "Run this again, as someone who may read that.");
    }

    /// Returns whether it answers.
    async fn check_server(&mut self, client: &Client) -> bool {
        let version = match within_deadline(client.apiserver_version()).await {
            Ok(version) => version,
            Err(error) => {
                self.error("kubernetes", error.to_string(), "Check --kubeconfig and --context.");
                return false;
            }
        };
        match version.minor.trim_end_matches('+').parse::<u32>() {
            Ok(..OLDEST_MINOR) => {
                self.error("kubernetes", version.git_version, "Upgrade to Kubernetes 1.33 or later.")
            }
            _ => self.ok("kubernetes", version.git_version),
        }
        true
    }

    async fn check_crds(&mut self, client: &Client) {
        let name = |it: &ApiResource| format!("{}.{}", it.plural, it.group);
        let report = cnr::Observed::resource();
        let others = [nrt::Observed::resource(), slo::Observed::resource()]
            .into_iter()
            .chain(Dialect::ALL.map(Dialect::resource));
        let (mut served, mut absent) = (Vec::new(), Vec::new());
        for resource in [report.clone()].into_iter().chain(others) {
            match within_deadline(client.list_api_group_resources(&resource.api_version)).await {
                Ok(list) if list.resources.iter().any(|it| it.name == resource.plural) => {
                    served.push(name(&resource))
                }
                Err(error) if error.code() != Some(404) => return self.unchecked("crds", error),
                _ => absent.push(name(&resource)),
            }
        }
        if !served.contains(&name(&report)) {
            let remedy =
                "Set crds.customNodeResource in the chart, or run: ullage crds | kubectl create -f -";
            self.warn(
                "crds",
                format!("{} is missing, so no node can offer reclaimed capacity", name(&report)),
                remedy,
            );
        } else if absent.is_empty() {
            self.ok("crds", format!("all {} are served", served.len()));
        } else {
            self.ok("crds", format!("these optional ones are absent: {}", absent.join(", ")));
        }
    }

    async fn check_leader(&mut self, target: &Target, client: &Client) -> Option<Cache> {
        const START: &str = "Start a cache. If one runs, its log and /readyz say what it waits for.";
        let error = match target.lease(client).await {
            _ if target.cache.is_some() => None,
            Err(error) if error.downcast_ref().and_then(RequestError::code) == Some(403) => {
                self.unchecked("leader", error);
                return None;
            }
            Ok(None) => Some("there is no Lease, so no cache has ever led"),
            Ok(Some(lease)) if !is_held(&lease) => {
                Some("the last leader has left, and no cache has taken over")
            }
            _ => None,
        };
        if let Some(error) = error {
            self.error("leader", error.into(), START);
            return None;
        }
        let remedy =
            "Check that the cache runs, and that you may read its Lease and forward ports to its pod.";
        let cache = target
            .connect(Some(client))
            .await
            .inspect_err(|error| self.error("leader", format!("{error:#}"), remedy))
            .ok()?;
        match (cache.status.term, cache.status.leader.as_str()) {
            (Some(term), _) => self.ok(
                "leader",
                format!("{}, version {}, in term {term}", cache.location, cache.status.version),
            ),
            (None, "") => {
                self.error("leader", format!("{} does not lead, and follows nobody", cache.location), START)
            }
            (None, leader) => {
                self.warn("leader", format!("{} follows {leader}", cache.location), "Ask the leader.")
            }
        }
        Some(cache)
    }

    fn check_schedulers(&mut self, Cache { status, .. }: &Cache) {
        let remedy = "Start one. If one runs, its log says what is wrong: its --cache, its certificate, or a NetworkPolicy.";
        match (status.term, status.schedulers.len()) {
            (None, _) => {}
            (_, 0) => self.error("schedulers", "none is connected, so nothing is placed".into(), remedy),
            (_, count) => {
                self.ok("schedulers", format!("{count} connected, for {}", status.scheduler_names.join(", ")))
            }
        }
    }

    async fn check_reports(&mut self, cache: &mut Cache) {
        let nodes = match cache.nodes().await {
            Ok(nodes) => nodes,
            Err(error) => return self.unchecked("nodes", error),
        };
        let stale = Vec::from_iter(nodes.iter().filter(|node| node.report_stale).map(|node| &node.name));
        let reporting = nodes.iter().filter(|node| node.report_age_seconds.is_some()).count();
        if stale.is_empty() && reporting == 0 {
            let remedy = "If Ullage is meant to run on the nodes, see the log of a reporter.";
            return self.warn("nodes", "none has a report, so none offers reclaimed capacity".into(), remedy);
        }
        if stale.is_empty() {
            return self
                .ok("nodes", format!("{reporting} of {} have a report, and none is stale", nodes.len()));
        }
        let remedy = "Restart the reporter there, in the cache's namespace. If it is gone for good, delete the node's CustomNodeResource.";
        self.error(
            "nodes",
            format!("stale reports, which offer no reclaimed capacity: {}", some_of(&stale)),
            remedy,
        );
    }

    async fn check_pending(&mut self, client: &Client, ours: &[String], patience: Duration) {
        let unclaimed = match unclaimed(client, patience).await {
            Ok(unclaimed) => unclaimed,
            Err(error) => return self.unchecked("pending", error),
        };
        if unclaimed.is_empty() {
            self.ok("pending", "every pending pod has been claimed by a scheduler".into());
        }
        for (scheduler, pods) in unclaimed {
            let remedy = match ours.contains(&scheduler) {
                true => "They are Ullage's, so see the faults above, or run `ullage explain` on one.".into(),
                false => format!(
                    "Correct their schedulerName, start that scheduler, or add {scheduler} to the chart's schedulerNames."
                ),
            };
            self.error(
                "pending",
                format!("nothing has answered to {scheduler:?} for {}", some_of(&pods)),
                &remedy,
            );
        }
    }
}

/// By `schedulerName`. Any scheduler binds a pod, or says why not.
async fn unclaimed(client: &Client, patience: Duration) -> Result<BTreeMap<String, Vec<String>>> {
    let mut params = ListParams::default().fields("spec.nodeName=,status.phase=Pending").limit(PAGE_LEN);
    let (mut unclaimed, now) = (BTreeMap::<_, Vec<_>>::new(), jiff::Timestamp::now());
    loop {
        let page = within_deadline(Api::<Pod>::all(client.clone()).list(&params)).await?;
        for pod in page.items.into_iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
            let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
            let age =
                pod.creation_timestamp().and_then(|at| Duration::try_from(now.duration_since(at.0)).ok());
            if age >= Some(patience) && !conditions.any(|it| it.type_ == "PodScheduled") {
                let name = format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
                unclaimed
                    .entry(pod.spec.and_then(|spec| spec.scheduler_name).unwrap_or_default())
                    .or_default()
                    .push(name);
            }
        }
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(unclaimed);
        }
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.findings.iter().try_for_each(|Finding { check, verdict, detail, remedy }| {
            let verdict = match verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::Fault => "FAULT",
            };
            writeln!(f, "{verdict:7}  {check:10}  {}", clip(detail))?;
            remedy.iter().try_for_each(|remedy| writeln!(f, "{:19}  {}", "", clip(remedy)))
        })
    }
}
