//! The sums of what one node's occupants request.
//!
//! The sums are `i128`, so that removing an occupant always undoes adding it. They are kept in lists, because a node
//! has few resources and a tree for each node would take several times the memory.

use super::LifetimeClass;
use crate::{Name, Resources};

/// What is requested of one resource, by lifetime class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Requested {
    batch: i128,
    services: i128,
    daemons: i128,
    reserved: i128,
}

impl Requested {
    pub(super) fn total(self) -> i128 {
        self.by_pods() + self.reserved
    }

    pub(super) fn by_pods(self) -> i128 {
        self.batch + self.services + self.daemons
    }

    pub(super) fn by_reservations(self) -> i128 {
        self.reserved
    }

    /// What DaemonSet and static pods request, and services too if `services_stay`.
    pub(super) fn after_drain(self, services_stay: bool) -> i128 {
        if services_stay { self.daemons + self.services } else { self.daemons }
    }
}

/// What all occupants request, by resource and lifetime class.
#[derive(Debug, Default)]
pub(super) struct ByLifetime(Vec<(Name, Requested)>);

impl ByLifetime {
    pub(super) fn get(&self, resource: &str) -> Requested {
        self.0.iter().find(|(name, _)| name == resource).map(|(_, requested)| *requested).unwrap_or_default()
    }

    /// One `part` of what is requested of each resource, without zeros.
    pub(super) fn to_resources(&self, part: fn(Requested) -> i128) -> Resources {
        let amounts = self
            .0
            .iter()
            .map(|(name, requested)| (name.clone(), part(*requested).try_into().unwrap_or(i64::MAX)));
        amounts.filter(|&(_, amount)| amount > 0).collect()
    }

    /// Returns the resource's new total.
    pub(super) fn add(&mut self, resource: &Name, class: &LifetimeClass, amount: i128) -> i128 {
        let index = self.0.iter().position(|(name, _)| name == resource).unwrap_or_else(|| {
            self.0.reserve_exact(1);
            self.0.push((resource.clone(), Requested::default()));
            self.0.len() - 1
        });
        let requested = &mut self.0[index].1;
        match class {
            LifetimeClass::Batch => requested.batch += amount,
            LifetimeClass::Service => requested.services += amount,
            LifetimeClass::Resident => requested.daemons += amount,
            LifetimeClass::Reserved(_) => requested.reserved += amount,
        }
        let total = requested.total();
        if *requested == Requested::default() {
            self.0.swap_remove(index);
        }
        total
    }
}

/// What the pods that preemption could evict request, by priority and resource.
#[derive(Debug, Default)]
pub(super) struct ByPriority(Vec<(i32, Name, i128)>);

impl ByPriority {
    /// What the pods below `limit` request of `resource`.
    pub(super) fn below(&self, limit: i32, resource: &str) -> i128 {
        let entries = self.0.iter().filter(|(priority, name, _)| *priority < limit && name == resource);
        entries.map(|(.., amount)| amount).sum()
    }

    pub(super) fn add(&mut self, priority: i32, resource: &Name, amount: i128) {
        match self.0.iter().position(|(other, name, _)| *other == priority && name == resource) {
            Some(at) if self.0[at].2 + amount == 0 => {
                self.0.swap_remove(at);
            }
            Some(at) => self.0[at].2 += amount,
            None if amount != 0 => {
                self.0.reserve_exact(1);
                self.0.push((priority, resource.clone(), amount));
            }
            None => {}
        }
    }
}
