//! Logs: one JSON object a line on standard error, with the current trace's ids.

use std::{fmt, io::Write};

use opentelemetry::{Context, trace::TraceContextExt};
use serde_json::Value;
use tracing::{
    Event, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{Layer, filter::Targets, layer, prelude::*};

pub(crate) fn install(
    service: &'static str,
    filter: Targets,
) -> Result<(), tracing::dispatcher::SetGlobalDefaultError> {
    tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(filter).with(JsonLines { service }),
    )
}

struct JsonLines {
    service: &'static str,
}

impl<S: Subscriber> Layer<S> for JsonLines {
    fn on_event(&self, event: &Event<'_>, _: layer::Context<'_, S>) {
        let mut line = Line(String::new());
        line.add("time", format!("{:.3}", jiff::Timestamp::now()));
        line.add("level", event.metadata().level().as_str());
        line.add("service", self.service);
        event.record(&mut line);
        let ids = Context::map_current(|context| context.span().span_context().clone());
        if ids.is_valid() {
            line.add("trace_id", ids.trace_id().to_string());
            line.add("span_id", ids.span_id().to_string());
        }
        // There is nowhere to report that logging failed.
        let _ = std::io::stderr().write_all((line.0 + "}\n").as_bytes());
    }
}

/// An unclosed JSON object. A map would sort the keys, and users read the time and message first.
struct Line(String);

impl Line {
    fn add(&mut self, key: &str, value: impl Into<Value>) {
        self.0.push(if self.0.is_empty() { '{' } else { ',' });
        self.0.push_str(&format!("{}:{}", Value::from(key), value.into()));
    }
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.add(field.name(), format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field.name(), value);
    }
}
