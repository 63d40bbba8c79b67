//! The control loop. For each of the informer's samples, it limits and evicts reclaimed pods, and then reports what
//! is idle.

use std::{convert::Infallible, time::Duration};

use tokio::time::{Instant, timeout, timeout_at};
use ullage_mesh::{Channel, Fatal, Mesh, Pending, Retry, Span, causes, long_lived};
use ullage_proto::{
    informer::{
        Source, Thresholds, WatchUsageRequest, WatchUsageResponse,
        informer_service_client::InformerServiceClient,
    },
    reclaimer::{self as pb, GetOfferResponse, Settings},
};

use crate::{
    Args, Mode,
    enforcer::{Enforced, Enforcer},
    idle::IdleCalculator,
    memory_pressure::is_past_evict_threshold,
    publisher::Publisher,
    savings::Savings,
    stabilizer::Stabilizer,
    usage::{Usage, keep_shared_pool},
};

/// With no sample for this long, the informer is taken to hang.
const STALE_AFTER: Duration = Duration::from_secs(5);
/// A quiet watch is confirmed about once a minute.
const MAX_SOURCE_AGE_SECONDS: i64 = 180;
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const AWAITED: &str = "a usage sample from the informer";

/// Owns the reclaimer's state from one sample to the next.
pub(crate) struct Controller {
    mesh: Mesh,
    args: Args,
    publisher: Publisher,
    /// `None` unless the mode is `enforce`.
    enforcer: Option<Enforcer>,
    calculators: [IdleCalculator; 2],
    stabilizer: Stabilizer,
    /// The NodeSLO's thresholds. Nothing is enforced until they have been read, because they may contradict the
    /// flags.
    thresholds: Option<Thresholds>,
    /// The latest sample, until it has been acted on as a stale one.
    last: Option<(WatchUsageResponse, Settings, Instant)>,
    /// What was last done to reclaimed pods.
    enforced: Enforced,
    savings: Savings,
    /// Keeps the reclaimer from being ready while it has no recent sample.
    stale: Option<Pending>,
}

impl Controller {
    pub(crate) fn new(mesh: &Mesh, args: Args, publisher: Publisher, enforcer: Option<Enforcer>) -> Self {
        let mut controller = Self {
            mesh: mesh.clone(),
            stabilizer: Stabilizer::new(args.growth_window),
            args,
            publisher,
            enforcer,
            calculators: Default::default(),
            thresholds: None,
            last: None,
            enforced: Enforced::default(),
            savings: Savings::new(mesh),
            stale: None,
        };
        controller.withdraw();
        controller
    }

    pub(crate) async fn run(mut self, mut informer: InformerServiceClient<Channel>) {
        let mut retry = Retry::new("following the informer", MAX_BACKOFF);
        loop {
            let Err(error) = self.follow(&mut informer, &mut retry).await;
            self.withdraw();
            retry.failed(&causes(&*error)).await;
        }
    }

    async fn follow(
        &mut self,
        informer: &mut InformerServiceClient<Channel>,
        retry: &mut Retry,
    ) -> Result<Infallible, Fatal> {
        let silent = |_| format!("the informer sent no sample for {STALE_AFTER:?}");
        let deadline = self.last.as_ref().map_or_else(Instant::now, |(.., at)| *at) + STALE_AFTER;
        let opening = informer.watch_usage(long_lived(WatchUsageRequest {}));
        let mut samples = timeout_at(deadline, opening).await.map_err(silent)??.into_inner();
        loop {
            let sample = timeout(STALE_AFTER, samples.message())
                .await
                .map_err(silent)??
                .ok_or("the informer ended the stream")?;
            if sample.node != self.args.node_name {
                let theirs = sample.node;
                let own = &self.args.node_name;
                return Err(format!("the informer is for node {theirs:?}, and --node-name is {own:?}").into());
            }
            // Without the pod list, the requests of pods that have not started would look idle.
            if let Some(pods) = sample.pods_source.as_ref().filter(|pods| !pods.synced) {
                return Err(format!("the informer has not read the node's pods: {}", pods.error).into());
            }
            retry.succeeded();
            self.update(sample);
        }
    }

