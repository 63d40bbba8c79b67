//! Asks Kubernetes to bind a claim, in the way that its volume controller and provisioners expect.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use ullage_k8s::{
    RequestError,
    storage::{BOUND_BY_CONTROLLER, SELECTED_NODE},
    within_deadline,
};

use super::Binder;
use crate::{
    actor::Input,
    state::{VolumeResult, VolumeWrite},
};

impl Binder {
    pub(crate) fn prepare(&self, write: VolumeWrite) {
        let binder = self.clone();
        tokio::spawn(async move {
            let place = binder.first_attempts.acquire().await;
            if binder.lease_status.borrow().time_left_in(write.term).is_none() {
                return;
            }
            let result = binder.patch(&write).await;
            drop(place);
            if let Err(error) = result {
                let why = format!("cannot bind the claim {}: {error}", write.claim.key);
                let result = VolumeResult { unit: write.unit, commit: write.commit, why };
                let _ = binder.inbox.send(Input::VolumeWritten(result)).await;
            }
        });
    }

    /// Each patch has the version that was read, so a volume that someone else has just taken is not taken again.
    async fn patch(&self, VolumeWrite { claim, volume, node, .. }: &VolumeWrite) -> Result<(), RequestError> {
        let ((namespace, name), params) =
            (claim.key.split_once('/').unwrap_or_default(), PatchParams::default());
        let Some((volume, version)) = volume else {
            let patch = json!({"metadata": {"resourceVersion": claim.resource_version, "annotations": {SELECTED_NODE: node}}});
            let claims = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), namespace);
            return within_deadline(claims.patch(name, &params, &Patch::Merge(patch))).await.map(drop);
        };
        let reference = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": namespace, "name": name, "uid": claim.uid});
        let patch = json!({
            "metadata": {"resourceVersion": version, "annotations": {BOUND_BY_CONTROLLER: "yes"}},
            "spec": {"claimRef": reference},
        });
        let volumes = Api::<PersistentVolume>::all(self.client.clone());
        within_deadline(volumes.patch(volume, &params, &Patch::Merge(patch))).await.map(drop)
    }
}
