//! Works out what a PodGroup should say.

use std::time::Duration;

use tokio::time::Instant;
use ullage_k8s::{
    Condition, Phase,
    group::{Dialect, PodGroup, Progress, Stage},
};
use ullage_model::{Cluster, Name};

use super::Event;
use crate::state::{
    PodStore,
    store::{MISSING_MEMBERS, UnitPods, condition, obstructed},
};

/// Gödel's, for a group that sets none.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

const WRITES_AFTER_PODS: u8 = 2;

/// What a leader remembers of one PodGroup.
#[derive(Default)]
pub(super) struct Memory {
    /// How often its status may yet be written without a pod of ours. It may be another scheduler's by then.
    pub(super) writes_left: u8,
    /// Its timeout, counted from when enough members existed.
    pub(super) overdue_at: Option<Instant>,
    /// Why its bound members were evicted, until it starts.
    verdict: Option<Condition>,
    /// The last reason to wait that was given in an event.
    told: Option<Condition>,
    warned: Vec<Condition>,
}

impl Memory {
    /// Says whether this is news.
    pub(super) fn blame(&mut self, verdict: &Condition) -> bool {
        self.told = Some(verdict.clone());
        self.verdict.replace(verdict.clone()).is_none_or(|before| !before.is_like(verdict))
    }

    /// Adds the events that are due. `None` if the status is not ours to write.
    pub(super) fn review(
        &mut self,
        unit: &Name,
        group: &PodGroup,
        store: &PodStore,
        cluster: &Cluster,
        events: &mut Vec<Event>,
        now: Instant,
    ) -> Option<Progress> {
        let census = store.census(unit, cluster);
        let census = census.group.is_some_and(|named| named.dialect == group.dialect).then_some(census);
        let is_new = group.phase().is_empty() || group.is_at(Stage::Invalid) || group.is_at(Stage::Gathering);
        let is_claimed = is_new && store.answers_to(group.dialect.scheduler_name());
        self.writes_left = if census.is_some() { WRITES_AFTER_PODS } else { self.writes_left };
        // A group that has finished stays so when its pods are cleared away.
        let is_over = group.dialect != Dialect::Godel
            && [Stage::Succeeded, Stage::Failed].iter().any(|&s| group.is_at(s));
        if self.writes_left == 0 && !is_claimed || census.is_none() && is_over {
            return None;
        }
        let mut progress = census.as_ref().map(|census| progress(group, census)).unwrap_or_default();
        if !matches!(progress.stage, Stage::Waiting | Stage::Short) || group.dialect != Dialect::Godel {
            self.overdue_at = None;
        } else if *self.overdue_at.get_or_insert(now + group.terms.timeout.unwrap_or(DEFAULT_TIMEOUT)) <= now
            || group.is_at(Stage::Overdue)
        {
            progress.stage = Stage::Overdue;
        }

        let is_idle = census.is_none_or(|census| census.bound.is_empty());
        match (progress.stage, &group.obstacle) {
            (Stage::Started | Stage::Succeeded, _) => (self.verdict, self.told) = (None, None),
            (_, Some(obstacle)) if is_idle => {
                (progress.stage, progress.why) =
                    (Stage::Invalid, Some(obstructed(&group.to_string(), obstacle)));
            }
            // These reasons come of the eviction, and would hide it.
            _ if progress
                .why
                .as_ref()
                .is_none_or(|why| [MISSING_MEMBERS, "BindDenied"].contains(&&*why.reason)) =>
            {
                progress.why = self.verdict.clone().or(progress.why);
            }
            _ => {}
        }
        if let Some(why) = &progress.why
            && !self.told.replace(why.clone()).is_some_and(|told| told.is_like(why))
            && !group.explains(why)
        {
            events.push(("Warning", why.clone()));
        }
        if !group.is_at(Stage::Started) && !is_over {
            let warnings = warnings(group, store);
            events.extend(
                warnings.iter().filter(|new| !self.warned.contains(new)).map(|new| ("Warning", new.clone())),
            );
            self.warned = warnings;
        }
        (self.writes_left > 0 || !group.is_at(progress.stage) || progress.why.is_some()).then_some(progress)
    }
}

fn progress(group: &PodGroup, census: &UnitPods) -> Progress {
    let UnitPods { bound, held, waiting, succeeded, failed, .. } = census;
    let has_pending = !held.is_empty() || !waiting.is_empty() || census.gated > 0;
    let stage = match (bound.is_empty(), has_pending) {
        (true, false) if failed.iter().any(|pod| pod.is_head) => Stage::Failed,
        (true, false) if census.is_confirmed() => Stage::Succeeded,
        (true, false) if !failed.is_empty() => Stage::Failed,
        // The members that are gone may have been cleared away once they had succeeded.
        (true, false) => Stage::Succeeded,
        _ if census.is_confirmed() => Stage::Started,
        // It is finishing, and the members that are done have been deleted.
        (false, false) if group.is_at(Stage::Started) => Stage::Started,
        (false, _) if held.is_empty() => Stage::Short,
        _ if census.missing_beside(census.live().chain(waiting.iter().copied())).is_met() => Stage::Waiting,
        _ => Stage::Gathering,
    };
    let why = held.iter().chain(waiting).find_map(|pod| pod.unscheduled.as_ref());
    // A held pod still shows why it once waited.
    let why =
        why.filter(|why| stage != Stage::Started && (held.is_empty() || why.reason.starts_with("Bind")));
    Progress {
        stage,
        running: bound.iter().filter(|pod| pod.phase == Phase::Running).count(),
        succeeded: succeeded.len(),
        failed: failed.len(),
        why: why.cloned(),
    }
}

/// What the group asks for and does not get, although it is scheduled.
fn warnings(group: &PodGroup, store: &PodStore) -> Vec<Condition> {
    let queue = group.terms.queue.as_ref().map(|queue| {
        let message = format!(
            "spec.queue is {queue:?}, but Ullage has no queues: its quota and share are not enforced"
        );
        condition("QueueNotEnforced", &message)
    });
    let class =
        group.terms.priority_class.as_ref().filter(|class| store.priority_of(class).is_none()).map(|class| {
            let message = format!(
                "spec.priorityClassName is {class:?}, which does not exist, so the pods' priority is used"
            );
            condition("MissingPriorityClass", &message)
        });
    queue.into_iter().chain(class).collect()
}
