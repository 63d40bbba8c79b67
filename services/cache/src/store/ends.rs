//! When a pod ends, by its deadline, its Job's deadline and its estimate. Dates are in Unix seconds.

use std::sync::Arc;

use ullage_k8s::{Job, Pod, PodTimes};
use ullage_model::{
    Labels, Name,
    derived_labels::{ENDS, RUN_TIME},
};

use super::{PodStore, add_labels};

/// A pod's containers start a moment after its bind, and its end is seen a moment after they have stopped.
pub(crate) const MARGIN_SECONDS: i64 = 5;

/// The bounds on a pod's end. Each includes the time that it takes to stop.
pub(crate) struct End {
    /// Counted from the bind.
    pub(crate) seconds: Option<i64>,
    pub(crate) date: Option<i64>,
}

impl End {
    pub(crate) fn of(times: Option<&PodTimes>, job: Option<&Job>, trusts_estimate: bool) -> Self {
        let none = PodTimes::default();
        let times = times.unwrap_or(&none);
        let of_job = job.and_then(|job| job.expected_seconds.as_ref()?.as_ref().ok().copied());
        let estimate = times.expected_seconds.or(of_job).filter(|_| trusts_estimate);
        let stopped = |deadline: i64| deadline.saturating_add(times.grace());
        let seen = |time: i64| time.saturating_add(MARGIN_SECONDS);
        Self {
            seconds: estimate.into_iter().chain(times.deadline_seconds.map(stopped)).min().map(seen),
            date: job.and_then(|job| job.deadline).map(stopped).map(seen),
        }
    }
}

impl PodStore {
    /// `labels` with those that say when the pending pod would end.
    pub(crate) fn with_end(&self, labels: Arc<Labels>, pod: &Pod) -> Arc<Labels> {
        let job = self.jobs().of(pod);
        if !self.backfill().is_on || pod.times.is_none() && !job.is_some_and(has_times) {
            return labels;
        }
        // A pod that could not be evicted is not let into a reservation on its own word.
        let End { seconds, date } = End::of(pod.times.as_deref(), job, !self.is_non_preemptible(pod));
        let label = |(key, value): (&'static str, Option<i64>)| Some((key, Name::from(value?.to_string())));
        add_labels(&labels, [(RUN_TIME, seconds), (ENDS, date)].into_iter().filter_map(label))
    }

    /// Why an annotation of the pod or its Job is ignored, if one is.
    pub(crate) fn ignored_annotation<'a>(&'a self, pod: &'a Pod) -> Option<&'a Name> {
        let of_job = || self.jobs().of(pod)?.expected_seconds.as_ref()?.as_ref().err();
        pod.times.as_ref().and_then(|times| times.ignored.as_ref()).or_else(of_job)
    }
}

fn has_times(job: &Job) -> bool {
    job.deadline.is_some() || job.expected_seconds.is_some()
}
