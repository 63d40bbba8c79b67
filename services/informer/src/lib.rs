//! The states informer: everything about one node, over gRPC.

mod host;
mod sampler;
mod service;
mod sources;

use std::path::PathBuf;

use tokio::sync::watch;
use ullage_k8s::KubeArgs;
use ullage_mesh::{Addr, Fatal, Mesh, Services};
use ullage_model::{Name, parse_node_name};
use ullage_proto::informer::informer_service_server::InformerServiceServer;

use crate::{host::Host, sampler::Sampler, service::Service, sources::Sources};

/// The informer's flags.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The name of this machine's Node
    #[arg(long, env = "ULLAGE_NODE_NAME", value_name = "NAME", value_parser = parse_node_name)]
    node_name: Name,
    /// Serve the informer's API on this address
    #[arg(long, env = "ULLAGE_LISTEN", value_name = "ADDR")]
    listen: Addr,
    /// Where the machine's proc and sys directories are
    #[arg(long, env = "ULLAGE_HOST_ROOT", value_name = "DIR", default_value = "/")]
    host_root: PathBuf,
    #[command(flatten)]
    kube: KubeArgs,
}

/// Starts the informer.
pub async fn start(mesh: Mesh, args: Args) -> Result<(), Fatal> {
    let client = args.kube.client().await?;
    let host = Host::new(args.host_root);
    // A wrong --host-root is reported now, and not once a second.
    host.memory()?;

    let sources = Sources::watch(&mesh, &client, &args.node_name);
    let (publish_usage, usage) = watch::channel(None);
    let service = Service { mesh: mesh.clone(), host: host.clone(), sources: sources.clone(), usage };
    mesh.serve(&args.listen, Services::default().with(InformerServiceServer::new(service))).await?;
    let unsampled = mesh.pending("the node, its pods and a first usage sample");
    mesh.spawn(Sampler::new(args.node_name, host).run(sources, publish_usage, unsampled));
    Ok(())
}
