//! Batch Jobs, and the units that have their pods.

use std::collections::{BTreeMap, BTreeSet};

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
    /// By a Job's UID: its pending pods that are in no gang.
    lone_pods: HashMap<Name, BTreeSet<UnitKey>>,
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

    /// Whether `job` says something else about its pods' ends than the Job with this UID does.
    pub(crate) fn changes_ends(&self, uid: &str, job: Option<&Job>) -> bool {
        let ends =
            |job: Option<&Job>| job.map(|it| (it.deadline, it.expected_seconds.clone())).unwrap_or_default();
        ends(self.get(uid)) != ends(job)
    }

    /// Returns the units that this changes anything for.
    pub(crate) fn set(&mut self, uid: Name, job: Option<Job>) -> Vec<UnitKey> {
        if self.jobs.get(&uid) == job.as_ref() {
            return Vec::new();
        }
        let lone_pods =
            self.lone_pods.get(&uid).filter(|_| self.changes_ends(&uid, job.as_ref())).into_iter().flatten();
        let units =
            self.gangs.get(&uid).into_iter().flat_map(BTreeMap::keys).chain(lone_pods).cloned().collect();
        match job {
            Some(job) => self.jobs.insert(uid, job),
            None => self.jobs.remove(&uid),
        };
        units
    }

    pub(super) fn add_pod(&mut self, pod: &Pod, key: &UnitKey) {
        match job_of(pod) {
            Some(job) if key.is_group() => {
                *self.gangs.entry(job.clone()).or_default().entry(key.clone()).or_default() += 1
            }
            Some(job) => _ = self.lone_pods.entry(job.clone()).or_default().insert(key.clone()),
            None => {}
        }
    }

    pub(super) fn remove_pod(&mut self, pod: &Pod, key: &UnitKey) {
        let Some(job) = job_of(pod) else { return };
        if !key.is_group() {
            if self.lone_pods.get_mut(job).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                self.lone_pods.remove(job);
            }
            return;
        }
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

/// The UID of the pod's Job.
fn job_of(pod: &Pod) -> Option<&Name> {
    pod.owner.as_ref().filter(|owner| owner.kind == "Job").map(|owner| &owner.uid)
}
