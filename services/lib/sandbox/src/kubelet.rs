//! Simulated kubelets: they keep their nodes alive, and report on pods that they never really run.

mod node;
mod pod;

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, future, stream};
use jiff::Timestamp;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Node, Pod},
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
    runtime::{
        Controller,
        controller::{self, Action},
        watcher,
    },
};
use serde_json::json;
use tokio::time::{MissedTickBehavior, interval};
use tokio_util::task::AbortOnDropHandle;

use self::pod::Step;
pub use self::{node::SimulatedNode, pod::RUN_TIME_ANNOTATION};
use crate::error::{During, Error};

/// Requests in flight, for each of creating nodes, renewing Leases and syncing pods.
const CONCURRENCY: u16 = 16;
const RENEW_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_millis(500);

/// The kubelets of some simulated nodes. They stop when this is dropped; the Nodes remain.
///
/// - A pod bound to one of the nodes becomes Running and Ready. Nothing checks that it fits.
/// - If its `restartPolicy` is `Never` or `OnFailure`, it succeeds after the time in its
///   [`RUN_TIME_ANNOTATION`], and at most a second later. Without the annotation a Job's pod gets two
///   seconds, and any other pod runs until it is deleted.
/// - A deleted or evicted pod stops at once, and is removed.
#[derive(Debug)]
#[must_use = "the kubelets stop when this is dropped"]
pub struct Kubelets {
    _task: AbortOnDropHandle<((), ())>,
}

impl Kubelets {
    pub(crate) fn start(client: Client, nodes: Vec<SimulatedNode>) -> Self {
        let simulator =
            Arc::new(KubeletSimulator { client, nodes: nodes.into_iter().map(|node| node.name).collect() });
        let task = tokio::spawn(future::join(simulator.clone().renew_leases(), simulator.run_pods()));
        Self { _task: AbortOnDropHandle::new(task) }
    }
}

pub(crate) async fn register(client: &Client, nodes: &[SimulatedNode]) -> Result<(), Error> {
    let api = &Api::<Node>::all(client.clone());
    stream::iter(nodes.iter().map(Ok))
        .try_for_each_concurrent(usize::from(CONCURRENCY), |node| async move {
            let created = api.create(&PostParams::default(), &node.object(Timestamp::now())).await;
            created.map(drop).during(format!("create the Node {}", node.name))
        })
        .await
}

struct KubeletSimulator {
    client: Client,
    nodes: HashSet<String>,
}

impl KubeletSimulator {
    async fn renew_leases(self: Arc<Self>) {
        let mut rounds = interval(RENEW_INTERVAL);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            rounds.tick().await;
            stream::iter(&self.nodes)
                .for_each_concurrent(usize::from(CONCURRENCY), |node| self.renew_lease(node))
                .await;
        }
    }

    async fn renew_lease(&self, node: &str) {
        let leases = Api::<Lease>::namespaced(self.client.clone(), "kube-node-lease");
        let lease = Patch::Apply(node::lease(node, Timestamp::now()));
        if let Err(error) = leases.patch(node, &PatchParams::apply("kubelet").force(), &lease).await {
            tracing::warn!(node, %error, "cannot renew a simulated node's Lease");
        }
    }

    async fn run_pods(self: Arc<Self>) {
        let bound = watcher::Config::default().fields("spec.nodeName!=");
        Controller::new(Api::<Pod>::all(self.client.clone()), bound)
            .with_config(controller::Config::default().concurrency(CONCURRENCY))
            .run(Self::sync_pod, |_, _, _| Action::requeue(RETRY_DELAY), self)
            .for_each(|outcome| async move {
                // Mostly a race lost to another writer, whose change brings the pod back here.
                if let Err(error) = outcome {
                    tracing::debug!(?error, "cannot sync a simulated pod");
                }
            })
            .await;
    }

    async fn sync_pod(pod: Arc<Pod>, simulator: Arc<Self>) -> kube::Result<Action> {
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
        if !node.is_some_and(|node| simulator.nodes.contains(node)) {
            return Ok(Action::await_change());
        }
        let pods = Api::<Pod>::namespaced(simulator.client.clone(), &pod.namespace().unwrap_or_default());
        match pod::next_step(&pod, Timestamp::now()) {
            Step::Idle => {}
            Step::Wait(time) => return Ok(Action::requeue(time)),
            Step::Report(status) => {
                // The version keeps a stale view from moving a pod backwards, or changing a new pod of the same name.
                let patch =
                    json!({ "metadata": { "resourceVersion": pod.resource_version() }, "status": status });
                pods.patch_status(&pod.name_any(), &PatchParams::default(), &Patch::Strategic(patch)).await?;
            }
            Step::Remove => {
                let this_pod = Preconditions { uid: pod.uid(), resource_version: None };
                let now = DeleteParams::default().grace_period(0).preconditions(this_pod);
                pods.delete(&pod.name_any(), &now).await?;
            }
        }
        Ok(Action::await_change())
    }
}
