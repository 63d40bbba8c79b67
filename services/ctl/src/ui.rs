//! `ullage ui`: one live page, and the state that it polls.
//!
//! ```text
//! cache ──watch──▶ follow ──▶ state, for each request ──▶ page
//!       ──lists──▶ backlog ──▶ ┘
//! ```

mod backlog;
mod follow;
mod history;
mod racks;
mod selection;
mod state;

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use axum::{
    Router,
    extract::{Query, Request, State},
    http::{HeaderValue, StatusCode, header, uri::Authority},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
};
use ullage_mesh::Addr;

use self::{follow::Question, state::View};
use crate::target::Target;

const MAX_WAITING_REQUESTS: usize = 16;
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Each file's path, type and content.
const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("ui/page/index.html")),
    ("/page.css", "text/css", include_str!("ui/page/page.css")),
    ("/dom.js", SCRIPT, include_str!("ui/page/dom.js")),
    ("/format.js", SCRIPT, include_str!("ui/page/format.js")),
    ("/main.js", SCRIPT, include_str!("ui/page/main.js")),
    ("/nodes.js", SCRIPT, include_str!("ui/page/nodes.js")),
    ("/plot.js", SCRIPT, include_str!("ui/page/plot.js")),
    ("/tables.js", SCRIPT, include_str!("ui/page/tables.js")),
];

/// The flags of `ullage ui`.
#[derive(Clone, Debug, clap::Args)]
pub struct UiArgs {
    /// Serve the page on this loopback address. Port 0 takes any that is free
    #[arg(long, env = "ULLAGE_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:7180")]
    listen: SocketAddr,
    /// Group nodes by this label, until the page chooses another [default: one with the word "rack", else the zone]
    #[arg(long, env = "ULLAGE_RACK_LABEL", value_name = "KEY")]
    rack_label: Option<String>,
    #[command(flatten)]
    target: Target,
}

pub(crate) async fn run(UiArgs { listen, rack_label, target }: UiArgs) -> Result<()> {
    ensure!(
        listen.ip().is_loopback(),
        "--listen must be a loopback address, because the page has no authentication"
    );
    let kubernetes = target.kubernetes().await?;
    let listener = TcpListener::bind(listen)
        .await
        .with_context(|| format!("cannot listen on {listen} (see --listen)"))?;
    let (sender, questions) = mpsc::channel(MAX_WAITING_REQUESTS);
    let mut router = Router::new().route("/state", get(serve_state));
    for (path, kind, text) in FILES {
        router = router.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], text)));
    }
    let router = router.layer(middleware::from_fn(guard)).with_state(sender);
    try_println!("The page is at http://{}/ until Ctrl-C.", listener.local_addr()?);
    tokio::select! {
        served = axum::serve(listener, router).into_future() => Ok(served?),
        () = follow::run(&target, kubernetes.as_ref(), rack_label, questions) => Ok(()),
    }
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

async fn serve_state(State(questions): State<mpsc::Sender<Question>>, Query(view): Query<View>) -> Response {
    let (reply, answer) = oneshot::channel();
    let _ = questions.try_send((view, reply));
    match answer.await.unwrap_or_else(|_| Err("too many pages are asking at once".into())) {
        Ok(json) => ([(header::CONTENT_TYPE, "application/json")], json).into_response(),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, why).into_response(),
    }
}
