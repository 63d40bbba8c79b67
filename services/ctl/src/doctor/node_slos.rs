//! Checks for NodeSLOs that turn reclaim off, as those that Koordinator's manager leaves behind do.

use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, ListParams},
};
use ullage_k8s::{Kind, slo};

use super::Findings;
use crate::{output::some_of, pages};

pub(super) async fn check(findings: &mut Findings, client: &Client) {
    let api = Api::<DynamicObject>::all_with(client.clone(), &slo::Observed::resource());
    let mut off = Vec::new();
    let take = |it: DynamicObject| {
        if it.data["spec"]["resourceUsedThresholdWithBE"]["enable"] == false {
            off.push(it.name_any());
        }
    };
    match pages::each(&api, ListParams::default(), take).await {
        Err(error) if error.code() != Some(404) => return findings.unchecked("reclaim", error),
        _ => {}
    }
    if let Some(first) = off.first() {
        let remedy = &format!(
            "If Koordinator's manager left them behind, delete each of them, as in: kubectl delete nodeslo {first}"
        );
        findings.warn(
            "reclaim",
            format!("NodeSLOs with enable: false turn reclaim off on {}", some_of(&off)),
            remedy,
        );
    }
}
