//! Takes capacity back: limits first, and then evictions.

use kube::Client;
use tokio::{sync::mpsc, task::block_in_place, time::Instant};
use ullage_mesh::Mesh;
use ullage_proto::{
    informer::{PodMeta, WatchUsageResponse},
    reclaimer::Settings,
};

use crate::{
    cgroup::Tree,
    evictor::Evictor,
    limiter::{Limiter, Limits},
    pressure::{Action, Pressure},
    usage::Usage,
};

pub(crate) struct Enforcer {
    limiter: Limiter,
    pressure: Pressure,
    evictor: Evictor,
    refusals: mpsc::UnboundedReceiver<String>,
}

impl Enforcer {
    pub(crate) fn new(mesh: &Mesh, client: Client) -> Self {
        let (refuse, refusals) = mpsc::unbounded_channel();
        let evictor = Evictor::new(mesh, client, refuse);
        Self { limiter: Limiter::default(), pressure: Pressure::default(), evictor, refusals }
    }

    pub(crate) fn enforce(&mut self, sample: &WatchUsageResponse, settings: &Settings) -> Limits {
        if !settings.enabled {
            return block_in_place(|| self.limiter.restore(sample));
        }
        let (limits, now) = (block_in_place(|| self.limiter.limit(sample, settings)), Instant::now());
        while let Ok(uid) = self.refusals.try_recv() {
            self.pressure.refused(&uid, now);
        }
        if let Some(tree) = sample.cgroups.as_ref().map(Tree::new) {
            let (memory, is_ours) = (Usage::memory(sample), |pod: &PodMeta| tree.pod(pod).is_ok());
            for verdict in self.pressure.judge(memory, settings, &limits.overgrown, is_ours, now) {
                match verdict.action {
                    Action::Evict => self.evictor.start_evicting(verdict),
                    Action::Kill if self.evictor.kill(&verdict, &tree) => {}
                    Action::Kill => self.pressure.survived(&verdict.pod.uid),
                }
            }
        }
        limits
    }

    /// With no samples, the node is taken to be busy. Nobody is evicted on such a guess.
    pub(crate) fn assume_the_worst(&mut self, mut last: WatchUsageResponse, settings: &Settings) -> Limits {
        last.used = None;
        last.pods.iter_mut().for_each(|pod| pod.used = None);
        last.host_applications.clear();
        if settings.enabled {
            block_in_place(|| self.limiter.limit(&last, settings))
        } else {
            Limits::default()
        }
    }
}
