//! An OTLP trace receiver that keeps what it is sent in memory.

use std::{
    collections::{BTreeMap, VecDeque},
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::{AnyValue, KeyValue, any_value::Value},
    trace::v1 as otlp,
};
use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};

use crate::{
    error::{During, Error},
    hex,
};

const BUDGET_BYTES: usize = 64 << 20;

/// An OTLP/gRPC trace receiver on loopback. It keeps the latest 64 MiB of spans, and stops when dropped.
#[derive(Debug)]
pub struct Collector {
    address: SocketAddr,
    store: Arc<Store>,
    _stop: DropGuard,
}

/// A span that the [`Collector`] received.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// The trace's id, in hexadecimal.
    pub trace_id: String,
    /// The span's id, in hexadecimal.
    pub span_id: String,
    /// The parent span's id. `None` for a root.
    pub parent_id: Option<String>,
    /// The `service.name` of its sender.
    pub service: String,
    /// The operation.
    pub name: String,
    /// When it began, by its sender's clock.
    pub start: SystemTime,
    /// How long it took.
    pub duration: Duration,
    /// The span's attributes, each value as text.
    pub attributes: BTreeMap<String, String>,
}

impl Collector {
    /// Listens on a free port.
    pub async fn start() -> Result<Self, Error> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.during("listen for traces")?;
        let address = listener.local_addr().during("listen for traces")?;
        let store = Arc::new(Store::default());
        let stop = CancellationToken::new();
        let server = Server::builder().serve_with_incoming_shutdown(
            TraceServiceServer::from_arc(store.clone()),
            TcpIncoming::from(listener).with_nodelay(Some(true)),
            stop.clone().cancelled_owned(),
        );
        tokio::spawn(async move {
            if let Err(error) = server.await {
                tracing::warn!(%error, "the trace collector stopped");
            }
        });
        Ok(Self { address, store, _stop: stop.drop_guard() })
    }

    /// The value for `OTEL_EXPORTER_OTLP_ENDPOINT`.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The spans kept, in order of arrival.
    pub fn spans(&self) -> Vec<Span> {
        self.store.lock().spans.iter().cloned().collect()
    }
}

impl Span {
    fn new(service: &str, span: otlp::Span) -> Self {
        Self {
            trace_id: hex(&span.trace_id),
            span_id: hex(&span.span_id),
            parent_id: span.parent_span_id.iter().any(|&byte| byte != 0).then(|| hex(&span.parent_span_id)),
            service: service.to_owned(),
            name: span.name,
            start: SystemTime::UNIX_EPOCH + Duration::from_nanos(span.start_time_unix_nano),
            duration: Duration::from_nanos(span.end_time_unix_nano.saturating_sub(span.start_time_unix_nano)),
            attributes: attributes(span.attributes),
        }
    }

    /// Roughly the memory that it holds.
    fn bytes(&self) -> usize {
        let fields = [&self.trace_id, &self.span_id, &self.service, &self.name].into_iter();
        let texts = fields.chain(&self.parent_id).chain(self.attributes.iter().flat_map(|(k, v)| [k, v]));
        size_of::<Self>() + texts.map(|text| size_of::<String>() + text.len()).sum::<usize>()
    }
}

fn attributes(pairs: Vec<KeyValue>) -> BTreeMap<String, String> {
    pairs.into_iter().map(|pair| (pair.key, pair.value.map(text).unwrap_or_default())).collect()
}

fn text(value: AnyValue) -> String {
    match value.value {
        Some(Value::StringValue(value)) => value,
        Some(Value::BoolValue(value)) => value.to_string(),
        Some(Value::IntValue(value)) => value.to_string(),
        Some(Value::DoubleValue(value)) => value.to_string(),
        Some(Value::BytesValue(value)) => hex(&value),
        Some(Value::ArrayValue(array)) => array.values.into_iter().map(text).collect::<Vec<_>>().join(","),
        Some(Value::KvlistValue(list)) => {
            let pairs = attributes(list.values).into_iter().map(|(key, value)| format!("{key}={value}"));
            pairs.collect::<Vec<_>>().join(",")
        }
        // An index into a string table, which only profiles have.
        Some(Value::StringValueStrindex(_)) | None => String::new(),
    }
}

#[derive(Debug, Default)]
struct Store(Mutex<Latest>);

#[derive(Debug, Default)]
struct Latest {
    spans: VecDeque<Span>,
    bytes: usize,
}

impl Store {
    fn lock(&self) -> MutexGuard<'_, Latest> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Latest {
    fn push(&mut self, span: Span) {
        self.bytes += span.bytes();
        self.spans.push_back(span);
        while self.bytes > BUDGET_BYTES
            && let Some(oldest) = self.spans.pop_front()
        {
            self.bytes -= oldest.bytes();
        }
    }
}

#[tonic::async_trait]
impl TraceService for Store {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let mut latest = self.lock();
        for sender in request.into_inner().resource_spans {
            let mut resource = attributes(sender.resource.unwrap_or_default().attributes);
            let service = resource.remove("service.name").unwrap_or_default();
            for span in sender.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                latest.push(Span::new(&service, span));
            }
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

#[cfg(test)]
mod tests {
    use opentelemetry_proto::tonic::{
        collector::trace::v1::trace_service_client::TraceServiceClient, resource::v1::Resource,
    };

    use super::*;

    fn pair(key: &str, value: Value) -> KeyValue {
        KeyValue { key: key.into(), value: Some(AnyValue { value: Some(value) }), ..KeyValue::default() }
    }

    #[tokio::test]
    async fn receives_spans_over_grpc() -> anyhow::Result<()> {
        let root = otlp::Span { trace_id: vec![0xab; 16], span_id: vec![1; 8], ..Default::default() };
        let child = otlp::Span {
            span_id: vec![2; 8],
            parent_span_id: root.span_id.clone(),
            name: "bind".into(),
            start_time_unix_nano: 1_000,
            end_time_unix_nano: 3_500,
            attributes: vec![pair("pods", Value::IntValue(4))],
            ..root.clone()
        };
        let service = pair("service.name", Value::StringValue("cache".into()));
        let resource_spans = vec![otlp::ResourceSpans {
            resource: Some(Resource { attributes: vec![service], ..Default::default() }),
            scope_spans: vec![otlp::ScopeSpans { spans: vec![root, child], ..Default::default() }],
            ..Default::default()
        }];

        let collector = Collector::start().await?;
        let mut client = TraceServiceClient::connect(collector.endpoint()).await?;
        client.export(ExportTraceServiceRequest { resource_spans }).await?;

        let spans = collector.spans();
        assert_eq!(spans[0].parent_id, None);
        let want = Span {
            trace_id: "ab".repeat(16),
            span_id: "02".repeat(8),
            parent_id: Some("01".repeat(8)),
            service: "cache".into(),
            name: "bind".into(),
            start: SystemTime::UNIX_EPOCH + Duration::from_nanos(1_000),
            duration: Duration::from_nanos(2_500),
            attributes: [("pods".into(), "4".into())].into(),
        };
        assert_eq!(spans[1..], [want]);
        Ok(())
    }

    #[test]
    fn forgets_the_oldest_spans_beyond_its_budget() {
        let mut latest = Latest::default();
        for service in ["a", "b", "c", "d"] {
            let name = "x".repeat(BUDGET_BYTES / 3);
            latest.push(Span::new(service, otlp::Span { name, ..Default::default() }));
        }
        assert_eq!(latest.spans.iter().map(|span| &span.service).collect::<Vec<_>>(), ["c", "d"]);
    }
}
