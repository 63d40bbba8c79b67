//! The handle through which a service uses everything in this crate.

use std::{
    io,
    path::Path,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::{Stream, StreamExt};
use prometheus_client::registry::{Metric, Registry};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    runtime::Handle,
};
use tonic::{Response, Status};

use crate::{
    Addr, Channel, Error, Pending, ResponseStream, Role, Services,
    client::Clients,
    observe::{ObserveLayer, Side},
    readiness::Readiness,
    server::Servers,
    tasks::Tasks,
    tls::Tls,
};

const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
const COALESCING_SLEEP: Duration = Duration::from_millis(2);

/// A running service's handle on its listeners, channels, metrics, readiness and tasks.
#[derive(Clone)]
pub struct Mesh(Arc<Shared>);

struct Shared {
    readiness: Readiness,
    tasks: Tasks,
    servers: Servers,
    clients: Clients,
    tls: Option<Tls>,
    registry: Mutex<Registry>,
    /// `None` if the service has only one runtime.
    control: Option<Handle>,
    is_coalescing: AtomicBool,
}

impl Mesh {
    pub(crate) fn new(tls: Option<Tls>, control: Option<Handle>) -> Self {
        let mut registry = Registry::with_prefix("ullage");
        let readiness = Readiness::default();
        let tasks = Tasks::default();
        let server_layer = ObserveLayer::new(Side::Server, &mut registry);
        let servers = Servers::new(server_layer, readiness.clone(), tasks.clone());
        let clients = Clients::new(ObserveLayer::new(Side::Client, &mut registry));
        Self(Arc::new(Shared {
            readiness,
            tasks,
            servers,
            clients,
            tls,
            registry: Mutex::new(registry),
            control,
            is_coalescing: AtomicBool::new(false),
        }))
    }

    /// A handle for a command that only makes calls. With `tls_dir` it uses mutual TLS over TCP.
    pub fn for_calls(tls_dir: Option<&Path>) -> Result<Self, Error> {
        Ok(Self::new(tls_dir.map(Tls::load).transpose()?, None))
    }

