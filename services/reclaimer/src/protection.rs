//! The weight policy's response to harm: which quotas and evictions a sample calls for, and their events.

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use ullage_mesh::Mesh;
use ullage_proto::{informer::WatchUsageResponse, reclaimer::Settings};

use crate::{
    cpu_quota,
    delay::{Baselines, Resource},
    events::Events,
    limiter::Quotas,
    thrashing::Thrashing,
    throttle::{Cpu, Step, Throttle, Throttled},
    usage::Usage,
};

const THROTTLED: &str = "ReclaimedPodsThrottled";
const WITHDRAWN: &str = "OfferWithdrawn";
const RELEASED: &str = "ReclaimedPodsReleased";
const THRASHING: &str = "Thrashing";

/// A throttle keeps the node's CPU use under this share. Only on a node that is not full is it sure that what reclaimed pods
/// use was idle.
const THROTTLED_PERCENT: u32 = 95;

type Label = [(&'static str, &'static str); 1];

pub(crate) struct Protection {
    events: Events,
    baselines: Baselines,
    throttle: Throttle,
    thrashing: Thrashing,
    delays: Family<Label, Gauge>,
    steps: Family<Label, Counter>,
}

/// What one sample calls for.
#[derive(Default)]
pub(crate) struct Response {
    pub(crate) quotas: Quotas,
    /// Why all reclaimed pods are throttled, if they are.
    pub(crate) throttled: Option<String>,
    pub(crate) is_offer_withdrawn: bool,
    /// Reclaimed pods must give up their page cache.
    pub(crate) needs_memory: bool,
    /// A pod must be evicted for this resource, for this reason.
    pub(crate) eviction: Option<(Resource, String)>,
}

impl Protection {
    pub(crate) fn new(mesh: &Mesh, events: Events) -> Self {
        let help =
            "The longest that a pod waits beyond its baseline beside reclaimed pods, as a share of its time";
        let delays = mesh.metric("reclaimer_delay_percent", help, Family::default());
        let help = "Steps taken because reclaimed pods delayed others or thrashed, by their events' reasons";
        let steps: Family<Label, Counter> = mesh.metric("reclaimer_steps", help, Family::default());
        for reason in [THROTTLED, WITHDRAWN, RELEASED, THRASHING] {
            drop(steps.get_or_create(&[("reason", reason)]));
        }
        let (baselines, throttle, thrashing) = Default::default();
        Self { events, baselines, throttle, thrashing, delays, steps }
    }

    /// Forgets any throttle.
    pub(crate) fn reset(&mut self) {
        (self.throttle, self.thrashing) = Default::default();
    }

    /// `has_evicted` says that a pod has been evicted since the last sample.
    pub(crate) fn respond(
        &mut self,
        sample: &WatchUsageResponse,
        settings: &Settings,
        has_evicted: bool,
    ) -> Response {
        let usage = Usage::cpu(sample);
        if has_evicted || usage.reclaimed_usages().any(|(pod, it)| pod.terminating && it.used.is_some()) {
            self.throttle.wait_for_exit();
        }
        let all = cpu_quota::available(
            usage,
            &Settings { cpu_suppress_threshold_percent: THROTTLED_PERCENT, ..*settings },
            None,
        );
        let cpu = Cpu {
            capacity: usage.capacity(),
            idle: all.left,
            used: usage.by_pods(|pod| pod.reclaimed),
            floor: all.floor,
        };
        let delays = self.baselines.longest_delays(sample, cpu.floor);
        for (resource, delay) in ["cpu", "memory"].into_iter().zip(&delays) {
            let percent = delay.as_ref().map_or(0.0, |it| it.excess().min(100.0));
            self.delays.get_or_create(&[("resource", resource)]).set(percent as i64);
        }
        // Memory comes first, since its response includes the other's.
        let delay =
            delays.into_iter().flatten().rfind(|it| it.excess() > settings.delay_threshold_percent.into());
        let step = self.throttle.update(delay, cpu);
        for (pod, why) in self.thrashing.update(usage, settings.thrash_threshold_percent) {
            tracing::warn!(pod = pod.key, why, "throttled a pod");
            self.count(THRASHING);
            self.events.warn_about(pod, THRASHING, why);
        }

        let state = self.throttle.state();
        let cause = state.map(|it| it.cause.to_string()).unwrap_or_default();
        let total = state.and_then(Throttled::quota);
        let (used, allowed) = (cpu.used, total.unwrap_or(0));
        let mut eviction = None;
        match step {
            Some(Step::Throttle) => self.record(
                "Warning",
                THROTTLED,
                format!("{cause}; reclaimed pods used {used}m of CPU, and get {allowed}m"),
            ),
            Some(Step::WithdrawOffer) => self.record(
                "Warning",
                WITHDRAWN,
                format!("{cause}, though reclaimed pods are throttled to {allowed}m of CPU"),
            ),
            Some(Step::Release) => self.record(
                "Normal",
                RELEASED,
                format!("no pod is delayed while reclaimed pods may use all {}m of idle CPU", cpu.idle),
            ),
            Some(Step::Evict(resource)) => {
                eviction = Some((resource, format!("{cause}, though reclaimed pods are throttled")))
            }
            Some(Step::GiveUp) => self.baselines.learn_again(),
            None => {}
        }
        Response {
            quotas: Quotas { total, by_pod: self.thrashing.quotas().collect(), ..Quotas::default() },
            throttled: state.map(|_| cause),
            is_offer_withdrawn: state.is_some_and(|it| it.is_offer_withdrawn),
            needs_memory: self.throttle.needs_memory(),
            eviction,
        }
    }

    fn record(&self, kind: &'static str, reason: &'static str, message: String) {
        self.count(reason);
        self.events.about_node(kind, reason, message);
    }

    fn count(&self, reason: &'static str) {
        self.steps.get_or_create(&[("reason", reason)]).inc();
    }
}
