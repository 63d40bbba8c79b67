//! Publishes the offer: to the reporter, to `GetOffer` and as metrics.

use prometheus_client::metrics::{family::Family, gauge::Gauge};
use serde_json::json;
use tokio::sync::watch;
use ullage_mesh::{Mesh, Span};
use ullage_model::resources::{RECLAIMED_MEMORY, RECLAIMED_MILLICPU};
use ullage_proto::{
    plugin::{FieldType, GetReportContentResponse, ReportContent, ReportField},
    reclaimer::{Budget, GetOfferResponse, Mode, Terms},
};

use crate::service::Service;

type Gauges<const N: usize> = Family<[(&'static str, &'static str); N], Gauge>;

pub(crate) struct Publisher {
    offer: watch::Sender<GetOfferResponse>,
    report: watch::Sender<Option<GetReportContentResponse>>,
    terms: Gauges<2>,
    budget: Gauges<1>,
    withheld: Gauge,
    throttled: Gauge,
}

impl Publisher {
    /// Also returns the gRPC service that serves what is published.
    pub(crate) fn new(mesh: &Mesh) -> (Self, Service) {
        let publisher = Self {
            offer: watch::Sender::default(),
            report: watch::Sender::default(),
            terms: mesh.metric(
                "reclaimer_terms",
                "Each term of the formula for idle capacity",
                Family::default(),
            ),
            budget: mesh.metric(
                "reclaimer_budget_millicpu",
                "Each term of reclaimed pods' CPU",
                Family::default(),
            ),
            withheld: mesh.metric(
                "reclaimer_withheld",
                "1 while nothing is offered whatever is idle",
                Gauge::default(),
            ),
            throttled: mesh.metric(
                "reclaimer_throttled",
                "1 while reclaimed pods are throttled because they delayed others",
                Gauge::default(),
            ),
        };
        let offer = publisher.offer.subscribe();
        let report = publisher.report.subscribe();
        (publisher, Service { mesh: mesh.clone(), offer, report })
    }

    pub(crate) fn publish(&self, offer: GetOfferResponse, span: &Span) {
        self.measure(&offer);
        let [millicpu, memory_bytes] =
            [offer.millicpu, offer.memory_bytes].map(|it| it.unwrap_or_default().offered);
        span.set("ullage.offered.millicpu", || millicpu);
        span.set("ullage.offered.memory_bytes", || memory_bytes);
        if self.offer.borrow().withheld != offer.withheld {
            match offer.withheld.as_str() {
                "" => tracing::info!("offering idle capacity"),
                why => tracing::info!(why, "offering nothing"),
            }
        }
        let offerable =
            |it: &GetOfferResponse| [it.millicpu, it.memory_bytes].map(|it| it.unwrap_or_default().offerable);
        if offer.mode() == Mode::Observe && offerable(&self.offer.borrow()) != offerable(&offer) {
            let [millicpu, bytes] = offerable(&offer);
            tracing::info!(
                "with --mode enforce, {millicpu}m of CPU and {} MiB of memory would be offered",
                bytes >> 20
            );
        }
        self.offer.send_replace(offer);

        let offered =
            json!({RECLAIMED_MILLICPU: millicpu.to_string(), RECLAIMED_MEMORY: memory_bytes.to_string()});
        let value = json!({"allocatable": offered, "capacity": offered}).to_string().into_bytes();
        let field =
            ReportField { field_type: FieldType::Status.into(), field_name: "Resources".into(), value };
        let content = vec![ReportContent::for_cnr(vec![field])];
        if self.report.borrow().as_ref().is_none_or(|report| report.content != content) {
            tracing::debug!(millicpu, memory_bytes, "the offer changed");
            self.report
                .send_replace(Some(GetReportContentResponse { content, traceparent: span.traceparent() }));
        }
    }

    fn measure(&self, offer: &GetOfferResponse) {
        for (resource, terms) in [("millicpu", offer.millicpu), ("memory_bytes", offer.memory_bytes)] {
            let Terms { capacity, margin, system, reserved, pods, idle, offered, offerable } =
                terms.unwrap_or_default();
            for (term, value) in [
                ("capacity", capacity),
                ("margin", margin),
                ("system", system),
                ("reserved", reserved),
                ("pods", pods),
                ("idle", idle),
                ("offered", offered),
                ("offerable", offerable),
            ] {
                self.terms.get_or_create(&[("resource", resource), ("term", term)]).set(value);
            }
        }
        let Budget { ceiling, system, others, floor, left, granted } = offer.budget.unwrap_or_default();
        for (term, value) in [
            ("ceiling", ceiling),
            ("system", system),
            ("others", others),
            ("floor", floor),
            ("left", left),
            ("granted", granted),
        ] {
            self.budget.get_or_create(&[("term", term)]).set(value);
        }
        self.throttled.set((!offer.throttled.is_empty()).into());
        self.withheld.set((!offer.withheld.is_empty()).into());
    }
}
