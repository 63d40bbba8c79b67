//! A proxy in front of a sandbox's API server that delays or refuses chosen requests, or loses their replies.

use std::{
    collections::BTreeMap,
    io,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::{Request, State},
    http::{Method, StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures::{StreamExt, stream};
use kube::Client;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch};
use tokio_util::task::AbortOnDropHandle;
use ullage_sandbox::Sandbox;

/// One request to the API server.
#[derive(Clone, Debug)]
pub struct Call {
    /// The name in the [kubeconfig](Proxy::kubeconfig) that it was sent with.
    pub client: String,
    /// The path, with its query.
    pub path: String,
    method: Method,
    body: Bytes,
}

impl Call {
    /// Whether it lists all of `resource`, or a page of that.
    pub fn lists(&self, resource: &str) -> bool {
        self.reads(resource) && !self.path.contains("watch=true")
    }

    /// Whether it watches `resource`.
    pub fn watches(&self, resource: &str) -> bool {
        self.reads(resource) && self.path.contains("watch=true")
    }

    fn reads(&self, resource: &str) -> bool {
        self.method == Method::GET && self.path.contains(&format!("/{resource}?"))
    }

    /// Whether its body has this text in it.
    pub fn says(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.body).contains(text)
    }

    /// The annotations that it carries, if it is one of Ullage's binds.
    pub fn binding(&self) -> Option<BTreeMap<String, String>> {
        ullage_k8s::annotations_of_bind(&self.body)
    }
}

/// What becomes of a [`Call`].
#[derive(Clone, Debug)]
pub enum Treatment {
    /// The request goes through.
    Pass,
    /// The request is answered with this status, and goes no further.
    Refuse(u16),
    /// The request goes through, and is answered with 504.
    LoseReply,
    /// The request waits for the gate, even if its sender gives up.
    Hold(Gate),
}

/// Blocks calls until it is opened.
#[derive(Clone, Debug, Default)]
pub struct Gate {
    verdict: watch::Sender<Option<Treatment>>,
    arrivals: watch::Sender<usize>,
}

impl Gate {
    /// Applies to the calls that are blocked, and to any that come later.
    pub fn open(&self, treatment: Treatment) {
        self.verdict.send_replace(Some(treatment));
    }

    /// Completes once so many calls have come, and fails if that takes a minute.
    pub async fn reached_by(&self, calls: usize) -> anyhow::Result<()> {
        let mut arrivals = self.arrivals.subscribe();
        let waiting = arrivals.wait_for(|&arrivals| arrivals >= calls);
        let is_reached = tokio::time::timeout(std::time::Duration::from_secs(60), waiting).await.is_ok();
        anyhow::ensure!(is_reached, "fewer than {calls} calls came to the gate");
        Ok(())
    }

    async fn pass_through(&self) -> Treatment {
        self.arrivals.send_modify(|arrivals| *arrivals += 1);
        let verdict = self.verdict.subscribe().wait_for(Option::is_some).await.map(|verdict| verdict.clone());
        verdict.ok().flatten().unwrap_or(Treatment::Pass)
    }
}

/// What an open watch does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// The watch passes on what the API server sends.
    Open,
    /// The watch sends nothing more, and never ends.
    Silent,
    /// The watch ends with 410, as one whose version has been compacted does.
    Expired,
}

type Rule = Box<dyn FnMut(&Call) -> Treatment + Send>;

struct Shared {
    upstream: Client,
    /// The first part of every path. The proxy acts as an administrator, and other users share loopback.
    secret: String,
    rule: Mutex<Rule>,
    watches: Mutex<Vec<(Call, watch::Sender<Flow>)>>,
}

/// A proxy that injects faults between clients and the API server. It stops when it is dropped.
pub struct Proxy {
    shared: Arc<Shared>,
    url: String,
    dir: PathBuf,
    _task: AbortOnDropHandle<io::Result<()>>,
}

