//! The cache: the one picture of the cluster, and the one door through which pods are bound.
//!
//! One task, the [`actor`], owns all [`state`]. Watches, gRPC streams and API writes run around it and talk to
//! it through one bounded channel, so no rule needs a lock and every burst becomes a batch. The [`election`] has a thread
//! and a connection of its own, so that a busy cache keeps its Lease.

mod actor;
mod binder;
mod election;
#[doc(hidden)]
pub mod embedded;
mod evictor;
mod feed;
mod metrics;
mod service;
mod state;
mod status_writer;
mod watches;

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};
use ullage_k8s::KubeArgs;
use ullage_mesh::{Addr, Fatal, Mesh, Services};
use ullage_model::Name;
use ullage_proto::cache::cache_service_server::CacheServiceServer;

pub use crate::state::WhatIf;
use crate::{
    actor::Actor,
    binder::Binder,
    election::{Election, Eligibility, LeaderAddress, LeaseStatus},
    evictor::Evictor,
    feed::Feed,
    metrics::Metrics,
    service::Service,
    state::{Settings, State, Times, handlers},
    status_writer::StatusWriter,
    watches::Watches,
};

const INBOX_LEN: usize = 1024;

/// The cache's flags.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Serve schedulers on this address
    #[arg(long, env = "ULLAGE_LISTEN", value_name = "ADDR")]
    listen: Addr,
    /// Where standbys send schedulers while this cache leads [default: --listen]
    #[arg(long, env = "ULLAGE_ADVERTISE", value_name = "ADDR")]
    advertise: Option<Addr>,
    /// Also serve the state, and no work, in plaintext on this loopback address
    #[arg(long, env = "ULLAGE_READ_LISTEN", value_name = "ADDR")]
    read_listen: Option<Addr>,
    /// The pod that this cache runs in, so that people's commands can forward a port to --read-listen
    #[arg(long, env = "ULLAGE_POD_NAME", value_name = "NAME", requires = "read_listen")]
    pod_name: Option<String>,
    /// Schedule the pods that have this schedulerName (repeatable)
    #[arg(
        long,
        env = "ULLAGE_SCHEDULER_NAME",
        value_name = "NAME",
        default_value = "ullage",
        value_delimiter = ','
    )]
    scheduler_name: Vec<Name>,
    /// How long standbys wait for a silent leader, from 2s to 1h
    #[arg(long, env = "ULLAGE_LEASE_DURATION", value_name = "TIME", default_value = "15s")]
    #[arg(value_parser = |text: &str| whole_seconds(text, 2..=3600))]
    lease_duration: Duration,
    /// How long a part-bound gang has to be completed before it is evicted, from 1s to 1h
    #[arg(long, env = "ULLAGE_PART_BOUND_DEADLINE", value_name = "TIME", default_value = "30s")]
    #[arg(value_parser = |text: &str| whole_seconds(text, 1..=3600))]
    part_bound_deadline: Duration,
    /// How long a gang waits before freed room is kept for it, from 1s to 24h
    #[arg(long, env = "ULLAGE_RESERVE_AFTER", value_name = "TIME", default_value = "1m")]
    #[arg(value_parser = |text: &str| whole_seconds(text, 1..=86_400))]
    reserve_after: Duration,
    /// How long room is kept for such a gang at first, from 1s to 24h
    #[arg(long, env = "ULLAGE_RESERVE_TIME", value_name = "TIME", default_value = "10m")]
    #[arg(value_parser = |text: &str| whole_seconds(text, 1..=86_400))]
    reserve_time: Duration,
    /// How long the rest of a group's minResources is kept if it has no timeout of its own, from 1s to 1h
    #[arg(long, env = "ULLAGE_LATE_MEMBER_TIME", value_name = "TIME", default_value = "2m")]
    #[arg(value_parser = |text: &str| whole_seconds(text, 1..=3600))]
    late_member_time: Duration,
    /// How long room is held for pods whose volumes are being bound or made, from 1s to 1h
    #[arg(long, env = "ULLAGE_VOLUME_TIMEOUT", value_name = "TIME", default_value = "10m")]
    #[arg(value_parser = |text: &str| whole_seconds(text, 1..=3600))]
    volume_timeout: Duration,
    /// How often each watch is reopened, from 1s to 4m. One that has gone silent is noticed 5s after that
    #[arg(long, env = "ULLAGE_WATCH_PERIOD", value_name = "TIME", default_value = "25s")]
    #[arg(value_parser = |text: &str| whole_seconds(text, 1..=240))]
    watch_period: Duration,
    #[command(flatten)]
    kube: KubeArgs,
}

