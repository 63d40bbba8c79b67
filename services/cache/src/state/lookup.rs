//! Answers about nodes.

use prost::Message;
use tonic::Status;
use ullage_mirror::Wire;
use ullage_model::{Cluster, NodeId};
use ullage_proto::cache::{GetNodeResponse, ListNodesResponse, NodeState};

use super::State;
use crate::feed::BATCH_BYTES;

const PAGE_LEN: usize = 500;
const MAX_OCCUPANTS: usize = 4096;

impl State {
    pub(crate) fn node(&self, name: &str) -> Result<GetNodeResponse, Status> {
        self.require_synced()?;
        let cluster = self.picture.cluster();
        let id = cluster
            .id(name)
            .ok_or_else(|| Status::not_found("no Node, report or pod has this node's name"))?;
        let mut occupants: Vec<_> = cluster.occupants().filter(|occupant| occupant.node == name).collect();
        occupants.sort_unstable_by_key(|occupant| &occupant.uid);
        let occupants = occupants.into_iter().take(MAX_OCCUPANTS).map(Wire::to_wire).collect();
        Ok(GetNodeResponse {
            state: Some(describe(cluster, name, id)),
            occupants,
            cursor: Some(self.picture.cursor()),
        })
    }

    /// The page token is the last name of the page before.
    pub(crate) fn nodes_after(&self, name: &str) -> Result<ListNodesResponse, Status> {
        self.require_synced()?;
        let cluster = self.picture.cluster();
        let mut rest: Vec<_> = cluster
            .nodes()
            .map(|(id, node)| (&node.name, id))
            .filter(|(next, _)| next.as_str() > name)
            .collect();
        rest.sort_unstable();
        let (mut nodes, mut bytes) = (Vec::new(), 0);
        for &(name, id) in rest.iter().take(PAGE_LEN) {
            let state = describe(cluster, name, id);
            bytes += state.encoded_len();
            if bytes > BATCH_BYTES && !nodes.is_empty() {
                break;
            }
            nodes.push(state);
        }
        let last = nodes.last().filter(|_| nodes.len() < rest.len());
        let next_page_token = last.map(|node| node.name.clone()).unwrap_or_default();
        Ok(ListNodesResponse { nodes, next_page_token, cursor: Some(self.picture.cursor()) })
    }
}

fn describe(cluster: &Cluster, name: &str, id: NodeId) -> NodeState {
    NodeState {
        name: name.into(),
        node: cluster.node(id).map(Wire::to_wire),
        report: cluster.report(id).map(Wire::to_wire),
        allocatable: cluster.offered(id).to_wire(),
        requested: cluster.requested(id).to_wire(),
        reserved: cluster.reserved(id).to_wire(),
    }
}
