//! Asks Kubernetes to bind a claim, in the way that its volume controller and provisioners expect.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use ullage_k8s::{
    RequestError,
    storage::{BOUND_BY_CONTROLLER, SELECTED_NODE},
    within_deadline,
};

use crate::writes::VolumeWrite;

/// Each patch has the version that was read, so a volume that someone else has just taken is not taken again.
pub(super) async fn patch(
    client: &Client,
    VolumeWrite { claim, volume, node, .. }: &VolumeWrite,
) -> Result<(), RequestError> {
    let ((namespace, name), params) = (claim.key.split_once('/').unwrap_or_default(), PatchParams::default());
    let Some((volume, version)) = volume else {
        let patch = json!({"metadata": {"resourceVersion": claim.resource_version, "annotations": {SELECTED_NODE: node}}});
        let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace);
        return within_deadline(claims.patch(name, &params, &Patch::Merge(patch))).await.map(drop);
    };
    let reference = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": namespace, "name": name, "uid": claim.uid});
    let patch = json!({
        "metadata": {"resourceVersion": version, "annotations": {BOUND_BY_CONTROLLER: "yes"}},
        "spec": {"claimRef": reference},
    });
    let volumes = Api::<PersistentVolume>::all(client.clone());
    within_deadline(volumes.patch(volume, &params, &Patch::Merge(patch))).await.map(drop)
}
