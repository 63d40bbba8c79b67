//! What the earlier patches of one object's status mean for the next.

use std::time::Duration;

use tokio::time::Instant;
use ullage_mesh::Backoff;
use ullage_model::Name;

use crate::writes::PatchOutcome;

const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));

#[derive(Debug, Default)]
pub(super) struct Attempts {
    pub(super) is_in_flight: bool,
    /// How many writes in a row have failed.
    failures: u32,
    /// The earliest time for the next.
    pub(super) not_before: Option<Instant>,
    /// A resource version that is known to be out of date. The watch will bring the next.
    outdated: Option<Name>,
}

impl Attempts {
    pub(super) fn is_outdated(&self, version: &Name) -> bool {
        self.outdated.as_ref() == Some(version)
    }

    /// `version` is the resource version that was patched, and `status` is `None` if only events were written.
    pub(super) fn finish(&mut self, version: Name, status: Option<PatchOutcome>, now: Instant) {
        self.is_in_flight = false;
        match status {
            Some(PatchOutcome::Failed) => {
                self.not_before = Some(now + BACKOFF.delay(self.failures));
                self.failures = self.failures.saturating_add(1);
            }
            Some(_) => *self = Self { outdated: Some(version), ..Self::default() },
            None => {}
        }
    }
}
