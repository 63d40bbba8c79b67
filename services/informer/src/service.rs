//! The gRPC API.

use std::sync::Arc;

use tokio::{sync::watch, time::timeout};
use tonic::{Request, Response, Status};
use ullage_mesh::{Mesh, ResponseStream, latest_values};
use ullage_proto::informer::{informer_service_server::InformerService, *};

use crate::{
    health::FIRST_READ_TIMEOUT,
    sampler::Usage,
    snapshot::{Snapshot, Snapshots},
    sources::Claims,
    subscribers::Subscribers,
};

const MAX_USAGE_STREAMS: usize = 64;

type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub(crate) struct Service {
    pub(crate) mesh: Mesh,
    pub(crate) snapshots: Snapshots,
    pub(crate) claims: watch::Receiver<Claims>,
    pub(crate) usage: Usage,
    pub(crate) subscribers: Subscribers,
}

impl Service {
    pub(crate) fn health(&self) -> HasSyncedResponse {
        let snapshot = self.snapshots.borrow().clone();
        let sources = [
            &snapshot.node.health,
            &snapshot.pods.health,
            &snapshot.node_slo.health,
            &self.claims.borrow().health(),
            &snapshot.topology.health,
            &self.usage.health.borrow(),
            &snapshot.layout.health,
            &snapshot.pod_resources,
            &snapshot.kubelet_config,
        ]
        .map(|health| health.describe());
        let synced = sources.iter().all(|source| source.synced || source.needs_kubelet);
        HasSyncedResponse { synced, sources: sources.into() }
    }

    /// The current snapshot, once the sources that a call needs have been read, have failed or have timed out.
    async fn snapshot(&self, is_done_waiting: impl Fn(&Snapshot) -> bool) -> Arc<Snapshot> {
        let _ = self.snapshots.clone().wait_for(|snapshot| is_done_waiting(snapshot)).await;
        self.snapshots.borrow().clone()
    }
}

#[tonic::async_trait]
impl InformerService for Service {
    type WatchStream = ResponseStream<WatchResponse>;
    type WatchUsageStream = ResponseStream<WatchUsageResponse>;

    async fn has_synced(&self, _: Request<HasSyncedRequest>) -> Reply<HasSyncedResponse> {
        Ok(Response::new(self.health()))
    }

    async fn get_node(&self, _: Request<GetNodeRequest>) -> Reply<GetNodeResponse> {
        let snapshot = self.snapshot(|snapshot| snapshot.node.health.is_done_waiting()).await;
        let source = Some(snapshot.node.health.require()?);
        let node =
            snapshot.node.value.clone().ok_or_else(|| Status::not_found("no Node has this node's name"))?;
        Ok(Response::new(GetNodeResponse {
            node: Some(node),
            source,
            load: self.usage.load.borrow().clone(),
        }))
    }

    async fn get_node_slo(&self, _: Request<GetNodeSloRequest>) -> Reply<GetNodeSloResponse> {
        let snapshot = self.snapshot(|snapshot| snapshot.node_slo.health.is_done_waiting()).await;
        let source = Some(snapshot.node_slo.health.require()?);
        Ok(Response::new(GetNodeSloResponse { node_slo: Some(snapshot.node_slo.value.clone()), source }))
    }

    async fn get_all_pods(&self, _: Request<GetAllPodsRequest>) -> Reply<GetAllPodsResponse> {
        let snapshot = self.snapshot(|snapshot| snapshot.pods.health.is_done_waiting()).await;
        let source = Some(snapshot.pods.health.require()?);
        let cgroups = snapshot.layout.value.clone();
        Ok(Response::new(GetAllPodsResponse { pods: snapshot.pods.value.clone(), source, cgroups }))
    }

    async fn get_node_topo(&self, _: Request<GetNodeTopoRequest>) -> Reply<GetNodeTopoResponse> {
        let snapshot = self.snapshot(Snapshot::is_topology_done_waiting).await;
        let sources = vec![
            snapshot.topology.health.require()?,
            snapshot.pod_resources.describe(),
            snapshot.kubelet_config.describe(),
        ];
        Ok(Response::new(GetNodeTopoResponse { topology: Some(snapshot.topology.value.clone()), sources }))
    }

    async fn get_volume_name(&self, request: Request<GetVolumeNameRequest>) -> Reply<GetVolumeNameResponse> {
        let GetVolumeNameRequest { namespace, claim } = request.into_inner();
        if namespace.is_empty() {
            return Err(Status::invalid_argument("the namespace is required"));
        }
        if claim.is_empty() {
            return Err(Status::invalid_argument("the claim is required"));
        }
        let mut claims = self.claims.clone();
        let _ = timeout(
            FIRST_READ_TIMEOUT,
            claims.wait_for(|claims| claims.volume(&namespace, &claim).health.is_done_waiting()),
        )
        .await;
        let volume = claims.borrow().volume(&namespace, &claim);
        Ok(Response::new(GetVolumeNameResponse {
            source: Some(volume.health.require()?),
            volume_name: volume.value.into(),
        }))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Reply<Self::WatchStream> {
        Ok(self.mesh.respond(self.subscribers.subscribe(request.into_inner(), self.snapshots.clone())?))
    }

    async fn list_subscribers(&self, _: Request<ListSubscribersRequest>) -> Reply<ListSubscribersResponse> {
        Ok(Response::new(ListSubscribersResponse { subscribers: self.subscribers.list() }))
    }

    async fn watch_usage(&self, _: Request<WatchUsageRequest>) -> Reply<Self::WatchUsageStream> {
        if self.usage.samples.receiver_count() >= MAX_USAGE_STREAMS {
            return Err(Status::resource_exhausted(format!(
                "there are already {MAX_USAGE_STREAMS} usage streams"
            )));
        }
        Ok(self.mesh.respond(latest_values(self.usage.samples.subscribe())))
    }
}
