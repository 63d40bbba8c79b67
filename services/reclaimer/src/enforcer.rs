//! Acts on reclaimed pods: sets their limits, evicts or kills them, and takes their page cache.

use std::time::Duration;

use kube::Client;
use prometheus_client::metrics::counter::Counter;
use tokio::{sync::mpsc, task::block_in_place, time::Instant};
use ullage_mesh::Mesh;
use ullage_model::Name;
use ullage_proto::{
    informer::{PodMeta, WatchUsageResponse},
    reclaimer::{CpuPolicy, Settings},
};

use crate::{
    cgroup::Tree,
    events::Events,
    evictor::{Answer, Evictor},
    limiter::{Limiter, Limits, Quotas},
    memory_pressure::{Action, MemoryPressure, is_past_evict_threshold},
    page_cache,
    protection::{Protection, Response},
    settings::share,
    usage::Usage,
};

/// A pod's cache grows back, so taking it has an event only after a pause this long.
const SQUEEZE_EVENT_PAUSE: Duration = Duration::from_secs(60);

pub(crate) struct Enforcer {
    limiter: Limiter,
    protection: Protection,
    pressure: MemoryPressure,
    evictor: Evictor,
    answers: mpsc::UnboundedReceiver<Answer>,
    events: Events,
    last_squeeze: Option<Instant>,
    squeezed_bytes: Counter,
}

/// The result of acting on one sample.
#[derive(Default)]
pub(crate) struct Enforced {
    pub(crate) limits: Limits,
    /// Why all reclaimed pods are throttled, if they are.
    pub(crate) throttled: Option<String>,
    pub(crate) is_offer_withdrawn: bool,
    /// The UIDs of the pods that have been evicted or killed since the last sample.
    pub(crate) lost: Vec<String>,
}

impl Enforcer {
    pub(crate) fn new(mesh: &Mesh, client: Client, node_name: Name) -> Self {
        let (answer, answers) = mpsc::unbounded_channel();
        let events = Events::new(mesh, client.clone(), node_name);
        Self {
            limiter: Limiter::default(),
            protection: Protection::new(mesh, events.clone()),
            pressure: MemoryPressure::default(),
            evictor: Evictor::new(mesh, client, events.clone(), answer),
            answers,
            events,
            last_squeeze: None,
            squeezed_bytes: mesh.metric(
                "reclaimer_squeezed_bytes",
                "Page cache taken from reclaimed pods",
                Counter::default(),
            ),
        }
    }

    pub(crate) fn enforce(&mut self, sample: &WatchUsageResponse, settings: &Settings) -> Enforced {
        let now = Instant::now();
        let mut lost = Vec::new();
        while let Ok((uid, is_evicted)) = self.answers.try_recv() {
            if is_evicted {
                lost.push(uid);
            } else {
                self.pressure.refused(&uid, now);
            }
        }
        if !settings.enabled {
            self.protection.reset();
            return Enforced {
                limits: block_in_place(|| self.limiter.restore(sample)),
                lost,
                ..Enforced::default()
            };
        }
        let mut response = match settings.cpu_policy() {
            CpuPolicy::Weight => self.protection.respond(sample, settings, !lost.is_empty()),
            CpuPolicy::Quota | CpuPolicy::Unspecified => Response::default(),
        };
        response.quotas.killed = self.pressure.recently_killed(now).collect();
        let limits = block_in_place(|| self.limiter.limit(sample, settings, &response.quotas));
        if let Some(tree) = sample.cgroups.as_ref().map(Tree::new) {
            let memory = Usage::unreclaimable_memory(sample);
            let is_managed = |pod: &PodMeta| tree.pod(pod).is_ok();
            let mut victims =
                self.pressure.select_victims(memory, settings, &limits.over_limit, is_managed, now);
            if let Some((resource, why)) = &response.eviction {
                victims.extend(self.pressure.select_for_delay(memory, *resource, why, is_managed, now));
            }
            for victim in victims {
                match victim.action {
                    Action::Evict => self.evictor.start_evicting(victim),
                    Action::Kill if self.evictor.kill(&victim, &tree) => lost.push(victim.pod.uid.clone()),
                    Action::Kill => self.pressure.record_failed_kill(&victim.pod.uid),
                }
            }
            // Last, because it takes time. No eviction above counted the cache, so none waits for it.
            block_in_place(|| self.squeeze(sample, settings, &response, &tree, now));
        }
        Enforced {
            limits,
            throttled: response.throttled,
            is_offer_withdrawn: response.is_offer_withdrawn,
            lost,
        }
    }

    fn squeeze(
        &mut self,
        sample: &WatchUsageResponse,
        settings: &Settings,
        response: &Response,
        tree: &Tree,
        now: Instant,
    ) {
        let memory = Usage::memory(sample);
        let (excess, why) = match &response.throttled {
            Some(cause) if response.needs_memory => (i64::MAX, cause.clone()),
            _ if is_past_evict_threshold(memory, settings) => {
                let why = memory.describe_against(settings.memory_evict_threshold_percent);
                (memory.used() - share(memory.capacity(), settings.memory_evict_lower_percent), why)
            }
            _ => return,
        };
        let squeezes = page_cache::squeezes(memory, excess).into_iter();
        // A pod may have ended, or have turned its cache into memory that cannot be taken.
        let done =
            squeezes.filter(|it| tree.pod(it.pod).and_then(|cgroup| cgroup.squeeze(it.down_to)).is_ok());
        let bytes: i64 = done.map(|it| it.bytes).sum();
        self.squeezed_bytes.inc_by(bytes.unsigned_abs());
        if bytes > 0 && self.last_squeeze.replace(now).is_none_or(|at| at + SQUEEZE_EVENT_PAUSE <= now) {
            let message =
                format!("{why}; page cache is taken from reclaimed pods, {} MiB at first", bytes >> 20);
            self.events.about_node("Normal", "PageCacheReclaimed", message);
        }
    }

    /// Sets limits as if the node were fully used, for when there are no samples. No pod is evicted on this guess.
    pub(crate) fn limit_as_if_busy(&mut self, mut last: WatchUsageResponse, settings: &Settings) -> Limits {
        last.used = None;
        for pod in &mut last.pods {
            pod.used = None;
        }
        last.host_applications.clear();
        if settings.enabled {
            let quotas = Quotas { total: Some(i64::MAX), ..Quotas::default() };
            block_in_place(|| self.limiter.limit(&last, settings, &quotas))
        } else {
            Limits::default()
        }
    }
}
