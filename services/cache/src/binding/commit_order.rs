//! Links the pods of a commit, so that a later leader can tell from the bound ones that it was cut short.
//!
//! Each pod names another in its `ullage.dev/commit-next` annotation. The members that the gang's minimum needs name
//! each other in a ring, a → b → c → a, and any further member names a. If only some of them are bound, a bound pod
//! therefore names a pending one.
//!
//! The later members of a gang that has started name none, since the gang is no worse off if they are never bound.

use foldhash::{HashMap, HashSet};
use ullage_model::{Name, Place};

use crate::{
    store::{PodStore, role_of},
    unit_pods::UnitPods,
};

pub(crate) struct CommitOrder<'a> {
    first: Option<&'a Name>,
    successors: HashMap<&'a Name, &'a Name>,
    minimum: Option<u32>,
}

impl<'a> CommitOrder<'a> {
    /// `pods` are from before the placed pods were assumed.
    pub(crate) fn new(place: &'a Place, pods: &UnitPods<'a>, has_started: bool, store: &'a PodStore) -> Self {
        let ring = if has_started { Vec::new() } else { ring(place, pods, store) };
        let placed = place.placements.iter().filter_map(|placement| store.pod(&placement.uid));
        let is_short = has_started && !pods.missing_beside(pods.on_nodes().chain(placed)).is_met();
        let minimum = if is_short { pods.minimum_reached() } else { pods.quorum.members };
        let is_gang = pods.pending.first().is_some_and(|pod| pod.group.is_some());
        let successors = ring.iter().copied().zip(ring.iter().copied().skip(1)).collect();
        Self {
            first: ring.first().copied(),
            successors,
            minimum: minimum.try_into().ok().filter(|_| is_gang),
        }
    }

    /// For the `ullage.dev/commit-minimum` annotation. `None` for a pod that is in no gang.
    pub(super) fn minimum(&self) -> Option<u32> {
        self.minimum
    }

    /// The UID that the pod names. `None` if it would name itself.
    pub(super) fn next_after(&self, uid: &Name) -> Option<Name> {
        self.successors.get(uid).copied().or(self.first).filter(|&next| next != uid).cloned()
    }
}

/// The UIDs of the members that the gang cannot do without, placed ones first.
fn ring<'a>(place: &'a Place, pods: &UnitPods<'a>, store: &PodStore) -> Vec<&'a Name> {
    let mut missing = pods.shortfall();
    let mut placed = place.placements.iter().map(|placement| &placement.uid);
    let first_assumed = pods.assumed.first().map(|pod| &pod.uid);
    if missing.is_met() {
        // The minimum may count members that are only assumed. These pods then name one of those, which may never be bound.
        let relied_on = if pods.has_minimum_bound() { None } else { first_assumed };
        return Vec::from_iter(relied_on.or(placed.next()));
    }
    if pods.group.is_some_and(|group| !group.terms.subgroups.is_empty()) {
        return ring_with_subgroups(place, pods);
    }
    let is_needed = |uid: &&Name| store.pod(uid).is_some_and(|pod| missing.consume(role_of(pod)));
    let mut ring = Vec::from_iter(placed.clone().filter(is_needed));
    if missing.is_met() {
        // These complete the gang only if the assumed pods of earlier commits are bound too.
        ring.extend(first_assumed);
    } else {
        // A partially bound gang takes what it can get, so it may need more pods than were placed.
        let placed: HashSet<_> = placed.collect();
        let mut unplaced = pods.pending.iter().filter(|pod| !placed.contains(&pod.uid));
        ring.extend(unplaced.find(|pod| missing.consume(role_of(pod))).map(|pod| &pod.uid));
    }
    ring
}

/// A count does not say which pods complete a subgroup, so every placed one is in the ring.
fn ring_with_subgroups<'a>(place: &'a Place, pods: &UnitPods<'a>) -> Vec<&'a Name> {
    let mut ring = Vec::from_iter(place.placements.iter().map(|placement| &placement.uid));
    let placed: HashSet<_> = ring.iter().copied().collect();
    let (with_node, unplaced): (Vec<_>, Vec<_>) =
        pods.pending.iter().copied().partition(|pod| placed.contains(&pod.uid));
    let is_met = pods.missing_beside(pods.on_nodes().chain(with_node)).is_met();
    let relied_on = if is_met { &pods.assumed } else { &unplaced };
    ring.extend(relied_on.first().map(|&pod| &pod.uid));
    ring
}
