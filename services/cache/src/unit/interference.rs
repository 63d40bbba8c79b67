//! Another scheduler has bound a pod to the resources that a unit's victims freed.
//!
//! Other schedulers do not see our reservations. The victims' replacements are usually theirs to place, so preempting
//! again at once would evict the same pods over and over.

use std::{fmt::Write, time::Duration};

use tokio::time::Instant;
use ullage_model::Name;

/// How long the unit does not preempt after the first time, and after the second. After the third it never does.
const PAUSES: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(240)];

#[derive(Debug)]
pub(super) struct Interference {
    times: usize,
    scheduler: Name,
    /// `None` once the pause is over, and if it never will be.
    paused_until: Option<Instant>,
}

impl Interference {
    /// It has happened once more than `earlier` says.
    pub(super) fn after(earlier: Option<&Self>, scheduler: Name, now: Instant) -> Self {
        let times = earlier.map_or(0, |earlier| earlier.times);
        Self { times: times + 1, scheduler, paused_until: PAUSES.get(times).map(|pause| now + *pause) }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.paused_until
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        self.paused_until.is_some_and(|until| until <= now)
    }

    pub(super) fn end_pause(&mut self) {
        self.paused_until = None;
    }

    pub(super) fn forbids_preemption(&self) -> bool {
        self.paused_until.is_some() || self.times > PAUSES.len()
    }

    pub(super) fn explain(&self, message: &mut String) {
        if !self.forbids_preemption() {
            return;
        }
        let Self { scheduler, times, .. } = self;
        let _ = write!(message, "; {scheduler} gave its own pods the resources that preemption had freed, ");
        let _ = match PAUSES.get(times - 1) {
            Some(pause) => write!(message, "so preemption pauses for {}", humantime::format_duration(*pause)),
            None => write!(message, "{times} times, so no more pods are preempted for this one"),
        };
    }
}
