//! Follows the informer's samples, and keeps the offer and the plugin's report up to date.

use std::{convert::Infallible, time::Duration};

use prometheus_client::metrics::{family::Family, gauge::Gauge};
use serde_json::json;
use tokio::{sync::watch, time::timeout};
use ullage_mesh::{Channel, Fatal, Mesh, Pending, Retry, Span, causes, long_lived};
use ullage_model::{
    Name,
    resources::{RECLAIMED_MEMORY, RECLAIMED_MILLICPU},
};
use ullage_proto::{
    informer::{WatchUsageRequest, WatchUsageResponse, informer_service_client::InformerServiceClient},
    plugin::{FieldType, GetReportContentResponse, ReportContent, ReportField},
    reclaimer::{self as pb, GetOfferResponse, Terms},
};

use crate::{
    Mode,
    damper::Damper,
    formula::{self, Thresholds},
};

/// With no sample for this long, nothing is offered.
const STALE_AFTER: Duration = Duration::from_secs(5);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const AWAITED: &str = "a usage sample from the informer";

pub(crate) struct Offerer {
    mesh: Mesh,
    node_name: Name,
    mode: pb::Mode,
    thresholds: Thresholds,
    dampers: [Damper; 2],
    offer: watch::Sender<GetOfferResponse>,
    report: watch::Sender<Option<GetReportContentResponse>>,
    gauges: Family<[(&'static str, &'static str); 2], Gauge>,
    stale: Option<Pending>,
}

impl Offerer {
    pub(crate) fn new(
        mesh: &Mesh,
        node_name: Name,
        mode: Mode,
        thresholds: Thresholds,
        report: watch::Sender<Option<GetReportContentResponse>>,
    ) -> Self {
        let mut offerer = Self {
            mesh: mesh.clone(),
            node_name,
            mode: match mode {
                Mode::Enforce => pb::Mode::Enforce,
                Mode::Observe => pb::Mode::Observe,
                Mode::Unenforced => pb::Mode::Unenforced,
            },
            thresholds,
            dampers: Default::default(),
            offer: watch::Sender::default(),
            report,
            gauges: mesh.metric(
                "reclaimer_terms",
                "Each term of the formula for idle capacity",
                Family::default(),
            ),
            stale: None,
        };
        offerer.withdraw();
        offerer
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<GetOfferResponse> {
        self.offer.subscribe()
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
        let opening = informer.watch_usage(long_lived(WatchUsageRequest {}));
        let mut samples = timeout(STALE_AFTER, opening).await.map_err(silent)??.into_inner();
        loop {
            let sample = timeout(STALE_AFTER, samples.message())
                .await
                .map_err(silent)??
                .ok_or("it ended the stream")?;
            if sample.node != self.node_name {
                return Err(format!(
                    "it is for node {:?}, and --node-name is {:?}",
                    sample.node, self.node_name
                )
                .into());
            }
            // Without the pod list, room promised to pods that have not started would look idle.
            if let Some(pods) = sample.pods_source.as_ref().filter(|pods| !pods.synced) {
                return Err(format!("it has not read the node's pods: {}", pods.error).into());
            }
            retry.succeeded();
            self.update(&sample);
        }
    }

    fn update(&mut self, sample: &WatchUsageResponse) {
        let span = Span::remote(&sample.traceparent).child("reclaimer.offer");
        let _entered = span.enter();
        let mut terms = formula::terms(sample, self.thresholds);
        if self.mode != pb::Mode::Observe {
            for (terms, damper) in terms.iter_mut().zip(&mut self.dampers) {
                terms.offered = damper.update(terms.idle, terms.capacity);
            }
        }
        span.set("ullage.offered.millicpu", || terms[0].offered);
        span.set("ullage.offered.memory_bytes", || terms[1].offered);
        self.stale = None;
        self.publish(terms, &span);
    }

    fn withdraw(&mut self) {
        self.dampers = Default::default();
        self.stale = Some(self.mesh.pending(AWAITED));
        self.publish(Default::default(), &Span::default());
    }

    fn publish(&mut self, [millicpu, memory]: [Terms; 2], span: &Span) {
        for (resource, Terms { capacity, margin, system, reserved, pods, idle, offered }) in
            [("millicpu", millicpu), ("memory_bytes", memory)]
        {
            let names = ["capacity", "margin", "system", "reserved", "pods", "idle", "offered"];
            for (term, value) in
                names.into_iter().zip([capacity, margin, system, reserved, pods, idle, offered])
            {
                self.gauges.get_or_create(&[("resource", resource), ("term", term)]).set(value);
            }
        }
        let (mode, stale) = (self.mode.into(), self.stale.is_some());
        self.offer.send_replace(GetOfferResponse {
            mode,
            stale,
            millicpu: Some(millicpu),
            memory_bytes: Some(memory),
        });

        let offered = json!({RECLAIMED_MILLICPU: millicpu.offered.to_string(), RECLAIMED_MEMORY: memory.offered.to_string()});
        let value = json!({"allocatable": offered, "capacity": offered}).to_string().into_bytes();
        let field =
            ReportField { field_type: FieldType::Status.into(), field_name: "Resources".into(), value };
        let content = vec![ReportContent::for_cnr(vec![field])];
        if self.report.borrow().as_ref().is_none_or(|report| report.content != content) {
            tracing::debug!(millicpu = millicpu.offered, memory_bytes = memory.offered, "the offer changed");
            self.report
                .send_replace(Some(GetReportContentResponse { content, traceparent: span.traceparent() }));
        }
    }
}
