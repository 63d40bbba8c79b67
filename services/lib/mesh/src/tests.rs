//! The stack, over real sockets.

use std::{sync::Arc, time::Duration};

use tokio::sync::Semaphore;
use tonic::{Code, Request, Response, Status};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use ullage_proto::plugin::{
    reporter_plugin_client::ReporterPluginClient,
    reporter_plugin_server::{ReporterPlugin, ReporterPluginServer},
    *,
};

use crate::{limits::MAX_CALLS_IN_FLIGHT, *};

/// Counts its calls as permits, and answers each with `reply`, or never.
struct Probe {
    mesh: Mesh,
    calls: Arc<Semaphore>,
    reply: Option<GetReportContentResponse>,
}

#[tonic::async_trait]
impl ReporterPlugin for Probe {
    type ListAndWatchReportContentStream = ResponseStream<GetReportContentResponse>;

    async fn get_report_content(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<GetReportContentResponse>, Status> {
        self.calls.add_permits(1);
        match &self.reply {
            Some(reply) => Ok(Response::new(reply.clone())),
            None => std::future::pending().await,
        }
    }

    async fn list_and_watch_report_content(
        &self,
        request: Request<Empty>,
    ) -> Result<Response<Self::ListAndWatchReportContentStream>, Status> {
        assert!(!request.metadata().contains_key("grpc-timeout"));
        Ok(self.mesh.respond(futures::stream::pending()))
    }
}

struct Served {
    mesh: Mesh,
    addr: Addr,
    calls: Arc<Semaphore>,
}

impl Served {
    async fn at(addr: &str, reply: Option<GetReportContentResponse>) -> Result<Self, Error> {
        let mesh = Mesh::new(None, None);
        let calls = Arc::new(Semaphore::new(0));
        let probe = ReporterPluginServer::new(Probe { mesh: mesh.clone(), calls: calls.clone(), reply });
        let addr = mesh.serve(&addr.parse().unwrap(), Services::default().with(probe)).await?;
        Ok(Self { mesh, addr, calls })
    }

    fn channel(&self) -> Channel {
        self.mesh.channel(&self.addr, Role::Reclaimer).unwrap()
    }

    fn client(&self) -> ReporterPluginClient<Channel> {
        ReporterPluginClient::new(self.channel())
    }
}

#[tokio::test]
async fn an_overloaded_server_sheds_calls_and_counts_them() {
    let served = Served::at("127.0.0.1:0", None).await.unwrap();
    let client = served.client();
    for _ in 0..MAX_CALLS_IN_FLIGHT {
        let mut client = client.clone();
        tokio::spawn(async move { client.get_report_content(Empty {}).await });
    }
    served.calls.acquire_many(MAX_CALLS_IN_FLIGHT as u32).await.unwrap().forget();
    for mut client in [client, served.client()] {
        assert_eq!(client.get_report_content(Empty {}).await.unwrap_err().code(), Code::ResourceExhausted);
    }
    let mut metrics = String::new();
    prometheus_client::encoding::text::encode(&mut metrics, &served.mesh.registry()).unwrap();
    let labels =
        r#"{method="reporterplugin.v1alpha1.ReporterPlugin/GetReportContent",code="ResourceExhausted"}"#;
    assert!(metrics.contains(&format!("ullage_grpc_server_calls_total{labels} 1")), "{metrics}");
    assert!(metrics.contains(&format!("ullage_grpc_client_calls_total{labels} 2")), "{metrics}");
}

#[tokio::test]
async fn a_call_that_is_never_answered_meets_its_deadline() {
    let served = Served::at("127.0.0.1:0", None).await.unwrap();
    let mut client = served.client();
    let call = tokio::spawn(async move { client.get_report_content(Empty {}).await });
    served.calls.acquire().await.unwrap().forget();
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(11)).await;
    assert!(call.await.unwrap().unwrap_err().message().contains("Timeout expired"));
}

#[tokio::test]
async fn a_message_past_the_limit_is_refused() {
    for (size, want) in [(MAX_MESSAGE_BYTES - 16, Ok(())), (MAX_MESSAGE_BYTES, Err(Code::OutOfRange))] {
        let reply = GetReportContentResponse { traceparent: "x".repeat(size), content: vec![] };
        let served = Served::at("127.0.0.1:0", Some(reply)).await.unwrap();
        let result = served.client().get_report_content(Empty {}).await;
        assert_eq!(result.map(drop).map_err(|status| status.code()), want);
    }
}

#[tokio::test]
async fn health_follows_readiness_and_a_drain_ends_streams() {
    let served = Served::at("localhost:0", None).await.unwrap();
    let request = long_lived(HealthCheckRequest::default());
    let mut health = HealthClient::new(served.channel()).watch(request).await.unwrap().into_inner();
    let mut next = async || health.message().await.unwrap().unwrap().status();
    assert_eq!(next().await, ServingStatus::Serving);
    let pending = served.mesh.pending("something");
    assert_eq!(next().await, ServingStatus::NotServing);
    drop(pending);
    assert_eq!(next().await, ServingStatus::Serving);
    drop(health);

    let mut stream =
        served.client().list_and_watch_report_content(long_lived(Empty {})).await.unwrap().into_inner();
    served.mesh.drain().await;
    assert_eq!(stream.message().await.unwrap(), None);
}

#[tokio::test]
async fn a_dead_socket_is_replaced_and_nothing_else_is() {
    let dir = tempfile::tempdir().unwrap();
    let at = async |name: &str| {
        Served::at(&format!("unix:{}", dir.path().join(name).display()), Some(Default::default())).await
    };
    drop(std::os::unix::net::UnixListener::bind(dir.path().join("dead")).unwrap());
    let served = at("dead").await.unwrap();
    assert!(at("dead").await.is_err(), "took a live server's socket");
    served.client().get_report_content(Empty {}).await.unwrap();
    served.mesh.drain().await;
    assert!(!dir.path().join("dead").exists());

    std::fs::write(dir.path().join("file"), "data").unwrap();
    assert!(at("file").await.is_err());
    assert_eq!(std::fs::read(dir.path().join("file")).unwrap(), b"data");
    assert!(at("new/dir/socket").await.is_ok());
}

#[tokio::test]
async fn plaintext_never_leaves_the_machine() {
    let mesh = Mesh::new(None, None);
    let addr = "0.0.0.0:0".parse().unwrap();
    assert!(matches!(mesh.serve(&addr, Services::default()).await, Err(Error::NeedsTls(_))));
    assert!(matches!(mesh.serve_local(&addr, Services::default()).await, Err(Error::NotLocal(_))));
    assert!(matches!(mesh.channel(&addr, Role::Cache), Err(Error::NeedsTls(_))));
}
