//! The tasks that watch Kubernetes for the actor. Objects are decoded here, off the actor's thread.

use kube::Client;
use tokio::sync::watch;
use ullage_k8s::{Event, Kind, Pod, Watch};
use ullage_mesh::Mesh;

use crate::{
    actor::{Inbox, Input},
    election::Standing,
};

pub(crate) fn spawn(mesh: &Mesh, client: &Client, inbox: &Inbox, standing: watch::Receiver<Standing>) {
    mesh.spawn(forward(Watch::all(client), inbox.clone(), Input::Node));
    mesh.spawn(forward(Watch::all(client), inbox.clone(), Input::Report));
    mesh.spawn(forward(Watch::in_own_namespace(client), inbox.clone(), Input::Lease));
    mesh.spawn(forward_pods(Watch::all(client), inbox.clone(), standing));
}

async fn forward<K: Kind>(mut watch: Watch<K>, inbox: Inbox, input: fn(Event<K>) -> Input) {
    while inbox.send(input(watch.next().await)).await.is_ok() {}
}

/// A standby's watch may lag behind the old leader's binds, so each term begins with a new list.
async fn forward_pods(mut watch: Watch<Pod>, inbox: Inbox, mut standing: watch::Receiver<Standing>) {
    let mut listed_for = None;
    loop {
        let event = tokio::select! {
            event = watch.next() => event,
            Ok(()) = standing.changed() => {
                let term = standing.borrow().term();
                if term.is_some() && term != listed_for {
                    listed_for = term;
                    watch.relist();
                }
                continue;
            }
        };
        if inbox.send(Input::Pod { event, listed_for }).await.is_err() {
            return;
        }
    }
}