    /// Runs `task` until it ends or the service stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.tasks.spawn(task);
    }

    /// Runs a task that watches [`stopping`](Self::stopping) itself. Shutdown waits up to 3 s for it.
    pub fn spawn_draining(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.tasks.spawn_draining(task);
    }

    /// Runs `task` on a thread of its own until it ends or the service stops, so that a long computation
    /// delays no I/O. Shutdown does not wait for the thread.
    pub fn spawn_thread(
        &self,
        name: &str,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<()> {
        let runtime = Handle::current();
        let stopping = self.stopping();
        let until_stopped = async move {
            tokio::select! {
                biased;
                () = stopping => {}
                () = task => {}
            }
        };
        std::thread::Builder::new().name(name.into()).spawn(move || runtime.block_on(until_stopped))?;
        Ok(())
    }

    /// The runtime for probes, signals and whatever else must go on while the service is busy. The cache has a
    /// separate runtime for this. Other services have only one.
    pub fn control(&self) -> Handle {
        self.0.control.clone().unwrap_or_else(Handle::current)
    }

    /// Completes when the service is told to stop.
    pub fn stopping(&self) -> impl Future<Output = ()> + Send + use<> {
        self.0.tasks.stopping()
    }

    /// Keeps the service from being ready, and names `what` in `/readyz`, until the guard is dropped.
    pub fn pending(&self, what: &'static str) -> Pending {
        self.0.readiness.pending(what)
    }

    /// Adds `metric` to `/metrics` as `ullage_NAME`, and returns it.
    pub fn metric<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        self.registry().register(name, help, metric.clone());
        metric
    }

    /// Serves `services` on `addr` until shutdown, and returns the address that was bound.
    ///
    /// TCP uses mutual TLS if `--tls-dir` was given, and must otherwise be on loopback.
    pub async fn serve(&self, addr: &Addr, services: Services) -> Result<Addr, Error> {
        self.0.servers.start(self.tls_for(addr)?, addr, services).await
    }

    /// As [`serve`](Self::serve), but always in plaintext, and so only on this machine.
    pub async fn serve_local(&self, addr: &Addr, services: Services) -> Result<Addr, Error> {
        if !addr.is_local() {
            return Err(Error::NotLocal(addr.clone()));
        }
        self.0.servers.start(None, addr, services).await
    }

    /// Answers a streaming call. The stream ends at shutdown, which would otherwise wait for it.
    pub fn respond<T: Send + 'static>(
        &self,
        responses: impl Stream<Item = Result<T, Status>> + Send + 'static,
    ) -> Response<ResponseStream<T>> {
        Response::new(responses.take_until(self.stopping()).boxed())
    }

    /// A channel to the `server` at `addr`. It connects on first use, so services can start in any order.
    pub fn channel(&self, addr: &Addr, server: Role) -> Result<Channel, Error> {
        match addr {
            Addr::Unix(path) => Ok(self.unix_channel(path)),
            Addr::Tcp(authority) => {
                let channel = self.0.clients.tcp(authority, self.tls_for(addr)?, server);
                channel.map_err(|error| Error::Transport(addr.clone(), error))
            }
        }
    }

    /// A channel to whatever serves the Unix socket at `path`.
    ///
    /// The channel sends no pings: the kernel reports a dead peer, and Go's servers hang up on frequent pings.
    pub fn unix_channel(&self, path: &Path) -> Channel {
        self.0.clients.unix(path)
    }

    /// A channel over the streams that `open` makes, such as forwarded ports.
    pub fn tunnel<Io, Opening>(&self, open: impl Fn() -> Opening + Send + 'static) -> Channel
    where
        Io: AsyncRead + AsyncWrite + Send + Unpin + 'static,
        Opening: Future<Output = io::Result<Io>> + Send + 'static,
    {
        self.0.clients.tunnel(open)
    }

    /// While this is on, a worker that runs out of work sleeps for 2 ms before it polls for I/O. Turn it on only under
    /// a backlog of requests, where the delay is not noticed and waking for each reply costs a tenth of the CPU.
    pub fn coalesce_wakeups(&self, is_on: bool) {
        self.0.is_coalescing.store(is_on, Ordering::Relaxed);
    }

    /// Called by a worker that is about to park.
    pub(crate) fn sleep_if_coalescing(&self) {
        if self.0.is_coalescing.load(Ordering::Relaxed) {
            std::thread::sleep(COALESCING_SLEEP);
        }
    }

    pub(crate) fn tasks(&self) -> &Tasks {
        &self.0.tasks
    }

    pub(crate) fn readiness(&self) -> &Readiness {
        &self.0.readiness
    }

    pub(crate) fn tls(&self) -> Option<&Tls> {
        self.0.tls.as_ref()
    }

    pub(crate) fn registry(&self) -> MutexGuard<'_, Registry> {
        self.0.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Stops the service, and waits a bounded time for its tasks.
    pub(crate) async fn drain(&self) {
        // Never released: a service that has begun to stop is not ready again.
        std::mem::forget(self.pending("shutdown"));
        self.0.tasks.stop();
        let joined = self.0.tasks.clone().join();
        let drained = self.control().spawn(async move { tokio::time::timeout(DRAIN_TIMEOUT, joined).await });
        if !matches!(drained.await, Ok(Ok(()))) {
            tracing::warn!("cutting off what is still running after {DRAIN_TIMEOUT:?}");
        }
    }

    /// The TLS to use with `addr`, or an error if plaintext would leave this machine.
    fn tls_for(&self, addr: &Addr) -> Result<Option<Tls>, Error> {
        match (addr, &self.0.tls) {
            (Addr::Tcp(_), Some(tls)) => Ok(Some(tls.clone())),
            _ if addr.is_local() => Ok(None),
            _ => Err(Error::NeedsTls(addr.clone())),
        }
    }
}
