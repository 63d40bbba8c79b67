//! gRPC clients: the tower stack over a connection that is made, and remade, when a call needs it.

use std::{io, path::Path};

use futures::TryFutureExt;
use http::uri::Authority;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
};
use tonic::{Request, Status, body::Body, transport::Endpoint};
use tower::{ServiceBuilder, ServiceExt, service_fn, util::BoxCloneSyncService};

use crate::{
    Role,
    limits::{CONNECT_TIMEOUT, DEADLINE, KEEPALIVE, MAX_CALLS_IN_FLIGHT},
    observe::ObserveLayer,
    tls::Tls,
};

/// What a generated client is made from.
pub type Channel = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;

#[derive(Clone)]
struct LongLived;

/// A request for a stream. The request gets no deadline, because servers would end the stream at that time.
pub fn long_lived<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.extensions_mut().insert(LongLived);
    request
}

/// Makes a service's channels, which share one set of metrics.
pub(crate) struct Clients {
    observe: ObserveLayer,
}

impl Clients {
    pub(crate) fn new(observe: ObserveLayer) -> Self {
        Self { observe }
    }

    /// With `tls`, the server's certificate must be for the role `server`.
    pub(crate) fn tcp(
        &self,
        authority: &Authority,
        tls: Option<Tls>,
        server: Role,
    ) -> Result<Channel, tonic::transport::Error> {
        let host = authority.to_string();
        let endpoint = Endpoint::from_shared(format!("http://{authority}"))?;
        let endpoint = endpoint.http2_keep_alive_interval(KEEPALIVE).keep_alive_timeout(KEEPALIVE);
        let Some(tls) = tls else {
            return Ok(self.stack(endpoint.connect_timeout(CONNECT_TIMEOUT).connect_lazy()));
        };
        Ok(self.connect_by(endpoint.connect_timeout(CONNECT_TIMEOUT), move || {
            let tls = tls.clone();
            let host = host.clone();
            async move {
                let tcp = TcpStream::connect(host).await?;
                tcp.set_nodelay(true)?;
                tls.connect(tcp, server).await
            }
        }))
    }

    pub(crate) fn unix(&self, path: &Path) -> Channel {
        let path = path.to_owned();
        self.connect_by(local().connect_timeout(CONNECT_TIMEOUT), move || UnixStream::connect(path.clone()))
    }

    pub(crate) fn tunnel<Io, Opening>(&self, open: impl Fn() -> Opening + Send + 'static) -> Channel
    where
        Io: AsyncRead + AsyncWrite + Send + Unpin + 'static,
        Opening: Future<Output = io::Result<Io>> + Send + 'static,
    {
        self.connect_by(local().connect_timeout(DEADLINE), open)
    }

    fn connect_by<Io, Opening>(
        &self,
        endpoint: Endpoint,
        open: impl Fn() -> Opening + Send + 'static,
    ) -> Channel
    where
        Io: AsyncRead + AsyncWrite + Send + Unpin + 'static,
        Opening: Future<Output = io::Result<Io>> + Send + 'static,
    {
        self.stack(endpoint.connect_with_connector_lazy(service_fn(move |_| open().map_ok(TokioIo::new))))
    }

    fn stack(&self, connection: tonic::transport::Channel) -> Channel {
        let stack = ServiceBuilder::new()
            .layer(self.observe.clone())
            .load_shed()
            .concurrency_limit(MAX_CALLS_IN_FLIGHT)
            .map_request(with_deadline)
            // This inner service is always ready, so only the concurrency limit sheds load, and connecting does not.
            .service_fn(move |request| connection.clone().oneshot(request));
        Channel::new(stack)
    }
}

/// The authority must be a host name, whatever the transport.
fn local() -> Endpoint {
    Endpoint::from_static("http://localhost")
}

/// Sets `grpc-timeout`, which both this client and the server enforce.
fn with_deadline(mut request: http::Request<Body>) -> http::Request<Body> {
    if request.extensions().get::<LongLived>().is_none()
        && let Ok(deadline) = format!("{}S", DEADLINE.as_secs()).try_into()
    {
        request.headers_mut().entry("grpc-timeout").or_insert(deadline);
    }
    request
}
