//! Finds the occupants that a rule is about without a scan, and holds the objects that belong to no node.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::Hash,
    sync::{Arc, OnceLock},
};

use foldhash::HashMap;

use super::{Cluster, NodeId, Occupant, Version, budgets::Budgets, journal::Journal, terms::Terms};
use crate::{Budget, Gang, HostPort, LabelIndex, Labels, Name, PodInfo, PodSelector, PodTerm, Volume};

/// Counts that have missed more comings and goings than this are made afresh.
const POD_JOURNAL_LEN: usize = 16_384;

/// A position in the history of one cluster's pods, while its namespaces stay as they are.
pub(crate) type PodVersion = Version;

#[derive(Debug, Default)]
pub(super) struct Index {
    pub(super) namespaces: HashMap<Name, Labels>,
    pub(super) volumes: BTreeMap<Name, Arc<Volume>>,
    /// Only its version is read, which changes with the volumes.
    pub(super) volume_journal: Journal<()>,
    pub(super) budgets: Budgets,
    pub(super) gangs: HashMap<Name, Gang>,
    /// Each pod that came (1) or went (-1). It starts anew when a namespace changes.
    pub(super) journal: Journal<(NodeId, Arc<PodInfo>, i8)>,
    // The rest are worked out from the occupants.
    terms: Terms,
    /// UIDs. It is made when a selector is first asked about, so that a cluster without any pays nothing.
    by_label: OnceLock<LabelIndex<Name>>,
    priorities: HashMap<(i32, bool), usize>,
    chosen_volumes: HashMap<Name, usize>,
    claim_users: HashMap<Name, BTreeSet<Name>>,
    gang_members: HashMap<Name, BTreeSet<Name>>,
}

/// What one node's occupants have beside room. Each list may have repeats.
#[derive(Debug, Default)]
pub(super) struct NodeOccupants {
    pub(super) uids: Vec<Name>,
    ports: Vec<HostPort>,
    attached: Vec<AttachedVolume>,
    /// Aligned pods that a plan has taken out, and that the node's report may still cover.
    pub(super) set_aside: Vec<Occupant>,
}

/// A volume that counts against a node's attach limit.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AttachedVolume {
    pub(crate) driver: Name,
    pub(crate) handle: Name,
    pub(crate) is_used_by_pod: bool,
}

fn count<K: Hash + Eq + Clone>(counts: &mut HashMap<K, usize>, key: &K, sign: i8) {
    match counts.get_mut(key) {
        Some(1) if sign < 0 => _ = counts.remove(key),
        Some(count) => *count = count.saturating_add_signed(sign.into()),
        None => _ = counts.insert(key.clone(), 1),
    }
}

fn enrol(sets: &mut HashMap<Name, BTreeSet<Name>>, key: &Name, uid: &Name, sign: i8) {
    if sign > 0 && !key.is_empty() {
        sets.entry(key.clone()).or_default().insert(uid.clone());
    } else if sets.get_mut(key).is_some_and(|uids| uids.remove(uid) && uids.is_empty()) {
        sets.remove(key);
    }
}

fn list<T: PartialEq + Clone>(items: &mut Vec<T>, item: &T, sign: i8) {
    if sign > 0 {
        items.push(item.clone());
    } else if let Some(index) = items.iter().rposition(|other| other == item) {
        items.swap_remove(index);
    }
}

impl Index {
    /// Adds (`sign` 1) or removes (`sign` -1) an occupant of the node at `id`.
    pub(super) fn charge(&mut self, occupant: &Occupant, id: NodeId, tenants: &mut NodeOccupants, sign: i8) {
        list(&mut tenants.uids, &occupant.uid, sign);
        for mount in &occupant.mounts {
            enrol(&mut self.claim_users, &mount.claim, &occupant.uid, sign);
            let attached = AttachedVolume {
                driver: mount.driver.clone(),
                handle: mount.handle.clone(),
                is_used_by_pod: occupant.pod.is_some(),
            };
            list(&mut tenants.attached, &attached, sign);
            count(&mut self.chosen_volumes, &mount.chosen, sign);
        }
        let Some(pod) = &occupant.pod else { return };
        pod.presence.ports.iter().for_each(|port| list(&mut tenants.ports, port, sign));
        let change_term = if sign > 0 { Terms::add } else { Terms::remove };
        for term in &pod.presence.terms {
            change_term(&mut self.terms, term, &occupant.uid);
        }
        if let Some(by_label) = self.by_label.get_mut() {
            let change = if sign > 0 { LabelIndex::insert } else { LabelIndex::remove };
            change(by_label, &pod.namespace, &pod.labels, &occupant.uid);
        }
        if !pod.is_nominated {
            count(&mut self.priorities, &(pod.priority, pod.is_terminating()), sign);
        }
        enrol(&mut self.gang_members, &pod.gang, &occupant.uid, sign);
        self.journal.record((id, pod.clone(), sign), POD_JOURNAL_LEN);
    }
}

