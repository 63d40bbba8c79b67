//! What the demo shows. Every result is read back from the API server, and checked.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams},
};
use serde_json::{Value, json};
use tokio::time::Instant;
use ullage_k8s::{annotations, cnr::CustomNodeResource};
use ullage_mesh::Addr;
use ullage_model::resources::{RECLAIMED_MEMORY, RECLAIMED_MILLICPU};
use ullage_sandbox::Collector;

use super::{cluster::*, eventually, teams, tree};

/// Starting up keeps a small machine busy, and reclaimed capacity takes 10 s to grow.
const IDLE_TIMEOUT: Duration = Duration::from_secs(14);
const BATCH_POD: Reclaimed = Reclaimed { millicpu: 50, memory_bytes: 16 << 20 };

/// An amount of reclaimed CPU and memory.
#[derive(Clone, Copy)]
struct Reclaimed {
    millicpu: i64,
    memory_bytes: i64,
}

impl Reclaimed {
    fn of(cnr: &CustomNodeResource) -> Option<Self> {
        let allocatable = cnr.status.as_ref()?.resources.as_ref()?.allocatable.as_ref()?;
        let amount = |resource| allocatable.get(resource)?.amount_of(resource).ok();
        Some(Self { millicpu: amount(RECLAIMED_MILLICPU)?, memory_bytes: amount(RECLAIMED_MEMORY)? })
    }

    fn fits(self, pod: Self) -> bool {
        self.millicpu >= pod.millicpu && self.memory_bytes >= pod.memory_bytes
    }
}

impl std::fmt::Display for Reclaimed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}m of CPU and {} MiB of memory", self.millicpu, self.memory_bytes >> 20)
    }
}

pub(super) struct Steps {
    pods: Api<Pod>,
    nodes: Api<Node>,
    cnrs: Api<DynamicObject>,
    collector: Arc<Collector>,
    cache: Addr,
}

impl Steps {
    pub(super) fn new(cluster: &DemoCluster) -> Self {
        let client = cluster.sandbox.client();
        let nodes = Api::all(client.clone());
        let cnrs = Api::all_with(client.clone(), &ApiResource::erase::<CustomNodeResource>(&()));
        Self {
            pods: Api::default_namespaced(client),
            nodes,
            cnrs,
            collector: cluster.collector.clone(),
            cache: cluster.cache(),
        }
    }

    /// Returns the rack that the teams use.
    pub(super) async fn run(&self) -> Result<String> {
        self.show_capacity().await?;
        self.place_reclaimed_pod().await?;
        let (member, rack) = self.place_gang().await?;
        self.show_unschedulable_gang().await?;
        let free_rack = (1..=RACKS).map(|rack| format!("r{rack}")).find(|other| *other != rack);
        let free_rack = free_rack.context("no rack is free")?;
        teams::show(&free_rack, self.pods.clone().into_client(), &self.cache).await?;
        self.show_trace(&member).await?;
        Ok(free_rack)
    }

    async fn show_capacity(&self) -> Result<()> {
        try_println!("\n1. What this machine reports, in its CustomNodeResource");
        let start = Instant::now();
        let (cnr, reclaimed) = eventually("this machine's report", async || {
            let report =
                self.report().await?.filter(|(cnr, _)| !cnr.spec.node_resource_properties.is_empty());
            Ok(report.filter(|(_, reclaimed)| reclaimed.fits(BATCH_POD) || start.elapsed() > IDLE_TIMEOUT))
        })
        .await?;
        let property = |name: &str| {
            let property =
                cnr.spec.node_resource_properties.iter().find(|property| property.property_name == name);
            let amount =
                property.and_then(|property| property.property_quantity.as_ref()?.amount_of("").ok());
            amount.with_context(|| format!("the report has no property {name}"))
        };
        try_println!("   size: {} CPUs and {} MiB of memory", property("cpu")?, property("memory")? >> 20);
        try_println!("   idle and reclaimed, up to 60% of the CPU and 90% of the memory: {reclaimed}");
        Ok(())
    }

    async fn place_reclaimed_pod(&self) -> Result<()> {
        try_println!("\n2. A pod that asks only for reclaimed capacity: {BATCH_POD}");
        let request = json!({RECLAIMED_MILLICPU: BATCH_POD.millicpu.to_string(), RECLAIMED_MEMORY: BATCH_POD.memory_bytes.to_string()});
        self.create_pod("batch", "batch", json!({}), request).await?;
        let outcome = eventually("the reclaimed pod to be bound", async || {
            let pod = self.pods.get("batch").await?;
            let is_busy = self.report().await?.is_some_and(|(_, reclaimed)| !reclaimed.fits(BATCH_POD));
            Ok(match (node_of(&pod), waiting_reason(&pod)) {
                (Some(THIS_MACHINE), _) => Some(format!("batch is bound to {THIS_MACHINE}")),
                (Some(other), _) => {
                    bail!("the reclaimed pod went to {other}, which has no reclaimed capacity")
                }
                (None, Some((reason, _))) if is_busy => Some(format!(
                    "This machine is too busy to have that much idle, so batch rightly waits: {reason}"
                )),
                (None, _) => None,
            })
        });
        try_println!("   {}", outcome.await?);
        Ok(())
    }

