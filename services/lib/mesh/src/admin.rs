//! The plain HTTP listener for probes and metrics.

use axum::{Router, extract::State, http::StatusCode, response::IntoResponse, routing::get};

use crate::{Addr, Error, Mesh, listen::Listener};

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves until the process ends, so that probes see a draining service as alive and not ready.
pub(crate) async fn serve(mesh: &Mesh, addr: &Addr) -> Result<(), Error> {
    let router = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .with_state(mesh.clone());
    let (listener, bound) = Listener::bind(addr).await?;
    tracing::info!(address = %bound, "serving /healthz, /readyz and /metrics");
    tokio::spawn(async move {
        match listener {
            Listener::Tcp(listener) => axum::serve(listener, router).await,
            Listener::Unix(listener, _file) => axum::serve(listener, router).await,
        }
    });
    Ok(())
}

async fn ready(State(mesh): State<Mesh>) -> (StatusCode, String) {
    match mesh.readiness().subscribe().borrow().as_slice() {
        [] => (StatusCode::OK, "ok\n".into()),
        pending => (StatusCode::SERVICE_UNAVAILABLE, format!("waiting for {}\n", pending.join(", "))),
    }
}

async fn metrics(State(mesh): State<Mesh>) -> Result<impl IntoResponse, StatusCode> {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &mesh.registry())
        .or(Err(StatusCode::INTERNAL_SERVER_ERROR))?;
    Ok(([("content-type", OPENMETRICS)], text))
}
