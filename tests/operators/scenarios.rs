//! A job's life on four nodes. A service takes those that the jobs do not, and another job always waits.

use anyhow::{Context, Result, ensure};
use futures::{FutureExt, future::LocalBoxFuture};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::{
    install::{GPU, Installation, apply},
    job::Job,
    observe::{is_head, uids},
    recipe::Operator,
};
use crate::harness::*;

type Scenario = fn(&mut Installation) -> LocalBoxFuture<'_, Result<()>>;

pub(super) const SCENARIOS: [(&str, Scenario); 9] = [
    ("a whole start", |it| whole_start(it).boxed_local()),
    ("too big", |it| too_big(it).boxed_local()),
    ("scale up and down", |it| scale_up_and_down(it).boxed_local()),
    ("an elastic job", |it| elastic(it).boxed_local()),
    ("a failed worker", |it| failed_worker(it).boxed_local()),
    ("a drain", |it| drain(it).boxed_local()),
    ("preemption", |it| preemption(it).boxed_local()),
    ("a second run", |it| second_run(it).boxed_local()),
    // Last, because it changes the cache's flags.
    ("a broken gang", |it| broken_gang(it).boxed_local()),
];

const JOB: Job = Job::new("job", 3);
/// It would fit any node that becomes free.
const WAITING: Job = Job::new("waiting", 1);

/// Fills the cluster with the service and [`JOB`], and returns the job's pods.
async fn fill(cluster: &Installation, waiting: Job) -> Result<Vec<Pod>> {
    cluster.scale_service(1).await?;
    let pods = cluster.launch(JOB).await?;
    cluster.enqueue(waiting).await?;
    Ok(pods)
}

fn worker(pods: &[Pod]) -> Result<&Pod> {
    pods.iter().find(|pod| !is_head(pod)).context("the job has no worker")
}

/// Returns the node.
async fn drain_a_worker(cluster: &Installation, pods: &[Pod]) -> Result<String> {
    // Ray's head may share a node with a worker.
    let head = pods.iter().find(|pod| is_head(pod)).and_then(node_of);
    let mut nodes = pods.iter().filter_map(node_of);
    let node = nodes.find(|node| Some(node) != head.as_ref()).context("the job has one node")?;
    cluster.cluster.kubectl(&format!("drain {node} --delete-emptydir-data --timeout 50s")).await?;
    Ok(node)
}

/// How many of the pods that ran before no longer do.
fn lost(before: &[Pod], after: &[Pod]) -> usize {
    uids(before).difference(&uids(after)).count()
}

/// Two jobs that would deadlock if each got some of the nodes.
async fn whole_start(cluster: &Installation) -> Result<()> {
    let next = Job::new("next", 3);
    cluster.scale_service(2).await?;
    cluster.enqueue(JOB).await?;
    cluster.enqueue(next).await?;
    cluster.scale_service(1).await?;
    cluster.runs(JOB).await?;
    cluster.waits(next).await?;
    cluster.delete(JOB).await?;
    cluster.runs(next).await.map(drop)
}

/// A job that can never fit takes nothing, and holds up nobody.
async fn too_big(cluster: &Installation) -> Result<()> {
    let huge = Job::new("huge", 5);
    cluster.enqueue(huge).await?;
    fill(cluster, WAITING).await?;
    cluster.delete(JOB).await?;
    cluster.runs(WAITING).await?;
    cluster.waits(huge).await
}

/// The operator edits the PodGroup of a running job.
async fn scale_up_and_down(cluster: &Installation) -> Result<()> {
    let larger = Job { nodes: 4, ..JOB };
    let before = fill(cluster, WAITING).await?;
    cluster.submit(larger).await?;
    cluster.runs_on(larger, 3).await?;
    cluster.scale_service(0).await?;
    let grown = cluster.runs(larger).await?;
    ensure!(lost(&before, &grown) == 0, "scaling up restarted a pod");
    cluster.waits(WAITING).await?;

    cluster.submit(JOB).await?;
    cluster.runs(WAITING).await?;
    ensure!(lost(&grown, &cluster.runs(JOB).await?) == 1, "scaling down restarted a pod");
    Ok(())
}

