//! Follows the informer's samples, and for each one takes capacity back and then offers what is idle.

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
    Args, Mode, enforcer::Enforcer, idle::IdleCalculator, limiter::Limits,
    memory_pressure::is_past_evict_threshold, publisher::Publisher, stabilizer::Stabilizer, usage::Usage,
};

/// With no sample for this long, the informer is taken to hang.
const STALE_AFTER: Duration = Duration::from_secs(5);
/// A quiet watch is confirmed about once a minute.
const MAX_SOURCE_AGE_SECONDS: i64 = 180;
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const AWAITED: &str = "a usage sample from the informer";

pub(crate) struct Controller {
    mesh: Mesh,
    args: Args,
    publisher: Publisher,
    /// Only in the mode that enforces.
    enforcer: Option<Enforcer>,
    calculators: [IdleCalculator; 2],
    stabilizer: Stabilizer,
    /// What the NodeSLO last said. Until it has been read, the flags may be the opposite of what is wanted.
    thresholds: Option<Thresholds>,
    /// The latest sample, until it has been acted on as a stale one.
    last: Option<(WatchUsageResponse, Settings, Instant)>,
    /// What the pods were last held to.
    limits: Limits,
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
            limits: Limits::default(),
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
        let silent = |_| format!("it sent no sample for {STALE_AFTER:?}");
        let deadline = self.last.as_ref().map_or_else(Instant::now, |(.., at)| *at) + STALE_AFTER;
        let opening = informer.watch_usage(long_lived(WatchUsageRequest {}));
        let mut samples = timeout_at(deadline, opening).await.map_err(silent)??.into_inner();
        loop {
            let sample = timeout(STALE_AFTER, samples.message())
                .await
                .map_err(silent)??
                .ok_or("it ended the stream")?;
            if sample.node != self.args.node_name {
                let (theirs, own) = (sample.node, &self.args.node_name);
                return Err(format!("it is for node {theirs:?}, and --node-name is {own:?}").into());
            }
            // Without the pod list, room promised to pods that have not started would look idle.
            if let Some(pods) = sample.pods_source.as_ref().filter(|pods| !pods.synced) {
                return Err(format!("it has not read the node's pods: {}", pods.error).into());
            }
            retry.succeeded();
            self.update(sample);
        }
    }

    fn update(&mut self, sample: WatchUsageResponse) {
        let span = Span::remote(&sample.traceparent).child("reclaimer.offer");
        let _entered = span.enter();
        let (flags, now) = (self.args.flags, Instant::now());
        if sample.node_slo_source.as_ref().is_none_or(|source| source.synced) {
            self.thresholds = Some(sample.thresholds.clone().unwrap_or_default());
        }
        let settings = flags.settings(&self.thresholds.clone().unwrap_or_default(), self.enforcer.is_some());
        if let (Some(enforcer), Some(_)) = (&mut self.enforcer, &self.thresholds) {
            let limits = enforcer.enforce(&sample, &settings);
            if let Some(error) = limits.error.as_ref().filter(|_| self.limits.error.is_none()) {
                tracing::error!(error, "cannot set reclaimed pods' limits");
            }
            self.limits = limits;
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
        let ([millicpu, memory_bytes], withheld) = (terms.map(Some), withheld.unwrap_or_default());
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
        (self.last, self.stale) = (Some((sample, settings, now)), None);
    }

    fn withheld(&self, sample: &WatchUsageResponse, settings: &Settings) -> Option<String> {
        let is_old = |source: &&Source| source.age.is_none_or(|age| age.seconds > MAX_SOURCE_AGE_SECONDS);
        let old = sample.pods_source.iter().chain(&sample.node_slo_source).find(is_old);
        match (&self.limits.error, old) {
            _ if self.args.mode == Mode::Observe => Some("--mode is observe".into()),
            _ if !settings.enabled => Some("the NodeSLO or --enable has turned reclaim off".into()),
            (Some(fault), _) => Some(format!("reclaimed pods cannot be limited: {fault}")),
            (_, Some(old)) => Some(format!("the informer's {} is not current: {}", old.name, old.error)),
            // Some policies count less than is used, and would replace each pod that is evicted.
            _ if self.enforcer.is_some() && is_past_evict_threshold(Usage::memory(sample), settings) => {
                Some("memory use is past the evict threshold".into())
            }
            (None, None) => None,
        }
    }

    fn withdraw(&mut self) {
        // An informer that is only restarting costs the pods nothing.
        if let Some((sample, settings, _)) = self.last.take_if(|(.., at)| at.elapsed() >= STALE_AFTER)
            && let (Some(enforcer), Some(_)) = (&mut self.enforcer, &self.thresholds)
        {
            self.limits = enforcer.limit_as_if_busy(sample, &settings);
        }
        self.stabilizer.reset();
        self.calculators = Default::default();
        self.stale = Some(self.mesh.pending(AWAITED));
        let offer =
            GetOfferResponse { stale: true, withheld: format!("waiting for {AWAITED}"), ..self.response() };
        self.publisher.publish(offer, &Span::default());
    }

    /// With nothing idle.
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
            budget: self.limits.budget,
            pods: self.limits.pods.clone(),
            ..GetOfferResponse::default()
        }
    }
}
