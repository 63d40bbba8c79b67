//! The PersistentVolumeClaims of this node's unfinished pods. Each has its own watch, because no selector matches
//! them all.

use std::collections::{BTreeMap, BTreeSet};

use futures::StreamExt;
use kube::Client;
use tokio::sync::watch;
use tokio_stream::StreamMap;
use ullage_k8s::{Event, Watch, local};
use ullage_mesh::Mesh;
use ullage_model::Name;

use super::{Latest, Objects};
use crate::health::{Health, WithHealth};

const NAME: &str = "claims";
/// Each watch is a connection.
const MAX_WATCHED: usize = 512;

/// A namespace and a name.
type Key = (Name, Name);

#[derive(Debug)]
pub(crate) struct Claims {
    /// The volume of each claim in use.
    volumes: BTreeMap<Key, WithHealth<Name>>,
    /// The health of the list of pods, which says which claims are in use.
    pods: Health,
    /// Once true, a new pod's claim does not make the informer unsynced again.
    has_synced: bool,
}

impl Claims {
    /// The claim's volume name, which is empty if the claim is unbound, gone or not in use here.
    pub(crate) fn volume(&self, namespace: &str, claim: &str) -> WithHealth<Name> {
        let known = self.volumes.get(&(namespace.into(), claim.into()));
        known.cloned().unwrap_or_else(|| WithHealth::new(self.pods.clone()))
    }

    pub(crate) fn health(&self) -> Health {
        let mut health = if self.has_synced { self.pods.clone() } else { Health::new(NAME) };
        let parts = self.volumes.values().map(|volume| &volume.health);
        for part in parts.chain([&self.pods]) {
            health.limit_to(part);
        }
        health
    }
}

pub(super) fn follow(
    mesh: &Mesh,
    client: Client,
    mut pods: Latest<Objects<local::Pod>>,
) -> watch::Receiver<Claims> {
    let claims = Claims { volumes: BTreeMap::new(), pods: Health::new(NAME), has_synced: false };
    let (sender, receiver) = watch::channel(claims);
    mesh.spawn(async move {
        let mut watches = StreamMap::new();
        loop {
            tokio::select! {
                Ok(()) = pods.changed() => sender.send_modify(|claims| {
                    let pods = pods.borrow_and_update();
                    claims.pods = pods.health.renamed(NAME);
                    let wanted = in_use(&pods.value);
                    for (key, _) in claims.volumes.extract_if(.., |key, _| !wanted.contains(key)) {
                        watches.remove(&key);
                    }
                    for key in wanted {
                        if watches.contains_key(&key) {
                            continue;
                        }
                        let mut volume = WithHealth::new(Health::new(NAME));
                        if watches.len() < MAX_WATCHED {
                            let watch = Watch::<local::Claim>::named(&client, &key.0, &key.1);
                            watches.insert(key.clone(), watch.into_stream().boxed());
                        } else {
                            volume.health.failed(&format!("this node's pods use more than {MAX_WATCHED} claims"));
                        }
                        claims.volumes.insert(key, volume);
                    }
                }),
                Some((key, event)) = watches.next() => sender.send_modify(|claims| {
                    if let Some(volume) = claims.volumes.get_mut(&key) {
                        apply(volume, event);
                    }
                }),
                else => return,
            }
            sender.send_if_modified(|claims| {
                let is_read = |(key, volume): (_, &WithHealth<Name>)| volume.health.is_synced() || !watches.contains_key(key);
                claims.has_synced |= claims.pods.is_synced() && claims.volumes.iter().all(is_read);
                false
            });
        }
    });
    receiver
}

fn in_use(pods: &Objects<local::Pod>) -> BTreeSet<Key> {
    let unfinished = pods.values().filter(|pod| !pod.common.phase.is_terminal());
    unfinished
        .flat_map(|pod| pod.claims.iter().map(|claim| (pod.common.namespace.clone(), claim.clone())))
        .collect()
}

fn apply(volume: &mut WithHealth<Name>, event: Event<local::Claim>) {
    match event {
        Event::Added(claim) | Event::Updated(claim) => volume.value = claim.volume_name,
        Event::Deleted(_) => volume.value = Name::default(),
        Event::Synced | Event::Alive | Event::Skipped => {}
        Event::Failed(error) => return volume.health.failed(&error),
    }
    volume.health.succeeded();
}
