//! The inter-pod affinity terms of the pods on nodes, found by the pods that they select.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;

use crate::{Labels, Name, PodTerm, SelectorIndex};

#[derive(Debug, Default)]
pub(super) struct Terms {
    /// Each distinct term's number, and the UIDs of the pods that have it.
    owners: HashMap<Arc<PodTerm>, (u64, BTreeSet<Name>)>,
    by_number: HashMap<u64, Arc<PodTerm>>,
    index: SelectorIndex<u64>,
    last_number: u64,
}

impl Terms {
    pub(super) fn add(&mut self, term: &PodTerm, uid: &Name) {
        if let Some((_, uids)) = self.owners.get_mut(term) {
            uids.insert(uid.clone());
            return;
        }
        self.last_number += 1;
        let term = Arc::new(term.clone());
        self.index.insert(&term.pods, &self.last_number);
        self.by_number.insert(self.last_number, term.clone());
        self.owners.insert(term, (self.last_number, [uid.clone()].into()));
    }

    pub(super) fn remove(&mut self, term: &PodTerm, uid: &Name) {
        if let Some((_, uids)) = self.owners.get_mut(term)
            && uids.remove(uid)
            && uids.is_empty()
            && let Some((number, _)) = self.owners.remove(term)
        {
            self.index.remove(&term.pods, &number);
            self.by_number.remove(&number);
        }
    }

    /// Every term that selects such a pod, and perhaps more.
    pub(super) fn candidates(
        &self,
        namespace: &Name,
        labels: &Labels,
    ) -> impl Iterator<Item = &Arc<PodTerm>> + use<'_> {
        self.index.candidates(namespace, labels).into_iter().filter_map(|number| self.by_number.get(number))
    }

    pub(super) fn owners(&self, term: &PodTerm) -> impl Iterator<Item = &Name> + use<'_> {
        self.owners.get(term).into_iter().flat_map(|(_, uids)| uids)
    }
}
