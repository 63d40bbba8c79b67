//! One node's occupants, and the host ports and volume attachments that they use.

use super::{Occupant, OccupantKind};
use crate::{HostPort, Name};

/// A volume that counts against a node's attach limit.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AttachedVolume {
    pub(crate) driver: Name,
    pub(crate) handle: Name,
    pub(crate) is_used_by_pod: bool,
}

/// The lists are in no order. Ports and volumes are listed once for each occupant that uses them.
#[derive(Debug, Default)]
pub(super) struct NodeOccupants {
    uids: Vec<Name>,
    /// The UIDs of the reservations and nominated pods.
    reserved_uids: Vec<Name>,
    ports: Vec<HostPort>,
    attached: Vec<AttachedVolume>,
    /// NUMA-aligned pods that a dry run has removed, and whose zones the node's report may still show as used.
    removed_for_dry_run: Vec<Occupant>,
}

impl NodeOccupants {
    /// Adds (`sign` 1) or removes (`sign` -1) an occupant.
    pub(super) fn update(&mut self, occupant: &Occupant, sign: i8) {
        self.removed_for_dry_run.retain(|removed| removed.uid != occupant.uid);
        update_list(&mut self.uids, &occupant.uid, sign);
        if occupant.reservation().is_some() {
            if sign > 0 {
                self.reserved_uids.push(occupant.uid.clone());
            } else {
                self.reserved_uids.retain(|uid| *uid != occupant.uid);
            }
        }
        for mount in &occupant.mounts {
            let volume = AttachedVolume {
                driver: mount.driver.clone(),
                handle: mount.handle.clone(),
                is_used_by_pod: occupant.pod_info().is_some(),
            };
            update_list(&mut self.attached, &volume, sign);
        }
        if let Some(pod) = occupant.pod_info() {
            for port in pod.host_ports() {
                update_list(&mut self.ports, port, sign);
            }
        }
    }

    /// Notes that `occupant` has been removed only for a dry run, if the node's report could cover it.
    pub(super) fn note_dry_run_removal(&mut self, occupant: &Occupant) {
        if let OccupantKind::BoundPod(pod) = occupant.kind()
            && pod.numa_alignment().is_some()
        {
            self.removed_for_dry_run.push(occupant.clone());
        }
    }

    pub(super) fn uids(&self) -> &[Name] {
        &self.uids
    }

    pub(super) fn reserved_uids(&self) -> &[Name] {
        &self.reserved_uids
    }

    pub(super) fn ports(&self) -> &[HostPort] {
        &self.ports
    }

    pub(super) fn attached(&self) -> &[AttachedVolume] {
        &self.attached
    }

    pub(super) fn removed_for_dry_run(&self) -> &[Occupant] {
        &self.removed_for_dry_run
    }
}

fn update_list<T: PartialEq + Clone>(items: &mut Vec<T>, item: &T, sign: i8) {
    if sign > 0 {
        items.push(item.clone());
    } else if let Some(index) = items.iter().rposition(|other| other == item) {
        items.swap_remove(index);
    }
}
