//! What is still served when something fails.

use std::{sync::Arc, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    task::JoinHandle,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};
use tonic::transport::Endpoint;

use super::*;

impl Cluster {
    #[allow(deprecated, reason = "ring lacks post-quantum algorithms, which loopback can do without")]
    /// Takes the place of the API server, which is down, and answers every request with 404.
    async fn answer_not_found(&self) -> Result<JoinHandle<()>> {
        let config: Value = serde_json::from_slice(&std::fs::read(self.sandbox.kubeconfig())?)?;
        let address = config["clusters"][0]["cluster"]["server"].as_str().unwrap().replace("https://", "");
        let listener = tokio::net::TcpListener::bind(address).await?;
        let chain = vec![CertificateDer::from_pem_file(self.path("serving.crt"))?];
        let key = PrivateKeyDer::from_pem_file(self.path("serving.key"))?;
        let tls = TlsAcceptor::from(Arc::new(
            ServerConfig::builder_with_provider(Arc::new(ring::default_provider()))
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(chain, key)?,
        ));
        Ok(tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                if let Ok(mut stream) = tls.accept(stream).await {
                    let _ = stream.read(&mut [0; 4096]).await;
                    let _ = stream
                        .write_all(
                            b"HTTP/1.1 404 Not Found\r\nconnection: close\r\ncontent-length: 0\r\n\r\n",
                        )
                        .await;
                    let _ = stream.shutdown().await;
                }
            }
        }))
    }
}

#[tokio::test]
async fn with_the_api_server_away_the_last_state_is_served_with_its_age() -> Result<()> {
    let mut cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    cluster.create(pod_on(NODE, "before")).await?;
    let (informer, mut client) = start(&cluster, &host, &[]).await?;
    cluster.ready("informer").await?;

    cluster.sandbox.kill_api_server();
    source(&mut client, "pods", |pods| !pods.error.is_empty() && pods.age.unwrap().seconds >= 2).await?;
    let reply = client.get_all_pods(GetAllPodsRequest {}).await?.into_inner();
    assert_eq!(reply.pods[0].key, "default/before");
    assert!(
        reply.source.is_some_and(|pods| pods.synced && pods.error.contains("no answer from the API server"))
    );
    cluster.admin_shows("informer", "/metrics", r#"ullage_informer_source_failing{source="pods"} 1"#).await?;

    // As a proxy with nothing behind it does.
    let impostor = cluster.answer_not_found().await?;
    for name in ["pods", "node_slo"] {
        source(&mut client, name, |source| source.error.contains("something else answered 404")).await?;
    }
    assert_eq!(client.get_all_pods(GetAllPodsRequest {}).await?.into_inner().pods.len(), 1);
    impostor.abort();

    // One that starts now has the machine, and says that it has nothing else.
    drop(informer);
    let (_informer, mut client) = start(&cluster, &host, &[]).await?;
    let reclaimer = cluster.start("reclaimer", &[])?;
    assert_eq!(
        client.get_node_topo(GetNodeTopoRequest {}).await?.into_inner().topology.unwrap().cpus.len(),
        8
    );
    let refusal = client.get_all_pods(GetAllPodsRequest {}).await.unwrap_err();
    assert!(refusal.code() == Code::Unavailable && refusal.message().contains("no answer from"), "{refusal}");
    let mut topology = subscribe(&mut client, "t", &[Kind::AllPods, Kind::NodeTopology]).await?;
    let response = next(&mut topology).await?;
    assert_eq!((response.kind(), response.target.unwrap().pods_synced), (Kind::NodeTopology, false));
    until("the reclaimer to refuse samples that lack the pods", async || {
        Ok(reclaimer.log().contains("the informer has not read the node's pods"))
    })
    .await?;

    cluster.sandbox.restart_api_server().await?;
    assert_eq!(next(&mut topology).await?.target.unwrap().pods.len(), 1);
    cluster.ready("reclaimer").await?;

    // Nothing changes this time, and the error must clear all the same.
    cluster.sandbox.kill_api_server();
    source(&mut client, "node", |node| !node.error.is_empty()).await?;
    cluster.sandbox.restart_api_server().await?;
    source(&mut client, "node", |node| node.error.is_empty()).await?;
    Ok(())
}

#[tokio::test]
async fn a_forbidden_source_leaves_the_others_served() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    let rules = json!([{"apiGroups": [""], "resources": ["nodes", "pods"], "verbs": ["list", "watch"]}]);
    let (_informer, mut client) =
        start(&cluster, &host, &["--kubeconfig", &cluster.account("limited", rules).await?]).await?;
    source(&mut client, "node_slo", |slo| !slo.synced && slo.error.contains("forbidden")).await?;
    let cgroups = source(&mut client, "cgroups", |cgroups| !cgroups.error.is_empty()).await?;
    assert!(
        cgroups.error.contains(&format!("{}/sys/fs/cgroup/cpuacct/kubepods.slice", host.root())),
        "{cgroups:?}"
    );
    for name in ["node", "pods", "claims", "topology", "usage"] {
        source(&mut client, name, |source| source.synced && source.error.is_empty()).await?;
    }
    assert!(!client.has_synced(HasSyncedRequest {}).await?.into_inner().synced);
    assert_eq!(client.get_node_slo(GetNodeSloRequest {}).await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(next(&mut subscribe(&mut client, "p", &[Kind::AllPods]).await?).await?.kind(), Kind::AllPods);
    Ok(())
}

#[tokio::test]
async fn a_stuck_subscriber_delays_nobody_and_skips_to_the_latest_value() -> Result<()> {
    const CHANGES: usize = 30;
    let cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    let (mut informer, mut client) = start(&cluster, &host, &[]).await?;
    let narrow = Endpoint::from_shared(cluster.addr("informer"))?.initial_stream_window_size(1 << 16);
    let mut stuck =
        subscribe(&mut Client::new(narrow.connect().await?), "stuck", &[Kind::NodeMetadata]).await?;
    let mut prompt = subscribe(&mut client, "prompt", &[Kind::NodeMetadata]).await?;
    let has = |note: String| {
        move |response: WatchResponse| {
            matches!(response.value, Some(Watched::Node(node)) if node.annotations.get("note") == Some(&note))
                .then_some(())
        }
    };
    let note = |change: usize| format!("{change}{}", "x".repeat(200_000));
    for change in 1..=CHANGES {
        cluster.annotate_node(&note(change)).await?;
        first(&mut prompt, has(note(change))).await?;
    }
    first(&mut stuck, has(note(CHANGES))).await?;
    let listed = client.list_subscribers(ListSubscribersRequest {}).await?.into_inner().subscribers;
    assert!(listed[0].sent < 10 && listed[1].sent >= CHANGES as u64, "{listed:?}");

    for change in 0..5 {
        cluster.annotate_node(&note(change)).await?;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert!(informer.terminate(DRAIN).await?.success());
    Ok(())
}
