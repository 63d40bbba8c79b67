//! The driver's own writes: the objects before a run, and the ceiling's three for each pod.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::json;
use ullage_k8s::PodId;

use super::{
    API, CLAIMS, FINALIZER,
    objects::{self, Gpu, Layout},
};
use crate::test_cluster::{CONCURRENCY, TestCluster};

const BIND_TIMEOUT: Duration = Duration::from_secs(10);

/// A pod and its claim, which have one name.
pub(super) struct Created {
    name: String,
    pod_uid: String,
    claim_version: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    uid: String,
    resource_version: String,
}

/// The ceiling shares the machine with the API server, so it decodes no more of a reply than this.
fn metadata(reply: &str) -> Result<Metadata> {
    #[derive(Deserialize)]
    struct Object {
        metadata: Metadata,
    }
    Ok(serde_json::from_str::<Object>(reply)?.metadata)
}

/// Creates the cluster with its running pods, and then the backlog, which it returns.
pub(super) async fn create(
    test_cluster: &TestCluster,
    layout: &Layout,
    scheduler_name: &str,
) -> Result<Vec<Created>> {
    test_cluster.create_nodes(&layout.nodes).await?;
    test_cluster.send("POST", &format!("{API}/deviceclasses"), &objects::class()).await?;
    let slices = format!("{API}/resourceslices");
    let publish = async |node| test_cluster.send("POST", &slices, &objects::slice(node)).await.map(drop);
    stream::iter(0..layout.nodes.len())
        .map(publish)
        .buffer_unordered(CONCURRENCY)
        .try_collect::<()>()
        .await?;

    let add = async |name: String| {
        let claim = test_cluster.send("POST", CLAIMS, &objects::claim(&name)).await?;
        let pod =
            test_cluster.send("POST", &test_cluster.pods_url(), &objects::pod(&name, scheduler_name)).await?;
        anyhow::Ok(Created {
            name,
            pod_uid: metadata(&pod)?.uid,
            claim_version: metadata(&claim)?.resource_version,
        })
    };
    let hold = async |(index, gpu): (usize, &Gpu)| {
        add(format!("running-{index}")).await?.give(test_cluster, *gpu).await
    };
    let held = stream::iter(layout.held.iter().enumerate()).map(hold);
    held.buffer_unordered(CONCURRENCY).try_collect::<()>().await?;
    stream::iter(0..layout.waiting)
        .map(|index| add(format!("p{index}")))
        .buffered(CONCURRENCY)
        .try_collect()
        .await
}

impl Created {
    /// Adds the finalizer, allocates and reserves the claim, and binds the pod.
    pub(super) async fn give(&self, test_cluster: &TestCluster, gpu: Gpu) -> Result<()> {
        let Self { name, pod_uid: uid, claim_version } = self;
        let protect = json!({"metadata": {"resourceVersion": claim_version, "finalizers": [FINALIZER]}});
        let protected = metadata(&test_cluster.merge_patch(&format!("{CLAIMS}/{name}"), &protect).await?)?;
        let allocate = json!({"metadata": {"resourceVersion": protected.resource_version}, "status": gpu.status(name, uid)});
        test_cluster.merge_patch(&format!("{CLAIMS}/{name}/status"), &allocate).await?;
        let pod = PodId { namespace: test_cluster.scope.namespace(), name, uid };
        let bound = pod.bind(&test_cluster.client, &gpu.node_name(), BTreeMap::new(), BIND_TIMEOUT).await;
        bound.with_context(|| format!("cannot bind the pod {name}"))
    }
}
