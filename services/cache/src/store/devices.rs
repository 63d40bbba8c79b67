//! ResourceClaims, and what schedulers do not need to know of classes, slices and taint rules.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::{HashMap, HashSet};
use ullage_k8s::{
    Pod,
    devices::{DeviceClass, DeviceTaintRule, ResourceClaim},
};
use ullage_model::{
    Name,
    devices::{AllocatedClaim, DEPARTED_USERS, DeviceChange, Slice},
};

/// The objects of `resource.k8s.io`. Claims are keyed by `NAMESPACE/NAME`, and pods by UID.
#[derive(Default)]
pub(crate) struct DeviceStore {
    claims: HashMap<Name, Box<StoredClaim>>,
    /// By a spec's id: how many claims have it.
    spec_counts: HashMap<u64, usize>,
    /// By pod: the claims that were made for its extended resources.
    extended_claims: HashMap<Name, BTreeSet<Name>>,
    /// The pods of any scheduler that have finished, and that had a claim for their extended resources.
    finished: HashSet<Name>,
    /// Those of their claims that are still reserved for them.
    unused: BTreeSet<Name>,
    /// By claim: our pods without a node that name it.
    pending_users: HashMap<Name, BTreeSet<Name>>,
    classes: HashMap<Name, DeviceClass>,
    /// Without the rules' taints.
    slices: BTreeMap<Name, Arc<Slice>>,
    taint_rules: BTreeMap<Name, DeviceTaintRule>,
    /// The classes for which it has been logged that a device plugin offers their devices too.
    warned_classes: HashSet<Name>,
}

struct StoredClaim {
    claim: ResourceClaim,
    source: Source,
    /// The pods in `reservedFor` that have gone or finished.
    departed: BTreeSet<Name>,
}

/// Where a version of a claim came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Watch,
    /// The answer to a write, which the watch may be behind.
    Answer,
}

impl DeviceStore {
    pub(crate) fn claim(&self, key: &str) -> Option<&ResourceClaim> {
        self.claims.get(key).map(|stored| &stored.claim)
    }

    /// The claim's allocation, without the users that have gone.
    pub(crate) fn allocation(&self, key: &str) -> Option<Arc<AllocatedClaim>> {
        let StoredClaim { claim, departed, .. } = &**self.claims.get(key)?;
        let mut allocation = claim.allocation.clone()?;
        if !departed.is_empty() {
            let users = &mut Arc::make_mut(&mut allocation).users;
            users.retain(|uid| !departed.contains(uid));
            if users.is_empty() {
                users.push(DEPARTED_USERS.into());
            }
        }
        Some(allocation)
    }

    /// Whether the store has a later version of the claim than this one.
    pub(crate) fn has_later(&self, claim: &ResourceClaim, source: Source) -> bool {
        let version = |it: &ResourceClaim| it.resource_version.parse::<u128>().ok();
        self.claims.get(&claim.key).is_some_and(|known| match (source, known.source) {
            // The watch's own order is right even if versions go back, as after etcd has been restored.
            (Source::Watch, Source::Watch) => false,
            (Source::Watch, Source::Answer) => version(&known.claim) > version(claim),
            (Source::Answer, _) => version(&known.claim) >= version(claim),
        })
    }

    /// Returns the changes to the specs that claims have.
    pub(crate) fn set_claim(
        &mut self,
        key: &Name,
        claim: Option<(ResourceClaim, Source)>,
    ) -> Vec<DeviceChange> {
        let (old, mut changes) = (self.claims.remove(key), Vec::new());
        if let Some((claim, _)) = &claim {
            let count = self.spec_counts.entry(claim.spec_id).or_default();
            *count += 1;
            changes
                .extend((*count == 1).then(|| DeviceChange::Spec(claim.spec_id, Some(claim.spec.clone()))));
        }
        let mut departed = BTreeSet::new();
        if let Some(old) = old {
            if let Some(count) = self.spec_counts.remove(&old.claim.spec_id) {
                self.spec_counts.extend((count > 1).then_some((old.claim.spec_id, count - 1)));
                changes.extend((count == 1).then_some(DeviceChange::Spec(old.claim.spec_id, None)));
            }
            if let Some(pod) = extended_for(&old.claim) {
                remove_from(&mut self.extended_claims, pod, key);
            }
            departed = old.departed;
        }
        if let Some((claim, source)) = claim {
            if let Some(pod) = extended_for(&claim) {
                self.extended_claims.entry(pod.clone()).or_default().insert(key.clone());
            }
            departed.retain(|uid| claim.reserved_for.iter().any(|user| user.uid == *uid));
            self.claims.insert(key.clone(), StoredClaim { claim, source, departed }.into());
        }
        self.update_unused(key);
        changes
    }

    pub(crate) fn set_finished(&mut self, uid: &Name, is_finished: bool) {
        let has_changed =
            if is_finished { self.finished.insert(uid.clone()) } else { self.finished.remove(uid) };
        if has_changed {
            for key in Vec::from_iter(self.extended_claims_of(uid).cloned()) {
                self.update_unused(&key);
            }
        }
    }

