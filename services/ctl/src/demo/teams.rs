//! The demo's two teams: one borrows the other's idle guarantee, and that one takes it back.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, ListParams},
};
use serde_json::json;
use ullage_k8s::queue::{QUEUE_LABEL, QueueFormat};
use ullage_mesh::Addr;
use ullage_proto::cache::{ListQueuesResponse, QueueStatus};

use super::{cluster::*, eventually};
use crate::{queues::Queues, target::Cache};

pub(super) const BORROWER: &str = "vision";
pub(super) const LENDER: &str = "speech";
/// How many pods each team's guarantee is for. A pod takes a node.
const GUARANTEED_PODS: usize = NODES_PER_RACK / 2;

/// The teams keep to `rack`, so that the others stay free for the user.
pub(super) async fn show(rack: &str, client: Client, cache: &Addr) -> Result<()> {
    let guaranteed = GUARANTEED_PODS * GPUS_PER_NODE;
    try_println!("\n5. Two teams in rack {rack}, whose queues are each guaranteed {guaranteed} GPUs");
    let queues = Api::<DynamicObject>::all_with(client.clone(), &QueueFormat::Ullage.resource());
    for team in [BORROWER, LENDER] {
        let spec = json!({"guaranteed": {GPU: guaranteed}});
        let queue = DynamicObject::new(team, &QueueFormat::Ullage.resource()).data(json!({"spec": spec}));
        queues.create(&Default::default(), &queue).await?;
    }
    // A pod that the cache saw before any queue would be bound in none.
    tree_where("the queues to be read", cache, |_, _| true).await?;

    let pods = Api::default_namespaced(client);
    create_pods(&pods, BORROWER, rack, NODES_PER_RACK + 1).await?;
    let borrowing = running(&pods, BORROWER, NODES_PER_RACK).await?;
    try_println!(
        "   {BORROWER} submits {} pods of {GPUS_PER_NODE} GPUs. {LENDER} is idle, so {NODES_PER_RACK} run and fill the rack.",
        NODES_PER_RACK + 1
    );

    create_pods(&pods, LENDER, rack, GUARANTEED_PODS).await?;
    running(&pods, LENDER, GUARANTEED_PODS).await?;
    let left = running(&pods, BORROWER, 0).await?;
    let victims = Vec::from_iter(borrowing.into_iter().filter(|name| !left.contains(name)));
    ensure!(left.len() == GUARANTEED_PODS, "{BORROWER} is left with {} pods", left.len());
    try_println!(
        "   {LENDER} submits {GUARANTEED_PODS}, and takes its guarantee back: {} are preempted.\n",
        victims.join(" and ")
    );

    let is_current = |borrower: &QueueStatus, lender: &QueueStatus| {
        let has_settled =
            |it: &QueueStatus| it.running_pods as usize == GUARANTEED_PODS && it.used == it.allocated;
        has_settled(borrower) && has_settled(lender) && borrower.share.len() >= borrower.used.len()
    };
    let tree = Queues::of(tree_where("the cache to count the pods", cache, is_current).await?)?;
    try_println!("   $ ullage queues");
    for line in tree.to_string().lines() {
        try_println!("{}", format!("   {line}").trim_end());
    }
    Ok(())
}

/// The queues, once both teams' are there and `is_right` accepts the borrower's and the lender's.
async fn tree_where(
    what: &str,
    cache: &Addr,
    is_right: impl Fn(&QueueStatus, &QueueStatus) -> bool,
) -> Result<ListQueuesResponse> {
    eventually(what, async || {
        let tree = Cache::at(cache).await?.queues().await?;
        let [borrower, lender] = [BORROWER, LENDER].map(|team| tree.queues.iter().find(|it| it.key == team));
        let is_ready = borrower.zip(lender).is_some_and(|(borrower, lender)| is_right(borrower, lender));
        Ok(is_ready.then_some(tree))
    })
    .await
}

async fn create_pods(pods: &Api<Pod>, team: &str, rack: &str, count: usize) -> Result<()> {
    for index in 0..count {
        let request = json!({GPU: GPUS_PER_NODE.to_string()});
        let mut pod = pod(&format!("{team}-{index}"), json!({"labels": {QUEUE_LABEL: team}}), request);
        pod["spec"]["nodeSelector"] = json!({RACK_LABEL: rack});
        pods.create(&Default::default(), &serde_json::from_value(pod)?).await?;
    }
    Ok(())
}

/// The names of the team's bound pods, once there are at least `count`.
async fn running(pods: &Api<Pod>, team: &str, count: usize) -> Result<Vec<String>> {
    let bound = ListParams::default().labels(&format!("{QUEUE_LABEL}={team}")).fields("spec.nodeName!=");
    eventually(&format!("{count} pods of {team} to be bound"), async || {
        let staying =
            pods.list(&bound).await?.into_iter().filter(|it| it.metadata.deletion_timestamp.is_none());
        let names = Vec::from_iter(staying.map(|pod| pod.name_any()));
        Ok((names.len() >= count).then_some(names))
    })
    .await
}
