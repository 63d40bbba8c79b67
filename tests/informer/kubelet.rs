//! Kubelets that misbehave, which the real one of the `real-node` tier cannot be made to do.

use std::fs;

use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status, transport::Server};
use ullage_proto::pod_resources::{
    AllocatableResourcesRequest, AllocatableResourcesResponse, ContainerResources, ListPodResourcesRequest,
    ListPodResourcesResponse, PodResources,
    pod_resources_lister_server::{PodResourcesLister, PodResourcesListerServer},
};

use super::*;

/// Goes on listing the pod `job`, with two CPUs, until it is told to fail.
struct ForgetfulKubelet(tokio::sync::watch::Receiver<bool>);

#[tonic::async_trait]
impl PodResourcesLister for ForgetfulKubelet {
    async fn list(
        &self,
        _: Request<ListPodResourcesRequest>,
    ) -> Result<Response<ListPodResourcesResponse>, Status> {
        if *self.0.borrow() {
            return Err(Status::resource_exhausted("too many calls"));
        }
        let containers = vec![ContainerResources { cpu_ids: vec![2, 3], ..Default::default() }];
        let pod = PodResources { name: "job".into(), namespace: "default".into(), containers };
        Ok(Response::new(ListPodResourcesResponse { pod_resources: vec![pod] }))
    }

    async fn get_allocatable_resources(
        &self,
        _: Request<AllocatableResourcesRequest>,
    ) -> Result<Response<AllocatableResourcesResponse>, Status> {
        Ok(Response::new(AllocatableResourcesResponse { cpu_ids: (1..8).collect(), ..Default::default() }))
    }
}

async fn topology(client: &mut Client) -> Result<Topology> {
    client.get_node_topo(GetNodeTopoRequest {}).await?.into_inner().topology.context("no topology")
}

#[tokio::test]
async fn a_finished_pods_cpus_are_available_and_a_failing_socket_keeps_the_last_answer() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    let (fail, fails) = tokio::sync::watch::channel(false);
    let dir = format!("{}/var/lib/kubelet/pod-resources", host.root());
    fs::create_dir_all(&dir)?;
    let incoming = UnixListenerStream::new(UnixListener::bind(format!("{dir}/kubelet.sock"))?);
    tokio::spawn(
        Server::builder()
            .serve_with_incoming(PodResourcesListerServer::new(ForgetfulKubelet(fails)), incoming),
    );
    cluster.create(pod_on(NODE, "job")).await?;
    let (_informer, mut client) = start(&cluster, &host, &[]).await?;
    let cpu = |topology: &Topology| topology.numa_nodes[0].resources[0].clone();

    let busy = topology(&mut client).await?;
    assert_eq!(
        cpu(&busy),
        ZoneResource { name: "cpu".into(), capacity: 8000, allocatable: 7000, available: Some(5000) }
    );
    fail.send_replace(true);
    source(&mut client, "pod_resources", |source| source.error.contains("too many calls")).await?;
    assert_eq!(topology(&mut client).await?, busy);

    cluster.set_pod_status("job", json!({"phase": "Succeeded"})).await?;
    until("its CPUs to be free", async || Ok(cpu(&topology(&mut client).await?).available == Some(7000)))
        .await?;
    cluster.remove("job").await?;
    until("it to go", async || {
        Ok(client.get_all_pods(GetAllPodsRequest {}).await?.into_inner().pods.is_empty())
    })
    .await?;
    assert_eq!(cpu(&topology(&mut client).await?).available, Some(7000));
    Ok(())
}

#[tokio::test]
async fn a_kubelet_that_cannot_be_verified_is_passed_over_for_its_file() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    // The API server stands in for a kubelet whose certificate is not trusted.
    let mut port = String::new();
    let unverified = cluster.edited_kubeconfig("unverified", |config| {
        let cluster = &mut config["clusters"][0]["cluster"];
        port = cluster["server"].as_str().unwrap().rsplit(':').next().unwrap().into();
        *cluster = json!({"server": cluster["server"], "insecure-skip-tls-verify": true});
    })?;
    let addresses = json!([{"type": "InternalIP", "address": "127.0.0.1"}]);
    let endpoints = json!({"kubeletEndpoint": {"Port": port.parse::<u16>()?}});
    cluster.set_node_status(json!({"addresses": addresses, "daemonEndpoints": endpoints})).await?;
    let stranger = cluster.path("stranger.crt");
    fs::write(&stranger, rcgen::generate_simple_self_signed(["stranger".into()])?.cert.pem())?;
    host.write(
        "var/lib/kubelet/config.yaml",
        "kind: KubeletConfiguration\ntopologyManagerPolicy: restricted\n",
    )?;

    for (flags, cause) in [
        (&["--kubeconfig", &unverified][..], "no CA to verify it with"),
        (&["--kubeconfig", &unverified, "--kubelet-ca", &stranger], "invalid peer certificate"),
    ] {
        let (_informer, mut client) = start(&cluster, &host, flags).await?;
        let kubelet = eventually(cause, async || {
            Ok(topology(&mut client).await?.kubelet.filter(|kubelet| kubelet.configz_error.contains(cause)))
        })
        .await?;
        assert_eq!(
            (kubelet.origin(), kubelet.topology_manager_policy.as_str()),
            (KubeletConfigOrigin::File, "restricted")
        );
    }

    let mut informer = cluster.start("informer", &["--kubelet-ca", &cluster.path("missing.crt")])?;
    assert!(!informer.exited().await.success() && informer.log().contains("cannot use --kubelet-ca"));
    Ok(())
}
