//! The [derived labels](ullage_model::derived_labels) that say when a bound pod ends.
//!
//! They depend on the pod's Job too. The store drops most bound pods, so what is needed of a Job's is kept here.

use std::collections::BTreeMap;

use foldhash::HashMap;
use ullage_k8s::{Pod, PodTimes};
use ullage_model::{
    Change, Name, Occupant,
    derived_labels::{BACKFILLED_FOR, ENDS},
};

use super::relabel::with_labels;
use crate::{
    cluster_state::ClusterState,
    store::{End, MARGIN_SECONDS, PodStore},
};

#[derive(Default)]
pub(crate) struct EndLabels {
    /// By the UIDs of a Job and of its pod.
    by_job: HashMap<Name, BTreeMap<Name, BoundPod>>,
    job_of: HashMap<Name, Name>,
}

/// Dates are in Unix seconds.
struct BoundPod {
    scheduled: i64,
    grace_ends: Option<i64>,
    times: Option<Box<PodTimes>>,
}

impl EndLabels {
    /// Remembers a bound pod, and returns its occupant with the labels.
    pub(crate) fn add(&mut self, pod: &Pod, occupant: Occupant, store: &PodStore) -> Occupant {
        let job = pod.owner.as_ref().filter(|owner| owner.kind == "Job").map(|owner| &owner.uid);
        self.remove(&pod.uid);
        if !store.backfill().is_on || job.is_none() && pod.times.is_none() && pod.grace_ends.is_none() {
            return occupant;
        }
        let scheduled = pod.scheduled_at.unwrap_or(pod.created);
        let bound = BoundPod { scheduled, grace_ends: pod.grace_ends, times: pod.times.clone() };
        let labelled = bound.labelled(&occupant, job, store);
        if let Some(job) = job {
            self.job_of.insert(pod.uid.clone(), job.clone());
            self.by_job.entry(job.clone()).or_default().insert(pod.uid.clone(), bound);
        }
        labelled.unwrap_or(occupant)
    }

    pub(crate) fn remove(&mut self, uid: &Name) {
        if let Some(job) = self.job_of.remove(uid)
            && self.by_job.get_mut(&job).is_some_and(|pods| pods.remove(uid).is_some() && pods.is_empty())
        {
            self.by_job.remove(&job);
        }
    }

    /// The deadline or the estimate of the Job with this UID has changed.
    pub(crate) fn update_job(&self, job: &Name, store: &PodStore, cluster: &mut ClusterState) {
        for (uid, bound) in self.by_job.get(job).into_iter().flatten() {
            if let Some(labelled) = cluster.occupant(uid).and_then(|it| bound.labelled(it, Some(job), store))
            {
                cluster.apply(Change::Occupant(labelled));
            }
        }
    }
}

impl BoundPod {
    fn labelled(&self, occupant: &Occupant, job: Option<&Name>, store: &PodStore) -> Option<Occupant> {
        let End { seconds, date } =
            End::of(self.times.as_deref(), job.and_then(|uid| store.jobs().get(uid)), true);
        let by_own = seconds.map(|seconds| self.scheduled.saturating_add(seconds));
        let end = match self.grace_ends {
            Some(end) => Some(end.saturating_add(MARGIN_SECONDS)),
            None => by_own.into_iter().chain(date).min(),
        };
        let mut wanted = Vec::from_iter(end.map(|end| (ENDS, Name::from(end.to_string()))));
        wanted.extend(self.times.as_ref().and_then(|it| Some((BACKFILLED_FOR, it.backfilled_for.clone()?))));
        with_labels(occupant, &[ENDS, BACKFILLED_FOR], wanted)
    }
}
