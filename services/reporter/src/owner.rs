//! The Node, which owns everything that the reporter writes.

use kube::Client;
use serde_json::{Value, json};
use tokio::sync::watch;
use ullage_k8s::{Event, Node, Watch};
use ullage_mesh::Mesh;
use ullage_model::Name;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Owner {
    /// The API server has not answered yet.
    #[default]
    Unknown,
    /// There has been no Node so far. Objects are written, and get their owner when it registers.
    Unregistered,
    Node {
        name: Name,
        uid: Name,
    },
    /// Nothing is written, because the garbage collector is removing what the Node owned.
    Deleted,
}

impl Owner {
    pub(crate) fn reference(&self) -> Option<Value> {
        let Self::Node { name, uid } = self else { return None };
        Some(json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid, "controller": true}))
    }
}

pub(crate) fn follow(mesh: &Mesh, client: &Client, node_name: &str) -> watch::Receiver<Owner> {
    let (sender, receiver) = watch::channel(Owner::Unknown);
    let mut nodes = Watch::<Node>::with_field(client, "metadata.name", node_name);
    mesh.spawn(async move {
        loop {
            let event = nodes.next().await;
            sender.send_if_modified(|owner| {
                let new = match event {
                    Event::Added(node) | Event::Updated(node) => {
                        Owner::Node { name: node.model.name, uid: node.uid }
                    }
                    Event::Deleted(_) => Owner::Deleted,
                    Event::Synced if *owner == Owner::Unknown => Owner::Unregistered,
                    Event::Synced | Event::Alive | Event::Skipped | Event::Failed(_) => return false,
                };
                let is_changed = *owner != new;
                *owner = new;
                is_changed
            });
        }
    });
    receiver
}
