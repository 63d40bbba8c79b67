//! gRPC clients: the tower stack over a connection that is made, and remade, when a call needs it.

use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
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
        let tls = self.tls_for(addr)?;
        let endpoint = || {
            let endpoint =
                Endpoint::from_shared(format!("http{}://{authority}", if tls.is_some() { "s" } else { "" }))?
                    .connect_timeout(CONNECT_TIMEOUT)
                    .http2_keep_alive_interval(KEEPALIVE)
                    .keep_alive_timeout(KEEPALIVE);
            match tls {
                Some(tls) => endpoint.tls_config(tls.client(server)),
                None => Ok(endpoint),
            }
        };
        Ok(self.stack(endpoint().map_err(|error| Error::Transport(addr.clone(), error))?.connect_lazy()))
    }

    /// A channel to whatever serves the Unix socket at `path`.
    ///
    /// It sends no pings: the kernel tells of a dead peer, and Go's servers hang up on frequent ones.
    pub fn unix_channel(&self, path: &std::path::Path) -> Channel {
        let path = path.to_owned();
        let connect = service_fn(move |_| {
            let path = path.clone();
            async move { UnixStream::connect(path).await.map(TokioIo::new) }
        });
        // The authority must be a host name, whatever the transport.
        let endpoint = Endpoint::from_static("http://localhost").connect_timeout(CONNECT_TIMEOUT);
        self.stack(endpoint.connect_with_connector_lazy(connect))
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

/// Both this client and the server enforce the header.
fn with_deadline(mut request: http::Request<Body>) -> http::Request<Body> {
    if request.extensions().get::<LongLived>().is_none()
        && let Ok(deadline) = format!("{}S", DEADLINE.as_secs()).try_into()
    {
        request.headers_mut().entry("grpc-timeout").or_insert(deadline);
    }
    request
}
