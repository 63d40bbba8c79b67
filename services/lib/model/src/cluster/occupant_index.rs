//! Finds the occupants that a rule is about, without a scan.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::Hash,
    sync::{Arc, OnceLock},
};

use foldhash::HashMap;

use super::{Occupant, OccupantKind, terms::Terms};
use crate::{LabelIndex, Labels, Name, PodSelector, PodTerm, Purpose, Reservation};

/// Indexes over the occupants of all nodes. The look-ups give UIDs.
#[derive(Debug, Default)]
pub(super) struct OccupantIndex {
    terms: Terms,
    /// Built when a selector is first looked up, so that a cluster without selectors pays nothing.
    by_label: OnceLock<LabelIndex<Name>>,
    /// How many bound and assumed pods there are, by priority and whether they are terminating.
    priorities: HashMap<(i32, bool), usize>,
    /// How many mounts have chosen each volume.
    chosen_volumes: HashMap<Name, usize>,
    claim_users: HashMap<Name, BTreeSet<Name>>,
    gang_members: HashMap<Name, BTreeSet<Name>>,
    /// By unit key: the reservation that was added last, and the unit's reserved occupants.
    reservations: BTreeMap<Name, (Reservation, BTreeSet<Name>)>,
    /// How many reserved occupants there are of each priority and purpose.
    reservation_kinds: HashMap<(i32, Purpose), usize>,
}

impl OccupantIndex {
    /// Adds (`sign` 1) or removes (`sign` -1) an occupant.
    pub(super) fn update(&mut self, occupant: &Occupant, sign: i8) {
        let uid = &occupant.uid;
        for mount in &occupant.mounts {
            update_set(&mut self.claim_users, &mount.claim, uid, sign);
            update_count(&mut self.chosen_volumes, &mount.chosen, sign);
        }
        match occupant.kind() {
            OccupantKind::BoundPod(pod) | OccupantKind::AssumedPod(pod) => {
                update_count(&mut self.priorities, &(pod.priority, pod.is_terminating()), sign);
            }
            OccupantKind::NominatedPod(_, reservation) | OccupantKind::Reservation(reservation) => {
                self.update_reservation(reservation, uid, sign);
            }
            OccupantKind::VolumeAttachment => {}
        }
        let Some(pod) = occupant.pod_info() else { return };
        let update_term = if sign > 0 { Terms::add } else { Terms::remove };
        for term in pod.affinity_terms() {
            update_term(&mut self.terms, term, uid);
        }
        if let Some(by_label) = self.by_label.get_mut() {
            let update = if sign > 0 { LabelIndex::insert } else { LabelIndex::remove };
            update(by_label, &pod.namespace, &pod.labels, uid);
        }
        update_set(&mut self.gang_members, &pod.gang, uid, sign);
    }

    fn update_reservation(&mut self, reservation: &Reservation, uid: &Name, sign: i8) {
        update_count(&mut self.reservation_kinds, &(reservation.priority, reservation.purpose), sign);
        let entry = self.reservations.entry(reservation.unit.clone());
        let (latest, uids) = entry.or_insert_with(|| (reservation.clone(), BTreeSet::new()));
        if sign > 0 {
            *latest = reservation.clone();
            uids.insert(uid.clone());
        } else if uids.remove(uid) && uids.is_empty() {
            self.reservations.remove(&reservation.unit);
        }
    }

    pub(super) fn reservations(&self) -> impl ExactSizeIterator<Item = &Reservation> {
        self.reservations.values().map(|(reservation, _)| reservation)
    }

    pub(super) fn reservation_kinds(&self) -> impl Iterator<Item = (i32, Purpose)> {
        self.reservation_kinds.keys().copied()
    }

    pub(super) fn reservation_of(&self, unit: &str) -> Option<&Reservation> {
        self.reservations.get(unit).map(|(reservation, _)| reservation)
    }

    pub(super) fn reserved_for(&self, unit: &str) -> impl Iterator<Item = &Name> + use<'_> {
        self.reservations.get(unit).into_iter().flat_map(|(_, uids)| uids)
    }

    pub(super) fn users_of(&self, claim: &str) -> impl Iterator<Item = &Name> + use<'_> {
        self.claim_users.get(claim).into_iter().flatten()
    }

    pub(super) fn gang_members(&self, key: &str) -> impl Iterator<Item = &Name> + use<'_> {
        self.gang_members.get(key).into_iter().flatten()
    }

    pub(super) fn priorities(&self) -> impl Iterator<Item = (i32, bool)> {
        self.priorities.keys().copied()
    }

    pub(super) fn is_chosen(&self, volume: &str) -> bool {
        self.chosen_volumes.contains_key(volume)
    }

    /// Every pod that `selector` matches, and perhaps more. The first call builds its index from `occupants`.
    pub(super) fn candidates_for<'a>(
        &self,
        selector: &PodSelector,
        occupants: impl Iterator<Item = &'a Occupant>,
    ) -> Vec<&Name> {
        let by_label = self.by_label.get_or_init(|| {
            let mut by_label = LabelIndex::default();
            for occupant in occupants {
                if let Some(pod) = occupant.pod_info() {
                    by_label.insert(&pod.namespace, &pod.labels, &occupant.uid);
                }
            }
            by_label
        });
        by_label.candidates(selector)
    }

    pub(super) fn pods_having(&self, term: &PodTerm) -> impl Iterator<Item = &Name> + use<'_> {
        self.terms.owners(term)
    }

    /// Every affinity term that selects such a pod, and perhaps more.
    pub(super) fn candidate_terms(
        &self,
        namespace: &Name,
        labels: &Labels,
    ) -> impl Iterator<Item = &Arc<PodTerm>> + use<'_> {
        self.terms.candidates(namespace, labels)
    }
}

fn update_count<K: Hash + Eq + Clone>(counts: &mut HashMap<K, usize>, key: &K, sign: i8) {
    match counts.get_mut(key) {
        Some(1) if sign < 0 => {
            counts.remove(key);
        }
        Some(count) => *count = count.saturating_add_signed(sign.into()),
        None => {
            counts.insert(key.clone(), 1);
        }
    }
}

/// An empty key is not indexed.
fn update_set(sets: &mut HashMap<Name, BTreeSet<Name>>, key: &Name, uid: &Name, sign: i8) {
    if sign > 0 && !key.is_empty() {
        sets.entry(key.clone()).or_default().insert(uid.clone());
    } else if let Some(uids) = sets.get_mut(key)
        && uids.remove(uid)
        && uids.is_empty()
    {
        sets.remove(key);
    }
}
