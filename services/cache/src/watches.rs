//! The tasks that watch Kubernetes for the handlers. Objects are decoded here, off the actor's thread.

use kube::Client;
use tokio::sync::watch;
use ullage_k8s::Watch;
use ullage_mesh::Mesh;

use crate::{
    actor::{Inbox, Input},
    binder::InFlight,
    election::LeaseStatus,
    state::handlers::{Handler, Registry},
};

#[derive(Clone)]
pub(crate) struct Watches {
    pub(crate) mesh: Mesh,
    pub(crate) client: Client,
    pub(crate) inbox: Inbox,
    pub(crate) lease_status: watch::Receiver<LeaseStatus>,
    pub(crate) binds: InFlight,
    pub(crate) reopen_seconds: u32,
}

impl Registry for Watches {
    fn add<H: Handler>(&mut self) {
        self.mesh
            .spawn(self.clone().forward::<H>(H::watch(&self.client).reopened_every(self.reopen_seconds)));
    }
}

impl Watches {
    async fn forward<H: Handler>(mut self, mut watch: Watch<H::Object>) {
        let mut listed_for = None;
        loop {
            let event = tokio::select! {
                event = watch.next() => event,
                Ok(()) = self.lease_status.changed(), if H::IS_LISTED_EACH_TERM => {
                    let term = self.lease_status.borrow().term();
                    if term.is_some() && term != listed_for {
                        // This process may have led the term before, and the list must show those binds too.
                        self.binds.answered().await;
                        listed_for = term;
                        watch.relist();
                    }
                    continue;
                }
            };
            let handle = Input::call(move |state, now| state.handle::<H>(event, listed_for, now));
            if self.inbox.send(handle).await.is_err() {
                return;
            }
        }
    }
}
