//! Tells the runs of a gang apart by their pods' owners, so that a CronJob's second run does not count on its first.
//!
//! One run may have several owners too: Spark's driver owns the executors, and a JobSet has several Jobs. So two owners
//! are different runs only if they are of one kind, their pods finish, and one has enough pods to be a run by itself.

use foldhash::HashMap;
use ullage_k8s::{Owner, Pod};
use ullage_model::{LifetimeClass, Name};

use crate::store::Jobs;

/// How many pods one owner has in a gang.
#[derive(Clone, Copy, Default)]
struct Counts {
    assumed: usize,
    bound: usize,
    pending: usize,
    finished: usize,
}

/// The run that the cache is to work on.
pub(super) struct Run<'a> {
    /// One of the run's pods.
    example: &'a Pod,
    minimum: usize,
    by_owner: HashMap<Option<&'a Name>, Counts>,
    jobs: &'a Jobs,
}

/// A gang's pods that are not terminating.
pub(super) struct AllRuns<'a, 'b> {
    pub(super) assumed: &'b [&'a Pod],
    pub(super) bound: &'b [&'a Pod],
    pub(super) pending: &'b [&'a Pod],
    pub(super) finished: [&'b [&'a Pod]; 2],
}

fn owner_of(pod: &Pod) -> Option<&Name> {
    pod.owner.as_ref().map(|owner| &owner.uid)
}

impl<'a> Run<'a> {
    /// `None` if all pods have one owner.
    pub(super) fn current(all: &AllRuns<'a, '_>, minimum: usize, jobs: &'a Jobs) -> Option<Self> {
        let AllRuns { assumed, bound, pending, finished } = *all;
        let finished = || finished.into_iter().flatten();
        let mut owners =
            assumed.iter().chain(bound).chain(pending).chain(finished()).map(|pod| owner_of(pod));
        let first = owners.next()?;
        if owners.all(|owner| owner == first) {
            return None;
        }
        let mut by_owner = HashMap::<_, Counts>::default();
        for &pod in assumed {
            by_owner.entry(owner_of(pod)).or_default().assumed += 1;
        }
        for &pod in bound {
            by_owner.entry(owner_of(pod)).or_default().bound += 1;
        }
        for &pod in pending {
            by_owner.entry(owner_of(pod)).or_default().pending += 1;
        }
        for &pod in finished() {
            by_owner.entry(owner_of(pod)).or_default().finished += 1;
        }
        // Binds under way come first, then replacements, then a whole new run, and then members past the minimum.
        let urgency = |pod: &&&Pod| {
            let counts = by_owner[&owner_of(pod)];
            let is_short = (1..minimum).contains(&counts.bound);
            let can_start = counts.bound == 0 && counts.pending >= minimum;
            (counts.assumed == 0, !is_short, !can_start, counts.bound == 0, pod.created)
        };
        // A Job that backs off has no pending pod yet, and the next run must not take what is reserved for that.
        let awaits_replacement = |pod: &&&Pod| {
            let succeeded = jobs.of(pod).map_or(0, |job| job.succeeded as usize);
            jobs.of(pod).is_some_and(|job| !job.is_stopped && job.parallelism as usize >= minimum)
                && by_owner[&owner_of(pod)].bound + succeeded < minimum
        };
        let example = (assumed
            .iter()
            .chain(pending)
            .chain(bound.iter().filter(awaits_replacement))
            .min_by_key(urgency))
        .or_else(|| bound.iter().max_by_key(|pod| pod.created))
        .or_else(|| finished().max_by_key(|pod| pod.created))?;
        Some(Self { example, minimum, by_owner, jobs })
    }

    pub(super) fn includes(&self, pod: &Pod) -> bool {
        let (Some(own), Some(other)) = (&self.example.owner, &pod.owner) else { return true };
        if own.uid == other.uid || own.kind != other.kind || pod.tenure != LifetimeClass::Batch {
            return true;
        }
        let jobs = [own, other].map(|owner| self.jobs.get(&owner.uid));
        if let [Some(own), Some(other)] = jobs
            && let (Some(own), Some(other)) = (&own.owner, &other.owner)
            && own != other
        {
            return false;
        }
        let needs_others = jobs.into_iter().flatten().any(|job| (job.parallelism as usize) < self.minimum);
        needs_others || !self.has_minimum(own) && !self.has_minimum(other)
    }

    fn has_minimum(&self, owner: &Owner) -> bool {
        let Counts { assumed, bound, pending, finished } =
            self.by_owner.get(&Some(&owner.uid)).copied().unwrap_or_default();
        let parallelism = self.jobs.get(&owner.uid).map_or(0, |job| job.parallelism as usize);
        parallelism.max(assumed + bound + pending + finished) >= self.minimum
    }
}

/// How many pods of the Jobs of `unfinished` have succeeded and are not among `succeeded`.
pub(super) fn succeeded_and_deleted<'a>(
    unfinished: impl Iterator<Item = &'a Pod>,
    succeeded: &[&Pod],
    jobs: &Jobs,
) -> usize {
    let with_successes = unfinished.filter_map(|pod| jobs.of(pod)).filter(|job| job.succeeded > 0);
    let mut by_job: HashMap<_, _> = with_successes.map(|job| (&job.uid, job.succeeded as usize)).collect();
    for owner in succeeded.iter().filter_map(|pod| pod.owner.as_ref()) {
        if let Some(count) = by_job.get_mut(&owner.uid) {
            *count = count.saturating_sub(1);
        }
    }
    by_job.into_values().sum()
}
