//! The handlers of claims, volumes and what CSI drivers report.

use tokio::time::Instant;
use ullage_k8s::storage::{Attachment, Capacity, Claim, Class, CsiDriver, CsiNode, Volume};
use ullage_model::{Change, Mount, Name, Node, Occupant, Resources};

use super::{Handler, NeededBy, Registry};
use crate::state::State;

pub(super) fn register_all(registry: &mut impl Registry) {
    registry.add::<Claims>();
    registry.add::<Volumes>();
    registry.add::<Classes>();
    registry.add::<CsiNodes>();
    registry.add::<CsiDrivers>();
    registry.add::<Capacities>();
    registry.add::<Attachments>();
}

impl State {
    /// What these claims mean has changed, for the pods that have room and for those that wait.
    fn claims_changed(&mut self, keys: &[Name]) {
        for key in keys {
            let fresh = self.store.volumes.mount(key);
            for mut user in Vec::from_iter(self.cluster_state.cluster().users_of(key).cloned()) {
                for mount in user.mounts.iter_mut().filter(|mount| mount.claim == *key) {
                    *mount = Mount { chosen: std::mem::take(&mut mount.chosen), ..fresh.clone() };
                }
                self.cluster_state.apply(Change::Occupant(user));
            }
        }
        let units: Vec<_> = keys.iter().flat_map(|key| self.store.claimants_of(key)).collect();
        self.lead(|leader, _, _| leader.volumes_changed(units));
    }

    /// Where new volumes can be made has changed.
    fn provisioning_changed(&mut self) {
        self.store.volumes.provisioning_changed();
        let units = self.store.all_claimants();
        self.lead(|leader, _, _| leader.volumes_changed(units));
    }
}

pub(crate) struct Claims;

impl Handler for Claims {
    type Object = Claim;
    const NAME: &'static str = "persistentvolumeclaims";
    const NEEDED_BY: NeededBy = NeededBy::Claims;

    fn add(state: &mut State, claim: Claim, _: Instant) {
        let key = claim.key.clone();
        state.store.volumes.claims.insert(key.clone(), claim);
        state.claims_changed(&[key]);
    }

    fn delete(state: &mut State, key: Name, _: Instant) {
        state.store.volumes.claims.remove(&key);
        state.claims_changed(&[key]);
    }
}

pub(crate) struct Volumes;

impl Handler for Volumes {
    type Object = Volume;
    const NAME: &'static str = "persistentvolumes";
    const NEEDED_BY: NeededBy = NeededBy::Claims;

    fn add(state: &mut State, volume: Volume, _: Instant) {
        let (name, available) =
            (volume.name.clone(), volume.is_available.then(|| volume.model.clone().into()));
        let claims = state.store.volumes.set_volume(&name, Some(volume));
        state.cluster_state.apply(Change::Volume(name, available));
        state.claims_changed(&claims);
    }

    fn delete(state: &mut State, name: Name, _: Instant) {
        let claims = state.store.volumes.set_volume(&name, None);
        state.cluster_state.apply(Change::Volume(name, None));
        state.claims_changed(&claims);
    }
}

pub(crate) struct Classes;

impl Handler for Classes {
    type Object = Class;
    const NAME: &'static str = "storageclasses";
    const NEEDED_BY: NeededBy = NeededBy::Claims;

    fn add(state: &mut State, class: Class, _: Instant) {
        let name = class.name.clone();
        state.store.volumes.classes.insert(name.clone(), class);
        Self::changed(state, &name);
    }

    fn delete(state: &mut State, name: Name, _: Instant) {
        state.store.volumes.classes.remove(&name);
        Self::changed(state, &name);
    }
}

impl Classes {
    fn changed(state: &mut State, name: &Name) {
        state.store.volumes.provisioning_changed();
        let claims = state.store.volumes.claims.values().filter(|claim| claim.shape.class == *name);
        state.claims_changed(&Vec::from_iter(claims.map(|claim| claim.key.clone())));
    }
}

pub(crate) struct CsiNodes;

impl Handler for CsiNodes {
    type Object = CsiNode;
    const NAME: &'static str = "csinodes";
    const NEEDED_BY: NeededBy = NeededBy::Claims;

    fn add(state: &mut State, CsiNode { name, attach_limits }: CsiNode, _: Instant) {
        state.attach_limits.insert(name.clone(), attach_limits.clone());
        Self::set(state, &name, attach_limits);
    }

    fn delete(state: &mut State, name: Name, _: Instant) {
        state.attach_limits.remove(&name);
        Self::set(state, &name, Resources::default());
    }
}

impl CsiNodes {
    fn set(state: &mut State, name: &str, attach_limits: Resources) {
        if let Some(node) = state.cluster_state.cluster().node_named(name).cloned() {
            state.cluster_state.apply(Change::Node(Node { attach_limits, ..node }.into()));
        }
    }
}

pub(crate) struct CsiDrivers;

impl Handler for CsiDrivers {
    type Object = CsiDriver;
    const NAME: &'static str = "csidrivers";
    const NEEDED_BY: NeededBy = NeededBy::Claims;

    fn add(state: &mut State, driver: CsiDriver, now: Instant) {
        Self::delete(state, driver.name.clone(), now);
        state.store.volumes.reporting.extend(driver.reports_capacity.then_some(driver.name));
    }

    fn delete(state: &mut State, name: Name, _: Instant) {
        state.store.volumes.reporting.remove(&name);
        state.provisioning_changed();
    }
}

pub(crate) struct Capacities;

impl Handler for Capacities {
    type Object = Capacity;
    const NAME: &'static str = "csistoragecapacities";
    const NEEDED_BY: NeededBy = NeededBy::Claims;

    fn add(state: &mut State, capacity: Capacity, _: Instant) {
        if state.store.volumes.capacities.insert(capacity.key.clone(), capacity.clone()) != Some(capacity) {
            state.provisioning_changed();
        }
    }

    fn delete(state: &mut State, key: Name, _: Instant) {
        state.store.volumes.capacities.remove(&key);
        state.provisioning_changed();
    }
}

/// A volume counts against its node's limit until it is detached, which is after its pod has gone.
pub(crate) struct Attachments;

impl Handler for Attachments {
    type Object = Attachment;
    const NAME: &'static str = "volumeattachments";
    const NEEDED_BY: NeededBy = NeededBy::Claims;

    fn add(state: &mut State, Attachment { name, node, driver, volume }: Attachment, _: Instant) {
        let mounts = Vec::from_iter(volume.map(|handle| Mount { driver, handle, ..Mount::default() }));
        state.cluster_state.apply(Change::Occupant(Occupant {
            uid: Self::uid(&name),
            node,
            mounts,
            ..Occupant::default()
        }));
    }

    fn delete(state: &mut State, name: Name, _: Instant) {
        state.cluster_state.apply(Change::OccupantRemoved(Self::uid(&name)));
    }
}

impl Attachments {
    fn uid(name: &str) -> Name {
        format!("attachment/{name}").into()
    }
}
