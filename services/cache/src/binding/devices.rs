//! The pre-bind step that waits until a commit's ResourceClaims are allocated and reserved for its pods, and until the
//! drivers report their binding conditions.
//!
//! The [writes](crate::claims) start when the pods are assumed, and are taken back when they are forgotten.

use ullage_k8s::{Condition, devices::BindingState};
use ullage_model::Name;

use super::pre_bind::{PreBindStep, Progress, StepError, assumed_pod};
use crate::{
    context::Context,
    reason::Reason,
    writes::{Bind, Write},
};

#[derive(Debug)]
pub(super) struct DeviceBinding {
    /// Each claim's key, with the UID of a pod that needs it.
    claims: Vec<(Name, Name)>,
    /// So many of those are known to have been written.
    written: usize,
    /// The first claim that has binding conditions.
    conditional: Option<Name>,
}

impl DeviceBinding {
    /// `None` if there are no claims.
    pub(super) fn for_claims(claims: Vec<(Name, Name)>, cx: &Context) -> Option<Box<dyn PreBindStep>> {
        let devices = cx.cluster.devices();
        let has_conditions = |key: &&Name| {
            let results = devices.claim(key).into_iter().flat_map(|it| &it.devices);
            results.filter_map(|it| devices.device(&it.device)).any(|it| !it.binding_conditions.is_empty())
        };
        let conditional = claims.iter().map(|(key, _)| key).find(has_conditions).cloned();
        (!claims.is_empty()).then(|| Box::new(Self { claims, written: 0, conditional }) as _)
    }
}

impl PreBindStep for DeviceBinding {
    /// The writes alone take too little time to be worth one more.
    fn condition(&self) -> Option<Condition> {
        let claim = self.conditional.as_ref()?;
        let message =
            format!("the pod has a node, and waits until the devices of the ResourceClaim {claim} are ready");
        Some(Reason::BindingDevices.with(message))
    }

    fn failure_reason(&self) -> Reason {
        Reason::DeviceBindingFailed
    }

    fn advance(&mut self, binds: &[Bind], cx: &Context, _: &mut Vec<Write>) -> Result<Progress, StepError> {
        while let Some((key, uid)) = self.claims.get(self.written) {
            if cx.cluster.assumed_claims().is_assumed_for(key, uid) {
                return Ok(Progress::Waiting(format!("the ResourceClaim {key} was not written")));
            }
            self.written += 1;
        }
        for bind in binds {
            assumed_pod(bind, cx)?;
        }
        let mut progress = Progress::Done;
        for (key, uid) in &self.claims {
            let fault = |why: String| Err(format!("the ResourceClaim {key} {why}").into());
            let Some(claim) =
                cx.store.devices().claim(key).filter(|it| it.reserved_for.iter().any(|it| it.uid == *uid))
            else {
                return fault("is no longer reserved for its pod".into());
            };
            // Another scheduler may have taken the device at the same time. If a pod uses the claim, it is too late.
            let is_unused = || {
                claim
                    .reserved_for
                    .iter()
                    .all(|it| cx.cluster.occupant(&it.uid).is_none_or(|it| it.is_assumed()))
            };
            if let Some(device) = cx.cluster.devices().overallocated_by(key).filter(|_| is_unused()) {
                return fault(format!("has the device {device}, which another claim has too"));
            }
            match &claim.binding {
                BindingState::Failed(condition) => {
                    return fault(format!("has the failure condition {condition}"));
                }
                BindingState::Waiting(condition) => {
                    progress = Progress::Waiting(format!(
                        "the ResourceClaim {key} did not get the condition {condition}"
                    ));
                }
                _ => {}
            }
        }
        Ok(progress)
    }

    fn undo(&mut self, _: &[Bind], _: &mut Vec<Write>) {}
}
