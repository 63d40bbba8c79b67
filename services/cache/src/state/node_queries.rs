//! Answers `GetNode` and `ListNodes`.

use prost::Message;
use tokio::time::Instant;
use tonic::Status;
use ullage_mirror::{Wire, device_state};
use ullage_model::{Cluster, NodeId};
use ullage_proto::{
    cache::DeviceState,
    cache::{GetNodeResponse, ListNodesResponse, NodeState},
};

use crate::{feed::BATCH_BYTES, objects::Objects};

const PAGE_LEN: usize = 500;
const MAX_OCCUPANTS: usize = 4096;
const MAX_DEVICES: usize = 1024;

pub(super) fn get(name: &str, objects: &Objects, now: Instant) -> Result<GetNodeResponse, Status> {
    objects.watches.require_synced()?;
    let cluster = &objects.cluster;
    let id =
        cluster.id(name).ok_or_else(|| Status::not_found("no Node, report or pod has this node's name"))?;
    let mut occupants = Vec::from_iter(cluster.occupants_on(id));
    occupants.sort_unstable_by_key(|occupant| &occupant.uid);
    Ok(GetNodeResponse {
        state: Some(describe(name, id, objects, now)),
        occupants: occupants.into_iter().take(MAX_OCCUPANTS).map(Wire::to_wire).collect(),
        cursor: Some(cluster.cursor()),
        devices: devices_on(id, cluster),
        warnings: cluster.devices_offered_twice(id).map(|(_, warning)| warning).collect(),
    })
}

fn devices_on(id: NodeId, cluster: &Cluster) -> Vec<DeviceState> {
    let all = cluster.node(id).into_iter().flat_map(|node| cluster.devices().on(node));
    let mut bytes = 0;
    let fits = |state: &DeviceState| {
        bytes += state.encoded_len();
        bytes <= BATCH_BYTES
    };
    all.take(MAX_DEVICES).map(|listed| device_state(listed, cluster)).take_while(fits).collect()
}

/// `after` is the page token, which is the last name of the page before.
pub(super) fn list(after: &str, objects: &Objects, now: Instant) -> Result<ListNodesResponse, Status> {
    objects.watches.require_synced()?;
    let names = objects.cluster.nodes().map(|(id, node)| (&node.name, id));
    let mut rest = Vec::from_iter(names.filter(|(name, _)| name.as_str() > after));
    rest.sort_unstable();
    let (mut nodes, mut bytes) = (Vec::new(), 0);
    for &(name, id) in rest.iter().take(PAGE_LEN) {
        let state = describe(name, id, objects, now);
        bytes += state.encoded_len();
        if bytes > BATCH_BYTES && !nodes.is_empty() {
            break;
        }
        nodes.push(state);
    }
    let next_page_token = match nodes.last() {
        Some(last) if nodes.len() < rest.len() => last.name.clone(),
        _ => String::new(),
    };
    Ok(ListNodesResponse { nodes, next_page_token, cursor: Some(objects.cluster.cursor()) })
}

fn describe(name: &str, id: NodeId, objects: &Objects, now: Instant) -> NodeState {
    let cluster = &objects.cluster;
    let freshness = objects.reports.freshness(name, now);
    NodeState {
        name: name.into(),
        node: cluster.node(id).map(Wire::to_wire),
        report: cluster.report(id).map(Wire::to_wire),
        allocatable: cluster.allocatable(id).to_wire(),
        requested: cluster.requested(id).to_wire(),
        reserved: cluster.reserved(id).to_wire(),
        report_age_seconds: freshness.map(|(age, _)| age.as_secs()),
        report_stale: freshness.is_some_and(|(_, is_fresh)| !is_fresh),
    }
}
