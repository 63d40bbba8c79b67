//! Which claims hold each device.
//!
//! A claim holds its devices because the cache says that it is allocated, or because an assumed or nominated pod
//! [has been given them](super::ClaimAllocation::all_of). A dry run that removes all users of a claim frees its devices.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::{AllocatedClaim, AllocatedDevice};
use crate::Name;

/// One claim's use of one device.
#[derive(Clone, Debug)]
pub struct Holder {
    claim: Name,
    allocation: Arc<AllocatedClaim>,
    index: usize,
}

impl Holder {
    /// The claim's `NAMESPACE/NAME`, or its made-up key.
    pub fn claim(&self) -> &Name {
        &self.claim
    }

    /// The claim's [users](AllocatedClaim::users).
    pub fn users(&self) -> &[Name] {
        &self.allocation.users
    }

    /// What the claim has of the device.
    pub fn result(&self) -> &AllocatedDevice {
        &self.allocation.devices[self.index]
    }
}

/// An allocation that lasts as long as its one user is on a node.
#[derive(Debug)]
struct Assumed {
    allocation: Arc<AllocatedClaim>,
    is_nominated: bool,
}

/// Claims are keyed by `NAMESPACE/NAME`, and pods by UID.
#[derive(Debug, Default)]
pub(super) struct Holders {
    allocated: HashMap<Name, Arc<AllocatedClaim>>,
    allocated_for: HashMap<Name, HashSet<Name>>,
    /// The users that a dry run has removed.
    removed: HashSet<Name>,
    assumed: HashMap<Name, SmallVec<[Assumed; 1]>>,
    assumed_for: HashMap<Name, SmallVec<[Name; 1]>>,
    /// By device id. Results with `adminAccess` are left out.
    by_device: HashMap<Name, SmallVec<[Holder; 1]>>,
    /// The ids of the devices whose holders have changed, until they are taken.
    changed: Vec<Name>,
}

impl Holders {
    pub(super) fn of(&self, device: &str) -> &[Holder] {
        self.by_device.get(device).map_or(&[], |it| it)
    }

    /// The allocation that the cache has for the claim.
    pub(super) fn allocated(&self, key: &str) -> Option<&Arc<AllocatedClaim>> {
        self.allocated.get(key)
    }

    pub(super) fn all_allocated(&self) -> impl Iterator<Item = (&Name, &Arc<AllocatedClaim>)> {
        self.allocated.iter()
    }

    pub(super) fn allocated_for(
        &self,
        uid: &str,
    ) -> impl Iterator<Item = (&Name, &Arc<AllocatedClaim>)> + use<'_> {
        self.allocated_for.get(uid).into_iter().flatten().filter_map(|key| self.allocated.get_key_value(key))
    }

    /// The allocation that a further user of the claim would get.
    pub(super) fn current(&self, key: &str) -> Option<&Arc<AllocatedClaim>> {
        let is_freed = |it: &AllocatedClaim| {
            !it.users.is_empty() && it.users.iter().all(|uid| self.removed.contains(uid))
        };
        let assumed = || self.assumed.get(key)?.iter().find(|it| !it.is_nominated).map(|it| &it.allocation);
        self.allocated.get(key).filter(|it| !is_freed(it)).or_else(assumed)
    }

    pub(super) fn take_changed(&mut self) -> Vec<Name> {
        std::mem::take(&mut self.changed)
    }

    pub(super) fn set_allocated(&mut self, key: &Name, claim: Option<Arc<AllocatedClaim>>) {
        self.change(std::slice::from_ref(key), |this| {
            for uid in this.allocated.remove(key).iter().flat_map(|it| &it.users) {
                if this.allocated_for.get_mut(uid).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                    this.allocated_for.remove(uid);
                }
            }
            if let Some(claim) = claim {
                for uid in &claim.users {
                    this.allocated_for.entry(uid.clone()).or_default().insert(key.clone());
                }
                this.allocated.insert(key.clone(), claim);
            }
        });
    }

    /// Notes that a dry run has removed a user, or has put it back.
    pub(super) fn set_removed(&mut self, uid: &str, is_removed: bool) {
        if self.removed.contains(uid) == is_removed {
            return;
        }
        let keys = Vec::from_iter(self.allocated_for(uid).map(|(key, _)| key.clone()));
        self.change(&keys, |this| {
            if !is_removed {
                this.removed.remove(uid);
            } else if !keys.is_empty() {
                this.removed.insert(uid.into());
            }
        });
    }

    /// `claim` has the pod as its only user.
    pub(super) fn assume(&mut self, uid: &Name, key: Name, claim: AllocatedClaim, is_nominated: bool) {
        self.change(std::slice::from_ref(&key), |this| {
            this.assumed
                .entry(key.clone())
                .or_default()
                .push(Assumed { allocation: claim.into(), is_nominated });
        });
        self.assumed_for.entry(uid.clone()).or_default().push(key);
    }

    pub(super) fn forget(&mut self, uid: &Name) {
        let Some(keys) = self.assumed_for.remove(uid) else { return };
        self.change(&keys, |this| {
            for key in &keys {
                let Some(all) = this.assumed.get_mut(key) else { continue };
                if let Some(at) = all.iter().rposition(|it| it.allocation.users.contains(uid)) {
                    all.remove(at);
                }
                if all.is_empty() {
                    this.assumed.remove(key);
                }
            }
        });
    }

    /// The allocation by which the claim holds devices.
    fn holding(&self, key: &str) -> Option<Arc<AllocatedClaim>> {
        self.current(key).or_else(|| Some(&self.assumed.get(key)?.first()?.allocation)).cloned()
    }

    /// Keeps the holders right over a change that affects only the claims with these keys.
    fn change(&mut self, keys: &[Name], change: impl FnOnce(&mut Self)) {
        let before = SmallVec::<[_; 2]>::from_iter(keys.iter().map(|key| self.holding(key)));
        change(self);
        for (key, before) in keys.iter().zip(before) {
            let after = self.holding(key);
            if before.as_ref().map(Arc::as_ptr) == after.as_ref().map(Arc::as_ptr) {
                continue;
            }
            for result in before.iter().flat_map(|it| &it.devices) {
                if let Some(holders) = self.by_device.get_mut(&result.device) {
                    holders.retain(|it| it.claim != *key);
                    if holders.is_empty() {
                        self.by_device.remove(&result.device);
                    }
                }
                self.changed.push(result.device.clone());
            }
            let Some(allocation) = after else { continue };
            for (index, result) in allocation.devices.iter().enumerate().filter(|(_, it)| !it.is_admin) {
                let holder = Holder { claim: key.clone(), allocation: allocation.clone(), index };
                self.by_device.entry(result.device.clone()).or_default().push(holder);
                self.changed.push(result.device.clone());
            }
        }
    }
}
