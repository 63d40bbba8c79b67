//! gRPC servers: the tower stack, health and reflection.

use std::{convert::Infallible, io};

use futures::{Stream, StreamExt, stream::BoxStream};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::watch,
};
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tonic::{
    Status,
    body::Body,
    server::NamedService,
    service::Routes,
    transport::{
        Server,
        server::{Connected, TcpIncoming},
    },
};
use tonic_health::ServingStatus;
use tower::{Service, ServiceBuilder, limit::GlobalConcurrencyLimitLayer};

use crate::{
    Addr, Error, causes,
    limits::{DEADLINE, KEEPALIVE, MAX_CALLS_IN_FLIGHT},
    listen::Listener,
    observe::ObserveLayer,
    readiness::Readiness,
    tasks::Tasks,
    tls::Tls,
};

const MAX_STREAMS_PER_CONNECTION: u32 = 1024;

/// The responses of a streaming call.
pub type ResponseStream<T> = BoxStream<'static, Result<T, Status>>;

/// Each value of `latest` once there is one. A slow reader skips to the newest, and so costs no memory.
pub fn latest_values<T: Clone + Send + Sync + 'static>(
    latest: watch::Receiver<Option<T>>,
) -> impl Stream<Item = Result<T, Status>> {
    WatchStream::new(latest).filter_map(|value| async { value.map(Ok) })
}

/// The gRPC services of one listener.
#[derive(Default)]
pub struct Services {
    routes: Routes,
    names: Vec<&'static str>,
}

impl Services {
    /// Adds a generated server.
    pub fn with<S>(mut self, server: S) -> Self
    where
        S: NamedService + Clone + Send + Sync + 'static,
        S: Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible, Future: Send>,
    {
        self.names.push(S::NAME);
        Self { routes: self.routes.add_service(server), ..self }
    }
}

/// Starts a service's gRPC servers, which share its metrics, readiness and shutdown.
#[derive(Clone)]
pub(crate) struct Servers {
    observe: ObserveLayer,
    readiness: Readiness,
    tasks: Tasks,
}

impl Servers {
    pub(crate) fn new(observe: ObserveLayer, readiness: Readiness, tasks: Tasks) -> Self {
        Self { observe, readiness, tasks }
    }

    /// Returns the address that was bound.
    pub(crate) async fn start(
        &self,
        tls: Option<Tls>,
        addr: &Addr,
        services: Services,
    ) -> Result<Addr, Error> {
        let routes = self.with_health_and_reflection(services).await?;
        let (listener, bound) = Listener::bind(addr).await?;
        tracing::info!(address = %bound, "serving gRPC");
        match listener {
            Listener::Tcp(listener) => {
                let server = Server::builder().http2_keepalive_interval(Some(KEEPALIVE));
                let server = server.http2_keepalive_timeout(Some(KEEPALIVE));
                let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
                match tls {
                    Some(tls) => {
                        self.tasks.spawn_draining(self.clone().accept(server, routes, tls.accept(incoming)))
                    }
                    None => self.tasks.spawn_draining(self.clone().accept(server, routes, incoming)),
                }
            }
            Listener::Unix(listener, file) => {
                let serving =
                    self.clone().accept(Server::builder(), routes, UnixListenerStream::new(listener));
                self.tasks.spawn_draining(async move {
                    let _file = file;
                    serving.await;
                });
            }
        }
        Ok(bound)
    }

    async fn accept<Io>(self, server: Server, routes: Routes, incoming: impl Stream<Item = io::Result<Io>>)
    where
        Io: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static,
    {
        let stack = ServiceBuilder::new()
            .layer(self.observe.clone())
            .load_shed()
            .layer(GlobalConcurrencyLimitLayer::new(MAX_CALLS_IN_FLIGHT));
        let mut server =
            server.timeout(DEADLINE).max_concurrent_streams(MAX_STREAMS_PER_CONNECTION).layer(stack);
        if let Err(error) =
            server.add_routes(routes).serve_with_incoming_shutdown(incoming, self.tasks.stopping()).await
        {
            self.tasks.fail(format!("a gRPC server stopped: {}", causes(&error)).into());
        }
    }

    /// Health follows readiness, and reflection lists only what this listener serves.
    async fn with_health_and_reflection(&self, services: Services) -> Result<Routes, Error> {
        let Services { routes, names } = services;
        let reflection = || {
            let builder = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(ullage_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .with_service_name(tonic_health::pb::health_server::SERVICE_NAME);
            names.iter().fold(builder, |builder, &name| builder.with_service_name(name))
        };
        let (health, health_service) = tonic_health::server::health_reporter();
        let routes = routes.add_service(health_service);
        let routes = routes.add_service(reflection().build_v1()?).add_service(reflection().build_v1alpha()?);

        let publish = async move |ready| {
            let status = if ready { ServingStatus::Serving } else { ServingStatus::NotServing };
            for name in names.iter().chain([&""]) {
                health.set_service_status(name, status).await;
            }
        };
        let mut pending = self.readiness.subscribe();
        let ready = pending.borrow_and_update().is_empty();
        publish(ready).await;
        tokio::spawn(async move {
            while pending.changed().await.is_ok() {
                let ready = pending.borrow_and_update().is_empty();
                publish(ready).await;
            }
        });
        Ok(routes)
    }
}
