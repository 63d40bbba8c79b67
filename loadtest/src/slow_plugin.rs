//! A remote unit plugin that answers after 20 ms, and changes no placement.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use serde_json::json;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, Streaming, transport::Server};
use ullage_proto::unit_plugin::{
    AdviseRequest, AdviseResponse, Question,
    unit_plugin_service_server::{UnitPluginService, UnitPluginServiceServer},
};
use ullage_sandbox::Sandbox;

use crate::service::address;

const DELAY: Duration = Duration::from_millis(20);

pub(crate) struct SlowPlugin {
    /// The path of a scheduler's configuration that lists it.
    pub(crate) config: String,
    _server: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
}

impl SlowPlugin {
    pub(crate) fn start(sandbox: &Sandbox, in_flight: u8) -> Result<Self> {
        let incoming = UnixListenerStream::new(UnixListener::bind(sandbox.dir().join("advisor.sock"))?);
        let server = Server::builder().serve_with_incoming(UnitPluginServiceServer::new(Slow), incoming);
        let remote = json!({"address": address(sandbox, "advisor"), "maxInFlight": in_flight});
        let config = sandbox.dir().join("scheduler.json").display().to_string();
        std::fs::write(
            &config,
            json!({"unitPlugins": [{"name": "slow", "remote": remote}, {"name": "JobLevelAffinity"}]})
                .to_string(),
        )?;
        Ok(Self { config, _server: AbortOnDropHandle::new(tokio::spawn(server)) })
    }
}

struct Slow;

#[tonic::async_trait]
impl UnitPluginService for Slow {
    type AdviseStream = BoxStream<'static, Result<AdviseResponse, Status>>;

    async fn advise(
        &self,
        request: Request<Streaming<AdviseRequest>>,
    ) -> Result<Response<Self::AdviseStream>, Status> {
        let questions = request.into_inner().try_filter_map(|request| async { Ok(request.question) });
        let answer = |Question { id, .. }| async move {
            tokio::time::sleep(DELAY).await;
            Ok(AdviseResponse { id, ..AdviseResponse::default() })
        };
        Ok(Response::new(questions.map_ok(answer).try_buffer_unordered(u8::MAX.into()).boxed()))
    }
}
