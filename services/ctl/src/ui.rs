//! `ullage ui`: one live page, and the state that it polls.

mod state;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header, uri::Authority},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use kube::Client;
use tokio::{net::TcpListener, sync::Mutex, time::Instant};
use ullage_mesh::Addr;

use crate::target::{Cache, Target};

/// However many pages are open, the cache is asked no more often than this.
const MAX_AGE: Duration = Duration::from_secs(1);
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'";

/// The flags of `ullage ui`.
#[derive(Clone, Debug, clap::Args)]
pub struct UiArgs {
    /// Serve the page on this loopback address. Port 0 takes any that is free
    #[arg(long, env = "ULLAGE_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:7180")]
    listen: SocketAddr,
    /// Group nodes by this label [default: one that ends in "rack", else the zone]
    #[arg(long, env = "ULLAGE_RACK_LABEL", value_name = "KEY")]
    rack_label: Option<String>,
    #[command(flatten)]
    target: Target,
}

/// Reads the page's state from the cache, and keeps the latest result.
struct Source {
    args: UiArgs,
    kubernetes: Option<Client>,
    /// `None` after a failure, as the leader may have changed.
    cache: Option<Cache>,
    latest: Option<(Instant, Result<String, String>)>,
}

pub(crate) async fn run(args: UiArgs) -> Result<()> {
    let listen = args.listen;
    ensure!(
        listen.ip().is_loopback(),
        "--listen must be a loopback address, because the page has no authentication"
    );
    let kubernetes = args.target.kubernetes().await?;
    let source = Arc::new(Mutex::new(Source { args, kubernetes, cache: None, latest: None }));
    let listener = TcpListener::bind(listen)
        .await
        .with_context(|| format!("cannot listen on {listen} (see --listen)"))?;
    let file =
        |kind: &'static str, text: &'static str| get(async move || ([(header::CONTENT_TYPE, kind)], text));
    let router = Router::new()
        .route("/", file("text/html; charset=utf-8", include_str!("ui/page.html")))
        .route("/page.css", file("text/css", include_str!("ui/page.css")))
        .route("/page.js", file("text/javascript; charset=utf-8", include_str!("ui/page.js")))
        .route("/state", get(serve_state))
        .layer(middleware::from_fn(guard))
        .with_state(source);
    try_println!("The page is at http://{}/ until Ctrl-C.", listener.local_addr()?);
    Ok(axum::serve(listener, router).await?)
}

/// Refuses any Host but loopback, against DNS rebinding, and adds security headers.
async fn guard(request: Request, next: Next) -> Response {
    let host = request.headers().get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    if !host
        .and_then(|host| format!("{}:0", host.host()).parse::<Addr>().ok())
        .is_some_and(|it| it.is_local())
    {
        return (StatusCode::FORBIDDEN, "this page is served only under a loopback address or localhost\n")
            .into_response();
    }
    let mut response = next.run(request).await;
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn serve_state(State(source): State<Arc<Mutex<Source>>>) -> Response {
    let mut source = source.lock().await;
    let (at, state) = match source.latest.take().filter(|(at, _)| at.elapsed() < MAX_AGE) {
        Some(latest) => latest,
        None => {
            let state = source.read().await.map_err(|error| format!("{error:#}"));
            (Instant::now(), state)
        }
    };
    source.latest = Some((at, state.clone()));
    match state {
        Ok(json) => ([(header::CONTENT_TYPE, "application/json")], json).into_response(),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, why).into_response(),
    }
}

impl Source {
    async fn read(&mut self) -> Result<String> {
        let mut cache = match self.cache.take() {
            Some(cache) => cache,
            None => self.args.target.connect(self.kubernetes.as_ref()).await?,
        };
        let state = state::read(&mut cache, self.args.rack_label.as_deref()).await?;
        self.cache = Some(cache);
        Ok(serde_json::to_string(&state)?)
    }
}
