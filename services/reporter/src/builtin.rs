//! The built-in plugins, which report what the informer knows of the machine.

mod reports;

use std::{convert::Infallible, time::Duration};

use tokio::time::timeout;
use tonic::Status;
use ullage_mesh::{Channel, Retry, causes, long_lived};
use ullage_proto::{
    informer::{
        GetNodeRequest, GetNodeTopoRequest, Kind, Load, Topology, WatchRequest,
        informer_service_client::InformerServiceClient, watch_response::Value,
    },
    plugin::{GetReportContentResponse, ReportContent},
    reporter::PluginOrigin,
};

use crate::store::{PluginSession, ReportStore};

/// A quiet stream does not show that the informer still answers.
const POLL: Duration = Duration::from_secs(5);
/// The informer answers late only while it waits for the API server.
const LOAD_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

type Plugin = (PluginSession, fn(&Topology, Option<&Load>) -> Vec<ReportContent>);

pub(crate) async fn report(mut informer: InformerServiceClient<Channel>, store: ReportStore) {
    let session = |name| store.session(name, PluginOrigin::BuiltIn);
    let plugins: [Plugin; 2] = [
        (session("ullage-system"), reports::properties),
        (session("ullage-topology"), |topology, _| reports::zones(topology)),
    ];
    let mut retry = Retry::new("reading the topology from the informer", MAX_BACKOFF);
    loop {
        let Err(status) = follow(&mut informer, &store, &plugins, &mut retry).await;
        let error = format!("the informer: {}", causes(&status));
        for (session, _) in &plugins {
            session.fail(&error);
        }
        retry.failed(&error).await;
    }
}

async fn follow(
    informer: &mut InformerServiceClient<Channel>,
    store: &ReportStore,
    plugins: &[Plugin],
    retry: &mut Retry,
) -> Result<Infallible, Status> {
    let request = WatchRequest {
        name: "ullage-reporter".into(),
        description: "Publishes the machine's properties and NUMA zones".into(),
        kinds: vec![Kind::NodeTopology.into()],
    };
    let opening = timeout(POLL, informer.watch(long_lived(request))).await;
    let mut changes =
        opening.map_err(|_| Status::deadline_exceeded("the stream was not opened in time"))??.into_inner();
    let mut load = None;
    loop {
        let topology = match timeout(POLL, changes.message()).await {
            Ok(change) => match change?.ok_or_else(|| Status::unavailable("the stream ended"))?.value {
                Some(Value::Topology(topology)) => Some(topology),
                _ => None,
            },
            Err(_) => informer.get_node_topo(GetNodeTopoRequest {}).await?.into_inner().topology,
        };
        let topology = topology.ok_or_else(|| Status::internal("the response has no topology"))?;
        retry.succeeded();
        // Without a Node there is no load, and the topology is reported all the same.
        let node = timeout(LOAD_TIMEOUT, informer.get_node(GetNodeRequest {})).await;
        if let Ok(node) = node {
            load = node.ok().and_then(|node| node.into_inner().load);
        }
        for (session, content) in plugins {
            let mut content = content(&topology, load.as_ref());
            content.retain(|content| {
                content.group_version_kind.as_ref().is_some_and(|kind| store.accepts_kind(kind))
            });
            session.report(&GetReportContentResponse { content, traceparent: String::new() });
        }
    }
}
