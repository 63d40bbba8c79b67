//! The reclaimer: reports one node's idle capacity as reclaimed resources, and limits and evicts the pods that use
//! them. The amount that it reports is its "offer".
//!
//! ```text
//! sample ──▶ delay ──▶ throttle ──▶ limiter ──▶ cgroup
//!    ├─────▶ thrashing, cpu_quota ────┘           ▲
//!    ├─────▶ page_cache ──────────────────────────┘
//!    ├─────▶ memory_pressure ──▶ evictor
//!    └─────▶ idle ──▶ stabilizer ──▶ publisher
//! ```
//!
//! The reclaimer is an ordinary reporter plugin. Idle capacity reaches the cluster only through its socket, so a node
//! whose reclaimer has died stops offering any.

mod burstable;
mod cgroup;
mod controller;
mod cpu_quota;
mod delay;
mod enforcer;
mod events;
mod evictor;
#[cfg(test)]
mod fixtures;
mod idle;
mod limiter;
mod memory_pressure;
mod page_cache;
mod protection;
mod publisher;
mod savings;
mod service;
mod settings;
mod stabilizer;
mod thrashing;
mod throttle;
mod usage;

use std::{path::PathBuf, time::Duration};

use ullage_k8s::KubeArgs;
use ullage_mesh::{Addr, Fatal, Mesh, Role, Services};
use ullage_model::{Name, parse_node_name};
use ullage_proto::{
    informer::informer_service_client::InformerServiceClient,
    plugin::reporter_plugin_server::ReporterPluginServer,
    reclaimer::reclaimer_service_server::ReclaimerServiceServer,
    registration::registration_server::RegistrationServer,
};

use crate::{controller::Controller, enforcer::Enforcer, publisher::Publisher, settings::Flags};

const PLUGIN_NAME: &str = "ullage-reclaimer";

/// The reclaimer's flags.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The name of this machine's Node
    #[arg(long, env = "ULLAGE_NODE_NAME", value_name = "NAME", value_parser = parse_node_name)]
    node_name: Name,
    /// The informer's address
    #[arg(long, env = "ULLAGE_INFORMER", value_name = "ADDR")]
    informer: Addr,
    /// The reporter's plugin directory
    #[arg(long, env = "ULLAGE_PLUGIN_DIR", value_name = "DIR")]
    plugin_dir: PathBuf,
    /// Serve the offer and its terms on this address
    #[arg(long, env = "ULLAGE_LISTEN", value_name = "ADDR")]
    listen: Option<Addr>,
    /// What to do with idle capacity
    #[arg(long, env = "ULLAGE_MODE", value_enum, default_value_t = Mode::Enforce)]
    mode: Mode,
    /// The offer grows to what has been idle for this long, and no more often. Up to 1h
    #[arg(long, env = "ULLAGE_GROWTH_WINDOW", value_name = "TIME", default_value = "60s", value_parser = window)]
    growth_window: Duration,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    kube: KubeArgs,
}

fn window(text: &str) -> Result<Duration, Fatal> {
    let window = humantime::parse_duration(text)?;
    if window.as_secs() > 3600 {
        return Err("it must be at most 1h".into());
    }
    Ok(window)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Mode {
    /// Offer it, and limit and evict reclaimed pods
    Enforce,
    /// Only measure it
    Observe,
    /// Offer it without ever touching a cgroup
    Unenforced,
}

/// Starts the reclaimer.
pub async fn start(mesh: Mesh, args: Args) -> Result<(), Fatal> {
    let informer = InformerServiceClient::new(mesh.channel(&args.informer, Role::Informer)?);
    args.flags.check()?;
    let enforcer = match args.mode {
        Mode::Enforce => Some(Enforcer::new(&mesh, args.kube.client().await?, args.node_name.clone())),
        Mode::Observe | Mode::Unenforced => None,
    };
    let (publisher, service) = Publisher::new(&mesh);
    let controller = Controller::new(&mesh, args.clone(), publisher, enforcer);

    if args.mode != Mode::Observe {
        let socket = Addr::Unix(args.plugin_dir.join(format!("{PLUGIN_NAME}.sock")));
        let plugin = Services::default().with(RegistrationServer::new(service.clone()));
        mesh.serve(&socket, plugin.with(ReporterPluginServer::new(service.clone()))).await?;
    }
    if let Some(addr) = &args.listen {
        mesh.serve(addr, Services::default().with(ReclaimerServiceServer::new(service))).await?;
    }
    mesh.spawn(controller.run(informer));
    Ok(())
}
