//! When the ResourceClaims of pods without a node are taken back, and what their writes mean for other decisions.
//!
//! A pending pod may have allocated claims from an earlier term. It is placed with them if it can be, so that a partially
//! bound gang keeps its devices. Otherwise it gives them up.

use std::collections::BTreeSet;

use ullage_model::{FilterFailure, Name, Place, Violation};

use crate::{
    claims::ClaimUpdater, context::Context, key::UnitKey, pre_enqueue::PreEnqueue, store::PodStore,
    unit_pods::UnitPods,
};

/// Frees the devices that are allocated for these pods, which have no place.
pub(super) fn release<'a>(uids: impl Iterator<Item = &'a Name>, claims: &mut ClaimUpdater, cx: &mut Context) {
    let store = cx.store;
    for pod in uids.filter_map(|uid| store.pod(uid)).filter(|pod| pod.devices.is_some()) {
        if pod.node.is_none() && cx.cluster.occupant(&pod.uid).is_none() {
            claims.release(pod, true, cx);
        }
    }
}

/// Frees the devices of the pending pods that cannot enter the queue. A claim for extended resources is never used again.
pub(super) fn take_back_leftovers(
    pods: &UnitPods,
    outcome: &PreEnqueue,
    claims: &mut ClaimUpdater,
    cx: &mut Context,
) {
    let mut with_devices = pods.pending.iter().filter(|pod| pod.devices.is_some()).peekable();
    if with_devices.peek().is_none() {
        return;
    }
    let queued = match outcome {
        PreEnqueue::NothingToPlace => return,
        PreEnqueue::Blocked(_) => BTreeSet::new(),
        PreEnqueue::Schedulable(unit, _) => unit.members.iter().map(|member| &member.uid).collect(),
    };
    for pod in with_devices {
        if queued.contains(&pod.uid) {
            claims.delete_extended_claims(pod, cx);
        } else {
            let devices = cx.cluster.devices();
            let is_overallocated = pod
                .devices
                .iter()
                .flat_map(|it| it.claim_keys())
                .any(|key| devices.overallocated_by(key).is_some());
            claims.release(pod, is_overallocated, cx);
        }
    }
}

/// A pod cannot be placed while it is not known which devices its claims have.
pub(super) fn check_none_is_written(place: &Place, claims: &ClaimUpdater) -> Result<(), Violation> {
    match place.placements.iter().find(|it| claims.is_busy_with(&it.uid)) {
        Some(placement) => Err(Violation::DoesNotFit {
            placement: placement.clone(),
            misfit: FilterFailure::Insufficient(
                "devices, until its ResourceClaims have been released".into(),
            ),
        }),
        None => Ok(()),
    }
}

/// The units of the pods that share a claim with the placed ones.
pub(super) fn units_sharing(place: &Place, store: &PodStore) -> Vec<UnitKey> {
    let needs = place.placements.iter().filter_map(|it| store.pod(&it.uid)?.devices.as_ref());
    let keys = BTreeSet::from_iter(needs.flat_map(|it| it.claim_keys()));
    keys.into_iter().flat_map(|key| store.units_claiming(key)).collect()
}

/// What is wrong with the claims of a pod whose bind took effect after it was given up. Its kubelet would never start a pod
/// that a claim is not reserved for.
pub(super) fn violation_by_late_bind(
    uid: &Name,
    keys: &[Name],
    claims: &ClaimUpdater,
    cx: &Context,
) -> Option<String> {
    let devices = cx.cluster.devices();
    keys.iter().find_map(|key| {
        if claims.is_releasing(uid) || devices.claim(key).is_none_or(|claim| !claim.users.contains(uid)) {
            return Some(format!("the ResourceClaim {key} is no longer reserved for it"));
        }
        Some(format!("another claim has its device {} too", devices.overallocated_by(key)?))
    })
}
