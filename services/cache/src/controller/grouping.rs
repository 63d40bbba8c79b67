//! Keeps a pod out of the queue while another project's controller may be about to name its group.
//!
//! Nothing says whether such a controller runs, so every wait ends. It is long only where there is a sign of a gang.

use std::{collections::BTreeSet, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::{Condition, Pod};

use crate::{context::Context, key::UnitKey, reason::Reason, store::Expectation};

/// Enough for a watch to catch up, or for a pod-grouper to make its first PodGroup.
const BRIEF: Duration = Duration::from_secs(3);

#[derive(Debug, Default)]
pub(super) struct GroupingWaits {
    /// When each pod began to wait, and when it stops. That is kept after the wait, so that none waits twice.
    waits: HashMap<UnitKey, (Instant, Instant)>,
    ends: BTreeSet<(Instant, UnitKey)>,
}

impl GroupingWaits {
    /// Why the unit must still wait for a group, if it must.
    pub(super) fn check(&mut self, key: &UnitKey, cx: &Context) -> Option<Condition> {
        if key.is_group() {
            return None;
        }
        let mut since = cx.now;
        if let Some((began, end)) = self.waits.remove(key) {
            self.ends.remove(&(end, key.clone()));
            since = began;
        }
        let pod = cx.store.members(key).next().filter(|pod| !has_been_queued(pod))?;
        let (is_likely, what) = match cx.store.ungrouped().expectation(pod)? {
            Expectation::OwnerIsGang => (true, "Volcano's controller, as its owner has group-min-member"),
            Expectation::OwnerNotSeen => (false, "its owner to be listed, which may have group-min-member"),
            Expectation::SentToKai => (cx.store.has_kai_groups(), "KAI's pod-grouper"),
        };
        let end = since + if is_likely { cx.timeouts.grouping } else { cx.timeouts.grouping.min(BRIEF) };
        self.waits.insert(key.clone(), (since, end));
        if end <= cx.now {
            return None;
        }
        self.ends.insert((end, key.clone()));
        Some(Reason::MissingGroup.with(format!(
            "the pod names no group yet, and waits for {what}; after --grouping-time it is placed alone"
        )))
    }

    /// The units whose wait is over.
    pub(super) fn take_due(&mut self, now: Instant) -> Vec<UnitKey> {
        let mut due = Vec::new();
        while self.ends.first().is_some_and(|(end, _)| *end <= now) {
            due.extend(self.ends.pop_first().map(|(_, key)| key));
        }
        due
    }
}

/// Whether the pod's condition shows that its wait is over, so that a new leader does not begin it again.
fn has_been_queued(pod: &Pod) -> bool {
    pod.unscheduled.as_ref().and_then(Reason::of).is_some_and(|reason| reason != Reason::MissingGroup)
}
