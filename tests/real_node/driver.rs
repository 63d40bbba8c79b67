//! A small DRA driver. It shows a container each of its GPUs as `/dev/NAME`, and a share's size as `GPU_MEMORY`.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use kube::{Api, Client, api::DynamicObject};
use serde_json::{Value, json};
use tokio::{net::UnixListener, sync::OnceCell, task::JoinSet};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status, transport::Server};
use ullage_proto::{
    dra::{
        Claim, Device, NodePrepareResourcesRequest, NodePrepareResourcesResponse,
        NodeUnprepareResourcesRequest, NodeUnprepareResourcesResponse, PreparedClaim, UnpreparedClaim,
        dra_plugin_server::{DraPlugin, DraPluginServer},
    },
    registration::{
        InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
        registration_server::{Registration, RegistrationServer},
    },
};

use crate::harness::{devices::*, *};

pub(super) const DRIVER: &str = "gpu.example.com";
const CDI_KIND: &str = "example.com/gpu";
/// The kubelet sends this path, with its slashes escaped, as the authority. Our HTTP library takes escapes only before an `@`.
const SOCKET: &str = "/var/lib/kubelet/plugins_registry/gpu@driver.sock";
const CDI_SPECS: &str = "/run/cdi";

type Reply<T> = Result<Response<T>, Status>;

/// It serves until it is dropped.
pub(super) struct Driver {
    _server: JoinSet<Result<(), tonic::transport::Error>>,
}

struct Plugin {
    client: Client,
    verdict: OnceCell<RegistrationStatus>,
}

impl Driver {
    /// Registers with the kubelet, and then publishes `devices`: a kubelet deletes the slices of a driver that it
    /// does not know.
    pub(super) async fn start(cluster: &Cluster, devices: Value) -> Result<Self> {
        ensure!(
            ullage_sandbox::real_node::is_isolated(),
            "the driver must not reach the machine's own kubelet"
        );
        fs::create_dir_all(CDI_SPECS)?;
        let plugin = Arc::new(Plugin { client: cluster.sandbox.client(), verdict: OnceCell::new() });
        let mut server = JoinSet::new();
        server.spawn(
            Server::builder()
                .add_service(RegistrationServer::from_arc(plugin.clone()))
                .add_service(DraPluginServer::from_arc(plugin.clone()))
                .serve_with_incoming(UnixListenerStream::new(UnixListener::bind(SOCKET)?)),
        );
        let verdict = eventually("the kubelet's verdict", async || Ok(plugin.verdict.get().cloned())).await?;
        ensure!(verdict.plugin_registered, "the kubelet refused the driver: {}", verdict.error);
        cluster.publish(DRIVER, NODE, devices).await?;
        Ok(Self { _server: server })
    }

    pub(super) fn prepared_claims(&self) -> Result<usize> {
        Ok(fs::read_dir(CDI_SPECS)?.count())
    }
}

fn spec_path(claim: &Claim) -> PathBuf {
    Path::new(CDI_SPECS).join(format!("{}.json", claim.uid))
}

impl Plugin {
    /// Writes a CDI spec with one entry for each of the claim's results.
    async fn prepare(&self, claim: &Claim) -> Result<Vec<Device>> {
        let claims = Api::<DynamicObject>::namespaced_with(
            self.client.clone(),
            &claim.namespace,
            &resource("ResourceClaim"),
        );
        let stored = json!(claims.get(&claim.name).await?);
        ensure!(stored["metadata"]["uid"] == claim.uid, "the claim was replaced");
        let (mut entries, mut devices) = (Vec::new(), Vec::new());
        for (index, result) in results(&stored).iter().enumerate() {
            let [request, pool, device] =
                ["request", "pool", "device"].map(|key| text(&result[key]).to_owned());
            ensure!(result["driver"] == DRIVER && pool == NODE, "not a device of this node: {result}");
            let name = format!("{}-{index}", claim.uid);
            let memory = result["consumedCapacity"]["memory"].as_str().unwrap_or("all");
            let node = json!({"path": format!("/dev/{device}"), "hostPath": "/dev/zero"});
            let edits = json!({"deviceNodes": [node], "env": [format!("GPU_MEMORY={memory}")]});
            entries.push(json!({"name": name, "containerEdits": edits}));
            devices.push(Device {
                request_names: vec![request],
                pool_name: pool,
                device_name: device,
                cdi_device_ids: vec![format!("{CDI_KIND}={name}")],
            });
        }
        // containerd ignores other extensions, so it never reads half of a spec.
        let draft = spec_path(claim).with_extension("draft");
        fs::write(&draft, json!({"cdiVersion": "0.6.0", "kind": CDI_KIND, "devices": entries}).to_string())?;
        fs::rename(draft, spec_path(claim))?;
        Ok(devices)
    }
}

#[tonic::async_trait]
impl Registration for Plugin {
    async fn get_info(&self, _: Request<InfoRequest>) -> Reply<PluginInfo> {
        Ok(Response::new(PluginInfo {
            r#type: "DRAPlugin".into(),
            name: DRIVER.into(),
            endpoint: SOCKET.into(),
            supported_versions: vec!["v1.DRAPlugin".into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        status: Request<RegistrationStatus>,
    ) -> Reply<RegistrationStatusResponse> {
        // The first verdict is the one that counts.
        let _ = self.verdict.set(status.into_inner());
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}

#[tonic::async_trait]
impl DraPlugin for Plugin {
    async fn node_prepare_resources(
        &self,
        request: Request<NodePrepareResourcesRequest>,
    ) -> Reply<NodePrepareResourcesResponse> {
        let mut response = NodePrepareResourcesResponse::default();
        for claim in request.into_inner().claims {
            let outcome = match self.prepare(&claim).await {
                Ok(devices) => PreparedClaim { devices, error: String::new() },
                Err(error) => PreparedClaim { devices: Vec::new(), error: format!("{error:#}") },
            };
            response.claims.insert(claim.uid, outcome);
        }
        Ok(Response::new(response))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<NodeUnprepareResourcesRequest>,
    ) -> Reply<NodeUnprepareResourcesResponse> {
        let unprepare = |claim: Claim| {
            // The kubelet may ask twice.
            let error = fs::remove_file(spec_path(&claim))
                .err()
                .filter(|it| it.kind() != std::io::ErrorKind::NotFound);
            (claim.uid, UnpreparedClaim { error: error.map(|it| it.to_string()).unwrap_or_default() })
        };
        let claims = request.into_inner().claims.into_iter().map(unprepare).collect();
        Ok(Response::new(NodeUnprepareResourcesResponse { claims }))
    }
}
