//! The cache: the one picture of the cluster, and the one door through which pods are bound.
//!
//! One task, the [`actor`], owns all [`state`]. Watches, gRPC streams and API writes run around it and talk to
//! it through one bounded channel, so no rule needs a lock and every burst becomes a batch.

mod actor;
mod binder;
mod election;
mod feed;
mod metrics;
mod notifier;
mod service;
mod state;
mod watches;

use std::time::Duration;

use tokio::sync::{mpsc, watch};
use ullage_k8s::KubeArgs;
use ullage_mesh::{Addr, Fatal, Mesh, Services};
use ullage_model::Name;
use ullage_proto::cache::cache_service_server::CacheServiceServer;

use crate::{
    actor::Actor,
    binder::Binder,
    election::{Election, Standing},
    feed::Feed,
    metrics::Metrics,
    notifier::Notifier,
    service::Service,
    state::State,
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
    #[arg(value_parser = election::parse_duration)]
    lease_duration: Duration,
    #[command(flatten)]
    kube: KubeArgs,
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
    if let Some(addr) = &args.read_listen {
        mesh.serve_local(addr, service(false)).await?;
    }
    let advertise = args.advertise.unwrap_or(listening);
    if advertise.is_wildcard() {
        tracing::warn!(
            "standbys cannot send schedulers to {advertise}: with several caches, give --advertise"
        );
    }

    let metrics = Metrics::register(&mesh);
    let (publish_standing, standing) = watch::channel(Standing::default());
    let binder = Binder::new(client.clone(), standing.clone(), inbox.clone(), metrics.clone());
    let notifier = Notifier::new(client.clone(), inbox.clone(), metrics.clone());
    let election = Election::new(&client, advertise, args.lease_duration, publish_standing);
    let state = State::new(args.scheduler_name, client.default_namespace().into(), feed, metrics);

    watches::spawn(&mesh, &client, &inbox, standing.clone());
    mesh.spawn_draining(election.run(mesh.stopping(), binder.drained()));
    let unlisted = Some(mesh.pending("the first lists of nodes, pods, reports and leases"));
    mesh.spawn(Actor { state, inputs, standing, binder, notifier, unlisted }.run());
    Ok(())
}
