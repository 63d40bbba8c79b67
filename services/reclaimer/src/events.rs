//! Writes events in the background.

use std::{sync::Arc, time::Duration};

use kube::Client;
use tokio::{sync::Semaphore, time::timeout};
use ullage_k8s::{PodId, Reference, record_event};
use ullage_mesh::{Mesh, Retry};
use ullage_model::Name;
use ullage_proto::informer::PodMeta;

/// A pod may be killed while the API server is down, so an event is retried for this long.
const TIMEOUT: Duration = Duration::from_secs(600);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
const MAX_WAITING: usize = 256;

#[derive(Clone)]
pub(crate) struct Events {
    mesh: Mesh,
    client: Client,
    node_name: Name,
    waiting: Arc<Semaphore>,
}

impl Events {
    pub(crate) fn new(mesh: &Mesh, client: Client, node_name: Name) -> Self {
        Self { mesh: mesh.clone(), client, node_name, waiting: Arc::new(Semaphore::new(MAX_WAITING)) }
    }

    pub(crate) fn warn_about(&self, pod: &PodMeta, reason: &'static str, message: String) {
        self.start(Some(pod.clone()), "Warning", reason, message);
    }

    /// An event of `kind` Normal or Warning about this node.
    pub(crate) fn about_node(&self, kind: &'static str, reason: &'static str, message: String) {
        tracing::info!(reason, "{message}");
        self.start(None, kind, reason, message);
    }

    fn start(&self, pod: Option<PodMeta>, kind: &'static str, reason: &'static str, message: String) {
        let Ok(permit) = self.waiting.clone().try_acquire_owned() else { return };
        let (client, name) = (self.client.clone(), self.node_name.clone());
        self.mesh.spawn(async move {
            // As in the kubelet's events, the Node's name stands for its UID. `kubectl describe` looks for that.
            let node = Reference { api_version: "v1", kind: "Node", namespace: "", name: &name, uid: &name };
            let about = pod.as_ref().map_or(node, |pod| id(pod).reference());
            let mut retry = Retry::new("writing an event", MAX_BACKOFF);
            let attempts = async {
                while let Err(error) = record_event(&client, about, kind, reason, &message).await {
                    let pause = retry.failed(&error.to_string());
                    if error.code().is_some_and(|code| code < 500 && code != 429) {
                        break;
                    }
                    pause.await;
                }
            };
            let _ = timeout(TIMEOUT, attempts).await;
            drop(permit);
        });
    }
}

pub(crate) fn id(pod: &PodMeta) -> PodId<'_> {
    let (namespace, name) = pod.key.split_once('/').unwrap_or_default();
    PodId { namespace, name, uid: &pod.uid }
}
