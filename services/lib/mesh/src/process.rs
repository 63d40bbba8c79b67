//! A service's life: start, run, drain, exit.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::Duration,
};

use prometheus_client::registry::{Metric, Registry};
use tokio::{
    runtime::{Builder, Handle},
    signal::unix::{SignalKind, signal},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing_subscriber::filter::Targets;

use crate::{
    Addr, Error, Fatal, Pending, admin, causes, logs,
    observe::{ObserveLayer, Side},
    readiness::Readiness,
    tls::Tls,
    trace,
};

/// Together these keep a shutdown under 5 s, whatever clients and the collector do.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
const RUNTIME_TIMEOUT: Duration = Duration::from_millis(200);

/// The five services, and a scheduler's remote plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Role {
    Informer,
    Reporter,
    Reclaimer,
    Cache,
    Scheduler,
    UnitPlugin,
}

impl Role {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Informer => "informer",
            Self::Reporter => "reporter",
            Self::Reclaimer => "reclaimer",
            Self::Cache => "cache",
            Self::Scheduler => "scheduler",
            Self::UnitPlugin => "unit-plugin",
        }
    }

    /// Tokio's default of a thread for each core would cost every large node memory for nothing. On a small
    /// machine, waking another thread costs the cache more than it gains.
    fn worker_threads(self) -> usize {
        if self == Self::Cache {
            std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 4))
        } else {
            1
        }
    }
}

/// The flags that every service takes.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Common options")]
pub struct MeshArgs {
    /// Serve /healthz, /readyz and /metrics over plain HTTP on this address
    #[arg(long, env = "ULLAGE_ADMIN", value_name = "ADDR")]
    admin: Option<Addr>,
    /// Use mutual TLS for gRPC over TCP, with ca.crt, tls.crt and tls.key from this directory
    #[arg(long, env = "ULLAGE_TLS_DIR", value_name = "DIR")]
    tls_dir: Option<PathBuf>,
    /// How much Ullage logs: error, warn, info or debug
    #[arg(long, env = "ULLAGE_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: tracing::Level,
}

/// A running service's handle on its listeners, channels, metrics, readiness and tasks.
#[derive(Clone)]
pub struct Mesh(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) readiness: Readiness,
    pub(crate) server_layer: ObserveLayer,
    pub(crate) client_layer: ObserveLayer,
    tls: Option<Tls>,
    registry: Mutex<Registry>,
    stop: CancellationToken,
    tasks: TaskTracker,
    failure: OnceLock<Fatal>,
    control: OnceLock<Handle>,
}

impl Mesh {
    pub(crate) fn new(tls: Option<Tls>) -> Self {
        let mut registry = Registry::with_prefix("ullage");
        Self(Arc::new(Shared {
            readiness: Readiness::default(),
            server_layer: ObserveLayer::new(Side::Server, &mut registry),
            client_layer: ObserveLayer::new(Side::Client, &mut registry),
            tls,
            registry: Mutex::new(registry),
            stop: CancellationToken::new(),
            tasks: TaskTracker::new(),
            failure: OnceLock::new(),
            control: OnceLock::new(),
        }))
    }

    /// For a command that only makes calls. With `tls_dir` it uses mutual TLS over TCP.
    pub fn for_calls(tls_dir: Option<&Path>) -> Result<Self, Error> {
        Ok(Self::new(tls_dir.map(Tls::load).transpose()?))
    }

    /// Runs `task` until it ends or the service stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.tasks.spawn(self.0.stop.clone().run_until_cancelled_owned(task));
    }

    /// Runs a task that watches [`stopping`](Self::stopping) itself. Shutdown waits up to 3 s for it.
    pub fn spawn_draining(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.tasks.spawn(task);
    }

    /// Runs `task` on a thread of its own until it ends or the service stops, so that it may compute for long without
    /// holding up any I/O. Shutdown does not wait for it.
    pub fn spawn_thread(
        &self,
        name: &str,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> std::io::Result<()> {
        let (runtime, stopping) = (Handle::current(), self.stopping());
        let until_stopped = async move {
            tokio::select! {
                biased;
                () = stopping => {}
                () = task => {}
            }
        };
        std::thread::Builder::new().name(name.into()).spawn(move || runtime.block_on(until_stopped)).map(drop)
    }

    /// The runtime for probes, signals and whatever else must go on while the service is busy. A cache has a thread for
    /// it. In other services it is the only runtime.
    pub fn control(&self) -> Handle {
        self.0.control.get().cloned().unwrap_or_else(Handle::current)
    }

    /// Completes when the service is told to stop.
    pub fn stopping(&self) -> impl Future<Output = ()> + Send + use<> {
        self.0.stop.clone().cancelled_owned()
    }

    /// Keeps the service from being ready, and names `what` in `/readyz`, until the guard is dropped.
    pub fn pending(&self, what: &'static str) -> Pending {
        self.0.readiness.pending(what)
    }

    /// Adds `metric` to `/metrics` as `ullage_NAME`, and hands it back.
    pub fn metric<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        self.registry().register(name, help, metric.clone());
        metric
    }

    /// Stops the service with an error.
    pub(crate) fn fail(&self, error: Fatal) {
        let _ = self.0.failure.set(error);
        self.0.stop.cancel();
    }

    pub(crate) fn registry(&self) -> MutexGuard<'_, Registry> {
        self.0.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The TLS to use with `addr`, or an error if plaintext would leave this machine.
    pub(crate) fn tls_for(&self, addr: &Addr) -> Result<Option<&Tls>, Error> {
        match (addr, &self.0.tls) {
            (Addr::Tcp(_), Some(tls)) => Ok(Some(tls)),
            _ if addr.is_local() => Ok(None),
            _ => Err(Error::NeedsTls(addr.clone())),
        }
    }

    pub(crate) async fn drain(&self) {
        // Never released: a service that has begun to stop is not ready again.
        std::mem::forget(self.pending("shutdown"));
        self.0.stop.cancel();
        self.0.tasks.close();
        let tasks = self.0.tasks.clone();
        let drained =
            self.control().spawn(async move { tokio::time::timeout(DRAIN_TIMEOUT, tasks.wait()).await });
        if !matches!(drained.await, Ok(Ok(()))) {
            tracing::warn!("cutting off what is still running after {DRAIN_TIMEOUT:?}");
        }
    }
}