    /// The keys of the claims for extended resources that are reserved for pods which have finished.
    pub(crate) fn unused(&self) -> &BTreeSet<Name> {
        &self.unused
    }

    fn update_unused(&mut self, key: &Name) {
        let is_unused = self.claim(key).is_some_and(|claim| {
            let owner = extended_for(claim).filter(|uid| self.finished.contains(*uid));
            claim.reserved_for.iter().any(|user| Some(&user.uid) == owner)
        });
        if is_unused {
            self.unused.insert(key.clone());
        } else {
            self.unused.remove(key);
        }
    }

    pub(crate) fn note_departed(&mut self, key: &str, uid: &Name) {
        if let Some(stored) = self.claims.get_mut(key)
            && stored.claim.reserved_for.iter().any(|user| user.uid == *uid)
        {
            stored.departed.insert(uid.clone());
        }
    }

    /// The claims that were made for pods which have gone, and that the watch has not shown.
    pub(crate) fn abandoned_claims(&self) -> Vec<Name> {
        let is_abandoned = |it: &StoredClaim| {
            it.source == Source::Answer && (it.claim.allocation.is_none() || !it.departed.is_empty())
        };
        let made = self.extended_claims.values().flatten();
        made.filter(|key| self.claims.get(*key).is_some_and(|it| is_abandoned(it))).cloned().collect()
    }

    pub(crate) fn extended_claims_of(&self, uid: &str) -> impl Iterator<Item = &Name> + use<'_> {
        self.extended_claims.get(uid).into_iter().flatten()
    }

    pub(crate) fn pending_users(&self, key: &str) -> impl ExactSizeIterator<Item = &Name> + use<'_> {
        static NONE: BTreeSet<Name> = BTreeSet::new();
        self.pending_users.get(key).unwrap_or(&NONE).iter()
    }

    pub(super) fn add_pod(&mut self, pod: &Pod) {
        for key in pod.devices.iter().filter(|_| pod.node.is_none()).flat_map(|it| it.claim_keys()) {
            self.pending_users.entry(key.clone()).or_default().insert(pod.uid.clone());
        }
    }

    pub(super) fn remove_pod(&mut self, pod: &Pod) {
        for key in pod.devices.iter().flat_map(|it| it.claim_keys()) {
            remove_from(&mut self.pending_users, key, &pod.uid);
        }
    }

    pub(crate) fn class(&self, name: &str) -> Option<&DeviceClass> {
        self.classes.get(name)
    }

    pub(crate) fn set_class(&mut self, name: &Name, class: Option<DeviceClass>) {
        self.classes.remove(name);
        self.classes.extend(class.map(|class| (name.clone(), class)));
    }

    /// True the first time for each class.
    pub(crate) fn should_warn_of(&mut self, class: &Name) -> bool {
        self.warned_classes.insert(class.clone())
    }

    /// Returns the change for the cluster.
    pub(crate) fn set_slice(&mut self, name: Name, slice: Option<Arc<Slice>>) -> DeviceChange {
        self.slices.remove(&name);
        self.slices.extend(slice.clone().map(|slice| (name.clone(), slice)));
        DeviceChange::Slice(name, slice.map(|slice| self.tainted(slice)))
    }

    /// Returns the changes for the cluster, some of which may make no difference.
    pub(crate) fn set_taint_rule(&mut self, name: Name, rule: Option<DeviceTaintRule>) -> Vec<DeviceChange> {
        let old = self.taint_rules.remove(&name);
        self.taint_rules.extend(rule.clone().map(|rule| (name, rule)));
        let is_selected = |slice: &Slice| {
            old.iter()
                .chain(&rule)
                .any(|rule| slice.devices.iter().any(|it| rule.taint_for(&it.id).is_some()))
        };
        let selected = self.slices.iter().filter(|(_, slice)| is_selected(slice));
        selected
            .map(|(name, slice)| DeviceChange::Slice(name.clone(), Some(self.tainted(slice.clone()))))
            .collect()
    }

    fn tainted(&self, mut slice: Arc<Slice>) -> Arc<Slice> {
        for rule in self.taint_rules.values() {
            for index in 0..slice.devices.len() {
                if let Some(taint) = rule.taint_for(&slice.devices[index].id) {
                    Arc::make_mut(&mut Arc::make_mut(&mut slice).devices[index]).taints.push(taint.clone());
                }
            }
        }
        slice
    }
}

/// The UID of the pod for whose extended resources the claim was made.
fn extended_for(claim: &ResourceClaim) -> Option<&Name> {
    claim.controller.as_ref().filter(|_| claim.is_for_extended_resources)
}

fn remove_from(sets: &mut HashMap<Name, BTreeSet<Name>>, key: &Name, member: &Name) {
    if sets.get_mut(key).is_some_and(|set| set.remove(member) && set.is_empty()) {
        sets.remove(key);
    }
}
