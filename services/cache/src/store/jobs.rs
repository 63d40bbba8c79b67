//! Batch Jobs, and the gangs that have their pods.

use std::collections::BTreeMap;

use foldhash::HashMap;
use ullage_k8s::{Job, Pod};
use ullage_model::Name;

use crate::key::UnitKey;

#[derive(Default)]
pub(crate) struct Jobs {
    /// By UID.
    jobs: HashMap<Name, Job>,
    /// By a Job's UID: how many of its pods each gang has.
    gangs: HashMap<Name, BTreeMap<UnitKey, usize>>,
}

impl Jobs {
    /// The Job that owns the pod, if one does and has been listed.
    pub(crate) fn of(&self, pod: &Pod) -> Option<&Job> {
        self.get(&pod.owner.as_ref()?.uid)
    }

    /// Whether this is the UID of a Job that replaces the pods that it loses, if only after a backoff.
    pub(crate) fn is_active(&self, uid: Option<&Name>) -> bool {
        uid.and_then(|uid| self.get(uid)).is_some_and(|job| !job.is_stopped)
    }

    pub(crate) fn get(&self, uid: &str) -> Option<&Job> {
        self.jobs.get(uid)
    }

    /// Returns the gangs that this changes anything for.
    pub(crate) fn set(&mut self, uid: Name, job: Option<Job>) -> Vec<UnitKey> {
        if self.jobs.get(&uid) == job.as_ref() {
            return Vec::new();
        }
        let gangs = self.gangs.get(&uid).into_iter().flat_map(BTreeMap::keys).cloned().collect();
        match job {
            Some(job) => self.jobs.insert(uid, job),
            None => self.jobs.remove(&uid),
        };
        gangs
    }

    pub(super) fn add_pod(&mut self, pod: &Pod, key: &UnitKey) {
        if let Some(job) = job_of_member(pod) {
            *self.gangs.entry(job.clone()).or_default().entry(key.clone()).or_default() += 1;
        }
    }

    pub(super) fn remove_pod(&mut self, pod: &Pod, key: &UnitKey) {
        let Some(job) = job_of_member(pod) else { return };
        let Some(gangs) = self.gangs.get_mut(job) else { return };
        match gangs.get_mut(key) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = gangs.remove(key),
        }
        if gangs.is_empty() {
            self.gangs.remove(job);
        }
    }
}

/// The UID of the pod's Job, if the pod is in a gang.
fn job_of_member(pod: &Pod) -> Option<&Name> {
    pod.owner.as_ref().filter(|owner| owner.kind == "Job" && pod.group.is_some()).map(|owner| &owner.uid)
}
