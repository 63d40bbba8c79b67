//! Checks for NodeSLOs that turn reclaim off or cap it, as those that Koordinator's manager leaves behind do.

use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, ListParams},
};
use ullage_k8s::{Kind, slo};

use super::Findings;
use crate::{output::some_of, pages};

pub(super) async fn check(findings: &mut Findings, client: &Client) {
    let api = Api::<DynamicObject>::all_with(client.clone(), &slo::Observed::resource());
    let (mut off, mut capped) = (Vec::new(), Vec::new());
    let take = |it: DynamicObject| {
        let thresholds = &it.data["spec"]["resourceUsedThresholdWithBE"];
        if thresholds["enable"] == false {
            off.push(it.name_any());
        } else if !thresholds["cpuSuppressThresholdPercent"].is_null() {
            capped.push(it.name_any());
        }
    };
    match pages::each(&api, ListParams::default(), take).await {
        Err(error) if error.code() != Some(404) => return findings.unchecked("reclaim", error),
        _ => {}
    }
    let found = [
        (off, "enable: false turn reclaim off"),
        (capped, "cpuSuppressThresholdPercent hold reclaimed pods to a CPU quota"),
    ];
    for (names, effect) in found {
        let Some(first) = names.first() else { continue };
        let remedy = &format!(
            "If Koordinator's manager left them behind, delete each of them, as in: kubectl delete nodeslo {first}"
        );
        findings.warn("reclaim", format!("NodeSLOs with {effect} on {}", some_of(&names)), remedy);
    }
}