/// A job starts with fewer pods than it has, and a preemptor takes only those beyond its minimum. Ray's workers come
/// in replicas of two hosts here, which start and are preempted together.
async fn elastic(cluster: &Installation) -> Result<()> {
    let hosts = if cluster.recipe.operator == Operator::KubeRay { 2 } else { 1 };
    let elastic = Job { nodes: 6, minimum: Some(2), hosts, ..JOB };
    cluster.scale_service(1).await?;
    cluster.submit(elastic).await?;
    cluster.runs_on(elastic, 3 - 3 % hosts).await?;
    cluster.scale_service(0).await?;
    let before = cluster.runs_on(elastic, 4).await?;
    cluster.is_as_simulated(elastic).await?;
    let waiting = Job { nodes: 2, ..WAITING };
    cluster.enqueue(waiting).await?;

    cluster.launch(Job { priority: "urgent", ..Job::new("urgent", 1) }).await?;
    let after = cluster.runs_on(elastic, 4 - hosts).await?;
    ensure!(lost(&before, &after) == hosts, "more pods than needed were preempted");
    cluster.waits(waiting).await
}

async fn failed_worker(cluster: &mut Installation) -> Result<()> {
    let before = fill(cluster, WAITING).await?;
    // With the operator stopped, the replacement cannot win by being quick. Pods' events come in order, so a
    // later pod that is unschedulable shows that the failure has been seen and the node kept.
    cluster.operator.freeze()?;
    cluster.exit(worker(&before)?, 1).await?;
    let mut later = pod("later", json!({GPU: 8}));
    later["spec"]["priorityClassName"] = JOB.priority.into();
    cluster.cluster.create(later).await?;
    cluster.cluster.waits("later", "Unschedulable").await?;
    cluster.waits(WAITING).await?;

    cluster.operator.thaw()?;
    ensure!(lost(&before, &cluster.runs(JOB).await?) == 1, "other pods were restarted too");
    cluster.waits(WAITING).await
}

/// The replacement fits nowhere at first, and then gets a node before the job that has waited longer.
async fn drain(cluster: &Installation) -> Result<()> {
    let before = fill(cluster, WAITING).await?;
    let node = drain_a_worker(cluster, &before).await?;
    cluster.runs_on(JOB, 2).await?;
    cluster.scale_service(0).await?;
    ensure!(lost(&before, &cluster.runs(JOB).await?) == 1, "other pods were restarted too");
    cluster.waits(WAITING).await?;
    cluster.uncordon(&node).await?;
    cluster.runs(WAITING).await.map(drop)
}

/// The priority is given only where the recipe gives it. The victim goes whole, and comes back whole.
async fn preemption(cluster: &Installation) -> Result<()> {
    let urgent = Job { priority: "urgent", ..Job::new("urgent", 2) };
    let victims = fill(cluster, WAITING).await?;
    cluster.launch(urgent).await?;
    cluster.are_gone(&victims).await?;
    cluster.runs(WAITING).await?;
    cluster.delete(urgent).await?;
    cluster.waits(JOB).await?;
    cluster.delete(WAITING).await?;
    cluster.runs(JOB).await.map(drop)
}

/// A run that ends keeps nothing, and the next one of the same name is a gang again. A RayCluster does not finish, so
/// it is suspended and resumed.
async fn second_run(cluster: &Installation) -> Result<()> {
    let waiting = Job { nodes: 2, ..WAITING };
    let first = fill(cluster, waiting).await?;
    if cluster.recipe.operator == Operator::KubeRay {
        let mut suspended = cluster.manifest(JOB)?;
        suspended["spec"]["suspend"] = true.into();
        apply(&cluster.cluster, &suspended).await?;
        cluster.are_gone(&first).await?;
        cluster.runs(waiting).await?;
    } else {
        for pod in &first {
            cluster.exit(pod, 0).await?;
        }
        cluster.runs(waiting).await?;
        cluster.delete(JOB).await?;
    }
    cluster.enqueue(JOB).await?;
    cluster.delete(waiting).await?;
    cluster.runs(JOB).await.map(drop)
}

/// The operator copies the job's annotation to the PodGroup, and a new leader finds it there.
async fn broken_gang(cluster: &mut Installation) -> Result<()> {
    let mut job = cluster.manifest(JOB)?;
    job["metadata"]["annotations"]["ullage.dev/on-broken"] = "evict".into();
    cluster.scale_service(1).await?;
    apply(&cluster.cluster, &job).await?;
    let before = cluster.runs(JOB).await?;
    cluster.enqueue(WAITING).await?;
    cluster.restart_cache_with("--replacement-time=2s").await?;

    let node = drain_a_worker(cluster, &before).await?;
    cluster.are_gone(&before).await?;
    cluster.runs(WAITING).await?;
    cluster.uncordon(&node).await?;
    cluster.waits(JOB).await?;
    cluster.scale_service(0).await?;
    cluster.runs(JOB).await.map(drop)
}
