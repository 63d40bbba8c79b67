//! Evicts and kills pods. No call to the API server delays the next sample.

use kube::Client;
use prometheus_client::metrics::{counter::Counter, family::Family};
use tokio::sync::mpsc;
use ullage_mesh::{Mesh, clip};
use ullage_proto::informer::PodMeta;

use crate::{
    cgroup::Tree,
    events::{Events, id},
    memory_pressure::Victim,
};

/// A pod's UID, and whether it was evicted.
pub(crate) type Answer = (String, bool);

#[derive(Clone)]
pub(crate) struct Evictor {
    mesh: Mesh,
    client: Client,
    events: Events,
    /// A pod has one request at a time, which bounds this.
    answers: mpsc::UnboundedSender<Answer>,
    outcomes: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Evictor {
    pub(crate) fn new(
        mesh: &Mesh,
        client: Client,
        events: Events,
        answers: mpsc::UnboundedSender<Answer>,
    ) -> Self {
        let help = "Attempts to evict or kill a reclaimed pod (overtaken: the pod was already deleted)";
        let outcomes = mesh.metric("reclaimer_evictions", help, Family::default());
        Self { mesh: mesh.clone(), client, events, answers, outcomes }
    }

    pub(crate) fn start_evicting(&self, Victim { pod, why, .. }: Victim) {
        let evictor = self.clone();
        let pod = pod.clone();
        self.mesh.spawn(async move { evictor.evict(pod, why).await });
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
        self.events.warn_about(pod, "Killed", why.clone());
        true
    }

    async fn evict(&self, pod: PodMeta, why: String) {
        let result = id(&pod).evict(&self.client, false).await;
        match &result {
            Ok(()) => {
                self.count("evicted");
                tracing::warn!(pod = pod.key, why, "evicted a pod");
                self.events.warn_about(&pod, "Evicted", why);
            }
            Err(error) => {
                self.count(if error.is_object_gone() { "overtaken" } else { "failed" });
                tracing::warn!(pod = pod.key, error = clip(&error.to_string()), "cannot evict a pod");
            }
        }
        let _ = self.answers.send((pod.uid, result.is_ok()));
    }

    fn count(&self, outcome: &'static str) {
        self.outcomes.get_or_create(&[("outcome", outcome)]).inc();
    }
}
