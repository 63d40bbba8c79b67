//! A set of pairs of names that can be looked up from either side.

use std::collections::BTreeSet;

use foldhash::HashMap;
use ullage_model::Name;

type Index = HashMap<Name, BTreeSet<Name>>;

#[derive(Default)]
pub(super) struct Relation {
    by_first: Index,
    by_second: Index,
}

impl Relation {
    pub(super) fn insert(&mut self, first: &Name, second: &Name) {
        self.by_first.entry(first.clone()).or_default().insert(second.clone());
        self.by_second.entry(second.clone()).or_default().insert(first.clone());
    }

    /// The names that are paired with `first`, in order.
    pub(super) fn seconds(&self, first: &Name) -> impl Iterator<Item = &Name> + use<'_> {
        self.by_first.get(first).into_iter().flatten()
    }

    /// The names that are paired with `second`, in order.
    pub(super) fn firsts(&self, second: &Name) -> impl Iterator<Item = &Name> + use<'_> {
        self.by_second.get(second).into_iter().flatten()
    }

    pub(super) fn remove_first(&mut self, first: &Name) {
        remove(first, &mut self.by_first, &mut self.by_second);
    }

    pub(super) fn remove_second(&mut self, second: &Name) {
        remove(second, &mut self.by_second, &mut self.by_first);
    }
}

fn remove(name: &Name, own: &mut Index, other: &mut Index) {
    for partner in own.remove(name).into_iter().flatten() {
        if other.get_mut(&partner).is_some_and(|names| names.remove(name) && names.is_empty()) {
            other.remove(&partner);
        }
    }
}
