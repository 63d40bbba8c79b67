//! The handlers of the kinds of `resource.k8s.io`.

use tokio::time::Instant;
use ullage_k8s::devices::{DeviceClass, DeviceTaintRule, ResourceClaim, ResourceSlice};
use ullage_model::{Name, devices::DeviceChange};

use super::Handler;
use crate::{
    objects::Objects,
    store::{NeededBy, Source},
    unit_change::UnitChange,
    writes::ClaimResult,
};

pub(crate) struct ResourceClaims;

impl Handler for ResourceClaims {
    type Object = ResourceClaim;
    const NAME: &'static str = "resourceclaims";
    const NEEDED_BY: NeededBy = NeededBy::Devices;
    const IS_LISTED_EACH_TERM: bool = true;

    fn add(objects: &mut Objects, claim: ResourceClaim, _: Instant) {
        set_if_later(objects, claim, Source::Watch);
    }

    fn delete(objects: &mut Objects, key: Name, _: Instant) {
        objects.cluster.note_claim_deleted(&key);
        set_claim(objects, &key, None);
    }

    /// A claim that was made and deleted while the watch was down has no event.
    fn listed(objects: &mut Objects) {
        for key in objects.store.devices().abandoned_claims() {
            set_claim(objects, &key, None);
        }
    }
}

/// Stores the claim as a write has left it, so that its devices are held until the watch shows that or later.
pub(crate) fn claim_written(objects: &mut Objects, result: &mut ClaimResult) {
    let Some(claim) = result.claim.take() else { return };
    let is_known = objects.store.devices().claim(&claim.key).is_some();
    if is_known || objects.cluster.assumed_claims().may_exist(&claim.key) {
        let owner = claim.controller.clone().filter(|_| claim.is_for_extended_resources);
        set_if_later(objects, *claim, Source::Answer);
        if let Some(uid) =
            owner.filter(|uid| objects.store.pod(uid).is_none() && objects.cluster.occupant(uid).is_none())
        {
            user_departed(objects, &uid);
        }
    }
}

/// The pod has gone or finished, so Kubernetes is about to take it out of its claims' `reservedFor`.
pub(super) fn user_departed(objects: &mut Objects, uid: &Name) {
    let mut keys = Vec::from_iter(objects.cluster.devices().claims_of(uid).map(|(key, _)| key.clone()));
    keys.sort_unstable();
    for key in keys {
        objects.store.devices_mut().note_departed(&key, uid);
        objects.cluster.set_claim(&key, objects.store.devices().allocation(&key));
    }
}

fn set_if_later(objects: &mut Objects, claim: ResourceClaim, source: Source) {
    if !objects.store.devices().has_later(&claim, source) {
        set_claim(objects, &claim.key.clone(), Some((claim, source)));
    }
}

fn set_claim(objects: &mut Objects, key: &Name, claim: Option<(ResourceClaim, Source)>) {
    let Objects { store, cluster, unit_changes, .. } = objects;
    let was_overallocated = cluster.devices().overallocated_by(key).is_some();
    let owner = claim
        .as_ref()
        .and_then(|(it, _)| store.pod(it.controller.as_ref()?))
        .map(crate::key::UnitKey::of_pod);
    for change in store.devices_mut().set_claim(key, claim) {
        cluster.apply_to_devices(change);
    }
    cluster.set_claim(key, store.devices().allocation(key));
    let mut units = Vec::from_iter(store.units_claiming(key).chain(owner));
    if let Some(device) = cluster.devices().overallocated_by(key).filter(|_| !was_overallocated) {
        let claims = Vec::from_iter(cluster.devices().holders(device).iter().map(|it| it.claim().as_str()));
        tracing::warn!(device = device.as_str(), ?claims, "claims hold more of a device than there is");
        units.extend(claims.iter().flat_map(|key| store.units_claiming(key)));
        unit_changes.push(UnitChange::Overallocation);
    }
    unit_changes.push(UnitChange::Claim(units));
}

pub(crate) struct ResourceSlices;

impl Handler for ResourceSlices {
    type Object = ResourceSlice;
    const NAME: &'static str = "resourceslices";
    const NEEDED_BY: NeededBy = NeededBy::Devices;

    fn add(objects: &mut Objects, slice: ResourceSlice, _: Instant) {
        let change = objects.store.devices_mut().set_slice(slice.name, Some(slice.model));
        apply(objects, [change]);
    }

    fn delete(objects: &mut Objects, name: Name, _: Instant) {
        let change = objects.store.devices_mut().set_slice(name, None);
        apply(objects, [change]);
    }
}

pub(crate) struct DeviceClasses;

impl Handler for DeviceClasses {
    type Object = DeviceClass;
    const NAME: &'static str = "deviceclasses";
    const NEEDED_BY: NeededBy = NeededBy::Devices;

    fn add(objects: &mut Objects, class: DeviceClass, _: Instant) {
        let (name, model) = (class.name.clone(), class.model.clone());
        objects.store.devices_mut().set_class(&name, Some(class));
        apply(objects, [DeviceChange::Class(name, Some(model.into()))]);
        objects.unit_changes.push(UnitChange::Units(objects.store.units_with_devices()));
    }

    fn delete(objects: &mut Objects, name: Name, _: Instant) {
        objects.store.devices_mut().set_class(&name, None);
        apply(objects, [DeviceChange::Class(name, None)]);
    }
}

pub(crate) struct DeviceTaintRules;

impl Handler for DeviceTaintRules {
    type Object = DeviceTaintRule;
    const NAME: &'static str = "devicetaintrules";
    const NEEDED_BY: NeededBy = NeededBy::Devices;

    fn add(objects: &mut Objects, rule: DeviceTaintRule, _: Instant) {
        let changes = objects.store.devices_mut().set_taint_rule(rule.name.clone(), Some(rule));
        apply(objects, changes);
    }

    fn delete(objects: &mut Objects, name: Name, _: Instant) {
        let changes = objects.store.devices_mut().set_taint_rule(name, None);
        apply(objects, changes);
    }
}

/// Applies changes to slices and classes.
fn apply(objects: &mut Objects, changes: impl IntoIterator<Item = DeviceChange>) {
    let before = objects.cluster.devices().class_version();
    for change in changes {
        for id in objects.cluster.apply_to_devices(change) {
            warn_if_offered_twice(objects, id);
        }
    }
    if objects.cluster.devices().class_version() != before {
        objects.unit_changes.push(UnitChange::Units(objects.store.units_with_devices()));
    }
}

pub(super) fn warn_if_offered_twice(Objects { cluster, store, .. }: &mut Objects, id: ullage_model::NodeId) {
    for (class, warning) in cluster.devices_offered_twice(id) {
        if store.devices_mut().should_warn_of(class) {
            tracing::warn!(node = cluster.node(id).map(|node| node.name.as_str()), "{warning}");
        }
    }
}
