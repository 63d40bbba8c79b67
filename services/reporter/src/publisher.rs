//! The one writer: keeps the node's CustomNodeResource equal to the board, and its Lease alive.

mod lease;
mod object;

use std::time::Duration;

use kube::Client;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};
use ullage_k8s::{Event, Node, RequestError, Watch, cnr};
use ullage_mesh::{Mesh, Pending, Retry, Span};
use ullage_model::Name;

use self::{lease::NodeLease, object::CnrWriter};
use crate::board::Board;

const FIELD_MANAGER: &str = "ullage-reporter";
/// After a write, changes gather for this long, so that a flood of reports is a trickle of writes.
const PAUSE: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

pub(crate) struct Publisher {
    node_name: Name,
    board: Board,
    nodes: Watch<Node>,
    cnrs: Watch<cnr::Observed>,
    /// The Node's UID, while there is one.
    owner: Option<Name>,
    writer: CnrWriter,
    lease: NodeLease,
    /// Each is dropped when its watch has listed.
    unlisted: [Option<Pending>; 2],
}

impl Publisher {
    pub(crate) fn new(mesh: &Mesh, client: &Client, node_name: Name, board: Board) -> Self {
        let lease = NodeLease::new(client, &node_name);
        Self {
            board,
            nodes: Watch::with_field(client, "metadata.name", &node_name),
            cnrs: Watch::with_field(client, "metadata.name", &node_name),
            owner: None,
            writer: CnrWriter::new(client, node_name.clone(), lease.reference()),
            lease,
            unlisted: ["the Node", "the CustomNodeResource"].map(|what| Some(mesh.pending(what))),
            node_name,
        }
    }

    pub(crate) async fn run(mut self, stopping: impl Future<Output = ()>) {
        tokio::select! {
            () = self.keep_published() => {}
            () = stopping => {}
        }
        self.lease.give_up().await;
    }

    async fn keep_published(&mut self) {
        let mut changes = self.board.subscribe();
        let mut retry = Retry::new("publishing the node's report", MAX_BACKOFF);
        let mut cause = Span::default();
        loop {
            let can_write = self.unlisted.iter().all(Option::is_none) && self.cnrs.is_served();
            // When to publish again if nothing happens.
            let mut due = None;
            if can_write {
                due = Some(match self.publish(&mut cause).await {
                    Ok(()) => {
                        retry.succeeded();
                        self.lease.due()
                    }
                    Err(error) => {
                        retry.failed(&error.to_string()).await;
                        Instant::now()
                    }
                });
            }
            tokio::select! {
                biased;
                event = self.nodes.next() => self.on_node(event),
                event = self.cnrs.next() => self.on_cnr(event),
                _ = changes.changed() => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
        }
    }

    /// The Lease vouches for the report, so it is renewed only once the report is written.
    async fn publish(&mut self, cause: &mut Span) -> Result<(), RequestError> {
        let (fields, new_cause) = self.board.take_merged();
        if new_cause.is_sampled() || !cause.is_sampled() {
            *cause = new_cause;
        }
        let owner = |uid| json!({"apiVersion": "v1", "kind": "Node", "name": self.node_name, "uid": uid, "controller": true});
        let owners: Vec<Value> = self.owner.iter().map(owner).collect();
        let has_written = self.writer.write(&fields, &owners, cause).await?;
        *cause = Span::default();
        self.lease.renew_if_due(&owners).await?;
        if has_written {
            sleep(PAUSE).await;
        }
        Ok(())
    }

    fn on_node(&mut self, event: Event<Node>) {
        match event {
            Event::Applied(node) => self.owner = Some(node.uid),
            Event::Deleted(_) => self.owner = None,
            Event::Synced => self.unlisted[0] = None,
            Event::Alive | Event::Failed(_) => {}
        }
    }

    fn on_cnr(&mut self, event: Event<cnr::Observed>) {
        match event {
            Event::Applied(cnr) => self.writer.observe(Some(&cnr)),
            Event::Deleted(_) => self.writer.observe(None),
            Event::Synced => self.unlisted[1] = None,
            Event::Alive | Event::Failed(_) => {}
        }
    }
}
