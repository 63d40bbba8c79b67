//! What takes room on a node, and for how long.

use std::sync::Arc;

use crate::{Alignment, Mount, Name, PodInfo, Reservation, Resources, Zones};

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
    pub tenure: LifetimeClass,
    /// Who it is, if it is a pod.
    pub pod: Option<Arc<PodInfo>>,
    /// Its volumes.
    pub mounts: Vec<Mount>,
    /// The NUMA zones that it was predicted to take.
    pub zones: Zones,
}

/// How long an occupant stays.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum LifetimeClass {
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
    pub fn pod_info(&self) -> Option<&PodInfo> {
        self.pod.as_deref()
    }

    /// Whether it is a pod that has been given this node, and that the API server does not yet show as bound.
    pub fn is_assumed(&self) -> bool {
        self.held
    }

    pub(crate) fn alignment(&self) -> Option<&Alignment> {
        self.pod.as_ref()?.presence.alignment.as_ref()
    }

    /// What it keeps room for, if it is no pod.
    pub fn reservation(&self) -> Option<&Reservation> {
        if let LifetimeClass::Reserved(reservation) = &self.tenure { Some(reservation) } else { None }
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

/// By resource. A node has few, and a tree for each node would take several times the memory.
#[derive(Debug, Default)]
pub(super) struct Ledger(Vec<(Name, Taken)>);

impl Ledger {
    pub(super) fn get(&self, resource: &str) -> Option<&Taken> {
        self.0.iter().find(|(name, _)| name == resource).map(|(_, taken)| taken)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &(Name, Taken)> {
        self.0.iter()
    }

    /// Returns the new total.
    pub(super) fn add(&mut self, resource: &Name, tenure: &LifetimeClass, amount: i128) -> i128 {
        let index = self.0.iter().position(|(name, _)| name == resource).unwrap_or_else(|| {
            self.0.reserve_exact(1);
            self.0.push((resource.clone(), Taken::default()));
            self.0.len() - 1
        });
        self.0[index].1.add(tenure, amount);
        let total = self.0[index].1.total();
        if self.0[index].1 == Taken::default() {
            self.0.swap_remove(index);
        }
        total
    }
}

impl Taken {
    fn add(&mut self, tenure: &LifetimeClass, amount: i128) {
        *match tenure {
            LifetimeClass::Batch => &mut self.batch,
            LifetimeClass::Service => &mut self.services,
            LifetimeClass::Resident => &mut self.residents,
            LifetimeClass::Reserved(_) => &mut self.reserved,
        } += amount;
    }

    pub(super) fn by_pods(&self) -> i128 {
        self.batch + self.services + self.residents
    }

    pub(super) fn total(&self) -> i128 {
        self.by_pods() + self.reserved
    }
}
