//! Answers for people: about nodes, units and the cache itself.

use prost::Message;
use tokio::time::Instant;
use tonic::Status;
use ullage_mesh::clip;
use ullage_mirror::Wire;
use ullage_model::NodeId;
use ullage_proto::cache::{
    GetNodeResponse, GetStatusResponse, GetUnitRequest, GetUnitResponse, ListNodesResponse,
    ListUnitsResponse, NodeState, WatchStatus,
};

use super::{State, leader::Inquiry};
use crate::{election::LeaseStatus, feed::BATCH_BYTES};

const PAGE_LEN: usize = 500;
const MAX_OCCUPANTS: usize = 4096;

impl State {
    pub(crate) fn node(&self, name: &str) -> Result<GetNodeResponse, Status> {
        self.require_synced()?;
        let cluster = self.cluster_state.cluster();
        let id = cluster
            .id(name)
            .ok_or_else(|| Status::not_found("no Node, report or pod has this node's name"))?;
        let mut occupants: Vec<_> = cluster.occupants().filter(|occupant| occupant.node == name).collect();
        occupants.sort_unstable_by_key(|occupant| &occupant.uid);
        let occupants = occupants.into_iter().take(MAX_OCCUPANTS).map(Wire::to_wire).collect();
        Ok(GetNodeResponse {
            state: Some(self.describe(name, id)),
            occupants,
            cursor: Some(self.cluster_state.cursor()),
        })
    }

    /// The page token is the last name of the page before.
    pub(crate) fn nodes_after(&self, name: &str) -> Result<ListNodesResponse, Status> {
        self.require_synced()?;
        let cluster = self.cluster_state.cluster();
        let mut rest: Vec<_> = cluster
            .nodes()
            .map(|(id, node)| (&node.name, id))
            .filter(|(next, _)| next.as_str() > name)
            .collect();
        rest.sort_unstable();
        let (mut nodes, mut bytes) = (Vec::new(), 0);
        for &(name, id) in rest.iter().take(PAGE_LEN) {
            let state = self.describe(name, id);
            bytes += state.encoded_len();
            if bytes > BATCH_BYTES && !nodes.is_empty() {
                break;
            }
            nodes.push(state);
        }
        let last = nodes.last().filter(|_| nodes.len() < rest.len());
        let next_page_token = last.map(|node| node.name.clone()).unwrap_or_default();
        Ok(ListNodesResponse { nodes, next_page_token, cursor: Some(self.cluster_state.cursor()) })
    }

    fn describe(&self, name: &str, id: NodeId) -> NodeState {
        let (cluster, freshness) =
            (self.cluster_state.cluster(), self.offers.freshness(name, Instant::now()));
        NodeState {
            name: name.into(),
            node: cluster.node(id).map(Wire::to_wire),
            report: cluster.report(id).map(Wire::to_wire),
            allocatable: cluster.allocatable(id).to_wire(),
            requested: cluster.requested(id).to_wire(),
            reserved: cluster.reserved(id).to_wire(),
            report_age_seconds: freshness.map(|(age, _)| age.as_secs()),
            report_stale: freshness.is_some_and(|(_, is_lease_fresh)| !is_lease_fresh),
        }
    }

    pub(crate) fn status(&self) -> GetStatusResponse {
        let watches = self.watches.iter().map(|(&kind, watch)| WatchStatus {
            kind: kind.into(),
            listed: watch.is_listed,
            error: watch.failure.clone().unwrap_or_default(),
        });
        GetStatusResponse {
            version: env!("CARGO_PKG_VERSION").into(),
            leader: self.followed().unwrap_or_default(),
            scheduler_names: self.store.scheduler_names().iter().map(ToString::to_string).collect(),
            watches: watches.collect(),
            ..self.inquiry().map(|leader| leader.status()).unwrap_or_default()
        }
    }

    pub(crate) fn units(&self, limit: u32) -> Result<ListUnitsResponse, Status> {
        Ok(self.inquiry()?.units(limit))
    }

    pub(crate) fn unit(&self, request: GetUnitRequest) -> Result<GetUnitResponse, Status> {
        self.inquiry()?.unit(request)
    }

    fn followed(&self) -> Option<String> {
        if let LeaseStatus::Following(address) = &self.lease_status { Some(clip(address)) } else { None }
    }

    fn inquiry(&self) -> Result<Inquiry<'_>, Status> {
        let leader = self.leader.as_ref().ok_or_else(|| {
            let other = self.followed().map_or(" yet".into(), |address| format!("; {address} does"));
            Status::failed_precondition(format!("this cache does not lead{other}"))
        })?;
        Ok(Inquiry { leader, store: &self.store, cluster: self.cluster_state.cluster() })
    }
}
