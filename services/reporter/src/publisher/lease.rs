//! The Lease that vouches for a node's reclaimed capacity. The cache counts none without it.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api, Client,
    api::{DeleteParams, Patch, PatchParams},
};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};
use ullage_k8s::{RequestError, within_deadline};
use ullage_model::Name;

use super::FIELD_MANAGER;

/// As for the kubelet's own Lease.
const DURATION_SECONDS: u32 = 40;
const RENEW_EVERY: Duration = Duration::from_secs(10);
const GIVE_UP_DEADLINE: Duration = Duration::from_secs(2);
const MAX_NAME_BYTES: usize = 253;

pub(super) struct NodeLease {
    api: Api<Lease>,
    namespace: String,
    name: String,
    holder: String,
    due: Instant,
}

impl NodeLease {
    pub(super) fn new(client: &Client, node_name: &str) -> Self {
        let (api, namespace) = (Api::default_namespaced(client.clone()), client.default_namespace().into());
        Self { api, namespace, name: name_for(node_name), holder: node_name.into(), due: Instant::now() }
    }

    /// `NAMESPACE/NAME`.
    pub(super) fn reference(&self) -> Name {
        format!("{}/{}", self.namespace, self.name).into()
    }

    pub(super) fn due(&self) -> Instant {
        self.due
    }

    pub(super) async fn renew_if_due(&mut self, owners: &[Value]) -> Result<(), RequestError> {
        let now = Instant::now();
        if now >= self.due {
            let renewed = format!("{:.6}", jiff::Timestamp::now());
            let lease = json!({
                "apiVersion": "coordination.k8s.io/v1",
                "kind": "Lease",
                "metadata": {"name": self.name, "ownerReferences": owners},
                "spec": {"holderIdentity": self.holder, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": renewed},
            });
            within_deadline(self.api.patch(
                &self.name,
                &PatchParams::apply(FIELD_MANAGER).force(),
                &Patch::Apply(lease),
            ))
            .await?;
            self.due = now + RENEW_EVERY;
        }
        Ok(())
    }

    /// Ends reclaimed placements on this node now. If this fails, the Lease lapses by itself.
    pub(super) async fn give_up(&self) {
        let _ = timeout(GIVE_UP_DEADLINE, self.api.delete(&self.name, &DeleteParams::default())).await;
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