    fn update(&mut self, mut sample: WatchUsageResponse) {
        keep_shared_pool(&mut sample);
        let span = Span::remote(&sample.traceparent).child("reclaimer.offer");
        let _entered = span.enter();
        let flags = self.args.flags;
        let now = Instant::now();
        if sample.node_slo_source.as_ref().is_none_or(|source| source.synced) {
            self.thresholds = Some(sample.thresholds.clone().unwrap_or_default());
        }
        let settings = flags.settings(&self.thresholds.clone().unwrap_or_default(), self.enforcer.is_some());
        if let Some(enforcer) = &mut self.enforcer
            && self.thresholds.is_some()
        {
            let enforced = enforcer.enforce(&sample, &settings);
            if let Some(error) = &enforced.limits.error
                && self.enforced.limits.error.is_none()
            {
                tracing::error!(error, "cannot set reclaimed pods' limits");
            }

            self.enforced = enforced;
        }
        let [cpu, memory] = &mut self.calculators;
        let mut terms = [
            cpu.terms(
                Usage::cpu(&sample),
                settings.cpu_reclaim_threshold_percent,
                flags.cpu_calculate_policy,
            ),
            memory.terms(
                Usage::memory(&sample),
                settings.memory_reclaim_threshold_percent,
                flags.memory_calculate_policy,
            ),
        ];
        let withheld = self.withheld(&sample, &settings);
        match withheld {
            Some(_) => self.stabilizer.reset(),
            None => self.stabilizer.update(&mut terms, now),
        }
        let is_observing = self.args.mode == Mode::Observe;
        for terms in &mut terms {
            terms.offerable = terms.offered;
            terms.offered = if is_observing { 0 } else { terms.offered };
        }
        let elapsed = self.last.as_ref().map_or(Duration::ZERO, |(.., at)| now - *at);
        self.savings.record(&sample, &terms, elapsed, &self.enforced.lost);
        let [millicpu, memory_bytes] = terms.map(Some);
        let withheld = withheld.or(is_observing.then(|| "--mode is observe".into())).unwrap_or_default();
        self.publisher.publish(
            GetOfferResponse {
                millicpu,
                memory_bytes,
                withheld,
                settings: Some(settings),
                ..self.response()
            },
            &span,
        );
        self.last = Some((sample, settings, now));
        self.stale = None;
    }

    /// Why nothing may be offered, however much is idle.
    fn withheld(&self, sample: &WatchUsageResponse, settings: &Settings) -> Option<String> {
        if !settings.enabled {
            let is_by_node_slo =
                self.thresholds.as_ref().is_some_and(|thresholds| thresholds.enable.is_some());
            let cause = if is_by_node_slo { "the NodeSLO" } else { "--enable" };
            return Some(format!("{cause} has turned reclaim off"));
        }
        if let Some(cause) = self.enforced.throttled.as_ref().filter(|_| self.enforced.is_offer_withdrawn) {
            return Some(format!("reclaimed pods are throttled because {cause}"));
        }
        if let Some(error) = &self.enforced.limits.error {
            return Some(format!("reclaimed pods cannot be limited: {error}"));
        }
        let is_old = |source: &&Source| source.age.is_none_or(|age| age.seconds > MAX_SOURCE_AGE_SECONDS);
        if let Some(old) = sample.pods_source.iter().chain(&sample.node_slo_source).find(is_old) {
            return Some(format!("the informer's {} is not current: {}", old.name, old.error));
        }
        // Some policies count less than is used, and would replace each pod that is evicted.
        if self.enforcer.is_some() && is_past_evict_threshold(Usage::unreclaimable_memory(sample), settings) {
            return Some("memory use is past the evict threshold".into());
        }
        None
    }

    /// Offers nothing, because there is no recent sample.
    fn withdraw(&mut self) {
        // The pods are not throttled for an informer that is only restarting.
        if let Some((sample, settings, _)) = self.last.take_if(|(.., at)| at.elapsed() >= STALE_AFTER)
            && let Some(enforcer) = &mut self.enforcer
            && self.thresholds.is_some()
        {
            self.enforced.limits = enforcer.limit_as_if_busy(sample, &settings);
        }
        self.stabilizer.reset();
        self.calculators = Default::default();
        self.stale = Some(self.mesh.pending(AWAITED));
        let offer =
            GetOfferResponse { stale: true, withheld: format!("waiting for {AWAITED}"), ..self.response() };
        self.publisher.publish(offer, &Span::default());
    }

    /// A response in which nothing is idle.
    fn response(&self) -> GetOfferResponse {
        let mode = match self.args.mode {
            Mode::Enforce => pb::Mode::Enforce,
            Mode::Observe => pb::Mode::Observe,
            Mode::Unenforced => pb::Mode::Unenforced,
        };
        GetOfferResponse {
            mode: mode.into(),
            millicpu: Some(Default::default()),
            memory_bytes: Some(Default::default()),
            budget: self.enforced.limits.budget,
            pods: self.enforced.limits.pods.clone(),
            throttled: self.enforced.throttled.clone().unwrap_or_default(),
            ..GetOfferResponse::default()
        }
    }
}
