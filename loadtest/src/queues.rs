//! What queues cost on a real control plane: [`take_back`] times preemption across queues, and [`queue_tree`] binds.

mod take_back;
mod tree;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};
use ullage_k8s::queue::QUEUE_LABEL;

pub use self::{
    take_back::{TakeBackOptions, take_back},
    tree::{QueueTreeOptions, queue_tree},
};
use crate::{
    Finding, audit,
    rounds::Rounds,
    test_cluster::{CONCURRENCY, TestCluster},
    trace::{self, Size},
    workload::{self, Entry, Grouping},
};

const QUEUES: &str = "/apis/ullage.dev/v1alpha1/queues";
const CHARGED_QUEUE: &str = "ullage.dev/charged-queue";

fn nodes(count: usize, size: Size) -> Vec<workload::Node> {
    let row = |index| trace::Node { name: format!("n{index}"), size, model: None };
    (0..count).map(|index| workload::Node { row: row(index), rack: 0, zone: 0, reclaimed: None }).collect()
}

fn pod(name: String, size: Size, queue: &str, entry: Entry) -> workload::Pod {
    let row = trace::Pod { name, size, models: Vec::new() };
    workload::Pod { row, grouping: Grouping::Queue(queue.into()), is_reclaimed: false, entry }
}

fn queue(name: &str, spec: Value) -> Value {
    let mut queue = json!({"apiVersion": "ullage.dev/v1alpha1", "kind": "Queue", "metadata": {"name": name}});
    queue["spec"] = spec;
    queue
}

async fn create_queues(test_cluster: &TestCluster, queues: &[Value]) -> Result<()> {
    let create = async |queue| test_cluster.send("POST", QUEUES, queue).await.map(drop);
    stream::iter(queues).map(create).buffer_unordered(CONCURRENCY).try_collect().await
}

/// A scheduler that ignored the queues would pass the rest of the audit, and be faster for it.
async fn audit_charges(test_cluster: &TestCluster) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for pod in audit::list::<Pod>(&test_cluster.client, &test_cluster.pods_url(), "").await? {
        let queue = pod.labels().get(QUEUE_LABEL);
        let is_bound = pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_some());
        if is_bound && pod.annotations().get(CHARGED_QUEUE) != queue {
            findings
                .push(Finding::NotCharged { pod: pod.name_any(), queue: queue.cloned().unwrap_or_default() });
        }
    }
    Ok(findings)
}
