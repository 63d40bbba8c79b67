//! What takes room on a node, and for how long.

use std::sync::Arc;

use crate::{Alignment, Mount, Name, Profile, Reservation, Resources, Zones};

/// A pod, a reservation or an attached volume on a node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Occupant {
    /// The pod's UID.
    pub uid: Name,
    /// The node's name.
    pub node: Name,
    /// The room that it takes.
    pub requests: Resources,
    /// Its bind is not yet confirmed.
    pub held: bool,
    /// When the room can be expected back.
    pub tenure: Tenure,
    /// Who it is, if it is a pod.
    pub pod: Option<Arc<Profile>>,
    /// Its volumes.
    pub mounts: Vec<Mount>,
    /// The NUMA zones that it was predicted to take.
    pub zones: Zones,
}

/// How long an occupant stays.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Tenure {
    /// Until it finishes.
    #[default]
    Batch,
    /// Until someone deletes it, as its containers are always restarted.
    Service,
    /// As long as its node: it is a DaemonSet's pod or a static one.
    Resident,
    /// It is no pod, but room that is kept for a while.
    Reserved(Arc<Reservation>),
}

impl Occupant {
    /// Who it is, if it is a pod.
    pub fn profile(&self) -> Option<&Profile> {
        self.pod.as_deref()
    }

    pub(crate) fn alignment(&self) -> Option<&Alignment> {
        self.pod.as_ref()?.presence.alignment.as_ref()
    }

    /// What it keeps room for, if it is no pod.
    pub fn reservation(&self) -> Option<&Reservation> {
        if let Tenure::Reserved(reservation) = &self.tenure { Some(reservation) } else { None }
    }
}

/// What a node's occupants take of one resource. Wide enough to be exact, so that removing one always undoes
/// adding it.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Taken {
    pub(super) batch: i128,
    pub(super) services: i128,
    pub(super) residents: i128,
    pub(super) reserved: i128,
}

impl Taken {
    pub(super) fn add(&mut self, tenure: &Tenure, amount: i128) {
        *match tenure {
            Tenure::Batch => &mut self.batch,
            Tenure::Service => &mut self.services,
            Tenure::Resident => &mut self.residents,
            Tenure::Reserved(_) => &mut self.reserved,
        } += amount;
    }

    pub(super) fn by_pods(&self) -> i128 {
        self.batch + self.services + self.residents
    }

    pub(super) fn total(&self) -> i128 {
        self.by_pods() + self.reserved
    }
}
