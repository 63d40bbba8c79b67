//! Evicts and kills pods. No call to the API server delays the next sample.

use std::{sync::Arc, time::Duration};

use kube::Client;
use prometheus_client::metrics::{counter::Counter, family::Family};
use tokio::{
    sync::{Semaphore, mpsc},
    time::timeout,
};
use ullage_k8s::{PodId, record_event};
use ullage_mesh::{Mesh, Retry, clip};
use ullage_proto::informer::PodMeta;

use crate::{cgroup::Tree, memory_pressure::Victim};

/// A pod may be killed while the API server is down, so its event is retried for this long.
const EVENT_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_EVENT_BACKOFF: Duration = Duration::from_secs(5);
const MAX_WAITING_EVENTS: usize = 256;

#[derive(Clone)]
pub(crate) struct Evictor {
    mesh: Mesh,
    client: Client,
    /// The UIDs of pods whose eviction failed. A pod has one request at a time, which bounds this.
    refusals: mpsc::UnboundedSender<String>,
    waiting_events: Arc<Semaphore>,
    outcomes: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Evictor {
    pub(crate) fn new(mesh: &Mesh, client: Client, refusals: mpsc::UnboundedSender<String>) -> Self {
        let help = "Attempts to evict or kill a reclaimed pod (overtaken: the pod was already deleted)";
        let outcomes = mesh.metric("reclaimer_evictions", help, Family::default());
        let waiting_events = Arc::new(Semaphore::new(MAX_WAITING_EVENTS));
        Self { mesh: mesh.clone(), client, refusals, waiting_events, outcomes }
    }

    pub(crate) fn start_evicting(&self, Victim { pod, why, .. }: Victim) {
        let evictor = self.clone();
        let pod = pod.clone();
        self.mesh.spawn(async move { evictor.evict(&pod, &why).await });
    }

    /// Returns whether the pod was killed.
    pub(crate) fn kill(&self, Victim { pod, why, .. }: &Victim, tree: &Tree) -> bool {
        if let Err(error) = tree.pod(pod).and_then(|cgroup| cgroup.kill()) {
            self.count("not killed");
            tracing::error!(pod = pod.key, error = clip(&error.to_string()), "cannot kill a pod");
            return false;
        }
        self.count("killed");
        tracing::warn!(pod = pod.key, why, "killed a pod");
        let evictor = self.clone();
        let pod = PodMeta::clone(pod);
        let why = why.clone();
        self.mesh.spawn(async move { evictor.write_event(&pod, "Killed", &why).await });
        true
    }

    async fn evict(&self, pod: &PodMeta, why: &str) {
        match id(pod).evict(&self.client, false).await {
            Ok(()) => {
                self.count("evicted");
                tracing::warn!(pod = pod.key, why, "evicted a pod");
                self.write_event(pod, "Evicted", why).await;
            }
            Err(error) => {
                self.count(if error.is_object_gone() { "overtaken" } else { "failed" });
                tracing::warn!(pod = pod.key, error = clip(&error.to_string()), "cannot evict a pod");
                let _ = self.refusals.send(pod.uid.clone());
            }
        }
    }

    async fn write_event(&self, pod: &PodMeta, reason: &str, why: &str) {
        let Ok(_permit) = self.waiting_events.try_acquire() else { return };
        let about = id(pod).reference();
        let mut retry = Retry::new("writing an event", MAX_EVENT_BACKOFF);
        let attempts = async {
            while let Err(error) = record_event(&self.client, about, "Warning", reason, why).await {
                let pause = retry.failed(&error.to_string());
                if error.code().is_some_and(|code| code < 500 && code != 429) {
                    break;
                }
                pause.await;
            }
        };
        let _ = timeout(EVENT_TIMEOUT, attempts).await;
    }

    fn count(&self, outcome: &'static str) {
        self.outcomes.get_or_create(&[("outcome", outcome)]).inc();
    }
}

fn id(pod: &PodMeta) -> PodId<'_> {
    let (namespace, name) = pod.key.split_once('/').unwrap_or_default();
    PodId { namespace, name, uid: &pod.uid }
}