    /// Returns one of the gang's pods, and its rack.
    async fn place_gang(&self) -> Result<(Pod, String)> {
        let size = NODES_PER_RACK - 1;
        try_println!("\n3. A gang of {size} pods with {GPUS_PER_NODE} GPUs each, which must share a rack");
        self.create_gang("train", size).await?;
        let mut members = eventually("the gang to be bound", async || {
            let pods = self.members("train").await?;
            Ok(pods.iter().all(|pod| node_of(pod).is_some()).then_some(pods))
        })
        .await?;
        let mut racks = BTreeSet::new();
        for member in &members {
            let node = self.nodes.get(node_of(member).unwrap_or_default()).await?;
            let rack = node.labels().get(RACK_LABEL).context("a member is on a node with no rack")?;
            try_println!("   {} is bound to {}, in rack {rack}", member.name_any(), node.name_any());
            racks.insert(rack.clone());
        }
        ensure!(members.len() == size, "the gang has {} of its {size} pods", members.len());
        ensure!(racks.len() == 1, "the gang is spread over {} racks", racks.len());
        members.pop().zip(racks.pop_first()).context("the gang has no members")
    }

    async fn show_unschedulable_gang(&self) -> Result<()> {
        let size = NODES_PER_RACK + 1;
        try_println!(
            "\n4. A gang of {size} such pods, which would fit in the cluster but not in any one rack"
        );
        self.create_gang("too-big", size).await?;
        let (reason, message) = eventually("the gang to be marked unschedulable", async || {
            let members = self.members("too-big").await?;
            ensure!(
                members.iter().all(|pod| node_of(pod).is_none()),
                "part of a gang that cannot fit was bound"
            );
            let unschedulable = |pod| waiting_reason(pod).filter(|(reason, _)| reason == "Unschedulable");
            Ok(members.iter().map(unschedulable).collect::<Option<Vec<_>>>().and_then(|mut all| all.pop()))
        })
        .await?;
        try_println!("   None is bound. Each says {reason}:\n   {message}");
        Ok(())
    }

    async fn show_trace(&self, member: &Pod) -> Result<()> {
        let traceparent =
            member.annotations().get(annotations::TRACEPARENT).context("the pod names no trace")?;
        let trace_id = traceparent.split('-').nth(1).context("the pod's trace context is malformed")?;
        try_println!(
            "\n6. The trace that {} names, as the services exported it: {trace_id}",
            member.name_any()
        );
        let tree = eventually("the whole trace", async || {
            let spans: Vec<_> =
                self.collector.spans().into_iter().filter(|span| span.trace_id == trace_id).collect();
            let binds = spans.iter().filter(|span| span.name == "cache.bind").count();
            Ok(if binds == NODES_PER_RACK - 1 { tree::draw(&spans) } else { None })
        });
        for line in tree.await? {
            try_println!("   {line}");
        }
        Ok(())
    }

    async fn report(&self) -> Result<Option<(CustomNodeResource, Reclaimed)>> {
        // The object has no spec until a plugin has reported a property.
        let object = self.cnrs.get_opt(THIS_MACHINE).await?.filter(|object| object.data["spec"].is_object());
        let Some(cnr) = object.map(DynamicObject::try_parse).transpose()? else { return Ok(None) };
        Ok(Reclaimed::of(&cnr).map(|reclaimed| (cnr, reclaimed)))
    }

    async fn members(&self, job: &str) -> Result<Vec<Pod>> {
        Ok(self.pods.list(&ListParams::default().labels(&format!("job={job}"))).await?.items)
    }

    async fn create_gang(&self, name: &str, size: usize) -> Result<()> {
        let annotations = json!({
            annotations::GROUP: name,
            annotations::MIN_MEMBER: size.to_string(),
            annotations::REQUIRED_TOPOLOGY: RACK_LABEL,
        });
        for index in 0..size {
            let request = json!({"cpu": "8", GPU: GPUS_PER_NODE.to_string()});
            self.create_pod(&format!("{name}-{index}"), name, annotations.clone(), request).await?;
        }
        Ok(())
    }

    async fn create_pod(&self, name: &str, job: &str, annotations: Value, request: Value) -> Result<()> {
        let pod = pod(name, json!({"labels": {"job": job}, "annotations": annotations}), request);
        self.pods.create(&Default::default(), &serde_json::from_value(pod)?).await?;
        Ok(())
    }
}

fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// The reason and message of a false `PodScheduled` condition.
fn waiting_reason(pod: &Pod) -> Option<(String, String)> {
    let mut conditions = pod.status.as_ref()?.conditions.iter().flatten();
    let condition =
        conditions.find(|condition| condition.type_ == "PodScheduled" && condition.status == "False")?;
    condition.reason.clone().zip(condition.message.clone())
}
