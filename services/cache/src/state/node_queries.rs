//! Answers `GetNode` and `ListNodes`.

use prost::Message;
use tokio::time::Instant;
use tonic::Status;
use ullage_mirror::Wire;
use ullage_model::{Cluster, NodeId, devices::Holder};
use ullage_proto::{
    cache as pb,
    cache::{GetNodeResponse, ListNodesResponse, NodeState},
};

use crate::{feed::BATCH_BYTES, objects::Objects};

const PAGE_LEN: usize = 500;
const MAX_OCCUPANTS: usize = 4096;
const MAX_DEVICES: usize = 1024;
const MAX_PODS_OF_CLAIM: usize = 8;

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

fn devices_on(id: NodeId, cluster: &Cluster) -> Vec<pb::DeviceState> {
    let devices = cluster.devices();
    let holder = |it: &Holder| {
        let pods = it
            .users()
            .iter()
            .filter_map(|uid| cluster.occupant(uid)?.pod_info())
            .filter(|pod| !pod.name.is_empty());
        pb::DeviceHolder {
            claim: if devices.claim(it.claim()).is_some() { it.claim().to_string() } else { String::new() },
            pods: pods.take(MAX_PODS_OF_CLAIM).map(|pod| format!("{}/{}", pod.namespace, pod.name)).collect(),
            result: Some(it.result().to_wire()),
        }
    };
    let (mut bytes, all) = (0, cluster.node(id).into_iter().flat_map(|node| devices.on(node)));
    let states = all.take(MAX_DEVICES).map(|listed| {
        let device = listed.device();
        pb::DeviceState {
            device: Some(pb::Device { attributes: Vec::new(), ..device.to_wire() }),
            classes: devices
                .classes()
                .filter(|(_, it)| it.matches(device))
                .map(|(name, _)| name.to_string())
                .collect(),
            problem: listed.problem().unwrap_or_default(),
            holders: devices.holders(&device.id).iter().map(holder).collect(),
        }
    });
    let fits = |state: &pb::DeviceState| {
        bytes += state.encoded_len();
        bytes <= BATCH_BYTES
    };
    states.take_while(fits).collect()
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