fn whole_seconds(text: &str, range: RangeInclusive<u64>) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let is_usable = range.contains(&duration.as_secs()) && duration.subsec_nanos() == 0;
    let [least, most] =
        [range.start(), range.end()].map(|&seconds| humantime::format_duration(Duration::from_secs(seconds)));
    is_usable.then_some(duration).ok_or_else(|| format!("expected whole seconds, from {least} to {most}"))
}

/// Starts the cache.
pub async fn start(mesh: Mesh, args: Args) -> Result<(), Fatal> {
    let client = args.kube.client().await?;
    let (inbox, inputs) = mpsc::channel(INBOX_LEN);
    let feed = Feed::default();

    let service = |takes_work| {
        let service = Service { mesh: mesh.clone(), inbox: inbox.clone(), feed: feed.clone(), takes_work };
        Services::default().with(CacheServiceServer::new(service))
    };
    let listening = mesh.serve(&args.listen, service(true)).await?;
    let read_listen = match &args.read_listen {
        Some(addr) => Some(mesh.serve_local(addr, service(false)).await?),
        None => None,
    };
    let advertise = args.advertise.unwrap_or(listening);
    if advertise.is_wildcard() {
        tracing::warn!(
            "standbys cannot send schedulers to {advertise}: with several caches, give --advertise"
        );
    }

    let metrics = Arc::new(Metrics::register(&mesh));
    let (publish_status, lease_status) = watch::channel(LeaseStatus::default());
    let binder = Binder::new(client.clone(), lease_status.clone(), inbox.clone(), metrics.clone());
    let status_writer = StatusWriter::new(client.clone(), inbox.clone(), metrics.clone());
    let evictor = Evictor {
        client: client.clone(),
        lease_status: lease_status.clone(),
        inbox: inbox.clone(),
        status_writer: status_writer.clone(),
        metrics: metrics.clone(),
    };
    let eligibility = watch::Sender::new(Eligibility { can_lead: false, as_of: Instant::now() });
    let address = LeaderAddress { advertise, read_listen, pod: args.pod_name };
    // A client's connections run on the runtime that made it.
    let (control, kube) = (mesh.control(), args.kube.clone());
    let lease_client = control.spawn(async move { kube.client().await }).await??;
    let election =
        Election::new(&lease_client, address, args.lease_duration, publish_status, eligibility.subscribe());
    let times = Times {
        repair: args.part_bound_deadline,
        reserve_after: args.reserve_after,
        reserve: args.reserve_time,
        late_members: args.late_member_time,
        volumes: args.volume_timeout,
    };
    let (scheduler_names, namespace) = (args.scheduler_name, client.default_namespace().into());
    let state = State::new(Settings { scheduler_names, namespace, times }, feed, metrics);

    let (binds, reopen_seconds) = (binder.in_flight(), args.watch_period.as_secs() as u32);
    handlers::register_all(&mut Watches {
        mesh: mesh.clone(),
        client,
        inbox,
        lease_status: lease_status.clone(),
        binds,
        reopen_seconds,
    });
    {
        let _entered = control.enter();
        mesh.spawn_draining(election.run(mesh.stopping(), binder.clone()));
    }
    let unlisted = Some(mesh.pending("the first lists of nodes, pods and the other kinds that it watches"));
    mesh.spawn(
        Actor { state, inputs, lease_status, eligibility, binder, evictor, status_writer, unlisted }
            .run(mesh.clone()),
    );
    Ok(())
}
