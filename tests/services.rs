//! What every service offers: probes, metrics, health, reflection, JSON logs and a drain.

use anyhow::Result;
use serde_json::Value;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};
use ullage_proto::cache::{WatchRequest, cache_service_client::CacheServiceClient};

use crate::harness::*;

async fn reflect(cluster: &Cluster, name: &str, request: MessageRequest) -> Result<MessageResponse> {
    let request = ServerReflectionRequest { host: String::new(), message_request: Some(request) };
    let mut client = ServerReflectionClient::new(cluster.channel(name).await?);
    let mut responses = client.server_reflection_info(tokio_stream::once(request)).await?.into_inner();
    Ok(responses.message().await?.unwrap().message_response.unwrap())
}

#[tokio::test]
async fn each_service_can_be_probed_and_drains_with_clients_attached() -> Result<()> {
    let cluster = Cluster::with_node().await?;
    let host = HostTree::new()?;
    let services: Vec<_> =
        cluster.start_scheduling()?.into_iter().chain(cluster.start_node_services(&host)?).collect();
    let apis = [
        None,
        Some("cache.v1.Cache"),
        Some("informer.v1.Informer"),
        Some("reclaimer.v1.Reclaimer"),
        Some("reporter.v1.Reporter"),
    ];
    assert_eq!(services.len(), apis.len());
    let mut open_streams = Vec::new();
    for (service, api) in services.iter().zip(apis) {
        let name = service.name();
        let api = api.map(|api| format!("ullage.{api}Service"));
        cluster.ready(name).await?;
        cluster.admin_shows(name, "/healthz", "200 OK").await?;

        // A health watch never ends by itself, so the drain has to cut it off.
        let mut health = HealthClient::new(cluster.channel(name).await?);
        let mut statuses =
            health.watch(HealthCheckRequest { service: api.clone().unwrap_or_default() }).await?.into_inner();
        while statuses.message().await?.unwrap().status() != ServingStatus::Serving {}
        open_streams.push(statuses);
        cluster.admin_shows(name, "/metrics", "ullage_grpc_server_calls_total{").await?;

        let MessageResponse::ListServicesResponse(list) =
            reflect(&cluster, name, MessageRequest::ListServices("".into())).await?
        else {
            panic!("{name} lists no services");
        };
        let listed: Vec<_> = list.service.into_iter().map(|service| service.name).collect();
        let of_queues =
            api.as_ref().filter(|api| api.contains("Cache")).map(|api| api.replace("Cache", "Queue"));
        assert_eq!(
            listed,
            Vec::from_iter(["grpc.health.v1.Health".into()].into_iter().chain(api).chain(of_queues))
        );
        let file =
            reflect(&cluster, name, MessageRequest::FileContainingSymbol(listed.last().unwrap().clone()))
                .await?;
        assert!(matches!(file, MessageResponse::FileDescriptorResponse(_)), "{file:?}");
    }
    let _unread =
        CacheServiceClient::new(cluster.channel("cache").await?).watch(WatchRequest::default()).await?;

    let drains = services.into_iter().map(async |mut service| {
        assert!(service.terminate(DRAIN).await?.success());
        let log = service.log();
        assert!(!log.is_empty(), "{} logged nothing", service.name());
        for line in log.lines() {
            assert_eq!(serde_json::from_str::<Value>(line)?["service"], service.name());
        }
        assert!(!std::fs::exists(cluster.path(&format!("{}.sock", service.name())))?);
        anyhow::Ok(())
    });
    futures::future::try_join_all(drains).await?;
    Ok(())
}

#[tokio::test]
async fn services_wait_for_an_api_server_that_is_away_and_still_drain() -> Result<()> {
    let mut cluster = Cluster::bare().await?;
    let server = format!("https://127.0.0.1:{}", ullage_sandbox::free_port()?);
    let mut config = kube::config::Kubeconfig::read_from(cluster.sandbox.kubeconfig())?;
    config.clusters[0].cluster.as_mut().unwrap().server = Some(server);
    std::fs::write(cluster.path("away"), serde_json::to_string(&config)?)?;
    cluster.env.push(("ULLAGE_KUBECONFIG", cluster.path("away")));
    for name in ["informer", "reporter", "cache"] {
        let mut service = cluster.start(name, &[])?;
        until("a warning", async || Ok(service.log().contains("Connection refused"))).await?;
        cluster.admin_shows(name, "/readyz", "503").await?;
        assert!(service.terminate(DRAIN).await?.success());
    }
    Ok(())
}
