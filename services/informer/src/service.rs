//! The gRPC API.

use std::collections::BTreeMap;

use tokio::sync::watch;
use tonic::{Request, Response, Status};
use ullage_k8s::Pod;
use ullage_mesh::{Mesh, ResponseStream, causes, latest_values};
use ullage_model::Resources;
use ullage_proto::informer::{informer_service_server::InformerService, *};

use crate::{
    host::{Cgroups, Host},
    sources::{Sources, Watched},
};

pub(crate) struct Service {
    pub(crate) mesh: Mesh,
    pub(crate) host: Host,
    pub(crate) sources: Sources,
    pub(crate) usage: watch::Receiver<Option<WatchUsageResponse>>,
}

#[tonic::async_trait]
impl InformerService for Service {
    type WatchUsageStream = ResponseStream<WatchUsageResponse>;

    async fn has_synced(&self, _: Request<HasSyncedRequest>) -> Result<Response<HasSyncedResponse>, Status> {
        let sources = vec![
            self.sources.node.borrow().health.describe("node"),
            self.sources.pods.borrow().health.describe("pods"),
            self.sources.usage.borrow().describe("usage"),
        ];
        Ok(Response::new(HasSyncedResponse { synced: sources.iter().all(|source| source.synced), sources }))
    }

    async fn get_node(&self, _: Request<GetNodeRequest>) -> Result<Response<GetNodeResponse>, Status> {
        let watched = synced(&self.sources.node)?;
        let node = watched
            .objects
            .values()
            .next()
            .ok_or_else(|| Status::not_found("no Node has this node's name"))?;
        let node = Node {
            name: node.model.name.to_string(),
            uid: node.uid.to_string(),
            labels: node
                .model
                .labels
                .iter()
                .map(|(key, value)| (key.to_string(), value.to_string()))
                .collect(),
            capacity: amounts(&node.capacity),
            allocatable: amounts(&node.model.allocatable),
        };
        Ok(Response::new(GetNodeResponse { node: Some(node) }))
    }

    async fn get_all_pods(
        &self,
        _: Request<GetAllPodsRequest>,
    ) -> Result<Response<GetAllPodsResponse>, Status> {
        let cgroups = self.host.cgroups().ok();
        let pods =
            synced(&self.sources.pods)?.objects.values().map(|pod| pod_meta(pod, cgroups.as_ref())).collect();
        Ok(Response::new(GetAllPodsResponse { pods }))
    }

    async fn get_node_topo(
        &self,
        _: Request<GetNodeTopoRequest>,
    ) -> Result<Response<GetNodeTopoResponse>, Status> {
        let topology = tokio::task::block_in_place(|| self.host.topology());
        topology.map(Response::new).map_err(|error| Status::unavailable(causes(&error)))
    }

    async fn watch_usage(
        &self,
        _: Request<WatchUsageRequest>,
    ) -> Result<Response<Self::WatchUsageStream>, Status> {
        Ok(self.mesh.respond(latest_values(self.usage.clone())))
    }
}

fn synced<K>(source: &watch::Receiver<Watched<K>>) -> Result<watch::Ref<'_, Watched<K>>, Status> {
    let unsynced = || Status::unavailable("not yet read from the API server; HasSynced says why");
    Some(source.borrow()).filter(|watched| watched.health.synced).ok_or_else(unsynced)
}

fn amounts(resources: &Resources) -> BTreeMap<String, i64> {
    resources.iter().map(|(name, amount)| (name.to_string(), amount)).collect()
}

pub(crate) fn pod_meta(pod: &Pod, cgroups: Option<&Cgroups>) -> PodMeta {
    PodMeta {
        key: format!("{}/{}", pod.namespace, pod.name),
        uid: pod.uid.to_string(),
        phase: format!("{:?}", pod.phase),
        running_or_pending: !pod.phase.is_terminal(),
        reclaimed: pod.template.requests.any_reclaimed(),
        requests: amounts(&pod.template.requests),
        cgroup_dir: cgroups.and_then(|cgroups| cgroups.dir_of(pod)).unwrap_or_default(),
    }
}
