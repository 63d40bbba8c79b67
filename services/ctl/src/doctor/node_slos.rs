//! Checks for NodeSLOs that turn reclaim off, as those that Koordinator's manager leaves behind do.

use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, ListParams},
};
use ullage_k8s::{Kind, slo, within_deadline};

use super::{Findings, PAGE_LEN};
use crate::output::some_of;

pub(super) async fn check(findings: &mut Findings, client: &Client) {
    let api = Api::<DynamicObject>::all_with(client.clone(), &slo::Observed::resource());
    let mut params = ListParams::default().limit(PAGE_LEN);
    let mut off = Vec::new();
    loop {
        let page = match within_deadline(api.list(&params)).await {
            Ok(page) => page,
            Err(error) if error.code() == Some(404) => return,
            Err(error) => return findings.unchecked("reclaim", error),
        };
        let is_off = |it: &&DynamicObject| it.data["spec"]["resourceUsedThresholdWithBE"]["enable"] == false;
        off.extend(page.items.iter().filter(is_off).map(ResourceExt::name_any));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            break;
        }
    }
    if !off.is_empty() {
        let remedy = "If Koordinator's manager left them behind, delete them: kubectl delete nodeslos --all";
        findings.warn(
            "reclaim",
            format!("NodeSLOs with enable: false turn reclaim off on {}", some_of(&off)),
            remedy,
        );
    }
}