/// Runs a service as this process, until SIGTERM, SIGINT or a failure.
///
/// `start` opens the listeners and spawns the tasks, and then returns.
pub fn run(role: Role, args: MeshArgs, start: impl AsyncFnOnce(Mesh) -> Result<(), Fatal>) -> ExitCode {
    // Libraries' failures reach the log through our own errors, with the context that they lack.
    let _ = logs::install(role.name(), Targets::new().with_target("ullage", args.log_level));
    // A service without one of its tasks could look healthy and do nothing. It is safer to restart.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("{panic}");
        std::process::exit(101);
    }));
    match run_to_end(role, args, start) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn run_to_end(
    role: Role,
    args: MeshArgs,
    start: impl AsyncFnOnce(Mesh) -> Result<(), Fatal>,
) -> Result<(), String> {
    let mesh = Mesh::new(args.tls_dir.as_deref().map(Tls::load).transpose().map_err(|error| causes(&error))?);
    let runtime = Builder::new_multi_thread().worker_threads(role.worker_threads()).enable_all().build();
    let cannot_start = |error| format!("cannot start the runtime: {error}");
    let runtime = runtime.map_err(cannot_start)?;
    let mut control = None;
    if role == Role::Cache {
        let built = Builder::new_multi_thread().worker_threads(1).thread_name("control").enable_all().build();
        let _ = mesh.0.control.set(control.insert(built.map_err(cannot_start)?).handle().clone());
    }
    let provider = runtime.block_on(async { trace::install(role.name()) });
    let provider =
        provider.map_err(|error| format!("cannot export traces; check the OTEL_* variables: {error}"))?;

    runtime.block_on(async {
        if let Err(error) = serve(&mesh, args.admin, start).await {
            mesh.fail(error);
        }
        mesh.drain().await;
    });
    // The exporter's connection lives in the runtime, so the runtime must outlast the flush.
    let _ = provider.shutdown_with_timeout(FLUSH_TIMEOUT);
    if let Some(control) = control {
        control.shutdown_background();
    }
    runtime.shutdown_timeout(RUNTIME_TIMEOUT);
    mesh.0.failure.get().map_or(Ok(()), |error| Err(causes(&**error)))
}

async fn serve(
    mesh: &Mesh,
    admin: Option<Addr>,
    start: impl AsyncFnOnce(Mesh) -> Result<(), Fatal>,
) -> Result<(), Fatal> {
    if let Some(tls) = mesh.0.tls.clone() {
        let help = "When this service's certificate expires, in Unix time";
        mesh.spawn(tls.watch_expiry(mesh.metric("tls_expiry_timestamp_seconds", help, Default::default())));
    }
    let (mut terminate, mut interrupt) = {
        let control = mesh.control();
        let _entered = control.enter();
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?)
    };
    let running = async {
        let starting = mesh.pending("start-up");
        if let Some(admin) = admin {
            let own = mesh.clone();
            mesh.control().spawn(async move { admin::serve(&own, &admin).await }).await??;
        }
        start(mesh.clone()).await?;
        drop(starting);
        tracing::info!(version = env!("CARGO_PKG_VERSION"), "started");
        mesh.stopping().await;
        Ok(())
    };
    tokio::select! {
        result = running => return result,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Write},
        os::unix::net::UnixStream,
        sync::{Barrier, mpsc},
    };

    use super::*;

    /// Runs a service that `start` makes block so many threads, and probes and stops it meanwhile.
    fn probe_while_busy(role: Role, threads: usize, start: fn(&Mesh, Arc<Barrier>)) {
        let (directory, (sender, started)) = (tempfile::tempdir().unwrap(), mpsc::channel());
        let (socket, barrier) = (directory.path().join("admin"), Arc::new(Barrier::new(threads + 1)));
        let args = MeshArgs {
            admin: Some(Addr::Unix(socket.clone())),
            tls_dir: None,
            log_level: tracing::Level::INFO,
        };
        let shared = barrier.clone();
        let service = std::thread::spawn(move || {
            run_to_end(role, args, async |mesh| {
                (0..threads).for_each(|_| start(&mesh, shared.clone()));
                Ok(sender.send(mesh).or(Err("the test has ended"))?)
            })
        });
        let mesh = started.recv().unwrap();
        barrier.wait();
        let (mut stream, mut answer) = (UnixStream::connect(socket).unwrap(), String::new());
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        mesh.0.stop.cancel();
        assert_eq!((answer.ends_with("ok\n"), service.join().unwrap()), (true, Ok(())));
        barrier.wait();
    }

    async fn block(barrier: Arc<Barrier>) {
        barrier.wait();
        barrier.wait();
    }

    #[test]
    fn a_scheduler_answers_probes_and_stops_while_it_is_deciding() {
        probe_while_busy(Role::Scheduler, 1, |mesh, barrier| {
            mesh.spawn_thread("busy", block(barrier)).unwrap()
        });
    }

    #[test]
    fn a_cache_answers_probes_and_stops_while_all_its_workers_are_busy() {
        probe_while_busy(Role::Cache, Role::Cache.worker_threads(), |_, barrier| {
            _ = tokio::spawn(block(barrier))
        });
    }
}
