//! The tower layer that measures a call and carries its trace, on both sides.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures::{FutureExt, future::BoxFuture};
use http::{HeaderValue, Request, Response};
use opentelemetry::trace::SpanKind;
use prometheus_client::{
    encoding::EncodeLabelSet,
    metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use tokio::time::Instant;
use tonic::{Code, Status};
use tower::{BoxError, Layer, Service};

use crate::{Span, trace::TRACEPARENT};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Server,
    Client,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct CallLabels {
    method: &'static str,
    code: String,
}

type MethodLabel = [(&'static str, &'static str); 1];

struct Metrics {
    calls: Family<CallLabels, Counter>,
    seconds: Family<MethodLabel, Histogram, fn() -> Histogram>,
}

#[derive(Clone)]
pub(crate) struct ObserveLayer {
    side: Side,
    metrics: Arc<Metrics>,
}

impl ObserveLayer {
    pub(crate) fn new(side: Side, registry: &mut Registry) -> Self {
        let metrics = Metrics {
            calls: Family::default(),
            seconds: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.0005, 4.0, 8))),
        };
        let prefix = if side == Side::Server { "grpc_server" } else { "grpc_client" };
        registry.register(
            format!("{prefix}_calls"),
            "Calls, by the code they were answered with",
            metrics.calls.clone(),
        );
        registry.register(
            format!("{prefix}_seconds"),
            "Time until a call's response began",
            metrics.seconds.clone(),
        );
        Self { side, metrics: Arc::new(metrics) }
    }
}

impl<S> Layer<S> for ObserveLayer {
    type Service = Observe<S>;

    fn layer(&self, inner: S) -> Observe<S> {
        Observe { inner, layer: self.clone() }
    }
}

#[derive(Clone)]
pub(crate) struct Observe<S> {
    inner: S,
    layer: ObserveLayer,
}

impl<S, In, Out> Service<Request<In>> for Observe<S>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Into<BoxError>, Future: Send + 'static>,
{
    type Response = Response<Out>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Out>, Status>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.inner.poll_ready(context).map_err(|error| Status::from_error(error.into()))
    }

    fn call(&mut self, mut request: Request<In>) -> Self::Future {
        // A caller chooses the path, so only known ones may become label values.
        let path = request.uri().path().trim_start_matches('/');
        let method = ullage_proto::METHODS.iter().copied().find(|&known| known == path).unwrap_or("other");
        let span = self.span_for(method, &mut request);
        let response = span.around(self.inner.call(request));
        let metrics = self.layer.metrics.clone();
        let mut call = Call { method, code: Code::Cancelled, start: Instant::now(), span, metrics };
        let finish = move |result: Result<Response<Out>, S::Error>| {
            let result = result.map_err(|error| Status::from_error(error.into()));
            call.answered(match &result {
                Ok(response) => {
                    response.headers().get("grpc-status").map_or(Code::Ok, |c| Code::from_bytes(c.as_ref()))
                }
                Err(status) => status.code(),
            });
            result
        };
        response.map(finish).boxed()
    }
}

impl<S> Observe<S> {
    /// A call gets a span only as part of a trace. Probes and polls start none.
    fn span_for<B>(&self, method: &'static str, request: &mut Request<B>) -> Span {
        let header = request.headers().get(TRACEPARENT).and_then(|value| value.to_str().ok());
        let (parent, kind) = match self.layer.side {
            Side::Server => (header.map(Span::remote).unwrap_or_default(), SpanKind::Server),
            Side::Client => (Span::current(), SpanKind::Client),
        };
        if !parent.exists() {
            return Span::default();
        }
        let span = parent.child_of_kind(method, kind);
        if self.layer.side == Side::Client
            && let Ok(value) = HeaderValue::try_from(span.traceparent())
        {
            request.headers_mut().insert(TRACEPARENT, value);
        }
        span
    }
}

/// Recorded on drop, so that a call which is abandoned or runs out of time is counted too.
struct Call {
    method: &'static str,
    code: Code,
    start: Instant,
    span: Span,
    metrics: Arc<Metrics>,
}

impl Call {
    fn answered(&mut self, code: Code) {
        self.code = code;
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let code = format!("{:?}", self.code);
        if self.code != Code::Ok {
            self.span.fail(&code);
        }
        self.metrics.calls.get_or_create(&CallLabels { method: self.method, code }).inc();
        self.metrics
            .seconds
            .get_or_create(&[("method", self.method)])
            .observe(self.start.elapsed().as_secs_f64());
    }
}
