//! gRPC clients: the tower stack over a connection that is made, and remade, when a call needs it.

use std::{io, time::Duration};

use futures::TryFutureExt;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
};
use tonic::{Request, Status, body::Body, transport::Endpoint};
use tower::{ServiceBuilder, ServiceExt, service_fn, util::BoxCloneSyncService};

use crate::{Addr, Error, Mesh, Role, server::MAX_CALLS_IN_FLIGHT};

/// How long a call may wait for its response to begin, unless it sets a deadline of its own.
pub(crate) const DEADLINE: Duration = Duration::from_secs(10);
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A TCP peer is pinged this often, and dropped if it is silent for as long again.
pub(crate) const KEEPALIVE: Duration = Duration::from_secs(5);

/// What a generated client is made from.
pub type Channel = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;

#[derive(Clone)]
struct LongLived;

/// A request for a stream. It gets no deadline, because servers would end the stream with it.
pub fn long_lived<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.extensions_mut().insert(LongLived);
    request
}

impl Mesh {
    /// A channel to the `server` at `addr`. It connects on first use, so services start in any order.
    pub fn channel(&self, addr: &Addr, server: Role) -> Result<Channel, Error> {
        let authority = match addr {
            Addr::Tcp(authority) => authority,
            Addr::Unix(path) => return Ok(self.unix_channel(path)),
        };
        let (tls, host) = (self.tls_for(addr)?.cloned(), authority.to_string());
        let endpoint = Endpoint::from_shared(format!("http://{authority}"));
        let endpoint = endpoint.map_err(|error| Error::Transport(addr.clone(), error))?;
        let endpoint = endpoint.http2_keep_alive_interval(KEEPALIVE).keep_alive_timeout(KEEPALIVE);
        let Some(tls) = tls else {
            return Ok(self.stack(endpoint.connect_timeout(CONNECT_TIMEOUT).connect_lazy()));
        };
        Ok(self.connect_by(endpoint.connect_timeout(CONNECT_TIMEOUT), move || {
            let (tls, host) = (tls.clone(), host.clone());
            async move {
                let tcp = TcpStream::connect(host).await?;
                tcp.set_nodelay(true)?;
                tls.connect(tcp, server).await
            }
        }))
    }

    /// A channel to whatever serves the Unix socket at `path`.
    ///
    /// It sends no pings: the kernel tells of a dead peer, and Go's servers hang up on frequent ones.
    pub fn unix_channel(&self, path: &std::path::Path) -> Channel {
        let path = path.to_owned();
        self.connect_by(local().connect_timeout(CONNECT_TIMEOUT), move || UnixStream::connect(path.clone()))
    }

    /// A channel over the streams that `open` makes, such as forwarded ports.
    pub fn tunnel<Io, Opening>(&self, open: impl Fn() -> Opening + Send + 'static) -> Channel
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
            .layer(self.0.client_layer.clone())
            .load_shed()
            .concurrency_limit(MAX_CALLS_IN_FLIGHT)
            .map_request(with_deadline)
            // Always ready, so that only the limit sheds load and a connection being made does not.
            .service_fn(move |request| connection.clone().oneshot(request));
        Channel::new(stack)
    }
}

/// The authority must be a host name, whatever the transport.
fn local() -> Endpoint {
    Endpoint::from_static("http://localhost")
}

/// Both this client and the server enforce the header.
fn with_deadline(mut request: http::Request<Body>) -> http::Request<Body> {
    if request.extensions().get::<LongLived>().is_none()
        && let Ok(deadline) = format!("{}S", DEADLINE.as_secs()).try_into()
    {
        request.headers_mut().entry("grpc-timeout").or_insert(deadline);
    }
    request
}
