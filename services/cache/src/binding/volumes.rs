//! The pre-bind step that has a commit's PersistentVolumeClaims bound.
//!
//! The leader names a volume or a node for each claim, and Kubernetes' volume controller and provisioners do the rest.

use foldhash::HashMap;
use ullage_k8s::{Condition, storage::Claim};
use ullage_model::{Mount, Name};

use super::pre_bind::{PreBindStep, Progress, StepError, assumed_pod};
use crate::{
    context::Context,
    key::UnitKey,
    reason::Reason,
    writes::{Bind, VolumeWrite, Write},
};

#[derive(Debug)]
pub(super) struct VolumeBinding {
    unit: UnitKey,
    first_unbound: Name,
    /// The claims that have been written, each with the last resource version known to be from before that.
    written: HashMap<Name, Name>,
}

/// What one claim needs next.
enum Next {
    Nothing,
    Wait,
    /// With the name and resource version of the volume, unless one is to be provisioned.
    Write(Option<(Name, Name)>),
}

/// Why a claim cannot be bound as it was placed. The text follows the claim's name.
#[derive(Debug, PartialEq, thiserror::Error)]
enum ClaimError {
    #[error("is bound to a volume that the node cannot reach")]
    Unreachable,
    #[error("could not be provisioned on the selected node")]
    ProvisioningFailed,
    #[error("has another node selected")]
    OtherNodeSelected,
    #[error("was to be bound to a volume that is no longer available")]
    VolumeTaken,
}

impl VolumeBinding {
    /// `None` if all the claims of these pods are bound.
    pub(super) fn for_binds(unit: &UnitKey, binds: &[Bind], cx: &Context) -> Option<Box<dyn PreBindStep>> {
        let pods = binds.iter().filter_map(|bind| cx.cluster.occupant(&bind.pod.uid));
        let is_bound = |mount: &Mount| cx.store.volumes().claim(&mount.claim).is_some_and(|it| it.is_bound);
        let unbound = pods.flat_map(|pod| &pod.mounts).find(|mount| !is_bound(mount))?;
        Some(Box::new(Self {
            unit: unit.clone(),
            first_unbound: unbound.claim.clone(),
            written: HashMap::default(),
        }))
    }

    fn next(&mut self, claim: &Claim, mount: &Mount, node: &Name, cx: &Context) -> Result<Next, ClaimError> {
        let volumes = cx.store.volumes();
        if let Some(volume) = volumes.volume_of(claim) {
            let affinity = volume.model.nodes.as_ref().zip(cx.cluster.node_named(node));
            if affinity.is_some_and(|(affinity, node)| !affinity.matches(node)) {
                return Err(ClaimError::Unreachable);
            }
            return Ok(if claim.is_bound { Next::Nothing } else { Next::Wait });
        }
        if claim.volume.is_some() {
            return Ok(Next::Wait);
        }
        if let Some(selected) = &claim.selected_node {
            if selected != node && !claim.shape.is_for_many_nodes() {
                return Err(ClaimError::OtherNodeSelected);
            }
            self.written.insert(claim.key.clone(), Name::default());
            return Ok(Next::Wait);
        }
        let volume = match volumes.volume(&mount.chosen) {
            _ if mount.chosen.is_empty() => None,
            Some(volume) if volume.is_available => {
                Some((volume.name.clone(), volume.resource_version.clone()))
            }
            _ => return Err(ClaimError::VolumeTaken),
        };
        match self.written.insert(claim.key.clone(), claim.resource_version.clone()) {
            None => Ok(Next::Write(volume)),
            // A provisioner that cannot make the volume on the node removes the selected-node annotation.
            Some(before) if volume.is_none() && before != claim.resource_version => {
                Err(ClaimError::ProvisioningFailed)
            }
            Some(_) => Ok(Next::Wait),
        }
    }
}

impl PreBindStep for VolumeBinding {
    fn condition(&self) -> Option<Condition> {
        let claim = &self.first_unbound;
        let message =
            format!("the pod has a node, and waits until the claim {claim} and any others are bound");
        Some(Reason::BindingVolumes.with(message))
    }

    fn failure_reason(&self) -> Reason {
        Reason::VolumeBindingFailed
    }

    fn advance(
        &mut self,
        binds: &[Bind],
        cx: &Context,
        writes: &mut Vec<Write>,
    ) -> Result<Progress, StepError> {
        let mut awaited = None;
        for bind @ Bind { node, commit, .. } in binds {
            let assumed = assumed_pod(bind, cx)?;
            for mount in &assumed.mounts {
                let Some(claim) = cx.store.volumes().claim(&mount.claim).filter(|it| !it.is_unusable) else {
                    return Err(format!("the claim {} is being deleted", mount.claim).into());
                };
                let next = self.next(claim, mount, node, cx).map_err(|error| StepError {
                    message: format!("the claim {} {error}", claim.key),
                    failed_node: (error == ClaimError::ProvisioningFailed).then(|| node.clone()),
                })?;
                match next {
                    Next::Nothing => continue,
                    Next::Wait => {}
                    Next::Write(volume) => {
                        let write = VolumeWrite {
                            unit: self.unit.clone(),
                            commit: *commit,
                            claim: claim.clone(),
                            volume,
                            node: node.clone(),
                        };
                        writes.push(Write::Volume(write.into()));
                    }
                }
                awaited = Some(&claim.key);
            }
        }
        Ok(awaited
            .map_or(Progress::Done, |claim| Progress::Waiting(format!("the claim {claim} was not bound"))))
    }

    /// Kubernetes has no safe way to unbind a claim or to stop provisioning, so what was written stays, as it does with
    /// kube-scheduler. Forgetting the pods frees the volumes that were chosen and not yet written.
    fn undo(&mut self, _: &[Bind], _: &mut Vec<Write>) {}
}
