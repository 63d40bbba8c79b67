//! The reclaimer: works out one node's idle capacity, and offers it as an ordinary reporter plugin.
//!
//! Idle capacity reaches the cluster only through the plugin socket, so a node whose reclaimer has died stops
//! offering it.

mod damper;
mod formula;
mod offer;
mod service;

use std::path::PathBuf;

use tokio::sync::watch;
use ullage_mesh::{Addr, Fatal, Mesh, Role, Services};
use ullage_model::{Name, parse_node_name};
use ullage_proto::{
    informer::informer_service_client::InformerServiceClient,
    plugin::reporter_plugin_server::ReporterPluginServer,
    reclaimer::reclaimer_service_server::ReclaimerServiceServer,
    registration::registration_server::RegistrationServer,
};

use crate::{formula::Thresholds, offer::Offerer, service::Service};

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
    #[command(flatten)]
    thresholds: Thresholds,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Mode {
    /// Offer it. This version does not yet limit reclaimed pods, and warns so
    Enforce,
    /// Only measure it
    Observe,
    /// Offer it without ever touching a cgroup
    Unenforced,
}

/// Starts the reclaimer.
pub async fn start(mesh: Mesh, args: Args) -> Result<(), Fatal> {
    let informer = InformerServiceClient::new(mesh.channel(&args.informer, Role::Informer)?);
    let (publish_report, report) = watch::channel(None);
    let offerer = Offerer::new(&mesh, args.node_name, args.mode, args.thresholds, publish_report);
    let service = Service { mesh: mesh.clone(), offer: offerer.subscribe(), report };

    if args.mode == Mode::Enforce {
        tracing::warn!("this version offers idle capacity but does not throttle or evict reclaimed pods");
    }
    if args.mode != Mode::Observe {
        let socket = Addr::Unix(args.plugin_dir.join(format!("{PLUGIN_NAME}.sock")));
        let plugin = Services::default().with(RegistrationServer::new(service.clone()));
        mesh.serve(&socket, plugin.with(ReporterPluginServer::new(service.clone()))).await?;
    }
    if let Some(addr) = &args.listen {
        mesh.serve(addr, Services::default().with(ReclaimerServiceServer::new(service))).await?;
    }
    mesh.spawn(offerer.run(informer));
    Ok(())
}
