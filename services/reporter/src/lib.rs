//! The reporter manager: publishes what one node's plugins report.
//!
//! Each plugin has a task of its own, which puts what it hears on the [`board`]. One writer merges the board
//! and writes the node's CustomNodeResource. The board remembers who said what, so one plugin's fault or
//! departure touches only its own fields.

mod board;
mod checkpoint;
mod discovery;
mod fields;
mod plugin;
mod publisher;
mod service;
mod system;

use std::{fs, path::PathBuf, time::Duration};

use ullage_k8s::KubeArgs;
use ullage_mesh::{Addr, Fatal, Mesh, Role, Services};
use ullage_model::{Name, parse_node_name};
use ullage_proto::{
    informer::informer_service_client::InformerServiceClient,
    reporter::reporter_service_server::ReporterServiceServer,
};

use crate::{board::Board, checkpoint::Checkpoint, publisher::Publisher, service::Service};

/// The reporter's flags.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The name of this machine's Node
    #[arg(long, env = "ULLAGE_NODE_NAME", value_name = "NAME", value_parser = parse_node_name)]
    node_name: Name,
    /// Where plugins put their sockets
    #[arg(long, env = "ULLAGE_PLUGIN_DIR", value_name = "DIR")]
    plugin_dir: PathBuf,
    /// Where the last reports are kept over a restart
    #[arg(long, env = "ULLAGE_STATE_DIR", value_name = "DIR")]
    state_dir: PathBuf,
    /// The informer's address. With it, the machine's properties are reported too
    #[arg(long, env = "ULLAGE_INFORMER", value_name = "ADDR")]
    informer: Option<Addr>,
    /// Serve the list of plugins on this address
    #[arg(long, env = "ULLAGE_LISTEN", value_name = "ADDR")]
    listen: Option<Addr>,
    /// How long the report of a plugin that is gone or failing still stands
    #[arg(long, env = "ULLAGE_PLUGIN_GRACE", value_name = "TIME", default_value = "60s")]
    #[arg(value_parser = humantime::parse_duration)]
    plugin_grace: Duration,
    #[command(flatten)]
    kube: KubeArgs,
}

/// Starts the reporter.
pub async fn start(mesh: Mesh, args: Args) -> Result<(), Fatal> {
    let client = args.kube.client().await?;
    for dir in [&args.plugin_dir, &args.state_dir] {
        fs::create_dir_all(dir)
            .map_err(|error| format!("cannot create the directory {}: {error}", dir.display()))?;
    }
    let checkpoint = Checkpoint::open(&args.state_dir);
    let board = Board::new(args.plugin_grace, checkpoint.reports().clone());

    if let Some(addr) = &args.listen {
        mesh.serve(addr, Services::default().with(ReporterServiceServer::new(Service(board.clone()))))
            .await?;
    }
    if let Some(addr) = &args.informer {
        mesh.spawn(system::report(
            InformerServiceClient::new(mesh.channel(addr, Role::Informer)?),
            board.clone(),
        ));
    }
    mesh.spawn(discovery::run(mesh.clone(), args.plugin_dir, board.clone()));
    mesh.spawn(checkpoint.follow(board.clone()));
    mesh.spawn_draining(Publisher::new(&mesh, &client, args.node_name, board).run(mesh.stopping()));
    Ok(())
}
