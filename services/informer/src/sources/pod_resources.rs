//! The kubelet's allocations, from its PodResources socket.

use std::{path::PathBuf, time::Duration};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use ullage_k8s::local;
use ullage_mesh::{Mesh, causes};
use ullage_proto::pod_resources::{
    AllocatableResourcesRequest, AllocatableResourcesResponse, ListPodResourcesRequest,
    PodResources as PodShare, pod_resources_lister_client::PodResourcesListerClient,
};

use super::{Latest, Objects, POLL_PERIOD};
use crate::health::{Health, WithHealth};

/// The kubelet limits the rate of calls, and others need the socket too.
const MIN_PERIOD: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default)]
pub(crate) struct PodResources {
    pub(crate) allocatable: AllocatableResourcesResponse,
    pub(crate) pods: Vec<PodShare>,
}

/// Polls the socket. The API has no watch, so a change to a pod triggers an early poll.
pub(super) fn poll(
    mesh: &Mesh,
    socket: PathBuf,
    mut pods: Latest<Objects<local::Pod>>,
) -> Latest<Option<PodResources>> {
    let (sender, receiver) = watch::channel(WithHealth::new(Health::of_kubelet("pod_resources")));
    let mut kubelet = PodResourcesListerClient::new(mesh.unix_channel(&socket));
    mesh.spawn(async move {
        loop {
            let read = async {
                let allocatable =
                    kubelet.get_allocatable_resources(AllocatableResourcesRequest {}).await?.into_inner();
                let pods = kubelet.list(ListPodResourcesRequest {}).await?.into_inner().pod_resources;
                Ok::<_, tonic::Status>(Some(PodResources { allocatable, pods }))
            };
            let outcome = read.await.map_err(|status| format!("{}: {}", socket.display(), causes(&status)));
            sender.send_modify(|resources| resources.record(outcome));
            sleep(MIN_PERIOD).await;
            let _ = timeout(POLL_PERIOD - MIN_PERIOD, pods.changed()).await;
        }
    });
    receiver
}