impl Proxy {
    /// Starts a proxy that passes everything.
    pub async fn start(sandbox: &Sandbox) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let secret = format!("{:032x}", fastrand::u128(..));
        let url = format!("http://{}/{secret}", listener.local_addr()?);
        let rule: Mutex<Rule> = Mutex::new(Box::new(|_| Treatment::Pass));
        let shared = Arc::new(Shared { upstream: sandbox.client(), secret, rule, watches: Mutex::default() });
        let router = Router::new().fallback(handle).with_state(shared.clone());
        let task = tokio::spawn(axum::serve(listener, router).into_future());
        Ok(Self { shared, url, dir: sandbox.dir().into(), _task: AbortOnDropHandle::new(task) })
    }

    /// The path of a kubeconfig that leads here, and names its user `client`.
    pub fn kubeconfig(&self, client: &str) -> io::Result<String> {
        let config = json!({
            "clusters": [{"name": "proxy", "cluster": {"server": format!("{}/{client}", self.url)}}],
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "namespace": "default"}}],
            "current-context": "proxy",
        });
        let path = self.dir.join(format!("{client}.kubeconfig"));
        std::fs::write(&path, config.to_string()).map(|()| path.display().to_string())
    }

    /// Decides about every call from now on.
    pub fn set_rule(&self, rule: impl FnMut(&Call) -> Treatment + Send + 'static) {
        *lock(&self.shared.rule) = Box::new(rule);
    }

    /// Changes the watches that are open now and were opened by such a call. Returns how many.
    pub fn set_flow(&self, flow: Flow, is_chosen: impl Fn(&Call) -> bool) -> usize {
        let watches = lock(&self.shared.watches);
        watches.iter().filter(|(call, control)| is_chosen(call) && control.send(flow).is_ok()).count()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

async fn handle(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let target = head.uri.to_string();
    let parts = target.strip_prefix(&format!("/{}/", shared.secret)).and_then(|rest| rest.split_once('/'));
    let (Some((client, path)), Ok(body)) = (parts, axum::body::to_bytes(body, 8 << 20).await) else {
        return status(403);
    };
    let call = Call { client: client.into(), path: format!("/{path}"), method: head.method, body };
    let mut treatment = lock(&shared.rule)(&call);
    let content_type = head.headers.get(CONTENT_TYPE).cloned();
    // A task of its own goes on when the sender has gone, as a request in a socket's buffer does.
    let treating = tokio::spawn(async move {
        while let Treatment::Hold(gate) = &treatment {
            treatment = gate.pass_through().await;
        }
        if let Treatment::Refuse(code) = treatment {
            return status(code);
        }
        let mut request = Request::builder().method(&call.method).uri(&call.path);
        if let Some(content_type) = content_type {
            request = request.header(CONTENT_TYPE, content_type);
        }
        let Ok(request) = request.body(call.body.to_vec().into()) else { return status(400) };
        match (shared.upstream.send(request).await, treatment) {
            (Err(_), _) => status(502),
            (Ok(_), Treatment::LoseReply) => status(504),
            (Ok(response), _) if call.path.contains("watch=true") => {
                response.map(|body| controlled(&shared, call, Body::new(body)))
            }
            (Ok(response), _) => response.map(Body::new),
        }
    });
    treating.await.unwrap_or_else(|_| status(500))
}

fn controlled(shared: &Shared, call: Call, body: Body) -> Body {
    let (control, flow) = watch::channel(Flow::Open);
    let mut watches = lock(&shared.watches);
    watches.retain(|(_, control)| !control.is_closed());
    watches.push((call, control));
    Body::from_stream(stream::unfold(Some((body.into_data_stream(), flow)), async |open| {
        let (mut chunks, mut flow) = open?;
        loop {
            let now = *flow.borrow_and_update();
            if now == Flow::Expired {
                let event = json!({"type": "ERROR", "object": status_object(410)});
                // The line break ends whatever event was cut short.
                return Some((Ok(format!("\n{event}\n").into()), None));
            }
            tokio::select! {
                biased;
                changed = flow.changed() => changed.ok()?,
                chunk = chunks.next(), if now == Flow::Open => return Some((chunk?, Some((chunks, flow)))),
            }
        }
    }))
}

fn status_object(code: u16) -> Value {
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "message": "an injected fault", "code": code})
}

fn status(code: u16) -> Response {
    (StatusCode::from_u16(code).unwrap_or_default(), status_object(code).to_string()).into_response()
}