impl Cluster {
    /// The occupants of the node at `id`, in no order.
    pub fn occupants_on(&self, id: NodeId) -> impl Iterator<Item = &Occupant> {
        self.slots
            .get(id)
            .into_iter()
            .flat_map(|slot| &slot.tenants.uids)
            .filter_map(|uid| self.occupant(uid))
    }

    /// The pods that use the claim `NAMESPACE/NAME`.
    pub fn users_of(&self, claim: &str) -> impl Iterator<Item = &Occupant> + use<'_> {
        self.index.claim_users.get(claim).into_iter().flatten().filter_map(|uid| self.occupant(uid))
    }

    /// The terms of the gang with this unit key.
    pub fn gang(&self, key: &str) -> Option<&Gang> {
        self.index.gangs.get(key)
    }

    /// The gang's members that have room and are not leaving, by UID.
    pub fn gang_members(&self, key: &str) -> impl Iterator<Item = (&Occupant, &PodInfo)> + use<'_> {
        let members =
            self.index.gang_members.get(key).into_iter().flatten().filter_map(|uid| self.occupant(uid));
        members
            .filter_map(|member| Some((member, member.pod.as_deref().filter(|pod| !pod.is_terminating())?)))
    }

    /// Each priority that some pod has, and whether that one is leaving. In no order.
    pub fn priorities(&self) -> impl Iterator<Item = (i32, bool)> {
        self.index.priorities.keys().copied()
    }

    /// The budgets that cover the pod, with their keys.
    pub fn budgets_of<'a>(&'a self, pod: &'a PodInfo) -> impl Iterator<Item = (&'a Name, &'a Budget)> {
        self.index.budgets.of(pod)
    }

    /// The budget `NAMESPACE/NAME`.
    pub fn budget(&self, key: &str) -> Option<&Budget> {
        self.index.budgets.get(key)
    }

    /// Every pod that the selector matches, and perhaps more.
    pub(crate) fn pods_near(&self, selector: &PodSelector) -> Vec<&Occupant> {
        let by_label = self.index.by_label.get_or_init(|| {
            let mut by_label = LabelIndex::default();
            for (occupant, pod) in self.occupants().filter_map(|it| Some((it, it.pod_info()?))) {
                by_label.insert(&pod.namespace, &pod.labels, &occupant.uid);
            }
            by_label
        });
        by_label.candidates(selector).into_iter().filter_map(|uid| self.occupant(uid)).collect()
    }

    pub(crate) fn pods_having(&self, term: &PodTerm) -> Vec<&Occupant> {
        self.index.terms.owners(term).filter_map(|uid| self.occupant(uid)).collect()
    }

    pub(crate) fn volume(&self, name: &str) -> Option<&Volume> {
        self.index.volumes.get(name).map(|volume| &**volume)
    }

    /// By name. A pod may have chosen some.
    pub(crate) fn volumes(&self) -> impl Iterator<Item = (&Name, &Arc<Volume>)> {
        self.index.volumes.iter()
    }

    pub(crate) fn volume_version(&self) -> Version {
        self.index.volume_journal.version()
    }

    pub(crate) fn is_chosen(&self, volume: &str) -> bool {
        self.index.chosen_volumes.contains_key(volume)
    }

    pub(crate) fn namespace_labels(&self, name: &str) -> &Labels {
        static NONE: Labels = Labels::new();
        self.index.namespaces.get(name).unwrap_or(&NONE)
    }

    /// The distinct affinity terms of the pods on nodes that select such a pod.
    pub fn terms_about<'a>(
        &'a self,
        namespace: &'a Name,
        labels: &'a Labels,
    ) -> impl Iterator<Item = &'a Arc<PodTerm>> {
        self.index.terms.near(namespace, labels).filter(|term| term.pods.matches(namespace, labels, self))
    }

    pub(crate) fn ports(&self, id: NodeId) -> &[HostPort] {
        self.slots.get(id).map_or(&[], |slot| &slot.tenants.ports)
    }

    pub(crate) fn attached(&self, id: NodeId) -> &[AttachedVolume] {
        self.slots.get(id).map_or(&[], |slot| &slot.tenants.attached)
    }

    pub(crate) fn set_aside_from(&self, id: NodeId) -> &[Occupant] {
        self.slots.get(id).map_or(&[], |slot| &slot.tenants.set_aside)
    }

    pub(crate) fn pod_version(&self) -> PodVersion {
        self.index.journal.version()
    }

    pub(crate) fn pods_since(
        &self,
        version: PodVersion,
    ) -> Option<impl ExactSizeIterator<Item = (NodeId, &PodInfo, i8)>> {
        Some(self.index.journal.since(version)?.map(|(id, pod, sign)| (*id, &**pod, *sign)))
    }
}
