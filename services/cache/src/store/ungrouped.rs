//! Pods that name no group yet, and that Volcano's controller or KAI's pod-grouper may put in one.

use std::collections::BTreeSet;

use foldhash::HashMap;
use ullage_k8s::{Owner, Pod, WORKLOAD_KINDS, group::GroupKind};
use ullage_model::Name;

use crate::key::UnitKey;

/// Why a pod without a group may be meant for a gang.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expectation {
    /// The pod's owner asks Volcano's controller for a gang.
    OwnerIsGang,
    /// The watch of the pod's owner may be behind that of pods.
    OwnerNotSeen,
    /// The pod is sent to KAI, whose pod-grouper makes gangs for owners of many kinds.
    SentToKai,
}

#[derive(Default)]
pub(crate) struct Ungrouped {
    /// By UID: whether each workload asks for a gang.
    workloads: HashMap<Name, bool>,
    /// By a workload's UID: its pods that are sent to Volcano and have no group.
    pods: HashMap<Name, BTreeSet<UnitKey>>,
}

impl Ungrouped {
    /// `None` if the pod can be placed as it is. A pod without an owner would only become a group of one.
    pub(crate) fn expectation(&self, pod: &Pod) -> Option<Expectation> {
        if pod.group.is_none() && pod.owner.is_some() && pod.scheduler_name == GroupKind::Kai.scheduler_name()
        {
            return Some(Expectation::SentToKai);
        }
        match self.workloads.get(&workload_of(pod)?.uid) {
            Some(is_gang) => is_gang.then_some(Expectation::OwnerIsGang),
            None => Some(Expectation::OwnerNotSeen),
        }
    }

    /// `is_gang` is `None` for a workload that is gone. Returns the units for which this changes anything.
    pub(crate) fn set_workload(&mut self, uid: &Name, is_gang: Option<bool>) -> Vec<UnitKey> {
        let before = match is_gang {
            Some(is_gang) => self.workloads.insert(uid.clone(), is_gang),
            None => self.workloads.remove(uid),
        };
        self.pods.get(uid).filter(|_| before != is_gang).into_iter().flatten().cloned().collect()
    }

    pub(super) fn add_pod(&mut self, pod: &Pod, key: &UnitKey) {
        if let Some(workload) = workload_of(pod) {
            self.pods.entry(workload.uid.clone()).or_default().insert(key.clone());
        }
    }

    pub(super) fn remove_pod(&mut self, pod: &Pod, key: &UnitKey) {
        if let Some(workload) = workload_of(pod)
            && self.pods.get_mut(&workload.uid).is_some_and(|keys| keys.remove(key) && keys.is_empty())
        {
            self.pods.remove(&workload.uid);
        }
    }
}

/// The owner whose annotation Volcano's controller would read for the pod.
fn workload_of(pod: &Pod) -> Option<&Owner> {
    let is_candidate = pod.group.is_none() && pod.scheduler_name == GroupKind::Volcano.scheduler_name();
    pod.owner.as_ref().filter(|owner| is_candidate && WORKLOAD_KINDS.contains(&owner.kind.as_str()))
}
