//! Keeps the nodes' allocatable and journal in step with the cluster's devices.

use std::sync::Arc;

use super::{Cluster, NodeId, Occupant, Touch};
use crate::{
    Name, Resources,
    devices::{ClaimAllocation, DeviceChange, Devices},
    resources::{device_class_resource, is_device_class},
};

/// Devices.
impl Cluster {
    /// The slices, classes and allocated claims.
    pub fn devices(&self) -> &Devices {
        &self.devices
    }

    /// Applies one change to the devices. Returns the nodes whose devices or their holders it changed, or `None` if it
    /// made no difference. The holders of network-attached devices count for no node.
    pub fn apply_to_devices(&mut self, change: DeviceChange) -> Option<Vec<NodeId>> {
        let reach = self.devices.apply(change)?;
        let mut ids = match reach.is_everywhere {
            true => Vec::from_iter(self.nodes().map(|(id, _)| id)),
            false => reach.nodes.iter().filter_map(|name| self.id(name)).collect(),
        };
        for &id in &ids {
            self.charge_node(id, -1);
            self.update_allocatable(id);
            self.charge_node(id, 1);
            self.node_journal.record_once((id, Touch::Room), self.slots.len());
        }
        ids.extend(self.touch_changed_holders());
        ids.dedup();
        Some(ids)
    }

    /// Whether the Node at `id`, or its report, has some of `resource`, as it does from a device plugin.
    pub fn has_own(&self, id: NodeId, resource: &str) -> bool {
        let reported = || self.report(id)?.allocatable.get(resource);
        self.node(id)
            .and_then(|node| node.allocatable.get(resource))
            .or_else(reported)
            .is_some_and(|it| it > 0)
    }

    /// Each class whose devices the node at `id` offers through a device plugin too, with a warning.
    pub fn devices_offered_twice(&self, id: NodeId) -> impl Iterator<Item = (&Name, String)> {
        let twice = self.devices.classes().filter(move |(name, class)| {
            self.has_own(id, &class.extended_resource)
                && self.column(&device_class_resource(name)).capacity(id) > 0
        });
        twice.map(|(name, class)| {
            let resource = &class.extended_resource;
            let warning = format!(
                "a device plugin offers {resource}, and ResourceSlices offer the class {name}. If those are the same \
                 devices, one can be given twice: run only one of the two"
            );
            (name, warning)
        })
    }

    /// The requests of a pod on a node, with what it is charged for the claims whose first user it is.
    pub fn with_device_charge(&self, uid: &str, requests: &Resources) -> Resources {
        let claims =
            self.devices.claims_of(uid).filter(|(_, it)| it.users.first().is_some_and(|first| first == uid));
        with_charge(requests, &self.devices.charge(claims.flat_map(|(_, it)| &it.devices)))
    }

    /// Notes that a dry run has removed a user of claims, or has put it back.
    pub(crate) fn set_claim_user_removed(&mut self, uid: &str, is_removed: bool) {
        self.devices.set_removed(uid, is_removed);
        self.touch_changed_holders();
    }

    /// Adds (`sign` 1) or removes (`sign` -1) an occupant as a holder of devices.
    pub(super) fn update_holders(&mut self, occupant: &Occupant, sign: i8) {
        match occupant.pod_info() {
            Some(pod) if sign > 0 => self.devices.add_pod(&occupant.uid, pod, &occupant.node),
            Some(_) => self.devices.remove_pod(&occupant.uid),
            None => return,
        }
        self.touch_changed_holders();
    }

    fn touch_changed_holders(&mut self) -> Vec<NodeId> {
        let names: Vec<Name> = self.devices.take_changed_nodes();
        let ids = Vec::from_iter(names.iter().filter_map(|name| self.id(name)));
        for &id in &ids {
            self.node_journal.record_once((id, Touch::Room), self.slots.len());
        }
        ids
    }
}

impl Occupant {
    /// This assumed pod as the holder of `claims`, and with `charge` in place of what it requests of device classes.
    #[must_use]
    pub fn with_devices(mut self, claims: &[ClaimAllocation], charge: &Resources) -> Self {
        if let Some(pod) = self.pod.as_mut().filter(|_| !claims.is_empty()) {
            Arc::make_mut(&mut Arc::make_mut(pod).labels).extend([ClaimAllocation::to_label(claims)]);
            self.requests = with_charge(&self.requests, charge);
        }
        self
    }
}

fn with_charge(requests: &Resources, charge: &Resources) -> Resources {
    if charge.is_empty() && !requests.iter().any(|(name, _)| is_device_class(name)) {
        return requests.clone();
    }
    requests.filter(|name, _| !is_device_class(name)).plus(charge).shared()
}
