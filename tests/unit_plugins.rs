//! A scheduler and a remote unit plugin that goes wrong in each way that it can.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use futures::{StreamExt, stream::BoxStream};
use serde_json::{Value, json};
use tokio::{net::UnixListener, task::JoinHandle};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status, Streaming, transport::Server};
use ullage_proto::unit_plugin::{unit_plugin_service_server::*, *};
use ullage_sandbox::{Collector, Process, SimulatedNode};

use crate::{
    harness::*,
    tracing::{export_everything_to, lineage_in},
};

/// The plugin sends units to node b2, unless their label `do` says otherwise. It keeps every request.
#[derive(Clone, Default)]
struct Plugin(Arc<Mutex<Vec<AdviseRequest>>>);

#[tonic::async_trait]
impl UnitPluginService for Plugin {
    type AdviseStream = BoxStream<'static, Result<AdviseResponse, Status>>;

    async fn advise(
        &self,
        requests: Request<Streaming<AdviseRequest>>,
    ) -> Result<Response<Self::AdviseStream>, Status> {
        let plugin = self.clone();
        let answer = move |request: Result<AdviseRequest, Status>| {
            let request = request.ok()?;
            plugin.0.lock().unwrap().push(request.clone());
            let Question { id, unit, .. } = request.question?;
            let answer = AdviseResponse { id, ..AdviseResponse::default() };
            Some(match unit?.labels.get("do").map_or("", String::as_str) {
                "hang" => return None,
                "fail" => Err(Status::internal("it broke")),
                "refuse" => Ok(AdviseResponse { refusal: "not\nnow".into(), ..answer }),
                "flood" => Ok(AdviseResponse { domains: vec![Domain::default(); 257], ..answer }),
                _ => Ok(AdviseResponse {
                    located: Some(NodeSet { names: vec!["b2".into()], selector: None }),
                    ..answer
                }),
            })
        };
        Ok(Response::new(
            requests.into_inner().filter_map(move |request| std::future::ready(answer(request))).boxed(),
        ))
    }
}

impl Plugin {
    fn serve(&self, cluster: &Cluster) -> Result<JoinHandle<Result<(), tonic::transport::Error>>> {
        let incoming = UnixListenerStream::new(UnixListener::bind(cluster.path("plugin.sock"))?);
        let server = Server::builder().add_service(UnitPluginServiceServer::new(self.clone()));
        Ok(tokio::spawn(server.serve_with_incoming(incoming)))
    }
}

fn start_scheduler(cluster: &Cluster, mut remote: Value) -> Result<Process> {
    remote["address"] = cluster.addr("plugin").into();
    let plugins =
        json!([{"name": "JobLevelAffinity"}, {"name": "picky", "remote": remote, "args": {"x": 1}}]);
    fs::write(cluster.path("config.json"), json!({"unitPlugins": plugins}).to_string())?;
    cluster.start("scheduler", &["--config", &cluster.path("config.json")])
}

async fn create_doing(cluster: &Cluster, what: &str) -> Result<()> {
    let mut pod = pod(what, json!({}));
    pod["metadata"]["labels"]["do"] = what.into();
    cluster.create(pod).await
}

#[tokio::test]
async fn a_plugin_is_asked_once_for_each_unit_within_its_trace_and_sent_each_node_once() -> Result<()> {
    let mut cluster = Cluster::bare().await?;
    let plugin = Plugin::default();
    let collector = Collector::start().await?;
    cluster.env = export_everything_to(collector.endpoint());
    cluster.sandbox.create_nodes(&racks()).await?;
    let _server = plugin.serve(&cluster)?;
    let _services = [cluster.start("cache", &[])?, start_scheduler(&cluster, json!({"timeout": "10s"}))?];
    for index in 0..3 {
        cluster.create(member("three", index, 3, json!({}))).await?;
    }
    assert_eq!(cluster.bound("three-0").await?, "b2");
    cluster.sandbox.create_nodes(&[SimulatedNode::new("new")]).await?;
    cluster.admin_shows("cache", "/metrics", "ullage_cache_nodes 6").await?;
    for name in ["p", "q"] {
        cluster.create(pod(name, json!({}))).await?;
        assert_eq!(cluster.bound(name).await?, "b2");
    }

    let requests = plugin.0.lock().unwrap().clone();
    let sent: Vec<_> =
        requests.iter().map(|request| (request.args_json.as_str(), request.changes.len())).collect();
    assert_eq!(sent, [(r#"{"x":1}"#, 5), ("", 1), ("", 0)]);
    let traceparent = &requests[2].question.as_ref().unwrap().traceparent;
    let asked = lineage_in(&collector, traceparent, "scheduler.ask").await?;
    assert_eq!(asked, ["ullage-cache cache.assign", "ullage-scheduler scheduler.ask"]);
    lineage_in(&collector, traceparent, "cache.bind").await.map(drop)
}

#[tokio::test]
async fn a_plugin_that_fails_holds_up_its_units_or_is_ignored_as_its_policy_says() -> Result<()> {
    let cluster = Cluster::bare().await?;
    let plugin = Plugin::default();
    cluster.sandbox.create_nodes(&racks()).await?;
    let _cache = cluster.start("cache", &[])?;
    let scheduler = start_scheduler(&cluster, json!({}))?;
    cluster.create(pod("early", json!({}))).await?;
    assert!(cluster.waits("early", "Refused").await?.starts_with("the unit plugin picky failed: "));
    let _server = plugin.serve(&cluster)?;
    assert_eq!(cluster.bound("early").await?, "b2");

    for (what, want) in [
        ("refuse", "picky: not now"),
        ("flood", "failed: its answer has more than 256 domains"),
        ("hang", "failed: it gave no answer within 1s"),
        ("fail", "failed: its stream is down: Internal: it broke"),
    ] {
        create_doing(&cluster, what).await?;
        until(want, async || Ok(cluster.waits(what, "Refused").await?.ends_with(want))).await?;
        cluster.remove(what).await?;
    }
    cluster.create(pod("after", json!({}))).await?;
    assert_eq!(cluster.bound("after").await?, "b2");
    cluster
        .admin_shows("scheduler", "/metrics", r#"questions_total{plugin="picky",outcome="refused"}"#)
        .await?;

    drop(scheduler);
    let _scheduler = start_scheduler(&cluster, json!({"failurePolicy": "Ignore"}))?;
    for what in ["refuse", "hang", "fail"] {
        create_doing(&cluster, what).await?;
        match what {
            "refuse" => cluster.waits(what, "Refused").await.and(cluster.remove(what).await)?,
            _ => assert_ne!(cluster.bound(what).await?, "b2"),
        }
    }
    Ok(())
}
