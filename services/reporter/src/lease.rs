//! The node's Lease. The cache counts a node's reclaimed resources only while this Lease is fresh.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api, Client,
    api::{DeleteParams, Patch, PatchParams},
};
use ring::digest::{SHA256, digest};
use serde_json::json;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use ullage_k8s::{Kind, RequestError, cnr, within_deadline};
use ullage_mesh::Retry;

use crate::{FIELD_MANAGER, owner::Owner, store::ReportStore};

/// As for the kubelet's own Lease.
const DURATION_SECONDS: u32 = 40;
const RENEW_EVERY: Duration = Duration::from_secs(10);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
const DELETE_DEADLINE: Duration = Duration::from_secs(2);
const MAX_NAME_BYTES: usize = 253;

pub(crate) struct NodeLease {
    api: Api<Lease>,
    namespace: String,
    name: String,
    holder: String,
}

impl NodeLease {
    pub(crate) fn new(client: &Client, node_name: &str) -> Self {
        let api = Api::default_namespaced(client.clone());
        let namespace = client.default_namespace().into();
        Self { api, namespace, name: name_for(node_name), holder: node_name.into() }
    }

    /// `NAMESPACE/NAME`.
    pub(crate) fn reference(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Renews the Lease until `stopping` completes, and then deletes it.
    pub(crate) async fn hold(
        self,
        store: ReportStore,
        owner: watch::Receiver<Owner>,
        stopping: impl Future<Output = ()>,
    ) {
        tokio::select! {
            () = self.keep_renewed(store, owner) => {}
            () = stopping => {}
        }
        // Deleting the Lease stops reclaimed pods from being placed on the node now. If that fails, the Lease expires
        // by itself.
        let _ = timeout(DELETE_DEADLINE, self.api.delete(&self.name, &DeleteParams::default())).await;
    }

    /// A fresh Lease says that the report is current, so the Lease is renewed only while writing the report succeeds.
    async fn keep_renewed(&self, store: ReportStore, owner: watch::Receiver<Owner>) {
        let mut states = store.subscribe();
        let kind = cnr::Observed::resource().kind;
        let mut retry = Retry::new("renewing the node's Lease", MAX_BACKOFF);
        while states.wait_for(|state| state.is_written(&kind)).await.is_ok() {
            let owner = owner.borrow().clone();
            match self.renew(&owner).await {
                Ok(()) => {
                    retry.succeeded();
                    sleep(RENEW_EVERY).await;
                }
                Err(error) => retry.failed(&error.to_string()).await,
            }
        }
    }

    async fn renew(&self, owner: &Owner) -> Result<(), RequestError> {
        let renewed = format!("{:.6}", jiff::Timestamp::now());
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": self.name, "ownerReferences": Vec::from_iter(owner.reference())},
            "spec": {"holderIdentity": self.holder, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": renewed},
        });
        let params = PatchParams::apply(FIELD_MANAGER).force();
        within_deadline(self.api.patch(&self.name, &params, &Patch::Apply(lease))).await.map(drop)
    }
}

fn name_for(node_name: &str) -> String {
    let name = format!("ullage-node-{node_name}");
    if name.len() <= MAX_NAME_BYTES {
        return name;
    }
    let hash: String =
        digest(&SHA256, node_name.as_bytes()).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    format!("ullage-node-{hash}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_node_names_get_distinct_valid_leases() {
        let names = ["a", "b"].map(|last| name_for(&("n".repeat(252) + last)));
        assert!(names[0] != names[1] && names.iter().all(|name| name.len() <= MAX_NAME_BYTES));
        assert_eq!(name_for("n1"), "ullage-node-n1");
    }
}
