//! What has been read from Kubernetes, and how each source is doing.

use std::{collections::BTreeMap, sync::Arc};

use kube::Client;
use tokio::{sync::watch, time::Instant};
use ullage_k8s::{Event, Kind, Node, Pod, Watch};
use ullage_mesh::Mesh;
use ullage_model::Name;
use ullage_proto::informer as pb;

/// How one source is doing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Health {
    pub(crate) synced: bool,
    heard: Option<Instant>,
    error: String,
}

impl Health {
    pub(crate) fn succeeded(&mut self) {
        self.heard = Some(Instant::now());
        self.error.clear();
    }

    pub(crate) fn failed(&mut self, error: &str) {
        self.error = ullage_mesh::clip(error);
    }

    pub(crate) fn describe(&self, name: &str) -> pb::Source {
        let age = self.heard.and_then(|at| at.elapsed().try_into().ok());
        pb::Source { name: name.into(), synced: self.synced, age, error: self.error.clone() }
    }
}

/// The objects of one kind, by key.
#[derive(Debug)]
pub(crate) struct Watched<K> {
    pub(crate) objects: BTreeMap<Name, Arc<K>>,
    pub(crate) health: Health,
}

impl<K> Default for Watched<K> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), health: Health::default() }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Sources {
    /// At most one.
    pub(crate) node: watch::Receiver<Watched<Node>>,
    pub(crate) pods: watch::Receiver<Watched<Pod>>,
    pub(crate) usage: watch::Sender<Health>,
}

impl Sources {
    pub(crate) fn watch(mesh: &Mesh, client: &Client, node_name: &str) -> Self {
        Self {
            node: follow(mesh, Watch::with_field(client, "metadata.name", node_name), |node| {
                &node.model.name
            }),
            pods: follow(mesh, Watch::with_field(client, "spec.nodeName", node_name), |pod| &pod.uid),
            usage: watch::Sender::default(),
        }
    }
}

fn follow<K: Kind + Sync>(
    mesh: &Mesh,
    mut watch: Watch<K>,
    key: fn(&K) -> &Name,
) -> watch::Receiver<Watched<K>> {
    let (sender, receiver) = watch::channel(Watched::default());
    mesh.spawn(async move {
        loop {
            let event = watch.next().await;
            sender.send_modify(|Watched { objects, health }| {
                match event {
                    Event::Applied(object) => _ = objects.insert(key(&object).clone(), Arc::new(object)),
                    Event::Deleted(key) => _ = objects.remove(&key),
                    Event::Synced => health.synced = true,
                    Event::Failed(error) => return health.failed(&error),
                }
                health.succeeded();
            });
        }
    });
    receiver
}
