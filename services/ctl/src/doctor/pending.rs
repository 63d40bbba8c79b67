//! Checks for pending pods that no free capacity would help.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt, api::ListParams};

use super::Findings;
use crate::{output::some_of, pages};

#[derive(Default)]
struct Stuck {
    /// By `schedulerName`: the pods that no scheduler has seen. Every scheduler either binds a pod or sets its
    /// PodScheduled condition.
    unclaimed: BTreeMap<String, Vec<String>>,
    /// Ullage's pods that wait as `Unsupported`, with their messages.
    unsupported: Vec<(String, String)>,
}

pub(super) async fn check(findings: &mut Findings, client: &Client, ours: &[String], patience: Duration) {
    let Stuck { unclaimed, unsupported } = match stuck(client, ours, patience).await {
        Ok(stuck) => stuck,
        Err(error) => return findings.unchecked("pending", error),
    };
    if unclaimed.is_empty() {
        findings.ok("pending", "a scheduler has seen every pending pod".into());
    }
    if let Some((_, message)) = unsupported.first() {
        let pods = some_of(&Vec::from_iter(unsupported.iter().map(|it| &it.0)));
        let remedy = format!("`ullage pending -A -o wide` has each cause. The first: {message}.");
        findings.error(
            "pending",
            format!("these wait as Unsupported, and will never start: {pods}"),
            &remedy,
        );
    }
    for (scheduler, pods) in unclaimed {
        let remedy = if ours.contains(&scheduler) {
            "They are Ullage's, so see the errors above, or run `ullage explain` on one.".into()
        } else {
            format!(
                "Correct their schedulerName, start that scheduler, or add {scheduler} to the chart's schedulerNames."
            )
        };
        findings.error(
            "pending",
            format!("no scheduler named {scheduler:?} has seen {}", some_of(&pods)),
            &remedy,
        );
    }
}

async fn stuck(client: &Client, ours: &[String], patience: Duration) -> Result<Stuck> {
    let params = ListParams::default().fields("spec.nodeName=,status.phase=Pending");
    let (mut stuck, now) = (Stuck::default(), jiff::Timestamp::now());
    pages::each(&Api::<Pod>::all(client.clone()), params, |pod| {
        let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let age = pod.creation_timestamp().and_then(|at| Duration::try_from(now.duration_since(at.0)).ok());
        let name = format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
        let scheduler = pod.spec.as_ref().and_then(|spec| spec.scheduler_name.clone()).unwrap_or_default();
        match conditions.find(|it| it.type_ == "PodScheduled") {
            _ if pod.metadata.deletion_timestamp.is_some() => {}
            None if age >= Some(patience) => stuck.unclaimed.entry(scheduler).or_default().push(name),
            Some(it) if it.reason.as_deref() == Some("Unsupported") && ours.contains(&scheduler) => {
                stuck.unsupported.push((name, it.message.clone().unwrap_or_default()));
            }
            _ => {}
        }
    })
    .await?;
    Ok(stuck)
}
