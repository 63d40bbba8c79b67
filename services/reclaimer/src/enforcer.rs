//! Acts on reclaimed pods: sets their limits first, and then evicts or kills them under memory pressure.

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
    memory_pressure::{Action, MemoryPressure},
    usage::Usage,
};

pub(crate) struct Enforcer {
    limiter: Limiter,
    pressure: MemoryPressure,
    evictor: Evictor,
    refusals: mpsc::UnboundedReceiver<String>,
}

impl Enforcer {
    pub(crate) fn new(mesh: &Mesh, client: Client) -> Self {
        let (refuse, refusals) = mpsc::unbounded_channel();
        let evictor = Evictor::new(mesh, client, refuse);
        Self { limiter: Limiter::default(), pressure: MemoryPressure::default(), evictor, refusals }
    }

    pub(crate) fn enforce(&mut self, sample: &WatchUsageResponse, settings: &Settings) -> Limits {
        if !settings.enabled {
            return block_in_place(|| self.limiter.restore(sample));
        }
        let limits = block_in_place(|| self.limiter.limit(sample, settings));
        let now = Instant::now();
        while let Ok(uid) = self.refusals.try_recv() {
            self.pressure.refused(&uid, now);
        }
        if let Some(tree) = sample.cgroups.as_ref().map(Tree::new) {
            let memory = Usage::memory(sample);
            let is_managed = |pod: &PodMeta| tree.pod(pod).is_ok();
            for victim in self.pressure.select_victims(memory, settings, &limits.over_limit, is_managed, now)
            {
                match victim.action {
                    Action::Evict => self.evictor.start_evicting(victim),
                    Action::Kill => {
                        if !self.evictor.kill(&victim, &tree) {
                            self.pressure.record_failed_kill(&victim.pod.uid);
                        }
                    }
                }
            }
        }
        limits
    }

    /// Sets limits as if the node were fully used, for when there are no samples. No pod is evicted on this guess.
    pub(crate) fn limit_as_if_busy(&mut self, mut last: WatchUsageResponse, settings: &Settings) -> Limits {
        last.used = None;
        for pod in &mut last.pods {
            pod.used = None;
        }
        last.host_applications.clear();
        if settings.enabled {
            block_in_place(|| self.limiter.limit(&last, settings))
        } else {
            Limits::default()
        }
    }
}
